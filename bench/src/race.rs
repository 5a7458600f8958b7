//! The same work through Leasehand and its peers, in turns, with every result checked.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use futures::{StreamExt, stream};
use leasehand_client::{RunState, Step};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, Launch, Sandbox, procfs};
use leasehand_tests::openssh::OpenSsh;

use crate::bulk::Bulk;
use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{Medians, Side, Target, judge, mebibytes, take_turns, time};
use crate::peers::{Nomad, Salt, ansible};
use crate::python::Python;

const HOSTS: usize = 50;
const STEPS: usize = 100;
const JOBS: usize = 500;
/// sshd allows ten sessions on a connection.
const IN_FLIGHT: (usize, usize) = (8, 32);
const LARGE: usize = 200_000_000;
const FILES: usize = 10_000;

pub const OURS: &str = "leasehand";
const ON_ETCD: &str = "on etcd";
pub const SSH: &str = "ssh";
const SHORT_PAUSE: Duration = Duration::from_millis(20);
pub const LONG_PAUSE: Duration = Duration::from_millis(300);
/// By then an agent has let its supervisors go.
const UNTIL_IDLE: Duration = Duration::from_millis(3500);

#[derive(clap::Args)]
pub struct Args {
    /// Only these rows
    rows: Vec<Row>,
    /// What to compare with, besides OpenSSH
    #[arg(long, value_delimiter = ',', default_value = "salt,etcd")]
    with: Vec<Peer>,
    /// Draw the ratios against ssh in this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Row {
    Idle,
    Command,
    Cold,
    Sdk,
    Python,
    Hosts,
    Steps,
    User,
    Jobs,
    Output,
    File,
    Tree,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Peer {
    /// OpenSSH alone
    Ssh,
    Salt,
    Ansible,
    Nomad,
    /// Leasehand on three controllers and three etcd members
    Etcd,
}

struct Field {
    sandbox: Sandbox,
    /// On the embedded store first.
    clusters: Vec<(&'static str, Cluster)>,
    ssh: OpenSsh,
    salt: Option<Salt>,
    nomad: Option<Nomad>,
    ansible: bool,
}

pub async fn run(Args { rows, with, chart }: Args) {
    let rows = if rows.is_empty() { Row::value_variants().to_vec() } else { rows };
    let (sandbox, hosts) = (Sandbox::create(), if rows.contains(&Row::Hosts) { HOSTS } else { 1 });
    let mut clusters = vec![(OURS, Cluster::start(hosts).await)];
    let etcd = if with.contains(&Peer::Etcd) { Some(EtcdCluster::start(3).await) } else { None };
    if let Some(etcd) = &etcd {
        clusters.push((ON_ETCD, Cluster::builder().etcd(etcd.endpoints(), 3).hosts(hosts).start().await));
    }
    let field = Field {
        ssh: OpenSsh::start(&sandbox, hosts).await,
        salt: if with.contains(&Peer::Salt) { Some(Salt::start(&sandbox, STEPS).await) } else { None },
        nomad: if with.contains(&Peer::Nomad) { Some(Nomad::start(&sandbox).await) } else { None },
        ansible: with.contains(&Peer::Ansible),
        clusters,
        sandbox,
    };
    let mut bars = Vec::new();
    for row in rows {
        // The least that ssh's time divided by ours should be, and Salt's.
        let (medians, ssh, salt) = match row {
            Row::Idle => {
                field.idle().await;
                continue;
            }
            Row::Python => {
                field.python().await;
                continue;
            }
            Row::Command => (field.command().await, 1.1, 50.0),
            Row::Cold => (field.cold().await, 1.0, 0.0),
            Row::Sdk => (field.sdk().await, 2.0, 0.0),
            Row::Hosts => (field.hosts().await, 4.5, 0.0),
            Row::Steps => (field.steps().await, 4.0, 3.0),
            Row::User => (field.user().await, 3.0, 0.0),
            Row::Jobs => (field.jobs().await, 5.0, 0.0),
            Row::Output => (field.bulk().output("200 MB of output").await, 0.8, 0.0),
            Row::File => (field.bulk().file("a 200 MB file, against scp").await, 0.8, 0.0),
            Row::Tree => (field.tree().await, 1.2, 0.0),
        };
        for (peer, target) in
            [(SSH, AtLeast(ssh)), ("salt", AtLeast(salt)), ("ansible", Target::None), ("nomad", Target::None)]
        {
            medians.ratio(peer, OURS, target);
        }
        medians.ratio(ON_ETCD, OURS, AtMost(2.0));
        medians.ratio("bare spawns", OURS, Target::None);
        medians.ratio("rsync -c", OURS, Target::None);
        bars.extend(medians.of(SSH).zip(medians.of(OURS)).map(|(ssh, ours)| (medians.title, ssh / ours)));
    }
    if let Some(path) = chart {
        fs::write(path, crate::chart::draw(&bars)).unwrap();
    }
}

impl Field {
    async fn idle(&self) {
        let cluster = &self.clusters[0].1;
        cluster.execute("h1", Step::exec(["/bin/true"])).await;
        tokio::time::sleep(UNTIL_IDLE).await;
        assert!(cluster.agents[0].descendants().is_empty());
        println!("\nan idle agent, after one job");
        let ours = mebibytes(procfs::memory(cluster.agents[0].pid()).unwrap());
        judge("RSS in MiB", ours, AtMost(11.0));
        if let Some(salt) = &self.salt {
            let (first, all) = (salt.minion.pid(), self.sandbox.processes());
            let descends =
                |pid: &u32| std::iter::successors(Some(*pid), |pid| procfs::parent(*pid)).any(|pid| pid == first);
            let minion = mebibytes(all.into_iter().filter(descends).filter_map(procfs::memory).sum());
            judge("Salt's minion, in MiB", minion, Target::None);
            judge("salt / leasehand", minion / ours, AtLeast(10.0));
        }
    }

    async fn command(&self) -> Medians {
        let mut sides = self.ours(&["run", "h1", "--", "/bin/true"], ": 1 succeeded", 1);
        sides.push(Side::printing(SSH, self.ssh_true(), "\n", 0));
        let salt =
            |salt: &Salt| Side::printing("salt", salt.call(["cmd.retcode", "/bin/true", "--out", "txt"]), "h1: 0", 1);
        sides.extend(self.salt.as_ref().map(|it| salt(it).at_most(9)));
        sides.extend(
            self.nomad.as_ref().map(|nomad| Side::printing("nomad", nomad.command(), "complete", 1).at_most(5)),
        );
        sides.extend(self.ansible(1, 1, 5));
        take_turns("one command, from the CLI", 101, SHORT_PAUSE, sides).await
    }

    async fn cold(&self) -> Medians {
        let ours = self.ours(&["run", "h1", "--", "/bin/true"], ": 1 succeeded", 1).swap_remove(0);
        let sides = vec![ours, Side::printing(SSH, self.ssh_true(), "\n", 0)];
        take_turns("the same, after a pause", 11, UNTIL_IDLE, sides).await
    }

    async fn sdk(&self) -> Medians {
        let mut sides = self.through_sdk(1);
        sides.push(Side::printing(SSH, self.ssh_true(), "\n", 0));
        take_turns("one command, through the SDK", 101, SHORT_PAUSE, sides).await
    }

    async fn python(&self) {
        let python = Python::start(&self.clusters[0].1);
        let sides = vec![self.through_sdk(1).swap_remove(0), Side::new("python", || async { python.command() })];
        take_turns("one command, from Python", 201, SHORT_PAUSE, sides).await.ratio("python", OURS, AtMost(1.5));
        judge("importing the package, in ms", python.import_time().as_secs_f64() * 1e3, AtMost(50.0));
    }

    async fn hosts(&self) -> Medians {
        let mut sides = self.ours(&["run", "all", "--", "/bin/true"], ": 50 succeeded", 1);
        sides.push(self.many_ssh(HOSTS, HOSTS, "h@"));
        sides.extend(self.ansible(HOSTS, 1, 1));
        take_turns("one command on 50 hosts", 15, LONG_PAUSE, sides).await
    }

    async fn steps(&self) -> Medians {
        let mut sides = self.in_a_row("{run: [/bin/true]}");
        sides.extend(
            self.salt.as_ref().map(|salt| {
                Side::printing("salt", salt.call(["state.apply", "steps"]), "Result: True", STEPS).at_most(5)
            }),
        );
        sides.extend(self.ansible(1, STEPS, 1));
        take_turns("a workflow of 100 steps", 9, LONG_PAUSE, sides).await
    }

    async fn user(&self) -> Medians {
        take_turns("the same, as another user", 9, LONG_PAUSE, self.in_a_row("{run: [/bin/true], user: nobody}")).await
    }

    async fn jobs(&self) -> Medians {
        let mut sides = self.through_sdk(JOBS);
        sides.push(self.many_ssh(JOBS, IN_FLIGHT.0, "h1").at_most(5));
        sides.push(Side::new("bare spawns", || async {
            let (began, threads) = (Instant::now(), 2 * std::thread::available_parallelism().unwrap().get());
            let share = |thread| {
                (thread..JOBS)
                    .step_by(threads)
                    .all(|_| Command::new("/bin/true").env_clear().status().unwrap().success())
            };
            std::thread::scope(|scope| (0..threads).for_each(|thread| _ = scope.spawn(move || assert!(share(thread)))));
            began.elapsed()
        }));
        take_turns("500 tiny jobs, each a run of its own", 9, LONG_PAUSE, sides).await
    }

    fn bulk(&self) -> Bulk<'_> {
        Bulk { cluster: &self.clusters[0].1, ssh: &self.ssh, bytes: LARGE, rounds: 5 }
    }

    async fn tree(&self) -> Medians {
        let [source, synced, rsynced] = ["tree", "synced", "rsynced"].map(|name| self.sandbox.work(name));
        for number in 0..FILES {
            fs::create_dir_all(format!("{source}/{}", number % 100)).unwrap();
            fs::write(format!("{source}/{}/{number}", number % 100), format!("{number:05}").repeat(4_000)).unwrap();
        }
        let ours = self.clusters[0].1.cli(["sync", &source, &format!("h1:{synced}")]);
        let rsync = self.sandbox.program("rsync").args(["-ai", "-e", &format!("ssh -F {}", self.ssh.config)]);
        let rsync = rsync.args([format!("{source}/"), format!("h1:{rsynced}/")]);
        for (first, copy) in [(&ours, &synced), (&rsync, &rsynced)] {
            time(first.command());
            self.sandbox.program("diff").args(["-r", &source, copy]).run().await.exits(0);
        }
        rustix::fs::syncfs(File::open(&source).unwrap()).unwrap();
        let by_content = Side::printing("rsync -c", rsync.clone().args(["--checksum"]), "\n", 0).at_most(3);
        let sides = vec![Side::printing(OURS, ours, "unchanged", 1), Side::printing(SSH, rsync, "\n", 0), by_content];
        take_turns("10,000 unchanged files of 200 MB, against rsync", 15, LONG_PAUSE, sides).await
    }

    fn ours(&self, words: &[&str], text: &'static str, count: usize) -> Vec<Side<'_>> {
        self.clusters.iter().map(|(name, cluster)| Side::printing(name, cluster.cli(words), text, count)).collect()
    }

    fn in_a_row(&self, step: &str) -> Vec<Side<'_>> {
        let steps = format!("  - {step}\n").repeat(STEPS);
        let workflow = self.sandbox.write("steps.yaml", format!("hosts: h1\nsteps:\n{steps}"));
        let mut sides = self.ours(&["apply", &workflow], ": 100 succeeded", 1);
        sides.push(self.many_ssh(STEPS, 1, "h1"));
        sides
    }

    fn through_sdk(&self, runs: usize) -> Vec<Side<'_>> {
        let once = async move |cluster: &Cluster| {
            let began = Instant::now();
            let each = async |_| {
                assert_eq!(cluster.execute("h1", Step::exec(["/bin/true"])).await.run().state, RunState::Succeeded)
            };
            stream::iter(0..runs).for_each_concurrent(IN_FLIGHT.1, each).await;
            began.elapsed()
        };
        self.clusters
            .iter()
            .map(|(name, cluster)| Side::new(name, move || async move { once(cluster).await }))
            .collect()
    }

    fn ssh_true(&self) -> Launch {
        self.sandbox.program("ssh").args(["-F", &self.ssh.config, "h1", "/bin/true"])
    }

    /// `@` in the host stands for the call's number. xargs fails if any call does.
    fn many_ssh(&self, calls: usize, at_once: usize, host: &str) -> Side<'_> {
        let line = format!("seq {calls} | xargs -P{at_once} -I@ ssh -F {} {host} /bin/true", self.ssh.config);
        Side::printing(SSH, self.sandbox.program("sh").args(["-c", &line]), "\n", 0)
    }

    fn ansible(&self, hosts: usize, steps: usize, rounds: usize) -> Option<Side<'_>> {
        let launch = self.ansible.then(|| ansible(&self.sandbox, &self.ssh.config, hosts, steps))?;
        Some(Side::printing("ansible", launch, "changed: [", hosts * steps).at_most(rounds))
    }
}
