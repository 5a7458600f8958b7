//! Why the rules turn a request down.

use crate::syntax::SyntaxError;

/// A request that was turned down. Nothing changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The class of the cause.
    pub kind: RefusalKind,
    /// The cause and the remedy, for a person.
    pub message: String,
}

/// The classes of refusal that callers treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// The request is wrong in itself.
    Invalid,
    /// It names something that does not exist.
    NotFound,
    /// It contradicts something that does.
    Conflict,
    /// The caller did not prove who it is.
    Unauthenticated,
    /// The caller may not do this.
    Denied,
    /// A limit is reached.
    Full,
}

#[doc(hidden)]
impl Refusal {
    pub fn new(kind: RefusalKind, message: impl Into<String>) -> Refusal {
        Refusal { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Refusal {
        Refusal::new(RefusalKind::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Refusal {
        Refusal::new(RefusalKind::NotFound, message)
    }

    pub fn conflict(message: impl Into<String>) -> Refusal {
        Refusal::new(RefusalKind::Conflict, message)
    }
}

impl From<SyntaxError> for Refusal {
    fn from(error: SyntaxError) -> Refusal {
        Refusal::invalid(error.to_string())
    }
}
