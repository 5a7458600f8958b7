//! Finds and signals a job's processes through /proc, without hitting a stranger that reused a pid.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open, pidfd_send_signal};

/// One process of this boot. A reused pid has another start time.
#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Process {
    #[prost(int32, tag = "1")]
    pub pid: i32,
    #[prost(uint64, tag = "2")]
    started: u64,
}

/// What /proc/PID/stat says about one process.
#[derive(Clone, Copy)]
pub struct ProcessInfo {
    pub process: Process,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// It only waits to be reaped.
    pub dead: bool,
}

impl Process {
    pub fn of(pid: i32) -> Option<Process> {
        ProcessInfo::read(pid).map(|row| row.process)
    }

    pub fn own() -> Option<Process> {
        Process::of(rustix::process::getpid().as_raw_pid())
    }

    pub fn exists(self) -> bool {
        Process::of(self.pid) == Some(self)
    }

    /// A zombie still exists, and is not alive.
    pub fn is_alive(self) -> bool {
        ProcessInfo::read(self.pid).is_some_and(|row| row.process == self && !row.dead)
    }

    /// A descriptor that becomes readable when the process ends.
    pub fn open(self) -> Result<OwnedFd, Errno> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        // The pid could have been reused before it was opened. If it still has our start time now, it had then too, so
        // the descriptor refers to the right process.
        if self.exists() { Ok(pidfd) } else { Err(Errno::SRCH) }
    }

    pub fn signal(self, signal: Signal) {
        let _ = match (self.open(), Pid::from_raw(self.pid)) {
            (Ok(pidfd), _) => pidfd_send_signal(pidfd, signal),
            // Old kernels and some sandboxes have no pidfds.
            (Err(_), Some(pid)) if self.exists() => kill_process(pid, signal),
            (Err(_), _) => Ok(()),
        };
    }
}

impl ProcessInfo {
    fn read(pid: i32) -> Option<ProcessInfo> {
        let (mut path, mut line) = ([0; 32], [0; 1024]);
        write!(&mut path[..], "/proc/{pid}/stat").ok()?;
        let file = rustix::fs::open(CStr::from_bytes_until_nul(&path).ok()?, OFlags::CLOEXEC, Mode::empty()).ok()?;
        let length = rustix::io::read(file, &mut line).ok()?;
        // The name in brackets may hold anything, brackets too.
        let after_name = line[..length].iter().rposition(|byte| *byte == b')')? + 1;
        let mut words = str::from_utf8(&line[after_name..length]).ok()?.split_ascii_whitespace();
        let fields: [&str; 20] = std::array::from_fn(|_| words.next().unwrap_or_default());
        let number = |index: usize| fields[index].parse::<i32>().ok();
        Some(ProcessInfo {
            process: Process { pid, started: fields[19].parse().ok()? },
            parent: number(1)?,
            group: number(2)?,
            session: number(3)?,
            // A process whose first thread has ended looks like a zombie while its other threads run.
            dead: matches!(fields[0], "Z" | "X") && number(17)? <= 1,
        })
    }
}

/// Every process that is visible.
pub fn table() -> Vec<ProcessInfo> {
    let names = fs::read_dir("/proc").into_iter().flatten().flatten();
    names.filter_map(|entry| ProcessInfo::read(entry.file_name().to_str()?.parse().ok()?)).collect()
}

/// The rows that `is_root` picks, and all their descendants.
pub fn with_descendants(table: &[ProcessInfo], is_root: impl Fn(&ProcessInfo) -> bool) -> Vec<ProcessInfo> {
    let (mut found, rest): (Vec<ProcessInfo>, Vec<ProcessInfo>) = table.iter().partition(|row| is_root(row));
    let mut children = HashMap::<i32, Vec<ProcessInfo>>::new();
    for row in rest {
        children.entry(row.parent).or_default().push(row);
    }
    let mut next = 0;
    while let Some(&ProcessInfo { process: parent, .. }) = found.get(next) {
        // Reading /proc takes time, in which a parent can exit and its pid be reused. A child that is older than its
        // supposed parent belonged to the pid's earlier owner, and is left out.
        let own = children.remove(&parent.pid).into_iter().flatten();
        found.extend(own.filter(|child| child.process.started >= parent.started));
        next += 1;
    }
    found
}

/// Signals each of `rows` once.
///
/// A process can fork after the table was read, and the new child would be missed. A signal to a process group has no
/// such race, so it is used for each group that is known to be the job's: one in `session`, or in a session that one of
/// the rows leads. Other processes are signalled one by one.
pub fn signal_all(rows: &[ProcessInfo], session: Option<i32>, signal: Signal) {
    let pids: HashSet<i32> = rows.iter().map(|row| row.process.pid).collect();
    let own_group = rustix::process::getpgrp().as_raw_pid();
    let mut signalled = HashSet::new();
    for row in rows {
        if signalled.contains(&row.group) {
            continue;
        }
        let ours =
            row.group > 1 && row.group != own_group && (Some(row.session) == session || pids.contains(&row.session));
        // The group's id could have been reused since the table was read, but not while it has a member. So this checks
        // that the process is still in it.
        let stands = || {
            ProcessInfo::read(row.process.pid).is_some_and(|now| now.process == row.process && now.group == row.group)
        };
        match Pid::from_raw(row.group) {
            Some(group) if ours && stands() && kill_process_group(group, signal).is_ok() => {
                signalled.insert(row.group);
            }
            _ => row.process.signal(signal),
        }
    }
}
