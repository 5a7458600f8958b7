//! Carries out a sync or fetch in the supervisor's child, which by now has only the rights of the job's user.

use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use leasehand_model::link::{Start, Task};
use leasehand_model::{Fetch, FileSync};
use leasehand_tree::fetch::Selection;
use leasehand_tree::sync::{Basis, Placement, Supply, apply};
use leasehand_tree::{Links, Manifest, Owner, shown};

use super::supply::{AgentSupply, stops};
use crate::users;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error("there is no {0} {1:?} on this host")]
    Unknown(&'static str, String),
    #[error("the list of files does not match its SHA-256; its stored copy is damaged")]
    Damaged,
    #[error("cannot write to LEASEHAND_OUTPUT: {0}")]
    Output(io::Error),
    #[error("cannot write the playbook's folder: {0}")]
    Play(io::Error),
    #[error("the host cannot catch signals: {0}")]
    Signals(#[from] nix::Error),
    #[error("the controller refused the artifact: {0}")]
    Refused(String),
    #[error("the agent stopped or restarted before the artifact was saved; run the step again")]
    AgentGone,
    #[error(transparent)]
    Tree(#[from] leasehand_tree::Error),
}

pub fn sync(sync: &FileSync, home: &Path, output: &Path) -> Result<(), TransferError> {
    let mut supply = AgentSupply::new(Box::new(io::stdout()), sync.dry_run)?;
    let synced = sync_from(&mut supply, sync, home);
    let _ = supply.changes.flush();
    let dry_run = if sync.dry_run { "dry_run=true\n" } else { "" };
    let said = std::fs::write(output, format!("changed={}\n{dry_run}", supply.changed));
    synced.and(said.map_err(TransferError::Output))
}

/// The same with no report, in a process that goes on to run a program.
pub fn sync_quietly(sync: &FileSync) -> Result<(), TransferError> {
    sync_from(&mut AgentSupply::new(Box::new(io::sink()), false)?, sync, Path::new("/"))?;
    Ok(stops().thread_unblock()?)
}

pub fn fetch(fetch: &Fetch, home: &Path, output: &Path, limit: u64) -> Result<(), TransferError> {
    std::fs::write(output, "changed=false\n").map_err(TransferError::Output)?;
    // Standard output itself would look for line ends in every piece.
    let out = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned().map_err(leasehand_tree::Error::Cut)?);
    let skipped = |path: &Path| _ = writeln!(io::stderr(), "skipped {}: it is a device, socket or pipe", shown(path));
    let selection = Selection {
        src: &from_home(&fetch.src, home)?,
        links: Links::on_host(fetch.follow_unsafe_links),
        excludes: &fetch.excludes,
        sparse: fetch.sparse,
    };
    Ok(leasehand_tree::fetch::send(&selection, limit, BufWriter::with_capacity(64 << 10, out), skipped)?)
}

fn sync_from(supply: &mut AgentSupply, sync: &FileSync, home: &Path) -> Result<(), TransferError> {
    let uid = id("user", &sync.owner, |name| Some(users::user_named(name)?.uid.as_raw()))?;
    let gid = id("group", &sync.group, |name| Some(users::group_named(name)?.as_raw()))?;
    let source = sync.sources.first().ok_or(TransferError::Damaged)?;
    let mut manifest = vec![0; source.tree.size.min(leasehand_tree::MAX_MANIFEST_BYTES) as usize];
    let read =
        supply.request(&[], manifest.len() as u64, Basis::default()).and_then(|()| supply.read_exact(&mut manifest));
    read.map_err(leasehand_tree::Error::Cut)?;
    if hex::encode(digest(&SHA256, &manifest)) != source.tree.sha256 {
        return Err(TransferError::Damaged);
    }
    let placement = Placement {
        dest: &from_home(&sync.dest, home)?,
        links: Links::on_host(sync.follow_unsafe_links),
        owner: Owner { uid, gid },
        mode: sync.mode,
        keep_modes: sync.keep_modes,
        in_place: sync.in_place,
        delete: sync.delete,
        dry_run: sync.dry_run,
        diff: sync.diff,
        secret_digests: &sync.secret_digests,
        excludes: &sync.excludes,
        templates: &source.templates,
    };
    let mut cache = supply.recall(!sync.checksum).map_err(leasehand_tree::Error::Cut)?;
    apply(&Manifest::decode(manifest.into())?, &placement, supply, &mut cache)?;
    // The files are in place, whatever has become of the agent.
    _ = supply.remember(cache);
    Ok(())
}

/// Takes a name, a number or nothing. To the kernel, the highest number means "leave it as it is".
fn id(what: &'static str, name: &str, find: impl Fn(&str) -> Option<u32>) -> Result<Option<u32>, TransferError> {
    if name.is_empty() {
        return Ok(None);
    }
    let found = find(name).or(name.parse().ok().filter(|number| *number != u32::MAX));
    found.map(Some).ok_or_else(|| TransferError::Unknown(what, name.into()))
}

/// Reads `~` and `~USER` as a shell does.
pub fn from_home(path: &str, home: &Path) -> Result<PathBuf, TransferError> {
    let Some(rest) = path.strip_prefix('~') else { return Ok(path.into()) };
    let (name, rest) = rest.split_once('/').unwrap_or((rest, ""));
    let home = match name {
        "" => home.to_owned(),
        _ => users::user_named(name).ok_or_else(|| TransferError::Unknown("user", name.into()))?.home,
    };
    Ok(home.join(rest.trim_start_matches('/')))
}

/// Enters a job's working directory. A transfer's relative path counts from there, so the rule on links binds it too.
pub fn change_directory(start: &Start) -> io::Result<()> {
    let links = match &start.task {
        Some(Task::Sync(sync)) => Links::on_host(sync.follow_unsafe_links),
        Some(Task::Fetch(fetch)) => Links::on_host(fetch.follow_unsafe_links),
        Some(Task::Save(save)) => Links::on_host(save.follow_unsafe_links),
        _ => return std::env::set_current_dir(&start.cwd),
    };
    let dir = leasehand_tree::open_directory(start.cwd.as_ref(), links).map_err(io::Error::other)?;
    Ok(rustix::process::fchdir(dir)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tilde_names_a_home_and_never_a_directory() {
        let path = |text| from_home(text, Path::new("/home/own"));
        assert_eq!(path("~/a").unwrap(), Path::new("/home/own/a"));
        assert_eq!(path("~root/a").unwrap(), users::user_named("root").unwrap().home.join("a"));
        assert_eq!(path("./~root").unwrap(), Path::new("./~root"));
        assert!(matches!(path("~no-such-user/a"), Err(TransferError::Unknown("user", _))));
    }
}
