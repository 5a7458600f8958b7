//! Reads those of Ansible's settings that our defaults must not override. Asking `ansible-config` would cost each play
//! a Python start.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

const DEFAULT_INVENTORY: &str = "/etc/ansible/hosts";

pub fn name_an_inventory() -> bool {
    env::var_os("ANSIBLE_INVENTORY").is_some()
        || file().is_some_and(|text| sets_inventory(&text))
        || Path::new(DEFAULT_INVENTORY).is_dir()
        // Packages install one that is all comments.
        || read(DEFAULT_INVENTORY).is_some_and(|text| entries(&text).next().is_some())
}

/// Whether any variable or key of the user's is against pipelining. We then set it nowhere, and Ansible weighs their
/// settings by its own precedence.
pub fn turn_off_pipelining() -> bool {
    let variables = ["ANSIBLE_PIPELINING", "ANSIBLE_SSH_PIPELINING"].map(env::var);
    variables.iter().flatten().any(|value| !is_true(value)) || file().is_some_and(|text| refuses_pipelining(&text))
}

/// The text of the one file that Ansible would read.
fn file() -> Option<String> {
    let named = env::var("ANSIBLE_CONFIG").ok().and_then(|path| match path.strip_prefix("~/") {
        Some(rest) => Some(env::home_dir()?.join(rest)),
        None => Some(PathBuf::from(path)),
    });
    let named = named.map(|path| if path.is_dir() { path.join("ansible.cfg") } else { path });
    let anyone_may_write_here = fs::metadata(".").is_ok_and(|dir| dir.permissions().mode() & 0o002 != 0);
    let here = (!anyone_may_write_here).then(|| "ansible.cfg".into());
    let home = env::home_dir().map(|home| home.join(".ansible.cfg"));
    [named, here, home, Some("/etc/ansible/ansible.cfg".into())].into_iter().flatten().find_map(read)
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn sets_inventory(settings: &str) -> bool {
    values(settings, "inventory").next().is_some()
}

fn refuses_pipelining(settings: &str) -> bool {
    values(settings, "pipelining").any(|value| !is_true(value))
}

/// The values of a key, in any section. A comment after a value begins with a semicolon.
fn values<'a>(settings: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = entries(settings).filter_map(|line| line.split_once(['=', ':']));
    pairs
        .filter(move |(name, _)| name.trim().eq_ignore_ascii_case(key))
        .filter_map(|(_, value)| value.split(';').next())
}

/// Ansible takes every other word for false.
fn is_true(value: &str) -> bool {
    ["y", "yes", "on", "1", "true", "t"].iter().any(|word| word.eq_ignore_ascii_case(value.trim()))
}

fn entries(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with(['#', ';']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_key_itself_sets_an_inventory() {
        assert!(sets_inventory("[defaults]\r\nInventory : hosts\r\n") && sets_inventory("[defaults]\ninventory=a,b"));
        assert!(!sets_inventory("[inventory]\n;inventory = a\n# inventory = b\ninventory_plugins = c\nx = inventory"));
    }

    #[test]
    fn only_a_value_that_is_not_true_refuses_pipelining() {
        assert!(refuses_pipelining("[defaults]\r\npipelining=1\r\n[ssh_connection]\r\nPipelining : No \r\n"));
        assert!(!refuses_pipelining("[connection]\n#pipelining = False\npipelining = True ; faster\nx = off"));
    }
}
