//! Lists the stored definitions, as far as the user may see them.

use std::collections::{BTreeMap, BTreeSet};

use leasehand_client::{Client, Error, Role, UserState};

use super::folder::File;
use super::item::{Item, Key, Kind};
use super::{about, normal, refuse_all};
use crate::exit::{self, Failure};
use crate::trigger;

pub struct Cluster {
    pub stored: BTreeMap<Key, Stored>,
    /// The user has limits, and so sees only their own schedules and rules, and the runbooks that they may start.
    pub is_partial: bool,
    pub user: String,
}

pub struct Stored {
    /// In its normal form.
    pub item: Item,
    pub is_from_config: bool,
    /// The user whose rights a runbook, schedule or rule has.
    pub owner: Option<String>,
    /// What keeps it from doing what it says.
    warnings: Vec<String>,
}

impl Cluster {
    pub async fn list(client: &Client) -> Result<Cluster, Failure> {
        let mut cluster = Cluster { stored: BTreeMap::new(), is_partial: false, user: client.user_name() };
        for status in client.runbooks().await? {
            let warnings = warnings_of(&status.problem, &status.lapsed_exceptions);
            cluster.add(Some(status.owner), warnings, Item::Runbook(status.runbook));
        }
        for status in client.schedules().await? {
            let warnings = warnings_of(&status.problem, &status.lapsed_exceptions);
            cluster.add(Some(status.owner().to_owned()), warnings, Item::Schedule(status.schedule));
        }
        for status in client.rules().await? {
            let warnings = warnings_of(&status.problem, &status.lapsed_exceptions);
            cluster.add(Some(status.owner().to_owned()), warnings, Item::Rule(status.rule));
        }
        let budgets = match client.budgets().await {
            Err(Error::Denied(_)) => return Ok(Cluster { is_partial: true, ..cluster }),
            budgets => budgets?.into_iter().map(|status| Item::Budget(status.budget)),
        };
        let policies = client.policies().await?.into_iter().map(Item::Policy);
        let issuers = client.issuers().await?.into_iter().map(|status| Item::Issuer(status.issuer));
        budgets.chain(policies).chain(issuers).for_each(|item| cluster.add(None, Vec::new(), item));
        for status in client.notifiers().await? {
            let warning = status.failing_since.map(|_| format!("it is failing: {}", status.last_error));
            cluster.add(None, Vec::from_iter(warning), Item::Notifier(status.notifier));
        }
        Ok(cluster)
    }

    /// What is amiss with the stored definitions of these names. Without it, "no changes" would pass for "all is well".
    pub fn warnings<'k>(&self, keys: impl Iterator<Item = &'k Key>) -> Vec<String> {
        let stored = keys.filter_map(|key| self.stored.get_key_value(key));
        stored.flat_map(|(key, stored)| stored.warnings.iter().map(move |text| format!("{key}: {text}"))).collect()
    }

    /// The users whose definitions gain no rights by becoming this user's: they themselves, and the admins who are not
    /// revoked. Whoever may not list users has only the first.
    pub async fn equals(&self, client: &Client) -> Result<BTreeSet<String>, Failure> {
        let users = match client.users().await {
            Err(Error::Denied(_)) => Vec::new(),
            users => users?,
        };
        let admins = users.into_iter().filter(|user| user.spec.role == Role::Admin && user.state != UserState::Revoked);
        Ok(admins.map(|user| user.name).chain([self.user.clone()]).collect())
    }

    /// Refuses the files whose stored definitions a user with limits cannot see. They would pass for new ones.
    pub async fn check_visible(&self, client: &Client, files: &BTreeMap<Key, File>) -> Result<(), Failure> {
        let mut problems = Vec::new();
        for (key, file) in files.iter().filter(|(key, _)| self.is_partial && !self.stored.contains_key(key)) {
            let found = match key.kind {
                Kind::Runbook => client.runbook(&key.name).await.map(drop),
                Kind::Schedule => client.schedule(&key.name).await.map(drop),
                Kind::Rule => client.rule(&key.name).await.map(drop),
                Kind::Budget | Kind::Policy | Kind::Notifier | Kind::Issuer => {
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
        self.is_partial && stored.owner.as_ref().is_some_and(|owner| *owner != self.user)
    }

    fn add(&mut self, owner: Option<String>, warnings: Vec<String>, mut item: Item) {
        let is_from_config = item.replace_from_config(false);
        self.stored.insert(item.key(), Stored { item: normal::form(item), is_from_config, owner, warnings });
    }
}

fn warnings_of(problem: &Option<String>, lapsed_exceptions: &[String]) -> Vec<String> {
    let problem = problem.iter().map(|problem| format!("it cannot start a run: {problem}"));
    problem.chain(trigger::exception_warnings(lapsed_exceptions)).collect()
}
