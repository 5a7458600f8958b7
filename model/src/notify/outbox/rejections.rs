//! Finds out whether the fault for a rejection is in one event, or in the receiver.
//!
//! A status does not tell: a wrong key gets the same 400 as a bad event. So a rejected event steps aside for the others,
//! and is given up only if the receiver takes one of those and then rejects it again.

use std::collections::BTreeSet;

use super::{Item, Outbox, Purpose};
use crate::notify::Message;
use crate::{Moment, Now};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    InLine,
    /// It was rejected alone, and later events go first.
    Aside,
    /// The receiver has taken another message since it rejected this event.
    LastTry,
    /// It was in a message on which the receiver kept crashing, and goes only in probes.
    Suspect,
}

impl Outbox {
    /// A message of several events is halved. A recovery is never given up here, since its alert would stay open.
    pub(super) fn note_rejection(&mut self, now: Now, message: &Message, detail: &str, rng: &mut fastrand::Rng) {
        self.pace.go_on(now.steady);
        for item in self.buffer.iter_mut().filter(|item| item.is_pending && item.standing == Standing::Suspect) {
            item.standing = Standing::InLine;
        }
        if message.entries.len() > 1 {
            self.batch_limit = message.entries.len() / 2;
            return;
        }
        let Some(item) = self.buffer.iter_mut().find(|item| item.is_pending) else { return };
        if item.standing == Standing::LastTry && !matches!(item.purpose, Purpose::Recover(_)) {
            return self.give_up(now, detail.to_owned(), |item| item.is_pending);
        }
        item.standing = Standing::Aside;
        item.rejections += 1;
        self.aside_pace.back_off(now.steady, None, rng);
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
        if self.in_line().next().is_some() {
            return;
        }
        let aside = self.buffer.iter_mut().filter(|item| item.standing == Standing::Aside);
        if let Some(item) = aside.min_by_key(|item| item.rejections) {
            item.standing = Standing::InLine;
        }
    }

    /// The items that may be sent other than in a probe, with their places. A subject's failures and recoveries never
    /// pass each other.
    pub(super) fn in_line(&self) -> impl Iterator<Item = (usize, &Item)> {
        let mut held = BTreeSet::new();
        self.buffer.iter().enumerate().filter(move |(_, item)| {
            let is_aside = matches!(item.standing, Standing::Aside | Standing::Suspect);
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
