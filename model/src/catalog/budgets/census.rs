//! The hosts that one budget covers, by group, and which of them are offline.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::BudgetEntry;
use crate::HostName;
use crate::context::{LeaderContext, cost};
use crate::fleet::{Connection, Fleet, HostEntry};

/// It is kept up to date host by host while runs use the budget, so that no batch has to look at the whole fleet.
#[derive(Clone, Default)]
pub(super) struct Census {
    /// Each host's value of the budget's label. Those that lack it are one group, with empty text.
    pub groups: BTreeMap<HostName, Arc<str>>,
    pub sizes: BTreeMap<Arc<str>, usize>,
    pub offline: BTreeSet<HostName>,
}

impl Census {
    pub fn new(cx: &LeaderContext, fleet: &Fleet, entry: &BudgetEntry) -> Census {
        let mut census = Census::default();
        for host in fleet.starting_at(None) {
            census.update(cx, entry, &host.record().name, Some(host));
        }
        census
    }

    /// Looks at one host afresh. `host` is None if it has been removed. True if that has changed anything.
    pub fn update(
        &mut self,
        cx: &LeaderContext,
        entry: &BudgetEntry,
        name: &HostName,
        host: Option<&HostEntry>,
    ) -> bool {
        cx.meter.charge(cost::HOST + entry.cost());
        let group = host.and_then(|host| entry.group_of(host));
        let is_offline = group.is_some() && host.is_some_and(|host| host.connection() == Connection::Offline);
        let has_flipped = if is_offline { self.offline.insert(name.clone()) } else { self.offline.remove(name) };
        if self.groups.get(name).map(|group| &**group) == group {
            return has_flipped;
        }
        if let Some(size) = self.groups.remove(name).and_then(|earlier| self.sizes.get_mut(&earlier)) {
            *size -= 1;
        }
        if let Some(group) = group {
            let group = self.sizes.get_key_value(group).map_or_else(|| Arc::from(group), |(known, _)| known.clone());
            *self.sizes.entry(group.clone()).or_default() += 1;
            self.groups.insert(name.clone(), group);
        }
        true
    }
}
