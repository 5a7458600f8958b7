//! Lists the stored definitions, as far as the user may see them.

use std::collections::BTreeMap;

use leasehand_client::{Client, Error};

use super::folder::File;
use super::item::{Item, Key, Kind, Standing};
use super::{about, normal, refuse_all};
use crate::exit::{self, Failure};

pub struct Cluster {
    pub stored: BTreeMap<Key, Stored>,
    /// The user has limits, and so sees only their own schedules and rules, and the runbooks that they may start.
    pub is_partial: bool,
    user: String,
}

pub struct Stored {
    /// In its normal form.
    pub item: Item,
    pub is_from_config: bool,
    pub standing: Option<Standing>,
}

impl Cluster {
    pub async fn list(client: &Client) -> Result<Cluster, Failure> {
        let mut cluster = Cluster { stored: BTreeMap::new(), is_partial: false, user: client.user_name() };
        for status in client.runbooks().await? {
            cluster.add(Standing::of_runbook(&status), Item::Runbook(status.runbook));
        }
        for status in client.schedules().await? {
            cluster.add(Standing::of_schedule(&status), Item::Schedule(status.schedule));
        }
        for status in client.rules().await? {
            cluster.add(Standing::of_rule(&status), Item::Rule(status.rule));
        }
        let budgets = match client.budgets().await {
            Err(Error::Denied(_)) => return Ok(Cluster { is_partial: true, ..cluster }),
            budgets => budgets?.into_iter().map(|status| Item::Budget(status.budget)),
        };
        let policies = client.policies().await?.into_iter().map(Item::Policy);
        let notifiers = client.notifiers().await?.into_iter().map(|status| Item::Notifier(status.notifier));
        budgets.chain(policies).chain(notifiers).for_each(|item| cluster.add(None, item));
        Ok(cluster)
    }

    /// Refuses the files whose stored definitions a user with limits cannot see. They would pass for new ones.
    pub async fn check_visible(&self, client: &Client, files: &BTreeMap<Key, File>) -> Result<(), Failure> {
        let mut problems = Vec::new();
        for (key, file) in files.iter().filter(|(key, _)| self.is_partial && !self.stored.contains_key(key)) {
            let found = match key.kind {
                Kind::Runbook => client.runbook(&key.name).await.map(drop),
                Kind::Schedule => client.schedule(&key.name).await.map(drop),
                Kind::Rule => client.rule(&key.name).await.map(drop),
                Kind::Budget | Kind::Policy | Kind::Notifier => {
                    Err(Error::Denied(format!("user {} has limits, and may not read {}", self.user, key.kind.folder())))
                }
            };
            match found.map_err(Failure::from) {
                Err(failure) if failure.kind() == exit::Kind::Denied => {
                    problems.push(about(file.path.display(), failure));
                }
                Err(failure) if failure.kind() != exit::Kind::NotFound => return Err(failure),
                _ => {}
            }
        }
        refuse_all(problems)
    }

    /// Whether it is a runbook that a user with limits may start, and that is no business of their folder.
    pub fn is_anothers(&self, stored: &Stored) -> bool {
        self.is_partial && stored.owner().is_some_and(|owner| owner != self.user)
    }

    fn add(&mut self, standing: Option<Standing>, mut item: Item) {
        let is_from_config = item.replace_from_config(false);
        self.stored.insert(item.key(), Stored { item: normal::form(item), is_from_config, standing });
    }
}

impl Stored {
    pub fn owner(&self) -> Option<&str> {
        self.standing.as_ref().map(|standing| standing.owner.as_str())
    }
}
