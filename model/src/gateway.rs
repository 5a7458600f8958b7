//! A controller's side of its hosts' leases: which heartbeats to acknowledge, and when a host is silent.
//!
//! Heartbeats end here, so an idle fleet costs the leader and the store nothing. The gateway keeps nothing that it
//! cannot lose: whenever it links to a leader, that leader repeats every epoch that it holds for this registration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::limits::MARGIN;
use crate::link::{Closing, FromAgent, Hello, HostEvent, HostMessage, LeaderMessage, SessionAction, ToAgent, Welcome};
use crate::{HostName, Moment, SessionId};

/// Attaches put to the leader at once. The rest wait here, so that a reconnecting fleet cannot swamp it.
const MAX_ATTACHES_IN_FLIGHT: usize = 256;

/// What the gateway's driver must do, in order.
#[derive(Clone, Debug, PartialEq)]
pub enum GatewayAction {
    Send(SessionId, ToAgent),
    Close(SessionId, Closing),
    Notify(HostMessage),
}

/// The agent streams of one controller.
#[derive(Default)]
pub struct Gateway {
    /// Acknowledgements stop here unless the registration is confirmed again.
    confirmed_until: Moment,
    /// Silence counts from no earlier than this, because before it the gateway could not have answered.
    available_since: Moment,
    linked: bool,
    last_session: SessionId,
    sessions: BTreeMap<SessionId, Session>,
    queued: BTreeSet<SessionId>,
    in_flight: BTreeSet<SessionId>,
    deadlines: BTreeSet<(Moment, SessionId)>,
    actions: Vec<GatewayAction>,
}

struct Session {
    host: HostName,
    phase: Phase,
}

enum Phase {
    Attaching { key: String, hello: Box<Hello> },
    Granted { lease: Duration, deadline: Moment, open: bool, pending_ack: Option<u64> },
}

impl Gateway {
    /// A stream from the host that holds `key` has sent its `Hello`.
    pub fn handle_hello(&mut self, host: HostName, key: String, hello: Box<Hello>) -> SessionId {
        self.last_session.0 += 1;
        self.sessions.insert(self.last_session, Session { host, phase: Phase::Attaching { key, hello } });
        self.queued.insert(self.last_session);
        self.admit();
        self.last_session
    }

    pub fn handle_message(&mut self, now: Moment, id: SessionId, message: FromAgent) {
        let Some(Session { phase: Phase::Granted { lease, deadline, open: true, pending_ack }, .. }) =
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
            // Thousands may wait for the leader, so each is cut to size first.
            FromAgent::Report(report) => self.notify(id, HostEvent::Report(Box::new(report.bounded()))),
            FromAgent::Hello(_) => {}
        }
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
                if let Phase::Granted { pending_ack, open: true, .. } = &mut session.phase {
                    self.actions.extend(pending_ack.take().map(|beat| GatewayAction::Send(*id, ToAgent::Ack(beat))));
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

    pub fn handle_timeout(&mut self, now: Moment) {
        while let Some(&(due, id)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.deadlines.remove(&(due, id));
            let Some(Session { phase: Phase::Granted { lease, deadline, .. }, .. }) = self.sessions.get_mut(&id) else {
                continue;
            };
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

    pub fn take_actions(&mut self) -> Vec<GatewayAction> {
        std::mem::take(&mut self.actions)
    }

    fn welcome(&mut self, now: Moment, host: HostName, id: SessionId, welcome: Welcome) {
        let open = match self.sessions.get(&id).map(|session| &session.phase) {
            Some(Phase::Granted { open: true, .. }) => return,
            Some(Phase::Granted { open: false, .. }) => return self.notify(id, HostEvent::Detached),
            // The welcome is the first acknowledgement, and has the same condition as the rest.
            Some(Phase::Attaching { .. }) if now < self.confirmed_until => {
                self.actions.push(GatewayAction::Send(id, ToAgent::Welcome(welcome)));
                true
            }
            Some(Phase::Attaching { .. }) => {
                self.actions.push(GatewayAction::Close(id, Closing::retry("the controller cannot reach its store")));
                false
            }
            // The stream is gone, but the epoch was committed, and only this gateway can report it silent.
            None => false,
        };
        self.forget(id);
        let deadline = now + (welcome.lease + MARGIN);
        self.deadlines.insert((deadline, id));
        let phase = Phase::Granted { lease: welcome.lease, deadline, open, pending_ack: None };
        self.sessions.insert(id, Session { host, phase });
        if !open {
            self.notify(id, HostEvent::Detached);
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
        if let Some(session) = self.sessions.get(&id).filter(|_| self.linked) {
            self.actions.push(GatewayAction::Notify(HostMessage { host: session.host.clone(), session: id, event }));
        }
    }
}
