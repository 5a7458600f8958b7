//! Finds the host that an address stands for in the inventory of the Ansible that calls `leasehand ssh`.
//!
//! The callback `leasehand_hosts` leaves a link for each, named `ADDRESS:PORT`, whose target is the host's name.

use std::path::Path;
use std::{env, fs};

use super::DIR_VARIABLE;
use crate::exit::Failure;

pub const FOLDER: &str = "addresses";

/// None if it is not such an address, and so is to be taken as a name.
pub fn host_at(address: &str, port: &str) -> Result<Option<String>, Failure> {
    let Some(dir) = env::var_os(DIR_VARIABLE).filter(|_| !address.contains('/') && !port.contains('/')) else {
        return Ok(None);
    };
    // A port may also come from a play or from ansible.cfg, and then it tells no hosts apart.
    let link = |port| fs::read_link(Path::new(&dir).join(FOLDER).join(format!("{address}:{port}"))).ok();
    match link(port).or_else(|| link("")).map(|names| names.display().to_string()) {
        Some(names) if names.contains(',') => Err(Failure::invalid(format_args!(
            "the inventory gives the address {address} to several hosts ({names}); give each its own `ansible_port`"
        ))),
        name => Ok(name),
    }
}
