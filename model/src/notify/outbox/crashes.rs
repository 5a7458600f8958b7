//! Finds the event on which a receiver keeps crashing, while the others go on.
//!
//! A crash says less than a rejection, since crashes also come and go whatever is sent. So a message is first repeated.
//! Then its events become *suspects*, and later ones go first. Suspects are sent in *probes*, which have a pace and a size
//! of their own. A crash halves that size, so the sound events get through, and the one at fault is left.

use super::rejections::Standing;
use super::{Item, Outbox, Pending, Purpose};
use crate::notify::pace::Pace;
use crate::{Moment, Now};

/// After this many crashes, which take about a quarter of a minute, a message is no longer repeated.
const SUSPECT_AFTER: u32 = 5;
/// The same for a receiver that has taken a message since it last left suspects. It is then likely to be well.
const SUSPECT_AGAIN_AFTER: u32 = 2;
/// A suspect is given up once it has crashed alone this often, each time after the receiver had taken another message.
/// Until then the cursor cannot pass it, and a new leader would repeat everything since.
const GIVE_UP_AFTER: u32 = 10;

#[derive(Default)]
pub(super) struct Probes {
    pub pace: Pace,
    /// The most events in the next one.
    pub limit: usize,
    /// The latest message is one.
    pub is_active: bool,
    /// The receiver has taken a message since the latest events became suspects.
    is_receiver_well: bool,
}

/// What speaks against one event.
#[derive(Default)]
pub(super) struct Evidence {
    crashes: u32,
    /// The receiver has taken another message since it last crashed on this event.
    is_receiver_well: bool,
    /// Its crashes alone while that was so.
    strikes: u32,
}

impl Outbox {
    pub(super) fn note_crash(&mut self, now: Now, pending: Pending, detail: &str, rng: &mut fastrand::Rng) {
        let has_suspects = self.least_suspect().next().is_some();
        let patience = if has_suspects && self.probes.is_receiver_well { SUSPECT_AGAIN_AFTER } else { SUSPECT_AFTER };
        let mut sent = Vec::from_iter(self.buffer.iter_mut().filter(|item| item.is_pending));
        let is_alone = sent.len() == 1;
        for Item { evidence, .. } in &mut sent {
            evidence.crashes += 1;
            evidence.strikes += u32::from(std::mem::take(&mut evidence.is_receiver_well) && is_alone);
        }
        if sent.iter().all(|item| item.evidence.crashes < patience) {
            self.pace.back_off(now.steady, None, rng);
            self.pending = Some(pending);
            return;
        }
        for item in &mut sent {
            (item.standing, item.rejections) = (Standing::Suspect, 0);
            // All begin alike, so that newer suspects do not pass older ones.
            item.evidence.crashes = item.evidence.crashes.max(SUSPECT_AFTER);
        }
        let half = (sent.len() / 2).max(1);
        self.probes.limit = if has_suspects { self.probes.limit.min(half) } else { half };
        // A recovery is not given up here, since its alert would stay open.
        let is_proven =
            |item: &Item| item.evidence.strikes >= GIVE_UP_AFTER && !matches!(item.purpose, Purpose::Recover(_));
        if matches!(&sent[..], [item] if is_proven(item)) {
            self.give_up(now, detail.to_owned(), |item| item.is_pending);
        }
        // New suspects get a probe soon, unless the receiver takes nothing at all.
        if self.probes.is_active {
            self.probes.pace.back_off(now.steady, None, rng);
        } else if std::mem::take(&mut self.probes.is_receiver_well) || !has_suspects {
            self.probes.pace.go_on(now.steady);
        }
        self.pace.go_on(now.steady);
    }

    /// The receiver has taken a message.
    pub(super) fn note_receiver_well(&mut self, now: Moment) {
        if self.probes.is_active {
            self.probes.limit = self.largest_batch.min(2 * self.probes.limit);
            self.probes.pace.go_on(now);
        }
        self.probes.is_receiver_well = true;
        self.buffer.iter_mut().for_each(|item| item.evidence.is_receiver_well = item.standing == Standing::Suspect);
    }

    /// The suspects that have been in the fewest crashes, with their places. The next probe is made of these.
    pub(super) fn least_suspect(&self) -> impl Iterator<Item = (usize, &Item)> {
        let suspects = self.buffer.iter().enumerate().filter(|(_, item)| item.standing == Standing::Suspect);
        let fewest = suspects.clone().map(|(_, item)| item.evidence.crashes).min();
        suspects.filter(move |(_, item)| Some(item.evidence.crashes) == fewest)
    }
}
