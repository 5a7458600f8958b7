//! A burst of events against three rules, with the leader killed midway.
//!
//! `LEASEHAND_EVENTS=5000` runs it at full size, which takes minutes in a debug build.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use leasehand_client::{Client, Content, Emission, EventKind, Rule, RunState, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for};
use serde_json::{Value, json};

/// How many controllers, etcd members and hosts there are.
const SIZE: usize = 3;
const EVENTS: u64 = 300;
const RULES: [&str; 3] = ["first", "second", "third"];
const CONCURRENCY: u32 = 16;

/// Each way in for text, then the run's id. One append of a short line is atomic.
/// A job first waits for as long as the test holds a lock on the file that has its rule's name.
const JOB: &str = r#"flock --shared "$0" true; IFS= read -r data; [ "$1" = "$TEXT" ] || exit 9
printf '%s %s %s %s\n' "$LEASEHAND_RUN" "$0" "$(printf %s "$1" | od -An -v -tx1 | tr -d ' \n')" "$data" >> ran"#;

#[tokio::test]
async fn a_burst_makes_exactly_one_run_for_each_event_and_rule_though_the_leader_is_killed() {
    let count = std::env::var("LEASEHAND_EVENTS").map_or(EVENTS, |text| text.parse().expect("a number of events"));
    let etcd = EtcdCluster::start(SIZE).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), SIZE).hosts(SIZE).start().await;
    let client = Client::builder().profile(cluster.profile()).patience(Duration::from_secs(60));
    let client = client.connect().await.unwrap();
    for (index, name) in RULES.into_iter().enumerate() {
        client.put_rule(rule(&cluster, name, index)).await.unwrap();
    }

    // The leader must die with runs under way and a backlog. Rules that keep up with the events have neither, so
    // the first rule's jobs are held until then. The other two run freely, and may be in the middle of a reaction.
    let hold = File::create(cluster.sandbox.work(RULES[0])).unwrap();
    hold.lock().unwrap();
    let (began, early) = (Instant::now(), count * 3 / 4);
    let emit = |number| client.emit(Emission::new("syslog/device").data(data(number)));
    stream::iter(0..early).map(emit).buffer_unordered(32).try_collect::<Vec<_>>().await.unwrap();
    wait_for_progress(&client, |started, _| started >= count).await;
    wait_for("the held rule to have all its live runs, and a backlog", async || {
        let held = client.rule(RULES[0]).await.unwrap();
        (held.live_runs == CONCURRENCY && held.backlog > 0).then_some(())
    })
    .await;

    // When the first of the remaining events is acknowledged, others are on their way.
    let leader = cluster.leader().await;
    let mut remaining = stream::iter(early..count).map(emit).buffer_unordered(32);
    remaining.try_next().await.unwrap();
    cluster.controllers[leader].kill();
    hold.unlock().unwrap();
    remaining.try_collect::<Vec<_>>().await.unwrap();
    wait_for_progress(&client, |_, busy| !busy).await;
    eprintln!("{count} events made their runs in {:.1?}", began.elapsed());

    let (mut log, mut emitted, mut submitted, mut ended) = (client.events(0, "", false), 0, 0, BTreeMap::new());
    while let Some(event) = log.next().await.transpose().unwrap() {
        match (event.kind, event.run) {
            (EventKind::Emitted, _) => emitted += 1,
            (EventKind::RunSubmitted, _) => submitted += 1,
            (EventKind::RunFinished, Some(run)) => assert!(ended.insert(run.id.to_string(), run).is_none()),
            _ => {}
        }
    }
    assert_eq!((emitted, submitted, ended.len() as u64), (count, 3 * count, 3 * count));
    let mut pairs = Vec::new();
    for line in cluster.sandbox.read("ran").lines() {
        let [id, rule, argument, stdin] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let run = ended.remove(id).unwrap_or_else(|| panic!("{id} ran twice"));
        let number = run.name.parse().unwrap();
        let hex: String = text(number).bytes().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!((run.state, &*run.rule, argument), (RunState::Succeeded, rule, &*hex));
        assert_eq!(serde_json::from_str::<Value>(stdin).unwrap(), data(number));
        pairs.push((number, run.rule));
    }
    assert!(ended.is_empty(), "{} runs never ran, such as {:?}", ended.len(), ended.first_key_value());
    pairs.sort();
    assert!(pairs.into_iter().eq((0..count).flat_map(|number| RULES.map(|rule| (number, rule.to_owned())))));
    assert_eq!(cluster.sandbox.read("injected"), "");
}

fn rule(cluster: &Cluster, name: &str, index: usize) -> Rule {
    let mut step = Step::exec(["sh", "-c", JOB, name, "{{ event.data.text }}"]);
    step.env.insert("TEXT".into(), "{{ event.data.text }}".into());
    (step.cwd, step.stdin) = (cluster.sandbox.work(""), Some(Content::Inline("{{ event.data | tojson }}\n".into())));
    let mut rule = Rule::default();
    (rule.name, rule.tag, rule.concurrency) = (name.into(), "syslog/*".into(), Some(CONCURRENCY));
    rule.workflow = Workflow::new(format!("h{}", index + 1), step);
    rule.workflow.name = "{{ event.data.number }}".into();
    rule
}

fn data(number: u64) -> Value {
    json!({"number": number, "text": text(number)})
}

fn text(number: u64) -> String {
    format!(
        "{number} \"q\" 'q' \\ \n\r {{{{ 7 * 7 }}}} {{% if %}} $(echo 1 > injected) `echo 1 > injected`; ${{HOME}} é\n"
    )
}

/// `done` is told how many runs have started, and whether any work is left. Only a standstill is given up on.
async fn wait_for_progress(client: &Client, done: impl Fn(u64, bool) -> bool) {
    let mut seen = 0;
    let mut advance = async || {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let rules = client.rules().await.unwrap();
        assert!(rules.iter().all(|status| status.failed == 0), "{rules:?}");
        let started = rules.iter().map(|status| status.started).sum();
        let busy = rules.iter().any(|status| status.backlog > 0 || status.backlog_capped || status.live_runs > 0);
        let (done, moved) = (done(started, busy), std::mem::replace(&mut seen, started) < started);
        (done || moved).then_some(done)
    };
    while !wait_for("the rules to start more runs", &mut advance).await {}
}
