//! Finds out, before work is sent, that no controller could ignore a part of it.

use leasehand_proto::v1;
use leasehand_types::features;

use crate::retry::Effect;
use crate::session::Session;
use crate::stubs::rpc;
use crate::{Client, Result, Rule, Workflow};

impl Client {
    pub(crate) async fn require_features(&self, workflow: &Workflow, effect: Effect) -> Result<()> {
        self.require([workflow.required_features(), workflow.template_features()].concat(), effect).await
    }

    pub(crate) async fn require_rule_features(&self, rule: &Rule, effect: Effect) -> Result<()> {
        self.require([rule.required_features(), rule.template_features()].concat(), effect).await
    }

    /// For a request with a field that came with stages.
    pub(crate) async fn require_stages(&self, effect: Effect) -> Result<()> {
        self.require(features::names(&[features::STAGES]), effect).await
    }

    pub(crate) async fn require(&self, features: Vec<String>, effect: Effect) -> Result<()> {
        self.session.require(features, effect).await
    }
}

impl Session {
    /// A controller of the first release would drop the workflow's `requires` with the rest that it does not know. It
    /// cannot answer this call, and once the call has had its effect, it cannot join the cluster.
    pub(crate) async fn require(&self, features: Vec<String>, effect: Effect) -> Result<()> {
        if !features.is_empty() {
            let request = v1::RequireFeaturesRequest { features, plan: effect == Effect::None };
            // The call can be repeated freely, and the work itself has certainly not been sent if it fails.
            self.unary(Effect::None, request, rpc!(cluster.require_features)).await?;
        }
        Ok(())
    }
}

/// The features that this client keeps when it reads a definition and puts it back.
pub(crate) fn known() -> Vec<String> {
    features::names(features::KNOWN)
}
