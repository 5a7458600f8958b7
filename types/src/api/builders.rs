//! Methods that set the common fields of steps, stages and workflows in a chain. The other fields are assigned.

use std::time::Duration;

use bytes::Bytes;

use crate::{Action, Content, Lock, Script, Stage, Step, Workflow};

/// Defines a method for each field, of the same name, that sets it from one argument.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident($argument:ident: $type:ty) => $value:expr;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $field(self, $argument: $type) -> Self {
            Self { $field: $value, ..self }
        }
    )*};
}

/// Defines methods that each add a step to a list.
macro_rules! appenders {
    ($($(#[$doc:meta])* $method:ident => $list:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $method(mut self, step: Step) -> Self {
            self.$list.push(step);
            self
        }
    )*};
}

impl Step {
    /// Does any action.
    pub fn new(action: Action) -> Step {
        Step { action, ..Default::default() }
    }

    /// Sends a script to the host, and runs it with these arguments.
    pub fn script(content: Content, args: impl IntoIterator<Item = impl Into<String>>) -> Step {
        let args = args.into_iter().map(Into::into).collect();
        Step::new(Action::Script(Script { content, args, ..Default::default() }))
    }

    setters! {
        /// Names it.
        id(id: impl Into<String>) => id.into();
        /// Sets the working directory.
        cwd(dir: impl Into<String>) => dir.into();
        /// Runs it as this user.
        user(user: impl Into<String>) => user.into();
        /// Gives it up to 16 KiB as standard input. Larger input must be uploaded, and assigned to the field.
        stdin(bytes: impl Into<Bytes>) => Some(Content::Inline(bytes.into()));
        /// Limits the time of each attempt.
        timeout(timeout: Duration) => Some(timeout);
        /// Sets the time from TERM to KILL.
        grace(grace: Duration) => Some(grace);
        /// Whether it runs on one host with a free slot, and not on each.
        any(any: bool) => any;
        /// Allows so many further attempts.
        retries(retries: u32) => retries;
        /// Sets the wait before the first retry.
        retry_delay(delay: Duration) => Some(delay);
        /// Whether a lost attempt is retried too.
        retry_lost(retry_lost: bool) => retry_lost;
        /// Gives it a target of its own.
        hosts(target: impl Into<String>) => target.into();
        /// Skips each job for which this condition does not hold. The workflow needs [templates](Workflow::templates()).
        when(condition: impl Into<String>) => condition.into();
        /// Whether a host that fails it stays in the run.
        continue_on_error(continue_on_error: bool) => continue_on_error;
        /// Whether a failure fails neither its host nor the run.
        ignore_errors(ignore_errors: bool) => ignore_errors;
    }

    /// Adds a variable to the job's environment.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Step {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Adds a variable whose value is that of a stored secret.
    #[must_use]
    pub fn secret(mut self, variable: impl Into<String>, secret: impl Into<String>) -> Step {
        self.secrets.insert(variable.into(), secret.into());
        self
    }

    /// Adds a lock that each attempt takes.
    #[must_use]
    pub fn lock(mut self, lock: Lock) -> Step {
        self.locks.push(lock);
        self
    }
}

impl Stage {
    /// A stage with no steps yet, for the hosts that `target` matches.
    pub fn new(id: impl Into<String>, target: impl Into<String>) -> Stage {
        Stage { id: id.into(), hosts: target.into(), ..Default::default() }
    }

    setters! {
        /// Names the earlier stages that must succeed first, in place of the one just before it.
        needs(ids: impl IntoIterator<Item = impl Into<String>>) => Some(ids.into_iter().map(Into::into).collect());
        /// Sets the batch sizes, such as `5` or `1,25%`.
        batch(sizes: impl Into<String>) => sizes.into();
        /// Sets how many hosts may drop out, such as `2` or `10%`.
        max_failures(amount: impl Into<String>) => amount.into();
    }

    appenders! {
        /// Adds a step.
        step => steps;
        /// Adds a step that runs at once for a host that fails.
        rescue => rescue;
        /// Adds a step that undoes the stage.
        rollback => rollback;
    }
}

impl Workflow {
    /// A workflow of these stages.
    pub fn of_stages(stages: impl IntoIterator<Item = Stage>) -> Workflow {
        Workflow { stages: stages.into_iter().collect(), ..Default::default() }
    }

    setters! {
        /// Names it for listings.
        name(name: impl Into<String>) => name.into();
        /// Sets the batch sizes, such as `5` or `1,25%`.
        batch(sizes: impl Into<String>) => sizes.into();
        /// Sets how many hosts may fail before the run stops, such as `2` or `10%`.
        max_failures(amount: impl Into<String>) => amount.into();
        /// Whether to leave out the hosts that are offline at submission.
        skip_offline(skip_offline: bool) => skip_offline;
        /// Lets it run only while no other run with this lock does.
        run_lock(name: impl Into<String>) => name.into();
        /// Sets its priority. Higher goes first.
        priority(priority: i32) => priority;
        /// Limits the time of the whole run.
        timeout(timeout: Duration) => Some(timeout);
        /// Sets how long a job waits for an offline host.
        wait_online(wait: Duration) => wait;
        /// Whether its texts are templates.
        templates(templates: bool) => templates;
    }

    appenders! {
        /// Adds a step.
        step => steps;
        /// Adds a step that runs at once for a host that fails.
        rescue => rescue;
        /// Adds a step that undoes the others.
        rollback => rollback;
        /// Adds a step that runs at the end if anything failed or the run was cancelled.
        on_failure => on_failure;
        /// Adds a step that runs at the end in any case.
        always => always;
    }
}
