//! Accepts runs, once each however often they are asked for.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::hosts::Link;
use super::timers::Timer;
use super::{Leader, cost};
use crate::admission::ensure;
use crate::course::Course;
use crate::limits::{MAX_HOSTS, MAX_JOBS, MAX_LIVE_RUNS, MAX_RUN_BYTES, MAX_TEMPLATE_WORK};
use crate::records::{Key, KeyRecord, LastRun, RecentRequests, Record, RunRecord, Stop, Write};
use crate::rights::Rights;
use crate::syntax::{Target, format_size};
use crate::template;
use crate::{
    EventKind, HostName, JobKey, Plan, PlannedStep, Refusal, RefusalKind, RunId, RunState, Step, UserState, Workflow,
};

/// How long an idempotency key outlasts its run's stay in the store.
pub(super) const KEY_MEMORY: Duration = Duration::from_secs(86_400);
/// The same for a request id, which clients repeat for a minute at most.
pub(super) const REQUEST_MEMORY: Duration = Duration::from_secs(120);

/// A record's key, id and author, which are not counted as the request's.
const RECORD_OVERHEAD: usize = 512;

/// A request for a run.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    pub workflow: Workflow,
    pub user: String,
    /// Hashes of the idempotency key and of the content.
    pub key: Option<(String, String)>,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
    /// Zero for no cap.
    pub max_hosts: u32,
    /// The run that `workflow.after` names, and its state when it was looked up.
    pub after: Option<(RunId, RunState)>,
    /// For a retry, whose workflow is already frozen: these hosts, sorted, instead of what the target matches now.
    pub hosts: Option<Vec<HostName>>,
    pub schedule: String,
    pub rule: String,
    pub depth: u32,
    /// A client waits for its streams. No other submission may have an ssh step.
    pub attended: bool,
    /// The submitter's span.
    pub trace: Option<crate::trace::TraceContext>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Submitted {
    pub run: RunId,
    /// An earlier request with the same idempotency key made it.
    pub existing: bool,
}

#[derive(Default)]
pub(super) struct Intake {
    /// Why nothing more can be stored.
    full: Option<String>,
    keys: HashMap<String, KeyRecord>,
    /// The keys of the runs that are still in the store.
    key_of: HashMap<RunId, String>,
    requests: HashMap<u64, RunId>,
    recent: HashMap<RunId, Vec<u64>>,
}

/// The targets that one submission has resolved, and what that cost.
#[derive(Default)]
struct Selections {
    hosts: HashMap<String, Vec<HostName>>,
    cost: u64,
}

impl Intake {
    pub fn len(&self) -> usize {
        self.keys.len() + self.key_of.len() + self.requests.len() + self.recent.len()
    }

    pub fn into_full(self) -> Option<String> {
        self.full
    }

    pub fn keep_request(&mut self, request: u64, run: RunId) {
        self.requests.extend((request != 0).then_some((request, run)));
    }
}

impl Leader {
    pub fn submit(&mut self, submission: Submission) -> Result<Submitted, Refusal> {
        if let Some(earlier) = self.earlier(&submission)? {
            return Ok(earlier);
        }
        let (key, after, trace) = (submission.key.clone(), submission.after, submission.trace.clone());
        let mut course = self.prepare(submission)?;
        self.check_room()?;
        self.enable_features(&course.record.workflow.required_features(), &course.record.user)?;
        // A run that is no longer in the store cannot be waited for, so its verdict is taken now.
        if let Some((awaited, state)) = after.filter(|(awaited, _)| self.state_of(*awaited).is_none()) {
            course.record.after = None;
            course.progress.stop = (state != RunState::Succeeded).then(|| Stop::after(awaited, state));
        }
        self.begin_trace(&mut course.record, trace);
        self.out.head.run += 1;
        let run = RunId::new(self.out.head.run, self.rng.u32(..));
        (course.record.id, course.record.first_event) = (run, self.out.head.event + 1);
        let RunRecord { user, schedule, rule, request, .. } = &course.record;
        let trigger = [("schedule", schedule), ("rule", rule)].into_iter().find(|(_, name)| !name.is_empty());
        let source = trigger.map_or_else(|| format!("user/{user}"), |(kind, name)| format!("{kind}/{name}"));
        if trigger.is_none() {
            self.out.put(Record::LastRun(LastRun { user: user.clone(), run }));
        }
        if let Some((key, content)) = key {
            self.save_key(KeyRecord { key, content, run, event: 0, forget: None });
        }
        self.intake.keep_request(*request, run);
        self.out.put(Record::Run(Box::new(course.record.clone())));
        self.keep_run(course);
        self.update(run, |_| {});
        self.announce(run, EventKind::RunSubmitted, &source);
        Ok(Submitted { run, existing: false })
    }

    pub fn plan(&self, workflow: Workflow, user: &str) -> Result<Plan, Refusal> {
        let course = self.prepare(Submission { workflow, user: user.to_owned(), ..Default::default() })?;
        let RunRecord { workflow, hosts, step_hosts, .. } = &course.record;
        // The command as it would run, if that is the same for every job of the step.
        // Each of 2,000 steps may cost as much as a job, so past a limit the rest are shown as they are written.
        let limit = self.meter.total() + MAX_TEMPLATE_WORK;
        let expanded = |step| {
            let key = JobKey { step, ..Default::default() };
            let expand = || course.expand(key, self.subject(&course, key, hosts.first()), &self.meter).ok();
            (self.meter.total() < limit).then(expand).flatten()
        };
        let is_uniform =
            |step: &Step| step.action.words().iter().all(|word| self.meter.check(word, &["inputs", "event"]).is_ok());
        let planned = |(index, step): (u32, &Step)| PlannedStep {
            id: step.id.clone(),
            command: is_uniform(step).then(|| expanded(index)).flatten().as_ref().unwrap_or(step).action.summary(),
            guarded: step.is_guarded(),
            any: step.any,
            hosts: step_hosts.get(&index).cloned().unwrap_or_default(),
        };
        Ok(Plan {
            offline: hosts.iter().filter(|name| self.hosts[*name].link == Link::Offline).cloned().collect(),
            hosts: hosts.clone(),
            batches: course.batch_sizes(),
            steps: (0..).zip(workflow.all_steps()).map(planned).collect(),
        })
    }

    /// The run that a recent request made.
    pub fn made_by(&self, request: u64) -> Option<RunId> {
        self.intake.requests.get(&request).copied()
    }

    /// Refuses new runs for this reason, or accepts them again.
    pub fn set_full(&mut self, reason: Option<String>) {
        self.intake.full = reason;
    }

    /// These runs, each with its request id, are leaving the store.
    pub(super) fn retire_requests(&mut self, runs: &[(RunId, u64)]) {
        for (run, _) in runs {
            if let Some(record) = self.intake.key_of.remove(run).and_then(|key| self.intake.keys.get(&key)) {
                let record = KeyRecord { forget: Some(self.now.steady + KEY_MEMORY), ..record.clone() };
                self.save_key(record);
                self.seal();
            }
        }
        let (runs, requests): (Vec<_>, Vec<_>) = runs.iter().copied().filter(|(_, request)| *request != 0).unzip();
        if let Some(&first) = runs.first() {
            let record = RecentRequests { first, requests, runs, forget: self.now.steady + REQUEST_MEMORY };
            self.out.put(Record::Requests(record.clone()));
            self.keep_requests(record);
            self.seal();
        }
    }

    pub(super) fn save_key(&mut self, record: KeyRecord) {
        self.out.put(Record::Key(record.clone()));
        self.keep_key(record);
    }

    pub(super) fn keep_key(&mut self, record: KeyRecord) {
        self.timers.set(Timer::Key(record.key.clone()), record.forget);
        self.intake.key_of.extend(record.forget.is_none().then(|| (record.run, record.key.clone())));
        self.intake.keys.insert(record.key.clone(), record);
    }

    /// Starts the countdown of keys whose runs left the store while no leader could write.
    pub(super) fn retire_orphaned_keys(&mut self) {
        let mut orphans: Vec<_> =
            self.intake.key_of.keys().filter(|run| self.state_of(**run).is_none()).map(|run| (*run, 0)).collect();
        orphans.sort();
        self.retire_requests(&orphans);
    }

    pub(super) fn drop_key(&mut self, key: &str) {
        self.intake.keys.remove(key);
        self.out.delete(Key::Key(key.to_owned()));
    }

    pub(super) fn keep_requests(&mut self, record: RecentRequests) {
        self.timers.set(Timer::Requests(record.first), record.forget);
        self.intake.requests.extend(record.requests.iter().copied().zip(record.runs));
        self.intake.recent.insert(record.first, record.requests);
    }

    pub(super) fn drop_requests(&mut self, first: RunId) {
        for request in self.intake.recent.remove(&first).unwrap_or_default() {
            self.intake.requests.remove(&request);
        }
        self.out.delete(Key::Requests(first));
    }

    fn earlier(&self, submission: &Submission) -> Result<Option<Submitted>, Refusal> {
        if let Some(run) = self.made_by(submission.request) {
            return Ok(Some(Submitted { run, existing: false }));
        }
        let Some((key, content)) = &submission.key else { return Ok(None) };
        Ok(self.key_record(key, content)?.map(|record| Submitted { run: record.run, existing: true }))
    }

    pub(super) fn key_record(&self, key: &str, content: &str) -> Result<Option<&KeyRecord>, Refusal> {
        match self.intake.keys.get(key) {
            Some(record) if record.content != content => {
                let made =
                    if record.event == 0 { format!("run {}", record.run) } else { format!("event {}", record.event) };
                Err(Refusal::conflict(format!(
                    "this idempotency key made {made}, which has other content; use a new key"
                )))
            }
            known => Ok(known),
        }
    }

    pub(super) fn check_room(&self) -> Result<(), Refusal> {
        let crowded = || {
            (self.runs.len() >= MAX_LIVE_RUNS)
                .then(|| format!("{MAX_LIVE_RUNS} runs are unfinished, which is the limit"))
        };
        self.intake.full.clone().or_else(crowded).map_or(Ok(()), |reason| Err(Refusal::new(RefusalKind::Full, reason)))
    }

    /// Checks a submission and freezes its hosts. The run has no id yet.
    fn prepare(&self, submission: Submission) -> Result<Course, Refusal> {
        let Submission {
            mut workflow, user, request, max_hosts, after, hosts, schedule, rule, depth, attended, ..
        } = submission;
        let rights = self.operator(&user, UserState::Active)?;
        ensure(attended || !workflow.all_steps().any(Step::is_ssh), || {
            "an ssh session needs its client, so it cannot be submitted or retried; use `leasehand ssh`".into()
        })?;
        self.check_not_safe_mode()?;
        self.check_features(&workflow.required_features())?;
        self.check_size(Record::Run(Box::new(RunRecord { workflow: workflow.clone(), ..Default::default() })))?;
        if workflow.templates && hosts.is_none() {
            workflow.check_templates(!workflow.event.is_empty(), &self.meter)?;
            workflow.freeze(&self.meter)?;
        }
        workflow.admit(self.now.wall)?;
        let templates = workflow.templates;
        for step in workflow.all_steps_mut() {
            if step.user.is_empty() {
                step.user = rights.default_account().to_owned();
            }
            // What a template gives is checked as each job starts.
            if !templates || !template::is_template(&step.user) {
                rights.check_account(&step.user)?;
            }
        }
        let mut selections = Selections::default();
        let hosts = hosts.map_or_else(|| self.select_once(&workflow.hosts, &rights, &mut selections), Ok)?;
        let (mut step_hosts, mut name_bytes) = (BTreeMap::new(), 0);
        for (index, step) in (0..).zip(workflow.all_steps()) {
            if let Some(target) = [&step.hosts, &step.delegate].into_iter().find(|target| !target.is_empty()) {
                let own = self
                    .select_once(target, &rights, &mut selections)
                    .map_err(|error| Refusal::new(error.kind, format!("step {}: {error}", step.id)))?;
                // The names alone may be too much already, and two thousand such lists would fill the memory.
                name_bytes += own.iter().map(|name| name.as_str().len()).sum::<usize>();
                check_bytes(name_bytes)?;
                step_hosts.insert(index, own);
            }
        }
        ensure(hosts.len() <= MAX_HOSTS, || {
            format!("the target matches {} hosts, and the limit is {MAX_HOSTS}", hosts.len())
        })?;
        let record = RunRecord { workflow, hosts, step_hosts, ..Default::default() };
        self.check_size(Record::Run(Box::new(record.clone())))?;
        let RunRecord { workflow, hosts, .. } = &record;
        let touched = if workflow.all_steps().all(|step| step.any) { 1 } else { hosts.len() };
        if max_hosts != 0 && touched > max_hosts as usize {
            let message = format!("the target matches {touched} hosts, which is more than --max-hosts {max_hosts}");
            return Err(Refusal::new(RefusalKind::Full, message));
        }
        let course = Course::new(RunRecord {
            user,
            schedule,
            rule,
            depth,
            after: after.map(|(run, _)| run),
            submitted_at: self.now.wall,
            submitted: self.now.steady,
            request,
            ..record
        });
        ensure(course.size() <= MAX_JOBS, || {
            format!("the run has {} jobs, and the limit is {MAX_JOBS}", course.size())
        })?;
        self.check_secrets(&course.record, &rights)?;
        Ok(course)
    }

    /// Refuses what would start or define work, whose templates could be what brought the cluster down.
    pub(super) fn check_not_safe_mode(&self) -> Result<(), Refusal> {
        let reason = "the leader is in safe mode, and takes no new work; restart it without --safe-mode";
        if self.config.safe_mode { Err(Refusal::new(RefusalKind::Full, reason)) } else { Ok(()) }
    }

    /// Refuses a run, rule or schedule whose encoded record is too large.
    pub(super) fn check_size(&self, record: Record) -> Result<(), Refusal> {
        let bytes = (self.config.measure)(Write::Put(record));
        self.meter.charge(cost::of_bytes(bytes));
        check_bytes(bytes.saturating_sub(RECORD_OVERHEAD))
    }

    /// Many steps may have the same target, which is then matched against the fleet only once.
    fn select_once(&self, target: &str, rights: &Rights, earlier: &mut Selections) -> Result<Vec<HostName>, Refusal> {
        if !earlier.hosts.contains_key(target) {
            self.check_selection(&target.parse()?, &mut earlier.cost)?;
            earlier.hosts.insert(target.to_owned(), self.select_runnable(target, rights)?);
        }
        Ok(earlier.hosts[target].clone())
    }

    /// A revoked host never runs anything again, so it is left out unless the target names it.
    fn select_runnable(&self, target: &str, rights: &Rights) -> Result<Vec<HostName>, Refusal> {
        let mut hosts = self.select_for(target, rights)?;
        let revoked = |name: &HostName| self.hosts[name].record.revoked;
        if hosts.iter().any(revoked) && target.parse::<Target>()?.plain_names().is_none() {
            hosts.retain(|name| !revoked(name));
            ensure(!hosts.is_empty(), || "the target matches only revoked hosts".into())?;
        }
        Ok(hosts)
    }
}

fn check_bytes(bytes: usize) -> Result<(), Refusal> {
    ensure(bytes <= MAX_RUN_BYTES, || {
        let (size, limit) = (format_size(bytes as u64), format_size(MAX_RUN_BYTES as u64));
        format!(
            "the request is too large: its text and host names take {size}, and the limit is {limit}; pass data on stdin"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::super::FOUNDER;
    use super::super::testing::leader;
    use super::*;
    use crate::Now;
    use crate::limits::MAX_TASK_COST;

    #[test]
    fn many_templates_that_are_each_within_the_limits_are_refused_together() {
        let mut workflow = Workflow { templates: true, ..Workflow::new("h0", Step::exec(["true"])) };
        workflow.steps = (0..1_990).map(|number| Step { id: format!("s{number}"), ..Step::exec(["true"]) }).collect();
        let all_steps: String = (0..1_990).map(|number| format!("{{{{steps.s{number}}}}}")).collect();
        workflow.steps.push(Step::exec(vec![all_steps; 28]));
        let mut leader = leader(1);
        let refusal = leader.serve(Now::default(), |leader| leader.plan(workflow, FOUNDER)).unwrap().unwrap_err();
        assert!(refusal.message.contains("the templates together pass the limit"), "{refusal}");
        assert!(leader.meter.total() < MAX_TASK_COST * 11 / 10);
    }
}
