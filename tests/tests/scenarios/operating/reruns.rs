//! `retry --resume` and `rollback`.

use leasehand_tests::harness::Cluster;
use serde_json::json;

use super::{admin, apply, each, shown};
use crate::users::{add, by};

/// The restart fails until the file `fixed` exists, and the configuration changes only the first time.
const RESTART: &str = r#"
hosts: h1
cwd: WORK
steps:
  - {id: conf, shell: 'test -e conf && echo changed=false >> "$LEASEHAND_OUTPUT"; touch conf; echo conf >> log'}
  - {id: restart, when: steps.conf.changed, shell: 'echo restart >> log; test -e fixed'}
"#;

const RELEASE: &str = r#"
cwd: WORK
stages:
  - id: db
    hosts: h1
    steps: [{id: migrate, shell: 'echo was=7 >> "$LEASEHAND_OUTPUT"'}]
    rollback: [{shell: 'echo "db $WAS" >> undone', env: {WAS: "{{ steps.migrate.outputs.was }}"}}]
  - id: web
    hosts: all
    batch: 1
    steps: [{id: switch, shell: 'test ! -e bad-$LEASEHAND_HOST'}]
    rollback: [{id: back, shell: 'test ! -e stuck-$LEASEHAND_HOST && echo web $LEASEHAND_HOST >> undone'}]
"#;

#[tokio::test]
async fn a_plain_retry_warns_of_the_failed_step_that_it_may_skip_and_a_resume_runs_it() {
    let cluster = Cluster::start(1).await;
    let failed = apply(&cluster, RESTART).args(["--json"]).run().await.exits(1).json();
    let failed = failed["id"].as_str().unwrap();
    cluster.sandbox.write("fixed", "");
    cluster.cli(["retry", failed]).run().await.exits(0).says("warning:").says("--resume");
    assert_eq!(cluster.sandbox.read("log"), "conf\nrestart\nconf\n");
    let resumed = cluster.cli(["retry", failed, "--resume", "--json"]).run().await.exits(0);
    assert_eq!((&resumed.json()["resumes"], resumed.stderr.contains("warning")), (&json!(failed), false));
    assert_eq!(cluster.sandbox.read("log"), "conf\nrestart\nconf\nrestart\n");
    cluster.cli(["rollback", failed]).run().await.exits(2).says("rollback");
}

#[tokio::test]
async fn a_release_is_rolled_back_by_stage_or_whole_by_those_who_could_have_submitted_it() {
    let cluster = Cluster::start(2).await;
    let release = apply(&cluster, RELEASE).args(["--json"]).run().await.exits(0).json();
    let run = release["id"].as_str().unwrap();
    let (viewer, limited) =
        (add(&cluster, "vic", "--role viewer").await, add(&cluster, "ann", "--role operator --hosts h1").await);
    for line in [format!("rollback {run}"), format!("rollback {run} --stage db"), format!("retry {run} --resume")] {
        by(&cluster, &viewer, &line).run().await.exits(4);
        by(&cluster, &limited, &line).run().await.exits(4);
    }
    cluster.cli(["rollback", run, "--stage", "wbe"]).run().await.exits(2).says("wbe");
    assert_eq!(cluster.sandbox.read("undone"), "");

    let web = cluster.cli(["rollback", run, "--stage", "web", "--json"]).run().await.exits(0);
    assert_eq!((&web.json()["rolls_back"], cluster.sandbox.read("undone")), (&json!(run), "web h2\nweb h1\n".into()));
    web.says("rolled back in stage web: h1, h2");
    cluster.cli(["rollback", run]).run().await.exits(0);
    assert_eq!(cluster.sandbox.read("undone"), "web h2\nweb h1\ndb 7\n");
    let trail = admin(&cluster, "audit --user admin").run().await.exits(0).stdout;
    assert_eq!(trail.matches(&format!("(rolls back run {run})")).count(), 2, "{trail}");
}

#[tokio::test]
async fn the_summary_names_the_hosts_that_were_not_rolled_back_and_its_commands_work() {
    let cluster = Cluster::start(3).await;
    let causes = ["bad-h2", "stuck-h2"].map(|name| cluster.sandbox.write(name, ""));
    let failed = apply(&cluster, RELEASE).run().await.exits(1);
    let run = shown(&cluster, "last").await;
    let expected = json!({"running": false, "rolled_back": 1, "not_rolled_back": 1, "not_rolled_back_hosts": ["h2"]});
    assert_eq!((&run["rollback"], &run["stages"][1]["rollback"]), (&expected, &expected));
    assert!(each(&run["jobs"], "phase").contains(&"rollback"));
    let failed = failed.says("rolling back stage web").says("\nrolled back in stage web: h1\n");
    assert!(failed.stderr.contains("NOT ROLLED BACK in stage web: h2\n"), "{failed:?}");
    assert!(admin(&cluster, "show last").run().await.exits(0).stdout.contains("NOT ROLLED BACK in stage web: h2\n"));

    causes.iter().for_each(|file| std::fs::remove_file(file).unwrap());
    let advice = Vec::from_iter(failed.stderr.lines().filter_map(|line| Some(line.split_once(": leasehand ")?.1)));
    let id = run["id"].as_str().unwrap();
    assert_eq!(advice, [format!("retry {id} --resume"), format!("rollback {id}")]);
    admin(&cluster, advice[1]).run().await.exits(0);
    assert_eq!(cluster.sandbox.read("undone"), "web h1\nweb h2\ndb 7\n");
    let resumed = admin(&cluster, advice[0]).args(["--json"]).run().await.exits(0).json();
    assert_eq!(each(&resumed["stages"], "state"), ["succeeded"; 2]);
}
