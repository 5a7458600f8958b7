//! Writes a message in the form that its receiver takes. Credentials are added later, by whoever sends it.

use serde_json::{Value, json};

use super::message::AlertAction;
use super::text::headline;
use super::{Details, Entry, Message, SendError};
use crate::admission::clipped;
use crate::template::Context;
use crate::{AttemptId, PagerDutyReceiver, Receiver, WebhookReceiver, contain};

/// Slack splits a text of more than 4,000 characters into several messages.
const SLACK_BYTES: usize = 3_500;
const TEXT_BYTES: usize = 256 << 10;
/// Discord takes no more than 2,000 characters.
const STAND_IN_TEXT_BYTES: usize = 1_800;
/// PagerDuty takes no longer summary.
const SUMMARY_BYTES: usize = 1_024;
const ALERT_TEXT_BYTES: usize = 64 << 10;
const SUBJECT_BYTES: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    /// The whole body of a request.
    Body(String),
    /// JSON that goes to a webhook in place of a `body` that failed, and why that failed.
    StandIn {
        body: String,
        error: String,
    },
    /// The body for PagerDuty, which still lacks its `routing_key`.
    Alert(Value),
    Mail {
        subject: String,
        text: String,
    },
}

impl Message {
    /// A panic rejects this message, and harms nothing else.
    pub fn payload(&self, details: &Details) -> Result<Payload, SendError> {
        let write = || match &self.record.notifier.receiver {
            Receiver::Webhook(hook) => self.for_webhook(hook, details),
            Receiver::Slack(_) => {
                let text = for_slack(self.text(details, SLACK_BYTES).trim_end());
                let body = json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false});
                Ok(Payload::Body(body.to_string()))
            }
            Receiver::PagerDuty(pager) => Ok(Payload::Alert(self.alert_body(pager, details))),
            Receiver::Email(_) => {
                let subject = clipped(&format!("[leasehand] {}", self.summary(details)), SUBJECT_BYTES);
                Ok(Payload::Mail { subject, text: self.text(details, TEXT_BYTES) })
            }
        };
        contain::catch(write).unwrap_or_else(|panic| Err(panic.message)).map_err(SendError::Rejected)
    }

    /// A sample has no stand-in, since it is sent to find such faults.
    fn for_webhook(&self, hook: &WebhookReceiver, details: &Details) -> Result<Payload, String> {
        if hook.body.is_empty() {
            return Ok(Payload::Body(self.default_body(details).to_string()));
        }
        match contain::catch(|| self.own_body(hook, details)).unwrap_or_else(|panic| Err(panic.message)) {
            Ok(body) => Ok(Payload::Body(body)),
            Err(error) if self.is_sample => Err(error),
            Err(error) => {
                let (mut body, error) = (self.default_body(details), clipped(&error, 300));
                let text = self.text(details, STAND_IN_TEXT_BYTES);
                // Most chats show one of these two keys.
                body["text"] = json!(text.trim_end());
                body["content"] = json!(text.trim_end());
                body["error"] = json!(error);
                Ok(Payload::StandIn { body: defused(&body).to_string(), error })
            }
        }
    }

    fn events(&self, details: &Details) -> Value {
        let linked = |entry: &Entry| {
            let mut json = entry.to_json(details);
            if let Some(url) = self.link(std::slice::from_ref(entry)) {
                json["url"] = url.into();
            }
            json
        };
        self.entries.iter().map(linked).collect()
    }

    fn default_body(&self, details: &Details) -> Value {
        let kind = if self.is_sample { "leasehand.test" } else { "leasehand.events" };
        let time = self.entries.last().map(|entry| entry.event.time);
        json!({
            "type": kind, "timestamp": time, "id": self.id, "notifier": self.record.notifier.name,
            "summary": self.summary(details), "events": self.events(details),
        })
    }

    fn own_body(&self, hook: &WebhookReceiver, details: &Details) -> Result<String, String> {
        let raw_events = self.events(details);
        let events = defused(&raw_events);
        let context = Context::default()
            .with("event", &events[0])
            .with("events", &events)
            .with("raw_events", &raw_events)
            .with("summary", &json!(without_mentions(&self.summary(details))))
            .with("text", &json!(without_mentions(self.text(details, TEXT_BYTES).trim_end())))
            .with("notifier", &json!(self.record.notifier.name))
            .with("id", &json!(self.id));
        let is_json = hook.media_type().split(';').next().unwrap_or_default().trim().to_lowercase().ends_with("json");
        let body = if is_json { context.render_json(&hook.body) } else { context.render(&hook.body) };
        body.map_err(|error| format!("body: {error}"))
    }

    fn alert_body(&self, pager: &PagerDutyReceiver, details: &Details) -> Value {
        let (key, event) = match (&self.alert, self.entries.first()) {
            (Some(AlertAction::Trigger(key)), Some(entry)) => (key, &entry.event),
            (Some(AlertAction::Resolve(key)), _) => return json!({"event_action": "resolve", "dedup_key": key}),
            _ => return Value::Null,
        };
        let events = Vec::from_iter(self.entries.iter().map(|entry| entry.event.seq));
        let mut body = json!({
            "event_action": "trigger",
            "dedup_key": key,
            "client": "Leasehand",
            "payload": {
                "summary": clipped(&self.summary(details), SUMMARY_BYTES),
                "source": "leasehand",
                "severity": pager.severity,
                "timestamp": event.time,
                "group": self.record.notifier.name,
                "class": event.kind,
                "custom_details": {"text": self.text(details, ALERT_TEXT_BYTES), "tag": event.tag, "events": events},
            },
        });
        if let Some(url) = self.link(&self.entries[..1]) {
            body["client_url"] = url.into();
        }
        body
    }
}

impl Entry {
    /// The event as a rule sees it, with its details beside its data.
    fn to_json(&self, details: &Details) -> Value {
        let mut json: Value = serde_json::from_str(&self.event.for_templates()).unwrap_or_default();
        json["summary"] = json!(headline(std::slice::from_ref(self), details));
        if let Some(failures) = self.failed_run().and_then(|run| details.failures.get(&run.id)) {
            json["failed_hosts"] = json!(failures.hosts);
            json["failed_host_count"] = json!(failures.host_count);
            let jobs = failures.jobs.iter().map(|job| {
                let json = json!({
                    "host": job.host, "step": job.step, "state": job.state, "reason": job.reason,
                    "exit_code": job.exit_code,
                });
                with_output(json, job.attempt, details)
            });
            json["failures"] = jobs.collect();
        }
        if let Some(error) = &self.error {
            json["error"] = json!(error);
        }
        with_output(json, self.ended_attempt(), details)
    }
}

fn with_output(mut json: Value, attempt: Option<AttemptId>, details: &Details) -> Value {
    if let Some([stdout, stderr]) = attempt.and_then(|attempt| details.output.get(&attempt)) {
        json["stdout"] = json!(stdout);
        json["stderr"] = json!(stderr);
    }
    json
}

/// Slack's mentions and links are written in angle brackets, so escaping those leaves only text.
fn for_slack(text: &str) -> String {
    without_mentions(&text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

/// Other chats take `@here`, `<!here>` or `<users/all>` for a mention. A space of no width in it prevents that.
fn without_mentions(text: &str) -> String {
    text.replace('@', "@\u{200b}").replace("<!", "<\u{200b}!").replace("<users/", "<\u{200b}users/")
}

/// The same value, with no mention in any of its strings or keys.
fn defused(value: &Value) -> Value {
    match value {
        Value::String(text) => without_mentions(text).into(),
        Value::Array(items) => items.iter().map(defused).collect(),
        Value::Object(entries) => entries.iter().map(|(key, value)| (without_mentions(key), defused(value))).collect(),
        other => other.clone(),
    }
}
