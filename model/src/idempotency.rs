//! Recognises a request that has been carried out before, so that a repeat makes no second run or event.
//!
//! There are two ways to name a request. A user may give an idempotency key, which lasts for a day after its run is
//! archived. And every client gives a request id, which it repeats for a minute at most when an answer is lost.
//!
//! A busy cluster archives so many runs that their request ids would take more of the store than anything else. Past a
//! limit, only a short fingerprint of each is stored. The leader that archived them still knows them whole. Its
//! successor does not, so a request whose fingerprint it finds must be looked up in the archive.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use crate::context::{LeaderContext, Timer};
use crate::records::{Key, KeyRecord, RecentRequests, Record, RequestFingerprints};
use crate::request::{Emission, Emitted, IdempotencyKey, Submission, Submitted};
use crate::{Moment, Refusal, RunId};

/// How long an idempotency key outlasts its run's stay in the store.
const KEY_MEMORY: Duration = Duration::from_secs(86_400);
/// The same for a request id.
const REQUEST_MEMORY: Duration = Duration::from_secs(120);
/// So many request ids are stored whole. Below this, a new leader accepts runs without ever needing the archive.
const MAX_WHOLE: usize = 2_000;
const FINGERPRINT_BYTES: usize = 3;

#[derive(Default)]
pub(crate) struct IdempotencyIndex {
    keys: HashMap<String, KeyRecord>,
    /// The keys of the runs that are still in the store.
    key_of: HashMap<RunId, String>,
    /// The run that each request id made.
    requests: HashMap<u64, RunId>,
    /// The request ids of each archived batch, by its first run.
    archived: HashMap<RunId, Vec<u64>>,
    /// For each batch whose ids this leader stored whole: when it is forgotten, and how many ids it has.
    stored_whole: VecDeque<(Moment, usize)>,
    /// The batches of which earlier leaders left only fingerprints.
    inherited: Vec<RequestFingerprints>,
}

impl IdempotencyIndex {
    /// The run that the same submission has made before, if it has. Refuses a key that was used for something else.
    pub fn earlier_run(&self, submission: &Submission) -> Result<Option<Submitted>, Refusal> {
        if let Some(run) = self.made_by(submission.request) {
            return Ok(Some(Submitted { run, existing: false }));
        }
        let Some(key) = &submission.key else { return Ok(None) };
        Ok(self.find(key)?.map(|record| Submitted { run: record.run, existing: true }))
    }

    /// The same for an event.
    pub fn earlier_event(&self, emission: &Emission) -> Result<Option<Emitted>, Refusal> {
        let Some((key, _)) = key_of_event(emission) else { return Ok(None) };
        Ok(self.find(&key)?.map(|record| Emitted { seq: record.event, existing: emission.key.is_some() }))
    }

    /// The run that a recent request made.
    pub fn made_by(&self, request: u64) -> Option<RunId> {
        self.requests.get(&request).copied()
    }

    /// The first and last run of each archived batch in which this request may have made one.
    pub fn batches_that_may_have(&self, request: u64) -> Vec<(RunId, RunId)> {
        if request == 0 {
            return Vec::new();
        }
        let wanted = fingerprint(request);
        let matching = self.inherited.iter().filter(|batch| batch.prints.as_chunks().0.binary_search(&wanted).is_ok());
        matching.map(|batch| (batch.first, batch.last)).collect()
    }

    /// The size of all its indexes together.
    pub fn len(&self) -> usize {
        self.keys.len() + self.key_of.len() + self.requests.len() + self.archived.len()
    }

    /// Remembers a run's request id. That is stored in the run's own record.
    pub fn remember_request(&mut self, request: u64, run: RunId) {
        if request != 0 {
            self.requests.insert(request, run);
        }
    }

    pub fn remember_key(&mut self, cx: &mut LeaderContext, key: IdempotencyKey, run: RunId) {
        self.save_key(cx, KeyRecord { key: key.key, content: key.content, run, event: 0, forget: None });
    }

    pub fn remember_event(&mut self, cx: &mut LeaderContext, emission: &Emission, event: u64) {
        if let Some((IdempotencyKey { key, content }, memory)) = key_of_event(emission) {
            let forget = Some(cx.now().steady + memory);
            self.save_key(cx, KeyRecord { key, content, event, forget, ..Default::default() });
        }
    }

    /// These runs, in order and each with its request id, are leaving the store. That starts their countdowns.
    pub fn retire(&mut self, cx: &mut LeaderContext, batch: &[(RunId, u64)]) {
        for (run, _) in batch {
            self.retire_key(cx, *run);
        }
        let now = cx.now().steady;
        while self.stored_whole.pop_front_if(|(forget, _)| *forget <= now).is_some() {}

        let (runs, requests): (Vec<_>, Vec<_>) = batch.iter().copied().filter(|(_, request)| *request != 0).unzip();
        let (Some(&first), Some(&last)) = (runs.first(), runs.last()) else { return };
        let recent = RecentRequests { first, requests, runs, forget: now + REQUEST_MEMORY };
        let stored: usize = self.stored_whole.iter().map(|(_, count)| count).sum();
        if stored + recent.runs.len() <= MAX_WHOLE {
            self.stored_whole.push_back((recent.forget, recent.runs.len()));
            cx.put(Record::Requests(recent.clone()));
        } else {
            let mut prints: Vec<_> = recent.requests.iter().copied().map(fingerprint).collect();
            prints.sort_unstable();
            let prints = prints.concat().into();
            cx.put(Record::Fingerprints(RequestFingerprints { first, last, prints, forget: recent.forget }));
        }
        self.load_requests(cx, recent);
        cx.seal();
    }

    /// When the store is full, any controller may archive runs without a leader. This starts the countdown of the keys
    /// that were left behind then.
    pub fn retire_orphaned_keys(&mut self, cx: &mut LeaderContext, is_stored: impl Fn(RunId) -> bool) {
        let mut orphans: Vec<_> = self.key_of.keys().copied().filter(|run| !is_stored(*run)).collect();
        orphans.sort();
        for run in orphans {
            self.retire_key(cx, run);
        }
    }

    pub fn load_key(&mut self, cx: &mut LeaderContext, record: KeyRecord) {
        cx.timers.set(Timer::IdempotencyKey(record.key.clone()), record.forget);
        if record.forget.is_none() {
            self.key_of.insert(record.run, record.key.clone());
        }
        self.keys.insert(record.key.clone(), record);
    }

    pub fn load_requests(&mut self, cx: &mut LeaderContext, record: RecentRequests) {
        cx.timers.set(Timer::Requests(record.first), record.forget);
        self.requests.extend(record.requests.iter().copied().zip(record.runs));
        self.archived.insert(record.first, record.requests);
    }

    pub fn load_fingerprints(&mut self, cx: &mut LeaderContext, batch: RequestFingerprints) {
        self.load_requests(cx, RecentRequests { first: batch.first, forget: batch.forget, ..Default::default() });
        self.inherited.push(batch);
    }

    pub fn forget_key(&mut self, cx: &mut LeaderContext, key: String) {
        self.keys.remove(&key);
        cx.delete(Key::Key(key));
    }

    pub fn forget_requests(&mut self, cx: &mut LeaderContext, first: RunId) {
        for request in self.archived.remove(&first).unwrap_or_default() {
            self.requests.remove(&request);
        }
        self.inherited.retain(|batch| batch.first != first);
        cx.delete(Key::Requests(first));
    }

    fn find(&self, key: &IdempotencyKey) -> Result<Option<&KeyRecord>, Refusal> {
        match self.keys.get(&key.key) {
            Some(record) if record.content != key.content => {
                let made =
                    if record.event == 0 { format!("run {}", record.run) } else { format!("event {}", record.event) };
                Err(Refusal::conflict(format!(
                    "this idempotency key made {made}, which has other content; use a new key"
                )))
            }
            known => Ok(known),
        }
    }

    fn retire_key(&mut self, cx: &mut LeaderContext, run: RunId) {
        if let Some(record) = self.key_of.remove(&run).and_then(|key| self.keys.get(&key)) {
            let record = KeyRecord { forget: Some(cx.now().steady + KEY_MEMORY), ..record.clone() };
            self.save_key(cx, record);
            cx.seal();
        }
    }

    fn save_key(&mut self, cx: &mut LeaderContext, record: KeyRecord) {
        cx.put(Record::Key(record.clone()));
        self.load_key(cx, record);
    }
}

/// The key under which an event is remembered, and for how long. An event has no record that could hold its request id,
/// so that serves as its key if the user gave none.
fn key_of_event(emission: &Emission) -> Option<(IdempotencyKey, Duration)> {
    match (&emission.key, emission.request) {
        (Some(key), _) => Some((key.clone(), KEY_MEMORY)),
        (None, 0) => None,
        (None, id) => Some((IdempotencyKey { key: format!("{id:016x}"), content: String::new() }, REQUEST_MEMORY)),
    }
}

/// A request id is a hash, so any of its bytes will do.
fn fingerprint(request: u64) -> [u8; FINGERPRINT_BYTES] {
    std::array::from_fn(|index| request.to_le_bytes()[index])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::Write;

    #[test]
    fn a_key_gives_its_run_again_and_refuses_other_content() {
        let (mut cx, mut index, run) = (LeaderContext::for_tests(), IdempotencyIndex::default(), RunId::new(1, 0));
        let key = |content: &str| IdempotencyKey { key: "nightly".into(), content: content.into() };
        let submission = |content| Submission { key: Some(key(content)), ..Default::default() };
        assert_eq!(index.earlier_run(&submission("a")), Ok(None));
        index.remember_key(&mut cx, key("a"), run);
        assert_eq!(index.earlier_run(&submission("a")), Ok(Some(Submitted { run, existing: true })));
        assert!(index.earlier_run(&submission("b")).unwrap_err().message.contains("other content"));
    }

    #[test]
    fn of_a_large_batch_a_successor_knows_where_to_look_until_the_batch_is_forgotten() {
        let (mut cx, mut index) = (LeaderContext::for_tests(), IdempotencyIndex::default());
        let batch = Vec::from_iter((1..=MAX_WHOLE as u64 + 1).map(|number| (RunId::new(number, 0), number)));
        let (first, last) = (batch[0].0, batch[MAX_WHOLE].0);
        index.retire(&mut cx, &batch);
        assert_eq!(index.made_by(7), Some(RunId::new(7, 0)));

        let writes = cx.take_writes();
        let [Write::Put(Record::Fingerprints(stored))] = &writes[..] else { panic!("{writes:?}") };
        let mut successor = IdempotencyIndex::default();
        successor.load_fingerprints(&mut cx, stored.clone());
        assert_eq!((successor.made_by(7), successor.batches_that_may_have(7)), (None, vec![(first, last)]));
        assert_eq!(successor.batches_that_may_have(1 << 20), []);
        successor.forget_requests(&mut cx, first);
        assert_eq!((successor.batches_that_may_have(7), successor.len()), (vec![], 0));
    }
}
