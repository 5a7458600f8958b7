//! Finds out whether Ansible's settings name an inventory. Asking `ansible-config` would cost each play a Python start.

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
    let mut keys = entries(settings).filter_map(|line| Some(line.split_once(['=', ':'])?.0));
    keys.any(|key| key.trim().eq_ignore_ascii_case("inventory"))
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
}
