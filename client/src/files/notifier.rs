//! Reads notifier files.

use std::path::Path;

use leasehand_types::syntax::check_name;
use leasehand_types::{EmailReceiver, MailTls, Notifier, PagerDutyReceiver, Receiver, SlackReceiver, WebhookReceiver};

use super::fields::Fields;
use super::keys::Shape;
use super::place::Text;
use super::step::condition;
use super::trigger::sources;
use super::yaml::{self, Node};
use crate::{Error, Result};

const RECEIVERS: &[&str] = &["webhook", "slack", "pagerduty", "email"];
const NOTIFIER: Shape = Shape {
    name: "a notifier",
    keys: &[
        &["name", "description", "match", "when", "from", "output", "give_up_after", "ca", "proxy", "dashboard"],
        RECEIVERS,
    ],
};
const WEBHOOK: Shape = Shape {
    name: "`webhook`",
    keys: &[&["url", "url_secret", "signing_secret", "token_secret", "body", "content_type"]],
};
const SLACK: Shape = Shape { name: "`slack`", keys: &[&["url_secret"]] };
const PAGERDUTY: Shape = Shape { name: "`pagerduty`", keys: &[&["routing_key_secret", "severity", "url"]] };
const EMAIL: Shape =
    Shape { name: "`email`", keys: &[&["server", "port", "tls", "user", "password_secret", "from", "to"]] };

/// The port on which mail servers expect TLS from the first byte.
const IMPLICIT_TLS_PORT: u32 = 465;

/// Reads and checks a notifier file, and the certificates that it may name.
pub fn load_notifier(path: impl AsRef<Path>) -> Result<Notifier> {
    let root = yaml::load(path.as_ref())?;
    let (fields, mut notifier) = (Fields::new(&root, NOTIFIER)?, Notifier::default());
    let name = fields.require("name", "pager")?;
    notifier.name = word(name)?;
    name.blame(check_name("notifier", &notifier.name))?;
    let tags = fields.require("match", "[run/*/finished, host/*/offline]")?;
    // The notifier is checked after each key, so that a fault is that key's. Until its turn, `match` has a stand-in.
    notifier.tags = vec!["**".into()];
    let (node, receiver) = receiver(&fields).map_err(without_line)?;
    notifier.receiver = receiver;
    node.blame(notifier.check()).map_err(without_line)?;
    notifier.tags = words(tags)?;
    tags.blame(notifier.check())?;
    fields.set("output", &mut notifier.output, Node::flag)?;
    let mut read = |key: &str, set: fn(&mut Notifier, &Node) -> Result<()>| {
        fields.read(key, |node| set(&mut notifier, node).and_then(|()| node.blame(notifier.check())))
    };
    read("description", |notifier, node| node.text().map(|text| notifier.description = text.to_owned()))?;
    read("when", |notifier, node| condition(node).map(|when| notifier.when = when))?;
    read("from", |notifier, node| sources(node).map(|from| notifier.from = from))?;
    read("give_up_after", |notifier, node| node.duration().map(|age| notifier.give_up_after = Some(age)))?;
    read("ca", |notifier, node| certificates(node).map(|ca| notifier.ca = ca))?;
    read("dashboard", |notifier, node| word(node).map(|url| notifier.dashboard = url))?;
    read("proxy", |notifier, node| word(node).map(|proxy| notifier.proxy = proxy)).map_err(without_line)?;
    Ok(notifier)
}

/// A fault with its place, but without the line of the file, into which a credential may have been pasted.
fn without_line(error: Error) -> Error {
    match error {
        Error::Invalid(text) if text.ends_with(" ^") => {
            Error::Invalid(text.rsplitn(3, '\n').last().unwrap_or_default().to_owned())
        }
        other => other,
    }
}

fn receiver<'a>(fields: &Fields<'a>) -> Result<(&'a Node, Receiver)> {
    let mut given = RECEIVERS.iter().filter_map(|key| Some((*key, fields.get(key)?)));
    let Some((key, node)) = given.next() else {
        return Err(fields.node.fault("a notifier needs one of `webhook`, `slack`, `pagerduty` and `email`"));
    };
    if let Some((other, node)) = given.next() {
        return Err(node.fault(format_args!("a notifier has one receiver; write another for `{key}` or `{other}`")));
    }
    let receiver = match key {
        "webhook" => Receiver::Webhook(webhook(&Fields::new(node, WEBHOOK)?)?),
        "slack" => Receiver::Slack(slack(node)?),
        "pagerduty" => Receiver::PagerDuty(pagerduty(&Fields::new(node, PAGERDUTY)?)?),
        _ => Receiver::Email(email(&Fields::new(node, EMAIL)?)?),
    };
    Ok((node, receiver))
}

fn webhook(fields: &Fields<'_>) -> Result<WebhookReceiver> {
    let mut hook = WebhookReceiver::default();
    fields.set("url", &mut hook.url, word)?;
    fields.set("url_secret", &mut hook.url_secret, word)?;
    fields.set("signing_secret", &mut hook.signing_secret, word)?;
    fields.set("token_secret", &mut hook.token_secret, word)?;
    fields.set("body", &mut hook.body, |node| node.text().map(str::to_owned))?;
    fields.set("content_type", &mut hook.content_type, word)?;
    Ok(hook)
}

fn slack(node: &Node) -> Result<SlackReceiver> {
    if let Some(entry) = node.entries()?.iter().find(|entry| entry.key.eq_ignore_ascii_case("url")) {
        let remedy = "store it with `leasehand secret set NAME`, and write url_secret: NAME";
        return Err(entry.place.fault(format_args!("Slack's URL is a credential; {remedy}")));
    }
    let mut slack = SlackReceiver::default();
    slack.url_secret = word(Fields::new(node, SLACK)?.require("url_secret", "slack-url")?)?;
    Ok(slack)
}

fn pagerduty(fields: &Fields<'_>) -> Result<PagerDutyReceiver> {
    let mut pager = PagerDutyReceiver::default();
    pager.routing_key_secret = word(fields.require("routing_key_secret", "pagerduty-key")?)?;
    fields.set("severity", &mut pager.severity, |node| node.blame(node.word()?.parse()))?;
    fields.set("url", &mut pager.url, word)?;
    Ok(pager)
}

fn email(fields: &Fields<'_>) -> Result<EmailReceiver> {
    let mut email = EmailReceiver::default();
    email.server = word(fields.require("server", "smtp.example.com")?)?;
    email.port = fields.read("port", Node::whole)?;
    if email.port == Some(IMPLICIT_TLS_PORT) {
        email.tls = MailTls::Implicit;
    }
    fields.set("tls", &mut email.tls, |node| node.blame(node.word()?.parse()))?;
    fields.set("user", &mut email.user, word)?;
    fields.set("password_secret", &mut email.password_secret, word)?;
    email.from = word(fields.require("from", "leasehand@example.com")?)?;
    email.to = words(fields.require("to", "[ops@example.com]")?)?;
    Ok(email)
}

/// PEM text, or the path of a file that has it.
pub(super) fn certificates(node: &Node) -> Result<String> {
    if node.text()?.contains("-----BEGIN") {
        return node.text().map(str::to_owned);
    }
    Ok(node.blame(Text::read(&node.place.resolve(node.word()?)))?.body.clone())
}

pub(super) fn word(node: &Node) -> Result<String> {
    node.word().map(str::to_owned)
}

pub(super) fn words(node: &Node) -> Result<Vec<String>> {
    node.one_or_many().iter().map(word).collect()
}
