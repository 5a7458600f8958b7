//! Reads those of Ansible's settings that our defaults must not override. Asking `ansible-config` would cost each play
//! a Python start.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

const DEFAULT_INVENTORY: &str = "/etc/ansible/hosts";

/// The one file that Ansible would read, if there is one, and its variables.
#[derive(Default)]
pub struct Settings {
    path: PathBuf,
    text: String,
}

impl Settings {
    /// Those of an Ansible that starts in `dir`.
    pub fn read(dir: &Path) -> Settings {
        let named = env::var("ANSIBLE_CONFIG").ok().and_then(|path| match path.strip_prefix("~/") {
            Some(rest) => Some(env::home_dir()?.join(rest)),
            None => Some(dir.join(path)),
        });
        let named = named.map(|path| if path.is_dir() { path.join("ansible.cfg") } else { path });
        let anyone_may_write_here = fs::metadata(dir).is_ok_and(|dir| dir.permissions().mode() & 0o002 != 0);
        let here = (!anyone_may_write_here).then(|| dir.join("ansible.cfg"));
        let home = env::home_dir().map(|home| home.join(".ansible.cfg"));
        let mut paths = [named, here, home, Some("/etc/ansible/ansible.cfg".into())].into_iter().flatten();
        paths.find_map(|path| Some(Settings { text: read(&path)?, path })).unwrap_or_default()
    }

    pub fn name_an_inventory(&self) -> bool {
        env::var_os("ANSIBLE_INVENTORY").is_some()
            || sets_inventory(&self.text)
            || Path::new(DEFAULT_INVENTORY).is_dir()
            // Packages install one that is all comments.
            || read(DEFAULT_INVENTORY).is_some_and(|text| entries(&text).next().is_some())
    }

    /// The inventories that a variable or the file names.
    pub fn inventories(&self) -> Vec<PathBuf> {
        self.paths("ANSIBLE_INVENTORY", "inventory", ',').unwrap_or_default()
    }

    /// Whether any variable or key of the user's is against pipelining. We then set it nowhere, and Ansible weighs their
    /// settings by its own precedence.
    pub fn turn_off_pipelining(&self) -> bool {
        let variables = ["ANSIBLE_PIPELINING", "ANSIBLE_SSH_PIPELINING"].map(env::var);
        variables.iter().flatten().any(|value| !is_true(value)) || refuses_pipelining(&self.text)
    }

    pub fn name_callbacks(&self) -> bool {
        let is_named = |text: &str| text.to_ascii_lowercase().contains("callback");
        entries(&self.text).any(is_named)
            || env::vars_os()
                .filter_map(|(name, _)| name.into_string().ok())
                .any(|name| name.starts_with("ANSIBLE_") && is_named(&name))
    }

    /// Where Ansible would look for callbacks. Our variable replaces that list, and so must repeat it.
    pub fn callback_folders(&self) -> OsString {
        let by_default = || {
            let home = self.paths("ANSIBLE_HOME", "home", '\0').unwrap_or_else(|| vec!["~/.ansible".into()]);
            Vec::from_iter(
                home.into_iter().chain(["/usr/share/ansible".into()]).map(|dir| dir.join("plugins/callback")),
            )
        };
        let folders = self.paths("ANSIBLE_CALLBACK_PLUGINS", "callback_plugins", ':').unwrap_or_else(by_default);
        env::join_paths(folders).unwrap_or_default()
    }

    /// A list of paths. Those of the file count from its folder, unless Ansible is still to expand their start.
    fn paths(&self, variable: &str, key: &str, separator: char) -> Option<Vec<PathBuf>> {
        let (list, base) = match env::var(variable) {
            Ok(list) => (list, Path::new("")),
            Err(_) => (values(&self.text, key).last()?.to_owned(), self.path.parent()?),
        };
        let paths = list.split(separator).map(str::trim).filter(|path| !path.is_empty());
        Some(paths.map(|path| if path.starts_with(['~', '$', '{']) { path.into() } else { base.join(path) }).collect())
    }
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
