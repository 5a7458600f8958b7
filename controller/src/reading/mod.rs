//! Reads what has been committed, through any controller and without the leader: runs, events and output.

mod allowance;
mod follow;
mod history;
mod log;
mod memory;
mod output;
mod spool;
mod stored;

pub use allowance::{Allowances, accept_chunk};
pub use follow::{follow_output, follow_run};
pub use log::{Log, RunEvents, watch_log};
pub use memory::{FOLLOWER_BYTES, OutputMemory, TOTAL_BYTES};
pub use spool::last_words;
