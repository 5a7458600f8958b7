//! Decides whether a job gets another attempt, and after what pause.

use std::time::Duration;

use crate::admission::clipped;
use crate::job::RetryPolicy;
use crate::limits::{MAX_DETAIL_BYTES, MAX_REQUEUES};
use crate::records::JobRecord;
use crate::syntax::{format_duration, parse_duration};
use crate::{Ending, JobState, Moment};

/// The exit code with which a job asks to go back in the queue: EX_TEMPFAIL.
const TRY_LATER: i32 = 75;

/// The pause before the next attempt of a job whose last one has just ended, if it gets one.
///
/// A job may ask for that itself, with a special exit code and the output `retry_after`. That uses up none of its
/// retries, and the record's reason then says what came of the request.
pub(super) fn next_try(
    record: &mut JobRecord,
    policy: &RetryPolicy,
    now: Moment,
    rng: &mut fastrand::Rng,
) -> Option<Duration> {
    let attempt = record.job.attempts.last()?;
    let asking =
        attempt.result.as_ref().filter(|result| (result.ending, result.exit_code) == (Ending::Exited, Some(TRY_LATER)));
    match asking.and_then(|result| result.outputs.get("retry_after")).map(|text| parse_duration(text)) {
        Some(Ok(pause)) if record.requeues < MAX_REQUEUES => {
            record.requeues += 1;
            record.job.reason = format!("it asked to be retried after {}", format_duration(pause));
            return Some(pause);
        }
        Some(Ok(_)) => record.job.reason = format!("it asked to be retried more than {MAX_REQUEUES} times"),
        Some(Err(error)) => {
            record.job.reason = clipped(&format!("its retry_after is wrong: {error}"), MAX_DETAIL_BYTES)
        }
        None => {}
    }
    let allowed = match attempt.state {
        JobState::Failed | JobState::TimedOut => policy.after_failure,
        JobState::Lost => policy.after_loss,
        _ => 0,
    };
    let used = attempt.id.number - 1 - record.requeues;
    let pause = backoff(policy, used, rng);
    let Some(until) = policy.until else { return (used < allowed).then_some(pause) };
    // The many failures of a step with `until` are expected, and use up none of its retries after a loss.
    if attempt.state == JobState::Lost {
        let losses = record.job.attempts.iter().filter(|attempt| attempt.state == JobState::Lost).count();
        return (losses as u32 <= allowed && used < policy.after_failure).then_some(pause);
    }
    let left = (record.first_try + until).since(now);
    if used < allowed && !left.is_zero() {
        return Some(pause.min(left));
    }
    if allowed > 0 {
        let last = if record.job.reason.is_empty() { String::new() } else { format!(": {}", record.job.reason) };
        record.job.reason = format!("still failing after {}{last}", format_duration(until));
    }
    None
}

/// Exponential backoff with jitter, after `used` earlier retries.
fn backoff(&RetryPolicy { first_delay, max_delay, .. }: &RetryPolicy, used: u32, rng: &mut fastrand::Rng) -> Duration {
    let pause = first_delay.saturating_mul(1 << used.min(30)).min(max_delay).mul_f64(1.0 + rng.f64() / 4.0);
    if pause <= max_delay {
        return pause;
    }
    // Cutting the jitter off at the cap would make all jobs retry in step again, so the excess shortens the pause.
    (max_delay - (pause - max_delay)).max(first_delay.min(max_delay))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_cap_and_still_differ_there() {
        let (first_delay, max_delay) = (Duration::from_secs(1), Duration::from_secs(60));
        let policy = RetryPolicy { after_failure: 0, after_loss: 0, until: None, first_delay, max_delay };
        let mut rng = fastrand::Rng::with_seed(1);
        let mut seconds = |used| backoff(&policy, used, &mut rng).as_secs_f64();
        assert!((1.0..=1.25).contains(&seconds(0)) && (8.0..=10.0).contains(&seconds(3)));
        let capped = [seconds(20), seconds(999)];
        assert!(capped[0] != capped[1] && capped.iter().all(|pause| (45.0..=60.0).contains(pause)), "{capped:?}");
    }
}
