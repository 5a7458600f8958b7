//! Looks up users and groups, also in a statically linked binary.
//!
//! A static glibc would load the host's NSS modules, and with them a second C library that may be of another version.
//! So a static binary is confined to glibc's built-in sources, and asks the host's own `getent` and `id` first.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::unistd::{self, Gid, Uid};

/// Where the tools are, whatever the agent's own search path.
const SYSTEM_PATH: &str = "/usr/bin:/bin:/run/current-system/sw/bin";

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub home: PathBuf,
    pub shell: PathBuf,
}

/// Keeps a static glibc from loading any module. Call it before any look-up.
///
/// # Safety
///
/// The process must have no other thread.
#[allow(unsafe_code)]
pub unsafe fn confine_static_libc() {
    #[cfg(target_env = "gnu")]
    if is_static() {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, sources: *const libc::c_char) -> libc::c_int;
        }
        let confined =
            [(c"passwd", c"files"), (c"group", c"files"), (c"initgroups", c"files"), (c"hosts", c"files dns")];
        for (database, sources) in confined {
            // SAFETY: <nss.h> declares it so, both strings end in NUL, and no other thread is in a look-up.
            unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
        }
    }
}

pub fn user_named(name: &str) -> Option<User> {
    let asked = named_entry("passwd", name).and_then(|line| parse_user(&line));
    asked.or_else(|| unistd::User::from_name(name).ok()?.map(User::from))
}

pub fn user_numbered(uid: Uid) -> Option<User> {
    // Most jobs are root's, which is always in the local files.
    let asked = (!uid.is_root()).then(|| parse_user(&run_tool("getent", &["passwd", &uid.to_string()])?)).flatten();
    asked.or_else(|| unistd::User::from_uid(uid).ok()?.map(User::from))
}

pub fn group_named(name: &str) -> Option<Gid> {
    let asked = named_entry("group", name).and_then(|line| number(line.split(|byte| *byte == b':').nth(2)?));
    asked.map(Gid::from_raw).or_else(|| Some(unistd::Group::from_name(name).ok()??.gid))
}

/// Gives this process the supplementary groups of a user whose own group is `gid`.
pub fn join_groups_of(name: &str, gid: Gid) -> nix::Result<()> {
    // `id` would take a name of digits for the number of some other user.
    let listed = is_name(name).then(|| run_tool("id", &["-G", "--", name])).flatten();
    match listed.and_then(|line| parse_groups(&line)) {
        Some(groups) => unistd::setgroups(&groups),
        None => unistd::initgroups(&CString::new(name).map_err(|_| nix::Error::EINVAL)?, gid),
    }
}

fn named_entry(database: &str, name: &str) -> Option<Vec<u8>> {
    is_name(name).then(|| run_tool("getent", &["--", database, name]))?
}

/// Whether `getent` would treat `text` as a name. It takes anything that `strtoul` accepts, such as ` +0`, as a numeric
/// id, and would then answer with another account.
fn is_name(text: &str) -> bool {
    !text.trim_start().trim_start_matches(['+', '-']).bytes().all(|byte| byte.is_ascii_digit())
}

/// The first line of a system tool's answer. A dynamic binary needs none, because its C library knows as much.
fn run_tool(tool: &str, args: &[&str]) -> Option<Vec<u8>> {
    if !is_static() {
        return None;
    }
    let mut command = Command::new(tool);
    command.args(args).env_clear().env("PATH", SYSTEM_PATH).stdin(Stdio::null()).stderr(Stdio::null());
    let answer = command.output().ok().filter(|answer| answer.status.success())?;
    answer.stdout.split(|byte| *byte == b'\n').next().map(Vec::from)
}

/// Only the last crate is compiled with `+crt-static`, so `cfg!` cannot tell. A static binary has no loader.
#[allow(unsafe_code)]
fn is_static() -> bool {
    // SAFETY: it only reads the vector that the kernel gave this process.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

fn parse_user(line: &[u8]) -> Option<User> {
    let fields: Vec<_> = line.split(|byte| *byte == b':').collect();
    let [name, _, uid, gid, .., home, shell] = fields[..] else { return None };
    Some(User {
        name: String::from_utf8_lossy(name).into(),
        uid: Uid::from_raw(number(uid)?),
        gid: Gid::from_raw(number(gid)?),
        home: OsStr::from_bytes(home).into(),
        shell: OsStr::from_bytes(shell).into(),
    })
}

fn parse_groups(line: &[u8]) -> Option<Vec<Gid>> {
    line.split(|byte| *byte == b' ').map(|word| number(word).map(Gid::from_raw)).collect()
}

/// Parses a uid or gid. The kernel takes `u32::MAX` to mean "do not change", which would leave a job running as root,
/// so that value is refused.
fn number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok().filter(|number| *number != u32::MAX)
}

impl From<unistd::User> for User {
    fn from(user: unistd::User) -> User {
        User { name: user.name, uid: user.uid, gid: user.gid, home: user.dir, shell: user.shell }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tools_answers_are_read_and_a_broken_one_is_nobody() {
        let ann = parse_user(b"ann@corp:*:70001:513:Ren\xe9, room 4:/home/ann b:").unwrap();
        assert_eq!((ann.name.as_str(), ann.uid.as_raw(), ann.gid.as_raw()), ("ann@corp", 70001, 513));
        assert_eq!((ann.home, ann.shell), ("/home/ann b".into(), PathBuf::new()));
        for broken in ["", "ann:x:1:1", "ann:x::1::/:/bin/sh", "ann:x:4294967295:1::/:/bin/sh"] {
            assert_eq!(parse_user(broken.as_bytes()), None, "{broken}");
        }
        assert_eq!(parse_groups(b"513 27"), Some(vec![Gid::from_raw(513), Gid::from_raw(27)]));
        assert_eq!(parse_groups(b""), None);
    }

    #[test]
    fn what_a_tool_would_take_for_a_number_is_not_asked_as_a_name() {
        assert!(["0", "+0", " 0", "-0", ""].iter().all(|text| !is_name(text)));
        assert!(["ann", "0day", "-s"].iter().all(|text| is_name(text)));
    }
}
