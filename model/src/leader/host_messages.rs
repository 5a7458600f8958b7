//! Routes what gateways say of their hosts.

use super::{Leader, hosts};
use crate::context::{Blame, Culprit};
use crate::job::{JobKind, Jobs};
use crate::link::{HostEvent, HostMessage, Report};
use crate::records::{Stop, StopKind};
use crate::run::RunInput;
use crate::{ControllerId, Ending, HostName};

impl Leader {
    pub(super) fn hear_host(&mut self, from: ControllerId, HostMessage { host, session, event }: HostMessage) {
        match event {
            HostEvent::Attach { key, hello } => {
                hosts::attach(&mut self.dispatcher(), (from, session), &host, &key, &hello)
            }
            _ if !self.fleet.holds_epoch(from, session, &host) => {
                hosts::close_stale(&mut self.cx, (from, session), host)
            }
            HostEvent::Detached => self.fleet.detach(&host),
            HostEvent::Facts(facts) => self.fleet.update_facts(&mut self.cx, &host, facts),
            HostEvent::Silent => hosts::silence(&mut self.dispatcher(), &host),
            HostEvent::Report(report) => {
                // A gateway of the first release passes a report on as it came.
                let report = report.bounded();
                self.stop_abandoned_session(&host, &report);
                self.dispatcher().report(&host, report);
            }
        }
    }

    /// A host ends an ssh session as cancelled when its client, or a controller on the way, goes away. If nobody
    /// ordered that, the run is stopped here, so that it shows why.
    fn stop_abandoned_session(&mut self, host: &HostName, Report { attempt, outcome }: &Report) {
        if outcome.ending == Ending::Cancelled
            && self.fleet.get(host).is_some_and(|host| host.running().contains(attempt))
            && self.runs.job(attempt.run, attempt.job).is_some_and(|job| job.options.kind == JobKind::Session)
            && self.runs.get(attempt.run).is_some_and(|run| run.execution().progress().stop.is_none())
        {
            let stop = Stop {
                kind: StopKind::Cancel,
                reason: "the connection to its client was lost".into(),
                ..Default::default()
            };
            self.on_behalf_of(Culprit::Run(attempt.run), |leader| leader.tell_run(attempt.run, RunInput::Stop(stop)));
        }
    }
}
