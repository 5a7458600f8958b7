//! Whoever may start one runbook can run nothing else.

use std::path::Path;

use leasehand_client::{RunFilter, RunState, Step};
use leasehand_tests::harness::{Cluster, GATE};
use leasehand_transport::{Credentials, Trust};

use super::define;
use crate::access::{dial, is_refusal, probe, rpcs};
use crate::users::{add, by};

/// The calls that a viewer may make, besides those that only read. Each is tried below on what is not the caller's.
/// `LogOut` names nothing, and so can end only the caller's own login.
const OPEN_CALLS: [&str; 8] =
    ["StartRunbook", "PlanRunbook", "Cancel", "Retry", "RollBack", "Decide", "RequireFeatures", "LogOut"];
const READING: [&str; 7] = ["List", "Get", "Read", "Follow", "Explain", "Review", "WhoAmI"];

#[tokio::test]
async fn a_caller_of_one_runbook_tries_every_other_verb_and_call_and_nothing_else_runs() {
    let cluster = Cluster::start(2).await;
    let (log, mark) = (cluster.sandbox.work("log"), cluster.sandbox.work("mark"));
    let runbook = |name: &str, caller: &str, command: &str| {
        format!("{{name: {name}, callers: [{caller}], workflow: {{hosts: h1, steps: [{{shell: '{command}'}}]}}}}")
    };
    for command in [format!("touch {mark}"), format!("echo $LEASEHAND_HOST >> {log}")] {
        define(&cluster, "runbook", &runbook("mine", "group/callers", &command)).await;
    }
    define(&cluster, "runbook", &runbook("other", "user/ann", &format!("test -e {log} && touch {mark}"))).await;
    let workflow = format!("{{hosts: h1, steps: [{{run: [touch, {mark}]}}]}}");
    define(&cluster, "schedule", &format!("{{name: s, cron: '0 0 29 2 *', workflow: {workflow}}}")).await;
    define(&cluster, "rule", &format!("{{name: r, match: go, workflow: {workflow}}}")).await;
    define(&cluster, "policy", "{name: p, hosts: h2, approve: {by: [user/ann]}}").await;
    let failed = cluster.execute("h1", Step::shell(format!("test -e {log} && touch {mark}"))).await.run().id;
    let of_other =
        cluster.cli(["start", "other", "--json"]).run().await.exits(1).json()["id"].as_str().unwrap().to_owned();
    let live = cluster.submit("h1", cluster.shell(GATE)).await;
    let gated = cluster.submit("h2", Step::exec(["touch", &mark])).await;

    let file = |name: &str, text: &str| cluster.sandbox.write(name, text);
    let (apply, out) = (file("w.yaml", &workflow), cluster.sandbox.work("out"));
    let denied = [
        format!("run h1 -- touch {mark}"),
        format!("apply {apply}"),
        format!("sync {apply} h1:{mark}"),
        format!("fetch h1:{apply} {out}"),
        "start other".into(),
        "start other --plan".into(),
        "start mine --version 1".into(),
        "start mine --override please".into(),
        format!("retry {failed}"),
        format!("retry {of_other}"),
        format!("rollback {failed}"),
        format!("cancel {live}"),
        "cancel --state running".into(),
        format!("pause {live}"),
        format!("approve {gated} --yes"),
        format!("reject {gated}"),
        format!("output delete {failed}"),
        "emit go".into(),
        format!("runbook add {}", file("b.yaml", &runbook("mine", "group/callers", &format!("touch {mark}")))),
        "runbook remove mine".into(),
        format!("schedule add {}", file("s.yaml", "{name: t, every: 1s, runbook: mine}")),
        "schedule run s".into(),
        "schedule remove s".into(),
        format!("rule add {}", file("r.yaml", "{name: t, match: go, runbook: mine}")),
        "rule pause r".into(),
        format!("policy add {}", file("p.yaml", "{name: p, hosts: h2, approve: {by: [group/callers]}}")),
        "policy remove p".into(),
        "host label h2 a=b".into(),
        "token create".into(),
        "user add eve --role admin --no-profile".into(),
        format!("user rekey admin --out {out}"),
        "secret list".into(),
        "budget set b --hosts all --max-out 1".into(),
        format!("backup {out}/backup"),
        "audit".into(),
    ];
    for (name, flags) in [("vic", "--role viewer"), ("bob", "--role viewer --own-runs")] {
        let profile = add(&cluster, name, &format!("{flags} --groups callers")).await;
        by(&cluster, &profile, "start mine --hosts all").run().await.exits(0);
        by(&cluster, &profile, "start mine --hosts h2").run().await.exits(2);
        by(&cluster, &profile, "start mine --input hosts=h2").run().await.exits(2).says("hosts");
        by(&cluster, &profile, &format!("ssh h1 touch {mark}")).run().await.exits(255).says("viewer");
        for line in &denied {
            by(&cluster, &profile, line).run().await.exits(4).says(&format!("user {name}"));
        }
        let channel = dial(&cluster, Trust::Mutual(&Credentials::load(Path::new(&profile)).unwrap())).await;
        for (path, _) in rpcs().iter().filter(|(_, meant_for)| meant_for.is_some()) {
            let method = path.rsplit('/').next().unwrap();
            let is_open = OPEN_CALLS.contains(&method) || READING.iter().any(|verb| method.starts_with(verb));
            assert!(is_refusal(probe(&channel, path).await) || is_open, "{path} is open to {name}");
        }
        let sees_others = by(&cluster, &profile, "runs").run().await.exits(0).stdout.contains(&live.to_string());
        assert_eq!(sees_others, name == "vic");
    }

    let runs = cluster.client.runs(RunFilter::default(), 0).await.unwrap();
    let ran = Vec::from_iter(runs.iter().rev().map(|run| (run.user.as_str(), run.state)));
    let admins =
        [RunState::Failed, RunState::Failed, RunState::Running, RunState::Pending].map(|state| ("admin", state));
    assert_eq!(ran, [&admins[..], &[("vic", RunState::Succeeded), ("bob", RunState::Succeeded)]].concat());
    assert_eq!(cluster.sandbox.read("log"), "h1\nh1\n");
    assert!(!Path::new(&mark).exists());
}
