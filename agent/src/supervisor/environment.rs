//! The variables that a job's program starts with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use leasehand_model::link::{Start, Task};

use super::account::Account;

/// For a job that runs as another user, to whom the agent's own search path may be closed.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub type Variables = BTreeMap<OsString, OsString>;

pub fn of(start: &Start, account: &Account, output: &Path) -> Variables {
    // The supervisor's environment holds only what the agent chose to pass on.
    let mut variables: Variables = std::env::vars_os().collect();
    // As under sshd, a session does not depend on how its daemon was started.
    let inherited = std::env::var_os("PATH").filter(|_| account.is_agents && !matches!(start.task, Some(Task::Ssh(_))));
    let mut set = |name: &str, value: &OsStr| _ = variables.insert(name.into(), value.into());
    set("PATH", inherited.as_deref().unwrap_or(DEFAULT_PATH.as_ref()));
    set("HOME", account.home.as_ref());
    set("SHELL", account.shell.as_ref());
    set("USER", account.name.as_ref());
    set("LOGNAME", account.name.as_ref());
    for (name, value) in &start.env {
        set(name, value.as_ref());
    }
    for secret in &start.secrets {
        set(&secret.variable, OsStr::from_bytes(&secret.value.0));
    }
    set("LEASEHAND_OUTPUT", output.as_ref());
    variables
}

pub fn path(variables: &Variables) -> &OsStr {
    &variables[OsStr::new("PATH")]
}
