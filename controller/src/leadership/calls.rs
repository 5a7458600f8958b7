//! The calls that wait for the leader, taken from each account in turn so that one caller's flood delays nobody else.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use leasehand_model::Now;
use leasehand_model::leader::Leader;
use tokio::sync::mpsc;

/// Gives a caller its answer, once all that led to it is committed.
pub(super) type Reply = Box<dyn FnOnce() + Send>;
type Work = Box<dyn FnOnce(&mut Leader, Now) -> Reply + Send>;

pub(super) struct Call {
    pub account: Arc<str>,
    pub run: Work,
}

/// Each call here has a caller that waits for it, so the limits on connections and streams bound the queue.
pub(super) struct CallQueue {
    arriving: mpsc::Receiver<Call>,
    waiting: HashMap<Arc<str>, VecDeque<Work>>,
    /// The accounts that have a call waiting, next first.
    turns: VecDeque<Arc<str>>,
    /// The account that was served last. It lines up again behind whoever arrived during its call.
    served: Option<Arc<str>>,
}

impl CallQueue {
    pub fn new(arriving: mpsc::Receiver<Call>) -> CallQueue {
        CallQueue { arriving, waiting: HashMap::new(), turns: VecDeque::new(), served: None }
    }

    pub fn pop(&mut self) -> Option<Work> {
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

    fn add(&mut self, Call { account, run }: Call) {
        let calls = self.waiting.entry(account.clone()).or_default();
        if calls.is_empty() {
            self.turns.push_back(account);
        }
        calls.push_back(run);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn a_call_passes_another_accounts_flood_and_keeps_its_place_in_its_own() {
        let ((sender, arriving), served) = (mpsc::channel(16), Arc::new(Mutex::new(Vec::new())));
        let send = |account: &str, number: u32| {
            let served = served.clone();
            let run =
                Box::new(move |_: &mut Leader, _| -> Reply { Box::new(move || served.lock().unwrap().push(number)) });
            assert!(sender.try_send(Call { account: account.into(), run }).is_ok());
        };
        let config = crate::Settings::new("").leader_config(Default::default());
        let mut leader = Leader::load(config, Now::default(), Default::default(), Vec::new(), &BTreeMap::new());
        let mut queue = CallQueue::new(arriving);
        (1..=4).for_each(|number| send("flood", number));
        queue.pop().unwrap()(&mut leader, Now::default())();
        (8..=9).for_each(|number| send("other", number));
        while let Some(call) = queue.pop() {
            call(&mut leader, Now::default())();
        }
        assert_eq!(*served.lock().unwrap(), [1, 8, 2, 9, 3, 4]);
    }
}
