//! The stored things that have names: users with their issuers and logins, join tokens, secrets, runbooks, schedules, rules, policies and
//! budgets, and the features in use.
//!
//! Each kind is a [`Resource`](registry::Resource) in a [`Registry`](registry::Registry), inside a type of its own that
//! has that kind's rules. The catalog starts no runs. A schedule or a rule hands the leader a
//! [`Submission`](crate::request::Submission), and is then told what came of it.

mod budgets;
mod features;
mod notifiers;
mod policies;
mod reactions;
mod registry;
mod rules;
mod runbooks;
mod schedules;
mod secrets;
mod tokens;
mod users;

pub(crate) use self::budgets::{Budgets, Claim, HostOutcome};
pub(crate) use self::features::Features;
pub(crate) use self::notifiers::Notifiers;
pub(crate) use self::policies::{Policies, PolicyEntry};
pub(crate) use self::reactions::{Audience, as_heard_by, reaction_to};
pub(crate) use self::rules::Rules;
pub(crate) use self::runbooks::Runbooks;
pub(crate) use self::schedules::Schedules;
pub(crate) use self::secrets::Secrets;
pub(crate) use self::tokens::Tokens;
pub use self::users::FOUNDER;
pub(crate) use self::users::Users;
use crate::context::LeaderContext;
use crate::features::{BUDGETS, LOGINS, names};
use crate::fleet::Fleet;
use crate::request::{
    AddUser, ChangeRule, ChangeSchedule, PutIssuer, PutPolicy, PutRule, PutRunbook, PutSchedule, ReinstateUser,
    RemoveRunbook, RevokeUser, Revoked, SetBudget,
};
use crate::syntax::is_login_name;
use crate::{BudgetStatus, Issuer, Policy, Refusal, RunId, ScheduleStatus, User, Workflow};

#[derive(Default)]
pub(crate) struct Catalog {
    pub users: Users,
    pub tokens: Tokens,
    pub secrets: Secrets,
    pub notifiers: Notifiers,
    pub schedules: Schedules,
    pub rules: Rules,
    pub runbooks: Runbooks,
    pub policies: Policies,
    pub budgets: Budgets,
    pub features: Features,
}

/// What a schedule or a rule must know of the runs, which the catalog cannot see.
#[derive(Clone, Debug, Default)]
pub(crate) struct Activity {
    /// How many of its own runs are live.
    pub live: usize,
    /// The latest of those.
    pub newest: Option<RunId>,
    /// Why the cluster takes no more runs, if it does not.
    pub full: Option<Refusal>,
}

impl Catalog {
    /// Every stored workflow. Retention keeps the uploads that these name.
    pub fn workflows(&self) -> impl Iterator<Item = &Workflow> {
        // Every field is named, so that a new kind does not compile until it is decided whether it holds workflows.
        let Catalog {
            schedules,
            rules,
            runbooks,
            policies: _,
            users: _,
            tokens: _,
            secrets: _,
            notifiers: _,
            budgets: _,
            features: _,
        } = self;
        schedules.workflows().chain(rules.workflows()).chain(runbooks.workflows())
    }

    /// A revocation can be cut short by a failover, and the first release paused nothing. So the rules and schedules of a
    /// revoked name are paused again before it gets a new key.
    pub fn add_user(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: AddUser) -> Result<User, Refusal> {
        let Catalog { users, rules, schedules, features, .. } = self;
        let (source, required) = (request.source.clone(), request.spec.required_features());
        users.add(cx, fleet, request, |cx, revived| {
            features.enable(cx, fleet, &required, source.strip_prefix("user/").unwrap_or(&source))?;
            if let Some(name) = revived {
                rules.pause_all_of(cx, name, &source);
                schedules.pause_all_of(cx, name, &source);
            }
            Ok(())
        })
    }

    /// Also returns [the names](Users::names_of) that it has revoked.
    pub fn revoke_user(
        &mut self,
        cx: &mut LeaderContext,
        RevokeUser { name, source }: RevokeUser,
    ) -> Result<(Vec<String>, Revoked), Refusal> {
        let names = self.users.names_of(&name)?;
        let mut paused = Revoked { rules: Vec::new(), schedules: Vec::new() };
        for name in &names {
            self.users.revoke(cx, name, &source)?;
            paused.rules.extend(self.rules.pause_all_of(cx, name, &source));
            paused.schedules.extend(self.schedules.pause_all_of(cx, name, &source));
        }
        Ok((names, paused))
    }

    /// As when a revoked name gets a new key, its rules and schedules are paused again first.
    pub fn reinstate_user(
        &mut self,
        cx: &mut LeaderContext,
        ReinstateUser { name, source }: ReinstateUser,
    ) -> Result<(), Refusal> {
        let Catalog { users, rules, schedules, .. } = self;
        users.names_of(&name)?.iter().try_for_each(|name| {
            users.reinstate(cx, name, &source, |cx| {
                rules.pause_all_of(cx, name, &source);
                schedules.pause_all_of(cx, name, &source);
            })
        })
    }

    /// A user's timer has fired.
    pub fn age_user(&mut self, cx: &mut LeaderContext, name: &str, has_live_runs: bool) {
        let owners = self.schedules.owners().chain(self.rules.owners()).chain(self.runbooks.owners());
        let has_definitions = is_login_name(name) && owners.inspect(|_| cx.meter.charge(1)).any(|owner| owner == name);
        self.users.age(cx, name, has_live_runs || has_definitions);
    }

    pub fn put_issuer(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: PutIssuer) -> Result<Issuer, Refusal> {
        let issuer = self.users.issuers.prepare(cx, fleet, request.issuer)?;
        self.features.enable(cx, fleet, &names(&[LOGINS]), &request.user)?;
        self.users.issuers.put(cx, issuer.clone(), &request.user);
        Ok(issuer)
    }

    /// Adds or replaces a schedule whose workflow has been checked.
    pub fn put_schedule(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        PutSchedule { schedule, user, plan, .. }: PutSchedule,
        activity: &Activity,
    ) -> Result<ScheduleStatus, Refusal> {
        let rights = self.users.operator(cx, &user)?;
        let (owner, required) = (self.users.owner_for(&rights, &schedule.owner)?, schedule.required_features());
        let entry = self.schedules.prepare(cx, schedule, &rights)?;
        if plan {
            return Ok(entry.status(&self.users, &Activity::default()));
        }
        self.features.enable(cx, fleet, &required, &user)?;
        let status = entry.status(&self.users, activity);
        self.schedules.put(cx, entry, &owner);
        Ok(status)
    }

    pub fn change_schedule(&mut self, cx: &mut LeaderContext, request: ChangeSchedule) -> Result<(), Refusal> {
        let rights = self.users.operator(cx, &request.user)?;
        self.schedules.change(cx, &request.name, request.change, &rights)
    }

    /// Adds or replaces a rule that has been checked.
    pub fn put_rule(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: PutRule) -> Result<(), Refusal> {
        let PutRule { rule, user, .. } = request;
        let rights = self.users.operator(cx, &user)?;
        self.rules.check_put(&rule.name, &rights)?;
        let owner = self.users.owner_for(&rights, &rule.owner)?;
        self.features.enable(cx, fleet, &rule.required_features(), &user)?;
        self.rules.put(cx, rule, &rights, &owner);
        Ok(())
    }

    /// Adds a version of a runbook that has been checked.
    pub fn put_runbook(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: PutRunbook) -> Result<(), Refusal> {
        let author = self.users.operator(cx, &request.user)?;
        let owner = self.users.owner_for(&author, &request.runbook.owner)?;
        if let Some(record) = self.runbooks.prepare(cx, request.runbook, &author)? {
            self.features.enable(cx, fleet, &record.runbook.required_features(), &request.user)?;
            self.runbooks.put(cx, record, &owner);
        }
        Ok(())
    }

    pub fn remove_runbook(&mut self, cx: &mut LeaderContext, request: RemoveRunbook) -> Result<(), Refusal> {
        let rights = self.users.operator(cx, &request.user)?;
        self.runbooks.remove(cx, &request.name, &rights)
    }

    pub fn put_policy(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: PutPolicy) -> Result<Policy, Refusal> {
        let entry = self.policies.prepare(cx, fleet, request.policy)?;
        self.features.enable(cx, fleet, &entry.required_features(), &request.user)?;
        Ok(self.policies.put(cx, entry, &request.user))
    }

    pub fn set_budget(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        request: SetBudget,
    ) -> Result<BudgetStatus, Refusal> {
        let entry = self.budgets.prepare(cx, fleet, request.budget)?;
        self.features.enable(cx, fleet, &[BUDGETS.name.to_owned()], &request.user)?;
        Ok(self.budgets.put(cx, fleet, entry, &request.user))
    }

    pub fn change_rule(&mut self, cx: &mut LeaderContext, request: ChangeRule) -> Result<(), Refusal> {
        self.rules.owner(&request.name)?;
        let rights = self.users.operator(cx, &request.user)?;
        self.rules.change(cx, &request.name, request.change, &rights)
    }
}
