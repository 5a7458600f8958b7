//! The control messages between agents, the controllers' gateways and the leader.
//!
//! An agent sends [`FromAgent`] to the gateway that holds its stream, and receives [`ToAgent`]. The gateway answers
//! heartbeats itself. It passes the rest to the leader as [`HostMessage`], and receives [`LeaderMessage`]. In the
//! protos, those two are called `Notice` and `Directive`.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::admission::clipped;
use crate::limits::{MAX_DETAIL_BYTES, MAX_INLINE_ATTEMPT, MAX_INLINE_OUTPUT, MAX_OUTPUTS_BYTES};
use crate::secret::Delivery;
use crate::{AttemptId, Content, Epoch, Fetch, FileSync, HostName, Login, Outcome, Playbook, Save, SessionId, Term};

/// The seconds by which a host's wall clock is ahead of its controller's, with a sign. Absent while it is about right.
pub const CLOCK_SKEW_FACT: &str = "clock_skew";
/// The release of a host's agent.
pub const VERSION_FACT: &str = "agent_version";
/// A path on each of a host's file systems that is full. Absent while none is.
pub const FULL_DISKS_FACT: &str = "full_disks";
/// The files in a host's `--facts-dir` that give no facts because of a fault. Absent while there is none.
pub const FAILED_FILES_FACT: &str = "failed_facts";

/// What a host's facts count for against [`MAX_FACTS_BYTES`](crate::limits::MAX_FACTS_BYTES).
pub fn facts_size(facts: &BTreeMap<String, String>) -> usize {
    facts.iter().map(|(key, value)| key.len() + value.len() + 8).sum()
}

/// One boot of one agent state directory. An attempt that was given to an instance can exist nowhere else, so the
/// leader repeats a start order only to the same instance.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Instance {
    /// The kernel's boot id.
    pub boot: String,
    /// Differs for a copy of the state directory, and once its journal has been wiped.
    pub directory: String,
}

/// An agent's request for a new epoch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hello {
    pub instance: Instance,
    /// Rises with every attach of this instance, across restarts of the agent.
    pub number: u64,
    pub slots: u32,
    pub facts: BTreeMap<String, String>,
    /// Every attempt that the agent runs, or whose result is not yet acknowledged.
    pub attempts: Vec<Known>,
    /// The relays on its way, from the host on. The gateway fills it in, and it is only for showing.
    pub via: Vec<HostName>,
    /// The [features](crate::features) that the agent knows.
    pub features: Vec<String>,
}

/// An attempt in a [`Hello`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Known {
    pub attempt: AttemptId,
    pub running: bool,
    pub guarded: bool,
}

/// The leader's grant of an epoch to a host, with the length of its lease.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Welcome {
    pub epoch: Epoch,
    pub term: Term,
    pub lease: Duration,
}

/// Everything that an agent needs to run an attempt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Start {
    pub attempt: AttemptId,
    /// The program and its arguments; with a task, whatever that says.
    pub argv: Vec<String>,
    pub task: Option<Task>,
    /// Includes the `LEASEHAND_*` variables, but for `LEASEHAND_OUTPUT`, which the agent adds.
    pub env: BTreeMap<String, String>,
    /// Further variables, whose values are masked in all that the attempt reports.
    pub secrets: Vec<Delivery>,
    pub cwd: String,
    pub user: String,
    pub stdin: Option<Content>,
    pub timeout: Option<Duration>,
    pub grace: Duration,
    pub max_output: u64,
    /// Whether the host must end it when the lease runs out.
    pub guarded: bool,
    /// Lengthens the lease for this attempt.
    pub lost_after: Duration,
    /// The span below which the host's work goes.
    pub trace: Option<crate::trace::TraceContext>,
    /// The [features](crate::features) that the order uses. An agent that lacks one refuses it.
    pub requires: Vec<String>,
}

/// What an attempt does, if it does not simply run a program.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    /// Runs this script, with `argv` as its arguments.
    Script(Content),
    /// It has one source, whose templates are already expanded.
    Sync(FileSync),
    Fetch(Fetch),
    /// Sends files to a controller, which keeps them as an artifact of the attempt's run.
    Save(Save),
    /// Runs `argv`, or the agent's own reboot command if that is empty.
    Reboot,
    /// Runs the user's shell, on streams that go to a client.
    Ssh(Login),
    Play(Box<Play>),
    /// Runs nothing, and fails with this reason. It stands in for an order that can no longer be made, because the
    /// leader cannot tell whether the first one arrived: an agent that has the attempt ignores this like any repeat.
    Refuse(String),
    /// A kind that a newer leader knows. The agent refuses it.
    Unknown,
}

/// A playbook to run. It has its project, and its templates are already expanded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Play {
    pub playbook: Playbook,
    /// The hosts that its plays are limited to.
    pub hosts: Vec<HostName>,
}

/// What the leader tells an agent to do. Each is safe to repeat.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Start(Box<Start>),
    /// End the attempt's whole process tree, or never start it.
    Kill(AttemptId),
    /// The attempt's result is committed, and the agent may forget it.
    Settled(AttemptId),
}

/// A command, with what the agent needs to drop a stale one.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub epoch: Epoch,
    pub term: Term,
    pub command: Command,
}

/// An attempt's result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub attempt: AttemptId,
    pub outcome: Outcome,
}

/// From an agent to its gateway. A stream begins with one `Hello`.
#[derive(Clone, Debug, PartialEq)]
pub enum FromAgent {
    Hello(Box<Hello>),
    /// Carries the agent's own clock, which the acknowledgement echoes.
    Heartbeat(u64),
    Report(Box<Report>),
    /// All of the host's facts, of which some have changed since its `Hello`. It is sent only after the `Welcome`.
    Facts(BTreeMap<String, String>),
}

/// From a gateway to an agent. The `Welcome` comes first, and acknowledges the `Hello`.
#[derive(Clone, Debug, PartialEq)]
pub enum ToAgent {
    Welcome(Welcome),
    Ack(u64),
    Order(Order),
}

/// From a gateway to the leader, about one host.
#[derive(Clone, Debug, PartialEq)]
pub struct HostMessage {
    pub host: HostName,
    pub session: SessionId,
    pub event: HostEvent,
}

/// What has happened to the session that a [`HostMessage`] names.
#[derive(Clone, Debug, PartialEq)]
pub enum HostEvent {
    /// The host, holding the key with this fingerprint, asks for an epoch.
    Attach {
        key: String,
        hello: Box<Hello>,
    },
    /// The session's stream has closed. The host may still be running its jobs, so the epoch stands until the session
    /// is silent or replaced.
    Detached,
    /// The session was silent for lease + margin, and will never be acknowledged again.
    Silent,
    Report(Box<Report>),
    /// The host's facts are now these. The gateway repeats the latest to each new leader.
    Facts(BTreeMap<String, String>),
}

/// From the leader to a gateway, about one host.
#[derive(Clone, Debug, PartialEq)]
pub struct LeaderMessage {
    pub host: HostName,
    pub session: SessionId,
    pub action: SessionAction,
}

/// What the gateway must do with the session that a [`LeaderMessage`] names.
#[derive(Clone, Debug, PartialEq)]
pub enum SessionAction {
    /// The session holds this epoch. It is repeated whenever the gateway links to a leader.
    Welcome(Welcome),
    /// The session has no epoch, or no longer has one.
    Close(Closing),
    Order(Order),
}

/// Why a stream is closed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Closing {
    /// Whether attaching again at once would be refused too.
    pub refused: bool,
    pub reason: String,
}

impl Report {
    /// Holds a host's report to the limits, whatever the host sent.
    pub fn bounded(mut self) -> Report {
        let outcome = &mut self.outcome;
        outcome.detail = clipped(&outcome.detail, MAX_DETAIL_BYTES);
        let room = if self.attempt.number <= MAX_INLINE_ATTEMPT { MAX_INLINE_OUTPUT } else { 0 };
        for extent in [&mut outcome.stdout, &mut outcome.stderr] {
            let keep = extent.tail.len().min(room).min(extent.size.try_into().unwrap_or(usize::MAX));
            // A slice would keep the whole received buffer alive for as long as the record lives, so the tail is
            // copied.
            extent.tail = bytes::Bytes::copy_from_slice(&extent.tail[extent.tail.len() - keep..]);
        }
        if outcome.outputs.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_OUTPUTS_BYTES {
            outcome.outputs.clear();
        }
        self
    }
}

impl Closing {
    pub fn retry(reason: impl Into<String>) -> Closing {
        Closing { refused: false, reason: reason.into() }
    }

    pub fn refuse(reason: impl Into<String>) -> Closing {
        Closing { refused: true, reason: reason.into() }
    }
}
