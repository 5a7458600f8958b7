//! A notifier that is told of the end of every run and of every host's coming and going, whatever strikes the cluster.

use leasehand_client::{Client, Notifier, Receiver, WebhookReceiver};
use leasehand_tests::harness::wait_for;
use leasehand_tests::history::Subscriber;
use leasehand_tests::receiver::HttpReceiver;

const NAME: &str = "witness";
const TAGS: [&str; 2] = ["run/*/finished", "host/**"];

pub async fn add(client: &Client, receiver: &HttpReceiver) {
    let (mut notifier, mut hook) = (Notifier::default(), WebhookReceiver::default());
    hook.url = receiver.url("/");
    (notifier.name, notifier.tags, notifier.receiver) =
        (NAME.into(), TAGS.map(String::from).into(), Receiver::Webhook(hook));
    client.put_notifier(notifier).await.unwrap();
}

/// Waits until it has dealt with the events up to `through`, and returns its entry for the history.
pub async fn outcome(client: &Client, receiver: &HttpReceiver, through: u64) -> (String, Subscriber) {
    wait_for("the notifier to catch up", async || client.notifier(NAME).await.ok().filter(|it| it.cursor >= through))
        .await;
    let (tags, received) = (TAGS.map(String::from).into(), receiver.seqs("/"));
    (NAME.into(), Subscriber { tags, received, through, wants_only_even: false })
}
