//! Which approvals a run needs, and whether those that it has cover a job.
//!
//! A run's record never changes, so an approval of the run is one of its steps, inputs and files. Only the hosts can
//! come to differ: a stage may choose them late, and a host may come under a policy. So each approval names its hosts,
//! and every job is checked against those as it starts. The same goes for an artifact that is a playbook's project, which
//! is code that nobody could read before it was saved.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::{too_many_requests, verdict};
use crate::catalog::{Policies, PolicyEntry};
use crate::context::{LeaderContext, cost};
use crate::fleet::{Fleet, HostEntry};
use crate::job::Clearance;
use crate::limits::MAX_APPROVALS;
use crate::plan::Placement;
use crate::records::{ApprovalRecord, Kept, Lanes, StartGate};
use crate::run::Execution;
use crate::template::{Context, Meter, mentions};
use crate::{
    Approval, ApprovalKind, ApprovalState, Approvers, HostName, JobKey, Phase, Refusal, StageState, Step, Workflow,
};

/// Hosts by their indexes among all of the run's, each with its entry in the fleet unless it has been removed.
type Hosts<'a> = Vec<(u32, Option<&'a HostEntry>)>;

/// Something that asks for approval.
#[derive(Clone, Copy)]
struct Demand<'a> {
    kind: ApprovalKind,
    name: &'a str,
    approvers: &'a Approvers,
    /// Without one it is about every host.
    policy: Option<&'a PolicyEntry>,
}

/// What became known of a job's work only after its run started. An approval covers the job only if it names that.
#[derive(Clone, Copy, Default)]
struct Late<'a> {
    /// The stage that chose the job's hosts.
    stage: Option<u32>,
    /// The artifact that is its playbook's project.
    project: Option<&'a str>,
}

/// What decides which approvals a run needs, besides the run.
#[derive(Clone, Copy)]
pub(crate) struct Authority<'a> {
    pub cx: &'a LeaderContext,
    pub fleet: &'a Fleet,
    pub policies: &'a Policies,
}

impl Demand<'_> {
    fn applies_to(self, cx: &LeaderContext, host: Option<&HostEntry>) -> bool {
        self.policy.is_none_or(|policy| host.is_some_and(|host| policy.covers(cx, host)))
    }

    /// Whether a request is for this, and its approvers are still good enough.
    fn made(self, ApprovalRecord { approval, job, .. }: &ApprovalRecord) -> bool {
        (approval.kind, approval.name.as_str(), *job) == (self.kind, self.name, None)
            && approval.approvers.satisfies(self.approvers)
    }
}

impl Late<'_> {
    fn is_named_by(self, record: &ApprovalRecord) -> bool {
        (self.stage.is_none() || record.stage == self.stage) && self.project_is_named_by(record)
    }

    fn project_is_named_by(self, record: &ApprovalRecord) -> bool {
        self.project.is_none_or(|name| record.projects.iter().any(|seen| seen == name))
    }
}

/// The `approve` steps that ask only in some batches, so that leaving hosts out moves the others past them, with their
/// indexes. A condition that the inputs make false before it looks at the batch asks in none.
pub(crate) fn steps_asking_by_batch<'w>(workflow: &'w Workflow, meter: &Meter) -> Vec<(usize, &'w Step)> {
    let context = std::cell::LazyCell::new(|| Context::new(meter).with_inputs(&workflow.inputs));
    let asks_by_batch = |(_, step): &(usize, &Step)| {
        step.approvers().is_some()
            && mentions(&step.when, "batch")
            && !matches!(context.renewed(meter).holds(&step.when), Ok(false))
    };
    workflow.all_steps().enumerate().filter(asks_by_batch).collect()
}

impl Execution {
    /// The requests that the run must make before it starts, and has not made yet.
    pub(crate) fn missing_at_start(&self, authority: Authority) -> Vec<ApprovalRecord> {
        self.missing_with(authority, self.opening_steps(authority.cx).unwrap_or_default())
    }

    /// The same, for a caller that has its [`opening_steps`](Self::opening_steps) already.
    pub(in crate::run) fn missing_with(
        &self,
        authority: Authority,
        opening: Vec<(JobKey, &Approvers)>,
    ) -> Vec<ApprovalRecord> {
        let (mut known, mut missing) = (None, Vec::new());
        // A gate that stands for a step is not needed if the step itself holds up the start.
        let asks_itself = |demand: &Demand| {
            demand.kind == ApprovalKind::Step
                && opening.iter().any(|(key, _)| self.definition(key.step).id == demand.name)
        };
        let demands = self.demands(authority.policies).filter(|demand| !asks_itself(demand));
        for demand in demands.filter(|demand| self.pending_for(*demand).is_none()) {
            let known = known.get_or_insert_with(|| self.look_up(authority, self.known_hosts(authority.cx)));
            let hosts = self.uncovered(authority.cx, demand, Late::default(), known);
            let is_first = demand.policy.is_none() && self.granted(demand).next().is_none();
            if is_first || !hosts.is_empty() {
                missing.push(self.request(authority.cx, demand, hosts, missing.len()));
            }
        }
        // They ask one after another, as they would if the run came to them.
        let state_of = |key| self.request_for(key).map(|record| record.approval.state);
        let next = opening.into_iter().find(|(key, _)| state_of(*key) != Some(ApprovalState::Approved));
        if let Some((key, approvers)) = next.filter(|(key, _)| state_of(*key).is_none()) {
            missing.push(self.request_of_step(authority.cx, key, approvers, missing.len()));
        }
        missing
    }

    /// The jobs of the `approve` steps that come before all other work, and will ask. They do so at the run's start, so
    /// that they can be answered during a delay, and the run takes no lock and no hosts of a budget meanwhile.
    pub(in crate::run) fn opening_steps(&self, cx: &LeaderContext) -> Result<Vec<(JobKey, &Approvers)>, Refusal> {
        let mut opening = Vec::new();
        let Some((first, later)) = self.plan.stages.split_first() else { return Ok(opening) };
        let is_certain = !self.plan.is_rollback
            && !first.is_chosen_late
            && self.kept_stage(0).is_none_or(|kept| !kept.is_done)
            && self.record.workflow.stages.first().is_none_or(|stage| stage.when.is_empty());
        let holds_up_all = later.iter().all(|stage| !stage.needs.is_empty());
        for index in first.steps.clone().take_while(|_| is_certain && holds_up_all) {
            let step = self.definition(index);
            // The steps before it have no results yet.
            let Some(approvers) = step.approvers().filter(|_| !mentions(&step.when, "steps")) else { break };
            let key = JobKey { batch: self.cursor(Some(0)).batch, step: index, lane: 0, item: 0 };
            let is_wanted = self.is_wanted(key, None, &cx.meter);
            if is_wanted.map_err(|refusal| Refusal::invalid(format!("step {}: {refusal}", step.id)))? {
                opening.push((key, approvers));
            }
        }
        Ok(opening)
    }

    /// Whether a job may start on a host. If that takes requests that have not been made, they are returned instead.
    pub(crate) fn clearance(
        &self,
        authority: Authority,
        key: JobKey,
        host: &HostName,
    ) -> Result<Clearance, Vec<ApprovalRecord>> {
        self.clearance_on(authority, key, &Vec::from_iter(self.play_hosts(key).chain([host])))
    }

    /// The same for all the hosts that the job works on, which for a playbook are more than the one that executes it.
    pub(crate) fn clearance_on(
        &self,
        authority: Authority,
        key: JobKey,
        hosts: &[&HostName],
    ) -> Result<Clearance, Vec<ApprovalRecord>> {
        let (mut clearance, mut missing) = (Clearance::Granted, Vec::new());
        // The gate that stands for a step of an earlier run is passed once, at the start.
        let demands = self.demands(authority.policies).filter(|demand| demand.kind != ApprovalKind::Step);
        let entries = std::cell::LazyCell::new(|| Vec::from_iter(hosts.iter().map(|host| authority.fleet.get(host))));
        for demand in demands {
            let late = self.late_parts_of(key);
            let lacks_approval = |(host, entry): (&&HostName, &Option<&HostEntry>)| {
                demand.applies_to(authority.cx, *entry) && {
                    authority.cx.meter.charge(self.approvals().len() as u64);
                    !self.is_covered(demand, late, self.index_of(host))
                        && !self.mends_approved_work(demand, late, key, host)
                }
            };
            if !hosts.iter().zip(&*entries).any(lacks_approval) {
                continue;
            }
            let is_refusal = |record: &&ApprovalRecord| {
                matches!(record.approval.state, ApprovalState::Rejected | ApprovalState::Expired)
            };
            if let Some(ApprovalRecord { approval, .. }) = self.approvals().iter().find(is_refusal) {
                return Ok(Clearance::Refused(format!("not approved: {}", verdict(approval))));
            } else if let Some(pending) = self.pending_for(demand) {
                clearance = Clearance::Pending(pending.index);
            } else if self.approvals().len() + missing.len() >= MAX_APPROVALS {
                return Ok(Clearance::Refused(too_many_requests()));
            } else {
                let stage = late.stage;
                let mut known =
                    stage.map_or_else(|| self.known_hosts(authority.cx), |stage| self.hosts_in(stage).collect());
                known.extend(hosts.iter().map(|host| self.index_of(host)));
                let hosts = self.uncovered(authority.cx, demand, late, &self.look_up(authority, known));
                missing.push(ApprovalRecord { stage, ..self.request(authority.cx, demand, hosts, missing.len()) });
            }
        }
        if missing.is_empty() { Ok(clearance) } else { Err(missing) }
    }

    /// The latest request that the job of an `approve` step has made.
    pub(in crate::run) fn request_for(&self, key: JobKey) -> Option<&ApprovalRecord> {
        self.approvals().iter().rfind(|record| record.job == Some(key))
    }

    /// The request of the job of an `approve` step. It is about the hosts of the job's batch, if that has any.
    pub(in crate::run) fn request_of_step(
        &self,
        cx: &LeaderContext,
        key: JobKey,
        approvers: &Approvers,
        earlier: usize,
    ) -> ApprovalRecord {
        let demand = Demand { kind: ApprovalKind::Step, name: &self.definition(key.step).id, approvers, policy: None };
        let is_uncut =
            |stage| self.plan.stage(stage).budget.is_some() && !self.stage(stage).batching.is_fixed(key.batch);
        let hosts = match self.plan.step(key.step).stage.filter(|stage| !self.plan.stage(*stage).is_hostless) {
            // Which of them will run it, or which a budget will let the batch have, is not known yet.
            Some(stage) if self.plan.stage(stage).any || is_uncut(stage) => self.hosts_in(stage).collect(),
            Some(stage) => {
                let lanes = self.stage(stage).batching.lanes(key.batch).iter();
                lanes.filter_map(|lane| self.host_of_lane(stage, *lane)).map(|host| self.index_of(host)).collect()
            }
            None => self.known_hosts(cx),
        };
        ApprovalRecord { job: Some(key), ..self.request(cx, demand, hosts.into_iter().collect(), earlier) }
    }

    /// Whether a pending request of a policy has lost its reason: the policy is gone, has other approvers or excepts the
    /// run, or no longer covers any of the hosts.
    pub(in crate::run) fn is_outdated(&self, authority: Authority, record: &ApprovalRecord) -> bool {
        let still_asks = |demand: Demand| {
            demand.made(record)
                && record.approval.approvers.by == demand.approvers.by
                && record.approval.approvers.required() == demand.approvers.required()
                && self.hosts_of_approval(record).any(|host| demand.applies_to(authority.cx, authority.fleet.get(host)))
        };
        record.approval.kind == ApprovalKind::Policy && !self.demands(authority.policies).any(still_asks)
    }

    /// The `approve` steps that a retry might get past without asking. It may keep their stage. A `when`, their own or
    /// their stage's, may no longer hold. And it numbers its batches anew, without the hosts that are done.
    pub(in crate::run) fn gates_for_retry(&self, kept: &Kept, resume: bool) -> Vec<StartGate> {
        let by_batch = steps_asking_by_batch(&self.record.workflow, &Meter::default());
        let by_batch = BTreeSet::from_iter(by_batch.into_iter().map(|(_, step)| &step.id));
        let gate = |index: u32| {
            let step = self.definition(index);
            let (gate, stage) = (StartGate::of_step(step)?, self.plan.step(index).stage? as usize);
            let requests = self.approvals().iter().filter(|record| record.job.is_some_and(|job| job.step == index));
            let mut states = requests.map(|record| record.approval.state);
            let (is_inherited, kept) = (self.record.mandate.gates.contains(&gate), &kept.stages[stage]);
            let has_when = !step.when.is_empty()
                || self.record.workflow.stages.get(stage).is_some_and(|stage| !stage.when.is_empty());
            let may_be_skipped = if has_when {
                let is_renumbered = !kept.is_done && !kept.done.0.is_empty() && by_batch.contains(&step.id);
                is_inherited || is_renumbered || states.next().is_some()
            } else {
                (resume || kept.is_done) && (is_inherited || states.any(|state| state == ApprovalState::Approved))
            };
            may_be_skipped.then_some(gate)
        };
        (0..self.plan.step_count()).filter_map(gate).collect()
    }

    /// Whether a step must ask though every host of its batch has dropped out. Later batches rely on one that asks only
    /// in some, and later stages on any.
    pub(in crate::run) fn gates_later_work(&self, stage: u32, batch: u32, step: u32) -> bool {
        let step = self.definition(step);
        let has_later_batch = !step.when.is_empty() && batch + 1 < self.stage(stage).batching.count();
        step.approvers().is_some()
            && !self.is_doomed(stage)
            && (has_later_batch || stage + 1 < self.plan.stage_indexes().end)
    }

    fn demands<'a>(&'a self, policies: &'a Policies) -> impl Iterator<Item = Demand<'a>> {
        let of_gate =
            |StartGate { kind, name, approvers }: &'a StartGate| Demand { kind: *kind, name, approvers, policy: None };
        let of_policy = |entry: &'a PolicyEntry| {
            let (name, approvers) = entry.policy();
            Demand { kind: ApprovalKind::Policy, name, approvers, policy: Some(entry) }
        };
        self.record.mandate.gates.iter().map(of_gate).chain(policies.binding(&self.record).map(of_policy))
    }

    fn pending_for(&self, demand: Demand) -> Option<&ApprovalRecord> {
        self.pending_approvals().find(|record| demand.made(record))
    }

    fn granted(&self, demand: Demand) -> impl Iterator<Item = &ApprovalRecord> {
        self.approvals()
            .iter()
            .filter(move |record| record.approval.state == ApprovalState::Approved && demand.made(record))
    }

    /// The approver of a host for other stages has not seen that a late stage would choose it too.
    fn is_covered(&self, demand: Demand, late: Late, host: u32) -> bool {
        let mut granted = self.granted(demand).filter(|record| late.is_named_by(record));
        granted.any(|record| record.hosts.0.binary_search(&host).is_ok())
    }

    /// An approval covers its run's rescue, rollback and clean-up, however hosts and policies have changed since.
    /// Otherwise the rejection of a later request would leave hosts half done. A host on which nothing has started is not
    /// half done, and its approver may never have heard of it.
    fn mends_approved_work(&self, demand: Demand, late: Late, key: JobKey, host: &HostName) -> bool {
        let step = self.plan.step(key.step);
        let is_its_own = |ApprovalRecord { approval, .. }: &ApprovalRecord| {
            (approval.kind, approval.name.as_str(), approval.state)
                == (demand.kind, demand.name, ApprovalState::Approved)
        };
        let has_started_in = |stage| {
            let lane = self.record.hosts.binary_search(host).ok().and_then(|index| self.lane_of(stage, index as u32));
            lane.is_some_and(|lane| self.stage(stage).steps.started.contains(&lane))
        };
        (step.phase != Phase::Steps && !self.plan.is_rollback)
            && self.approvals().iter().any(|record| is_its_own(record) && late.project_is_named_by(record))
            && (self.record.step_hosts.get(&key.step).is_some_and(|own| own.binary_search(host).is_ok())
                || self.plan.stage_indexes().any(has_started_in))
    }

    /// Each host is found once, and then matched against every policy.
    fn look_up<'a>(&self, authority: Authority<'a>, hosts: BTreeSet<u32>) -> Hosts<'a> {
        authority.cx.meter.charge(cost::HOST * hosts.len() as u64);
        hosts.into_iter().map(|index| (index, authority.fleet.get(&self.all_hosts()[index as usize]))).collect()
    }

    fn uncovered(&self, cx: &LeaderContext, demand: Demand, late: Late, hosts: &Hosts) -> Vec<u32> {
        let mut uncovered =
            Vec::from_iter(hosts.iter().filter(|(_, host)| demand.applies_to(cx, *host)).map(|(index, _)| *index));
        for record in self.granted(demand).filter(|record| late.is_named_by(record)) {
            cx.meter.charge(uncovered.len() as u64);
            uncovered.retain(|index| record.hosts.0.binary_search(index).is_err());
        }
        uncovered
    }

    /// A new request, which is to be stored after `earlier` other new ones.
    fn request(&self, cx: &LeaderContext, demand: Demand, hosts: Vec<u32>, earlier: usize) -> ApprovalRecord {
        let (index, now, allowed) =
            ((self.approvals().len() + earlier) as u32, cx.now(), demand.approvers.time_allowed());
        // The digest is stored, and never made again, so the text that is hashed need not be the same in every release.
        let hash = |text: String| {
            cx.meter.charge(cost::of_bytes(text.len()));
            Sha256::digest(text)
        };
        let work =
            self.approvals.work.get_or_init(|| hash(format!("{:?}", (&self.record.workflow, self.all_hosts()))).into());
        let projects = BTreeSet::from_iter(self.record.workflow.all_steps().filter_map(project_artifact));
        let projects = Vec::from_iter(projects.into_iter().filter_map(|name| self.artifact(name)));
        let approval = Approval {
            kind: demand.kind,
            name: demand.name.to_owned(),
            approvers: demand.approvers.clone(),
            digest: hex::encode(hash(format!("{:?}", (self.record.id, index, work, &hosts, &projects)))),
            hosts: hosts.len() as u32,
            requested_at: now.wall,
            expires_at: now.wall + allowed,
            ..Default::default()
        };
        let (hosts, projects) = (Lanes(hosts), projects.iter().map(|artifact| artifact.name.clone()).collect());
        ApprovalRecord { index, approval, hosts, projects, deadline: now.steady + allowed, ..Default::default() }
    }

    /// The workflow as its approvers see it, with those projects that earlier steps have saved.
    pub(crate) fn workflow_with_projects(&self) -> Workflow {
        let mut workflow = self.record.workflow.clone();
        for step in workflow.all_steps_mut().filter(|step| step.is_playbook()) {
            // One that has not been saved yet gets a request of its own later.
            _ = self.attach_artifact(step);
        }
        workflow
    }

    /// A rollback run knows all its hosts beforehand. A job whose project was never saved fails, and needs no approval.
    fn late_parts_of(&self, key: JobKey) -> Late<'_> {
        let step = self.plan.step(key.step);
        let is_on_stage_host =
            matches!(step.placement, Placement::EachHost | Placement::AnyOfBatch | Placement::Runner(_));
        let is_late =
            |stage: &u32| is_on_stage_host && self.plan.stage(*stage).is_chosen_late && !self.plan.is_rollback;
        let project = project_artifact(self.definition(key.step)).filter(|name| self.artifact(name).is_some());
        Late { stage: step.stage.filter(is_late), project }
    }

    /// The hosts on which something may run, as far as they are known by now.
    fn known_hosts(&self, cx: &LeaderContext) -> BTreeSet<u32> {
        let is_known = |stage: &u32| {
            !self.plan.stage(*stage).is_chosen_late
                || self.plan.is_rollback
                || !matches!(self.stage_progress(*stage).state, StageState::Pending | StageState::Skipped)
        };
        let of_stages = self.plan.stage_indexes().filter(is_known).flat_map(|stage| self.hosts_in(stage));
        let of_steps = self.record.step_hosts.values().flatten().map(|host| self.index_of(host));
        of_stages.chain(of_steps).inspect(|_| cx.meter.charge(cost::HOST)).collect()
    }

    fn hosts_in(&self, stage: u32) -> impl Iterator<Item = u32> {
        let hosts = if self.plan.stage(stage).is_hostless { Vec::new() } else { self.candidates(stage, 0) };
        hosts.into_iter().map(|(_, host)| self.index_of(host))
    }

    fn index_of(&self, host: &HostName) -> u32 {
        self.all_hosts().binary_search(host).expect("a job runs only on a host of its run") as u32
    }
}

fn project_artifact(step: &Step) -> Option<&str> {
    step.action.artifact().filter(|_| step.is_playbook())
}
