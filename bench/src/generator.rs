//! Simulated agents in processes of their own, for a fleet with more connections than one process may have open.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use leasehand_tests::harness::{Cluster, Process};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::fleet::{self, Cue, Fleet};

/// Under a limit of 20,000 open files, with room for hosts that dial several controllers at once.
const HOSTS_EACH: usize = 10_000;
const ENROLLED: &str = "enrolled";

#[derive(clap::Args)]
pub struct Args {
    first: usize,
    end: usize,
    token: String,
    controllers: Vec<String>,
}

/// Hosts that share the label `group`. Dropping it closes every connection.
pub struct Group(Vec<Process>);

impl Group {
    pub async fn start(cluster: &Cluster, numbers: Range<usize>, group: &str) -> Group {
        let (token, mut processes) = (fleet::token(cluster, group).await, Vec::new());
        for first in numbers.clone().step_by(HOSTS_EACH) {
            let bounds = [first, numbers.end.min(first + HOSTS_EACH)].map(|number| number.to_string());
            let launch = cluster.sandbox.program(std::env::current_exe().unwrap());
            let process = launch.args(["generator"]).args(bounds).args([&token]).args(&cluster.addresses).spawn();
            while !process.stdout().contains(ENROLLED) {
                assert!(!process.has_exited(), "a generator has failed: {}", process.stderr());
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            processes.push(process);
        }
        Group(processes)
    }

    pub fn cue(&mut self, cue: Cue) {
        self.0.iter_mut().for_each(|process| process.send(format!("{cue:?}\n").as_bytes()));
    }
}

/// One such process. Each line of its input is a cue for all its hosts.
pub async fn run(Args { first, end, token, controllers }: Args) {
    let mut fleet = Fleet::default();
    fleet.enrol((first..end).map(name), token.parse().unwrap(), &controllers).await;
    println!("{ENROLLED}");
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        fleet.cue(0..end - first, Cue::from_str(&line, true).unwrap());
    }
}

/// Forty characters, of which eight are as good as random.
fn name(number: usize) -> String {
    let (role, region) = (["web", "api", "sql", "job"][number % 4], ["eu-west", "us-east", "ap-east"][number % 3]);
    format!("{role}-{:08x}.{region}-{}.prod1.example.net", (number as u32).wrapping_mul(0x9e37_79b1), number % 5)
}
