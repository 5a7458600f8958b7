//! Drives the leader's state machine in rounds: feeds it inputs, commits what comes out, and only then sends anything.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use leasehand_model::leader::{Input, Leader, cost};
use leasehand_model::link::{HostMessage, LeaderMessage};
use leasehand_model::records::{Record, Write};
use leasehand_model::{ControllerId, Moment, Now, features};
use tokio::sync::{mpsc, watch};
use tracing::{error, info, warn};

use super::calls::{CallQueue, Respond, Work};
use super::commit::{Committer, StepDown, Transaction};
use super::handle::{FromGateway, Inbox};
use crate::clock::{self, Watchdog};
use crate::cluster::{self, Members, Registered};
use crate::node::Node;
use crate::store::{Item, Revision, Span, StoreError};
use crate::{layout, marker};

/// How long one round takes in gateways' messages, and then again calls, before it commits.
const INPUT_TIME: Duration = Duration::from_millis(5);
/// A pause this long may have kept hosts from attaching.
const STALL: Duration = Duration::from_secs(1);
/// How long a new leader waits for the blob store to show that the store is not behind it.
const ARCHIVE_CHECK: Duration = Duration::from_millis(500);

pub(super) struct Driver<'a> {
    node: &'a Node,
    me: ControllerId,
    leader: Leader,
    committer: Committer<'a>,
    members: watch::Receiver<Members>,
    links: HashMap<ControllerId, mpsc::Sender<LeaderMessage>>,
    /// What gateways have said, and the machine has yet to hear.
    host_messages: VecDeque<(ControllerId, HostMessage)>,
    /// The committed positions in the log after which rules want to read.
    demand: watch::Sender<BTreeSet<u64>>,
    /// The committed revision of the notifiers' definitions.
    notifiers: watch::Sender<(usize, u64)>,
    /// What the store's marker is known to have at least.
    format: u32,
    watchdog: Watchdog,
    /// This thread's CPU time when the watchdog was last asked.
    computed: Moment,
    stalled: bool,
}

impl<'a> Driver<'a> {
    pub async fn load(node: &'a Node, me: Registered, key_revision: Revision) -> Result<Driver<'a>, StepDown> {
        // The head is read first, and guards the first commit. So if an earlier commit that was in doubt lands while
        // the rest is being read, this term never begins.
        let stored = node.store.get(layout::HEAD).await?;
        let head = stored.as_ref().map(layout::head).transpose()?.unwrap_or_default();
        let (lists, archived) =
            tokio::join!(list_live(node), tokio::time::timeout(ARCHIVE_CHECK, node.archive.extent()));
        if let Ok(Ok(archived)) = archived
            && (archived.last_event > head.event || archived.last_run > head.run)
            && node.store.get(layout::HEAD).await? == stored
        {
            cluster::halt(&*node.store, "the blob store holds later history").await;
            return Err(StepDown::Behind);
        }
        let (lists, watchdog) = (lists?, Watchdog::new(STALL));
        let mut members = node.members.subscribe();
        let registrations = members.borrow_and_update().registrations();
        let (config, records) = (node.settings.leader_config(me.id), decode(lists)?);
        let mut leader = Leader::load(config, clock::now(), head, records, &registrations);
        if let Some(feature) = leader.view().missing_feature() {
            return Err(StepDown::Outdated(feature));
        }
        let mut committer = Committer::new(node, key_revision, stored.map_or(0, |item| item.modified), me.ttl);
        committer.commit(Transaction::of_head(leader.opening_head())).await?;
        leader.handle(clock::now(), Input::Founder(node.authority.admin_key().to_owned()));
        if leasehand_telemetry::is_tracing() {
            leader.trace_with(leasehand_telemetry::child_of);
        }
        node.meters.count_term();
        info!(term = leader.opening_head().term.0, "leading");
        if config.safe_mode {
            warn!("in safe mode: no run, rule or schedule advances, and no new work is taken");
        }
        Ok(Driver {
            node,
            me: me.id,
            leader,
            committer,
            members,
            links: HashMap::new(),
            host_messages: VecDeque::new(),
            demand: Default::default(),
            notifiers: Default::default(),
            format: features::BASE_FORMAT,
            watchdog,
            computed: clock::thread_cpu(),
            stalled: false,
        })
    }

    pub fn commits(&self) -> watch::Receiver<Revision> {
        self.committer.commits()
    }

    pub fn demand(&self) -> watch::Receiver<BTreeSet<u64>> {
        self.demand.subscribe()
    }

    pub fn notifiers(&self) -> watch::Receiver<(usize, u64)> {
        self.notifiers.subscribe()
    }

    pub async fn run(mut self, mut inbox: Inbox) -> StepDown {
        let mut arrived = None;
        loop {
            self.update_members();
            inbox.heard.take().into_iter().for_each(|gateway| self.note_heard(gateway));
            self.hear_gateways(arrived.take(), &mut inbox.gateways);
            let replies = self.take_calls(&mut inbox.calls);
            let decided = Instant::now();
            let now = self.now();
            let busy = self.leader.work(now, cost::ROUND);
            if let Err(why) = self.flush(decided).await {
                return why;
            }
            // Before the replies, so that the log consumer, once answered, does not see the demand that it just met.
            self.publish_demand();
            replies.into_iter().for_each(|reply| reply());
            if self.leader.fault().is_some() {
                self = match self.recover().await {
                    Ok(recovered) => recovered,
                    Err(why) => return why,
                };
                continue;
            }
            if busy || !self.host_messages.is_empty() {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                biased;
                Some(message) = inbox.gateways.recv() => arrived = Some(message),
                () = inbox.calls.ready() => {}
                _ = self.members.changed() => self.members.mark_changed(),
                () = Watchdog::sleep_until(self.leader.next_deadline()) => {}
            }
        }
    }

    fn note_heard(&mut self, gateway: ControllerId) {
        if gateway != self.me {
            self.node.reachability.handle_heard();
        }
        self.tell(Input::Heard(gateway));
    }

    fn hear_gateways(&mut self, mut arrived: Option<FromGateway>, inbox: &mut mpsc::Receiver<FromGateway>) {
        let began = Instant::now();
        loop {
            if let Some(message) = arrived.take() {
                self.receive(message);
            }
            if self.leader.fault().is_some() || began.elapsed() > INPUT_TIME {
                return;
            }
            match self.host_messages.pop_front() {
                Some((from, message)) => self.tell(Input::Host(from, message)),
                None => match inbox.try_recv() {
                    Ok(message) => arrived = Some(message),
                    Err(_) => return,
                },
            }
        }
    }

    fn receive(&mut self, message: FromGateway) {
        match message {
            FromGateway::Link(id, link) => {
                self.update_members();
                self.links.insert(id, link);
                self.tell(Input::LinkOpened(id));
            }
            FromGateway::Messages(id, host_messages) => {
                self.host_messages.extend(host_messages.into_iter().map(|message| (id, message)));
            }
        }
    }

    fn take_calls(&mut self, calls: &mut CallQueue<Work>) -> Vec<Respond> {
        let (began, mut replies) = (Instant::now(), Vec::new());
        while self.leader.fault().is_none()
            && (replies.is_empty() || began.elapsed() < INPUT_TIME)
            && let Some(call) = calls.pop()
        {
            let now = self.now();
            replies.push(call.put_to(&mut self.leader, now));
        }
        replies
    }

    fn update_members(&mut self) {
        if self.members.has_changed().unwrap_or_default() {
            let registrations = self.members.borrow_and_update().registrations();
            self.links.retain(|id, _| registrations.contains_key(id));
            self.tell(Input::Controllers(registrations));
        }
    }

    /// If the machine meets a fault, the end of the round sees to that.
    fn tell(&mut self, input: Input) {
        let now = self.now();
        self.leader.handle(now, input);
    }

    fn publish_demand(&self) {
        if self.leader.fault().is_none() {
            let wanted = self.leader.view().log_demand();
            if *self.demand.borrow() != wanted {
                self.demand.send_replace(wanted);
            }
            let revision = self.leader.view().notifiers_revision();
            self.notifiers.send_if_modified(|known| std::mem::replace(known, revision) != revision);
        }
    }

    /// The time for the next call. The machine is told first of any stall since the last.
    fn now(&mut self) -> Now {
        let now = clock::now();
        if self.has_stalled() | std::mem::take(&mut self.stalled) {
            self.leader.handle(now, Input::Stall);
        }
        now
    }

    /// A stall gives every silent host a new lease. The longest task that a user can set takes about as long as one, and
    /// must not put off other jobs' deadlines, so computing for up to a heartbeat's period does not count.
    fn has_stalled(&mut self) -> bool {
        let cpu = clock::thread_cpu();
        let computed = cpu.since(std::mem::replace(&mut self.computed, cpu));
        self.watchdog.discount(computed.min(self.node.settings.lease / 5));
        self.watchdog.stalled(clock::steady())
    }

    /// Replaces a machine that has a fault with one from the store, in which the culprit is quarantined.
    async fn recover(mut self) -> Result<Driver<'a>, StepDown> {
        while let Some(fault) = self.leader.fault().cloned() {
            error!(at = fault.location, "{fault}; it reloads its state, and quarantines the cause");
            self.flush(Instant::now()).await?;
            let head =
                self.node.store.get(layout::HEAD).await?.as_ref().map(layout::head).transpose()?.unwrap_or_default();
            let records = decode(list_live(self.node).await?)?;
            let registrations = self.members.borrow_and_update().registrations();
            self.leader = self.leader.reload(clock::now(), head, records, &registrations).map_err(StepDown::Fault)?;
        }
        for id in Vec::from_iter(self.links.keys().copied()) {
            self.tell(Input::LinkOpened(id));
        }
        Ok(self)
    }

    /// `decided` is when the machine's clock was set for the work that made these transitions.
    async fn flush(&mut self, decided: Instant) -> Result<(), StepDown> {
        let transitions = self.leader.take_transitions();
        let format = self.leader.view().store_format();
        if format > self.format && self.leader.fault().is_none() {
            self.format = format;
            marker::raise_format(&*self.node.store, self.format).await?;
        }
        for write in transitions.iter().flat_map(|transition| &transition.writes) {
            if let Write::Evict(id) = write
                && let Some(peer) = self.members.borrow().controllers.get(id)
            {
                self.node.reachability.handle_evicted(&peer.address, Duration::from_millis(peer.ttl_ms));
            }
        }
        for mut transaction in Transaction::pack(transitions) {
            let leader_messages = std::mem::take(&mut transaction.leader_messages);
            let samples = std::mem::take(&mut transaction.samples);
            if transaction.writes() {
                self.committer.commit(transaction).await?;
                self.stalled |= self.has_stalled();
            }
            for (to, message) in leader_messages {
                // A gateway that falls this far behind loses its link, and gets all that still holds on the next.
                if self.links.get(&to).is_some_and(|link| link.try_send(message).is_err()) {
                    self.links.remove(&to);
                }
            }
            samples.into_iter().for_each(|sample| self.node.meters.record(sample, decided));
        }
        Ok(())
    }
}

async fn list_live(node: &Node) -> Result<Vec<Item>, StoreError> {
    let lists = layout::LIVE.map(|folder| node.store.list(Span::prefix(&format!("{}{folder}/", layout::ROOT))));
    Ok(try_join_all(lists).await?.into_iter().flat_map(|(items, _)| items).collect())
}

fn decode(items: Vec<Item>) -> Result<Vec<Record>, StoreError> {
    items.into_iter().map(|item| layout::record(&item)).collect()
}
