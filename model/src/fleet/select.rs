//! Finds the hosts that a target means.

use super::{Fleet, HostEntry};
use crate::admission::ensure;
use crate::context::{LeaderContext, cost};
use crate::limits::MAX_SELECTION_COST;
use crate::rights::Rights;
use crate::syntax::Target;
use crate::{HostName, Refusal};

impl Fleet {
    /// The hosts that a target matches, by name. An empty target matches all, and may match none.
    pub fn select(&self, cx: &LeaderContext, target: &str) -> Result<Vec<HostName>, Refusal> {
        if target.is_empty() {
            return Ok(self.names());
        }
        let target: Target = target.parse()?;
        cx.meter.charge(self.selection_cost(&target, 0)?);
        match self.known_names(&target) {
            Some(names) => Ok(names),
            None => Ok(target.select(self.hosts.values().map(HostEntry::candidate))?),
        }
    }

    /// The same among a user's hosts. A target that makes sense only with other hosts is denied, and never narrowed.
    pub fn select_for(&self, cx: &LeaderContext, target: &str, rights: &Rights) -> Result<Vec<HostName>, Refusal> {
        if !rights.limits_hosts() {
            return self.select(cx, target);
        }
        let theirs =
            self.hosts.values().map(HostEntry::candidate).filter(|host| rights.reaches(host.name, host.labels));
        if target.is_empty() {
            return Ok(theirs.map(|host| host.name.clone()).collect());
        }
        let parsed: Target = target.parse()?;
        cx.meter.charge(self.selection_cost(&parsed, 0)? + cost::HOST * self.hosts.len() as u64);
        // If a typo got another answer than a host that is closed to them, they could probe the whole fleet's names and facts.
        parsed.select(theirs).map_err(|mistake| rights.beyond(&format!("among those, {mistake}")))
    }

    /// Refuses a limit on a user or a secret that has a mistyped negation, which would grant what it was meant to keep out.
    pub fn check_limit(&self, cx: &LeaderContext, limit: &str) -> Result<(), Refusal> {
        if limit.is_empty() {
            return Ok(());
        }
        let target: Target = limit.parse()?;
        cx.meter.charge(self.selection_cost(&target, 0)?);
        Ok(target.check_negations(self.hosts.values().map(HostEntry::candidate))?)
    }

    /// The same for a run. A revoked host never runs anything again, so it is left out unless the target names it.
    pub fn select_runnable(&self, cx: &LeaderContext, target: &str, rights: &Rights) -> Result<Vec<HostName>, Refusal> {
        let mut hosts = self.select_for(cx, target, rights)?;
        let is_revoked = |name: &HostName| self.hosts[name].record.revoked;
        if hosts.iter().any(is_revoked) && target.parse::<Target>()?.plain_names().is_none() {
            hosts.retain(|name| !is_revoked(name));
            ensure(!hosts.is_empty(), || "the target matches only revoked hosts".into())?;
        }
        Ok(hosts)
    }

    /// What matching a target costs. It is refused if that and what its request has `spent` already pass the limit.
    pub fn selection_cost(&self, target: &Target, spent: u64) -> Result<u64, Refusal> {
        let hosts = self.hosts.len();
        let cost = target.cost() * self.known_names(target).map_or(hosts, |names| names.len()) as u64;
        ensure(spent + cost <= MAX_SELECTION_COST, || {
            format!("matching these targets against {hosts} hosts would take too long; use fewer terms or plain names")
        })?;
        Ok(cost)
    }

    /// The hosts of a target that only lists enrolled ones, which can be had without looking at the others.
    fn known_names(&self, target: &Target) -> Option<Vec<HostName>> {
        target.plain_names().filter(|names| names.iter().all(|name| self.hosts.contains_key(name)))
    }
}
