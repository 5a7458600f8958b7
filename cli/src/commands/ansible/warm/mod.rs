//! Warm interpreters: a Python that stays on a host for the length of a playbook, and forks for each task.
//!
//! Ansible calls `leasehand ssh` for each command, as ever. That offers the command (`offer`) to the process that started
//! Ansible (`broker`), which holds a session to each warm interpreter (`interpreter`). Whatever is not recognised
//! (`command`), or is declined, gets a session of its own. So Ansible needs no plugin, and its payload is not touched.

mod broker;
mod command;
mod interpreter;
mod offer;
mod protocol;

use clap::builder::FalseyValueParser;

pub use self::broker::Broker;
pub use self::offer::{Outcome, end_of_ansible, offer, reset};
pub use self::protocol::listen;

#[derive(clap::Args)]
pub struct Switch {
    /// Start a new Python on the host for every task, and keep no warm interpreter
    #[arg(long, env = "LEASEHAND_ANSIBLE_COLD", value_parser = FalseyValueParser::new())]
    cold: bool,
}
