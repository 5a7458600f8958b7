//! Makes the order that starts an attempt.

use super::{Leader, cost};
use crate::course::Course;

use crate::link::{Start, Task};
use crate::records::HostRecord;
use crate::{Action, Attempt, Content, HostName, JobKey, Refusal, UserState};

impl Leader {
    /// Fails if one of the step's templates does, or if its user's rights, as they now stand, do not allow it.
    pub(super) fn start_order(&self, attempt: &Attempt) -> Result<Box<Start>, Refusal> {
        let course = &self.runs[&attempt.id.run].course;
        self.check_host_features(&attempt.host, &course.step(attempt.id.job.step).requires)?;
        let step =
            course.expand(attempt.id.job, self.subject(course, attempt.id.job, Some(&attempt.host)), &self.meter)?;
        let rights = self.operator(&course.record.user, UserState::Expired)?;
        rights.check_account(&step.user)?;
        if self.reaches(&rights, &attempt.host) == Some(false) {
            return Err(rights.beyond(&format!("host {} now", attempt.host)));
        }
        let secrets = self.deliveries(&step, &rights, &attempt.host)?;
        // A reboot outlasts any lease. Its locks are safe all the same, because it is never lost to silence.
        let (grace, guarded) = (step.grace(), step.is_guarded() && !step.is_reboot());
        let max_output = step.output_limit();
        let (argv, task) = match step.action {
            Action::Exec(argv) => (argv, None),
            Action::Shell(text) => (vec!["/bin/sh".to_owned(), "-c".to_owned(), text], None),
            Action::Script(script) => (script.args, Some(Task::Script(script.content))),
            Action::Sync(sync) => (Vec::new(), Some(Task::Sync(sync))),
            Action::Fetch(fetch) => (Vec::new(), Some(Task::Fetch(fetch))),
            Action::Reboot(argv) => (argv, Some(Task::Reboot)),
            Action::Ssh(login) => (Vec::new(), Some(Task::Ssh(login))),
        };

        let mut env = step.env;
        env.insert("LEASEHAND_HOST".to_owned(), attempt.host.to_string());
        env.insert("LEASEHAND_RUN".to_owned(), attempt.id.run.to_string());
        env.insert("LEASEHAND_ATTEMPT".to_owned(), attempt.id.number.to_string());
        env.insert("LEASEHAND_FENCE".to_owned(), attempt.fence.to_string());
        let texts = argv.iter().chain(env.values()).map(String::len);
        let stdin = if let Some(Content::Inline(bytes)) = &step.stdin { bytes.len() } else { 0 };
        self.meter.charge(cost::of_bytes(texts.sum::<usize>() + stdin));
        Ok(Box::new(Start {
            attempt: attempt.id,
            trace: course.record.trace_of(attempt),
            argv,
            task,
            env,
            secrets,
            cwd: step.cwd,
            user: step.user,
            stdin: step.stdin,
            timeout: step.timeout,
            grace,
            max_output,
            guarded,
            lost_after: step.lost_after.unwrap_or_default(),
            requires: step.requires,
        }))
    }

    /// The host that a job's templates see: the one that it is for, or for any host the one that executes it.
    pub(super) fn subject<'a>(
        &'a self,
        course: &Course,
        key: JobKey,
        executor: Option<&HostName>,
    ) -> Option<&'a HostRecord> {
        self.hosts.get(course.subject(key).or(executor)?).map(|host| &host.record)
    }
}
