//! Manages the policies that ask for approval of whatever is to run on some hosts.

use leasehand_proto::{Wire, v1};

use crate::admin::settle;
use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Client, Error, Policy, Result};

impl Client {
    /// Adds a policy, or replaces the one of its name. It binds the runs that are live, too. For admins.
    pub async fn put_policy(&self, policy: Policy) -> Result<Policy> {
        self.require(policy.required_features(), Effect::None).await?;
        let request = v1::PutPolicyRequest { policy: policy.to_wire() };
        decode(self.session.unary(Effect::Change, request, rpc!(policies.put_policy)).await?)
    }

    /// Every policy, by name. For users without limits.
    pub async fn policies(&self) -> Result<Vec<Policy>> {
        self.find_policies("").await
    }

    /// One policy.
    pub async fn policy(&self, name: &str) -> Result<Policy> {
        if name.is_empty() {
            return Err(Error::Invalid("a policy's name cannot be empty".into()));
        }
        self.find_policies(name).await?.pop().ok_or_else(|| Error::malformed("it holds no policy"))
    }

    /// Forgets a policy. The runs that wait for it go on. For admins.
    pub async fn remove_policy(&self, name: &str) -> Result<()> {
        let request = v1::RemovePolicyRequest { name: name.into() };
        settle(self.session.unary(Effect::Change, request, rpc!(policies.remove_policy)).await, true).map(drop)
    }

    async fn find_policies(&self, name: &str) -> Result<Vec<Policy>> {
        decode(self.session.pages(v1::ListPoliciesRequest { name: name.into() }, rpc!(policies.list_policies)).await?)
    }
}
