//! The requests in flight, so that a hung engine shows before any request ends.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use slab::Slab;

use super::series::SeriesSet;
use crate::base::clock::Stamp;
use crate::base::named_enum;
use crate::base::threads::lock;
use crate::config::Stall;
use crate::dialect::Dialect;
use crate::explain::{Account, Key};
use crate::export::otlp::SpanContext;

named_enum! {
    pub enum Phase {
        Waiting = "waiting",
        Streaming = "streaming",
        Unary = "unary",
    }
}

#[derive(Clone)]
pub struct Identity {
    pub dialect: &'static Dialect,
    pub model: Option<Arc<str>>,
    pub stream: bool,
    pub request_bytes: usize,
}

/// Written by its worker and by the explaining thread, and read by scrapes.
pub struct OpenRequest {
    /// Zero until the first chunk.
    last_chunk: AtomicU64,
    first_chunk: AtomicU64,
    silence_is_excused: AtomicBool,
    pub key: Key,
    pub start: Stamp,
    pub labels: BTreeMap<String, String>,
    pub identity: Mutex<Identity>,
    /// Whichever is known first: the client's, the server's, or ours once another must name it.
    pub id: OnceLock<String>,
    /// Looked up once, at the first chunk or the end: only then is it known what its names are worth.
    pub set: OnceLock<Arc<SeriesSet>>,
    pub account: Mutex<Account>,
    /// Set if spans are exported.
    pub span: OnceLock<Box<SpanContext>>,
}

impl OpenRequest {
    pub fn new(
        key: Key,
        start: Stamp,
        labels: BTreeMap<String, String>,
        identity: Identity,
    ) -> Arc<Self> {
        Arc::new(Self {
            last_chunk: AtomicU64::new(0),
            first_chunk: AtomicU64::new(0),
            silence_is_excused: AtomicBool::new(false),
            identity: Mutex::new(identity),
            id: OnceLock::new(),
            set: OnceLock::new(),
            span: OnceLock::new(),
            account: Mutex::new(Account::new(start)),
            key,
            start,
            labels,
        })
    }

    /// Returns whether this is news: chunks that came together are one sign of life.
    pub fn progress(&self, at: Stamp) -> bool {
        let (at, last) = (at.as_nanos().max(1), self.last_chunk.load(Relaxed));
        if last == 0 {
            self.first_chunk.store(at, Relaxed);
        }
        self.last_chunk.store(at, Relaxed);
        at != last
    }

    pub fn first_chunk(&self) -> Option<Stamp> {
        Some(self.first_chunk.load(Relaxed)).filter(|at| *at > 0).map(Stamp::from_nanos)
    }

    pub fn excuse_silence(&self) {
        self.silence_is_excused.store(true, Relaxed);
    }

    fn view(self: Arc<Self>, stall: &Stall, now: Stamp) -> OpenView {
        let identity = lock(&self.identity).clone();
        let is_excused = self.silence_is_excused.load(Relaxed);
        let last_chunk = self.last_chunk.load(Relaxed);
        let (phase, threshold) = match identity.stream {
            false => (Phase::Unary, stall.unary),
            // An unreadable stream shows no chunk, which does not mean that it is waiting.
            true if last_chunk == 0 && !is_excused => (Phase::Waiting, stall.waiting),
            true => (Phase::Streaming, stall.streaming),
        };
        let silence = now.since(self.start.max(Stamp::from_nanos(last_chunk)));
        let is_stalled = silence > threshold.0 && !is_excused;
        OpenView { identity, phase, age: now.since(self.start), silence, is_stalled, request: self }
    }
}

pub struct OpenView {
    pub identity: Identity,
    pub phase: Phase,
    pub age: Duration,
    pub silence: Duration,
    pub is_stalled: bool,
    pub request: Arc<OpenRequest>,
}

impl OpenView {
    /// Sorts the stalled first, then streams before the others, and then the oldest.
    pub fn urgency(&self) -> impl Ord + use<> {
        (!self.is_stalled, self.phase == Phase::Unary, std::cmp::Reverse(self.age))
    }
}

pub struct OpenRequests {
    by_worker: Box<[Mutex<Slab<Arc<OpenRequest>>>]>,
    count: AtomicU64,
    ended: Mutex<Ended>,
}

/// What the requests that are over have shown of the engine.
#[derive(Clone, Copy, Default)]
struct Ended {
    last_output: Stamp,
    /// The span over which one stream after another has given up without any output.
    unanswered_from: Stamp,
    unanswered_until: Stamp,
}

/// Clients that give up and ask again leave no longer a pause than this.
const RETRY_PAUSE: Duration = Duration::from_secs(10);

impl OpenRequests {
    pub fn new(workers: usize) -> Self {
        Self {
            by_worker: (0..workers).map(|_| Mutex::default()).collect(),
            count: 0.into(),
            ended: Mutex::default(),
        }
    }

    /// Returns its slot, and how many other requests were in flight.
    pub fn insert(&self, worker: usize, request: &Arc<OpenRequest>) -> (usize, u64) {
        (
            lock(&self.by_worker[worker]).insert(Arc::clone(request)),
            self.count.fetch_add(1, Relaxed),
        )
    }

    pub fn remove(&self, worker: usize, key: usize) {
        lock(&self.by_worker[worker]).try_remove(key);
        self.count.fetch_sub(1, Relaxed);
    }

    /// A request has ended. `is_answered` if that end came from a working engine.
    pub fn note_end(&self, request: &OpenRequest, end: Stamp, is_answered: bool) {
        let mut ended = lock(&self.ended);
        let last_chunk = Stamp::from_nanos(request.last_chunk.load(Relaxed));
        ended.last_output = ended.last_output.max(if is_answered { end } else { last_chunk });
        if !is_answered && lock(&request.identity).stream {
            if request.start > ended.unanswered_until + RETRY_PAUSE {
                ended.unanswered_from = request.start;
            }
            ended.unanswered_until = ended.unanswered_until.max(end);
        }
    }

    /// How many streams are open, if the engine has hung: it has owed output to some stream, and given
    /// none to any, for longer than a stream may be silent. Otherwise zero.
    pub fn hung_streams(&self, stall: &Stall, now: Stamp) -> usize {
        let mut streams = self.view(stall, now);
        streams.retain(|request| request.identity.stream);
        let ended = *lock(&self.ended);
        let latest_sign = |view: &OpenView| match view.request.silence_is_excused.load(Relaxed) {
            true => now,
            false => Stamp::from_nanos(view.request.last_chunk.load(Relaxed)),
        };
        let last_output = streams.iter().map(latest_sign).fold(ended.last_output, Stamp::max);
        let shows_hang = |view: &OpenView| {
            let start = view.request.start;
            let is_retry = start <= ended.unanswered_until + RETRY_PAUSE;
            let (owed_since, threshold) = match view.phase {
                Phase::Waiting if is_retry => (start.min(ended.unanswered_from), stall.waiting),
                Phase::Waiting => (start, stall.waiting),
                _ => (start, stall.streaming),
            };
            now.since(owed_since.max(last_output)) > threshold.0
        };
        if streams.iter().any(shows_hang) { streams.len() } else { 0 }
    }

    pub fn view(&self, stall: &Stall, now: Stamp) -> Vec<OpenView> {
        let mut requests = Vec::new();
        for table in &self.by_worker {
            requests.extend(lock(table).iter().map(|(_, request)| Arc::clone(request)));
        }
        requests.into_iter().map(|request| request.view(stall, now)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phase_has_its_own_threshold() {
        let at = |seconds| Stamp::default() + Duration::from_secs(seconds);
        let table = OpenRequests::new(1);
        let state = |now| {
            let view = &table.view(&Stall::default(), at(now))[0];
            (view.phase, view.is_stalled)
        };
        let dialect = crate::dialect::by_name("openai_chat").unwrap();
        let identity = Identity { dialect, model: None, stream: false, request_bytes: 0 };
        let request = OpenRequest::new(0, at(0), BTreeMap::new(), identity);
        let (key, _) = table.insert(0, &request);
        assert_eq!((state(599), state(601)), ((Phase::Unary, false), (Phase::Unary, true)));
        lock(&request.identity).stream = true;
        assert_eq!((state(59), state(61)), ((Phase::Waiting, false), (Phase::Waiting, true)));
        request.progress(at(100));
        assert_eq!((state(114), state(116)), ((Phase::Streaming, false), (Phase::Streaming, true)));
        request.excuse_silence();
        assert_eq!(state(9999), (Phase::Streaming, false));
        table.remove(0, key);
        assert!(table.view(&Stall::default(), at(0)).is_empty());
    }

    #[test]
    fn a_hang_shows_while_requests_keep_coming_or_give_up() {
        let at = |seconds| Stamp::default() + Duration::from_secs(seconds);
        let (table, dialect) =
            (OpenRequests::new(1), crate::dialect::by_name("openai_chat").unwrap());
        let open = |start| {
            let identity = Identity { dialect, model: None, stream: true, request_bytes: 0 };
            let request = OpenRequest::new(0, at(start), BTreeMap::new(), identity);
            (table.insert(0, &request).0, request)
        };
        let hung = |now| table.hung_streams(&Stall::default(), at(now));
        for start in [100, 130] {
            let (slot, impatient) = open(start);
            assert_eq!(hung(start + 25), 0);
            table.note_end(&impatient, at(start + 25), false);
            table.remove(0, slot);
        }
        let (_, waiting) = open(158);
        assert_eq!((hung(159), hung(161)), (0, 1));
        waiting.progress(at(162));
        open(175);
        assert_eq!((hung(176), hung(178)), (0, 2));
        table.note_end(&open(178).1, at(179), true);
        assert_eq!(hung(180), 0);
    }
}
