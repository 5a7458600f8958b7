//! Notifiers, as users write and see them.

mod check;
mod json;

use std::time::Duration;

pub(super) use self::check::{check_ca, check_url};
pub(super) use self::json::without_defaults;
use crate::Timestamp;

exhaustive! {
    /// Sends the events that match to one receiver outside the cluster.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Notifier {
        /// Its name. Adding a notifier replaces one of the same name, and keeps its place in the log.
        pub name: String,
        /// A note for readers.
        pub description: String,
        /// The tags that it sends, as patterns: `*` is one segment, and `**` any number.
        pub tags: Vec<String>,
        /// A condition on `event`, or empty.
        pub when: String,
        /// The sources that it accepts, as in [`Rule::from`](crate::Rule::from).
        pub from: Vec<String>,
        /// Where it sends them.
        pub receiver: Receiver,
        /// Whether messages have the end of jobs' output.
        pub output: bool,
        /// How old an event may get while the receiver fails; a day by default.
        pub give_up_after: Option<Duration>,
        /// The only certificate authorities to trust, as PEM text, or empty for the system's.
        pub ca: String,
        /// The URL of an HTTP proxy, or empty for none.
        pub proxy: String,
        /// The address of a shared dashboard, to which its messages then link, or empty.
        pub dashboard: String,
        /// Whether `config apply` added it, and so may prune it.
        pub from_config: bool,
    }
}

exhaustive! {
    /// Where a notifier sends its messages. A field that ends in `_secret` is the name of a [`Secret`](crate::Secret).
    #[derive(Clone, Debug, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Receiver {
        /// An HTTP endpoint.
        Webhook(WebhookReceiver),
        /// A Slack channel.
        Slack(SlackReceiver),
        /// A PagerDuty service.
        PagerDuty(PagerDutyReceiver),
        /// Mailboxes.
        Email(EmailReceiver),
    }
}

exhaustive! {
    /// An HTTP endpoint that gets a POST for each message.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct WebhookReceiver {
        /// Its URL, unless `url_secret` is given.
        pub url: String,
        /// Holds its URL, if that is a credential.
        pub url_secret: String,
        /// Holds the key for Standard Webhooks signatures. If it is empty, messages are not signed.
        pub signing_secret: String,
        /// Holds a bearer token, or is empty.
        pub token_secret: String,
        /// A template for the body, or empty for JSON that has the events whole.
        pub body: String,
        /// The media type of `body`; `application/json` if it is empty.
        pub content_type: String,
    }
}

exhaustive! {
    /// An incoming webhook of Slack.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct SlackReceiver {
        /// Holds its URL.
        pub url_secret: String,
    }
}

exhaustive! {
    /// An integration of PagerDuty's Events API v2.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct PagerDutyReceiver {
        /// Holds its routing key.
        pub routing_key_secret: String,
        /// The severity of every alert.
        pub severity: Severity,
        /// The API's URL, or empty for PagerDuty's own.
        pub url: String,
    }
}

exhaustive! {
    /// Mailboxes, and the SMTP server that takes mail for them.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct EmailReceiver {
        /// The server's name or address.
        pub server: String,
        /// Its port, if that is not the usual one for `tls`.
        pub port: Option<u32>,
        /// How the connection is encrypted.
        pub tls: MailTls,
        /// Whom to log in as, or empty.
        pub user: String,
        /// Holds that user's password.
        pub password_secret: String,
        /// The sender's address.
        pub from: String,
        /// The recipients' addresses.
        pub to: Vec<String>,
    }
}

words! {
    /// How urgent PagerDuty takes an alert to be.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum Severity {
        /// The default.
        Error = "error",
        /// The highest.
        Critical = "critical",
        /// Below an error.
        Warning = "warning",
        /// The lowest.
        Info = "info",
    }
}

words! {
    /// How the connection to a mail server is encrypted.
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum MailTls {
        /// With STARTTLS, which the server must offer. The usual port is 587.
        StartTls = "starttls",
        /// From the first byte. The usual port is 465.
        Implicit = "implicit",
        /// Not at all, for a relay nearby that needs no password. The usual port is 25.
        None = "none",
    }
}

exhaustive! {
    /// A notifier and what it has done.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct NotifierStatus {
        /// The notifier.
        pub notifier: Notifier,
        /// Who added it.
        pub author: String,
        /// It has dealt with every event up to this one.
        pub cursor: u64,
        /// How many events wait to be delivered.
        pub backlog: u64,
        /// The count stopped at its limit, so the backlog may be longer.
        pub backlog_capped: bool,
        /// When the first of them happened.
        pub oldest: Option<Timestamp>,
        /// How many events it has delivered.
        pub delivered: u64,
        /// How many it has given up.
        pub given_up: u64,
        /// How many attempts to send a message have failed.
        pub failed_attempts: u64,
        /// Since when every attempt has failed.
        pub failing_since: Option<Timestamp>,
        /// When it tries again.
        pub retry_at: Option<Timestamp>,
        /// What last went wrong, or empty.
        pub last_error: String,
        /// When the receiver last took a message.
        pub last_delivered_at: Option<Timestamp>,
        /// How many of its PagerDuty alerts wait for a recovery.
        pub open_alerts: u32,
        /// The log of its latest deliveries, newest first.
        pub deliveries: Vec<Notification>,
    }
}

exhaustive! {
    /// An entry in a notifier's log of deliveries: one message over all its attempts, or some events that were given up.
    #[derive(Clone, Debug, Default, PartialEq)]
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub struct Notification {
        /// The message's id, which a webhook gets as `webhook-id`. It is empty for events that were given up.
        pub id: String,
        /// When the latest attempt ended, or the events were given up.
        pub time: Timestamp,
        /// What came of it.
        pub state: NotificationState,
        /// The number of its first event.
        pub first_event: u64,
        /// The number of its last.
        pub last_event: u64,
        /// How many events it has. It is zero if they could not be read.
        pub events: u64,
        /// How often it was sent.
        pub attempts: u32,
        /// The receiver's answer, or what went wrong. It never holds a secret.
        pub detail: String,
    }
}

words! {
    /// What came of a [`Notification`].
    #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
    pub enum NotificationState {
        /// Its latest attempt failed.
        Failed = "failed",
        /// The receiver took it.
        Delivered = "delivered",
        /// Its events will not be sent again.
        GivenUp = "given_up",
    }
}

impl Default for Receiver {
    fn default() -> Receiver {
        Receiver::Webhook(WebhookReceiver::default())
    }
}

impl Receiver {
    /// Its key in a file, such as `slack`.
    pub fn kind(&self) -> &'static str {
        match self {
            Receiver::Webhook(_) => "webhook",
            Receiver::Slack(_) => "slack",
            Receiver::PagerDuty(_) => "pagerduty",
            Receiver::Email(_) => "email",
        }
    }

    /// The names of the secrets that it uses.
    #[doc(hidden)]
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        let names = match self {
            Receiver::Webhook(hook) => vec![&hook.url_secret, &hook.signing_secret, &hook.token_secret],
            Receiver::Slack(slack) => vec![&slack.url_secret],
            Receiver::PagerDuty(pager) => vec![&pager.routing_key_secret],
            Receiver::Email(email) => vec![&email.password_secret],
        };
        names.into_iter().filter(|name| !name.is_empty())
    }
}

impl WebhookReceiver {
    #[doc(hidden)]
    pub fn media_type(&self) -> &str {
        if self.content_type.is_empty() { "application/json" } else { &self.content_type }
    }
}
