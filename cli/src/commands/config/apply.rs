//! Checks a plan against the cluster, and then carries it out.

use leasehand_client::{Client, Error};

use super::cluster::Stored;
use super::item::{Item, Key, Kind, Standing};
use super::plan::{Change, Plan, Verb};
use super::{about, refuse_all};
use crate::context::Context;
use crate::exit::Failure;
use crate::trigger;

pub async fn run(cx: &Context, client: &Client, plan: &Plan<'_>) -> Result<(), Failure> {
    refuse_all(Kind::ALL.into_iter().filter_map(|kind| check_room(plan, kind).err()).collect())?;
    refuse_all(check(client, plan).await?)?;
    // Every upload comes before the first change, because one may still fail.
    let mut frozen = Vec::new();
    for change in &plan.changes {
        frozen.push(match change.file {
            Some(file) => Some(file.freeze(client).await?),
            None => None,
        });
    }
    for (done, (change, item)) in plan.changes.iter().zip(frozen).enumerate() {
        make(cx, client, change, item).await.map_err(|error| {
            let failure = about(change.key, error);
            let (message, all) = (failure.message(), plan.changes.len());
            Failure::new(failure.kind(), format_args!("{message}\n{done} of {all} changes were made; apply it again"))
        })?;
        if !cx.json {
            cx.console.say(format_args!("{} {}", change.verb.past(), change.key));
        }
    }
    plan.conclude(cx, |verb| verb.past().to_owned());
    Ok(())
}

/// Stores the item, or removes the definition if there is none.
async fn make(cx: &Context, client: &Client, change: &Change<'_>, item: Option<Item>) -> Result<(), Error> {
    let Some(mut item) = item else { return change.key.remove(client).await };
    item.replace_from_config(true);
    let mut warnings = item.warnings();
    if let Some(Standing { owner, expires_at, warnings: of_cluster }) = item.put(client).await? {
        warnings.extend(of_cluster.into_iter().chain(trigger::expiry_warning(&owner, expires_at)));
        if let Some(earlier) = change.stored.and_then(Stored::owner).filter(|earlier| *earlier != owner) {
            warnings.push(format!("it now has the rights of {owner}, and had those of {earlier}"));
        }
    }
    trigger::warn(&cx.console, &Vec::from_iter(warnings.iter().map(|warning| format!("{}: {warning}", change.key))));
    Ok(())
}

/// The cluster checks each definition alone, and so cannot tell that together they are too many.
fn check_room(plan: &Plan<'_>, kind: Kind) -> Result<(), Failure> {
    let changes = || plan.changes.iter().filter(|change| change.key.kind == kind);
    let total = changes().count() + plan.kept.iter().filter(|stored| stored.item.key().kind == kind).count();
    if total <= kind.limit() || changes().all(|change| change.verb != Verb::Add) {
        return Ok(());
    }
    let prunes = changes().any(|change| change.verb == Verb::Remove);
    let remedy = if prunes { "; what is pruned goes last, so apply the removals by themselves first" } else { "" };
    let (plural, limit) = (kind.folder(), kind.limit());
    Err(Failure::invalid(format_args!("the cluster would have {total} {plural}, and the limit is {limit}{remedy}")))
}

/// Everything that the cluster would refuse, or that the changes would break.
async fn check(client: &Client, plan: &Plan<'_>) -> Result<Vec<Failure>, Failure> {
    let new = Vec::from_iter(plan.changes.iter().filter_map(|change| Some((change.key, change.file?))));
    let budgets =
        Vec::from_iter(new.iter().filter(|(key, _)| key.kind == Kind::Budget).map(|(key, _)| key.name.clone()));
    let new_runbook = |item: &Item| {
        let wanted = item.runbook()?;
        let (_, file) = new.iter().find(|(key, _)| **key == wanted)?;
        if let Item::Runbook(runbook) = &file.item { Some(runbook.clone()) } else { None }
    };
    let mut problems = Vec::new();
    for (_, file) in &new {
        let checked = file.item.clone().check(client, new_runbook(&file.item), budgets.clone()).await;
        problems.extend(refusal(checked)?.map(|error| about(file.path.display(), error)));
    }
    for stored in &plan.kept {
        let Some(runbook) = new_runbook(&stored.item) else { continue };
        let subject = format!("the change to runbook {} would break {}", runbook.name, stored.item.key());
        // It runs with its owner's rights, which only an admin can have checked. For others, their own stand in.
        let as_owner = stored.owner().map(|owner| stored.item.clone().owned_by(owner));
        for item in as_owner.into_iter().chain([stored.item.clone()]) {
            let checked = item.clone().check(client, Some(runbook.clone()), budgets.clone()).await;
            let Some(error) = refusal(checked)? else { break };
            // One that is refused as things are, because its hosts are gone or it is another user's, is not this change's fault.
            if refusal(item.check(client, None, Vec::new()).await)?.is_none() {
                problems.push(about(&subject, error));
                break;
            }
        }
    }
    let staying = plan.kept.iter().map(|stored| &stored.item).chain(new.iter().map(|(_, file)| &file.item));
    let references = Vec::from_iter(staying.map(|item| (item.key(), item.references())));
    for Change { key, stored, .. } in plan.changes.iter().filter(|change| change.file.is_none()) {
        problems.extend(references.iter().filter(|(_, named)| named.contains(key)).map(|(by, _)| still_named(key, by)));
        // Whoever may not store such a definition may not remove it either.
        if let Some(stored) = stored.filter(|_| key.kind.is_for_admins())
            && let Some(error @ Error::Denied(_)) = refusal(stored.item.clone().check(client, None, Vec::new()).await)?
        {
            problems.push(about(format_args!("cannot prune {key}"), error));
        }
    }
    Ok(problems)
}

fn still_named(key: &Key, by: &Key) -> Failure {
    Failure::invalid(format_args!("cannot prune {key}: {by} still names it; change or remove that too"))
}

/// Tells the cluster's refusal of one definition from a failure that every further check would meet too.
fn refusal(checked: Result<(), Error>) -> Result<Option<Error>, Failure> {
    use Error::{Conflict, Denied, Full, Invalid, NotFound};
    match checked {
        Ok(()) => Ok(None),
        Err(error @ (Invalid(_) | NotFound(_) | Conflict(_) | Denied(_) | Full(_))) => Ok(Some(error)),
        Err(error) => Err(error.into()),
    }
}
