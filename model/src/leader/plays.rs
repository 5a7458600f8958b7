//! What the identity of a running playbook may do: list its run's hosts, and open sessions on them.
//!
//! Its certificate names only an attempt, and holds no rights. All of those are found here at each call, so they end with
//! the attempt, and nothing needs to be stored or revoked.

use super::View;
use crate::job::Clearance;
use crate::records::{Mandate, PlaySession};
use crate::request::Submission;
use crate::run::{Authority, Execution};
use crate::{ApprovalKind, AttemptId, HostName, Refusal, RefusalKind};

impl<'a> View<'a> {
    /// Refuses a host that is not running this attempt of a playbook.
    pub fn check_runner(self, play: AttemptId, host: &HostName) -> Result<(), Refusal> {
        let attempt = self.run_of_play(play)?.running_play(play);
        if attempt.is_some_and(|attempt| attempt.host == *host) {
            return Ok(());
        }
        Err(denied(format!("attempt {play} was not given to host {host}")))
    }

    /// The hosts of a playbook's run that its owner may still use.
    pub fn hosts_of_play(self, play: AttemptId) -> Result<Vec<HostName>, Refusal> {
        let record = self.run_of_play(play)?.record();
        let rights = self.catalog.users.of_run(record)?;
        self.cx.meter.charge(record.hosts.len() as u64);
        Ok(record.hosts.iter().filter(|host| self.fleet.is_within(&rights, host) == Some(true)).cloned().collect())
    }

    /// Makes a session a child of the playbook's run, with that run's user and owner. If that run's approvals do not
    /// cover the host, the session must ask for them itself.
    pub(super) fn as_session_of(self, play: AttemptId, session: Submission) -> Result<Submission, Refusal> {
        let execution = self.run_of_play(play)?;
        let (parent, host) = (execution.record(), session.workflow.hosts.parse::<HostName>()?);
        self.catalog.users.of_run(parent)?;
        if parent.hosts.binary_search(&host).is_err() {
            return Err(denied(format!(
                "{host} is not one of the hosts of run {}, so its playbook cannot reach it",
                parent.id
            )));
        } else if !session.workflow.override_reason.is_empty() {
            return Err(denied("a playbook may not override a policy".into()));
        }
        let authority = Authority { cx: self.cx, fleet: self.fleet, policies: &self.catalog.policies };
        let is_approved = execution.clearance_on(authority, play.job, &[&host]) == Ok(Clearance::Granted);
        let Mandate { runbook, gates, barred, exemptions, claims, owner: _, caller_claims: _, play: _ } =
            &parent.mandate;
        let gates = gates.iter().filter(|gate| !is_approved && gate.kind != ApprovalKind::Step);
        let mandate = Mandate {
            owner: parent.mandate.owner.clone(),
            gates: gates.cloned().collect(),
            barred: barred.iter().chain(runbook.iter().flat_map(|of| &of.author)).cloned().collect(),
            exemptions: exemptions.clone(),
            claims: claims.clone(),
            play: Some(PlaySession { attempt: play, is_approved }),
            ..Default::default()
        };
        Ok(Submission { user: parent.user.clone(), parent: Some(parent.id), depth: parent.depth, mandate, ..session })
    }

    fn run_of_play(self, play: AttemptId) -> Result<&'a Execution, Refusal> {
        let execution = self.runs.running_play(play);
        execution.ok_or_else(|| denied(format!("attempt {play} is not running a playbook, so its identity has ended")))
    }
}

fn denied(reason: String) -> Refusal {
    Refusal::new(RefusalKind::Denied, reason)
}
