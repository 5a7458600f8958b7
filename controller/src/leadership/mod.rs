//! Drives the leader's state machine: feeds it inputs, commits what comes out, and only then sends anything.

mod commit;
mod feeder;
mod handle;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
pub use handle::{Deposed, LeaderHandle};
use leasehand_model::ControllerId;
use leasehand_model::leader::{Config, Leader};
use leasehand_model::link::Directive;
use leasehand_model::records::Write;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::{info, warn};

use self::commit::{Committer, StepDown, Transaction};
use self::handle::{Input, Reply};
use crate::clock::{self, Watchdog};
use crate::cluster::{self, Members, Reach, Registered};
use crate::metrics::Meters;
use crate::node::Node;
use crate::store::{Revision, Span, StoreError};
use crate::{layout, upkeep};

/// Inputs that may wait for the leader. Past that, their senders wait.
const INBOX: usize = 4_096;
/// Inputs, and pieces of the machine's own work, that share one round of commits.
const ROUND: usize = 256;
/// A pause this long may have kept hosts from attaching.
const STALL: Duration = Duration::from_secs(1);
/// How long a new leader waits for the blob store to show that the store is not behind it.
const ARCHIVE_CHECK: Duration = Duration::from_millis(500);

/// Leads until something goes wrong. `seat` is the leader key's create revision.
pub async fn lead(node: &Arc<Node>, me: Registered, seat: Revision) -> StepDown {
    let mut driver = match Driver::load(node, me, seat).await {
        Ok(driver) => driver,
        Err(why) => return why,
    };
    info!(term = driver.leader.head().term.0, "leading");
    let (inputs, inbox) = mpsc::channel(INBOX);
    let handle = LeaderHandle::new(inputs, driver.committer.commits());
    let _published = Published::new(node, handle.clone());
    let mut tasks = JoinSet::new();
    tasks.spawn(feeder::run(node.clone(), handle.clone(), driver.hunger.subscribe()));
    tasks.spawn(upkeep::run(node.clone(), handle));
    driver.run(inbox).await
}

/// What any controller does when the store is full.
pub async fn make_room(node: &Node) {
    warn!("the store is full; archiving and compacting it");
    if let Err(error) = upkeep::rescue(&*node.store, &node.archive).await {
        warn!("cannot make room in the store: {error}");
    }
    tokio::time::sleep(Duration::from_millis(500)).await;
}

struct Driver<'a> {
    me: ControllerId,
    reach: &'a Reach,
    meters: &'a Meters,
    leader: Leader,
    committer: Committer<'a>,
    members: watch::Receiver<Members>,
    links: HashMap<ControllerId, mpsc::Sender<Directive>>,
    /// The committed places in the log after which rules want to read.
    hunger: watch::Sender<BTreeSet<u64>>,
    watchdog: Watchdog,
    stalled: bool,
}

impl<'a> Driver<'a> {
    async fn load(node: &'a Node, me: Registered, seat: Revision) -> Result<Driver<'a>, StepDown> {
        // The head is read first, and guards the first commit. So if an earlier commit that was in doubt lands while
        // the rest is being read, this term never begins.
        let stored = node.store.get(layout::HEAD).await?;
        let head = stored.as_ref().map(layout::head).transpose()?.unwrap_or_default();
        let lists = layout::LIVE.map(|folder| node.store.list(Span::prefix(&format!("{}{folder}/", layout::ROOT))));
        let (lists, archived) =
            tokio::join!(try_join_all(lists), tokio::time::timeout(ARCHIVE_CHECK, node.archive.extent()));
        if let Ok(Ok(archived)) = archived
            && (archived.last_event > head.event || archived.last_run > head.run)
            && node.store.get(layout::HEAD).await? == stored
        {
            cluster::halt(&*node.store, "the blob store holds later history").await;
            return Err(StepDown::Behind);
        }
        let lists = lists?;
        let mut members = node.members.subscribe();
        let standing = members.borrow_and_update().ttls();
        let config =
            Config { me: me.id, lease: node.settings.lease, retain: node.settings.retain, seed: fastrand::u64(..) };
        let watchdog = Watchdog::new(STALL);
        // With a long queue this takes seconds, in which the runtime's threads have heartbeats to answer.
        let loading = tokio::task::spawn_blocking(move || {
            let records = lists.into_iter().flat_map(|(items, _)| items).map(|item| layout::record(&item));
            let records = records.collect::<Result<_, StoreError>>()?;
            Ok::<_, StoreError>(Leader::load(config, clock::now(), head, records, &standing))
        });
        let mut leader = loading.await.map_err(|error| StoreError::Broken(error.to_string()))??;
        let mut committer = Committer::new(node, seat, stored.map_or(0, |item| item.modified), me.ttl);
        committer.commit(Transaction::of_head(leader.head())).await?;
        leader.seed_founder(node.authority.admin_key());
        if leasehand_telemetry::is_tracing() {
            leader.trace_with(leasehand_telemetry::child_of);
        }
        node.meters.count_term();
        Ok(Driver {
            me: me.id,
            reach: &node.reach,
            meters: &node.meters,
            leader,
            committer,
            members,
            links: HashMap::new(),
            hunger: Default::default(),
            watchdog,
            stalled: false,
        })
    }

    async fn run(&mut self, mut inbox: mpsc::Receiver<Input>) -> StepDown {
        let mut inputs = Vec::new();
        loop {
            self.update_members();
            let replies: Vec<_> = inputs.drain(..).filter_map(|input| self.feed(input)).collect();
            let decided = Instant::now();
            let busy = self.leader().work(ROUND);
            if let Err(why) = self.flush(decided).await {
                return why;
            }
            // Before the replies, so that a feeder that has been answered does not see the hunger that it just met.
            let hungry = self.leader.hungry_rules();
            if *self.hunger.borrow() != hungry {
                self.hunger.send_replace(hungry);
            }
            replies.into_iter().for_each(|reply| reply());
            if busy {
                tokio::task::yield_now().await;
                inputs.extend(std::iter::from_fn(|| inbox.try_recv().ok()).take(ROUND));
                continue;
            }
            tokio::select! {
                biased;
                _ = inbox.recv_many(&mut inputs, ROUND) => {}
                _ = self.members.changed() => self.members.mark_changed(),
                () = Watchdog::nap(self.leader.next_deadline()) => {}
            }
        }
    }

    fn feed(&mut self, input: Input) -> Option<Reply> {
        match input {
            Input::Call(call) => return Some(call(self.leader())),
            Input::Link(id, link) => {
                self.update_members();
                self.links.insert(id, link);
                self.leader().handle_link(id);
            }
            Input::Notices(id, notices) => {
                if id != self.me {
                    self.reach.handle_heard();
                }
                let leader = self.leader();
                leader.handle_heard(id);
                notices.into_iter().for_each(|notice| leader.handle_notice(id, notice));
            }
        }
        None
    }

    fn update_members(&mut self) {
        if self.members.has_changed().unwrap_or_default() {
            let standing = self.members.borrow_and_update().ttls();
            self.links.retain(|id, _| standing.contains_key(id));
            self.leader().handle_controllers(&standing);
        }
    }

    /// The machine, with its clock set.
    fn leader(&mut self) -> &mut Leader {
        let now = clock::now();
        self.leader.at(now);
        if self.watchdog.stalled(now.steady) | std::mem::take(&mut self.stalled) {
            self.leader.handle_stall();
        }
        &mut self.leader
    }

    /// `decided` is when the machine's clock was set for the work that made these transitions.
    async fn flush(&mut self, decided: Instant) -> Result<(), StepDown> {
        let transitions = self.leader.take_transitions();
        for write in transitions.iter().flat_map(|transition| &transition.writes) {
            if let Write::Evict(id) = write
                && let Some(peer) = self.members.borrow().controllers.get(id)
            {
                self.reach.handle_evicted(&peer.address, Duration::from_millis(peer.ttl_ms));
            }
        }
        for mut transaction in Transaction::pack(transitions) {
            let directives = std::mem::take(&mut transaction.directives);
            let notes = std::mem::take(&mut transaction.notes);
            if transaction.writes() {
                self.committer.commit(transaction).await?;
                self.stalled |= self.watchdog.stalled(clock::steady());
            }
            for (to, directive) in directives {
                // A gateway that falls this far behind loses its link, and gets all that still holds on the next.
                if self.links.get(&to).is_some_and(|link| link.try_send(directive).is_err()) {
                    self.links.remove(&to);
                }
            }
            notes.into_iter().for_each(|note| self.meters.take_note(note, decided));
        }
        Ok(())
    }
}

/// Offers the leader to this controller's handlers for exactly as long as it leads.
struct Published<'a>(&'a Node);

impl<'a> Published<'a> {
    fn new(node: &'a Node, handle: LeaderHandle) -> Published<'a> {
        node.leading.send_replace(Some(handle));
        Published(node)
    }
}

impl Drop for Published<'_> {
    fn drop(&mut self) {
        self.0.leading.send_replace(None);
    }
}
