//! A user's limits, ready to be asked. The leader holds work to them, and every controller holds reading to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::admission::clipped;
use crate::records::{IssuerRecord, MatchedClaims, RunRecord};
use crate::syntax::{Candidate, TagPattern, Target};
use crate::{Event, EventKind, HostName, Refusal, RefusalKind, Role, Secret, User, Workflow};

pub type Labels = BTreeMap<String, String>;

/// The default allows nothing that a limit could forbid.
#[derive(Clone, Debug, Default)]
pub struct Rights {
    pub user: String,
    pub role: Role,
    hosts: Reach,
    run_as: Vec<String>,
    tags: Tags,
    groups: Vec<String>,
    own_runs: bool,
    /// For a user who signs in, the claims that have earned these rights, each with its issuer.
    claims: Vec<(MatchedClaims, Arc<IssuerRecord>)>,
}

#[derive(Clone, Debug, Default)]
enum Reach {
    #[default]
    Nothing,
    /// The hosts that all of these match.
    Only(Vec<Arc<Target>>),
    All,
}

#[derive(Clone, Debug, Default)]
enum Tags {
    #[default]
    None,
    Only(Vec<TagPattern>),
    Any,
}

impl Rights {
    /// A limit that only a newer version can read allows nothing.
    pub fn of(User { name, spec, .. }: &User) -> Rights {
        let hosts = match spec.hosts.as_str() {
            "" if spec.own_runs => Reach::Nothing,
            "" => Reach::All,
            hosts => hosts.parse().map_or(Reach::Nothing, |target| Reach::Only(vec![Arc::new(target)])),
        };
        let tags = match &spec.tags[..] {
            [] if spec.hosts.is_empty() && spec.run_as.is_empty() && !spec.own_runs => Tags::Any,
            [] => Tags::None,
            tags => Tags::Only(tags.iter().filter_map(|tag| tag.parse().ok()).collect()),
        };
        let (run_as, groups) = (spec.run_as.clone(), spec.groups.clone());
        Rights {
            user: name.clone(),
            role: spec.role,
            hosts,
            run_as,
            tags,
            groups,
            own_runs: spec.own_runs,
            claims: Vec::new(),
        }
    }

    /// Those of a login, whose `user` has the grant that `claims` earn.
    pub fn of_login(user: &User, claims: MatchedClaims, issuer: Arc<IssuerRecord>) -> Rights {
        Rights { claims: vec![(claims, issuer)], ..Rights::of(user) }
    }

    /// A user's rights by these claims, which have earned `grants`: only what every one of those allows.
    pub(crate) fn earned(user: &str, claims: Vec<(MatchedClaims, Arc<IssuerRecord>)>, grants: &[&Rights]) -> Rights {
        let mut grants = grants.iter();
        let first = grants.next().map(|grant| (*grant).clone()).unwrap_or_default();
        Rights { user: user.to_owned(), claims, ..grants.fold(first, |rights, grant| rights.capped_by(grant)) }
    }

    fn capped_by(mut self, cap: &Rights) -> Rights {
        self.role = self.role.min(cap.role);
        self.own_runs |= cap.own_runs;
        self.groups.retain(|group| cap.groups.contains(group));
        self.hosts = match (self.hosts, &cap.hosts) {
            (Reach::Only(own), Reach::Only(other)) => Reach::Only([&own[..], other].concat()),
            (own, Reach::All) => own,
            (Reach::All, other) => other.clone(),
            (Reach::Nothing, _) | (_, Reach::Nothing) => Reach::Nothing,
        };
        self.tags = match (self.tags, &cap.tags) {
            (Tags::Only(own), Tags::Only(other)) => {
                Tags::Only(own.into_iter().filter(|it| other.contains(it)).collect())
            }
            (own, Tags::Any) => own,
            (Tags::Any, other) => other.clone(),
            (Tags::None, _) | (_, Tags::None) => Tags::None,
        };
        if self.run_as.is_empty() {
            self.run_as.clone_from(&cap.run_as);
        } else if self.run_as.iter().any(|account| cap.run_as.contains(account)) {
            self.run_as.retain(|account| cap.run_as.contains(account));
        } else if !cap.run_as.is_empty() {
            // An empty list would mean any account, and they may use none.
            self.role = Role::Viewer;
        }
        self
    }

    pub(crate) fn claims(&self) -> Vec<MatchedClaims> {
        self.claims.iter().map(|(claims, _)| claims.clone()).collect()
    }

    /// What a definition by this user must keep, if `owner` is the user whose rights it is to have.
    pub(crate) fn claims_for(&self, owner: &str) -> Vec<MatchedClaims> {
        if owner.is_empty() || owner == self.user { self.claims() } else { Vec::new() }
    }

    /// Whether a list of `user/NAME` and `group/NAME` has this user, or one of their groups.
    pub fn is_among(&self, principals: &[String]) -> bool {
        principals.iter().any(|principal| match principal.split_once('/') {
            Some(("user", name)) => name == self.user,
            Some(("group", name)) => self.groups.iter().any(|group| group == name),
            _ => false,
        })
    }

    /// Whether they see only the runs that they started, or were asked to approve.
    pub fn sees_only_own_runs(&self) -> bool {
        self.own_runs
    }

    /// Refuses a user with limits, for what concerns the whole fleet.
    pub fn check_unlimited(&self, what: &str) -> Result<(), Refusal> {
        if self.is_limited() { Err(self.denied(format_args!("has limits, and may not {what}"))) } else { Ok(()) }
    }

    /// Refuses a viewer, for a call that viewers may make only about their own runs of runbooks.
    pub fn check_operator(&self, what: &str) -> Result<(), Refusal> {
        if self.role < Role::Operator {
            Err(self.denied(format_args!("is a viewer, and may not {what}")))
        } else {
            Ok(())
        }
    }

    /// Whether some runs are beyond this user.
    pub fn is_limited(&self) -> bool {
        self.limits_hosts() || !self.run_as.is_empty()
    }

    pub(crate) fn limits_hosts(&self) -> bool {
        !matches!(self.hosts, Reach::All)
    }

    /// Facts play no part, because a host reports those itself.
    pub fn reaches(&self, name: &HostName, labels: &Labels) -> bool {
        match &self.hosts {
            Reach::Nothing => false,
            Reach::Only(targets) => {
                targets.iter().all(|target| target.matches(&Candidate { name, labels, facts: &BTreeMap::new() }))
            }
            Reach::All => true,
        }
    }

    /// A refusal that names the user's hosts, and goes on with `problem`.
    pub fn beyond(&self, problem: &str) -> Refusal {
        let limit = match &self.hosts {
            Reach::Only(targets) => {
                Vec::from_iter(targets.iter().map(|target| clipped(&target.to_string(), 200))).join("` within `")
            }
            Reach::Nothing | Reach::All => "none".into(),
        };
        self.denied(format!("may use only the hosts `{limit}`, and {problem}"))
    }

    /// The account for a step that names none; empty for the agent's own.
    pub(crate) fn default_account(&self) -> &str {
        self.run_as.first().map_or("", String::as_str)
    }

    pub(crate) fn check_account(&self, account: &str) -> Result<(), Refusal> {
        if self.run_as.is_empty() || self.run_as.iter().any(|allowed| allowed == account) {
            return Ok(());
        }
        let wanted =
            if account.is_empty() { "the agent's own user".into() } else { format!("{:?}", clipped(account, 60)) };
        Err(self.denied(format!("may run jobs only as {}, not as {wanted}", self.run_as.join(" or "))))
    }

    pub fn check_tag(&self, tag: &str) -> Result<(), Refusal> {
        match &self.tags {
            _ if self.has_tag(tag) => Ok(()),
            Tags::Only(patterns) => {
                let patterns = Vec::from_iter(patterns.iter().map(ToString::to_string)).join(" or ");
                Err(self.denied(format!("may emit only tags like {patterns}, not {:?}", clipped(tag, 80))))
            }
            _ => {
                Err(self.denied("has limits, and so may emit only the tags that `user add --tags` gave; it gave none"))
            }
        }
    }

    /// Whether a secret's `--users` allows this user.
    pub fn may_use(&self, secret: &Secret) -> bool {
        secret.users.contains(&self.user) || (secret.users.is_empty() && !self.is_limited())
    }

    /// A limited user deals only with the runbooks, rules and schedules that have their rights.
    pub fn manages(&self, owner: &str) -> bool {
        !self.is_limited() || owner == self.user
    }

    /// Refuses a change to a definition that has `owner`'s rights, and has kept these claims.
    pub(crate) fn check_change(
        &self,
        what: &str,
        name: &str,
        owner: &str,
        kept: &[MatchedClaims],
    ) -> Result<(), Refusal> {
        self.check_author(what, name, owner)?;
        if self.is_limited() && !self.is_same(owner, kept) {
            return Err(self.denied(format!("has limits, and {what} {name} was added by a login with another grant")));
        }
        Ok(())
    }

    /// Whether this user started a run, and may follow and stop it for that reason alone.
    pub fn started(&self, run: &RunRecord) -> bool {
        let kept = match &run.mandate {
            mandate if mandate.runbook.is_some() => &mandate.caller_claims[..],
            mandate if run.owner() == run.user => &mandate.claims,
            _ => &[],
        };
        self.is_same(&run.user, kept)
    }

    /// Whether this is the user who made something, and under the same grant. Two logins of one subject may have different
    /// grants, and what one has made is not the other's.
    fn is_same(&self, user: &str, kept: &[MatchedClaims]) -> bool {
        let is_kept = |(own, record): &(MatchedClaims, Arc<IssuerRecord>)| {
            let grant = |claims: &MatchedClaims| claims.position_in(&record.issuer);
            kept.contains(own) || kept.iter().any(|other| other.issuer == own.issuer && grant(other) == grant(own))
        };
        user == self.user && (kept.is_empty() || self.claims.iter().all(is_kept))
    }

    pub fn check_author(&self, what: &str, name: &str, author: &str) -> Result<(), Refusal> {
        if self.manages(author) {
            Ok(())
        } else {
            Err(self.denied(format!("has limits, and {what} {name} is another user's")))
        }
    }

    /// Whether the user could have submitted this run, and so may read and cancel it. `reaches` is None for a host that
    /// is gone. That, or an account from a template, cannot be judged, and leaves the run to its owner.
    /// `is_open` says whether they [may use](Rights::may_use) the secret of that name. Masking can be got round, so the output
    /// of a job with any other is closed to them.
    pub fn covers(
        &self,
        run: &RunRecord,
        reaches: impl Fn(&HostName) -> Option<bool>,
        is_open: impl Fn(&str) -> bool,
    ) -> bool {
        // A runbook's caller could not have submitted its workflow, and may follow the run all the same.
        if self.started(run) && (self.own_runs || run.mandate.runbook.is_some()) {
            return true;
        } else if self.own_runs {
            return false;
        }
        let own = self.is_same(run.owner(), &run.mandate.claims);
        let mut hosts = run.hosts.iter().chain(&run.left_out).chain(run.step_hosts.values().flatten());
        // A run that only waits has no host by which it could be theirs.
        if self.limits_hosts() && !own && hosts.clone().next().is_none() {
            return false;
        }
        let account = |user: &str| self.check_account(user).is_ok() || own && crate::template::is_template(user);
        (!self.limits_hosts() || hosts.all(|host| reaches(host).unwrap_or(own)))
            && run.workflow.all_steps().all(|step| account(&step.user))
            // A playbook may use every account that its owner may.
            && (own || self.run_as.is_empty() || !run.workflow.all_steps().any(crate::Step::is_playbook))
            && (own || run.workflow.all_steps().flat_map(|step| step.secrets.values()).all(|name| is_open(name)))
    }

    /// Whether the user may read the event for which a rule made this workflow, or there is none.
    pub fn hears_trigger(&self, workflow: &Workflow, reaches: impl Fn(&HostName) -> Option<bool>) -> bool {
        workflow.event.is_empty() || self.hears(&Event::from_templates(&workflow.event), reaches)
    }

    /// Whether the user may learn of an event. `reaches` is as for [`Rights::covers`].
    ///
    /// This goes by the event alone, so it vouches for a job's state, and not for its output.
    pub fn hears(&self, event: &Event, reaches: impl Fn(&HostName) -> Option<bool>) -> bool {
        let is_theirs = |host: &HostName| !self.limits_hosts() || reaches(host) == Some(true);
        let named = |name: Option<&str>| name.and_then(|name| name.parse().ok()).is_some_and(|host| is_theirs(&host));
        let mut segments = event.tag.split('/');
        match segments.next() {
            _ if event.kind == EventKind::Emitted => {
                self.has_tag(&event.tag) || matches!(self.tags, Tags::None) && named(event.source.strip_prefix("host/"))
            }
            Some("audit" | "secret" | "token" | "user") => self.role == Role::Admin,
            _ if !self.is_limited() => true,
            Some("host") => named(segments.next()),
            Some("job") => named(segments.nth(1)),
            Some("rule" | "schedule") => {
                let data: serde_json::Value = serde_json::from_str(&event.data).unwrap_or_default();
                data["author"] == *self.user || event.source.strip_prefix("user/") == Some(&self.user)
            }
            _ => event.run.as_ref().is_some_and(|run| run.user == self.user),
        }
    }

    pub fn denied(&self, why: impl std::fmt::Display) -> Refusal {
        Refusal::new(RefusalKind::Denied, format!("user {} {why}", self.user))
    }

    fn has_tag(&self, tag: &str) -> bool {
        match &self.tags {
            Tags::None => false,
            Tags::Only(patterns) => patterns.iter().any(|pattern| pattern.matches(tag)),
            Tags::Any => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Step, UserSpec};

    fn rights(hosts: &str, run_as: &[&str], tags: &[&str]) -> Rights {
        let words = |words: &[&str]| words.iter().map(|word| word.to_string()).collect();
        let spec = UserSpec {
            role: Role::Operator,
            hosts: hosts.into(),
            run_as: words(run_as),
            tags: words(tags),
            ..Default::default()
        };
        Rights::of(&User { name: "ann".into(), spec, ..Default::default() })
    }

    fn fleet(rights: &Rights) -> impl Fn(&HostName) -> Option<bool> {
        move |host| (host.as_str() != "gone").then(|| rights.reaches(host, &Labels::new()))
    }

    #[test]
    fn a_run_is_covered_only_if_every_host_and_account_is() {
        let ann = rights("web-*", &["deploy"], &[]);
        let covered = |user: &str, host: &str, delegate: &str, account: &str| {
            let workflow = Workflow::new(host, Step { user: account.into(), ..Default::default() });
            let (hosts, step_hosts) = (vec![host.parse().unwrap()], [(0, vec![delegate.parse().unwrap()])].into());
            ann.covers(
                &RunRecord { user: user.into(), workflow, hosts, step_hosts, ..Default::default() },
                fleet(&ann),
                |_| false,
            )
        };
        assert!(covered("bob", "web-1", "web-2", "deploy") && covered("ann", "gone", "web-2", "{{ item }}"));
        for (user, host, delegate, account) in [
            ("ann", "db-1", "web-1", "deploy"),
            ("ann", "web-1", "db-1", "deploy"),
            ("bob", "web-1", "web-1", ""),
            ("bob", "web-1", "web-1", "{{ item }}"),
            ("bob", "gone", "web-1", "deploy"),
        ] {
            assert!(!covered(user, host, delegate, account), "{user} {host} {delegate} {account}");
        }
    }

    #[test]
    fn another_users_playbook_is_not_covered_by_its_account_on_the_runner() {
        let step = Step { user: "deploy".into(), ..Step::playbook(Default::default(), "web-1") };
        let run = RunRecord {
            workflow: Workflow::new("web-1", step),
            hosts: vec!["web-1".parse().unwrap()],
            ..Default::default()
        };
        let covered = |user: &str, accounts: &[&str]| {
            let ann = rights("web-*", accounts, &[]);
            ann.covers(&RunRecord { user: user.into(), ..run.clone() }, fleet(&ann), |_| false)
        };
        assert_eq!(
            [covered("ann", &["deploy"]), covered("bob", &[]), covered("bob", &["deploy"])],
            [true, true, false]
        );
    }

    #[test]
    fn events_are_heard_within_the_limits() {
        let heard = |rights: &Rights, kind, tag: &str, source: &str| {
            rights.hears(&Event { kind, tag: tag.into(), source: source.into(), ..Default::default() }, fleet(rights))
        };
        let (free, web, tagged) = (rights("", &[], &[]), rights("web-*", &[], &[]), rights("", &[], &["ci/**"]));
        assert!(
            heard(&free, EventKind::Emitted, "any", "webhook") && !heard(&web, EventKind::Emitted, "any", "webhook")
        );
        assert!(
            heard(&web, EventKind::Emitted, "any", "host/web-1")
                && !heard(&web, EventKind::Emitted, "any", "host/db-1")
        );
        assert!(
            heard(&tagged, EventKind::Emitted, "ci/a", "webhook")
                && !heard(&tagged, EventKind::Emitted, "b", "host/db-1")
        );
        assert!(heard(&web, EventKind::HostOffline, "host/web-1/offline", "system"));
        assert!(!heard(&web, EventKind::JobFinished, "job/r/db-1/finished", "system"));
        assert!(!heard(&free, EventKind::AuditDenied, "audit/bob/denied", "user/bob"));
    }

    #[test]
    fn rights_by_several_grants_are_only_what_each_allows() {
        let both = |one: &Rights, other: &Rights| Rights::earned("ann", Vec::new(), &[one, other]);
        let (free, web) = (rights("", &[], &[]), rights("web-*", &["app", "deploy"], &["a/*", "b/*"]));
        let first = rights("*-1", &["deploy", "root"], &["b/*"]);
        for capped in [both(&web, &first), both(&first, &web), both(&free, &both(&web, &first))] {
            let reaches = ["web-1", "web-2", "db-1"].map(|host| capped.reaches(&host.parse().unwrap(), &Labels::new()));
            assert_eq!(reaches, [true, false, false]);
            assert_eq!(["app", "deploy", "root"].map(|user| capped.check_account(user).is_ok()), [false, true, false]);
            assert_eq!(["a/x", "b/x"].map(|tag| capped.has_tag(tag)), [false, true]);
        }
        assert_eq!(both(&web, &rights("", &["root"], &[])).role, Role::Viewer);
    }

    #[test]
    fn a_limit_that_cannot_be_read_allows_nothing() {
        let odd = rights("((", &[], &[]);
        assert!(odd.is_limited() && !odd.reaches(&"web-1".parse().unwrap(), &Labels::new()));
    }

    #[test]
    fn a_limit_that_would_not_bind_is_refused() {
        let operator = UserSpec { role: Role::Operator, ..Default::default() };
        for spec in [
            UserSpec { hosts: "fact.os=debian".into(), ..operator.clone() },
            UserSpec { hosts: " ".into(), ..operator.clone() },
            UserSpec { run_as: vec![" ".into()], ..operator.clone() },
            UserSpec { tags: vec![String::new()], ..operator.clone() },
            UserSpec { role: Role::Admin, hosts: "web-*".into(), ..operator },
        ] {
            assert!(spec.clone().checked().is_err(), "{spec:?}");
        }
    }
}
