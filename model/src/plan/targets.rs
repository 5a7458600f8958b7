//! Resolves the targets of one submission into the hosts that its record freezes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Compiler;
use super::compile::check_name_bytes;
use crate::admission::{clipped, ensure};
use crate::context::cost;
use crate::fleet::Connection;
use crate::limits::MAX_JOBS;
use crate::records::{Lanes, RunRecord, name_bytes};
use crate::rights::Rights;
use crate::{HostName, Refusal, Stage, Workflow};

/// Many stages and steps may have the same target, which is then matched only once.
pub(super) struct Targets<'a> {
    compiler: Compiler<'a>,
    rights: &'a Rights,
    resolved: HashMap<String, Vec<HostName>>,
    cost: u64,
    left_out: BTreeSet<HostName>,
}

impl<'a> Targets<'a> {
    pub fn new(compiler: Compiler<'a>, rights: &'a Rights) -> Targets<'a> {
        Targets { compiler, rights, resolved: HashMap::new(), cost: 0, left_out: BTreeSet::new() }
    }

    /// A record that has only the workflow and its hosts. `given` stands in for what a workflow without stages matches.
    pub fn freeze(mut self, workflow: Workflow, given: Option<Vec<HostName>>) -> Result<RunRecord, Refusal> {
        let (hosts, stage_hosts) = match given {
            Some(hosts) => (hosts, Vec::new()),
            None if workflow.stages.is_empty() => {
                let hosts = self.narrowed(&workflow.hosts, &workflow)?;
                (self.without_offline(hosts, workflow.skip_offline)?, Vec::new())
            }
            None => self.of_stages(&workflow)?,
        };
        let step_hosts = self.of_steps(&workflow)?;
        let left_out = self.left_out.into_iter().collect();
        Ok(RunRecord { workflow, hosts, stage_hosts, step_hosts, left_out, ..Default::default() })
    }

    /// The hosts of all stages together, and each stage's among those.
    fn of_stages(&mut self, workflow: &Workflow) -> Result<(Vec<HostName>, Vec<Lanes>), Refusal> {
        let (mut each, mut count) = (Vec::new(), 0);
        for stage in &workflow.stages {
            let hosts = self.of_stage(stage, workflow).map_err(|error| placed(error, "stage", &stage.id))?;
            count += hosts.len();
            ensure(count <= MAX_JOBS, || {
                format!("the stages may have {MAX_JOBS} hosts, counting each in every stage")
            })?;
            each.push(hosts);
        }
        self.compiler.cx.meter.charge(cost::HOST * count as u64);
        let all = Vec::from_iter(BTreeSet::from_iter(each.iter().flatten()).into_iter().cloned());
        let index_of = |host| all.partition_point(|other| other < host) as u32;
        let lanes = each.iter().map(|hosts| Lanes(hosts.iter().map(index_of).collect())).collect();
        Ok((all, lanes))
    }

    fn of_stage(&mut self, stage: &Stage, workflow: &Workflow) -> Result<Vec<HostName>, Refusal> {
        if stage.hosts.is_empty() {
            return Ok(Vec::new());
        }
        let is_chosen_late = workflow.templates && stage.is_chosen_late();
        let hosts = self.narrowed(if is_chosen_late { &stage.within } else { &stage.hosts }, workflow)?;
        if !is_chosen_late && !stage.within.is_empty() {
            let within = self.resolve(&stage.within)?;
            if let Some(host) = hosts.iter().find(|host| within.binary_search(host).is_err()) {
                return Err(Refusal::invalid(format!("host {host} is not within `{}`", clipped(&stage.within, 200))));
            }
        }
        self.without_offline(hosts, stage.skip_offline == Some(true))
    }

    /// The own hosts or the delegate of each step that has either, by step index.
    fn of_steps(&mut self, workflow: &Workflow) -> Result<BTreeMap<u32, Vec<HostName>>, Refusal> {
        let (mut step_hosts, mut bytes) = (BTreeMap::new(), 0);
        for (index, step) in (0..).zip(workflow.all_steps()) {
            let Some(target) = [&step.hosts, &step.delegate].into_iter().find(|target| !target.is_empty()) else {
                continue;
            };
            // `--hosts` chooses what a playbook works on, and not where it runs.
            let hosts = if step.is_playbook() {
                self.resolve(target).map(<[_]>::to_vec)
            } else {
                self.narrowed(target, workflow)
            };
            let hosts = hosts.map_err(|error| placed(error, "step", &step.id))?;
            // Two thousand long lists would fill the memory before the finished record could be measured, so their
            // size is checked as they grow.
            bytes += name_bytes(&hosts);
            check_name_bytes(bytes)?;
            step_hosts.insert(index, hosts);
        }
        Ok(step_hosts)
    }

    /// The hosts of a target that the workflow's `limit` matches too.
    fn narrowed(&mut self, target: &str, workflow: &Workflow) -> Result<Vec<HostName>, Refusal> {
        let mut hosts = self.resolve(target)?.to_vec();
        if !workflow.limit.is_empty() {
            let allowed = self.resolve(&workflow.limit)?;
            hosts.retain(|host| allowed.binary_search(host).is_ok());
            ensure(!hosts.is_empty(), || {
                format!(
                    "--hosts `{}` leaves none of its hosts `{}`",
                    clipped(&workflow.limit, 200),
                    clipped(target, 200)
                )
            })?;
        }
        Ok(hosts)
    }

    fn without_offline(&mut self, hosts: Vec<HostName>, skips: bool) -> Result<Vec<HostName>, Refusal> {
        if !skips {
            return Ok(hosts);
        }
        let fleet = self.compiler.fleet;
        let is_online = |name: &HostName| fleet.get(name).is_some_and(|host| host.connection() != Connection::Offline);
        let (online, offline): (Vec<_>, Vec<_>) = hosts.into_iter().partition(is_online);
        ensure(!online.is_empty(), || "every host is offline, so skipping those would leave nothing to do".into())?;
        self.left_out.extend(offline);
        Ok(online)
    }

    fn resolve(&mut self, target: &str) -> Result<&[HostName], Refusal> {
        if !self.resolved.contains_key(target) {
            let Compiler { cx, fleet, .. } = self.compiler;
            self.cost += fleet.selection_cost(&target.parse()?, self.cost)?;
            self.resolved.insert(target.to_owned(), fleet.select_runnable(cx, target, self.rights)?);
        }
        Ok(&self.resolved[target])
    }
}

fn placed(error: Refusal, noun: &str, id: &str) -> Refusal {
    Refusal::new(error.kind, format!("{noun} {id}: {error}"))
}
