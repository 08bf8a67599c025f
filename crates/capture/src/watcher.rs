//! The table of connections, and what the passing of time does to it.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use crate::connection::{Connection, Side};
use crate::ports::Ports;
use crate::segment::{Captured, Segment};
use crate::shared::{MemoryShares, Seen, Shared};
use base::time::{Span, Stamp};
use record::Unmeasured;
use tokenclock_core::observe::Settings;
use tokenclock_core::pipeline::{Event, Feed, Unread};

/// A closed connection is remembered for this long.
const LINGER: Span = Span::from_millis(2000);
/// A connection that is silent for this long is forgotten, and picked up again at its next request.
const IDLE: Span = Span::from_millis(3_600_000);
/// After the kernel has dropped packets, a request that stays silent for this long may have ended among them.
const SILENT_AFTER_DROP: Span = Span::from_millis(10_000);
/// If no earlier request has shown itself this long after the capture began, the engine is taken to have had none.
const QUIET_START: Span = Span::from_millis(5000);
/// Both copies of a packet come within microseconds, so few new connections lie between them.
const REMEMBERED_FIRST_SEGMENTS: usize = 64;

/// The client's address, and the server's.
type Ends = (SocketAddr, SocketAddr);

pub struct Watcher {
    ports: Ports,
    shared: Shared,
    /// Traffic chooses the keys, so this needs the standard hasher, which cannot be made to collide.
    connections: HashMap<Ends, Box<Connection>>,
    most_connections: usize,
    /// The sequence and acknowledgement numbers of the segments with which the latest connections were first seen.
    first_segments: VecDeque<(u32, Option<u32>, Ends)>,
    began: Option<Stamp>,
    dropped_at: Option<Stamp>,
}

impl Watcher {
    pub fn new(ports: Ports, settings: Arc<Settings>, feed: Arc<Feed>) -> Self {
        let shares = MemoryShares::of(&settings.limits);
        let shared = Shared {
            settings,
            feed,
            seen: Seen::default(),
            free_bytes: shares.reassembly,
            free_exchanges: shares.exchanges,
            unread_until: None,
            without_nagle: Default::default(),
        };
        Self {
            ports,
            shared,
            connections: HashMap::new(),
            most_connections: shares.connections,
            first_segments: VecDeque::new(),
            began: None,
            dropped_at: None,
        }
    }

    pub fn seen(&self) -> &Seen {
        &self.shared.seen
    }

    /// Items come in the order of their times.
    pub fn take(&mut self, item: Captured) {
        match item {
            Captured::Segment(segment) => self.segment(segment),
            Captured::Dropped(at, _) => {
                self.shared.note_unread(at);
                self.dropped_at = Some(at);
            }
            Captured::ClockSet(moment) => {
                self.forget_all(Unmeasured::LostPackets, moment.now);
                self.began = Some(moment.now);
            }
        }
    }

    fn segment(&mut self, segment: Segment) {
        let (from, to) = (segment.from, segment.to);
        // A client's own port can happen to be a watched one too.
        let is_from_server = self.ports.contains(from.port())
            && (!self.ports.contains(to.port())
                || match segment.syn {
                    true => segment.ack.is_some(),
                    false => self.connections.contains_key(&(to, from)),
                });
        let seen = &mut self.shared.seen;
        let (side, ends, count) = match is_from_server {
            true => (Side::Server, (to, from), &mut seen.segments_from_server),
            false => (Side::Client, (from, to), &mut seen.segments_to_server),
        };
        *count += 1;
        if let Some(connection) = self.connections.get_mut(&ends) {
            let is_reused = segment.syn
                && side == Side::Client
                && connection.opening.is_none_or(|(seq, _)| seq != segment.seq);
            if !is_reused {
                return connection.segment(side, segment, &mut self.shared);
            }
            connection.close(Unmeasured::LostPackets, segment.at, &mut self.shared);
        } else if self.connections.len() >= self.most_connections {
            self.make_room(segment.at);
        }
        let mut connection = Box::new(Connection::new(&segment, side));
        // NAT, as of Docker's published ports, shows one connection under two pairs of addresses.
        let is_copy = |&(seq, ack, other): &(u32, Option<u32>, Ends)| {
            (seq, ack) == (segment.seq, segment.ack)
                && other != ends
                && other.0.port() == ends.0.port()
        };
        if self.first_segments.iter().any(is_copy) {
            connection.ignore();
        }
        self.first_segments.truncate(REMEMBERED_FIRST_SEGMENTS);
        self.first_segments.push_front((segment.seq, segment.ack, ends));
        connection.segment(side, segment, &mut self.shared);
        self.connections.insert(ends, connection);
    }

    /// Forgets the connections that carry no request. That is most of a full table, since far fewer exchanges are allowed.
    fn make_room(&mut self, now: Stamp) {
        let shared = &mut self.shared;
        self.connections.retain(|_, connection| {
            if !connection.conversation.has_exchange() {
                connection.close(Unmeasured::MemoryBudget, now, shared);
            }
            connection.conversation.has_exchange()
        });
    }

    /// Call this about ten times a second of the capture's time.
    pub fn advance(&mut self, now: Stamp) {
        let (shared, mut running) = (&mut self.shared, 0);
        let doubted = self.dropped_at.take_if(|at| now.after(*at) > SILENT_AFTER_DROP);
        self.connections.retain(|_, connection| {
            connection.expire(now, shared);
            if doubted > Some(connection.last_seen) && connection.conversation.has_exchange() {
                connection.conversation.lose(Unmeasured::LostPackets, now, shared);
            }
            running += u32::from(connection.conversation.runs_unread(now));
            let is_over =
                now.after(connection.last_seen) > if connection.is_over() { LINGER } else { IDLE };
            if is_over {
                connection.close(Unmeasured::MissedEnd, now, shared);
            }
            !is_over
        });
        let began = *self.began.get_or_insert(now);
        let until = shared.unread_until.max((now.after(began) < QUIET_START).then_some(began));
        shared.feed.offer(Event::Unread(Unread { at: now, running, until }));
    }

    /// The requests that are still open are recorded as unmeasured, for this reason.
    pub fn forget_all(&mut self, reason: Unmeasured, now: Stamp) {
        let mut all: Vec<_> = self.connections.drain().collect();
        all.sort_by_key(|(ends, _)| *ends);
        all.into_iter()
            .for_each(|(_, mut connection)| connection.close(reason, now, &mut self.shared));
    }
}
