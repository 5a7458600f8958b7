//! Puts a user's rights into words, and finds the ways in which they are wider than the admin may think.

use leasehand_client::{Host, Role, Timestamp, User, UserSpec};
use leasehand_model::rights::Rights;

use crate::{json, words};

/// How many hosts a warning names.
const NAMED_HOSTS: usize = 5;

/// What the user may do, a line for each limit, given or not.
pub fn describe(user: &User, expires_at: Option<Timestamp>) -> Vec<String> {
    let UserSpec { role, hosts, run_as, tags, groups, own_runs, .. } = &user.spec;
    let accounts = match (role, &run_as[..]) {
        (Role::Viewer, []) => "any; a viewer runs nothing but runbooks".to_owned(),
        (_, []) => "any, root included".to_owned(),
        (_, accounts) => accounts.join(", "),
    };
    let tags = match &tags[..] {
        [] if has_any_tag(&user.spec) => "any".to_owned(),
        [] => "none".to_owned(),
        tags => tags.join(", "),
    };
    let mut lines = vec![
        format!("  role:     {role}"),
        format!("  hosts:    {}", json::given(hosts).unwrap_or(if *own_runs { "none" } else { "all" })),
        format!("  run as:   {accounts}"),
        format!("  tags:     {tags}"),
        format!("  expires:  {}", expires_at.map_or("never".to_owned(), words::relative)),
    ];
    lines.extend((!groups.is_empty()).then(|| format!("  groups:   {}", words::list(groups))));
    lines.extend(own_runs.then(|| "  sees:     only the runs that they start, or are asked to approve".to_owned()));
    lines.extend(json::given(&user.issuer).map(|issuer| format!("  subject:  {} at issuer {issuer}", user.subject)));
    lines
}

/// `--tags` looks as if it made a user who can only emit events.
pub fn tags_leave_root(spec: &UserSpec) -> bool {
    spec.role == Role::Operator && !spec.tags.is_empty() && spec.hosts.is_empty() && spec.run_as.is_empty()
}

/// What `new` allows and `old` did not. `fleet` is every host.
pub fn widenings(old: &User, new: &User, fleet: &[Host]) -> Vec<String> {
    let (before, after) = (&old.spec, &new.spec);
    let added = |old: &[String], new: &[String]| Vec::from_iter(new.iter().filter(|one| !old.contains(one)).cloned());
    let (could, can) = (Rights::of(old), Rights::of(new));
    let is_gained = |host: &&Host| can.reaches(&host.name, &host.labels) && !could.reaches(&host.name, &host.labels);
    let hosts = Vec::from_iter(fleet.iter().filter(is_gained).map(|host| &host.name));

    let mut wider = Vec::new();
    if after.role > before.role {
        wider.push(format!("the role {}, not {}", after.role, before.role));
    }
    if after.hosts.is_empty() && !after.own_runs && !before.hosts.is_empty() {
        wider.push(format!("every host, not only `{}`", before.hosts));
    } else if !hosts.is_empty() {
        wider.push(format!("the hosts {}", words::some_of(&hosts, NAMED_HOSTS, hosts.len())));
    }
    match added(&before.run_as, &after.run_as) {
        _ if before.run_as.is_empty() => {}
        _ if after.run_as.is_empty() => wider.push(format!("any account, not only {}", words::list(&before.run_as))),
        accounts if !accounts.is_empty() => wider.push(format!("the accounts {}", words::list(&accounts))),
        _ => {}
    }
    match added(&before.tags, &after.tags) {
        _ if has_any_tag(before) => {}
        _ if has_any_tag(after) => wider.push("any tag".to_owned()),
        tags if !tags.is_empty() => wider.push(format!("the tags {}", words::list(&tags))),
        _ => {}
    }
    if before.own_runs && !after.own_runs {
        wider.push("other users' runs".to_owned());
    }
    match added(&before.groups, &after.groups) {
        groups if !groups.is_empty() => wider.push(format!("the groups {}", words::list(&groups))),
        _ => {}
    }
    if before.ttl.is_some() && after.ttl.is_none() {
        wider.push("no expiry".to_owned());
    }
    wider
}

fn has_any_tag(spec: &UserSpec) -> bool {
    spec.tags.is_empty() && spec.hosts.is_empty() && spec.run_as.is_empty() && !spec.own_runs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(role: Role, hosts: &str, run_as: &[&str]) -> User {
        let mut user = User::default();
        user.spec.role = role;
        user.spec.hosts = hosts.into();
        user.spec.run_as = run_as.iter().map(|account| account.to_string()).collect();
        user
    }

    #[test]
    fn only_what_is_gained_counts_as_wider() {
        let fleet = ["web-1", "db-1"].map(|name| {
            let mut host = Host::default();
            host.name = name.parse().unwrap();
            host
        });
        let narrow = user(Role::Viewer, "web-*", &["deploy"]);
        let wide = user(Role::Operator, "", &[]);
        assert_eq!(widenings(&narrow, &wide, &fleet).len(), 4);
        assert!(widenings(&wide, &narrow, &fleet).is_empty() && widenings(&narrow, &narrow, &fleet).is_empty());
        let other = user(Role::Viewer, "*-1", &["deploy", "root"]);
        assert_eq!(widenings(&narrow, &other, &fleet), ["the hosts db-1", "the accounts root"]);
    }
}
