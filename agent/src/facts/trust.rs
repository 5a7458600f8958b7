//! Checks that no other user could have chosen what a path in `--facts-dir` leads to.
//!
//! The agent runs these programs as root, and publishes what these files hold. So whoever could write one, or swap a
//! directory or link on the way to it, could run anything or read any secret.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// As in Linux.
const MAX_LINKS: u32 = 40;
const STICKY: u32 = 0o1000;

/// `path` must be absolute.
pub fn check(path: &Path) -> io::Result<()> {
    check_each_step(path, &mut 0)
}

/// The same for the directory itself, to which nobody else may add a file either.
pub fn check_directory(dir: &Path) -> io::Result<()> {
    check(dir)?;
    if is_open_to_others(&dir.metadata()?) { Err(writable(dir)) } else { Ok(()) }
}

/// It goes from the root down, so that what has passed can no longer be changed under what is checked next.
fn check_each_step(path: &Path, links: &mut u32) -> io::Result<()> {
    let me = rustix::process::geteuid().as_raw();
    for step in Vec::from_iter(path.ancestors()).into_iter().rev() {
        let found = step.symlink_metadata()?;
        if ![0, me].contains(&found.uid()) {
            return Err(io::Error::other(format!("{step:?} belongs to uid {}; give it to root", found.uid())));
        }
        if found.is_symlink() {
            *links += 1;
            if *links > MAX_LINKS {
                return Err(rustix::io::Errno::LOOP.into());
            }
            check_each_step(&step.parent().unwrap_or(step).join(step.read_link()?), links)?;
        } else if is_open_to_others(&found) && !(found.is_dir() && found.mode() & STICKY != 0) {
            // In a sticky directory, such as /tmp, others cannot replace what is ours.
            return Err(writable(step));
        }
    }
    Ok(())
}

fn is_open_to_others(found: &std::fs::Metadata) -> bool {
    let is_own_group = [0, rustix::process::getegid().as_raw()].contains(&found.gid());
    found.mode() & if is_own_group { 0o002 } else { 0o022 } != 0
}

fn writable(path: &Path) -> io::Error {
    io::Error::other(format!("other users can write to {path:?}; chmod go-w it"))
}
