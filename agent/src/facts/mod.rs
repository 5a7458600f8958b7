//! What the agent says of its host.
//!
//! Each attach carries all the facts. Some can change while the host is attached: its clock's skew, its full disks and
//! those of `--facts-dir`. They are sent again only when one does, because each change is a write to the store.

mod clock_skew;
mod disks;
mod local;
mod parse;
mod program;
mod system;
mod trust;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use leasehand_model::link::{CLOCK_SKEW_FACT, FULL_DISKS_FACT};
use leasehand_model::{Moment, Timestamp};
use leasehand_proto::v1;
use tokio::sync::{mpsc, watch};

use self::local::LocalFacts;
pub use self::system::{addresses, boot_id, cpus, host_name};
use crate::children::Exits;
use crate::{clock, disk};

/// How often the disks and the listing of `--facts-dir` are looked at.
const INTERVAL: Duration = Duration::from_secs(5);

type FactMap = BTreeMap<String, String>;

/// [`Facts::keep_current`] must be running, or the facts that can change never do.
pub struct Facts {
    fixed: FactMap,
    changing: watch::Sender<Changing>,
    state_dir: PathBuf,
    local: Option<LocalFacts>,
}

/// The facts of one control stream.
pub struct FactFeed {
    /// Those that hold until the next attach.
    settled: FactMap,
    changing: watch::Receiver<Changing>,
}

#[derive(Clone, Default, PartialEq)]
struct Changing {
    /// In seconds, if it is worth showing.
    clock_skew: Option<i64>,
    full_disks: Vec<String>,
    local: FactMap,
    /// Whether each has been looked at since the agent started.
    has_seen_disks: bool,
    has_seen_local: bool,
}

impl Facts {
    pub fn new(boot: &str, state_dir: PathBuf, facts_dir: Option<PathBuf>, exits: Exits) -> Facts {
        let local = facts_dir.map(|dir| LocalFacts::new(dir, &state_dir, exits));
        let changing = Changing {
            local: local.as_ref().map(LocalFacts::remembered).unwrap_or_default(),
            has_seen_local: local.is_none(),
            ..Changing::default()
        };
        Facts { fixed: system::fixed(boot), changing: watch::Sender::new(changing), state_dir, local }
    }

    /// Never returns.
    pub async fn keep_current(&self) {
        let disks = async {
            loop {
                let (state_dir, before) = (self.state_dir.clone(), self.changing.borrow().full_disks.clone());
                let full = disk::run(move || disks::full(&state_dir, &before)).await;
                self.update(|facts| (facts.full_disks, facts.has_seen_disks) = (full, true));
                tokio::time::sleep(INTERVAL).await;
            }
        };
        let local = async {
            if let Some(local) = &self.local {
                local.watch(|found| self.update(|facts| (facts.local, facts.has_seen_local) = (found, true))).await;
            }
        };
        tokio::join!(disks, local);
    }

    /// Waits for the first look at everything, so that the first attach is true. Past `patience` the attach goes ahead
    /// with the local facts that the last agent process found.
    pub async fn wait_until_gathered(&self, patience: Duration) {
        let mut changing = self.changing.subscribe();
        let gathered = changing.wait_for(|facts| facts.has_seen_disks && facts.has_seen_local);
        let _ = tokio::time::timeout(patience, gathered).await;
    }

    pub fn feed(&self) -> FactFeed {
        let settled = self.fixed.clone().into_iter().chain(system::current()).collect();
        FactFeed { settled, changing: self.changing.subscribe() }
    }

    /// A controller has just answered a message that was sent at `asked`, and has said what time it is.
    pub fn compare_clock(&self, asked: Moment, controllers: Timestamp) {
        if let Some(measured) = clock_skew::measure(clock_skew::wall_clock(), controllers, clock::now().since(asked)) {
            let shown = self.changing.borrow().clock_skew;
            let to_show = clock_skew::to_show(shown, measured);
            if to_show != shown {
                self.update(|facts| facts.clock_skew = to_show);
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Changing)) {
        self.changing.send_if_modified(|facts| {
            let before = facts.clone();
            change(facts);
            *facts != before
        });
    }
}

impl FactFeed {
    pub fn current(&mut self) -> FactMap {
        let changing = self.changing.borrow_and_update();
        let mut facts = self.settled.clone();
        facts.extend(changing.local.clone());
        facts.extend(changing.clock_skew.map(|seconds| (CLOCK_SKEW_FACT.into(), format!("{seconds:+}"))));
        if !changing.full_disks.is_empty() {
            facts.insert(FULL_DISKS_FACT.into(), changing.full_disks.join(" "));
        }
        facts
    }

    /// Sends all the facts whenever one has changed since [`FactFeed::current`] was last called.
    pub async fn send_changes(mut self, stream: mpsc::Sender<v1::AgentMessage>) {
        while self.changing.changed().await.is_ok() {
            let body = v1::agent_message::Body::Facts(v1::HostFacts { facts: self.current() });
            let _ = stream.send(v1::AgentMessage { body: Some(body) }).await;
        }
    }
}
