//! What can go wrong, and the one mapping from gRPC statuses to that.

use std::error::Error as _;
use std::fmt::Display;
use std::io;

use leasehand_proto::WireError;
use leasehand_transport::explain;
use tonic::{Code, Status};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The text names the cause and, where there is one, the remedy.
///
/// After [`InDoubt`](Error::InDoubt) a request may have taken effect. After a refusal or
/// [`Unavailable`](Error::Unavailable) it has not.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The profile is missing or unusable.
    #[error("{0}")]
    Profile(String),
    /// The request is wrong in itself, or too large.
    #[error("{0}")]
    Invalid(String),
    /// The request names something that does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The request contradicts something that exists, such as an idempotency key with other content.
    #[error("{0}")]
    Conflict(String),
    /// The controller does not accept this user or this request, or it belongs to another cluster.
    #[error("{0}")]
    Denied(String),
    /// One of the cluster's limits is reached.
    #[error("{0}")]
    Full(String),
    /// No controller could serve the request, and it certainly had no effect.
    #[error("{0}")]
    Unavailable(String),
    /// A request that changes something was sent and never answered. It may have been applied.
    #[error("{0}")]
    InDoubt(String),
    /// A stream broke and could not be resumed in time. What it followed goes on.
    #[error("{0}")]
    Disconnected(String),
    /// The controller's answer makes no sense to this version.
    #[error("{0}")]
    Protocol(String),
    /// A local file or writer failed.
    #[error(transparent)]
    Io(io::Error),
}

impl Error {
    /// Classifies a status that repeating the request would not change.
    pub(crate) fn refusal(status: &Status) -> Error {
        let message = explain(status);
        match status.code() {
            Code::InvalidArgument | Code::OutOfRange => Error::Invalid(message),
            Code::NotFound => Error::NotFound(message),
            Code::AlreadyExists | Code::FailedPrecondition | Code::Aborted => Error::Conflict(message),
            Code::Unauthenticated | Code::PermissionDenied => Error::Denied(message),
            Code::ResourceExhausted => Error::Full(message),
            Code::Unimplemented => Error::Protocol("the controller does not know this request; upgrade it".into()),
            _ => Error::Protocol(format!("the controller failed: {message}; its log may say more")),
        }
    }

    pub(crate) fn malformed(problem: impl Display) -> Error {
        Error::Protocol(format!("cannot read the controller's answer ({problem}); use a client of its version"))
    }

    pub(crate) fn io(action: impl Display, cause: io::Error) -> Error {
        Error::Io(io::Error::new(cause.kind(), format!("cannot {action}: {cause}")))
    }
}

/// Whether a retry could succeed. A status with a source was made locally from a broken connection, whatever its code.
pub(crate) fn is_transient(status: &Status) -> bool {
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded | Code::Unknown)
}

/// Checks a part of an answer, and converts it.
pub(crate) fn decode<P, T: leasehand_proto::Wire<P>>(wire: P) -> Result<T> {
    T::from_wire(wire).map_err(|error: WireError| Error::malformed(error))
}
