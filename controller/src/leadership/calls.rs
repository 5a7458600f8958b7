//! The calls that wait for the leader, taken from each account in turn so that one caller's flood delays nobody else.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use leasehand_model::Now;
use leasehand_model::leader::{Failure, Fault, Leader, View};
use leasehand_model::request::{Reply, Request, Requester};
use tokio::sync::{mpsc, oneshot};
use tracing::error;

/// Gives a caller its answer. It is called once all that led to the answer is committed.
pub(super) type Respond = Box<dyn FnOnce() + Send>;
type Question = Box<dyn FnOnce(&mut Leader, Now) -> Respond + Send>;

/// What a caller wants of the leader.
pub(super) enum Work {
    Request(Request, Requester, oneshot::Sender<Result<Reply, Failure>>),
    Question(Question),
}

/// A call, and whose turn it takes.
pub(super) struct Queued<T> {
    pub account: Arc<str>,
    pub call: T,
}

impl Work {
    pub fn question<R: Send + 'static>(
        requester: Requester,
        question: impl FnOnce(View) -> R + Send + 'static,
        answer: oneshot::Sender<Result<R, Fault>>,
    ) -> Work {
        Work::Question(Box::new(|leader, now| {
            let result = leader.read_for(now, requester, question);
            // The driver logs only the faults that make it reload, and a fault in a question does not.
            if let Err(fault) = &result
                && leader.fault().is_none()
            {
                error!(at = fault.location, "{fault}");
            }
            Box::new(|| _ = answer.send(result))
        }))
    }

    pub fn put_to(self, leader: &mut Leader, now: Now) -> Respond {
        match self {
            Work::Request(request, requester, reply) => {
                let result = leader.serve_request(now, request, requester);
                Box::new(|| _ = reply.send(result))
            }
            Work::Question(question) => question(leader, now),
        }
    }
}

/// Each call here has a caller that waits for it, so the limits on connections and streams bound the queue.
pub(super) struct CallQueue<T> {
    arriving: mpsc::Receiver<Queued<T>>,
    waiting: HashMap<Arc<str>, VecDeque<T>>,
    /// The accounts that have a call waiting, next first.
    turns: VecDeque<Arc<str>>,
    /// The account that was served last. It lines up again behind whoever arrived during its call.
    served: Option<Arc<str>>,
}

impl<T> CallQueue<T> {
    pub fn new(arriving: mpsc::Receiver<Queued<T>>) -> CallQueue<T> {
        CallQueue { arriving, waiting: HashMap::new(), turns: VecDeque::new(), served: None }
    }

    pub fn pop(&mut self) -> Option<T> {
        while let Ok(call) = self.arriving.try_recv() {
            self.add(call);
        }
        self.turns.extend(self.served.take());
        let account = self.turns.pop_front()?;
        let calls = self.waiting.get_mut(&account)?;
        let call = calls.pop_front();
        if calls.is_empty() {
            self.waiting.remove(&account);
        } else {
            self.served = Some(account);
        }
        call
    }

    /// Returns once a call waits.
    pub async fn ready(&mut self) {
        if self.waiting.is_empty() {
            let Some(call) = self.arriving.recv().await else { return std::future::pending().await };
            self.add(call);
        }
    }

    fn add(&mut self, Queued { account, call }: Queued<T>) {
        let calls = self.waiting.entry(account.clone()).or_default();
        if calls.is_empty() {
            self.turns.push_back(account);
        }
        calls.push_back(call);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_passes_another_accounts_flood_and_keeps_its_place_in_its_own() {
        let (sender, arriving) = mpsc::channel(16);
        let send =
            |account: &str, call: u32| assert!(sender.try_send(Queued { account: account.into(), call }).is_ok());
        let mut queue = CallQueue::new(arriving);
        (1..=4).for_each(|number| send("flood", number));
        assert_eq!(queue.pop(), Some(1));
        (8..=9).for_each(|number| send("other", number));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), [8, 2, 9, 3, 4]);
    }
}
