//! Looks at processes through `/proc`, and signals them by id.

use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

/// Whether the process exists, if only as a zombie.
pub fn exists(pid: u32) -> bool {
    state(pid).is_some()
}

/// Whether the process exists and is no zombie.
pub fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|state| !matches!(state, 'Z' | 'X'))
}

/// The letter that `ps` shows, such as `T` for a stopped process.
pub fn state(pid: u32) -> Option<char> {
    status_field(pid, "State:")?.chars().next()
}

/// The parent's id.
pub fn parent(pid: u32) -> Option<u32> {
    status_field(pid, "PPid:")?.parse().ok()
}

/// Resident memory now, in bytes.
pub fn memory(pid: u32) -> Option<u64> {
    kibibytes(pid, "VmRSS:")
}

/// The most resident memory that the process has ever had, in bytes.
pub fn peak_memory(pid: u32) -> Option<u64> {
    kibibytes(pid, "VmHWM:")
}

/// The CPU time that all the process's threads have used, in whole clock ticks.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The user and system times are the twelfth and thirteenth fields after the name, which may hold anything.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks = times.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<u64>>()?;
    Some(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
}

/// How many descriptors the process has open.
pub fn descriptors(pid: u32) -> Option<usize> {
    Some(fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count())
}

/// Sends a signal, and returns whether there was a process to take it.
pub fn signal(pid: u32, signal: Signal) -> bool {
    pid.try_into().ok().and_then(Pid::from_raw).is_some_and(|pid| kill_process(pid, signal).is_ok())
}

/// The processes, zombies included, whose [mark](super::Launch) is among `marks`.
pub(super) fn marked(marks: RangeInclusive<u64>) -> Vec<u32> {
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|pid| mark(*pid).is_some_and(|mark| marks.contains(&mark))).collect()
}

/// Kills marked processes until none is left to start another.
pub(super) fn kill_marked(marks: RangeInclusive<u64>) {
    for _ in 0..1000 {
        let alive: Vec<_> = marked(marks.clone()).into_iter().filter(|pid| is_alive(*pid)).collect();
        if alive.is_empty() {
            return;
        }
        // All stop before any dies, so that none can react to another's death, as after a power cut.
        for blow in [Signal::STOP, Signal::KILL] {
            alive.iter().for_each(|pid| _ = signal(*pid, blow));
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
}

fn mark(pid: u32) -> Option<u64> {
    field(pid, "limits", "Max file locks")?.parse().ok()
}

fn kibibytes(pid: u32, name: &str) -> Option<u64> {
    Some(status_field(pid, name)?.parse::<u64>().ok()? << 10)
}

fn status_field(pid: u32, name: &str) -> Option<String> {
    field(pid, "status", name)
}

fn field(pid: u32, file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    Some(text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.to_owned())
}
