//! Large output and a large file from or to the host `h1`, through Leasehand and through OpenSSH.

use std::fs::{self, File};

use leasehand_tests::harness::{Cluster, Launch};
use leasehand_tests::openssh::OpenSsh;

use crate::files::{take, text, write_new_content};
use crate::measure::{Medians, Side, take_turns, time};
use crate::race::{LONG_PAUSE, OURS, SSH};

pub struct Bulk<'a> {
    pub cluster: &'a Cluster,
    pub ssh: &'a OpenSsh,
    pub bytes: usize,
    pub rounds: usize,
}

impl Bulk<'_> {
    pub async fn output(&self, title: &'static str) -> Medians {
        let (source, copy) = (self.cluster.sandbox.work("text"), &self.cluster.sandbox.work("copy"));
        let text = &text(self.bytes);
        fs::write(&source, text).unwrap();
        let side = |name, launch: Launch, prefix: &'static [u8]| {
            Side::new(name, move || {
                let mut command = launch.command();
                command.stdout(File::create(copy).unwrap());
                let (spent, copied) = (time(command).0, take(copy));
                assert!(
                    copied
                        .chunks(100 + prefix.len())
                        .map(|line| line.strip_prefix(prefix))
                        .eq(text.chunks(100).map(Some))
                );
                async move { spent }
            })
        };
        let ours = side(OURS, self.cluster.cli(["run", "h1", "--", "cat", &source]), b"h1: ");
        let ssh =
            side(SSH, self.cluster.sandbox.program("ssh").args(["-F", &self.ssh.config, "h1", "cat", &source]), b"");
        take_turns(title, self.rounds, LONG_PAUSE, vec![ours, ssh]).await
    }

    pub async fn file(&self, title: &'static str) -> Medians {
        let (source, copy) = (&self.cluster.sandbox.work("file"), &self.cluster.sandbox.work("copy"));
        let side = |name, launch: Launch| {
            Side::new(name, move || {
                let content = write_new_content(source, self.bytes);
                let spent = time(launch.command()).0;
                assert!(take(copy) == content);
                async move { spent }
            })
        };
        let ours = side(OURS, self.cluster.cli(["sync", source, &format!("h1:{copy}")]));
        let scp = side(
            SSH,
            self.cluster.sandbox.program("scp").args(["-F", &self.ssh.config, source, &format!("h1:{copy}")]),
        );
        take_turns(title, self.rounds, LONG_PAUSE, vec![ours, scp]).await
    }
}
