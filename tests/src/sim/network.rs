//! Streams that behave as TCP does: in order, late, stalled by a partition, reset, or swallowed without a word.

use std::collections::{BTreeMap, VecDeque};

use leasehand_model::link::{Closing, FromAgent, HostMessage, LeaderMessage, ToAgent};
use leasehand_model::{ControllerId, HostName};

use super::Ms;
use super::context::{SimContext, SimEvent};

/// Something that sends and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Host(usize),
    Controller(usize),
    Store,
}

/// One end of a stream. The dialler's is side 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct End {
    stream: u64,
    side: usize,
}

#[derive(Debug)]
pub(super) enum Packet {
    /// An agent's handshake, which proves its name.
    Dial(HostName),
    /// A gateway's handshake with the leader.
    Link(ControllerId),
    Accept,
    FromAgent(FromAgent),
    ToAgent(ToAgent),
    HostMessage(HostMessage),
    LeaderMessage(LeaderMessage),
    Ping,
    Pong,
    Close(Closing),
}

/// Hinders what goes from one node to another, where None stands for any.
#[derive(Clone, Copy, Debug)]
pub(super) struct Obstacle {
    pub from: Option<Node>,
    pub to: Option<Node>,
    pub until: Ms,
    /// What it adds to each packet's delay. With none, nothing passes.
    pub lag: Option<Ms>,
}

#[derive(Default)]
pub(super) struct Network {
    streams: BTreeMap<u64, Stream>,
    opened: u64,
    pub obstacles: Vec<Obstacle>,
}

struct Stream {
    nodes: [Node; 2],
    /// What is on its way to each side, and when it arrives.
    queues: [VecDeque<(Ms, Packet)>; 2],
    closed: [bool; 2],
    swallowed: bool,
}

impl Network {
    pub fn node(&self, end: End) -> Option<Node> {
        self.streams.get(&end.stream).map(|stream| stream.nodes[end.side])
    }

    /// The ends that a node has not closed, each with the node at the other end.
    pub fn ends(&self, node: Node) -> Vec<(End, Node)> {
        let ends = self.streams.iter().flat_map(|(id, stream)| [0, 1].map(|side| (End { stream: *id, side }, stream)));
        let open = ends.filter(|(end, stream)| stream.nodes[end.side] == node && !stream.closed[end.side]);
        open.map(|(end, stream)| (end, stream.nodes[1 - end.side])).collect()
    }

    /// From now on nothing arrives, and neither side is told.
    pub fn swallow(&mut self, end: End) {
        if let Some(stream) = self.streams.get_mut(&end.stream) {
            stream.swallowed = true;
            stream.queues = Default::default();
        }
    }

    /// Until when nothing passes this way, if that is so now.
    pub fn cut_until(&self, now: Ms, from: Node, to: Node) -> Option<Ms> {
        self.between(now, from, to).filter(|obstacle| obstacle.lag.is_none()).map(|obstacle| obstacle.until).max()
    }

    fn between(&self, now: Ms, from: Node, to: Node) -> impl Iterator<Item = &Obstacle> {
        self.obstacles.iter().filter(move |obstacle| {
            let (source, sink) = (obstacle.from.unwrap_or(from), obstacle.to.unwrap_or(to));
            now < obstacle.until && (source, sink) == (from, to) && from != to
        })
    }
}

impl SimContext {
    /// Opens a stream with a handshake, and returns the dialler's end.
    pub fn dial(&mut self, from: Node, to: Node, handshake: Packet) -> End {
        self.network.opened += 1;
        let end = End { stream: self.network.opened, side: 0 };
        let stream = Stream { nodes: [from, to], queues: Default::default(), closed: [false; 2], swallowed: false };
        self.network.streams.insert(end.stream, stream);
        self.send(end, handshake);
        end
    }

    pub fn send(&mut self, from: End, packet: Packet) {
        let (to, latency) = (from.other(), self.latency());
        let Some(Stream { nodes, closed: [false, false], swallowed: false, .. }) = self.network.streams.get(&to.stream)
        else {
            return;
        };
        let lags = self.network.between(self.now, nodes[from.side], nodes[to.side]).filter_map(|obstacle| obstacle.lag);
        let delay = latency + lags.sum::<Ms>();
        let now = self.now;
        self.network
            .streams
            .entry(to.stream)
            .and_modify(|stream| stream.queues[to.side].push_back((now + delay, packet)));
        self.after(delay, SimEvent::Deliver(to));
    }

    /// Nothing more is sent or received at this end. The other end learns of it after what is already on its way.
    pub fn close(&mut self, end: End, closing: Closing) {
        self.send(end, Packet::Close(closing));
        let Some(stream) = self.network.streams.get_mut(&end.stream) else { return };
        stream.closed[end.side] = true;
        stream.queues[end.side].clear();
        if stream.closed == [true; 2] {
            self.network.streams.remove(&end.stream);
        }
    }

    /// A process has died. If its machine went with it, its peers may never be told.
    pub fn close_all(&mut self, node: Node, quietly: bool) {
        for (end, _) in self.network.ends(node) {
            if quietly {
                self.network.swallow(end);
            }
            self.close(end, Closing::retry("its process died"));
        }
    }

    /// Loses what is on its way, and tells both ends that the stream is broken.
    pub fn reset(&mut self, end: End) {
        if let Some(stream) = self.network.streams.get_mut(&end.stream) {
            stream.queues = [0, 1].map(|_| VecDeque::from([(self.now, Packet::Close(Closing::retry("reset")))]));
            stream.swallowed = true;
        }
        for end in [end, end.other()] {
            let delay = self.latency();
            self.after(delay, SimEvent::Deliver(end));
        }
    }

    /// The next packet that has arrived at this end.
    pub fn receive(&mut self, end: End) -> Option<Packet> {
        let stream = self.network.streams.get(&end.stream).filter(|stream| !stream.closed[end.side])?;
        stream.queues[end.side].front().filter(|(due, _)| *due <= self.now)?;
        if let Some(until) = self.network.cut_until(self.now, stream.nodes[1 - end.side], stream.nodes[end.side]) {
            self.after(until - self.now, SimEvent::Deliver(end));
            return None;
        }
        let (_, packet) = self.network.streams.get_mut(&end.stream)?.queues[end.side].pop_front()?;
        if let Packet::Close(closing) = &packet {
            self.close(end, closing.clone());
        }
        Some(packet)
    }

    /// A node runs again. It finds its timers and its sockets in any order.
    pub fn thaw(&mut self, node: Node) {
        for (end, _) in self.network.ends(node) {
            let delay = self.rng.u64(..3);
            self.after(delay, SimEvent::Deliver(end));
        }
        let at = self.now + self.rng.u64(..3);
        self.alarm(node, at);
    }
}

impl End {
    fn other(self) -> End {
        End { side: 1 - self.side, ..self }
    }
}
