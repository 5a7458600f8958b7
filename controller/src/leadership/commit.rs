//! Packs transitions into guarded transactions, and finds out whether each was committed.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_model::ControllerId;
use leasehand_model::leader::{Fault, Sample, Transition};
use leasehand_model::limits::{MAX_TRANSITION_BYTES, MAX_TRANSITION_WRITES};
use leasehand_model::link::LeaderMessage;
use leasehand_model::records::Head;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::layout::{self, HEAD, LEADER};
use crate::node::Node;
use crate::store::{MAX_COMMIT_BYTES, MAX_OPS, Op, Outcome, Precondition, Revision, StoreError};

/// Room for the head, and for the store's own framing.
const HEADROOM: usize = 16 << 10;
// A transition that the leader lets through must fit a commit by itself, beside the head and the guards.
const _: () = assert!(MAX_TRANSITION_BYTES + 512 <= MAX_COMMIT_BYTES && MAX_TRANSITION_WRITES < MAX_OPS);

/// Why a leader stops.
#[derive(Debug, thiserror::Error)]
pub enum StepDown {
    #[error("another controller has taken over")]
    Replaced,
    #[error("the store is behind the blob store")]
    Behind,
    #[error("the cluster uses the feature {0:?}, which this version does not know; upgrade it")]
    Outdated(String),
    #[error("{0}; if it recurs, start the controllers with --safe-mode")]
    Fault(Fault),
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Whole transitions that fit one commit.
#[derive(Default)]
pub struct Transaction {
    /// The last write to each key wins, since a transaction may name a key only once.
    keyed: BTreeMap<String, Op>,
    spans: Vec<Op>,
    bytes: usize,
    head: Head,
    pub leader_messages: Vec<(ControllerId, LeaderMessage)>,
    pub samples: Vec<Sample>,
}

impl Transaction {
    pub fn of_head(head: Head) -> Transaction {
        Transaction { head, ..Default::default() }
    }

    pub fn pack(transitions: Vec<Transition>) -> impl Iterator<Item = Transaction> {
        let encode = |transition: Transition| {
            let ops: Vec<_> = transition.writes.into_iter().map(layout::op).collect();
            (ops, transition.head, transition.messages, transition.samples)
        };
        let mut encoded = transitions.into_iter().map(encode).peekable();
        std::iter::from_fn(move || {
            encoded.peek()?;
            let mut packed = Transaction::default();
            while let Some((ops, head, leader_messages, samples)) = encoded.next_if(|(ops, ..)| packed.has_room(ops)) {
                ops.into_iter().for_each(|op| packed.add(op));
                packed.head = head;
                packed.leader_messages.extend(leader_messages);
                packed.samples.extend(samples);
            }
            Some(packed)
        })
    }

    pub fn writes(&self) -> bool {
        self.count() > 0
    }

    /// Its writes, the head's included.
    pub fn into_ops(self) -> Vec<Op> {
        self.keyed.into_values().chain(self.spans).chain([layout::put_head(self.head)]).collect()
    }

    fn count(&self) -> usize {
        self.keyed.len() + self.spans.len()
    }

    fn has_room(&self, ops: &[Op]) -> bool {
        let bytes = self.bytes + ops.iter().map(Op::size).sum::<usize>();
        !self.writes() || (self.count() + ops.len() < MAX_OPS && bytes + HEADROOM <= MAX_COMMIT_BYTES)
    }

    fn add(&mut self, op: Op) {
        self.bytes += op.size();
        match &op {
            Op::Put { key, .. } | Op::Delete(key) => {
                self.bytes -= self.keyed.insert(key.clone(), op).map_or(0, |old| old.size())
            }
            Op::DeleteSpan(_) => self.spans.push(op),
        }
    }
}

pub struct Committer<'a> {
    node: &'a Node,
    key_revision: Revision,
    /// When the head was last written. It counts commits, so no transaction can be applied twice or out of turn.
    latest: watch::Sender<Revision>,
    retry_for: Duration,
}

impl<'a> Committer<'a> {
    pub fn new(node: &'a Node, key_revision: Revision, head_modified: Revision, retry_for: Duration) -> Committer<'a> {
        Committer { node, key_revision, latest: watch::Sender::new(head_modified), retry_for }
    }

    pub fn commits(&self) -> watch::Receiver<Revision> {
        self.latest.subscribe()
    }

    pub async fn commit(&mut self, transaction: Transaction) -> Result<(), StepDown> {
        let (previous, began) = (*self.latest.borrow(), Instant::now());
        let preconditions = vec![
            Precondition::Created(LEADER.to_owned(), self.key_revision),
            Precondition::Modified(HEAD.to_owned(), previous),
        ];
        let (head, ops) = (transaction.head, transaction.into_ops());
        let (give_up, mut backoff, mut in_doubt) = (Instant::now() + self.retry_for, crate::cluster::backoff(), false);
        let revision = loop {
            match self.node.store.commit(preconditions.clone(), ops.clone()).await {
                Ok(Outcome::Committed(revision)) => break revision,
                Ok(Outcome::Refused) if in_doubt => break self.resolve(head, previous).await?,
                Ok(Outcome::Refused) => return Err(StepDown::Replaced),
                Err(error) if Instant::now() >= give_up => return Err(error.into()),
                // The write that fills etcd takes effect though it is answered with an error, and etcd then refuses a
                // repeat before it checks any guard. So only reading the head can tell whether it landed.
                Err(StoreError::InDoubt(_)) => match self.resolve(head, previous).await {
                    Ok(revision) => break revision,
                    Err(_) => in_doubt = true,
                },
                Err(StoreError::Unavailable(_)) => {}
                Err(StoreError::NoSpace) => super::make_room(self.node).await,
                Err(error) => return Err(error.into()),
            }
            sleep(backoff.next_delay()).await;
        };
        self.node.meters.time_commit(began.elapsed());
        self.latest.send_replace(revision);
        Ok(())
    }

    /// If the head has been written since, and is exactly ours, a try that was in doubt has landed.
    async fn resolve(&self, ours: Head, previous: Revision) -> Result<Revision, StepDown> {
        match self.node.store.get(HEAD).await? {
            Some(item) if item.modified != previous && layout::head(&item)? == ours => Ok(item.modified),
            _ => Err(StepDown::Replaced),
        }
    }
}
