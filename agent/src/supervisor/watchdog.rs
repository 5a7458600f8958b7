//! Waits for the job's end, and brings it about at a time-out, at the lease's end, or on an order.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use leasehand_model::agent::Lease;
use leasehand_model::{Ending, Moment};
use leasehand_proto::Wire;
use nix::sys::signal::{self, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::agent_socket::AgentSocket;
use super::outputs::OutputFile;
use super::pump::Pumps;
use super::sys;
use crate::clock::{self, NEVER};
use crate::messages::{AttemptSpec, AttemptStatus, Orders};
use crate::process_tree;
use crate::ssh_stdio::HeldPipes;

/// The least time between two statuses, so that a job's many small writes do not each wake the agent.
const STATUS_INTERVAL: Duration = Duration::from_millis(2);
/// KILL is normally repeated when a child exits. This is the fallback for a process that could not be signalled before.
const KILL_INTERVAL: Duration = Duration::from_secs(1);

/// Watches one job, and kills its process tree at its time-out, when its lease expires, or on the agent's order.
///
/// Create it before the job is forked, so that no orphan or SIGCHLD is missed, and then call [`Watchdog::watch`] once.
/// It needs nothing from the agent: if that dies, the last lease that it sent still expires on time. It runs on the
/// supervisor's main thread, and must never wait for the disk or the agent, since that would delay a kill.
///
/// A stop sends TERM to every descendant, and KILL after the grace until none is left.
pub struct Watchdog {
    spec: AttemptSpec,
    lease: Lease,
    signals: SignalFd,
    timer: OwnedFd,
    stopping: Option<Stopping>,
}

/// A stop that is under way. A later extension of the lease does not cancel it.
struct Stopping {
    ending: Ending,
    detail: String,
    kill_at: Moment,
}

/// How the job ended. If it was stopped, none of its processes is left.
pub struct JobEnd {
    pub ending: Ending,
    pub detail: String,
    pub exit: WaitStatus,
    pub lease: Lease,
}

impl Watchdog {
    /// From here on, every orphan among this process's descendants becomes its child.
    pub fn new(spec: AttemptSpec, lease: Lease) -> io::Result<Watchdog> {
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let caught =
            SigSet::from_iter([signal::SIGCHLD, signal::SIGTERM, signal::SIGINT, signal::SIGHUP, sys::WRITE_SIGNAL]);
        caught.thread_block()?;
        let signals = SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC)?;
        Ok(Watchdog { spec, lease, signals, timer, stopping: None })
    }

    /// Returns when `main` exits by itself or, after a stop has begun, when no descendant is left.
    pub fn watch(
        &mut self,
        main: Pid,
        socket: &mut AgentSocket,
        pumps: &mut Pumps,
        mut held: Option<&mut HeldPipes>,
        output: &OutputFile,
    ) -> io::Result<JobEnd> {
        output.keep_bounded();
        let (mut exit, mut status_owed, mut status_due) = (None, false, Moment(0));
        loop {
            // A job that has ended by itself is not stopped afterwards, so reaping comes before any reason to stop.
            let told_to_stop = self.take_signals(output)?;
            let childless = reap(main, &mut exit)?;
            if let Some(exit) = exit.filter(|_| childless || self.stopping.is_none()) {
                let (ending, detail) = match self.stopping.take() {
                    Some(stopping) => (stopping.ending, stopping.detail),
                    None => (Ending::Exited, String::new()),
                };
                return Ok(JobEnd { ending, detail, exit, lease: self.lease });
            }
            // If the clock were read after the socket, a pause between the two could hide an extension that came in
            // time, and a healthy job would be killed. Reading it first means that every extension sent before `now` is
            // seen.
            let now = clock::now();
            status_owed |= socket.receive(|orders| self.apply_orders(orders, pumps));
            status_owed |= pumps.take_progress_event();
            if let Err(error) = pumps.start_those_with_output() {
                self.stop(Ending::Unknown, error.to_string());
            }
            if let Some(held) = &mut held {
                held.close_input_if_ended();
                if held.is_abandoned() {
                    self.stop(Ending::Cancelled, "its agent has stopped".into());
                }
            }
            if told_to_stop {
                self.stop(
                    Ending::Unknown,
                    "the job's supervisor was told to stop; the host may be shutting down".into(),
                );
            }
            let mut wake_at = self.enforce(now);
            if status_owed && now >= status_due {
                socket.send(&AttemptStatus { lease: self.lease.into(), streams: pumps.progress(), outcome: None });
                status_owed = false;
                status_due = now + STATUS_INTERVAL;
            } else if status_owed {
                wake_at = wake_at.min(status_due);
            }
            self.sleep(wake_at, socket, pumps, held.as_deref(), status_owed)?;
        }
    }

    /// Sends TERM to the whole tree, unless that was done before.
    fn stop(&mut self, ending: Ending, detail: String) {
        if self.stopping.is_none() {
            let kill_at = self.spec.end_of_grace(clock::now(), self.lease);
            self.stopping = Some(Stopping { ending, detail, kill_at });
            // A stopped process handles TERM only once it runs again, so CONT follows.
            if self.spec.ssh {
                // An interactive shell ignores TERM, and expects to be hung up on.
                signal_descendants(&[Signal::HUP, Signal::TERM, Signal::CONT]);
            } else {
                signal_descendants(&[Signal::TERM, Signal::CONT]);
            }
        }
    }

    fn apply_orders(&mut self, orders: Orders, pumps: &Pumps) {
        if let Some(ending) = orders.kill {
            self.stop(Ending::from_wire(ending).unwrap_or(Ending::Unknown), String::new());
        }
        if let Some(lease) = orders.lease.map(Lease::from).filter(|lease| lease.from >= self.lease.from) {
            self.lease = lease;
        }
        pumps.release(&orders.stored);
    }

    /// Does what is due, and returns when the next thing will be.
    fn enforce(&mut self, now: Moment) -> Moment {
        let (expiry, timeout) = (self.spec.expiry(self.lease), self.spec.timeout());
        if now >= expiry.min(timeout) {
            self.stop(if timeout <= expiry { Ending::TimedOut } else { Ending::LeaseExpired }, String::new());
        }
        match &self.stopping {
            None => expiry.min(timeout),
            Some(stopping) if now < stopping.kill_at => stopping.kill_at,
            Some(_) => {
                signal_descendants(&[Signal::KILL]);
                now + KILL_INTERVAL
            }
        }
    }

    /// Returns whether there was a TERM or INT among them.
    fn take_signals(&self, output: &OutputFile) -> io::Result<bool> {
        let (mut told_to_stop, mut written) = (false, false);
        while let Some(caught) = self.signals.read_signal()? {
            told_to_stop |= matches!(caught.ssi_signo.cast_signed(), libc::SIGTERM | libc::SIGINT);
            written |= caught.ssi_signo == sys::WRITE_SIGNAL as u32;
        }
        // This asks for the next such signal. Inside the loop, a job that writes without pause could keep it from ending.
        if written {
            output.keep_bounded();
        }
        Ok(told_to_stop)
    }

    /// Sleeps until `until`, a signal, the end of a session's input, or activity on the socket or the pumps. While a
    /// status is being held back for the rate limit, the last two are not watched, since they could wake this loop again
    /// at once.
    fn sleep(
        &self,
        until: Moment,
        socket: &AgentSocket,
        pumps: &Pumps,
        held: Option<&HeldPipes>,
        holding_back: bool,
    ) -> io::Result<()> {
        let at = |ms: u64| Timespec { tv_sec: (ms / 1000) as _, tv_nsec: (ms % 1000 * 1_000_000) as _ };
        let alarm = Itimerspec { it_interval: at(0), it_value: at(if until == NEVER { 0 } else { until.0 }) };
        rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &alarm)?;
        let mut interests = vec![PollFd::new(&self.signals, PollFlags::IN), PollFd::new(&self.timer, PollFlags::IN)];
        interests.extend(held.and_then(HeldPipes::interest));
        if !holding_back {
            interests.extend(socket.interests().chain(pumps.interests()));
        }
        match rustix::event::poll(&mut interests, None) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// Reaps every child that has exited, and returns whether none is left. Orphans are reparented to a subreaper, so no
/// children means no descendants. A scan of /proc could not prove that, because it races with forks.
fn reap(main: Pid, exit: &mut Option<WaitStatus>) -> io::Result<bool> {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == main && exit.is_none() => *exit = Some(status),
            Ok(Some(_)) => {}
            Ok(None) => return Ok(false),
            Err(Errno::CHILD) => return Ok(true),
            Err(error) => return Err(error.into()),
        }
    }
}

fn signal_descendants(signals: &[Signal]) {
    let me = getpid().as_raw_pid();
    let descendants = process_tree::with_descendants(&process_tree::table(), |row| row.parent == me);
    for signal in signals {
        process_tree::signal_all(&descendants, Some(me), *signal);
    }
}
