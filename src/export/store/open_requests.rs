//! The requests in flight, so that a hung engine shows before any request ends.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use slab::Slab;

use crate::base::clock::Stamp;
use crate::base::named_enum;
use crate::base::threads::lock;
use crate::config::Stall;

named_enum! {
    pub enum Phase {
        Waiting = "waiting",
        Streaming = "streaming",
        Unary = "unary",
    }
}

#[derive(Clone, Default)]
pub struct Identity {
    pub protocol: &'static str,
    pub model: Option<Arc<str>>,
    pub stream: bool,
}

/// Written by one worker, and read by scrapes.
#[derive(Default)]
pub struct OpenRequest {
    start: Stamp,
    identity: Mutex<Identity>,
    /// Zero until the first chunk.
    last_chunk: AtomicU64,
    silence_is_excused: AtomicBool,
}

impl OpenRequest {
    pub fn identify(&self, identity: Identity) {
        *lock(&self.identity) = identity;
    }

    pub fn progress(&self, at: Stamp) {
        self.last_chunk.store(at.as_nanos().max(1), Relaxed);
    }

    pub fn excuse_silence(&self) {
        self.silence_is_excused.store(true, Relaxed);
    }

    fn view(&self, stall: &Stall, now: Stamp) -> OpenView {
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
        OpenView { identity, phase, age: now.since(self.start), silence, is_stalled }
    }
}

pub struct OpenView {
    pub identity: Identity,
    pub phase: Phase,
    pub age: Duration,
    pub silence: Duration,
    pub is_stalled: bool,
}

pub struct OpenRequests {
    by_worker: Box<[Mutex<Slab<Arc<OpenRequest>>>]>,
    count: AtomicU64,
}

impl OpenRequests {
    pub fn new(workers: usize) -> Self {
        Self { by_worker: (0..workers).map(|_| Mutex::default()).collect(), count: 0.into() }
    }

    /// Returns the entry, its key, and how many other requests were in flight.
    pub fn insert(&self, worker: usize, start: Stamp) -> (Arc<OpenRequest>, usize, u64) {
        let request = Arc::new(OpenRequest { start, ..OpenRequest::default() });
        let key = lock(&self.by_worker[worker]).insert(Arc::clone(&request));
        (request, key, self.count.fetch_add(1, Relaxed))
    }

    pub fn remove(&self, worker: usize, key: usize) {
        lock(&self.by_worker[worker]).try_remove(key);
        self.count.fetch_sub(1, Relaxed);
    }

    pub fn view(&self, stall: &Stall, now: Stamp) -> Vec<OpenView> {
        let mut requests = Vec::new();
        for table in &self.by_worker {
            requests.extend(lock(table).iter().map(|(_, request)| Arc::clone(request)));
        }
        requests.iter().map(|request| request.view(stall, now)).collect()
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
        let (request, key, _) = table.insert(0, at(0));
        assert_eq!((state(599), state(601)), ((Phase::Unary, false), (Phase::Unary, true)));
        request.identify(Identity { stream: true, ..Identity::default() });
        assert_eq!((state(59), state(61)), ((Phase::Waiting, false), (Phase::Waiting, true)));
        request.progress(at(100));
        assert_eq!((state(114), state(116)), ((Phase::Streaming, false), (Phase::Streaming, true)));
        request.excuse_silence();
        assert_eq!(state(9999), (Phase::Streaming, false));
        table.remove(0, key);
        assert!(table.view(&Stall::default(), at(0)).is_empty());
    }
}
