//! Hosts, the cluster's status, tokens, users, issuers, secrets and budgets as JSON.

use leasehand_client::{BudgetStatus, Host, Identity, IssuerStatus, Secret, Status, Token, User};
use leasehand_model::limits::DEFAULT_LOGIN_TTL;
use serde_json::{Value, json};

use super::{given, millis};

pub fn host(host: &Host) -> Value {
    json!({
        "name": host.name, "state": host.state, "labels": host.labels, "facts": host.facts,
        "controller": given(&host.controller), "slots": host.slots, "running": host.running, "since": host.since,
        "conflict": given(&host.conflict), "via": host.via, "warnings": crate::words::host_warnings(host),
        "behind": crate::words::is_behind(host),
    })
}

pub fn status(status: &Status) -> Value {
    let controllers = status.controllers.iter().map(|controller| {
        json!({
            "id": controller.id, "address": controller.address, "leader": controller.leader,
            "version": controller.version, "since": controller.since,
        })
    });
    let store = &status.store;
    json!({
        "controllers": controllers.collect::<Value>(),
        "store": {
            "kind": store.kind, "healthy": store.healthy, "problems": store.problems, "size_bytes": store.size_bytes,
            "used_bytes": store.used_bytes, "generation": store.generation,
        },
        "blobs": {"healthy": status.blobs_problem.is_empty(), "problem": given(&status.blobs_problem)},
        "hosts": status.hosts, "hosts_online": status.hosts_online,
    })
}

pub fn token(token: &Token) -> Value {
    let spec = &token.spec;
    json!({
        "id": token.id, "labels": spec.labels, "name": given(&spec.name), "replace": spec.replace,
        "uses": Some(spec.uses.unwrap_or(1)).filter(|uses| *uses > 0), "used": token.used,
        "ephemeral_ms": spec.ephemeral.map(millis), "created_by": token.created_by, "expires_at": token.expires_at,
    })
}

pub fn user(user: &User) -> Value {
    let spec = &user.spec;
    json!({
        "name": user.name, "role": spec.role, "state": user.state, "hosts": given(&spec.hosts), "run_as": spec.run_as,
        "tags": spec.tags, "created_by": user.created_by, "created_at": user.created_at, "expires_at": user.expires_at(),
        "groups": spec.groups, "own_runs": spec.own_runs, "issuer": given(&user.issuer), "subject": given(&user.subject),
        "last_login_at": user.last_login_at,
    })
}

/// A user, with the expiry of one profile.
pub fn identity(identity: &Identity) -> Value {
    let mut json = user(&identity.user);
    json["expires_at"] = json!(identity.expires_at);
    json
}

pub fn issuer(IssuerStatus { issuer, link, .. }: &IssuerStatus) -> Value {
    let definition = issuer.to_json();
    json!({
        "name": issuer.name, "description": given(&issuer.description), "url": issuer.url, "client_id": issuer.client_id,
        "ttl_ms": millis(issuer.ttl.unwrap_or(DEFAULT_LOGIN_TTL)), "grants": definition["grants"], "link": link,
        "from_config": issuer.from_config, "definition": definition,
    })
}

pub fn secret(secret: &Secret) -> Value {
    json!({
        "name": secret.name, "hosts": given(&secret.hosts), "users": secret.users,
        "set_by": secret.set_by, "set_at": secret.set_at, "unreadable": secret.unreadable,
    })
}

pub fn budget(status: &BudgetStatus) -> Value {
    let budget = &status.budget;
    let out = status
        .out
        .iter()
        .map(|out| json!({"host": out.host, "group": given(&out.group), "cause": out.cause, "run": out.run}));
    json!({
        "name": budget.name, "hosts": budget.hosts, "max_out": budget.max_out, "per": given(&budget.per),
        "host_count": status.hosts, "out": out.collect::<Value>(), "out_count": status.out_count,
        "waiting": status.waiting, "from_config": budget.from_config,
    })
}
