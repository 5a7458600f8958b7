//! A controller's side of its hosts' leases: which heartbeats to acknowledge, and when a host is silent.
//!
//! Heartbeats end here, so an idle fleet costs the leader and the store nothing. The gateway keeps nothing that it
//! cannot lose: whenever it links to a leader, that leader repeats every epoch that it holds for this registration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::limits::{MARGIN, MAX_FACTS_BYTES};
use crate::link::{
    Closing, FromAgent, Hello, HostEvent, HostMessage, LeaderMessage, SessionAction, ToAgent, Welcome, facts_size,
};
use crate::{HostName, Moment, SessionId};

/// Attaches put to the leader at once. The rest wait here, so that a reconnecting fleet cannot swamp it.
const MAX_ATTACHES_IN_FLIGHT: usize = 256;
/// Each change of a host's facts is a write to the store, so one host's are passed on no more often than this.
const FACTS_INTERVAL: Duration = Duration::from_secs(1);

/// What the gateway's driver must do, in order.
#[derive(Clone, Debug, PartialEq)]
pub enum GatewayAction {
    Send(SessionId, ToAgent),
    Close(SessionId, Closing),
    Notify(HostMessage),
}

/// The state machine for the agent streams of one controller. It does no I/O and reads no clock.
///
/// # Calling contract
///
/// 1. Feed it an input with one of the `handle_*` methods. Inputs come from agents (`handle_hello`, `handle_message`,
///    `handle_closed`), from the leader (`handle_link`, `handle_leader_message`), from the store (`handle_confirmed`,
///    `handle_unregistered`) and from the clock (`handle_stall`, `handle_timeout`).
/// 2. Carry out everything that [`take_actions`](Self::take_actions) returns, in order. Never skip an action: if a
///    stream or the link cannot take a message, end it and report that with `handle_closed` or `handle_link(false)`.
/// 3. Call [`handle_timeout`](Self::handle_timeout) when [`next_deadline`](Self::next_deadline) is due. If the process
///    has been paused, call [`handle_stall`](Self::handle_stall) first.
///
/// Every `now` comes from one steady clock, and must not go backwards. A new gateway acknowledges nothing until its
/// registration is confirmed, and tells the leader nothing until it is linked.
#[derive(Default)]
pub struct Gateway {
    /// Until when this controller's registration is known to stand. Past this, the leader may be counting down its
    /// hosts' leases, so acknowledgements are held back until the registration is confirmed again.
    confirmed_until: Moment,
    /// When this gateway last recovered from a stall or a lapsed confirmation. It could not answer heartbeats before
    /// then, so each host gets a full lease from here before it is reported silent.
    available_since: Moment,
    linked: bool,
    last_session: SessionId,
    sessions: BTreeMap<SessionId, Session>,
    /// Attaching sessions that have not been sent to the current leader.
    queued: BTreeSet<SessionId>,
    /// Attaching sessions that wait for the leader's answer.
    in_flight: BTreeSet<SessionId>,
    deadlines: BTreeSet<(Moment, SessionId)>,
    actions: Vec<GatewayAction>,
}

struct Session {
    host: HostName,
    phase: Phase,
    /// Absent while the facts of its `Hello` stand.
    changed_facts: Option<Box<ChangedFacts>>,
}

#[derive(Default)]
struct ChangedFacts {
    facts: BTreeMap<String, String>,
    /// Whether the leader has yet to be told.
    owed: bool,
    not_before: Moment,
}

enum Phase {
    /// The agent has sent its `Hello`, and the leader has not answered yet.
    Attaching { key: String, hello: Box<Hello> },
    /// The session holds an epoch, and is reported silent at `deadline`. It outlives its stream: `open` is false once
    /// that has closed. `pending_ack` is the latest heartbeat that arrived while the registration was unconfirmed.
    Granted { lease: Duration, deadline: Moment, open: bool, pending_ack: Option<u64> },
}

impl Gateway {
    /// A stream from the host that holds `key` has sent its `Hello`.
    pub fn handle_hello(&mut self, host: HostName, key: String, hello: Box<Hello>) -> SessionId {
        self.last_session.0 += 1;
        self.sessions
            .insert(self.last_session, Session { host, phase: Phase::Attaching { key, hello }, changed_facts: None });
        self.queued.insert(self.last_session);
        self.admit();
        self.last_session
    }

    /// A message has arrived from an agent. It is ignored unless the session holds an epoch and its stream is open.
    pub fn handle_message(&mut self, now: Moment, id: SessionId, message: FromAgent) {
        let Some(Session { phase: Phase::Granted { lease, deadline, open: true, pending_ack }, changed_facts, .. }) =
            self.sessions.get_mut(&id)
        else {
            return;
        };
        match message {
            FromAgent::Heartbeat(beat) => {
                self.deadlines.remove(&(*deadline, id));
                *deadline = now + (*lease + MARGIN);
                self.deadlines.insert((*deadline, id));
                if now < self.confirmed_until {
                    self.actions.push(GatewayAction::Send(id, ToAgent::Ack(beat)));
                } else {
                    *pending_ack = Some(beat);
                }
            }
            // Thousands of reports may queue for the leader, and a host can send any size, so each is truncated before
            // it is queued.
            FromAgent::Report(report) => self.notify(id, HostEvent::Report(Box::new(report.bounded()))),
            FromAgent::Facts(facts) if facts_size(&facts) <= MAX_FACTS_BYTES => {
                let changed = changed_facts.get_or_insert_default();
                changed.facts = facts;
                changed.owed = true;
            }
            FromAgent::Facts(_) | FromAgent::Hello(_) => {}
        }
        self.pass_on_facts(now, id);
    }

    /// The stream has closed. Its epoch, if it has one, runs on until it is silent or replaced.
    pub fn handle_closed(&mut self, id: SessionId) {
        match self.sessions.get_mut(&id).map(|session| &mut session.phase) {
            Some(Phase::Granted { open, .. }) => {
                *open = false;
                self.notify(id, HostEvent::Detached);
            }
            _ => self.forget(id),
        }
    }

    /// The leader has welcomed or closed a session, or sent it an order. An order for a closed stream is dropped,
    /// because the leader reconciles with the agent at its next attach.
    pub fn handle_leader_message(&mut self, now: Moment, LeaderMessage { host, session: id, action }: LeaderMessage) {
        match action {
            SessionAction::Welcome(welcome) => self.welcome(now, host, id, welcome),
            SessionAction::Close(closing) => self.close(id, closing),
            SessionAction::Order(order) => {
                if let Some(Session { phase: Phase::Granted { open: true, .. }, .. }) = self.sessions.get(&id) {
                    self.actions.push(GatewayAction::Send(id, ToAgent::Order(order)));
                }
            }
        }
    }

    /// A linearizable read that was sent at `sent` has shown this controller's registration.
    pub fn handle_confirmed(&mut self, now: Moment, sent: Moment, ttl: Duration) {
        let lapsed = now >= self.confirmed_until;
        self.confirmed_until = self.confirmed_until.max(sent + ttl);
        if lapsed && now < self.confirmed_until {
            self.available_since = now;
            for (id, session) in &mut self.sessions {
                if let Phase::Granted { pending_ack, open: true, .. } = &mut session.phase
                    && let Some(beat) = pending_ack.take()
                {
                    self.actions.push(GatewayAction::Send(*id, ToAgent::Ack(beat)));
                }
            }
        }
    }

    /// The registration is gone, and its epochs with it.
    pub fn handle_unregistered(&mut self) {
        self.linked = false;
        self.confirmed_until = Moment::default();
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.close(id, Closing::retry("the controller has lost its registration"));
        }
    }

    /// A link to a leader has come up or gone down. Messages sent on an earlier link may have been lost.
    pub fn handle_link(&mut self, up: bool) {
        self.linked = up;
        self.queued.append(&mut self.in_flight);
        self.admit();
    }

    /// This process was not running for a while, so heartbeats may be lying unread.
    pub fn handle_stall(&mut self, now: Moment) {
        self.available_since = now;
    }

    /// Reports as silent, and closes, each session whose lease has run out while this gateway was able to renew it.
    pub fn handle_timeout(&mut self, now: Moment) {
        while let Some(&(due, id)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.deadlines.remove(&(due, id));
            let Some(Session { phase: Phase::Granted { lease, deadline, .. }, .. }) = self.sessions.get_mut(&id) else {
                continue;
            };
            // While the registration is unconfirmed this gateway acknowledges nothing, so a host's silence may be our
            // own fault. The deadline then moves a full lease on.
            let available_since = if now < self.confirmed_until { self.available_since } else { now };
            *deadline = available_since + (*lease + MARGIN);
            if now < *deadline {
                self.deadlines.insert((*deadline, id));
            } else {
                self.notify(id, HostEvent::Silent);
                self.close(id, Closing::retry("its lease ran out"));
            }
        }
    }

    /// When `handle_timeout` is next due.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.deadlines.first().map(|(due, _)| *due)
    }

    /// Removes and returns the actions that the inputs so far have produced.
    pub fn take_actions(&mut self) -> Vec<GatewayAction> {
        std::mem::take(&mut self.actions)
    }

    fn welcome(&mut self, now: Moment, host: HostName, id: SessionId, welcome: Welcome) {
        let open = match self.sessions.get(&id).map(|session| &session.phase) {
            Some(Phase::Granted { open: true, .. }) => return self.repeat_facts(id),
            Some(Phase::Granted { open: false, .. }) => return self.notify(id, HostEvent::Detached),
            // The welcome starts the agent's lease just as an acknowledgement renews it, so it too is sent only while
            // the registration is confirmed.
            Some(Phase::Attaching { .. }) if now < self.confirmed_until => {
                self.actions.push(GatewayAction::Send(id, ToAgent::Welcome(welcome)));
                true
            }
            Some(Phase::Attaching { .. }) => {
                self.actions.push(GatewayAction::Close(id, Closing::retry("the controller cannot reach its store")));
                false
            }
            // The stream closed before the welcome came, but the leader has committed the epoch. Only this gateway can
            // report it silent, so it is tracked as a closed session.
            None => false,
        };
        self.forget(id);
        let deadline = now + (welcome.lease + MARGIN);
        self.deadlines.insert((deadline, id));
        let phase = Phase::Granted { lease: welcome.lease, deadline, open, pending_ack: None };
        self.sessions.insert(id, Session { host, phase, changed_facts: None });
        if !open {
            self.notify(id, HostEvent::Detached);
        }
    }

    /// Tells the leader of changed facts. Those that must wait go with a later heartbeat, which needs no timer.
    fn pass_on_facts(&mut self, now: Moment, id: SessionId) {
        let changed = self.sessions.get_mut(&id).and_then(|session| session.changed_facts.as_mut());
        if let Some(changed) = changed.filter(|changed| changed.owed && now >= changed.not_before) {
            changed.owed = false;
            changed.not_before = now + FACTS_INTERVAL;
            let event = HostEvent::Facts(changed.facts.clone());
            self.notify(id, event);
        }
    }

    /// A repeated welcome means a new link, and what was sent on the last one may have been lost.
    fn repeat_facts(&mut self, id: SessionId) {
        if let Some(changed) = self.sessions.get_mut(&id).and_then(|session| session.changed_facts.as_mut()) {
            changed.owed = true;
        }
    }

    fn close(&mut self, id: SessionId, closing: Closing) {
        if self.sessions.get(&id).is_some_and(|session| !matches!(session.phase, Phase::Granted { open: false, .. })) {
            self.actions.push(GatewayAction::Close(id, closing));
        }
        self.forget(id);
    }

    fn forget(&mut self, id: SessionId) {
        if let Some(Session { phase: Phase::Granted { deadline, .. }, .. }) = self.sessions.remove(&id) {
            self.deadlines.remove(&(deadline, id));
        }
        self.queued.remove(&id);
        self.in_flight.remove(&id);
        self.admit();
    }

    fn admit(&mut self) {
        while self.linked && self.in_flight.len() < MAX_ATTACHES_IN_FLIGHT {
            let Some(id) = self.queued.pop_first() else { return };
            if let Some(Session { phase: Phase::Attaching { key, hello }, .. }) = self.sessions.get(&id) {
                self.in_flight.insert(id);
                self.notify(id, HostEvent::Attach { key: key.clone(), hello: hello.clone() });
            }
        }
    }

    fn notify(&mut self, id: SessionId, event: HostEvent) {
        if self.linked
            && let Some(session) = self.sessions.get(&id)
        {
            self.actions.push(GatewayAction::Notify(HostMessage { host: session.host.clone(), session: id, event }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value of each change of facts that the gateway has passed on since the last call.
    fn passed_on(gateway: &mut Gateway) -> Vec<String> {
        let value = |action| match action {
            GatewayAction::Notify(HostMessage { event: HostEvent::Facts(facts), .. }) => facts.into_values().next(),
            _ => None,
        };
        gateway.take_actions().into_iter().filter_map(value).collect()
    }

    #[test]
    fn changed_facts_are_bounded_in_size_and_rate_and_repeated_on_a_new_link() {
        let (mut gateway, host) = (Gateway::default(), "h".parse::<HostName>().unwrap());
        gateway.handle_confirmed(Moment(0), Moment(0), Duration::from_secs(60));
        gateway.handle_link(true);
        let session = gateway.handle_hello(host.clone(), String::new(), Box::default());
        let welcome = LeaderMessage { host, session, action: SessionAction::Welcome(Welcome::default()) };
        gateway.handle_leader_message(Moment(0), welcome.clone());
        let facts = |value: &str| FromAgent::Facts([("key".into(), value.into())].into());

        for value in ["first", "second", "third", &"x".repeat(MAX_FACTS_BYTES)] {
            gateway.handle_message(Moment(10), session, facts(value));
        }
        assert_eq!(passed_on(&mut gateway), ["first"]);
        for now in [2_000, 4_000] {
            gateway.handle_message(Moment(now), session, FromAgent::Heartbeat(now));
        }
        assert_eq!(passed_on(&mut gateway), ["third"]);
        gateway.handle_leader_message(Moment(5_000), welcome);
        gateway.handle_message(Moment(6_000), session, FromAgent::Heartbeat(6_000));
        assert_eq!(passed_on(&mut gateway), ["third"]);
    }
}
