//! An attempt's supervisor and process. It enforces the time-out and the lease by itself, and outlives the agent.

use leasehand_model::agent::Lease;
use leasehand_model::link::{Start, Task};
use leasehand_model::{Ending, HostName, Outcome};

use super::clock::Clock;
use super::context::{SimContext, SimEvent, millis};
use super::{Call, Ms, Program, Sabotage};
use crate::history::Process;

/// How long a process takes to die of TERM.
const DYING: Ms = 20;

#[derive(Clone)]
pub(super) struct Supervisor {
    pub start: Box<Start>,
    /// What it has written down, once the process has ended.
    pub outcome: Option<Outcome>,
    /// The running agent has been given that.
    pub collected: bool,
    program: Program,
    /// Its place among the history's processes.
    process: usize,
    began: Ms,
    heeds_lease: bool,
    /// Why it was sent TERM, and when it dies of that or of KILL.
    pending_kill: Option<(Ending, Ms)>,
}

impl Supervisor {
    pub fn spawn(ctx: &mut SimContext, host: &HostName, start: Box<Start>) -> Supervisor {
        if let Some(Task::Refuse(reason)) = &start.task {
            let mut outcome = killed(Ending::NotStarted);
            outcome.detail = reason.clone();
            let (program, process, began, heeds_lease, collected, pending_kill) = Default::default();
            return Supervisor {
                start,
                outcome: Some(outcome),
                program,
                process,
                began,
                heeds_lease,
                collected,
                pending_kill,
            };
        }
        trace!(ctx, "{host} starts {}", start.attempt);
        let fence = start.env["LEASEHAND_FENCE"].parse().expect("a fence is a number");
        let (args, env) = (start.argv.clone(), start.env.clone());
        let process = Process { host: host.clone(), fence, started: ctx.time(), args, env, ..Default::default() };
        ctx.history.processes.push(process);
        if matches!(start.task, Some(Task::Save(_))) {
            let call = Call::SaveArtifact(start.attempt, host.clone());
            ctx.after(0, SimEvent::Act(Box::new(move |world| _ = world.send(call))));
        }
        Supervisor {
            program: Program::of(&start),
            process: ctx.history.processes.len() - 1,
            began: ctx.now,
            heeds_lease: start.guarded && !ctx.is_sabotaged(Sabotage::OutliveLease),
            start,
            outcome: None,
            collected: false,
            pending_kill: None,
        }
    }

    /// Does what is due, and returns when more is.
    pub fn wake(&mut self, ctx: &mut SimContext, clock: Clock, lease: Lease) -> Option<Ms> {
        if self.outcome.is_some() {
            return None;
        }
        let timeout = self.start.timeout.map(|timeout| (self.began + millis(timeout), Ending::TimedOut));
        let expiry =
            self.heeds_lease.then(|| (clock.when(lease.deadline(self.start.lost_after)), Ending::LeaseExpired));
        let limit = timeout.into_iter().chain(expiry).min();
        let exit = self.began + self.program.runtime;
        if let Some((_, ending)) = limit.filter(|(due, _)| *due <= ctx.now && *due < exit) {
            self.terminate(ctx.now, ending);
        }
        match self.pending_kill {
            Some((ending, death)) if ctx.now >= death => self.end(ctx, killed(ending)),
            Some((_, death)) => return Some(death),
            None if ctx.now >= exit => self.end(ctx, self.program.outcome(&self.start)),
            None => return Some(limit.map_or(exit, |(due, _)| due.min(exit))),
        }
        None
    }

    pub fn terminate(&mut self, now: Ms, ending: Ending) {
        let grace = millis(self.start.grace);
        self.pending_kill.get_or_insert((ending, now + if self.program.stubborn { grace } else { DYING.min(grace) }));
    }

    /// The process is dead, and nobody saw how it ended.
    pub fn vanish(&mut self, ctx: &mut SimContext) {
        if self.outcome.is_none() {
            self.end(ctx, killed(Ending::Unknown));
        }
    }

    /// What a copy of the disk shows of it on another machine.
    pub fn copied(&self) -> Supervisor {
        let mut unknown = killed(Ending::Unknown);
        unknown.ran = true;
        Supervisor { outcome: self.outcome.clone().or(Some(unknown)), ..self.clone() }
    }

    fn end(&mut self, ctx: &mut SimContext, mut outcome: Outcome) {
        trace!(ctx, "{} ends: {} {:?}", self.start.attempt, outcome.ending, outcome.exit_code);
        let now = ctx.time();
        let process = &mut ctx.history.processes[self.process];
        process.ended = Some(now);
        process.exit_code = outcome.exit_code;
        outcome.ran = true;
        outcome.runtime = now - process.started;
        if self.start.task == Some(Task::Reboot) && outcome.exit_code == Some(0) {
            let host = process.host.clone();
            // The shutdown races with the report of this result.
            let (delay, length, abruptly) = (ctx.rng.u64(..8), ctx.rng.u64(..2 * ctx.setup.lease), ctx.rng.bool());
            let reboot = move |world: &mut super::World| {
                let index = world.machines.iter().position(|machine| machine.name == host);
                world.reboot(index.expect("the host has a machine"), length, abruptly);
            };
            ctx.after(delay, SimEvent::Act(Box::new(reboot)));
        }
        self.outcome = Some(outcome);
    }
}

fn killed(ending: Ending) -> Outcome {
    let mut outcome = Outcome::default();
    outcome.ending = ending;
    outcome
}
