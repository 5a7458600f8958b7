//! A host's comings and goings concern both the fleet and the scheduler. These functions call the two in the right order.

use std::collections::BTreeSet;

use crate::context::LeaderContext;
use crate::fleet::Replacement;
use crate::link::{Closing, Hello, LeaderMessage, SessionAction};
use crate::request::{ChangeHosts, Enrolment};
use crate::scheduler::{Dispatcher, JobOwner};
use crate::{ControllerId, HostChange, HostName, Refusal, SessionId, TokenSpec};

pub(super) fn attach(
    dispatcher: &mut Dispatcher<impl JobOwner>,
    session: (ControllerId, SessionId),
    name: &HostName,
    key: &str,
    hello: &Hello,
) {
    let Some(admission) = dispatcher.fleet.admit(dispatcher.cx, session, name, key, hello) else { return };
    // A new instance has no journal of the old one's attempts, and would start them again if it were sent their orders.
    // So they are lost before the new instance is committed, and no leader can ever find the two together.
    match admission.replacement {
        None => {}
        Some(Replacement::Rebooted) => {
            dispatcher.finish_reboots(name);
            dispatcher.lose_all(name, "the host rebooted");
        }
        Some(Replacement::NewStateDirectory) => dispatcher.lose_all(name, "the agent's state directory was replaced"),
    }
    dispatcher.fleet.grant(dispatcher.cx, name, admission, hello);
    dispatcher.cx.seal();
    dispatcher.host_attached(name, &hello.attempts.iter().map(|known| known.attempt).collect());
}

/// A gateway has spoken for a session whose epoch has ended.
pub(super) fn close_stale(cx: &mut LeaderContext, (controller, session): (ControllerId, SessionId), host: HostName) {
    let action = SessionAction::Close(Closing::retry("its epoch has ended"));
    cx.send(controller, LeaderMessage { host, session, action });
}

/// Sends one more host of a controller that has linked again all that it may have missed.
pub(super) fn relink_next(dispatcher: &mut Dispatcher<impl JobOwner>) {
    if let Some(name) = dispatcher.fleet.relink_next_host(dispatcher.cx) {
        dispatcher.repeat_orders(&name, &BTreeSet::new());
    }
}

/// The host's gateway has not heard it for its lease.
pub(super) fn silence(dispatcher: &mut Dispatcher<impl JobOwner>, name: &HostName) {
    dispatcher.fleet.close_epoch(dispatcher.cx, name, Closing::retry("its lease ran out"));
    expire_lease(dispatcher, name);
}

pub(super) fn expire_lease(dispatcher: &mut Dispatcher<impl JobOwner>, name: &HostName) {
    if dispatcher.fleet.expire_lease(dispatcher.cx, name) {
        dispatcher.host_fell_silent(name);
    }
}

/// Ends the epoch at once. The host may not hear of it before its lease runs out, so its locks stay held until then.
pub(super) fn end_epoch(dispatcher: &mut Dispatcher<impl JobOwner>, name: &HostName, reason: &str) {
    dispatcher.fleet.close_epoch(dispatcher.cx, name, Closing::refuse(reason));
    dispatcher.cx.seal();
    dispatcher.lose_all(name, reason);
    if dispatcher.fleet.get(name).is_some_and(|host| host.record().online) {
        dispatcher.fleet.mark_offline(dispatcher.cx, name, reason);
        dispatcher.host_changed(name);
    }
}

/// Adds a host whose token has been checked.
pub(super) fn enrol(dispatcher: &mut Dispatcher<impl JobOwner>, enrolment: &Enrolment, token: TokenSpec) {
    end_epoch(dispatcher, &enrolment.name, "another machine took over the host's name");
    dispatcher.fleet.enrol(dispatcher.cx, enrolment, token);
}

pub(super) fn change(
    dispatcher: &mut Dispatcher<impl JobOwner>,
    request: &ChangeHosts,
) -> Result<Vec<HostName>, Refusal> {
    let ChangeHosts { target, change, user } = request;
    let (source, selected) = (format!("user/{user}"), dispatcher.fleet.select(dispatcher.cx, target)?);
    let mut names = Vec::new();
    for record in dispatcher.fleet.prepare_change(&selected, change)? {
        let name = record.name.clone();
        if *change == HostChange::Remove {
            remove(dispatcher, &name, &source);
        } else if dispatcher.fleet.apply_change(dispatcher.cx, record, &source) {
            if *change == HostChange::Revoke {
                end_epoch(dispatcher, &name, "the host was revoked");
            }
            dispatcher.host_changed(&name);
        }
        dispatcher.cx.seal();
        names.push(name);
    }
    Ok(names)
}

pub(super) fn remove(dispatcher: &mut Dispatcher<impl JobOwner>, name: &HostName, source: &str) {
    end_epoch(dispatcher, name, "the host was removed");
    if dispatcher.fleet.remove(dispatcher.cx, name, source) {
        dispatcher.cx.seal();
        dispatcher.dismiss_lost(name, &BTreeSet::new());
        dispatcher.host_changed(name);
    }
}
