//! Sends notifiers' messages, for as long as this controller leads. The model's [`Dispatcher`] decides what and when.

mod details;
mod driver;
mod http;
mod mail;
mod secrets;
mod signature;

use std::sync::Arc;
use std::time::Duration;

pub use driver::run;
#[cfg(doc)]
use leasehand_model::notify::Dispatcher;
use leasehand_model::notify::{Details, Message, Payload, SendError};
use leasehand_model::records::NotifierRecord;
use leasehand_model::{Notification, Notifier, Receiver, Refusal, WebhookReceiver};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use self::details::Lookups;
use self::http::{Clients, Post};
use self::secrets::Secrets;
use crate::clock;
use crate::leadership::LeaderHandle;
use crate::node::Node;

/// One attempt, from looking up the receiver's name to its answer.
const SEND_WITHIN: Duration = Duration::from_secs(15);
const PAGERDUTY_URL: &str = "https://events.pagerduty.com/v2/enqueue";
/// The messages that are written out at once. A template may compute for a while, and must leave cores to the leader.
const WRITERS: usize = 2;

/// Takes a message all the way to its receiver.
struct Sender {
    node: Arc<Node>,
    leader: LeaderHandle,
    lookups: Lookups,
    clients: Clients,
    writers: Semaphore,
}

/// Refuses what the model cannot judge, and the libraries that send would not take.
pub fn check(notifier: &Notifier) -> Result<(), Refusal> {
    notifier.check()?;
    let checked = match &notifier.receiver {
        Receiver::Email(email) => mail::check(email),
        Receiver::Webhook(hook) if !hook.url.is_empty() => http::parse_url("`url`", &hook.url).map(drop),
        Receiver::PagerDuty(pager) if !pager.url.is_empty() => http::parse_url("`url`", &pager.url).map(drop),
        _ => Ok(()),
    };
    checked.and_then(|()| http::check(notifier)).map_err(|error| Refusal::invalid(error.detail()))
}

/// Sends a sample once, and returns what came of it.
pub async fn test(node: Arc<Node>, leader: LeaderHandle, record: Arc<NotifierRecord>) -> Notification {
    let (sender, mut latest) = (Sender::new(node, leader), Notification::default());
    let (messages, details) = Message::samples(record, clock::now().wall, fastrand::u64(..));
    for message in messages {
        let result = sender.send_with(&message, details.clone()).await;
        latest = message.notification(clock::now().wall, 1, result.as_deref().map_err(SendError::detail));
        if result.is_err() {
            break;
        }
    }
    latest
}

impl Sender {
    fn new(node: Arc<Node>, leader: LeaderHandle) -> Sender {
        let (lookups, clients) = (Lookups::new(node.clone()), Clients::default());
        Sender { node, leader, lookups, clients, writers: Semaphore::new(WRITERS) }
    }

    /// Returns the receiver's answer in a few words. Neither that nor an error holds a secret.
    async fn send(&self, message: &Message) -> Result<String, SendError> {
        self.send_with(message, self.lookups.details_of(message).await).await
    }

    async fn send_with(&self, message: &Message, details: Details) -> Result<String, SendError> {
        let secrets = Secrets::open(&self.node, &self.leader, message.record.clone()).await?;
        let payload = {
            let (message, _turn) = (message.clone(), self.writers.acquire().await);
            spawn_blocking(move || message.payload(&details)).await.map_err(SendError::failed)??
        };
        let sent = tokio::time::timeout(SEND_WITHIN, self.transmit(message, payload, &secrets)).await;
        match sent.unwrap_or_else(|_| Err(SendError::failed(format!("no answer within {SEND_WITHIN:?}")))) {
            Ok(answer) => Ok(secrets.mask(&answer)),
            Err(SendError::Rejected(detail)) => Err(SendError::Rejected(secrets.mask(&detail))),
            Err(SendError::Crashed(detail)) => Err(SendError::Crashed(secrets.mask(&detail))),
            Err(SendError::Failed { detail, retry_after }) => {
                Err(SendError::Failed { detail: secrets.mask(&detail), retry_after })
            }
        }
    }

    async fn transmit(&self, message: &Message, payload: Payload, secrets: &Secrets) -> Result<String, SendError> {
        let notifier = &message.record.notifier;
        let post = match (&notifier.receiver, payload) {
            (Receiver::Email(email), Payload::Mail { subject, text }) => {
                let password = secrets.value(&email.password_secret);
                return mail::send(email, &notifier.ca, password, mail::write(email, &message.id, subject, text)?)
                    .await;
            }
            (Receiver::Webhook(hook), Payload::Body(body)) => {
                webhook_post(hook, message, body, hook.media_type(), secrets)?
            }
            (Receiver::Webhook(hook), Payload::StandIn { body, error }) => {
                let post = webhook_post(hook, message, body, "application/json", secrets)?;
                return match self.clients.post(notifier, post).await {
                    Ok(answer) => Ok(format!("{answer}; sent without its {error}")),
                    Err(SendError::Rejected(answer)) => Err(SendError::Rejected(format!("{error}; then {answer}"))),
                    failed => failed,
                };
            }
            (Receiver::Slack(slack), Payload::Body(body)) => Post::json(url_in(secrets, &slack.url_secret)?, body),
            (Receiver::PagerDuty(pager), Payload::Alert(mut body)) => {
                body["routing_key"] = secrets.value(&pager.routing_key_secret).into();
                let url = if pager.url.is_empty() { PAGERDUTY_URL } else { &pager.url };
                Post::json(http::parse_url("`url`", url)?, body.to_string())
            }
            _ => return Err(SendError::failed("this controller does not know the kind of receiver")),
        };
        self.clients.post(notifier, post).await
    }
}

fn webhook_post(
    hook: &WebhookReceiver,
    message: &Message,
    body: String,
    media_type: &str,
    secrets: &Secrets,
) -> Result<Post, SendError> {
    let url = if hook.url.is_empty() { url_in(secrets, &hook.url_secret) } else { http::parse_url("`url`", &hook.url) };
    let (key, seconds) = (secrets.value(&hook.signing_secret), clock::now().wall.0 / 1_000);
    let mut headers = signature::headers(&message.id, seconds, &body, key)?;
    if !hook.token_secret.is_empty() {
        headers.push(("authorization", format!("Bearer {}", secrets.value(&hook.token_secret))));
    }
    headers.push(("content-type", media_type.to_owned()));
    Ok(Post { url: url?, headers, body })
}

fn url_in(secrets: &Secrets, name: &str) -> Result<reqwest::Url, SendError> {
    http::parse_url(&format!("secret {name}"), secrets.value(name))
}
