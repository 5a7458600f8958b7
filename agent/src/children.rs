//! Reaps the agent's children, and says how each one ended.
//!
//! The agent may be PID 1, and then has to reap every orphan. So it waits for any child, and code that waited for its
//! own would find the status gone.

use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::signal::unix::Signal;
use tokio::sync::broadcast;

/// Subscribe before starting the child whose end is wanted.
pub type Exits = broadcast::Sender<(Pid, WaitStatus)>;

pub fn exits() -> Exits {
    broadcast::Sender::new(256)
}

pub async fn reap(mut signals: Signal, exits: &Exits) {
    loop {
        while let Ok(Some(exit)) = rustix::process::wait(WaitOptions::NOHANG) {
            let _ = exits.send(exit);
            // A subscriber must get its turn before a burst of exits overruns the channel.
            tokio::task::coop::consume_budget().await;
        }
        signals.recv().await;
    }
}
