//! Receivers that reject, bodies that fail, and messages that are too long.

use super::*;
use crate::{AttemptId, EmailReceiver, JobState};

fn reject(_: &Message) -> Result<String, SendError> {
    Err(SendError::Rejected("400".into()))
}

fn with_body(tag: &str, body: &str) -> Notifier {
    let hook = WebhookReceiver { url: "http://127.0.0.1/".into(), body: body.into(), ..Default::default() };
    notifier(tag, Receiver::Webhook(hook))
}

fn pager(tag: &str) -> Rig {
    Rig::new(notifier(tag, Receiver::PagerDuty(Default::default())))
}

#[test]
fn a_receiver_that_rejects_everything_loses_nothing_before_give_up_after() {
    for receiver in receivers() {
        let give_up_after = Some(Duration::from_secs(900));
        let mut rig = Rig::new(Notifier { give_up_after, ..notifier("**", receiver) });
        (0..5).for_each(|number| rig.add(finished(&format!("s{number}"), "a", RunState::Failed)));
        rig.pass(600_000, reject);
        assert!(rig.sent.len() < 30 && rig.cursor.failing_since.is_some(), "{} messages", rig.sent.len());
        rig.pass(70_000, accept);
        assert_eq!((rig.cursor.delivered, rig.cursor.through, rig.cursor.given_up), (5, 5, 0));
        rig.add(host(EventKind::HostOffline, 1));
        rig.pass(970_000, reject);
        assert_eq!((rig.cursor.through, rig.cursor.given_up), (6, 1));
    }
}

#[test]
fn a_rejected_event_holds_up_no_later_one() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    let picky = |message: &Message| if message.entries[0].event.seq == 1 { reject(message) } else { accept(message) };
    rig.add(host(EventKind::HostOffline, 1));
    rig.pass(300_000, picky);
    assert!(rig.losses.is_empty());
    rig.add(host(EventKind::HostOffline, 2));
    rig.pass(3_000, picky);
    assert_eq!((rig.cursor.delivered, rig.cursor.given_up, rig.cursor.through), (1, 1, 2));
}

#[test]
fn an_event_that_crashes_its_receiver_holds_up_no_other_and_is_given_up_only_on_evidence() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    let fragile = |message: &Message| match message.entries.iter().any(|entry| entry.event.seq == 40) {
        true => Err(SendError::Crashed("500".into())),
        false => accept(message),
    };
    (0..400).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.pass(50_000, fragile);
    assert_eq!((rig.cursor.delivered, rig.cursor.given_up, rig.cursor.through), (399, 0, 39));
    rig.pass(3_600_000, fragile);
    let before = rig.sent.len();
    (0..1_000).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.pass(5_000, fragile);
    assert_eq!((rig.cursor.delivered, rig.cursor.given_up), (1_399, 0));
    assert!(rig.sent.len() - before <= 5, "{} messages", rig.sent.len() - before);
    for number in 0..10 {
        rig.add(host(EventKind::HostOffline, number));
        rig.pass(65_000, fragile);
    }
    assert_eq!((rig.cursor.delivered, rig.cursor.given_up, rig.cursor.through), (1_409, 1, 1_410));
}

#[test]
fn a_trickle_of_events_that_crash_the_receiver_does_not_starve_the_others() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    let fragile = |message: &Message| match message.entries.iter().any(|entry| entry.event.seq % 2 == 1) {
        true => Err(SendError::Crashed("500".into())),
        false => accept(message),
    };
    for round in 0..60 {
        (0..2).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
        rig.pass(10_000, fragile);
        assert!(rig.cursor.delivered + 8 >= round, "{} delivered in round {round}", rig.cursor.delivered);
    }
}

#[test]
fn a_page_waits_little_behind_others_that_crash_the_receiver() {
    let mut rig = pager("**");
    (0..4).for_each(|number| rig.add(finished("", &number.to_string(), RunState::Failed)));
    rig.pass(55_000, |message| match message.entries[0].event.seq {
        4 => accept(message),
        _ => Err(SendError::Crashed("500".into())),
    });
    assert_eq!((rig.cursor.delivered, rig.cursor.alerts.len()), (1, 1));
    rig.pass(70_000, accept);
    assert_eq!((rig.cursor.delivered, rig.cursor.through), (4, 4));
}

#[test]
fn a_receiver_that_crashes_on_everything_is_not_flooded_and_loses_nothing() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    (0..1_000).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.pass(1_800_000, |_| Err(SendError::Crashed("500".into())));
    let failed = rig.sent.len();
    rig.pass(70_000, accept);
    assert!(failed < 60 && rig.sent.len() - failed < 30, "{failed} of {} messages", rig.sent.len());
    assert_eq!((rig.cursor.delivered, rig.cursor.given_up, rig.cursor.through), (1_000, 0, 1_000));
}

#[test]
fn an_alert_is_resolved_though_the_next_leader_groups_its_hosts_otherwise() {
    let mut rig = pager("host/**");
    rig.add(host(EventKind::HostOffline, 0));
    // The leader dies as the receiver takes the first trigger.
    let mut stored = rig.cursor.clone();
    while rig.sent.is_empty() {
        stored = rig.cursor.clone();
        rig.pass(100, accept);
    }
    rig.dispatcher = Dispatcher::new(2);
    rig.dispatcher.update(vec![(rig.sent[0].1.record.clone(), stored)]);
    for kind in [EventKind::HostOffline, EventKind::HostOnline] {
        let first = usize::from(kind == EventKind::HostOffline);
        (first..6).for_each(|number| rig.add(host(kind, number)));
        rig.pass(20_000, accept);
    }
    let keys = |action: &str| {
        let bodies = rig.bodies().into_iter().filter(|body| body["event_action"] == action);
        BTreeSet::from_iter(bodies.map(|body| body["dedup_key"].to_string()))
    };
    assert_eq!(keys("trigger").len(), 2);
    assert_eq!(keys("resolve"), keys("trigger"));
}

#[test]
fn a_resolve_outlasts_rejections_and_never_passes_its_trigger() {
    let mut rig = pager("host/**");
    rig.add(host(EventKind::HostOffline, 1));
    rig.add(host(EventKind::HostOnline, 1));
    rig.pass(10_000, reject);
    assert!(rig.bodies().iter().all(|body| body["event_action"] == "trigger"));
    rig.add(host(EventKind::HostOffline, 2));
    rig.add(host(EventKind::HostOffline, 3));
    rig.pass(30_000, |message| if message.entries[0].event.seq == 2 { reject(message) } else { accept(message) });
    assert_eq!((rig.cursor.alerts.len(), rig.cursor.given_up), (3, 0));
    rig.pass(70_000, accept);
    assert_eq!((rig.cursor.alerts.len(), rig.cursor.through), (2, 4));
}

#[test]
fn removing_a_schedule_or_a_rule_resolves_its_alert() {
    use EventKind as K;
    for (failed, changed) in [(K::ScheduleSkipped, K::ScheduleChanged), (K::RuleFailed, K::RuleChanged)] {
        let event = Event::new(failed, "x", "system").data(json!({}));
        let mut rig = pager(&event.tag);
        rig.add(event);
        for (change, open) in [("pause", 1), ("remove", 0)] {
            rig.add(Event::new(changed, "x", "user/ann").data(json!({"change": change})));
            rig.pass(4_000, accept);
            assert_eq!(rig.cursor.alerts.len(), open);
        }
        assert_eq!(rig.bodies()[1]["event_action"], "resolve");
    }
}

#[test]
fn slack_gets_every_headline() {
    let mut rig = Rig::new(notifier("**", Receiver::Slack(Default::default())));
    (0..45).for_each(|number| rig.add(finished("", &format!("<{number}>{}", "x".repeat(200)), RunState::Failed)));
    rig.pass(10_000, accept);
    let texts = Vec::from_iter(rig.bodies().iter().map(|body| body["text"].as_str().unwrap().to_owned()));
    assert!(texts.len() == 5 && texts.iter().all(|text| text.len() < 4_000), "{texts:?}");
    assert!((0..45).all(|number| texts.concat().contains(&format!("(&lt;{number}&gt;"))));
}

#[test]
fn long_output_is_cut_from_its_start_and_crowds_out_no_event() {
    let (mut failed, attempt) = (finished("", "loud", RunState::Failed), AttemptId::default());
    failed.run.as_mut().unwrap().counts = [(JobState::Failed, 2)].into_iter().collect();
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    rig.add(failed);
    rig.add(finished("", "backup", RunState::Failed));
    rig.pass(2_000, accept);
    let job = FailedJob { attempt: Some(attempt), ..Default::default() };
    let failures = Arc::new(Failures { jobs: vec![job.clone(), job], ..Default::default() });
    let streams = [format!("first\n{}last\n", "line\n".repeat(400)), format!("{}why", "é".repeat(1_000))];
    let details = Details { failures: [(RunId::default(), failures)].into(), output: [(attempt, streams)].into() };
    let text = rig.sent[0].1.text(&details, 3_500);
    assert!((3_300..=3_500).contains(&text.len()) && text.contains("(backup)") && !text.contains("first"), "{text}");
    assert_eq!(["| last\n", "éwhy\n", "leasehand show"].map(|part| text.matches(part).count()), [2; 3], "{text}");
}

#[test]
fn a_body_mentions_nobody_unless_it_asks_for_raw_events() {
    let name = "@channel <!here> <@U1> <users/all>";
    let body = r#"["{{ raw_events[0].data.name }}", "{{ event.data.name }} {{ event.summary }}", {{ events }}]"#;
    let mut rig = Rig::new(with_body("**", body));
    rig.add(finished("", name, RunState::Failed));
    rig.pass(2_000, accept);
    let body = rig.bodies().remove(0);
    assert_eq!(body[0], name);
    let rest = format!("{} {}", body[1], body[2]);
    assert!(rest.contains("channel") && name.split(' ').all(|mention| !rest.contains(mention)), "{rest}");
}

#[test]
fn an_event_for_which_the_body_fails_is_sent_without_it() {
    let mut rig = Rig::new(with_body("**", r#"{"content": "{{ event.data.absent }}"}"#));
    rig.add(finished("", "@here", RunState::Failed));
    rig.pass(2_000, accept);
    let body = rig.bodies().remove(0);
    assert!(body["error"].as_str().unwrap().starts_with("body:") && body["events"][0]["seq"] == 1, "{body}");
    assert!(body["content"].as_str().unwrap().contains("failed") && !body.to_string().contains("@here"), "{body}");
}

#[test]
fn likely_mistakes_are_found_without_a_cluster() {
    for (tag, body, warning) in [
        ("disk/*", "text={{ text }}", Some("does not give JSON")),
        ("run/*/finished", "{{ event.data.absent }}", Some("undefined")),
        ("disk/*", "{{ event.data.absent }}", None),
        ("run/*/finished", r#"{"text": "{{ text }}"}"#, None),
        ("runs/*/finished", "", Some("begin with `run/`")),
    ] {
        let warnings = crate::notify::trial::warnings(&with_body(tag, body)).concat();
        assert!(warning.map_or(warnings.is_empty(), |words| warnings.contains(words)), "{body}: {warnings}");
    }
    for (url, is_good) in [("http://127.0.0.1:99999/", false), ("http://[::1]/", true), ("http://[::1]:80/", true)] {
        let hook = WebhookReceiver { url: url.into(), ..Default::default() };
        assert_eq!(notifier("a", Receiver::Webhook(hook)).check().is_ok(), is_good, "{url}");
    }
    for (address, is_good) in [("a b@c d", false), ("a@", false), ("A B <a@b.c>", true)] {
        let (server, from, to) = ("127.0.0.1".into(), "a@b.c".into(), vec![address.into()]);
        let email = EmailReceiver { server, from, to, ..Default::default() };
        assert_eq!(notifier("a", Receiver::Email(email)).check().is_ok(), is_good, "{address}");
    }
}
