//! The `Rules` service.

use std::sync::Arc;
use std::time::Duration;

use leasehand_model::request::{ChangeRule, PutRule, StoredRule};
use leasehand_model::syntax::TagPattern;
use leasehand_model::{Change, Event, Reaction, Refusal, Rule, RuleStatus};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, rules_server::Rules};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};
use crate::leadership::LeaderHandle;

/// Counting a backlog stops after reading this many events, or for this long.
const COUNT_EVENTS: usize = 100_000;
const COUNT_WITHIN: Duration = Duration::from_secs(3);
/// Events whose sources are checked in one call on the leader.
const COUNT_SLICE: usize = 1_024;

#[tonic::async_trait]
impl Rules for Api {
    type ListRulesStream = Streamed<v1::RuleStatus>;
    type TestRulesStream = Streamed<v1::Reaction>;

    async fn put_rule(&self, request: Request<v1::PutRuleRequest>) -> Answer<v1::RuleStatus> {
        let Caller { name: user, rights, .. } = Caller::of(&request)?;
        let v1::PutRuleRequest { rule, features } = request.into_inner();
        let rule = Rule::from_wire(rule)?;
        self.check_uploads(&rule.workflow, Some(&rights)).await?;
        let leader = self.leader()?;
        let StoredRule { status, last_event } =
            *leader.serve(PutRule { rule, user, client_features: features }).await?;
        Ok(Response::new(self.with_backlog(&leader, status, last_event).await?.to_wire()))
    }

    async fn list_rules(&self, request: Request<v1::ListRulesRequest>) -> Answer<Self::ListRulesStream> {
        let rights = Caller::of(&request)?.rights;
        let (api, leader, name) = (self.clone(), self.leader()?, request.into_inner().name);
        if !name.is_empty() {
            // The audit trail sees only a call's headers, and a denial inside the stream comes after those. So the
            // check is made before the stream begins.
            let (status, last) = self.ask(move |view| Ok((view.rule(&name)?, view.head().event))).await?;
            rights.check_author("rule", &status.rule.name, status.owner()).map_err(refused)?;
            return self.stream(|sink| async move {
                sink.send(api.with_backlog(&leader, status, last).await?.to_wire()).await
            });
        }
        let names = leader.read(|view| view.rule_names()).await?;
        self.stream(|sink| async move {
            for name in names {
                if let (Ok(status), last) = leader.read(move |view| (view.rule(&name), view.head().event)).await?
                    && rights.manages(status.owner())
                {
                    sink.send(api.with_backlog(&leader, status, last).await?.to_wire()).await?;
                }
            }
            Ok(())
        })
    }

    async fn change_rule(&self, request: Request<v1::ChangeRuleRequest>) -> Answer<v1::ChangeRuleResponse> {
        let user = Caller::of(&request)?.name;
        let v1::ChangeRuleRequest { name, change } = request.into_inner();
        let change = Change::from_wire(change)?;
        self.serve(ChangeRule { name, change, user }).await?;
        Ok(Response::new(v1::ChangeRuleResponse {}))
    }

    async fn test_rules(&self, request: Request<v1::TestRulesRequest>) -> Answer<Self::TestRulesStream> {
        let user = Caller::of(&request)?.name;
        let v1::TestRulesRequest { rule, event } = request.into_inner();
        let (rule, mut event) = (rule.map(Rule::from_wire).transpose()?, Event::from_wire(event)?);
        if event.tag.is_empty() {
            return Err(Status::invalid_argument("the event has no tag"));
        }
        event.data = Event::checked_data(&event.data).map_err(refused)?.to_owned();
        if event.source.is_empty() {
            event.source = format!("user/{user}");
        }
        let reactions = match rule {
            Some(rule) => vec![self.ask(move |view| view.test_rule(&rule, &event, &user)).await?],
            None => self.test_stored_rules(Arc::new(event), &user).await?,
        };
        self.stream(|sink| async move {
            for reaction in reactions {
                sink.send(reaction.to_wire()).await?;
            }
            Ok(())
        })
    }
}

impl Api {
    /// Each rule is a call of its own, since each may cost the leader as much as a submission.
    async fn test_stored_rules(&self, event: Arc<Event>, user: &str) -> Result<Vec<Reaction>, Status> {
        let mut reactions = Vec::new();
        for name in self.leader()?.read(|view| view.rule_names()).await? {
            let (event, user) = (event.clone(), user.to_owned());
            reactions.extend(self.ask(move |view| view.test_stored_rule(&name, &event, &user)).await?);
        }
        Ok(reactions)
    }

    /// Counts the events that wait for a rule, up to `last_event`. A log that cannot be read only cuts the count short.
    async fn with_backlog(
        &self,
        leader: &LeaderHandle,
        mut status: RuleStatus,
        last_event: u64,
    ) -> Result<RuleStatus, Status> {
        let pattern: TagPattern = status.rule.tag.parse().map_err(|error| refused(Refusal::from(error)))?;
        let (deadline, mut cursor, mut read, mut tagged) =
            (Instant::now() + COUNT_WITHIN, status.cursor, 0, Vec::new());
        loop {
            let more = cursor < last_event && read < COUNT_EVENTS && Instant::now() < deadline;
            let page = if more { timeout_at(deadline, self.0.events_after(cursor)).await.ok() } else { None };
            let page = page.and_then(Result::ok).unwrap_or_default();
            cursor = page.last().map_or(cursor, |event| event.seq);
            read += page.len();
            let wanted = page.iter().filter(|event| event.seq <= last_event && pattern.matches(&event.tag));
            tagged.extend(wanted.map(|event| envelope(event)));
            if tagged.len() >= COUNT_SLICE || page.is_empty() && !tagged.is_empty() {
                let (name, events) = (status.rule.name.clone(), std::mem::take(&mut tagged));
                status.backlog += leader.read(move |view| view.count_matching(&name, &events)).await? as u64;
            }
            if page.is_empty() {
                break;
            }
        }
        status.backlog_capped = cursor < last_event;
        if status.backlog == 0 && !status.backlog_capped {
            status.waiting_for.clear();
        }
        Ok(status)
    }
}

/// What a rule matches on, without the data that would make a slice of events heavy.
fn envelope(event: &Event) -> Arc<Event> {
    let mut envelope = Event::default();
    envelope.kind = event.kind;
    envelope.run = event.run.clone();
    envelope.tag = event.tag.clone();
    envelope.source = event.source.clone();
    envelope.depth = event.depth;
    Arc::new(envelope)
}
