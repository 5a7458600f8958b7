//! Policies, which ask for approval of whatever is to run on their hosts, and have their sessions recorded.

use std::collections::BTreeSet;

use serde_json::json;

use super::registry::{Registry, Resource};
use crate::admission::ensure;
use crate::context::LeaderContext;
use crate::fleet::{Fleet, HostEntry};
use crate::limits::{MAX_POLICIES, MAX_POLICIES_COST};
use crate::records::{Record, RunRecord};
use crate::syntax::{Target, format_duration};
use crate::{Approvers, Event, EventKind, Policy, Refusal};

#[derive(Default)]
pub(crate) struct Policies {
    registry: Registry<PolicyEntry>,
}

pub(crate) struct PolicyEntry {
    policy: Policy,
    approvers: Approvers,
    /// None if only a newer version can read it. It then covers every host.
    target: Option<Target>,
    /// What matching one host costs.
    cost: u64,
    except: BTreeSet<String>,
}

impl Resource for PolicyEntry {
    const NOUN: &str = "policy";
    const LIMIT: usize = MAX_POLICIES;

    fn name(&self) -> &str {
        &self.policy.name
    }

    fn plural() -> String {
        "policies".to_owned()
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Policy(Box::new(self.policy.clone()))]
    }
}

impl Policies {
    pub fn load(&mut self, policy: Policy) {
        self.registry.load(PolicyEntry::new(policy));
    }

    pub fn list(&self) -> Vec<Policy> {
        self.registry.iter().map(|entry| entry.policy.clone()).collect()
    }

    pub fn find(&self, name: &str) -> Result<Policy, Refusal> {
        Ok(self.registry.find(name)?.policy.clone())
    }

    /// Those that a run must heed on whatever hosts they cover.
    pub fn binding<'a>(&'a self, run: &'a RunRecord) -> impl Iterator<Item = &'a PolicyEntry> {
        let is_approved = run.mandate.play.is_some_and(|play| play.is_approved);
        let is_overridden = is_approved || !run.workflow.override_reason.is_empty();
        let asking = self.registry.iter().filter(|entry| entry.policy.approve.is_some());
        asking.filter(move |entry| !is_overridden && !entry.excepts(&run.mandate.exemptions))
    }

    /// The name of a policy that has the sessions on this host recorded.
    pub fn recording(&self, cx: &LeaderContext, host: &HostEntry) -> Option<&str> {
        self.registry.iter().find(|entry| entry.policy.record_sessions && entry.covers(cx, host)).map(Resource::name)
    }

    /// The names of those whose `except` has this entry, and none of the `exemptions` that its runs really have.
    pub fn naming_in_vain(&self, named: &str, exemptions: &[String]) -> Vec<String> {
        let naming = self.registry.iter().filter(|entry| entry.except.contains(named));
        naming.filter(|entry| !entry.excepts(exemptions)).map(|entry| entry.name().to_owned()).collect()
    }

    /// Checks a policy, and changes nothing. It may cover no host yet, so that it can be there before the hosts are.
    pub fn prepare(&self, cx: &LeaderContext, fleet: &Fleet, mut policy: Policy) -> Result<PolicyEntry, Refusal> {
        let target = policy.admit()?;
        fleet.check_limit(cx, &policy.hosts)?;
        self.registry.check_room(&policy.name)?;
        let others = self.registry.iter().filter(|entry| entry.name() != policy.name);
        ensure(others.map(|entry| entry.cost).sum::<u64>() + target.cost() <= MAX_POLICIES_COST, || {
            "the `hosts` of all policies have too many terms together; give the hosts a label, and name that".into()
        })?;
        Ok(PolicyEntry::new(policy))
    }

    pub(super) fn put(&mut self, cx: &mut LeaderContext, entry: PolicyEntry, user: &str) -> Policy {
        let (policy, approvers) = (entry.policy.clone(), &entry.approvers);
        let earlier = self.registry.get(&policy.name);
        if earlier.is_none_or(|earlier| earlier.policy != policy) {
            let timeout = format_duration(approvers.time_allowed());
            let approve = json!({"by": approvers.by, "count": approvers.required(), "timeout": timeout});
            let data = json!({
                "policy": policy.name, "change": if earlier.is_some() { "replace" } else { "add" }, "hosts": policy.hosts,
                "approve": policy.approve.as_ref().map(|_| approve), "except": policy.except,
                "record_sessions": policy.record_sessions,
            });
            cx.event(Event::new(EventKind::PolicyChanged, &policy.name, format!("user/{user}")).data(data));
            self.registry.put(cx, entry);
        }
        policy
    }

    pub fn remove(&mut self, cx: &mut LeaderContext, name: &str, user: &str) -> Result<(), Refusal> {
        self.registry.remove(cx, name)?;
        let data = json!({"policy": name, "change": "remove"});
        cx.event(Event::new(EventKind::PolicyChanged, name, format!("user/{user}")).data(data));
        Ok(())
    }
}

impl PolicyEntry {
    fn new(policy: Policy) -> PolicyEntry {
        let (target, approvers) = (policy.hosts.parse().ok(), policy.approve.clone().unwrap_or_default());
        let (cost, except) = (target.as_ref().map_or(1, Target::cost), policy.except.iter().cloned().collect());
        PolicyEntry { policy, approvers, target, cost, except }
    }

    pub fn policy(&self) -> (&str, &Approvers) {
        (&self.policy.name, &self.approvers)
    }

    pub(super) fn required_features(&self) -> Vec<String> {
        self.policy.required_features()
    }

    fn excepts(&self, exemptions: &[String]) -> bool {
        exemptions.iter().any(|name| self.except.contains(name))
    }

    /// It goes by the host's labels as they are now.
    pub fn covers(&self, cx: &LeaderContext, host: &HostEntry) -> bool {
        cx.meter.charge(self.cost);
        self.target.as_ref().is_none_or(|target| target.matches(&host.candidate()))
    }
}
