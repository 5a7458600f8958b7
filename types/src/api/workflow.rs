//! What a user submits. An ad-hoc command is a workflow of one step.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use super::action::Payload;
use crate::limits::{DEFAULT_GRACE, DEFAULT_MAX_FETCH, DEFAULT_MAX_OUTPUT, DEFAULT_TRIGGERED_TIMEOUT, MAX_LOCK_LIMIT};
use crate::syntax::check_lock_name;
use crate::{Action, Content, FileSync, Input, Phase, Refusal, Script, Stage, Upload};

exhaustive! {
    /// Steps to run on hosts. Empty text means that a setting is not given.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Workflow {
        /// A name for listings.
        pub name: String,
        /// The target, such as `web-*&env=prod`. It is resolved once, at submission.
        pub hosts: String,
        /// The steps, in order.
        pub steps: Vec<Step>,
        /// Stages with hosts and steps of their own, in place of `steps`, `rescue` and `rollback`.
        pub stages: Vec<Stage>,
        /// Steps that run at once for a host that fails.
        pub rescue: Vec<Step>,
        /// Steps that undo `steps`, on each host where those started a job.
        pub rollback: Vec<Step>,
        /// Steps that run at the end if anything failed or the run was cancelled.
        pub on_failure: Vec<Step>,
        /// Steps that run at the end in any case.
        pub always: Vec<Step>,
        /// Batch sizes, such as `5` or `1,25%`. All hosts make one batch by default.
        pub batch: String,
        /// How many hosts may fail before the run stops, such as `2` or `10%`.
        pub max_failures: String,
        /// The disruption budget that its batches keep to.
        pub budget: String,
        /// Leave out the hosts that are offline at submission.
        pub skip_offline: bool,
        /// A target that narrows every other target in it, those of stages and steps too. It may leave none empty.
        pub limit: String,
        /// Runs with the same run lock go one at a time.
        pub run_lock: String,
        /// Higher goes first.
        pub priority: i32,
        /// How long after submission the run may start.
        pub delay: Duration,
        /// How long a job may wait for its first attempt before it is timed out.
        pub expire: Option<Duration>,
        /// A time-out for the whole run.
        pub timeout: Option<Duration>,
        /// A run (an id, a unique prefix or `last`) that must succeed first.
        pub after: String,
        /// How long a job waits for an offline host before it is unreachable.
        pub wait_online: Duration,
        /// Windows in which no batch starts, such as `Mon-Fri 04:00-07:00 Europe/Berlin`.
        pub not_during: Vec<String>,
        /// Windows outside which no batch starts.
        pub only_during: Vec<String>,
        /// Whether its texts are templates. Without this, `{{ }}` is text like any other.
        pub templates: bool,
        /// What templates see as `inputs`, each as JSON text.
        pub inputs: BTreeMap<String, String>,
        /// What a controller holds `inputs` to. A runbook has all that its callers give here, and no values for those.
        pub declared_inputs: Vec<Input>,
        /// An admin's reason for running it without the approvals that policies ask for. It goes into the audit trail.
        pub override_reason: String,
        /// What templates see as `event`, as JSON text. A rule fills it in.
        pub event: String,
        /// Features that every controller must know.
        #[doc(hidden)]
        pub requires: Vec<String>,
    }
}

exhaustive! {
    /// One thing to do on each host.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Step {
        /// A name that is unique in the workflow.
        pub id: String,
        /// What to do.
        pub action: Action,
        /// Variables added to the job's environment.
        pub env: BTreeMap<String, String>,
        /// Further variables, each with the name of the secret that is its value. Those values are masked in output.
        pub secrets: BTreeMap<String, String>,
        /// The working directory.
        pub cwd: String,
        /// The user to run as; the agent's own by default.
        pub user: String,
        /// Standard input; `/dev/null` by default.
        pub stdin: Option<Content>,
        /// A time-out for each attempt.
        pub timeout: Option<Duration>,
        /// From TERM to KILL; 5 s by default.
        pub grace: Option<Duration>,
        /// Bytes kept of each output stream; 4 GiB by default.
        pub max_output: Option<u64>,
        /// Run on one host with a free slot, not on each.
        pub any: bool,
        /// Further attempts after a failure or time-out.
        pub retries: u32,
        /// The wait before the first retry; 1 s by default. It doubles each time, with jitter.
        pub retry_delay: Option<Duration>,
        /// The longest wait between retries; 5 min by default.
        pub retry_max_delay: Option<Duration>,
        /// Retry a lost attempt too.
        pub retry_lost: bool,
        /// Tolerate a silence this long, where that is longer than the host's lease.
        pub lost_after: Option<Duration>,
        /// Locks that each attempt takes, all at once.
        pub locks: Vec<Lock>,
        /// A target of the step's own, where it runs once per batch. For a playbook, one of those is its runner.
        pub hosts: String,
        /// A host that executes the job on behalf of each of the run's hosts.
        pub delegate: String,
        /// Loop items, each as JSON text. A host takes them one after another.
        pub items: Vec<String>,
        /// An expression on `inputs` and `event` that gives the loop items at submission, instead.
        pub items_from: String,
        /// A condition without which each job is skipped.
        pub when: String,
        /// A host that fails this step stays in the run.
        pub continue_on_error: bool,
        /// A job that runs and fails, or times out, fails neither its host nor the run.
        pub ignore_errors: bool,
        /// Repeat a job that fails for up to this long, in place of `retries`.
        pub until: Option<Duration>,
        /// Features that the agent that runs it must know too.
        #[doc(hidden)]
        pub requires: Vec<String>,
    }
}

exhaustive! {
    /// A cluster-wide lock or semaphore. It parses from `NAME` or `NAME:LIMIT`.
    #[derive(Clone, Debug, Default, PartialEq, Eq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Lock {
        /// The lock's name.
        pub name: String,
        /// How many may hold it at once. Among holders, the smallest limit applies.
        pub limit: u32,
    }
}

impl Workflow {
    /// A workflow of one step on the hosts that `target` matches.
    pub fn new(target: impl Into<String>, step: Step) -> Workflow {
        Workflow { hosts: target.into(), steps: vec![step], ..Default::default() }
    }

    /// Every step, in the order that [`JobKey::step`](crate::JobKey::step) counts.
    pub fn all_steps(&self) -> impl Iterator<Item = &Step> + Clone {
        self.step_lists().flat_map(|(_, _, steps)| steps)
    }

    /// The same steps as the lists that they are in, each with the index of its stage if it has one.
    #[doc(hidden)]
    pub fn step_lists(&self) -> impl Iterator<Item = (Option<usize>, Phase, &[Step])> + Clone {
        fn of(stage: Option<usize>, lists: [&[Step]; 3]) -> [(Option<usize>, Phase, &[Step]); 3] {
            [(stage, Phase::Steps, lists[0]), (stage, Phase::Rescue, lists[1]), (stage, Phase::Rollback, lists[2])]
        }
        let staged = self.stages.iter().enumerate();
        of(None, [&self.steps, &self.rescue, &self.rollback])
            .into_iter()
            .chain(staged.flat_map(|(index, stage)| of(Some(index), [&stage.steps, &stage.rescue, &stage.rollback])))
            .chain([(None, Phase::OnFailure, &self.on_failure[..]), (None, Phase::Always, &self.always[..])])
    }

    /// One of those lists. `stage` is passed over if the workflow has no stages, and for the clean-up steps.
    #[doc(hidden)]
    pub fn step_list(&self, stage: usize, phase: Phase) -> &[Step] {
        let stage = self.stages.get(stage);
        match phase {
            Phase::Steps => stage.map_or(&self.steps, |stage| &stage.steps),
            Phase::Rescue => stage.map_or(&self.rescue, |stage| &stage.rescue),
            Phase::Rollback => stage.map_or(&self.rollback, |stage| &stage.rollback),
            Phase::OnFailure => &self.on_failure,
            Phase::Always => &self.always,
        }
    }

    #[doc(hidden)]
    pub fn all_steps_mut(&mut self) -> impl Iterator<Item = &mut Step> {
        let staged =
            self.stages.iter_mut().flat_map(|stage| [&mut stage.steps, &mut stage.rescue, &mut stage.rollback]);
        [&mut self.steps, &mut self.rescue, &mut self.rollback]
            .into_iter()
            .chain(staged)
            .chain([&mut self.on_failure, &mut self.always])
            .flatten()
    }

    /// Its target, or the different ones of its stages, for listings.
    #[doc(hidden)]
    pub fn target_summary(&self) -> String {
        let mut targets = Vec::new();
        for stage in &self.stages {
            let target = [&stage.within, &stage.hosts, &self.hosts].into_iter().find(|target| !target.is_empty());
            targets.extend(target.map(String::as_str).filter(|target| !targets.contains(target)));
        }
        match (if targets.is_empty() { self.hosts.clone() } else { targets.join(",") }, self.limit.as_str()) {
            (target, "") => target,
            (target, limit) => format!("({target})&({limit})"),
        }
    }

    /// The workflow as a schedule or rule with this time-out submits it.
    #[doc(hidden)]
    pub fn triggered(&self, timeout: Option<Duration>) -> Workflow {
        let timeout = timeout.or(self.timeout).unwrap_or(DEFAULT_TRIGGERED_TIMEOUT);
        Workflow { timeout: Some(timeout).filter(|timeout| !timeout.is_zero()), ..self.clone() }
    }

    /// The workflow as a rule with these settings submits it.
    #[doc(hidden)]
    pub fn reacting(&self, timeout: Option<Duration>, wait_online: Option<Duration>) -> Workflow {
        let own_wait = Some(self.wait_online).filter(|wait| !wait.is_zero());
        Workflow {
            wait_online: wait_online.or(own_wait).unwrap_or(DEFAULT_TRIGGERED_TIMEOUT),
            ..self.triggered(timeout)
        }
    }

    /// The uploads that its jobs read.
    #[doc(hidden)]
    pub fn uploads(&self) -> impl Iterator<Item = &Upload> {
        self.payloads().flat_map(Payload::uploads)
    }

    /// Those of its uploads that are manifests.
    #[doc(hidden)]
    pub fn trees(&self) -> impl Iterator<Item = &Upload> {
        self.payloads().flat_map(|payload| payload.trees)
    }

    /// The bytes that its steps send to hosts. Every field is named, so that a new one cannot be passed over.
    fn payloads(&self) -> impl Iterator<Item = Payload<'_>> {
        let Workflow {
            // `all_steps` goes through these.
            steps: _,
            stages: _,
            rescue: _,
            rollback: _,
            on_failure: _,
            always: _,
            // These hold no bytes for hosts.
            budget: _,
            skip_offline: _,
            limit: _,
            name: _,
            hosts: _,
            batch: _,
            max_failures: _,
            run_lock: _,
            priority: _,
            delay: _,
            expire: _,
            timeout: _,
            after: _,
            wait_online: _,
            not_during: _,
            only_during: _,
            templates: _,
            inputs: _,
            declared_inputs: _,
            override_reason: _,
            event: _,
            requires: _,
        } = self;
        self.all_steps().map(Step::payload)
    }
}

impl Step {
    #[doc(hidden)]
    pub fn output_limit(&self) -> u64 {
        let takes_files = matches!(self.action, Action::Fetch(_) | Action::Save(_));
        let default = if takes_files { DEFAULT_MAX_FETCH } else { DEFAULT_MAX_OUTPUT };
        self.max_output.unwrap_or(default)
    }

    /// Runs a program with arguments, with no shell.
    pub fn exec(argv: impl IntoIterator<Item = impl Into<String>>) -> Step {
        Step { action: Action::Exec(argv.into_iter().map(Into::into).collect()), ..Default::default() }
    }

    /// Runs text through `/bin/sh -c`.
    pub fn shell(text: impl Into<String>) -> Step {
        Step { action: Action::Shell(text.into()), ..Default::default() }
    }

    /// Whether a second copy could start elsewhere, so that a host must end the job when its lease runs out.
    pub fn is_guarded(&self) -> bool {
        !self.locks.is_empty() || self.retry_lost
    }

    /// The uploads that its jobs read.
    #[doc(hidden)]
    pub fn uploads(&self) -> impl Iterator<Item = &Upload> {
        self.payload().uploads()
    }

    pub(crate) fn contents(&self) -> impl Iterator<Item = &Content> {
        self.payload().contents.into_iter()
    }

    /// The bytes that it sends to a host. Every field is named, so that a new one cannot be passed over.
    fn payload(&self) -> Payload<'_> {
        let Step {
            action,
            stdin,
            id: _,
            env: _,
            secrets: _,
            cwd: _,
            user: _,
            timeout: _,
            grace: _,
            max_output: _,
            any: _,
            retries: _,
            retry_delay: _,
            retry_max_delay: _,
            retry_lost: _,
            lost_after: _,
            locks: _,
            hosts: _,
            delegate: _,
            items: _,
            items_from: _,
            when: _,
            continue_on_error: _,
            ignore_errors: _,
            until: _,
            requires: _,
        } = self;
        let Payload { contents, trees } = action.payload();
        Payload { contents: stdin.iter().chain(contents).collect(), trees }
    }

    /// What one job needs of the step: no other item, nor another item's source.
    #[doc(hidden)]
    pub fn for_item(&self, item: usize) -> Step {
        let action = match &self.action {
            Action::Sync(sync) => Action::Sync(FileSync {
                sources: sync.sources.get(item).or(sync.sources.first()).cloned().into_iter().collect(),
                artifact: sync.artifact.clone(),
                dest: sync.dest.clone(),
                owner: sync.owner.clone(),
                group: sync.group.clone(),
                excludes: sync.excludes.clone(),
                secret_digests: Default::default(),
                ..*sync
            }),
            Action::Script(Script { content, args, per_item }) => Action::Script(Script {
                content: per_item.get(item).unwrap_or(content).clone(),
                args: args.clone(),
                per_item: Vec::new(),
            }),
            Action::Exec(_)
            | Action::Shell(_)
            | Action::Fetch(_)
            | Action::Reboot(_)
            | Action::Ssh(_)
            | Action::Save(_)
            | Action::Playbook(_)
            | Action::Approve(_)
            | Action::Wait(_) => self.action.clone(),
        };
        Step {
            action,
            env: self.env.clone(),
            secrets: self.secrets.clone(),
            cwd: self.cwd.clone(),
            user: self.user.clone(),
            stdin: self.stdin.clone(),
            locks: self.locks.clone(),
            requires: self.requires.clone(),
            id: String::new(),
            hosts: String::new(),
            delegate: String::new(),
            items: Vec::new(),
            items_from: String::new(),
            when: String::new(),
            ..*self
        }
    }

    #[doc(hidden)]
    pub fn is_ssh(&self) -> bool {
        matches!(self.action, Action::Ssh(_))
    }

    /// Whether it only waits, on no host: for a time, an event or an approval.
    #[doc(hidden)]
    pub fn is_wait(&self) -> bool {
        matches!(self.action, Action::Wait(_) | Action::Approve(_))
    }

    #[doc(hidden)]
    pub fn approvers(&self) -> Option<&crate::Approvers> {
        if let Action::Approve(approvers) = &self.action { Some(approvers) } else { None }
    }

    /// Those of its uploads that are manifests.
    #[doc(hidden)]
    pub fn trees(&self) -> Vec<&Upload> {
        self.payload().trees
    }

    /// Whether it saves an artifact or needs one.
    #[doc(hidden)]
    pub fn uses_artifact(&self) -> bool {
        matches!(&self.action, Action::Save(_)) || self.action.artifact().is_some()
    }

    /// Whether it is done on, or on behalf of, the hosts of its stage.
    #[doc(hidden)]
    pub fn uses_stage_hosts(&self) -> bool {
        (self.hosts.is_empty() && !self.is_wait()) || self.is_playbook()
    }

    /// The time-out of each attempt. A try that hangs must not outlast `until`.
    #[doc(hidden)]
    pub fn attempt_timeout(&self) -> Option<Duration> {
        self.timeout.into_iter().chain(self.until).min()
    }

    #[doc(hidden)]
    pub fn grace_or_default(&self) -> Duration {
        self.grace.unwrap_or(DEFAULT_GRACE)
    }
}

impl Lock {
    /// A lock whose name is not checked until submission, and so may be a template.
    pub fn new(name: impl Into<String>, limit: u32) -> Lock {
        Lock { name: name.into(), limit }
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        check_lock_name(&self.name)?;
        if !(1..=MAX_LOCK_LIMIT).contains(&self.limit) {
            return Err(bad_limit(&self.name));
        }
        Ok(())
    }
}

impl FromStr for Lock {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Lock, Refusal> {
        let (name, limit) = text.rsplit_once(':').unwrap_or((text, "1"));
        let lock = Lock { name: name.trim().to_owned(), limit: limit.trim().parse().unwrap_or(0) };
        lock.check().map(|()| lock)
    }
}

fn bad_limit(name: &str) -> Refusal {
    Refusal::invalid(format!("the limit of lock {name} must be from 1 to {MAX_LOCK_LIMIT}, as in {name}:3"))
}
