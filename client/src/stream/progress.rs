//! Derives progress ticks for a run's attempts from their events, on this process's steady clock.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use leasehand_types::limits::MAX_DURATION;
use tokio::time::Instant;

use crate::{AttemptId, Event, EventKind, Job, JobState, Timestamp};

const MIN_PERIOD: Duration = Duration::from_millis(10);

/// A report that a job is still running. The cluster does not store these.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The job as it stood when the attempt started.
    pub job: Job,
    /// The attempt that is running.
    pub attempt: AttemptId,
    /// How long ago it started.
    pub spent: Duration,
    /// How long until its time-out, if it has one.
    pub left: Option<Duration>,
}

pub(super) struct Ticker {
    period: Duration,
    running: HashMap<AttemptId, Running>,
    due: BTreeSet<(Instant, AttemptId)>,
}

struct Running {
    job: Job,
    /// When its start arrived here, and how old that news was.
    seen: Instant,
    age: Duration,
    due: Instant,
}

impl Ticker {
    pub fn new(period: Duration) -> Ticker {
        Ticker { period: period.clamp(MIN_PERIOD, MAX_DURATION), running: HashMap::new(), due: BTreeSet::new() }
    }

    /// `sent` is by the controller's clock, as the event's time is, so this machine's wall clock plays no part.
    pub fn observe(&mut self, event: &Event, sent: Timestamp, now: Instant) {
        let Some((job, attempt)) = event.job.as_ref().and_then(|job| Some((job, job.attempts.last()?))) else { return };
        if event.kind == EventKind::JobStarted {
            let age = sent.since(event.time);
            // An old start may be history, with its end just behind it, so it waits a whole period.
            let due = now + self.period.checked_sub(age).unwrap_or(self.period);
            self.running.insert(attempt.id, Running { job: job.clone(), seen: now, age, due });
            self.due.insert((due, attempt.id));
        } else if attempt.state != JobState::Running
            && let Some(ended) = self.running.remove(&attempt.id)
        {
            self.due.remove(&(ended.due, attempt.id));
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|(due, _)| *due)
    }

    /// A tick that was due by `by`. Those that a slow reader missed are dropped, not bunched.
    pub fn take(&mut self, by: Instant, now: Instant) -> Option<Progress> {
        self.next_due().filter(|due| *due <= by)?;
        let (due, attempt) = self.due.pop_first()?;
        let running = self.running.get_mut(&attempt)?;
        running.due = Some(due + self.period).filter(|next| *next > now).unwrap_or(now + self.period);
        self.due.insert((running.due, attempt));
        let spent = running.age + (now - running.seen);
        let left = running.job.timeout.map(|timeout| timeout.saturating_sub(spent));
        Some(Progress { job: running.job.clone(), attempt, spent, left })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Attempt;

    const SECOND: Duration = Duration::from_secs(1);

    fn event(kind: EventKind, state: JobState) -> Event {
        let (mut event, mut job, mut attempt) = (Event::default(), Job::default(), Attempt::default());
        attempt.state = state;
        (job.timeout, job.attempts) = (Some(100 * SECOND), vec![attempt]);
        (event.kind, event.job) = (kind, Some(job));
        event
    }

    #[test]
    fn a_job_that_started_long_ago_counts_from_then_and_stops_ticking_at_its_end() {
        let (mut ticker, start) = (Ticker::new(SECOND), Instant::now());
        ticker.observe(&event(EventKind::JobStarted, JobState::Running), Timestamp(40_000), start);
        assert_eq!(ticker.take(start, start), None);
        let tick = ticker.take(start + SECOND, start + SECOND).unwrap();
        assert_eq!((tick.spent, tick.left), (41 * SECOND, Some(59 * SECOND)));
        ticker.observe(&event(EventKind::JobRetrying, JobState::Failed), Timestamp(0), start + SECOND);
        assert_eq!(ticker.next_due(), None);
    }

    #[test]
    fn a_reader_that_was_away_gets_one_tick() {
        let (mut ticker, start) = (Ticker::new(SECOND), Instant::now());
        ticker.observe(&event(EventKind::JobStarted, JobState::Running), Timestamp(0), start);
        let later = start + 500 * SECOND;
        assert_eq!(ticker.take(later, later).unwrap().left, Some(Duration::ZERO));
        assert_eq!(ticker.take(later, later), None);
    }
}
