//! Credentials and mutual-TLS dialling, shared by the agent, the SDK and the controller.
//!
//! This crate knows no RPC. Callers enrol and renew over the channels that a [`Dialer`] opens, and keep the result
//! as [`Credentials`].

#[cfg(not(any(feature = "aws-lc-rs", feature = "ring")))]
compile_error!("turn on the feature `aws-lc-rs` or `ring`, whichever provider of rustls the program uses");

mod address;
mod backoff;
mod credentials;
mod dial;
mod error;
pub mod files;
mod identity;
mod key;
mod link;
mod proxy;
pub mod race;
pub mod relay;
mod resolve;
mod socket;
mod token;
mod trust;
pub mod tunnel;

pub use address::{AddressError, DEFAULT_PORT, parse_address};
pub use backoff::{Backoff, jitter};
pub use credentials::{Credentials, parse_certificates};
pub use dial::{DialError, Dialer, Windows, explain};
pub use error::CredentialsError;
pub use identity::{BACKDATE, Identity, Kind, fingerprint};
pub use key::PrivateKey;
pub use link::{LinkError, LoginLink};
pub use proxy::{Proxy, ProxyError};
pub use socket::{FRAME_BYTES, Keepalive, Pacer, Socket, TLS_BUFFER_BYTES};
pub use token::{JoinToken, TokenError};
pub use trust::{CONTROLLER_NAME, Trust, crypto_provider};
