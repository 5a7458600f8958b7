//! What is refused in a notifier. The reader of files checks each part by itself, so that a fault has that part's place.

use std::net::IpAddr;
use std::time::Duration;

use super::{EmailReceiver, MailTls, Notifier, Receiver, WebhookReceiver};
use crate::admission::{clipped, ensure};
use crate::api::rule::Trigger;
use crate::limits::{MAX_GIVE_UP_AFTER, MAX_NOTIFIER_BYTES, MAX_NOTIFIER_TAGS, MAX_RECIPIENTS};
use crate::syntax::{check_name, format_duration, format_size};
use crate::template::Meter;
use crate::{Event, Refusal};

/// Each paragraph of a message repeats it.
const MAX_DASHBOARD_BYTES: usize = 200;
/// What a webhook's `body` can use.
const BODY_NAMES: [&str; 7] = ["events", "event", "raw_events", "summary", "text", "notifier", "id"];

impl Notifier {
    /// What its author should know: that a pattern is unlikely to fit any event.
    pub fn warnings(&self) -> Vec<String> {
        let triggers = self.triggers().unwrap_or_default();
        let warnings = triggers.iter().filter_map(Trigger::explain_if_unreachable);
        let warnings = warnings.map(|warning| warning.replacen("the rule", "a pattern of the notifier", 1));
        let plurals = self.tags.iter().filter_map(|tag| {
            let family = tag.split_once('/')?.0.strip_suffix('s').filter(|family| Event::is_reserved(family))?;
            Some(format!("`{tag}` fits none of the system's events, whose tags begin with `{family}/`"))
        });
        warnings.chain(plurals).collect()
    }

    /// Checks all that can be checked without a cluster.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), Refusal> {
        ensure(self.to_json().to_string().len() <= MAX_NOTIFIER_BYTES, || {
            format!("the notifier is larger than the limit of {}", format_size(MAX_NOTIFIER_BYTES as u64))
        })?;
        check_name("notifier name", &self.name)?;
        self.triggers()?;
        self.check_when()?;
        self.receiver.check()?;
        ensure(
            self.give_up_after.is_none_or(|age| (Duration::from_secs(1)..=MAX_GIVE_UP_AFTER).contains(&age)),
            || format!("give_up_after must be from 1s to {}", format_duration(MAX_GIVE_UP_AFTER)),
        )?;
        check_ca(&self.ca)?;
        if !self.dashboard.is_empty() {
            check_url("dashboard", &self.dashboard)?;
            ensure(self.dashboard.len() <= MAX_DASHBOARD_BYTES && !self.dashboard.contains(['?', '#']), || {
                format!(
                    "`dashboard` is the address of its first page, in up to {MAX_DASHBOARD_BYTES} bytes, as in https://ops.example.com"
                )
            })?;
        }
        if self.proxy.is_empty() {
            return Ok(());
        }
        ensure(!matches!(self.receiver, Receiver::Email(_)), || "mail cannot go through an HTTP proxy".into())?;
        check_url("proxy", &self.proxy)
    }

    /// One for each of its patterns.
    #[doc(hidden)]
    pub fn triggers(&self) -> Result<Vec<Trigger>, Refusal> {
        ensure((1..=MAX_NOTIFIER_TAGS).contains(&self.tags.len()), || {
            format!("`match` must have from 1 to {MAX_NOTIFIER_TAGS} patterns, such as run/*/finished")
        })?;
        self.tags.iter().map(|tag| Trigger::new(tag, &self.from)).collect()
    }

    fn check_when(&self) -> Result<(), Refusal> {
        if self.when.is_empty() {
            return Ok(());
        }
        let meter = Meter::default();
        let checked = meter.check_condition(&self.when, &["event"]).and_then(|_| meter.check_methods(&self.when, true));
        checked.map_err(|error| Refusal::invalid(format!("when: {error}")))
    }
}

impl Receiver {
    fn check(&self) -> Result<(), Refusal> {
        // The message does not quote the name, because people paste the credential itself here.
        ensure(self.secrets().all(|name| check_name("secret", name).is_ok()), || {
            "a key that ends in `_secret` takes the name of a secret, and not its value; store the value with \
             `leasehand secret set NAME`"
                .into()
        })?;
        match self {
            Receiver::Webhook(hook) => hook.check(),
            Receiver::Slack(slack) => ensure(!slack.url_secret.is_empty(), || "`slack` needs `url_secret`".into()),
            Receiver::PagerDuty(pager) => {
                ensure(!pager.routing_key_secret.is_empty(), || "`pagerduty` needs `routing_key_secret`".into())?;
                if pager.url.is_empty() { Ok(()) } else { check_url("url", &pager.url) }
            }
            Receiver::Email(email) => email.check(),
        }
    }
}

impl WebhookReceiver {
    /// Whether its body is about `event`, and would therefore leave out all but one of a message's events.
    #[doc(hidden)]
    pub fn takes_one_event(&self) -> bool {
        let paths = crate::template::check(&self.body, &BODY_NAMES).unwrap_or_default();
        paths.iter().any(|path| path.split('.').next() == Some("event"))
    }

    fn check(&self) -> Result<(), Refusal> {
        ensure(self.url.is_empty() != self.url_secret.is_empty(), || {
            "`webhook` needs either `url` or `url_secret`, as in url: https://hooks.example.com/x".into()
        })?;
        if !self.url.is_empty() {
            check_url("url", &self.url)?;
        }
        let media_type = self.media_type();
        ensure(media_type.contains('/') && media_type.bytes().all(|c| c == b' ' || c.is_ascii_graphic()), || {
            format!("content_type: {:?} is not a media type, such as text/plain", clipped(media_type, 60))
        })?;
        ensure(self.content_type.is_empty() || !self.body.is_empty(), || "`content_type` goes with `body`".into())?;
        let meter = Meter::default();
        let checked = meter.check(&self.body, &BODY_NAMES).and_then(|_| meter.check_methods(&self.body, false));
        checked.map_err(|error| Refusal::invalid(format!("body: {error}")))
    }
}

impl EmailReceiver {
    fn check(&self) -> Result<(), Refusal> {
        let is_name = self.server.bytes().all(|c| c.is_ascii_alphanumeric() || b".-_".contains(&c));
        ensure(!self.server.is_empty() && (is_name || self.server.parse::<IpAddr>().is_ok()), || {
            "`server` must be a name or an address, such as smtp.example.com; its port goes in `port`".into()
        })?;
        ensure(self.port.is_none_or(|port| (1..=65_535).contains(&port)), || "`port` must be from 1 to 65535".into())?;
        ensure(self.user.is_empty() == self.password_secret.is_empty(), || {
            "`user` and `password_secret` go together".into()
        })?;
        ensure(self.user.is_empty() || self.tls != MailTls::None, || {
            "a password is never sent without TLS; remove `tls: none`".into()
        })?;
        ensure((1..=MAX_RECIPIENTS).contains(&self.to.len()), || {
            format!("`to` must have from 1 to {MAX_RECIPIENTS} addresses")
        })?;
        [&self.from].into_iter().chain(&self.to).try_for_each(|address| {
            ensure(is_mailbox(address), || {
                format!("{:?} is not one mail address, such as ops@example.com", clipped(address, 100))
            })
        })
    }
}

/// Whether it has the form `ops@example.com` or `Name <ops@example.com>`.
fn is_mailbox(text: &str) -> bool {
    let address = text.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')).map_or(text, |(_, address)| address);
    let is_plain = |part: &str| !part.is_empty() && !part.contains(|c: char| c.is_whitespace() || "<>,;".contains(c));
    let (local, domain) = address.split_once('@').unwrap_or_default();
    let is_one = text.matches('@').count() == 1 && !text.contains(char::is_control);
    is_one && (is_plain(local) || local.starts_with('"')) && is_plain(domain)
}

pub(in crate::api) fn check_ca(ca: &str) -> Result<(), Refusal> {
    ensure(ca.is_empty() || ca.contains("-----BEGIN CERTIFICATE-----"), || {
        "`ca` holds no certificate in PEM form".into()
    })?;
    ensure(!ca.contains("PRIVATE KEY-----"), || {
        "`ca` holds a private key, which every viewer could read; give only the certificate".into()
    })
}

/// No message quotes the URL, since a credential may have been written into it.
pub(in crate::api) fn check_url(key: &str, url: &str) -> Result<(), Refusal> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let is_http = ["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    ensure(is_http && !authority.is_empty() && !url.contains(|c: char| c.is_whitespace() || c.is_control()), || {
        format!("`{key}` must start with https:// or http://, name a host, and hold no space")
    })?;
    ensure(!crate::template::is_template(url), || {
        format!("`{key}` is never a template, so that no event can choose where a controller connects")
    })?;
    ensure(!authority.contains('@'), || {
        format!("`{key}` holds a user and a password, which every viewer could read; a webhook takes `url_secret`")
    })?;
    let port = authority.rsplit(']').next().and_then(|rest| rest.split_once(':')).map_or("", |(_, port)| port);
    ensure(port.is_empty() || port.parse::<u16>().is_ok_and(|port| port > 0), || {
        format!("the port in `{key}` must be from 1 to 65535")
    })
}
