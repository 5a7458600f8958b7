//! Work over a link with a round trip of 100 ms, against ssh over such a link, and the bytes that a sync sends.

use std::fs;
use std::time::Duration;

use clap::ValueEnum;
use leasehand_tests::harness::{Cluster, binaries};
use leasehand_tests::link::Link;
use leasehand_tests::openssh::OpenSsh;

use crate::bulk::Bulk;
use crate::files::{text, write_new_content};
use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Side, judge, take_turns, time};
use crate::race::{OURS, SSH};

const ROUND_TRIP: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(300);
const STEPS: usize = 30;
const JOBS: usize = 100;
/// Of each step's output, which has 100 bytes to a line.
const LINES: usize = 90;
const LARGE: usize = 100_000_000;

#[derive(clap::Args)]
pub struct Args {
    /// Only these rows
    rows: Vec<Row>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    /// 30 steps with 9 KB of output each
    Steps,
    /// 100 MB of output
    Output,
    /// A 100 MB file
    File,
    /// The bytes that reach a host for a changed file, and for a new program
    Bytes,
    /// `logs` of 100 jobs against `attach`, with the client far
    Logs,
}

pub async fn run(Args { rows }: Args) {
    let mut cluster = Cluster::start(0).await;
    let (link, mut ssh_link) = (cluster.add_far_host("h1", ROUND_TRIP).await, None);
    let way_to = |address: &str| ssh_link.insert(Link::start(address, ROUND_TRIP)).address().to_owned();
    let ssh = OpenSsh::start_behind(&cluster.sandbox, 1, way_to).await;
    cluster.add_host("near", &[]).await;
    let bulk = Bulk { cluster: &cluster, ssh: &ssh, bytes: LARGE, rounds: 3 };
    for row in if rows.is_empty() { Row::value_variants() } else { &rows } {
        match row {
            Row::Steps => steps(&cluster, &ssh).await,
            Row::Output => bulk.output("far: 100 MB of output").await.ratio(SSH, OURS, AtLeast(2.5)),
            Row::File => bulk.file("far: a 100 MB file, against scp").await.ratio(SSH, OURS, AtLeast(2.5)),
            Row::Bytes => bytes(&cluster, &link),
            Row::Logs => logs(&cluster).await,
        }
    }
}

/// Writes a workflow whose every step prints the same lines. Returns its path, and that of those lines.
fn workflow(cluster: &Cluster, host: &str, steps: usize) -> (String, String) {
    let lines = cluster.sandbox.write("lines", text(LINES * 100));
    let steps = format!("  - run: [cat, {lines}]\n").repeat(steps);
    (cluster.sandbox.write("steps.yaml", format!("hosts: {host}\nsteps:\n{steps}")), lines)
}

async fn steps(cluster: &Cluster, ssh: &OpenSsh) {
    let (workflow, lines) = workflow(cluster, "h1", STEPS);
    let calls = format!("seq {STEPS} | xargs -I@ ssh -F {} h1 cat {lines}", ssh.config);
    let sides = vec![
        Side::printing(OURS, cluster.cli(["apply", &workflow]), ".\n", STEPS * LINES),
        Side::printing(SSH, cluster.sandbox.program("sh").args(["-c", &calls]), ".\n", STEPS * LINES),
    ];
    take_turns("far: 30 steps with 9 KB of output each", 3, PAUSE, sides).await.ratio(SSH, OURS, AtLeast(1.8));
}

fn bytes(cluster: &Cluster, link: &Link) {
    let (source, copy) = (cluster.sandbox.work("source"), cluster.sandbox.work("kept"));
    let percent_sent = |content: &[u8]| {
        fs::write(&source, content).unwrap();
        link.take_carried();
        time(cluster.cli(["sync", &source, &format!("h1:{copy}")]).command());
        assert!(fs::read(&copy).unwrap() == content);
        link.take_carried() as f64 * 100.0 / content.len() as f64
    };
    println!("\nbytes on the host's link, in both directions, as a percentage of the file");
    judge(
        "a new program, which is leasehand",
        percent_sent(&fs::read(binaries().join("leasehand")).unwrap()),
        AtMost(55.0),
    );
    let mut content = write_new_content(&source, 50_000_000);
    percent_sent(&content);
    content.splice(1_000_000..1_000_000, [7; 100]);
    judge("50 MB, after 100 bytes are inserted", percent_sent(&content), AtMost(2.0));
}

async fn logs(cluster: &Cluster) {
    time(cluster.cli(["apply", &workflow(cluster, "near", JOBS).0]).command());
    let run = cluster.client.run("last").await.unwrap().id.to_string();
    let settings = &format!("{}/profile.toml", cluster.profile());
    let near = fs::read_to_string(settings).unwrap();
    let side = |verb| {
        let link = Link::start(&cluster.addresses[0], ROUND_TRIP);
        let command = cluster.cli([verb, run.as_str()]);
        let far = near.replace(&cluster.addresses[0], link.address());
        Side::new(verb, move || {
            // A client remembers the address that the controller names, and would take that shorter way the next time.
            fs::write(settings, &far).unwrap();
            let (spent, printed) = time(command.command());
            assert!(
                printed.matches(".\n").count() == JOBS * LINES && link.take_carried() > (JOBS * LINES * 100) as u64
            );
            async move { spent }
        })
    };
    let sides = vec![side("logs"), side("attach")];
    take_turns("the output of 100 jobs, with the client far", 5, PAUSE, sides).await.ratio(
        "logs",
        "attach",
        AtMost(1.5),
    );
    fs::write(settings, near).unwrap();
}
