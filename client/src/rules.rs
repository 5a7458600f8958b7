//! Manages the rules that start runs for events.

use leasehand_proto::{Wire, v1};
use leasehand_types::limits::MAX_RUN_BYTES;
use prost::Message;

use crate::admin::settle;
use crate::error::decode;
use crate::retry::{Effect, check_size};
use crate::stubs::rpc;
use crate::{Change, Client, Error, Event, Reaction, Result, Rule, RuleStatus};

impl Client {
    /// Adds a rule, which sees the events from now on; or replaces the one of that name, and takes over its backlog.
    pub async fn put_rule(&self, rule: Rule) -> Result<RuleStatus> {
        self.require_rule_features(&rule, Effect::Change).await?;
        let request = v1::PutRuleRequest { rule: rule.to_wire(), features: crate::features::known() };
        check_size("rule", request.encoded_len(), MAX_RUN_BYTES)?;
        decode(self.session.unary(Effect::Change, request, rpc!(rules.put_rule)).await?)
    }

    /// Every rule, by name.
    pub async fn rules(&self) -> Result<Vec<RuleStatus>> {
        decode(self.session.pages(v1::ListRulesRequest::default(), rpc!(rules.list_rules)).await?)
    }

    /// One rule.
    pub async fn rule(&self, name: &str) -> Result<RuleStatus> {
        if name.is_empty() {
            return Err(Error::Invalid("a rule's name cannot be empty".into()));
        }
        let mut found = self.session.pages(v1::ListRulesRequest { name: name.into() }, rpc!(rules.list_rules)).await?;
        decode(found.pop().ok_or_else(|| Error::malformed("it holds no rule"))?)
    }

    /// Pauses, resumes or removes a rule. Events wait for a paused rule, and a removed one's backlog is forgotten.
    pub async fn change_rule(&self, name: &str, change: Change) -> Result<()> {
        let request = v1::ChangeRuleRequest { name: name.into(), change: change.to_wire() };
        let answer = self.session.unary(Effect::Change, request, rpc!(rules.change_rule)).await;
        settle(answer, change == Change::Remove).map(drop)
    }

    /// Says what `rule`, or each stored rule if it is `None`, would do with an event. Nothing runs.
    ///
    /// The event needs only a tag. Without a source, it is the caller's.
    pub async fn test_rules(&self, rule: Option<Rule>, event: Event) -> Result<Vec<Reaction>> {
        if let Some(rule) = &rule {
            self.require_rule_features(rule, Effect::None).await?;
        }
        let request = v1::TestRulesRequest { rule: rule.map(Wire::to_wire), event: event.to_wire() };
        decode(self.session.pages(request, rpc!(rules.test_rules)).await?)
    }
}
