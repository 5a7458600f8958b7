//! The proto forms of the control messages between agents, gateways and the leader.

use leasehand_types::link::{
    Closing, Command, Hello, HostEvent, HostMessage, Instance, Known, LeaderMessage, Order, Play, Report,
    SessionAction, Start, Task, Welcome,
};
use leasehand_types::trace::TraceContext;
use leasehand_types::{Epoch, SessionId, Term};

use super::{Wire, WireError};
use crate::v1::{self, Nothing, directive, notice, order, task};

message!(Instance => v1::Instance { boot, directory });
message!(Hello => v1::Hello { instance, number, slots, facts, attempts, via, features });
message!(Known => v1::Known { attempt, running, guarded });
message!(Report => v1::Report { attempt, outcome });
message!(Welcome => v1::Welcome { epoch, term, lease = lease_ms });
message!(Closing => v1::Closing { refused, reason });
message!(Play => v1::Play { playbook, hosts });
message!(Start => v1::Start {
    attempt, argv, task, env, cwd, user, stdin, timeout = timeout_ms, grace = grace_ms, max_output, guarded,
    lost_after = lost_after_ms, secrets, trace, requires,
});

impl Wire<v1::Task> for Task {
    fn to_wire(self) -> v1::Task {
        let kind = match self {
            Task::Script(content) => Some(task::Kind::Script(content.to_wire())),
            Task::Sync(sync) => Some(task::Kind::Sync(sync.to_wire())),
            Task::Fetch(fetch) => Some(task::Kind::Fetch(fetch.to_wire())),
            Task::Reboot => Some(task::Kind::Reboot(true)),
            Task::Ssh(login) => Some(task::Kind::Ssh(login.to_wire())),
            Task::Save(save) => Some(task::Kind::Save(save.to_wire())),
            Task::Play(play) => Some(task::Kind::Play(play.to_wire())),
            Task::Refuse(reason) => Some(task::Kind::Refuse(reason)),
            Task::Unknown => None,
        };
        v1::Task { kind }
    }

    fn from_wire(wire: v1::Task) -> Result<Self, WireError> {
        Ok(match wire.kind {
            Some(task::Kind::Script(content)) => Task::Script(Wire::from_wire(content)?),
            Some(task::Kind::Sync(sync)) => Task::Sync(Wire::from_wire(sync)?),
            Some(task::Kind::Fetch(fetch)) => Task::Fetch(Wire::from_wire(fetch)?),
            Some(task::Kind::Reboot(_)) => Task::Reboot,
            Some(task::Kind::Ssh(login)) => Task::Ssh(Wire::from_wire(login)?),
            Some(task::Kind::Save(save)) => Task::Save(Wire::from_wire(save)?),
            Some(task::Kind::Play(play)) => Task::Play(Wire::from_wire(play)?),
            Some(task::Kind::Refuse(reason)) => Task::Refuse(reason),
            None => Task::Unknown,
        })
    }
}

impl Wire<v1::Order> for Order {
    fn to_wire(self) -> v1::Order {
        let command = match self.command {
            Command::Start(start) => order::Command::Start(start.to_wire()),
            Command::Kill(attempt) => order::Command::Kill(attempt.to_wire()),
            Command::Settled(attempt) => order::Command::Settled(attempt.to_wire()),
        };
        v1::Order { epoch: self.epoch.0, term: self.term.0, command: Some(command) }
    }

    fn from_wire(wire: v1::Order) -> Result<Self, WireError> {
        let command = match wire.command.ok_or_else(WireError::unset)? {
            order::Command::Start(start) => Command::Start(Wire::from_wire(start)?),
            order::Command::Kill(attempt) => Command::Kill(Wire::from_wire(attempt)?),
            order::Command::Settled(attempt) => Command::Settled(Wire::from_wire(attempt)?),
        };
        Ok(Order { epoch: Epoch(wire.epoch), term: Term(wire.term), command })
    }
}

impl Wire<v1::Notice> for HostMessage {
    fn to_wire(self) -> v1::Notice {
        let news = match self.event {
            HostEvent::Attach { key, hello } => notice::News::Attach(v1::AttachNotice { key, hello: hello.to_wire() }),
            HostEvent::Detached => notice::News::Detached(Nothing {}),
            HostEvent::Silent => notice::News::Silent(Nothing {}),
            HostEvent::Report(report) => notice::News::Report(report.to_wire()),
            HostEvent::Facts(facts) => notice::News::Facts(v1::HostFacts { facts }),
        };
        v1::Notice { host: self.host.to_wire(), session: self.session.0, news: Some(news) }
    }

    fn from_wire(wire: v1::Notice) -> Result<Self, WireError> {
        let news = match wire.news.ok_or_else(WireError::unset)? {
            notice::News::Attach(attach) => {
                HostEvent::Attach { key: attach.key, hello: Wire::from_wire(attach.hello)? }
            }
            notice::News::Detached(_) => HostEvent::Detached,
            notice::News::Silent(_) => HostEvent::Silent,
            notice::News::Report(report) => HostEvent::Report(Wire::from_wire(report)?),
            notice::News::Facts(changed) => HostEvent::Facts(changed.facts),
        };
        Ok(HostMessage { host: Wire::from_wire(wire.host)?, session: SessionId(wire.session), event: news })
    }
}

impl Wire<v1::Directive> for LeaderMessage {
    fn to_wire(self) -> v1::Directive {
        let verdict = match self.action {
            SessionAction::Welcome(welcome) => directive::Verdict::Welcome(welcome.to_wire()),
            SessionAction::Close(closing) => directive::Verdict::Close(closing.to_wire()),
            SessionAction::Order(order) => directive::Verdict::Order(order.to_wire()),
        };
        v1::Directive { host: self.host.to_wire(), session: self.session.0, verdict: Some(verdict) }
    }

    fn from_wire(wire: v1::Directive) -> Result<Self, WireError> {
        let verdict = match wire.verdict.ok_or_else(WireError::unset)? {
            directive::Verdict::Welcome(welcome) => SessionAction::Welcome(Wire::from_wire(welcome)?),
            directive::Verdict::Close(closing) => SessionAction::Close(Wire::from_wire(closing)?),
            directive::Verdict::Order(order) => SessionAction::Order(Wire::from_wire(order)?),
        };
        Ok(LeaderMessage { host: Wire::from_wire(wire.host)?, session: SessionId(wire.session), action: verdict })
    }
}

/// No job fails for the sake of its trace.
impl Wire<Option<v1::TraceContext>> for Option<TraceContext> {
    fn to_wire(self) -> Option<v1::TraceContext> {
        self.map(|context| v1::TraceContext { traceparent: context.traceparent(), tracestate: context.state })
    }

    fn from_wire(wire: Option<v1::TraceContext>) -> Result<Self, WireError> {
        Ok(wire.and_then(|wire| TraceContext::parse(&wire.traceparent, &wire.tracestate)))
    }
}
