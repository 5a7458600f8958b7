//! What a save job and the agent say over the socket that is the job's standard input.
//!
//! The job has the user's rights and the agent has the host's certificate, so the job reads and the agent uploads. The
//! job sends the messages of `Agents.SaveArtifact`, [framed](crate::sync_protocol::framed) as for a sync. But each blob
//! and the manifest follow their announcement as bare bytes, and the attempt's id is left for the agent to fill in.
//!
//! The agent answers each pass over the files once, perhaps before its end. It drops the rest of that pass.

use prost::Message;

/// Enough for the announcement of a pack that is full of tiny files.
pub const MAX_ANNOUNCEMENT_BYTES: usize = 1 << 20;

/// From the agent.
#[derive(Clone, PartialEq, Message)]
pub struct Answer {
    /// Why the artifact was not saved, if it was not.
    #[prost(string, optional, tag = "1")]
    pub failure: Option<String>,
    /// The failure may pass, so the job is to send everything again.
    #[prost(bool, tag = "2")]
    pub is_transient: bool,
}
