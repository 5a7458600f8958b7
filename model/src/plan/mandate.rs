//! Decides on whose authority a submission goes ahead, and gives the start of a runbook its workflow.

use std::borrow::Cow;

use super::Compiler;
use crate::admission::ensure;
use crate::records::{Mandate, RunbookRecord, RunbookRef, StartGate};
use crate::request::{Origin, RunbookStart, Submission};
use crate::rights::Rights;
use crate::syntax::Target;
use crate::{ApprovalKind, Invocation, Refusal, Role, Step, Workflow};

/// The version of a runbook that is to run, and its newest.
type Versions<'a> = (Cow<'a, RunbookRecord>, Cow<'a, RunbookRecord>);

impl<'a> Compiler<'a> {
    /// Completes a submission's mandate, and returns the rights that its jobs are to have.
    pub(super) fn authorise(self, submission: &mut Submission) -> Result<std::sync::Arc<Rights>, Refusal> {
        let users = &self.catalog.users;
        match (submission.start.take(), submission.mandate.runbook.take()) {
            (Some(start), _) => self.start_runbook(submission, *start)?,
            (None, Some(earlier)) => self.repeat_runbook(submission, earlier)?,
            (None, None) => {}
        }
        if !submission.workflow.override_reason.is_empty() {
            let rights = users.caller(self.cx, &submission.user)?;
            if rights.role < Role::Admin {
                return Err(rights.denied("is no admin, and may not override a policy"));
            }
        }
        let Submission { mandate, origin, user, .. } = &*submission;
        let lent = |user: &str, whose: &str, remedy: &str| {
            let explained = |refusal: Refusal| format!("it has its {whose}'s rights, and {refusal}{remedy}");
            users
                .owner(self.cx, user, &mandate.claims)
                .map_err(|refusal| Refusal::new(refusal.kind, explained(refusal)))
        };
        let rights = match (&mandate.owner, origin) {
            // The session of a playbook is part of its parent's work, which goes on when the owner's login runs out.
            (owner, _) if mandate.play.is_some() => users.at_work(owner.as_ref().unwrap_or(user), &mandate.claims)?,
            (Some(owner), _) => lent(owner, "owner", "")?,
            (None, Origin::User) => users.operator(self.cx, user)?,
            (None, _) => lent(user, "author", "; add it again, with an `owner` that lasts")?,
        };
        submission.mandate.claims = rights.claims();
        Ok(rights)
    }

    /// The refusal of a target names the hosts, labels and facts that come near it. Those are its owner's, and a
    /// runbook's caller may have no right to know them.
    pub(super) fn as_told_to(self, caller: &str, mandate: &Mandate, refusal: Refusal) -> Refusal {
        let is_stranger = |rights: &Rights| rights.limits_hosts() && mandate.owner.as_ref() != Some(&rights.user);
        match &mandate.runbook {
            Some(of) if self.catalog.users.caller(self.cx, caller).is_ok_and(|rights| is_stranger(&rights)) => {
                Refusal::invalid(format!(
                    "a target of runbook {} is wrong or has no host, with these inputs, --hosts and --offline; its owner is told more",
                    of.name
                ))
            }
            _ => refusal,
        }
    }

    /// The versions of a runbook, if this user may start that one.
    pub(super) fn granted(self, caller: &Rights, name: &str, version: Option<u32>) -> Result<Versions<'a>, Refusal> {
        let (wanted, newest) = match self.assumed.runbook.as_ref().filter(|runbook| runbook.name == name) {
            Some(runbook) => {
                let mut record = RunbookRecord { runbook: runbook.clone(), ..Default::default() };
                record.runbook.admit()?;
                self.assumed.author.clone_into(&mut record.version.author);
                (Ok(Cow::Owned(record.clone())), Cow::Owned(record))
            }
            None => {
                let (newest, wanted) = self.catalog.runbooks.find(name, version)?;
                (wanted.map(Cow::Borrowed), Cow::Borrowed(newest))
            }
        };
        if is_mere_caller(caller, &newest) {
            if !caller.is_among(&newest.runbook.callers) {
                return Err(caller.denied(format_args!("is not among the callers of runbook {name}")));
            } else if version.is_some_and(|number| number != newest.version.number) {
                return Err(only_the_newest(caller, &newest));
            }
        }
        Ok((wanted?, newest))
    }

    fn start_runbook(self, submission: &mut Submission, start: RunbookStart) -> Result<(), Refusal> {
        // The owner of a schedule or rule is the runbook's caller.
        if let Some(owner) = submission.mandate.owner.take() {
            submission.mandate.barred.push(std::mem::replace(&mut submission.user, owner));
        }
        let RunbookStart { invocation, timeout, wait_online } = start;
        let caller = match submission.origin {
            Origin::User => self.catalog.users.caller(self.cx, &submission.user)?,
            _ => self.catalog.users.lent(self.cx, &submission.user, &submission.mandate.claims)?,
        };
        let (wanted, newest) = self.granted(&caller, &invocation.runbook, invocation.version)?;
        let stored = &wanted.runbook.workflow;
        submission.workflow = match submission.origin {
            Origin::User => stored.clone(),
            Origin::Schedule(_) => stored.triggered(timeout),
            Origin::Rule(_) => stored.reacting(timeout, wait_online),
        };
        submission.workflow.bind_inputs(&invocation.inputs, &self.cx.meter)?;
        // A caller who names one host at a time would make each the canary, which goes ahead of the approval.
        if !invocation.limit.is_empty() && is_mere_caller(&caller, &newest) {
            let count = submission.workflow.all_steps().count();
            let by_batch = crate::run::steps_asking_by_batch(&submission.workflow, &self.cx.meter).into_iter();
            let gate = |(index, step): (usize, &Step)| {
                Some(StartGate { name: step.id_or_default(index, count), ..StartGate::of_step(step)? })
            };
            submission.mandate.gates.extend(by_batch.filter_map(gate));
        }
        narrow(&mut submission.workflow, invocation)?;
        let (name, author) = (wanted.runbook.name.clone(), (!wanted.by_admin).then(|| wanted.version.author.clone()));
        let of = RunbookRef { name, version: wanted.version.number, stamp: wanted.stamp, author };
        delegate(submission, of, &newest, &caller);
        Ok(())
    }

    /// A retry or a rollback has the workflow of the earlier run, and is held to the runbook as it is now.
    fn repeat_runbook(self, submission: &mut Submission, earlier: RunbookRef) -> Result<(), Refusal> {
        let caller = self.catalog.users.caller(self.cx, &submission.user)?;
        let (_, newest) = self.granted(&caller, &earlier.name, None)?;
        if earlier.stamp != newest.stamp && is_mere_caller(&caller, &newest) {
            return Err(only_the_newest(&caller, &newest));
        }
        delegate(submission, earlier, &newest, &caller);
        Ok(())
    }
}

/// Gives a run its runbook's owner and gate.
fn delegate(Submission { mandate, .. }: &mut Submission, of: RunbookRef, newest: &RunbookRecord, caller: &Rights) {
    newest.amend_exemptions(of.stamp, &mut mandate.exemptions);
    if let Some(approvers) = newest.runbook.approve.clone() {
        mandate.gates.push(StartGate { kind: ApprovalKind::Runbook, name: of.name.clone(), approvers });
    }
    mandate.owner = Some(newest.owner().to_owned());
    mandate.caller_claims = caller.claims();
    // Its owner needs no place among its callers, so one login of theirs must not gain what another has lent it.
    mandate.claims = [newest.claims.clone(), caller.claims_for(newest.owner())].concat();
    mandate.runbook = Some(of);
}

/// Applies a caller's options, as `apply` does to a file.
fn narrow(workflow: &mut Workflow, invocation: Invocation) -> Result<(), Refusal> {
    let Invocation { limit, skip_offline, delay, after, override_reason, runbook: _, version: _, inputs: _ } =
        invocation;
    if !limit.is_empty() {
        // It is parsed alone first, so that it cannot close the bracket that it is put in.
        let limit = limit.parse::<Target>()?.to_string();
        ensure(!limit.contains(['{', '}']), || "--hosts cannot have a brace".into())?;
        let target = if workflow.stages.is_empty() { &mut workflow.hosts } else { &mut workflow.limit };
        *target = if target.is_empty() { limit } else { format!("({target})&({limit})") };
    }
    workflow.skip_offline |= skip_offline;
    workflow.delay = workflow.delay.max(delay);
    workflow.after = after;
    workflow.override_reason = override_reason;
    Ok(())
}

/// Whether a user has only the grant, and so is neither an admin nor the runbook's owner.
fn is_mere_caller(user: &Rights, newest: &RunbookRecord) -> bool {
    user.role < Role::Admin && user.user != newest.owner()
}

fn only_the_newest(caller: &Rights, newest: &RunbookRecord) -> Refusal {
    let (name, number) = (&newest.runbook.name, newest.version.number);
    caller.denied(format_args!(
        "may run only the newest version of runbook {name}, which is {number}; an older one is for its owner or an admin"
    ))
}
