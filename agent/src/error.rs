//! Why an agent cannot start, or cannot go on.

use std::io;
use std::path::{Path, PathBuf};

use leasehand_model::syntax::SyntaxError;
use leasehand_transport::{CredentialsError, DialError, ProxyError, TokenError};

#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error("another agent is using {}; stop that one, or give this one its own --dir", .0.display())]
    Locked(PathBuf),
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
    #[error("the agent needs a directory of its own; name one with --dir")]
    NoDirectory,
    #[error("--emit-group: there is no group {0:?} on this host")]
    NoGroup(String),
    #[error("--relay: cannot listen on {address}: {cause}")]
    Relay { address: String, cause: io::Error },
    #[error("--proxy: {0}")]
    Proxy(#[from] ProxyError),
    #[error("no controller is known; name one with --controller HOST:PORT")]
    NoController,
    #[error("this host is not enrolled yet; pass --token with a token from `leasehand token create`")]
    NoToken,
    #[error("this machine's own name will not do, so choose one with --name: {0}")]
    BadName(SyntaxError),
    #[error("{address} refused to enrol {name}: {reason}")]
    Refused { address: String, name: String, reason: String },
    #[error("an essential task failed: {0}")]
    Task(#[from] tokio::task::JoinError),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error(transparent)]
    Dial(#[from] DialError),
}

impl Fatal {
    pub fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Fatal {
        move |cause| Fatal::File { action, path: path.into(), cause }
    }
}
