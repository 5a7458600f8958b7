//! The dispatcher by itself, against a log and a receiver that each test scripts.

mod faults;

use serde_json::{Value, json};

use super::*;
use crate::request::Loss;
use crate::{
    Approval, ApprovalState, Approvers, EventKind, Notifier, Receiver, Run, RunId, RunState, Timestamp, WebhookReceiver,
};

struct Rig {
    dispatcher: Dispatcher,
    now: Now,
    log: Vec<Arc<Event>>,
    /// Each attempt, with its time in milliseconds.
    sent: Vec<(u64, Message)>,
    cursor: NotifierCursor,
    losses: Vec<Loss>,
}

impl Rig {
    fn new(notifier: Notifier) -> Rig {
        let mut dispatcher = Dispatcher::new(1);
        dispatcher.update(vec![(Arc::new(NotifierRecord { notifier, ..Default::default() }), Default::default())]);
        let (now, log, sent, cursor, losses) = Default::default();
        Rig { dispatcher, now, log, sent, cursor, losses }
    }

    fn add(&mut self, event: Event) {
        let seq = self.log.last().map_or(0, |last| last.seq) + 1;
        self.log.push(Arc::new(Event { seq, time: self.now.wall, ..event }));
    }

    /// Drives the dispatcher for so many milliseconds, in steps of 100.
    fn pass(&mut self, millis: u64, mut receiver: impl FnMut(&Message) -> Result<String, SendError>) {
        for _ in 0..millis / 100 {
            for after in self.dispatcher.demand(self.now.steady) {
                let page = Vec::from_iter(self.log.iter().filter(|event| event.seq > after).take(256).cloned());
                self.dispatcher.deliver(self.now, after, &page, &[]);
            }
            for message in self.dispatcher.take_messages(self.now.steady) {
                self.dispatcher.finish(self.now, &message, receiver(&message));
                self.sent.push((self.now.steady.0, message));
            }
            for report in self.dispatcher.take_report(self.now.steady).into_iter().flat_map(|report| report.0) {
                self.cursor = report.cursor.map_or(self.cursor.clone(), |cursor| *cursor);
                self.cursor.through = report.backlog.after;
                self.losses.extend(report.losses);
            }
            self.now = Now { steady: Moment(self.now.steady.0 + 100), wall: Timestamp(self.now.wall.0 + 100) };
        }
    }

    fn bodies(&self) -> Vec<Value> {
        let body = |(_, message): &(u64, Message)| match message.payload(&Details::default()).unwrap() {
            Payload::Body(text) | Payload::StandIn { body: text, .. } => serde_json::from_str(&text).unwrap(),
            Payload::Alert(body) => body,
            Payload::Mail { subject, text } => json!({"subject": subject, "text": text}),
        };
        self.sent.iter().map(body).collect()
    }
}

fn notifier(tag: &str, receiver: Receiver) -> Notifier {
    Notifier { name: "n".into(), tags: vec![tag.into()], receiver, ..Default::default() }
}

fn receivers() -> [Receiver; 4] {
    let (slack, pager, email) = Default::default();
    [Receiver::default(), Receiver::Slack(slack), Receiver::PagerDuty(pager), Receiver::Email(email)]
}

fn host(kind: EventKind, number: usize) -> Event {
    Event::new(kind, format!("h{number}"), "system").data(json!({}))
}

fn finished(schedule: &str, name: &str, state: RunState) -> Event {
    let run = Run { schedule: schedule.into(), name: name.into(), state, ..Default::default() };
    Event { run: Some(run), ..Event::new(EventKind::RunFinished, RunId::default(), "system") }
}

fn accept(_: &Message) -> Result<String, SendError> {
    Ok("200 OK".into())
}

#[test]
fn a_thousand_hosts_that_go_offline_over_ten_seconds_are_a_few_messages() {
    for receiver in receivers() {
        let mut rig = Rig::new(notifier("host/**", receiver));
        for number in 0..1_000 {
            rig.add(host(EventKind::HostOffline, number));
            rig.pass(if number % 10 == 9 { 100 } else { 0 }, accept);
        }
        rig.pass(20_000, accept);
        assert!(rig.sent.len() <= 5, "{} messages", rig.sent.len());
        assert_eq!((rig.cursor.delivered, rig.cursor.through), (1_000, 1_000));
    }
}

#[test]
fn retries_back_off_heed_retry_after_and_keep_the_message_as_it_was() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    rig.add(host(EventKind::HostOffline, 1));
    rig.pass(1_100, |_| Err(SendError::Failed { detail: "429".into(), retry_after: Some(Duration::from_secs(30)) }));
    rig.add(host(EventKind::HostOffline, 2));
    rig.pass(600_000, |_| Err(SendError::failed("503")));
    let gaps = Vec::from_iter(rig.sent.windows(2).map(|pair| pair[1].0 - pair[0].0));
    assert!(gaps[0] == 30_000 && gaps[1] <= 2_000 && gaps[2] > 2_000, "{gaps:?}");
    assert!((45_000..=60_000).contains(gaps.last().unwrap()), "{gaps:?}");
    assert!(rig.sent.iter().all(|(_, message)| message.id == rig.sent[0].1.id));
    assert_eq!((rig.cursor.through, rig.cursor.deliveries.len()), (0, 1));
    rig.pass(62_000, accept);
    assert_eq!((rig.cursor.through, rig.cursor.failing_since), (2, None));
}

#[test]
fn a_dead_receiver_lets_go_of_a_backlog_longer_than_its_buffer() {
    let give_up_after = Some(Duration::from_secs(60));
    let mut rig = Rig::new(Notifier { give_up_after, ..notifier("**", Receiver::default()) });
    (0..5_000).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.pass(59_000, |_| Err(SendError::failed("refused")));
    assert!(rig.losses.is_empty());
    rig.pass(70_000, |_| Err(SendError::failed("refused")));
    assert_eq!((rig.cursor.through, rig.cursor.given_up), (5_000, 5_000));
    assert!(rig.losses.len() <= 3 && rig.losses[0].reason == "not delivered within 1m: refused", "{:?}", rig.losses);
}

#[test]
fn only_the_event_that_a_receiver_rejects_is_given_up() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    (0..100).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.pass(20_000, |message| match message.entries.iter().any(|entry| entry.event.seq == 37) {
        true => Err(SendError::Rejected("400".into())),
        false => accept(message),
    });
    assert_eq!(rig.losses, [Loss { first: 37, last: 37, count: 1, depth: 0, reason: "400".into() }]);
    assert_eq!((rig.cursor.delivered, rig.cursor.through), (99, 100));
}

#[test]
fn a_hole_in_the_log_is_recorded_and_reports_of_losses_do_not_loop() {
    let mut rig = Rig::new(notifier("**", Receiver::default()));
    let gave_up = |name: &str, depth| Event { depth, ..Event::new(EventKind::NotifierGaveUp, name, "system") };
    for (name, depth) in [("gone", 1), ("n", 1), ("other", 7), ("other", 1)] {
        rig.add(gave_up(name, depth));
    }
    rig.log.remove(0);
    rig.pass(3_000, accept);
    assert_eq!((rig.losses[0].first, rig.losses[0].last), (1, 1));
    assert_eq!(Vec::from_iter(rig.sent[0].1.entries.iter().map(|entry| entry.event.seq)), [4]);
}

#[test]
fn a_condition_that_fails_lets_the_event_through_and_says_so() {
    let when = "event.data.state == 'failed'".into();
    let mut rig = Rig::new(Notifier { when, ..notifier("**", Receiver::default()) });
    rig.add(finished("", "a", RunState::Succeeded));
    rig.add(host(EventKind::HostOffline, 1));
    rig.pass(3_000, accept);
    let events = &rig.bodies()[0]["events"];
    assert!(events[0]["seq"] == 2 && events[0]["error"].is_string(), "{events}");
    assert!(rig.cursor.last_error.starts_with("event 2: when:"));
}

#[test]
fn a_costly_condition_rests_and_holds_up_no_other_notifier() {
    let record = |name: &str, when: &str| {
        let notifier = Notifier { name: name.into(), when: when.into(), ..notifier("**", Receiver::default()) };
        (Arc::new(NotifierRecord { notifier, ..Default::default() }), NotifierCursor::default())
    };
    let mut rig = Rig::new(Notifier::default());
    rig.dispatcher.update(vec![record("costly", "range(90000) | map('string') | join == ''"), record("plain", "")]);
    (0..200).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.dispatcher.deliver(rig.now, 0, &rig.log, &[]);
    assert_eq!(rig.dispatcher.demand(Moment(100)), [200].into());
    assert!(rig.dispatcher.demand(Moment(60_000)).first().is_some_and(|read| (1..100).contains(read)));
}

#[test]
fn from_goes_by_the_labels_of_the_host_that_spoke() {
    let mut rig = Rig::new(Notifier { from: vec!["role=db".into()], ..notifier("**", Receiver::default()) });
    let hosts = ["db", "web"].map(|role| {
        rig.add(Event { tag: "disk/full".into(), source: format!("host/{role}"), ..Default::default() });
        Host { name: role.parse().unwrap(), labels: [("role".into(), role.into())].into(), ..Default::default() }
    });
    assert_eq!(rig.dispatcher.hosts_to_look_up(&rig.log).len(), 2);
    rig.dispatcher.deliver(rig.now, 0, &rig.log, &hosts);
    rig.pass(2_000, accept);
    assert_eq!(rig.bodies()[0]["summary"], "disk/full from host/db");
}

#[test]
fn a_body_about_one_event_gets_a_message_for_each() {
    for (body, messages) in [("{{ event.seq }}", 3), ("[{% for event in events %}{{ event.seq }},{% endfor %}0]", 1)] {
        let hook = WebhookReceiver { body: body.into(), ..Default::default() };
        let mut rig = Rig::new(notifier("**", Receiver::Webhook(hook)));
        (0..3).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
        rig.pass(3_000, accept);
        assert_eq!(rig.bodies().len(), messages);
    }
}

#[test]
fn an_alert_is_resolved_when_all_its_subjects_recover_whatever_the_filter_selects() {
    let when = "event.data.state | default('') != 'succeeded'".into();
    let tags = vec!["host/*/offline".into(), "run/*/finished".into()];
    let mut rig = Rig::new(Notifier { when, tags, ..notifier("", Receiver::PagerDuty(Default::default())) });
    (0..5).for_each(|number| rig.add(host(EventKind::HostOffline, number)));
    rig.add(finished("backup", "a", RunState::Failed));
    rig.add(finished("other", "a", RunState::Succeeded));
    (1..6).for_each(|number| rig.add(host(EventKind::HostOnline, number)));
    rig.pass(5_000, accept);
    // A new leader knows the open alerts from the cursor alone.
    let (record, cursor) = (rig.sent[0].1.record.clone(), rig.cursor.clone());
    rig.dispatcher = Dispatcher::new(2);
    rig.dispatcher.update(vec![(record, cursor)]);
    rig.add(finished("backup", "b", RunState::Succeeded));
    rig.add(host(EventKind::HostOnline, 0));
    rig.pass(5_000, accept);
    let actions = Vec::from_iter(rig.bodies().iter().map(|body| json!([body["event_action"], body["dedup_key"]])));
    let (hosts, backup) = ("leasehand/n/hosts/1", "leasehand/n/schedule/backup");
    assert_eq!(
        json!(actions),
        json!([["trigger", hosts], ["trigger", backup], ["resolve", backup], ["resolve", hosts]])
    );
    assert!(rig.cursor.alerts.is_empty() && rig.cursor.through == 14);
}

#[test]
fn a_request_for_approval_says_how_to_give_it_and_its_alert_ends_with_the_decision() {
    let event = |kind, state| {
        let approvers = Approvers { by: vec!["group/sre".into()], ..Default::default() };
        let approval = Approval { name: "go".into(), approvers, state, ..Default::default() };
        let run = Run { approvals: vec![approval], ..Default::default() };
        Event { run: Some(run), ..Event::new(kind, RunId::default(), "system") }
    };
    let mut rig = Rig::new(notifier("run/*/approval_requested", Receiver::PagerDuty(Default::default())));
    rig.add(event(EventKind::ApprovalRequested, ApprovalState::Pending));
    rig.add(event(EventKind::RunApproved, ApprovalState::Pending));
    rig.pass(2_000, accept);
    let [trigger] = &rig.bodies()[..] else { panic!("{:?}", rig.bodies()) };
    let text = trigger["payload"]["custom_details"]["text"].as_str().unwrap();
    assert!(text.contains("step go needs 1 approval from group/sre before 1970"), "{text}");
    assert!(text.ends_with(&format!("leasehand approve {}\n", RunId::default())), "{text}");
    rig.add(event(EventKind::RunApproved, ApprovalState::Approved));
    rig.pass(2_000, accept);
    assert_eq!(rig.bodies()[1], json!({"event_action": "resolve", "dedup_key": trigger["dedup_key"]}));
}

#[test]
fn a_users_text_mentions_nobody_and_begins_no_line() {
    let [_, slack, _, email] = receivers();
    let [slack, email] = [slack, email].map(|receiver| {
        let mut rig = Rig::new(notifier("**", receiver));
        rig.add(finished("", "<!channel> @here\r\nBcc: x@example.com", RunState::Failed));
        rig.pass(2_000, accept);
        rig.bodies().remove(0)
    });
    assert!(slack["text"].as_str().unwrap().contains("(&lt;!channel&gt; @\u{200b}here  Bcc:"), "{slack}");
    assert!(email["subject"].as_str().unwrap().contains("@here  Bcc:"), "{email}");
}
