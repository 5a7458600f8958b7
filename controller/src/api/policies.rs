//! The `Policies` service.

use leasehand_model::Policy;
use leasehand_model::request::{PutPolicy, RemovePolicy};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, policies_server::Policies};
use tonic::{Request, Response};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};

#[tonic::async_trait]
impl Policies for Api {
    type ListPoliciesStream = Streamed<v1::Policy>;

    async fn put_policy(&self, request: Request<v1::PutPolicyRequest>) -> Answer<v1::Policy> {
        let (user, policy) = (Caller::of(&request)?.name, Policy::from_wire(request.into_inner().policy)?);
        Ok(Response::new(self.serve(PutPolicy { policy, user }).await?.to_wire()))
    }

    async fn list_policies(&self, request: Request<v1::ListPoliciesRequest>) -> Answer<Self::ListPoliciesStream> {
        Caller::of(&request)?.rights.check_unlimited("list policies").map_err(refused)?;
        let name = Some(request.into_inner().name).filter(|name| !name.is_empty());
        let policies = self.ask(move |view| view.policies(name.as_deref())).await?;
        self.stream(|sink| async move {
            for policy in policies {
                sink.send(policy.to_wire()).await?;
            }
            Ok(())
        })
    }

    async fn remove_policy(&self, request: Request<v1::RemovePolicyRequest>) -> Answer<v1::RemovePolicyResponse> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        self.serve(RemovePolicy { name, user }).await?;
        Ok(Response::new(v1::RemovePolicyResponse {}))
    }
}
