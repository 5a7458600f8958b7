//! Reads what has been committed, through any controller and without the leader: runs, events and output.

mod follow;
mod history;
mod log;
mod memory;
mod output;
mod pipelines;
mod quota;
mod spool;
mod stored;
mod tail;

pub use follow::{follow_output, follow_run};
pub use history::no_such_run;
pub use log::{Log, RunEvents, watch_log};
pub use memory::{FOLLOWER_BYTES, OutputMemory, TOTAL_BYTES};
pub use pipelines::Pipelines;
pub use quota::{OutputQuotas, accept_chunk};
pub use spool::add_last_line;
