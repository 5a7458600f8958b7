//! Maps each kind of failure to its gRPC status.

use leasehand_model::{Refusal, RefusalKind};
use leasehand_proto::NOT_APPLIED_HEADER;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::archive::ArchiveError;
use crate::blobs::BlobError;
use crate::leadership::CallError;
use crate::store::StoreError;

pub fn refused(refusal: Refusal) -> Status {
    let code = match refusal.kind {
        RefusalKind::Invalid => Code::InvalidArgument,
        RefusalKind::NotFound => Code::NotFound,
        RefusalKind::Conflict => Code::AlreadyExists,
        RefusalKind::Unauthenticated => Code::Unauthenticated,
        RefusalKind::Denied => Code::PermissionDenied,
        RefusalKind::Full => Code::ResourceExhausted,
    };
    Status::new(code, refusal.message)
}

/// The call may be repeated, and has certainly had no effect.
pub fn not_applied(why: impl ToString) -> Status {
    let mut status = Status::unavailable(why.to_string());
    status.metadata_mut().insert(NOT_APPLIED_HEADER, MetadataValue::from_static("1"));
    status
}

impl From<CallError> for Status {
    fn from(error: CallError) -> Status {
        match error {
            CallError::Deposed { in_doubt: true } => Status::unavailable(error.to_string()),
            CallError::Deposed { in_doubt: false } => not_applied(error),
            // A repeat would only meet the same fault, so this is a status that clients do not retry.
            CallError::Fault(_) => Status::internal(error.to_string()),
            CallError::Refused(refusal) => refused(refusal),
        }
    }
}

/// Handlers only read the store. Whatever they change goes through the leader.
impl From<StoreError> for Status {
    fn from(error: StoreError) -> Status {
        match error {
            StoreError::Broken(why) => Status::data_loss(why),
            _ => not_applied(error),
        }
    }
}

impl From<BlobError> for Status {
    fn from(error: BlobError) -> Status {
        not_applied(error)
    }
}

impl From<ArchiveError> for Status {
    fn from(error: ArchiveError) -> Status {
        not_applied(error)
    }
}
