//! A notifier under the keys of its file, for exports and for the audit trail.

use serde_json::{Value, json};

use super::{EmailReceiver, Notifier, PagerDutyReceiver, Receiver, SlackReceiver, WebhookReceiver};
use crate::syntax::format_duration;

impl Notifier {
    /// A file that reads back as this notifier. No file has `from_config`.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let Notifier {
            name,
            description,
            tags,
            when,
            from,
            receiver,
            output,
            give_up_after,
            ca,
            proxy,
            dashboard,
            from_config: _,
        } = self;
        without_defaults(json!({
            "name": name, "description": description, "match": tags, "when": when, "from": from,
            receiver.kind(): receiver.to_json(), "output": output, "give_up_after": give_up_after.map(format_duration),
            "ca": ca, "proxy": proxy, "dashboard": dashboard,
        }))
    }
}

impl Receiver {
    fn to_json(&self) -> Value {
        without_defaults(match self {
            Receiver::Webhook(WebhookReceiver {
                url,
                url_secret,
                signing_secret,
                token_secret,
                body,
                content_type,
            }) => {
                json!({
                    "url": url, "url_secret": url_secret, "signing_secret": signing_secret,
                    "token_secret": token_secret, "body": body, "content_type": content_type,
                })
            }
            Receiver::Slack(SlackReceiver { url_secret }) => json!({"url_secret": url_secret}),
            Receiver::PagerDuty(PagerDutyReceiver { routing_key_secret, severity, url }) => {
                json!({"routing_key_secret": routing_key_secret, "severity": severity, "url": url})
            }
            Receiver::Email(EmailReceiver { server, port, tls, user, password_secret, from, to }) => json!({
                "server": server, "port": port, "tls": tls, "user": user, "password_secret": password_secret,
                "from": from, "to": to,
            }),
        })
    }
}

/// The map without the keys that a file would leave out.
pub(in crate::api) fn without_defaults(mut map: Value) -> Value {
    let absent = [json!(null), json!(false), json!(""), json!([])];
    if let Value::Object(entries) = &mut map {
        entries.retain(|_, value| !absent.contains(value));
    }
    map
}
