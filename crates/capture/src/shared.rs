//! What the connections of one watcher have in common.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use base::config::Limits;
use base::time::Stamp;
use record::Unmeasured;
use tokenclock_core::observe::Settings;
use tokenclock_core::pipeline::{Event, Feed};

/// How `limits.memory` is divided.
pub struct MemoryShares {
    /// Bytes of packets in the kernel, in the queue that sorts them, and behind holes or in unfinished heads.
    pub kernel: usize,
    pub sorting: usize,
    pub reassembly: usize,
    /// Bytes of events and requests that the observers have yet to parse.
    pub parsing: usize,
    pub connections: usize,
    pub exchanges: usize,
}

impl MemoryShares {
    pub fn of(limits: &Limits) -> Self {
        const CONNECTION_BYTES: usize = 1 << 10;
        const EXCHANGE_BYTES: usize = 12 << 10;
        let sixteenth = limits.memory.bytes() / 16;
        Self {
            kernel: 2 * sixteenth,
            sorting: sixteenth,
            reassembly: sixteenth,
            parsing: 4 * sixteenth,
            connections: (2 * sixteenth / CONNECTION_BYTES).max(4),
            exchanges: limits.streams.min(6 * sixteenth / EXCHANGE_BYTES).max(1),
        }
    }
}

/// Counts of what has come so far, which say why nothing could be measured.
#[derive(Default)]
pub struct Seen {
    pub segments_to_server: u64,
    pub segments_from_server: u64,
    pub cut_segments: u64,
    pub refused_connections: u64,
    /// Requests whose heads were read, whatever their route.
    pub requests: u64,
    /// The replies that have no record since their requests could not be read. For TLS and HTTP/2 it counts connections.
    pub unrecorded: BTreeMap<Unmeasured, u64>,
}

pub(crate) struct Shared {
    pub settings: Arc<Settings>,
    pub feed: Arc<Feed>,
    pub seen: Seen,
    /// What is left of the memory for reassembly, and of the exchanges that may be open.
    pub free_bytes: usize,
    pub free_exchanges: usize,
    /// The latest instant at which a request may have reached the server without our reading it.
    pub unread_until: Option<Stamp>,
    /// The ports whose servers have shown that they turn Nagle's algorithm off.
    pub without_nagle: HashSet<u16>,
}

impl Shared {
    pub fn count_unrecorded(&mut self, reason: Unmeasured, at: Stamp) {
        *self.seen.unrecorded.entry(reason).or_default() += 1;
        self.feed.offer(Event::Unrecorded(reason));
        self.note_unread(at);
    }

    pub fn note_unread(&mut self, at: Stamp) {
        self.unread_until = self.unread_until.max(Some(at));
    }

    /// Returns false, and takes nothing, if there is no room.
    pub fn take_bytes(&mut self, bytes: usize) -> bool {
        self.free_bytes.checked_sub(bytes).map(|left| self.free_bytes = left).is_some()
    }
}
