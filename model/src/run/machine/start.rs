//! The gates before a run's first stage: the run that it follows, its delay, its approvals, its windows and its lock.

use super::{Effect, Gate, Turn};
use crate::RunState;
use crate::records::Stop;
use crate::request::Origin;
use crate::run::Execution;

impl Turn<'_> {
    /// What keeps the run from beginning. This may also stop it.
    pub(super) fn check_start(&mut self) -> Option<Gate> {
        let cleared = self.check_clearance();
        let cleared = self.check_start_approvals().or(cleared);
        let Some(lock) = self.run.run_lock().filter(|_| !self.run.execution.progress.holds_run_lock) else {
            return cleared;
        };
        let gate = cleared.or_else(|| self.check_pause_and_windows());
        self.effects.push(if gate.is_some() { Effect::WithdrawRunLock(lock) } else { Effect::RequestRunLock(lock) });
        gate.or(Some(Gate::RunLock))
    }

    /// The gates before every stage and batch. A rollback mends things, so it heeds no window.
    pub(super) fn check_pause_and_windows(&mut self) -> Option<Gate> {
        let Execution { plan, progress, .. } = &self.run.execution;
        if progress.paused_by.is_some() {
            return Some(Gate::Paused);
        }
        Some(Gate::Window(
            plan.windows.check_open(self.cx.now().wall, &self.cx.meter).err().filter(|_| !plan.is_rollback)?.opens,
        ))
    }

    /// The gates that a run passes only once: the run that it follows, and its delay. Its time-out counts from there.
    fn check_clearance(&mut self) -> Option<Gate> {
        let Execution { record, plan, progress, .. } = &self.run.execution;
        if progress.cleared.is_some() {
            return None;
        }
        if let Some(awaited) = record.after {
            let state = self.surroundings.awaited.unwrap_or(RunState::Failed);
            if !state.is_final() {
                return Some(Gate::After(awaited));
            }
            // A schedule's run only waits its turn, however the one before it ends.
            if state != RunState::Succeeded && !matches!(plan.origin, Origin::Schedule(_)) {
                self.stop(Stop::after(awaited, state), "system");
                return Some(Gate::After(awaited));
            }
        }
        let (due, now) = (record.submitted + plan.delay, self.cx.now().steady);
        if now < due {
            return Some(Gate::Delay(due));
        }
        self.run.execution.progress.cleared = Some(now);
        self.is_dirty = true;
        None
    }

    pub(super) fn take_run_lock(&mut self) {
        self.run.execution.progress.holds_run_lock = true;
        self.is_dirty = true;
        self.advance();
    }
}
