//! What surrounds each request's work: whose share of the leader's time it takes, where it came from and with which
//! login, and a boundary for its panics.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use leasehand_model::contain::catch;
use leasehand_model::request::{LoginId, Requester};
use tonic::Status;

tokio::task_local! {
    static ACCOUNT: Arc<str>;
    static ADDRESS: Option<IpAddr>;
    static LOGIN: Option<LoginId>;
}

/// Runs a request's work on an account. A panic fails only this request, with a status that clients do not repeat.
/// Otherwise it would end the controller, and the client would take the same request to the next one.
pub async fn serve<T>(account: Arc<str>, work: impl Future<Output = T>) -> Result<T, Status> {
    let mut work = pin!(ACCOUNT.scope(account, work));
    poll_fn(|context| match catch(|| work.as_mut().poll(context)) {
        Ok(polled) => polled.map(Ok),
        Err(panic) => {
            tracing::error!(at = panic.location, "a request met a fault: {panic}");
            Poll::Ready(Err(Status::internal("the request met a fault")))
        }
    })
    .await
}

/// The account of the request that this task works for. The webhook's posts have one together.
pub fn account() -> Arc<str> {
    ACCOUNT.try_with(Arc::clone).unwrap_or_else(|_| super::emit::WEBHOOK.into())
}

/// Runs work for the caller at this address. A task that a request spawns must be given it again.
pub fn from<F: Future>(address: Option<IpAddr>, work: F) -> impl Future<Output = F::Output> {
    ADDRESS.scope(address, work)
}

/// The address of the caller that this task works for.
pub fn address() -> Option<IpAddr> {
    ADDRESS.try_with(|address| *address).ok().flatten()
}

/// Runs work for a caller who may have signed in. The leader then holds what it is asked to that login's own grant.
pub fn with_login<F: Future>(login: Option<LoginId>, work: F) -> impl Future<Output = F::Output> {
    LOGIN.scope(login, work)
}

/// The caller that this task works for.
pub fn requester() -> Requester {
    Requester { address: address(), login: LOGIN.try_with(Clone::clone).ok().flatten() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_request_keeps_its_account_across_waits_and_its_panic_becomes_a_status() {
        let after_a_wait = async |panics: bool| {
            tokio::task::yield_now().await;
            assert!(!panics, "a bug");
            account()
        };
        assert_eq!(&*serve("user/ann".into(), after_a_wait(false)).await.unwrap(), "user/ann");
        assert_eq!(serve("user/ann".into(), after_a_wait(true)).await.unwrap_err().code(), tonic::Code::Internal);
    }
}
