//! The fleet alone, with no scheduler and no runs.

use std::collections::BTreeMap;
use std::time::Duration;

use super::*;
use crate::context::{LeaderContext, Timer};
use crate::limits::MARGIN;
use crate::link::{Hello, Instance};
use crate::records::{Grant, HostRecord};
use crate::{HostChange, HostState, SessionId};

const TTL: Duration = Duration::from_secs(3);

impl Fleet {
    /// So many hosts from `h0` on, attached to the leader's own controller, with `slots` slots each.
    pub(crate) fn for_tests(cx: &mut LeaderContext, hosts: usize, slots: u32) -> Fleet {
        let mut fleet = Fleet::new(cx.now().steady);
        fleet.set_controllers(cx, &[(cx.config.me, Member { ttl: TTL, features: Vec::new() })].into());
        for number in 0..hosts {
            let grant = Grant { controller: cx.config.me, lease: cx.config.lease, ttl: TTL, ..Default::default() };
            let name = format!("h{number}").parse().unwrap();
            fleet.load(cx, HostRecord { name, grant, slots, online: true, ..Default::default() });
        }
        fleet
    }
}

fn one_host() -> (LeaderContext, Fleet, HostName) {
    let mut cx = LeaderContext::for_tests();
    let fleet = Fleet::for_tests(&mut cx, 1, 1);
    (cx, fleet, "h0".parse().unwrap())
}

/// None if the attach is refused.
fn attach(
    cx: &mut LeaderContext,
    fleet: &mut Fleet,
    session: u64,
    boot: &str,
    number: u64,
) -> Option<Option<Replacement>> {
    let instance = Instance { boot: boot.into(), ..Default::default() };
    let (name, hello) = ("h0".parse().unwrap(), Hello { instance, number, slots: 1, ..Default::default() });
    let admission = fleet.admit(cx, (cx.config.me, SessionId(session)), &name, "", &hello)?;
    let replacement = admission.replacement;
    fleet.grant(cx, &name, admission, &hello);
    Some(replacement)
}

#[test]
fn an_attach_that_the_agent_gave_up_cannot_replace_a_later_one() {
    let (mut cx, mut fleet, name) = one_host();
    assert_eq!(attach(&mut cx, &mut fleet, 1, "", 5), Some(None));
    assert_eq!(attach(&mut cx, &mut fleet, 2, "", 4), None);
    assert!(fleet.holds_epoch(cx.config.me, SessionId(1), &name));
}

#[test]
fn another_boot_is_a_duplicate_while_the_stream_is_open_and_a_reboot_once_it_has_closed() {
    let (mut cx, mut fleet, name) = one_host();
    assert_eq!(attach(&mut cx, &mut fleet, 1, "clone", 1), None);
    assert!(fleet.get(&name).unwrap().summary().conflict.contains("clone"));
    fleet.detach(&name);
    assert_eq!(attach(&mut cx, &mut fleet, 2, "clone", 2), None);
    assert_eq!(attach(&mut cx, &mut fleet, 3, "rebooted", 1), Some(Some(Replacement::Rebooted)));
}

#[test]
fn a_host_outlasts_its_controller_by_a_ttl_and_a_lease_and_a_stall_by_a_lease() {
    let (mut cx, mut fleet, name) = one_host();
    let (lease, timer) = (cx.config.lease, Timer::HostOffline(name.clone()));
    fleet.set_controllers(&mut cx, &BTreeMap::new());
    assert_eq!(cx.timers.get(&timer), Some(cx.now().steady + (TTL + lease + MARGIN)));

    cx.pass(TTL + lease + MARGIN);
    fleet.note_stall(cx.now().steady);
    assert!(!fleet.expire_lease(&mut cx, &name));
    assert_eq!(cx.timers.get(&timer), Some(cx.now().steady + (lease + MARGIN)));
    cx.pass(lease + MARGIN);
    assert!(fleet.expire_lease(&mut cx, &name));
    assert_eq!(fleet.get(&name).unwrap().state(), HostState::Offline);
}

#[test]
fn a_drain_leaves_revoked_hosts_out_and_is_refused_if_it_finds_no_other() {
    let mut cx = LeaderContext::for_tests();
    let mut fleet = Fleet::for_tests(&mut cx, 2, 1);
    let names = fleet.names();
    let revoked = fleet.prepare_change(&names[..1], &HostChange::Revoke).unwrap().remove(0);
    assert!(
        fleet.apply_change(&mut cx, revoked.clone(), "user/ann") && !fleet.apply_change(&mut cx, revoked, "user/ann")
    );
    let drained = fleet.prepare_change(&names, &HostChange::Drain).unwrap();
    assert_eq!(Vec::from_iter(drained.iter().map(|host| &host.name)), [&names[1]]);
    assert!(fleet.prepare_change(&names[..1], &HostChange::Drain).unwrap_err().message.contains("is revoked"));
}
