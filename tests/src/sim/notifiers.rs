//! Notifiers in a history: the driver of each leader's dispatcher, and receivers that fail in every way.

use std::sync::Arc;

use fastrand::Rng;
use leasehand_model::leader::View;
use leasehand_model::notify::{Details, Dispatcher, Message, Payload, SendError};
use leasehand_model::{Notifier, Receiver, WebhookReceiver};
use serde_json::Value;

use super::context::span;
use super::leader_driver::Arrival;
use super::{Call, Ms, Node, SECOND, Sabotage, World};

/// How often each dispatcher is driven.
const TICK: Ms = 300;
/// How long a sender waits for an answer that never comes.
const TIME_OUT: Ms = 5 * SECOND;
const EVEN: &str = "event.seq is even";

/// A leader's dispatcher, and the revision of the definitions that it has.
pub(super) struct Dispatching {
    dispatcher: Dispatcher,
    revision: (usize, u64),
}

/// How the receivers of a history behave.
#[derive(Default)]
pub(super) struct Receivers {
    down_until: Ms,
    /// Until then they answer as chance has it.
    flaky_until: Ms,
}

impl Dispatching {
    pub fn new(seed: u64) -> Dispatching {
        Dispatching { dispatcher: Dispatcher::new(seed), revision: Default::default() }
    }

    /// All that `view` shows must be committed.
    pub fn update(&mut self, view: View) {
        if self.revision != view.notifiers_revision() {
            self.revision = view.notifiers_revision();
            self.dispatcher.update(view.notifiers_to_dispatch());
        }
    }
}

/// Gives half of all histories notifiers.
pub(super) fn plan(world: &mut World, rng: &mut Rng, within: Ms) {
    if rng.bool() {
        return;
    }
    world.receivers.flaky_until = world.now() + within;
    for serial in 0..rng.usize(1..=2) {
        let tags = [&["**"][..], &["run/*/finished", "host/**"], &["sim/*", "cluster/**", "job/*/*/finished"]];
        let mut notifier = Call::notifier(&format!("notifier-{serial}"), tags[rng.usize(..tags.len())]);
        notifier.when = if rng.bool() { EVEN.into() } else { String::new() };
        notifier.give_up_after = (rng.u8(..3) == 0).then(|| span(rng.u64(2 * SECOND..20 * SECOND)));
        // The first of these adds it, and any other replaces it.
        for latest in [within / 10, within].into_iter().take(rng.usize(1..=2)) {
            let call = Call::PutNotifier(Box::new(notifier.clone()));
            world.later(rng.u64(..latest), move |world| _ = world.send(call));
        }
    }
    let length = rng.u64(..25 * SECOND);
    world.later(rng.u64(..within), move |world| world.stop_receivers(length));
}

impl Call {
    /// A notifier whose receiver is simulated. Nothing is sent to its URL.
    pub fn notifier(name: &str, tags: &[&str]) -> Notifier {
        let (mut notifier, mut hook) = (Notifier::default(), WebhookReceiver::default());
        hook.url = "http://127.0.0.1/".into();
        notifier.name = name.into();
        notifier.tags = tags.iter().map(ToString::to_string).collect();
        notifier.receiver = Receiver::Webhook(hook);
        notifier
    }
}

impl World {
    /// Every notifier's receiver refuses connections for this long.
    pub fn stop_receivers(&mut self, length: Ms) {
        self.receivers.down_until = self.now() + length;
    }

    /// Enters a notifier in the history. Dispatchers are driven from the first one on.
    pub(super) fn subscribe(&mut self, notifier: &Notifier) {
        if self.ctx.history.subscribers.is_empty() {
            self.later(TICK, World::dispatch);
        }
        let subscriber = self.ctx.history.subscribers.entry(notifier.name.clone()).or_default();
        subscriber.tags = notifier.tags.clone();
        subscriber.wants_only_even = notifier.when == EVEN;
    }

    /// Holds every notifier to the events so far. The answer tells when all have dealt with those.
    pub(super) fn close_subscriptions(&mut self) -> impl Fn(&World) -> bool + use<> {
        let through = self.store.head.event;
        self.ctx.history.subscribers.values_mut().for_each(|subscriber| subscriber.through = through);
        move |world| {
            let is_done = |leader: View| leader.notifiers("", usize::MAX).iter().all(|status| status.cursor >= through);
            world.ctx.setup.safe_mode || world.machine().is_some_and(is_done)
        }
    }

    /// A deposed leader goes on sending for as long as it believes that it leads.
    fn dispatch(&mut self) {
        self.later(TICK, World::dispatch);
        for (index, controller) in self.controllers.iter_mut().enumerate() {
            let (is_running, now) = (controller.driver(self.ctx.now).is_some(), controller.clock.read(self.ctx.now));
            let driver = controller.process.as_mut().and_then(|process| process.driver.as_mut());
            let Some(driver) = driver.filter(|_| is_running) else { continue };
            let dispatcher = &mut driver.dispatching.dispatcher;
            for after in dispatcher.demand(now.steady) {
                let events =
                    std::iter::successors(self.store.event_after(after), |last| self.store.event_after(last.seq));
                let events = Vec::from_iter(events.take(self.ctx.rng.usize(1..80)).cloned().map(Arc::new));
                dispatcher.deliver(now, after, &events, &[]);
            }
            for message in dispatcher.take_messages(now.steady) {
                let (key, delay) = (driver.key, self.ctx.latency());
                let arrive = move |world: &mut World| world.receive(index, key, message);
                self.ctx.after(delay, super::context::SimEvent::Act(Box::new(arrive)));
            }
            if let Some(report) = dispatcher.take_report(now.steady) {
                driver.push(Arrival::Notifiers(report));
                self.ctx.alarm(Node::Controller(index), self.ctx.now);
            }
        }
    }

    fn receive(&mut self, index: usize, key: u64, message: Message) {
        let now = self.now();
        let luck = if now < self.receivers.flaky_until { self.ctx.rng.u8(..16) } else { u8::MAX };
        let busy = |seconds| SendError::Failed { detail: "429".into(), retry_after: Some(span(seconds * SECOND)) };
        let (is_taken, mut result, delay) = match luck {
            _ if now < self.receivers.down_until => (false, Err(SendError::failed("connection refused")), 1),
            0 => (false, Err(SendError::failed("503")), self.ctx.latency()),
            1 => (false, Err(SendError::Crashed("500".into())), self.ctx.latency()),
            2 => (false, Err(busy(self.ctx.rng.u64(..8))), self.ctx.latency()),
            3 => (false, Err(SendError::Rejected("400".into())), self.ctx.latency()),
            4 => (true, Err(SendError::failed("no answer")), TIME_OUT),
            5 => (true, Ok("200".to_owned()), self.ctx.rng.u64(..TIME_OUT)),
            _ => (true, Ok("200".to_owned()), self.ctx.latency()),
        };
        if is_taken {
            let Ok(Payload::Body(body)) = message.payload(&Details::default()) else {
                panic!("{message:?} has no body")
            };
            let body: Value = serde_json::from_str(&body).expect("the default body is JSON");
            let seqs = body["events"].as_array().into_iter().flatten().filter_map(|event| event["seq"].as_u64());
            self.ctx.history.subscribers.entry(message.record.notifier.name.clone()).or_default().received.extend(seqs);
        }
        if self.ctx.is_sabotaged(Sabotage::AssumeDelivered) {
            result = Ok(String::new());
        }
        self.later(delay, move |world| {
            let controller = &mut world.controllers[index];
            let now = controller.clock.read(world.ctx.now);
            let driver = controller.process.as_mut().and_then(|process| process.driver.as_mut());
            if let Some(driver) = driver.filter(|driver| driver.key == key) {
                driver.dispatching.dispatcher.finish(now, &message, result);
            }
        });
    }
}
