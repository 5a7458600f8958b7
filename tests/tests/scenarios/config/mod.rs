//! A folder of definitions is checked, compared with the cluster, applied and exported.

mod export;
mod validate;

use std::fs;
use std::path::Path;

use leasehand_tests::harness::{Cluster, Output, Sandbox};
use serde_json::Value;

const RESTART: &str = "\
name: restart
callers: [Group/On-Call]
workflow:
  hosts: h1
  budget: web
  inputs: {service: {choices: [nginx, app]}}
  steps: [{script: [scripts/restart.sh, '{{ inputs.service }}']}]
";

/// One of each kind. Each but the notifier needs another, and the first two are spelt otherwise than they are stored.
const FLEET: [(&str, &str); 10] = [
    ("budgets/web.yml", "name: web\nhosts: ' H1 , h9* '\nmax_out: 01\n"),
    ("schedules/nightly.yaml", "name: nightly\ncron: 0 3 */2 * Mon\nrunbook: restart\ninputs: {service: app}\n"),
    ("policies/prod.yaml", "name: prod\nhosts: h1\napprove: {by: [group/sre]}\nexcept: [runbook/restart]\n"),
    ("notifiers/hook.yaml", "name: hook\nmatch: never/sent\nwebhook: {url: 'http://127.0.0.1:9/'}\n"),
    ("runbooks/restart.yaml", RESTART),
    ("runbooks/scripts/restart.sh", "echo restarting $1\n"),
    ("rules/deploy.yaml", "name: deploy\nmatch: deploy/*\nworkflow: steps.yaml\n"),
    ("rules/steps.yaml", "hosts: h1\nsteps: [{sync: {src: app.yaml, dest: a}}, {sync: {src: site, dest: b}}]\n"),
    ("rules/app.yaml", "port: 80\n"),
    ("rules/site/compose.yaml", "services: {}\n"),
];

pub trait Prints {
    /// Asserts that standard output holds `text`.
    fn prints(self, text: &str) -> Self;
}

impl Prints for Output {
    #[track_caller]
    fn prints(self, text: &str) -> Output {
        assert!(self.stdout.contains(text), "expected {text:?} from {self:?}");
        self
    }
}

fn write(sandbox: &Sandbox, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(Path::new(&sandbox.work(name)).parent().unwrap()).unwrap();
    sandbox.write(name, content);
}

fn check_out(sandbox: &Sandbox, dir: &str) {
    FLEET.iter().for_each(|(name, text)| write(sandbox, &format!("{dir}/{name}"), text));
}

fn remove(sandbox: &Sandbox, name: &str) {
    fs::remove_file(sandbox.work(name)).unwrap();
}

pub async fn run(cluster: &Cluster, line: &str) -> Output {
    cluster.cli(line.split(' ')).run().await
}

/// Each change of a `diff` or `apply`, as in `add rule deploy`.
fn changes(output: &Output) -> Vec<String> {
    let words = |change: &Value| ["change", "kind", "name"].map(|key| change[key].as_str().unwrap()).join(" ");
    output.json()["changes"].as_array().unwrap().iter().map(words).collect()
}

async fn assert_no_changes(cluster: &Cluster, dir: &str) {
    run(cluster, &format!("config diff {dir} --prune")).await.exits(0).prints("no changes");
}

#[tokio::test]
async fn a_folder_is_applied_in_order_and_then_only_what_differs_changes() {
    let cluster = Cluster::start(1).await;
    check_out(&cluster.sandbox, "fleet");
    run(&cluster, "user add vic --role viewer --out vic").await.exits(0);
    let kinds = ["budget web", "policy prod", "notifier hook", "runbook restart", "schedule nightly", "rule deploy"];
    let expected = kinds.map(|key| format!("add {key}"));
    assert_eq!(changes(&run(&cluster, "config diff fleet --json --profile vic").await.exits(1)), expected);
    run(&cluster, "config apply fleet --profile vic").await.exits(4).says("nothing was changed");
    assert_eq!(changes(&run(&cluster, "config apply fleet --json").await.exits(0)), expected);
    run(&cluster, "schedule run nightly").await.exits(0).prints("restarting app");

    check_out(&cluster.sandbox, "elsewhere/clone");
    run(&cluster, "config diff elsewhere/clone --prune --profile vic").await.exits(0).prints("no changes; 6 unchanged");
    write(&cluster.sandbox, "fleet/runbooks/scripts/restart.sh", "echo reloading $1\n");
    write(&cluster.sandbox, "fleet/rules/site/new.txt", "new");
    let diff = run(&cluster, "config diff fleet --profile vic").await.exits(1).prints("2 to change; 4 unchanged");
    let lines = Vec::from_iter(diff.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")));
    for line in ["change runbook restart (fleet/runbooks/restart.yaml)", "- echo restarting $1", "+ echo reloading $1"]
    {
        assert!(lines.iter().any(|found| found == line), "{diff:?}");
    }
    let applied = run(&cluster, "config apply fleet --json").await.exits(0);
    assert_eq!(changes(&applied), ["change runbook restart", "change rule deploy"]);
    run(&cluster, "config apply fleet").await.exits(0).prints("no changes");
    assert_eq!(cluster.client.runbook("restart").await.unwrap().version, 2);
    // It was added once, and run once.
    assert_eq!(cluster.events("schedule/nightly/changed").await.len(), 2);
}

#[tokio::test]
async fn every_fault_of_a_folder_is_reported_before_anything_changes() {
    let cluster = Cluster::start(1).await;
    let sandbox = &cluster.sandbox;
    check_out(sandbox, "fleet");
    let bad =
        ["fleet/rules/twin.yml", "fleet/issuers/sso.yaml", "fleet/schedules/bad.yaml", "fleet/runbooks/bare.yaml"];
    let texts = [FLEET[6].1, "name: sso", "name: bad\nevry: 1h\n", "hosts: h1\nsteps: [run: id]\n"];
    bad.iter().zip(texts).for_each(|(name, text)| write(sandbox, name, text));
    let refused = run(&cluster, "config apply fleet").await.exits(2).says("4 problems").says("bad.yaml:2:1:");
    refused.says("is defined in fleet/rules/deploy.yaml too").says("an issuer needs `url`").says("bare.yaml:1:1:");
    bad.iter().for_each(|name| remove(sandbox, name));

    write(sandbox, "fleet/schedules/a.yaml", "name: a\nevery: 1d\nworkflow: {hosts: gone, steps: [run: id]}\n");
    write(sandbox, "fleet/schedules/b.yaml", "name: b\nevery: 1d\nrunbook: restart\ninputs: {service: db}\n");
    run(&cluster, "config apply fleet").await.exits(2).says("a.yaml: ").says("b.yaml: ").says("2 problems");
    assert!(cluster.client.budgets().await.unwrap().is_empty());
    ["fleet/schedules/a.yaml", "fleet/schedules/b.yaml"].iter().for_each(|name| remove(sandbox, name));

    run(&cluster, "config apply fleet").await.exits(0);
    write(sandbox, "fleet/runbooks/restart.yaml", RESTART.replace("nginx, app", "nginx"));
    run(&cluster, "config apply fleet").await.exits(2).says("would break schedule nightly");
    assert_eq!(cluster.client.runbook("restart").await.unwrap().version, 1);
}

#[tokio::test]
async fn a_definition_that_would_be_passed_over_is_refused_and_not_pruned() {
    let cluster = Cluster::start(1).await;
    check_out(&cluster.sandbox, "fleet");
    run(&cluster, "config apply fleet").await.exits(0);
    remove(&cluster.sandbox, "fleet/schedules/nightly.yaml");
    for moved in ["fleet/schedules/db/nightly.yaml", "fleet/schedules/nightly.json"] {
        write(&cluster.sandbox, moved, r#"{"name": "nightly", "every": "1d", "runbook": "restart"}"#);
        run(&cluster, "config apply fleet --prune").await.exits(2).says(moved).says("would not be read");
        remove(&cluster.sandbox, moved);
    }
    assert_eq!(cluster.client.schedules().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_runbook_cannot_drop_the_caller_whose_schedule_starts_it() {
    let cluster = Cluster::start(1).await;
    let runbook = "name: rb\ncallers: [user/bob]\nworkflow: {hosts: h1, steps: [run: id]}\n";
    write(&cluster.sandbox, "fleet/runbooks/rb.yaml", runbook);
    run(&cluster, "user add bob --role operator --out bob").await.exits(0);
    run(&cluster, "config apply fleet").await.exits(0);
    cluster.sandbox.write("bobs.yaml", "name: bobs\nevery: 1d\nrunbook: rb\n");
    run(&cluster, "schedule add bobs.yaml --profile bob").await.exits(0);
    write(&cluster.sandbox, "fleet/runbooks/rb.yaml", runbook.replace("bob", "ann"));
    let refused = run(&cluster, "config apply fleet").await;
    assert!(refused.stderr.contains("would break schedule bobs"), "{refused:?}");
    assert_eq!(cluster.client.runbook("rb").await.unwrap().version, 1);
}

#[tokio::test]
async fn only_what_the_folder_made_is_pruned_and_never_while_another_definition_names_it() {
    let cluster = Cluster::start(1).await;
    let sandbox = &cluster.sandbox;
    check_out(sandbox, "fleet");
    run(&cluster, "config apply fleet").await.exits(0);
    sandbox.write("manual.yaml", "name: manual\nevery: 1d\nworkflow: {hosts: h1, budget: web, steps: [run: id]}\n");
    run(&cluster, "schedule add manual.yaml").await.exits(0);

    write(sandbox, "typo/Schedule/nightly.yaml", FLEET[1].1);
    write(sandbox, "typo/rules/.gitkeep", "");
    for (dir, reason) in [("flet", "cannot read"), ("fleet/rules", "has none of"), ("typo", "rename it to `schedules`")]
    {
        run(&cluster, &format!("config apply {dir} --prune")).await.exits(2).says(reason);
    }
    ["fleet/runbooks/restart.yaml", "fleet/budgets/web.yml"].iter().for_each(|name| remove(sandbox, name));
    run(&cluster, "config diff fleet").await.exits(0).says("--prune would remove: budget web, runbook restart");
    let refused = run(&cluster, "config apply fleet --prune").await.exits(2).says("schedule nightly still names it");
    refused.says("policy prod still names it").says("cannot prune budget web: schedule manual");

    write(sandbox, "fleet/budgets/web.yml", FLEET[0].1);
    ["fleet/schedules/nightly.yaml", "fleet/policies/prod.yaml"].iter().for_each(|name| remove(sandbox, name));
    run(&cluster, "user add olga --role operator --out olga").await.exits(0);
    run(&cluster, "config apply fleet --prune --profile olga").await.exits(4).says("cannot prune policy prod");
    let pruned = run(&cluster, "config apply fleet --prune --json").await.exits(0);
    assert_eq!(changes(&pruned), ["remove schedule nightly", "remove runbook restart", "remove policy prod"]);
    assert_eq!(pruned.json()["unmanaged"][0]["name"], "manual");
    assert_eq!(cluster.client.schedules().await.unwrap().len(), 1);
    assert_no_changes(&cluster, "fleet").await;
}

#[tokio::test]
async fn a_user_with_limits_keeps_a_folder_of_their_own_definitions() {
    let cluster = Cluster::start(1).await;
    let sandbox = &cluster.sandbox;
    check_out(sandbox, "fleet");
    run(&cluster, "config apply fleet").await.exits(0);
    run(&cluster, "user add lim --role operator --hosts h1 --groups on-call --out lim").await.exits(0);
    run(&cluster, "config diff fleet --profile lim")
        .await
        .exits(4)
        .says("may not read policies")
        .says("another user's");

    let own = "name: own\nevery: 1d\nworkflow: {hosts: h1, steps: [run: id]}\n";
    write(sandbox, "team/schedules/own.yaml", own);
    let applied = run(&cluster, "config apply team --prune --json --profile lim").await.exits(0);
    assert_eq!(changes(&applied), ["add schedule own"]);
    run(&cluster, "config export copy --profile lim").await.exits(0).prints("wrote 1 definition").says("only your own");
    run(&cluster, "config export fleet --prune --profile lim").await.exits(4);
    write(sandbox, "team/schedules/own.yaml", own.replace("1d", "2d"));
    run(&cluster, "config apply team").await.exits(0).says("now has the rights of admin, and had those of lim");
}

#[tokio::test]
async fn an_unchanged_definition_that_has_lost_its_owner_or_its_exception_is_named_and_gets_no_rights_unseen() {
    let cluster = Cluster::start(1).await;
    check_out(&cluster.sandbox, "fleet");
    run(&cluster, "config apply fleet").await.exits(0);
    run(&cluster, "user add olga --role operator --out olga").await.exits(0);
    let lapsed = "policy prod names it in `except`";
    for (kind, file) in [("runbook", "runbooks/restart"), ("schedule", "schedules/nightly"), ("rule", "rules/deploy")] {
        let added = run(&cluster, &format!("{kind} add fleet/{file}.yaml --profile olga")).await.exits(0);
        assert_eq!(added.stderr.contains(lapsed), kind == "runbook", "{added:?}");
    }
    let same = run(&cluster, "config diff fleet").await.exits(0).prints("no changes").says(lapsed);
    same.says("--adopt` has taken it over: runbook restart, schedule nightly, rule deploy");

    run(&cluster, "user revoke olga").await.exits(0);
    let warnings = run(&cluster, "config apply fleet --json").await.exits(0).json()["warnings"].to_string();
    for key in ["runbook restart", "schedule nightly", "rule deploy"] {
        assert!(warnings.contains(&format!("{key}: it cannot start a run")), "{warnings}");
    }
    run(&cluster, "runbook show restart").await.exits(0).prints("user olga is revoked");

    let adopted = run(&cluster, "config apply fleet --adopt").await.exits(0).prints("3 adopted; 3 unchanged");
    adopted.says("rule deploy: not adopted, as it would have your rights in place of olga's");

    write(&cluster.sandbox, "fleet/runbooks/scripts/restart.sh", "echo reloading $1\n");
    run(&cluster, "config diff fleet").await.exits(1).says("will have those of whoever applies it");
    let warnings = run(&cluster, "config apply fleet --json").await.exits(0).json()["warnings"].to_string();
    assert!(warnings.contains("had those of olga") && !warnings.contains(lapsed), "{warnings}");
}

#[tokio::test]
async fn an_export_is_pruned_only_once_it_has_been_adopted() {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("s.yaml", "name: s\nevery: 1d\nworkflow: {hosts: h1, steps: [run: id]}\n");
    run(&cluster, "schedule add s.yaml").await.exits(0);
    run(&cluster, "user add ci --role admin --out ci").await.exits(0);
    run(&cluster, "config export fleet").await.exits(0);
    write(&cluster.sandbox, "empty/schedules/.gitkeep", "");
    assert_no_changes(&cluster, "empty").await;
    run(&cluster, "config apply fleet --adopt --profile ci").await.exits(0).prints("adopted schedule s");
    assert_no_changes(&cluster, "fleet").await;
    assert_eq!(changes(&run(&cluster, "config diff empty --prune --json").await.exits(1)), ["remove schedule s"]);
}

#[tokio::test]
async fn a_folder_that_would_pass_a_limit_changes_nothing() {
    let cluster = Cluster::start(1).await;
    for number in 0..=100 {
        let policy = format!("name: p{number}\nhosts: h1\napprove: {{by: [group/sre]}}\n");
        write(&cluster.sandbox, &format!("fleet/policies/{number}.yaml"), policy);
    }
    for line in ["config diff fleet", "config apply fleet"] {
        run(&cluster, line).await.exits(2).says("would have 101 policies, and the limit is 100");
    }
    assert!(cluster.client.policies().await.unwrap().is_empty());
    remove(&cluster.sandbox, "fleet/policies/0.yaml");
    run(&cluster, "config apply fleet").await.exits(0).prints("100 added");
}
