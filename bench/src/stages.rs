//! Measures what stages and artifacts cost, each against the plain way to do the same work.

use std::fs;
use std::time::Duration;

use clap::ValueEnum;
use leasehand_tests::harness::{Cluster, Launch};

use crate::files::{take, write_new_content};
use crate::measure::Target::AtMost;
use crate::measure::{Side, take_turns, time};

const STEPS: usize = 100;
const HOSTS: usize = 10;
const FILE_BYTES: usize = 200_000_000;
const PAUSE: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Args {
    /// Only these rows
    rows: Vec<Row>,
    /// Divide the file's size and the number of rounds by this, to try the benchmark itself
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=100))]
    shrink: u8,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    /// 100 stages of one step, against 100 steps
    Stages,
    /// An artifact of 200 MB to ten hosts, against a sync
    Artifact,
}

pub async fn run(Args { rows, shrink }: Args) {
    let shrunk = |full: usize| full.div_ceil(shrink.into());
    for row in if rows.is_empty() { Row::value_variants() } else { &rows } {
        match row {
            Row::Stages => stages(shrunk(15)).await,
            Row::Artifact => artifact(shrunk(9), shrunk(FILE_BYTES)).await,
        }
    }
}

async fn stages(rounds: usize) {
    let cluster = Cluster::start(1).await;
    let side = |name, item: &str| {
        let workflow = format!("hosts: h1\n{name}:\n{}", format!("  - {item}\n").repeat(STEPS));
        let file = cluster.sandbox.write(&format!("{name}.yaml"), workflow);
        Side::printing(name, cluster.cli(["apply", &file]), ": 100 succeeded", 1)
    };
    let sides = vec![side("stages", "{steps: [{run: [/bin/true]}]}"), side("steps", "{run: [/bin/true]}")];
    take_turns("100 stages of one step", rounds, PAUSE, sides).await.ratio("stages", "steps", AtMost(1.5));
}

async fn artifact(rounds: usize, bytes: usize) {
    let mut cluster = Cluster::start(0).await;
    cluster.add_host("builder", &[]).await;
    // The hosts share one disk, so each has a mount namespace in which the one destination is a directory of its own.
    let dest = cluster.sandbox.work("dest");
    fs::create_dir(&dest).unwrap();
    let dirs: &Vec<_> = &(1..=HOSTS).map(|number| cluster.sandbox.work(&format!("h{number}"))).collect();
    for (number, dir) in (1..).zip(dirs) {
        fs::create_dir(dir).unwrap();
        let (name, mount) = (format!("h{number}"), format!(r#"mount --bind {dir} {dest} && exec "$@""#));
        let agent = cluster.agent(&name, &cluster.token(&[]).await);
        cluster.start_agent(&name, agent.through(["unshare", "--mount", "sh", "-c", &mount, "sh"])).await;
    }
    let source = &cluster.sandbox.work("file");
    let side = |name, launch: Launch| {
        Side::new(name, move || {
            let content = write_new_content(source, bytes);
            let spent = time(launch.command()).0;
            dirs.iter().for_each(|dir| assert!(take(&format!("{dir}/file")) == content));
            async move { spent }
        })
    };
    let workflow = format!(
        "stages:
  - {{hosts: builder, steps: [{{save: {{name: file, src: {source}}}}}]}}
  - {{hosts: h*, steps: [{{sync: {{artifact: file, dest: {dest}}}}}]}}\n"
    );
    let apply = cluster.cli(["apply", &cluster.sandbox.write("artifact.yaml", workflow)]);
    let sides = vec![side("artifact", apply), side("sync", cluster.cli(["sync", source, &format!("h*:{dest}")]))];
    take_turns("a 200 MB file to ten hosts", rounds, PAUSE, sides).await.ratio("artifact", "sync", AtMost(1.0));
}
