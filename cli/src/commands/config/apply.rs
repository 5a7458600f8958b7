//! Checks a plan against the cluster, and then carries it out.

use leasehand_client::{Client, Error};

use super::cluster::Cluster;
use super::item::{Item, Key, Kind, Owner};
use super::plan::{Change, Plan};
use super::{about, refuse_all};
use crate::context::Context;
use crate::exit::Failure;
use crate::trigger;

pub async fn run(cx: &Context, client: &Client, plan: &Plan<'_>, before: &Cluster) -> Result<(), Failure> {
    refuse_all(check(client, plan).await?)?;
    // Every upload comes before the first change, because one may still fail.
    let mut frozen = Vec::new();
    for change in &plan.changes {
        frozen.push(match change.file {
            Some(file) => Some(file.freeze(client).await?),
            None => None,
        });
    }
    let mut warnings = Vec::new();
    for (done, (change, item)) in plan.changes.iter().zip(frozen).enumerate() {
        let own = make(client, change, item).await.map_err(|error| {
            trigger::warn(&cx.console, &warnings);
            let failure = about(change.key, error);
            let (message, all) = (failure.message(), plan.changes.len());
            Failure::new(failure.kind(), format_args!("{message}\n{done} of {all} changes were made; apply it again"))
        })?;
        warnings.extend(own.iter().map(|warning| format!("{}: {warning}", change.key)));
        if !cx.json {
            cx.console.say(format_args!("{} {}", change.verb.past(), change.key));
        }
    }
    // One definition can mend or harm another, so their health is asked for again. The changes stand if that fails.
    warnings.extend(match plan.changes.is_empty() {
        true => before.warnings(plan.in_folder()),
        false => Cluster::list(client).await.map_or_else(
            |failure| vec![format!("cannot tell how the definitions stand now: {}", failure.message())],
            |after| after.warnings(plan.in_folder()),
        ),
    });
    plan.conclude(cx, |verb| verb.past().to_owned(), warnings);
    Ok(())
}

/// Stores the item, or removes the definition if there is none. Returns what its user should know.
async fn make(client: &Client, change: &Change<'_>, item: Option<Item>) -> Result<Vec<String>, Error> {
    let Some(mut item) = item else { return change.key.remove(client).await.map(|()| Vec::new()) };
    item.replace_from_config(true);
    let mut warnings = item.warnings();
    if let Some(Owner { name, expires_at }) = item.put(client).await? {
        warnings.extend(trigger::expiry_warning(&name, expires_at));
        if let Some(earlier) = change.stored.and_then(|stored| stored.owner.as_ref()).filter(|it| **it != name) {
            warnings.push(format!("it now has the rights of {name}, and had those of {earlier}"));
        }
    }
    Ok(warnings)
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
        let as_owner = stored.owner.as_ref().map(|owner| stored.item.clone().owned_by(owner));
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
