//! Reads issuer files.

use std::collections::BTreeMap;

use leasehand_types::{Issuer, LoginGrant};

use super::fields::Fields;
use super::keys;
use super::notifier::{certificates, word, words};
use super::place::Text;
use super::trigger::name;
use super::yaml::Node;
use crate::Result;

pub fn read(root: &Node) -> Result<Issuer> {
    let (fields, mut issuer) = (Fields::new(root, keys::ISSUER)?, Issuer::default());
    issuer.name = name(&fields, "issuer", "corp")?;
    let (url, client_id) =
        (fields.require("url", "https://id.example.com")?, fields.require("client_id", "leasehand")?);
    // The issuer is checked after each key, so that a fault is that key's. Until their turn, these two have stand-ins.
    (issuer.url, issuer.client_id) = ("https://id.example.com".into(), "leasehand".into());
    let mut read = |key: &str, set: fn(&mut Issuer, &Node) -> Result<()>| {
        fields.read(key, |node| set(&mut issuer, node).and_then(|()| node.blame(issuer.admit_settings())))
    };
    read("name", |_, _| Ok(()))?;
    read("description", |issuer, node| node.text().map(|text| issuer.description = text.trim().to_owned()))?;
    read("ttl", |issuer, node| node.duration().map(|ttl| issuer.ttl = Some(ttl)))?;
    read("name_claim", |issuer, node| word(node).map(|claim| issuer.name_claim = claim))?;
    read("scopes", |issuer, node| words(node).map(|scopes| issuer.scopes = scopes))?;
    read("redirect_port", |issuer, node| node.whole().map(|port| issuer.redirect_port = Some(port)))?;
    read("jwks", |issuer, node| public_keys(node).map(|jwks| issuer.jwks = jwks))?;
    read("jwks_url", |issuer, node| word(node).map(|url| issuer.jwks_url = url))?;
    read("ca", |issuer, node| certificates(node).map(|ca| issuer.ca = ca))?;
    read("proxy", |issuer, node| word(node).map(|proxy| issuer.proxy = proxy))?;
    issuer.client_id = word(client_id)?;
    client_id.blame(issuer.admit_settings())?;
    issuer.url = word(url)?;
    url.blame(issuer.admit_settings())?;
    let grants = fields.require("grants", "[{claims: {groups: sre}, role: viewer}]")?;
    issuer.grants = grants.list()?.iter().map(grant).collect::<Result<_>>()?;
    grants.blame(issuer.admit())?;
    Ok(issuer)
}

fn grant(node: &Node) -> Result<LoginGrant> {
    let (fields, mut grant) = (Fields::new(node, keys::GRANT)?, LoginGrant::default());
    let claims = fields.get("claims").filter(|claims| !claims.is_null());
    grant.claims = claims.map(patterns).transpose()?.unwrap_or_default();
    claims.unwrap_or(node).blame(grant.admit())?;
    let role = fields.require("role", "viewer")?;
    grant.spec.role = role.blame(role.word()?.parse())?;
    let mut read = |key: &str, set: fn(&mut LoginGrant, &Node) -> Result<()>| {
        fields.read(key, |node| set(&mut grant, node).and_then(|()| node.blame(grant.admit())))
    };
    read("groups", |grant, node| words(node).map(|groups| grant.spec.groups = groups))?;
    read("hosts", |grant, node| node.joined().map(|hosts| grant.spec.hosts = hosts))?;
    read("run_as", |grant, node| limit(node).map(|accounts| grant.spec.run_as = accounts))?;
    read("tags", |grant, node| limit(node).map(|tags| grant.spec.tags = tags))?;
    read("own_runs", |grant, node| node.flag().map(|own_runs| grant.spec.own_runs = own_runs))?;
    read("ttl", |grant, node| node.duration().map(|ttl| grant.spec.ttl = Some(ttl)))?;
    Ok(grant)
}

fn patterns(claims: &Node) -> Result<BTreeMap<String, Vec<String>>> {
    claims.entries()?.iter().map(|entry| Ok((entry.key.trim().to_owned(), words(&entry.node)?))).collect()
}

/// An empty list looks as if it allowed nothing, and would be stored as no limit.
fn limit(node: &Node) -> Result<Vec<String>> {
    let entries = words(node)?;
    if entries.is_empty() { Err(node.fault("this list is empty; leave the key out for no limit")) } else { Ok(entries) }
}

/// JSON text, or the path of a file that has it.
fn public_keys(node: &Node) -> Result<String> {
    match node.word()? {
        text if text.starts_with('{') => Ok(text.to_owned()),
        text if text.contains("://") => Err(node.fault("`jwks` is a file; an address goes in `jwks_url`")),
        path => Ok(node.blame(Text::read(&node.place.resolve(path)))?.body.trim().to_owned()),
    }
}
