//! Sorts etcd's errors by what they say about the request's fate.

use std::error::Error as _;

use etcd_client::Error;
use leasehand_transport::explain;
use tonic::{Code, ConnectError, Status};

use crate::store::StoreError;

pub(super) enum Fault {
    /// This member certainly did not act on the request. Another may.
    Unsent(String),
    /// This member may have acted on it, or may yet.
    Unknown(String),
    /// The cluster's answer, which any member would give.
    Answer(StoreError),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::GRpcStatus(status) => Self::from_status(&status),
            Error::LeaseKeepAliveError(why) if why == "lease not found" => Self::Answer(StoreError::LeaseGone),
            other => Self::Unknown(other.to_string()),
        }
    }
}

impl Fault {
    /// Several of etcd's errors share each code, and their texts are part of its API: its own client matches on them.
    fn from_status(status: &Status) -> Self {
        let why = explain(status);
        if std::iter::successors(status.source(), |&cause| cause.source()).any(|cause| cause.is::<ConnectError>()) {
            return Self::Unsent(why);
        }
        match (status.code(), message(status)) {
            _ if is_denial(status) => Self::Answer(StoreError::Broken(format!(
                "etcd refused the request: {why}; the user that --etcd-cert names needs the root role, so run `etcdctl \
                 user grant-role NAME root`"
            ))),
            (_, "no leader" | "too many requests" | "raft proposal dropped" | "rpc not supported for learner") => {
                Self::Unsent(why)
            }
            (_, "mvcc: database space exceeded") => Self::Answer(StoreError::NoSpace),
            (_, "mvcc: required revision has been compacted") => Self::Answer(StoreError::Compacted),
            (_, "requested lease not found") => Self::Answer(StoreError::LeaseGone),
            (_, "request is too large" | "too many operations in txn request") => {
                Self::Answer(StoreError::TooLarge(format!("{why}; etcd needs at least its default limits")))
            }
            // tonic and etcd's gRPC server each word a message over their limit in their own way.
            (Code::OutOfRange | Code::ResourceExhausted, text)
                if text.contains("message length too large") || text.contains("larger than max") =>
            {
                Self::Answer(StoreError::TooLarge(why))
            }
            (Code::InvalidArgument | Code::OutOfRange | Code::PermissionDenied | Code::Unauthenticated, _) => {
                Self::Answer(StoreError::Broken(format!("etcd refused the request: {why}")))
            }
            _ => Self::Unknown(why),
        }
    }
}

/// Whether etcd refused a call because of who made it. Its maintenance calls give no code for that, only a text.
pub(super) fn is_denial(status: &Status) -> bool {
    matches!(message(status), "permission denied" | "user name is empty" | "user name not found" | "user not found")
}

/// The text of an error, without the name of the part of etcd that passed it on.
pub(super) fn message(status: &Status) -> &str {
    status.message().trim_start_matches("etcdserver: ").trim_start_matches("auth: ")
}
