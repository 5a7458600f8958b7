//! Finds out whether the fault for a rejection is in one event, or in the receiver.
//!
//! A status does not tell: a wrong key gets the same 400 as a bad event. So a rejected event steps aside for the others,
//! and is given up only if the receiver takes one of those and then rejects it again.
//!
//! An event on which the receiver keeps crashing steps aside too. It is not given up early, since crashes also come and
//! go whatever is sent.

use std::collections::BTreeSet;

use super::{Item, Outbox, Pending, Purpose};
use crate::notify::Message;
use crate::{Moment, Now};

/// After this many crashes, which take about a quarter of a minute, an event is suspected of causing them.
const SUSPECT_AFTER: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    InLine,
    /// It was rejected alone, and later events go first.
    Aside,
    /// The receiver has taken another message since it rejected this event.
    LastTry,
}

impl Outbox {
    /// A message of several events is halved. A recovery is never given up here, since its alert would stay open.
    pub(super) fn note_rejection(&mut self, now: Now, message: &Message, detail: &str, rng: &mut fastrand::Rng) {
        self.pace.go_on(now.steady);
        if message.entries.len() > 1 {
            self.batch_limit = message.entries.len() / 2;
            return;
        }
        let Some(item) = self.buffer.iter_mut().find(|item| item.is_pending) else { return };
        if item.standing == Standing::LastTry && !matches!(item.purpose, Purpose::Recover(_)) {
            return self.give_up(now, detail.to_owned(), |item| item.is_pending);
        }
        item.set_aside();
        self.aside_pace.back_off(now.steady, None, rng);
    }

    /// Unlike after a rejection, the next message waits too, because the receiver may be failing for all of them.
    pub(super) fn note_crash(&mut self, now: Moment, pending: Pending, rng: &mut fastrand::Rng) {
        let mut sent = Vec::from_iter(self.buffer.iter_mut().filter(|item| item.is_pending));
        sent.iter_mut().for_each(|item| item.crashes += 1);
        let is_suspect = sent.iter().any(|item| item.crashes >= SUSPECT_AFTER);
        match &mut sent[..] {
            _ if !is_suspect => self.pending = Some(pending),
            [item] => {
                item.set_aside();
                self.aside_pace.back_off(now, None, rng);
                // An event that is known to fail says nothing new about the receiver.
                if item.rejections > 1 {
                    return self.pace.go_on(now);
                }
            }
            several => self.batch_limit = several.len() / 2,
        }
        self.pace.back_off(now, None, rng);
    }

    /// The receiver has taken a message, so what it rejected before gets its turn again.
    pub(super) fn recall_rejected(&mut self, now: Moment) {
        self.aside_pace.go_on(now);
        for item in self.buffer.iter_mut().filter(|item| item.rejections > 0) {
            item.standing = Standing::LastTry;
        }
    }

    /// If nothing else can be sent, the events that were set aside take turns.
    pub(super) fn recall_one_if_idle(&mut self) {
        if self.ready().next().is_some() {
            return;
        }
        let aside = self.buffer.iter_mut().filter(|item| item.standing == Standing::Aside);
        if let Some(item) = aside.min_by_key(|item| item.rejections) {
            item.standing = Standing::InLine;
        }
    }

    /// The items that may be sent, with their places. A subject's failures and recoveries never pass each other.
    pub(super) fn ready(&self) -> impl Iterator<Item = (usize, &Item)> {
        let mut held = BTreeSet::new();
        self.buffer.iter().enumerate().filter(move |(_, item)| {
            let is_aside = item.standing == Standing::Aside;
            let (subject, is_recovery) = match &item.purpose {
                Purpose::Tell => return !is_aside,
                Purpose::Trigger(subject) => (subject.hash, false),
                Purpose::Recover(subject) => (*subject, true),
            };
            let waits = is_aside || held.contains(&(subject, !is_recovery));
            if waits {
                held.insert((subject, is_recovery));
            }
            !waits
        })
    }
}

impl Item {
    fn set_aside(&mut self) {
        self.standing = Standing::Aside;
        self.rejections += 1;
    }
}
