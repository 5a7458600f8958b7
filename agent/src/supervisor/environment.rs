//! The variables that a job's program starts with.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use leasehand_model::link::{Start, Task};

use super::account::Account;
use super::etc_environment;

/// For a job that runs as another user, to whom the agent's own search path may be closed.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub type Variables = BTreeMap<OsString, OsString>;

/// Each source here overrides those before it. The agent has already put `--job-env` under the job's own variables.
pub fn of(start: &Start, account: &Account, output: &Path) -> Variables {
    let mut variables = Variables::from_iter(runtime_dir(account).map(|dir| ("XDG_RUNTIME_DIR".into(), dir.into())));
    variables.extend(etc_environment::read());
    // The supervisor's environment holds only what the agent chose to pass on.
    variables.extend(std::env::vars_os());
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

/// logind keeps this directory while the user is logged in or lingers. `systemctl --user` and rootless containers need it.
fn runtime_dir(account: &Account) -> Option<String> {
    let dir = format!("/run/user/{}", account.uid);
    let found = std::fs::symlink_metadata(&dir).ok()?;
    (found.is_dir() && found.uid() == account.uid.as_raw()).then_some(dir)
}
