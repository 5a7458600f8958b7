//! The `Notifiers` service.

use leasehand_model::leader::View;
use leasehand_model::records::NotifierRecord;
use leasehand_model::request::{PutNotifier, RemoveNotifier, TestNotifier};
use leasehand_model::{Notifier, NotifierStatus};
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, notifiers_server::Notifiers};
use tonic::{Request, Response, Status};

use super::auth::Caller;
use super::response_sink::Streamed;
use super::{Answer, Api, refused};
use crate::{clock, notify};

/// The notifiers that one call on the leader copies.
const PAGE: usize = 32;

#[tonic::async_trait]
impl Notifiers for Api {
    type ListNotifiersStream = Streamed<v1::NotifierStatus>;

    async fn put_notifier(&self, request: Request<v1::PutNotifierRequest>) -> Answer<v1::NotifierStatus> {
        let (user, v1::PutNotifierRequest { notifier, plan }) = (Caller::of(&request)?.name, request.into_inner());
        let notifier = Notifier::from_wire(notifier)?;
        // The check compiles templates, which must not hold one of the threads that answer heartbeats.
        let checked = tokio::task::spawn_blocking(|| notify::check(&notifier).map(|()| notifier)).await;
        let notifier = checked.map_err(|error| Status::internal(error.to_string()))?.map_err(refused)?;
        Ok(Response::new(self.serve(PutNotifier { notifier, user, plan }).await?.to_wire()))
    }

    async fn list_notifiers(&self, request: Request<v1::ListNotifiersRequest>) -> Answer<Self::ListNotifiersStream> {
        let (rights, name) = (Caller::of(&request)?.rights, request.into_inner().name);
        if rights.is_limited() {
            return Err(refused(rights.denied("has limits, and so may not read notifiers")));
        }
        if !name.is_empty() {
            let status = self
                .ask(move |view| view.notifier(name.trim()).map(|status| with_secrets_checked(view, status)))
                .await?;
            return self.stream(|sink| async move { sink.send(status.to_wire()).await });
        }
        let leader = self.leader()?;
        self.stream(|sink| async move {
            let mut after = String::new();
            loop {
                let page = leader.read(move |view| {
                    Vec::from_iter(
                        view.notifiers(&after, PAGE).into_iter().map(|status| with_secrets_checked(view, status)),
                    )
                });
                let page = page.await?;
                let Some(last) = page.last() else { return Ok(()) };
                after = last.notifier.name.clone();
                for status in page {
                    sink.send(status.to_wire()).await?;
                }
            }
        })
    }

    async fn remove_notifier(&self, request: Request<v1::RemoveNotifierRequest>) -> Answer<v1::RemoveNotifierResponse> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        self.serve(RemoveNotifier { name: name.trim().to_owned(), user }).await?;
        Ok(Response::new(v1::RemoveNotifierResponse {}))
    }

    async fn test_notifier(&self, request: Request<v1::TestNotifierRequest>) -> Answer<v1::Notification> {
        let (user, name) = (Caller::of(&request)?.name, request.into_inner().name);
        let record = self.serve(TestNotifier { name: name.trim().to_owned(), user }).await?;
        Ok(Response::new(notify::test(self.0.clone(), self.leader()?, record).await.to_wire()))
    }
}

/// A notifier that cannot have one of its secrets is failing, even before an event shows that.
fn with_secrets_checked(view: View<'_>, mut status: NotifierStatus) -> NotifierStatus {
    let (notifier, author) = (status.notifier.clone(), status.author.clone());
    if let Err(refusal) = view.secrets_of_notifier(&NotifierRecord { notifier, author, ..Default::default() }) {
        status.failing_since.get_or_insert(clock::now().wall);
        status.last_error = refusal.to_string();
    }
    status
}
