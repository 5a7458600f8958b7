//! Reads what has been committed, through any controller and without the leader: runs, events and output.

mod follow;
mod history;
mod log;
mod output;

pub use follow::{follow_output, follow_run};
pub use log::{Log, RunEvents, watch_log};
pub use output::{last_words, store_chunk};
