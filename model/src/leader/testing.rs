//! A small leader for unit tests, with no store and no driver.

use std::time::Duration;

use super::{Config, FOUNDER, Leader, Member, Submission};
use crate::records::{Grant, Head, HostRecord, Record};
use crate::{ControllerId, Now, RunId, Workflow};

const HOUR: Duration = Duration::from_secs(3_600);

impl Config {
    /// The real encoding is in a crate above this one, so every write counts as small.
    pub(super) fn for_tests() -> Config {
        let (me, measure) = (ControllerId(1), |_| 100);
        Config { me, lease: HOUR, retain: HOUR, seed: 0, measure, features: &[], safe_mode: false }
    }
}

/// A leader of so many attached hosts, from `h0` on, with four slots each.
pub(super) fn leader(hosts: usize) -> Leader {
    let config = Config::for_tests();
    let host = |number| {
        let (name, grant) =
            (format!("h{number}").parse().unwrap(), Grant { controller: config.me, ..Default::default() });
        Record::Host(Box::new(HostRecord { name, grant, slots: 4, online: true, ..Default::default() }))
    };
    let controllers = [(config.me, Member { ttl: HOUR, features: Vec::new() })].into();
    let mut leader =
        Leader::load(config, Now::default(), Head::default(), (0..hosts).map(host).collect(), &controllers);
    leader.seed_founder("key");
    leader
}

/// Submits a workflow, and does all the work that is then due.
pub(super) fn submit(leader: &mut Leader, workflow: Workflow) -> RunId {
    let run = leader.submit(Submission { workflow, user: FOUNDER.into(), ..Default::default() }).unwrap().run;
    while leader.work(u64::MAX) {}
    run
}
