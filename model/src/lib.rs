//! Leasehand's rules, with no I/O. Time and randomness are arguments.
//!
//! The values that the rules work on are in `leasehand_types`, all of which is re-exported here. Nothing in this crate
//! is a stable interface.
//!
//! The engine is [`leader`] and the parts that it owns. Each part uses only those after it in this list: `leader`,
//! [`run`], `scheduler`, `plan`, `catalog`, `fleet` and `context`. `run` and `scheduler` do not use each other, and
//! share only the types in `job`.

pub mod agent;
pub mod gateway;
pub mod id_token;
pub mod interner;
pub mod leader;
pub mod notify;
pub mod request;
pub mod rights;
pub mod run;

mod audit;
mod catalog;
mod context;
mod fleet;
mod idempotency;
mod job;
mod plan;
mod scheduler;
mod waits;

pub use leasehand_types::*;
