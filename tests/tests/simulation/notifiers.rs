//! Notifiers across failovers and safe mode, and the checker that holds them to their promise.

use leasehand_model::EventKind;
use leasehand_tests::check::Guarantee;
use leasehand_tests::sim::{Answer, Call, SECOND, Sabotage, Setup, World};

use crate::seconds;

/// A cluster with the notifier `pager`, whose receiver is down for a minute, and one event for it.
fn with_event_for_dead_receiver(sabotage: Option<Sabotage>, give_up_after: Option<u64>) -> (World, u64) {
    let mut world = World::new(Setup { hosts: 1, sabotage, ..Setup::default() });
    let mut pager = Call::notifier("pager", &["disk/*", "cluster/*/notifier_gave_up"]);
    pager.give_up_after = give_up_after.map(seconds);
    assert_eq!(world.call(Call::PutNotifier(Box::new(pager))), Answer::Done);
    world.stop_receivers(60 * SECOND);
    let Answer::Emitted(seq) = world.call(Call::Emit("disk/full".into(), "{}".into(), String::new())) else {
        panic!("the event was refused")
    };
    world.pass(5 * SECOND);
    (world, seq)
}

#[test]
fn an_event_outlasts_a_dead_receiver_a_failover_and_safe_mode() {
    let (mut world, seq) = with_event_for_dead_receiver(None, None);
    world.fail_over();
    world.restart_controllers(true);
    world.pass(90 * SECOND);
    assert!(world.history().subscribers["pager"].received.is_empty());
    let refused = world.call(Call::PutNotifier(Box::new(Call::notifier("other", &["**"]))));
    assert!(matches!(refused, Answer::Refused(refusal) if refusal.message.contains("safe mode")));
    world.restart_controllers(false);
    world.until("the delivery", |world| world.history().subscribers["pager"].received.contains(&seq));
    world.assert_sound();
}

#[test]
fn what_is_given_up_is_recorded_once_and_sent_to_nobody() {
    let (mut world, seq) = with_event_for_dead_receiver(None, Some(10));
    world.pass(200 * SECOND);
    let losses = Vec::from_iter(world.events(EventKind::NotifierGaveUp).map(|event| &event.data));
    assert!(losses.len() == 1 && losses[0].contains(&format!(r#""first":{seq}"#)), "{losses:?}");
    assert!(world.history().subscribers["pager"].received.is_empty());
    world.assert_sound();
}

#[test]
fn the_checker_catches_a_cursor_that_moves_before_the_receiver_has_the_message() {
    let (world, seq) = with_event_for_dead_receiver(Some(Sabotage::AssumeDelivered), None);
    let report = world.finish().report;
    assert!(report.violations(Guarantee::Notified)[0].contains(&format!("nor gave up event {seq},")), "{report}");
}
