//! A definition of any kind, and the calls that check, store and remove it.

use std::fmt::{self, Display};

use leasehand_client::{
    Budget, Change, Client, Issuer, Notifier, Policy, Result, Rule, Runbook, Schedule, Timestamp, Workflow,
};
use leasehand_model::template::Context;
use leasehand_model::{Definition, limits};

use crate::definition::{self, Node};

/// The kinds are in the order in which they are stored. What a definition needs, or what must bind or report its
/// runs, comes before it. Issuers come last, since a change to one may end the login that makes the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Budget,
    Policy,
    Notifier,
    Runbook,
    Schedule,
    Rule,
    Issuer,
}

/// Names a definition.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Budget(Budget),
    Policy(Policy),
    Notifier(Notifier),
    Runbook(Runbook),
    Schedule(Schedule),
    Rule(Rule),
    Issuer(Issuer),
}

/// The user whose rights a runbook, schedule or rule has.
pub struct Owner {
    pub name: String,
    pub expires_at: Option<Timestamp>,
}

impl Kind {
    pub const ALL: [Kind; 7] =
        [Kind::Budget, Kind::Policy, Kind::Notifier, Kind::Runbook, Kind::Schedule, Kind::Rule, Kind::Issuer];

    pub fn noun(self) -> &'static str {
        self.words().0
    }

    pub fn folder(self) -> &'static str {
        self.words().1
    }

    /// Whether only an admin may change one, and only a user without limits may list them.
    pub fn is_for_admins(self) -> bool {
        matches!(self, Kind::Budget | Kind::Policy | Kind::Notifier | Kind::Issuer)
    }

    /// How many a cluster may have.
    pub fn limit(self) -> usize {
        match self {
            Kind::Budget => limits::MAX_BUDGETS,
            Kind::Policy => limits::MAX_POLICIES,
            Kind::Notifier => limits::MAX_NOTIFIERS,
            Kind::Runbook => limits::MAX_RUNBOOKS,
            Kind::Schedule => limits::MAX_SCHEDULES,
            Kind::Rule => limits::MAX_RULES,
            Kind::Issuer => limits::MAX_ISSUERS,
        }
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Kind::Budget => ("budget", "budgets"),
            Kind::Policy => ("policy", "policies"),
            Kind::Notifier => ("notifier", "notifiers"),
            Kind::Runbook => ("runbook", "runbooks"),
            Kind::Schedule => ("schedule", "schedules"),
            Kind::Rule => ("rule", "rules"),
            Kind::Issuer => ("issuer", "issuers"),
        }
    }
}

impl Key {
    pub async fn remove(&self, client: &Client) -> Result<()> {
        match self.kind {
            Kind::Budget => client.remove_budget(&self.name).await,
            Kind::Policy => client.remove_policy(&self.name).await,
            Kind::Notifier => client.remove_notifier(&self.name).await,
            Kind::Runbook => client.remove_runbook(&self.name).await,
            Kind::Schedule => client.change_schedule(&self.name, Change::Remove).await,
            Kind::Rule => client.change_rule(&self.name, Change::Remove).await,
            Kind::Issuer => client.remove_issuer(&self.name).await,
        }
    }
}

impl Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.noun(), self.name)
    }
}

impl Item {
    pub fn key(&self) -> Key {
        let (kind, name) = match self {
            Item::Budget(it) => (Kind::Budget, &it.name),
            Item::Policy(it) => (Kind::Policy, &it.name),
            Item::Notifier(it) => (Kind::Notifier, &it.name),
            Item::Runbook(it) => (Kind::Runbook, &it.name),
            Item::Schedule(it) => (Kind::Schedule, &it.name),
            Item::Rule(it) => (Kind::Rule, &it.name),
            Item::Issuer(it) => (Kind::Issuer, &it.name),
        };
        Key { kind, name: name.clone() }
    }

    /// Sets whether `config apply` has made it, and returns what it said before.
    pub fn replace_from_config(&mut self, value: bool) -> bool {
        let flag = match self {
            Item::Budget(it) => &mut it.from_config,
            Item::Policy(it) => &mut it.from_config,
            Item::Notifier(it) => &mut it.from_config,
            Item::Runbook(it) => &mut it.from_config,
            Item::Schedule(it) => &mut it.from_config,
            Item::Rule(it) => &mut it.from_config,
            Item::Issuer(it) => &mut it.from_config,
        };
        std::mem::replace(flag, value)
    }

    /// Names the owner of a schedule or rule.
    pub fn owned_by(mut self, user: &str) -> Item {
        match &mut self {
            Item::Schedule(it) => user.clone_into(&mut it.owner),
            Item::Rule(it) => user.clone_into(&mut it.owner),
            _ => {}
        }
        self
    }

    /// Whether it takes the rights of whoever stores it.
    pub fn has_authors_rights(&self) -> bool {
        match self {
            Item::Runbook(Runbook { owner, .. })
            | Item::Schedule(Schedule { owner, .. })
            | Item::Rule(Rule { owner, .. }) => owner.is_empty(),
            Item::Budget(_) | Item::Policy(_) | Item::Notifier(_) | Item::Issuer(_) => false,
        }
    }

    /// The runbook that a schedule or rule starts.
    pub fn runbook(&self) -> Option<Key> {
        match self {
            Item::Schedule(Schedule { runbook, .. }) | Item::Rule(Rule { runbook, .. }) if !runbook.is_empty() => {
                Some(Key { kind: Kind::Runbook, name: runbook.clone() })
            }
            _ => None,
        }
    }

    pub fn workflow(&self) -> Option<&Workflow> {
        match self {
            Item::Runbook(Runbook { workflow, .. })
            | Item::Schedule(Schedule { workflow, .. })
            | Item::Rule(Rule { workflow, .. }) => Some(workflow).filter(|_| self.runbook().is_none()),
            Item::Budget(_) | Item::Policy(_) | Item::Notifier(_) | Item::Issuer(_) => None,
        }
    }

    pub fn workflow_mut(&mut self) -> Option<&mut Workflow> {
        let has_own = self.runbook().is_none();
        match self {
            Item::Runbook(Runbook { workflow, .. })
            | Item::Schedule(Schedule { workflow, .. })
            | Item::Rule(Rule { workflow, .. }) => has_own.then_some(workflow),
            Item::Budget(_) | Item::Policy(_) | Item::Notifier(_) | Item::Issuer(_) => None,
        }
    }

    /// The definitions that it names. A budget that an event or a caller chooses is not among them.
    pub fn references(&self) -> Vec<Key> {
        let mut keys = Vec::from_iter(self.runbook());
        if let Some(workflow) = self.workflow() {
            let context = Context::default().with_inputs(&workflow.inputs);
            let budgets = workflow.stages.iter().map(|stage| &stage.budget).chain([&workflow.budget]);
            keys.extend(budgets.filter_map(|text| Some(Key { kind: Kind::Budget, name: context.render(text).ok()? })));
        }
        if let Item::Policy(policy) = self {
            keys.extend(policy.except.iter().filter_map(|entry| {
                let (noun, name) = entry.split_once('/')?;
                Some(Key { kind: Kind::ALL.into_iter().find(|kind| kind.noun() == noun)?, name: name.to_owned() })
            }));
        }
        keys
    }

    pub fn warnings(&self) -> Vec<String> {
        match self {
            Item::Runbook(it) => it.workflow.warnings(),
            Item::Schedule(it) => it.warnings(),
            Item::Rule(it) => it.warnings(),
            Item::Notifier(it) => leasehand_model::notify::warnings(it),
            Item::Budget(_) | Item::Policy(_) | Item::Issuer(_) => Vec::new(),
        }
    }

    pub fn into_tree(self) -> Node {
        match self {
            Item::Budget(it) => definition::budget(it),
            Item::Policy(it) => definition::policy(it),
            Item::Notifier(it) => definition::notifier(&it),
            Item::Runbook(it) => definition::runbook(it),
            Item::Schedule(it) => definition::schedule(it),
            Item::Rule(it) => definition::rule(it),
            Item::Issuer(it) => definition::issuer(&it),
        }
    }

    /// Fails as [`put`](Self::put) would, once this runbook and these budgets are stored.
    pub async fn check(self, client: &Client, runbook: Option<Runbook>, budgets: Vec<String>) -> Result<()> {
        let definition = match self {
            Item::Notifier(it) => return client.check_notifier(it).await,
            Item::Issuer(it) => return client.check_issuer(it).await,
            Item::Budget(it) => Definition::Budget(it),
            Item::Policy(it) => Definition::Policy(it),
            Item::Runbook(it) => Definition::Runbook(it),
            Item::Schedule(it) => Definition::Schedule(it),
            Item::Rule(it) => Definition::Rule(it),
        };
        client.check_definition(definition, runbook, budgets).await
    }

    pub async fn put(self, client: &Client) -> Result<Option<Owner>> {
        match self {
            Item::Budget(it) => client.set_budget(it).await.map(|_| None),
            Item::Policy(it) => client.put_policy(it).await.map(|_| None),
            Item::Notifier(it) => client.put_notifier(it).await.map(|_| None),
            Item::Issuer(it) => client.put_issuer(it).await.map(|_| None),
            Item::Runbook(it) => client.put_runbook(it).await.map(|it| Owner::of(&it.owner, it.expires_at)),
            Item::Schedule(it) => client.put_schedule(it).await.map(|it| Owner::of(it.owner(), it.expires_at)),
            Item::Rule(it) => client.put_rule(it).await.map(|it| Owner::of(it.owner(), it.expires_at)),
        }
    }
}

impl Owner {
    pub fn of(name: &str, expires_at: Option<Timestamp>) -> Option<Owner> {
        Some(Owner { name: name.to_owned(), expires_at })
    }
}
