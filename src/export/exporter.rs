//! Everything that the process has measured, and where it goes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::feed::{Feed, Message};
use super::otlp::Otlp;
use super::recent::Recent;
use super::request_log::RequestLog;
use super::slowest::Slowest;
use super::store::histogram::Histogram;
use super::store::labels::LabelSets;
use super::store::open_requests::OpenRequests;
use super::store::routes::ForwardedRoutes;
use crate::base::budget::Budget;
use crate::base::clock::Stamp;
use crate::base::gauge::Load;
use crate::base::threads::lock;
use crate::config::Config;
use crate::record::Unmeasured;
use crate::record::{Doubt, Figure, Outcome, Sample};
use crate::tokenizer::TokenizerQueues;

pub const DELAY_BUCKETS: [f64; 13] =
    [25e-6, 50e-6, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 1.0, 10.0];

pub struct Exporter {
    /// As it was at the start. `current` has the settings that a reload changes.
    pub(super) config: Arc<Config>,
    pub(super) reloaded: Mutex<Arc<Config>>,
    /// Those that were applied, those that failed, and whether the latest failed.
    pub(super) reloads: [AtomicU64; 3],
    pub(super) load: Arc<Load>,
    pub(super) budget: Arc<Budget>,
    /// Locked once per request, never per chunk.
    pub(super) sets: Mutex<LabelSets>,
    pub(super) open: OpenRequests,
    /// One for each worker, unless explaining is off.
    pub(super) feeds: Box<[Feed]>,
    pub(super) instance: String,
    /// Tells the ids that this process gives from those of others.
    pub(super) run: u32,
    pub(super) since: Stamp,
    pub(super) forwarded_routes: Mutex<ForwardedRoutes>,
    pub(super) recent: Mutex<Recent>,
    pub(super) slowest: Mutex<Slowest>,
    /// By worker.
    pub(super) delays: Box<[OwnDelays]>,
    /// How often label sets have been removed, and their counts with them.
    pub(super) expiries: AtomicU64,
    pub(super) unexplained: AtomicU64,
    pub(super) started: AtomicU64,
    pub(super) unmeasured: [AtomicU64; Unmeasured::ALL.len()],
    pub(super) withheld: [[AtomicU64; Doubt::ALL.len()]; Figure::ALL.len()],
    pub(super) read_late: [AtomicU64; Sample::ALL.len()],
    pub(super) other_traffic: [AtomicU64; Outcome::ALL.len()],
    pub(super) tokenizers: Option<TokenizerQueues>,
    pub(super) log: Option<RequestLog>,
    pub(super) otlp: OnceLock<Otlp>,
}

#[derive(Default)]
#[repr(align(128))]
pub struct OwnDelays {
    pub reply: Mutex<Histogram>,
    pub request: Mutex<Histogram>,
}

impl Exporter {
    /// Where threads other than the workers put their samples.
    pub(super) fn background_shard(&self) -> usize {
        self.delays.len()
    }

    pub fn current(&self) -> Arc<Config> {
        Arc::clone(&lock(&self.reloaded))
    }

    /// `None` if the reload failed.
    pub fn note_reload(&self, config: Option<&Arc<Config>>) {
        increment(&self.reloads[usize::from(config.is_none())]);
        self.reloads[2].store(config.is_none().into(), Relaxed);
        if let Some(config) = config {
            lock(&self.sets).pin(config);
            *lock(&self.reloaded) = Arc::clone(config);
        }
    }

    pub fn hung_streams(&self, now: Stamp) -> usize {
        self.open.hung_streams(&self.current().stall, now)
    }

    pub fn has_tokenizer(&self) -> bool {
        self.tokenizers.is_some()
    }

    /// Frees the series of label values that have been idle too long.
    pub fn expire_labels(&self, now: Stamp) {
        if lock(&self.sets).expire(now) {
            increment(&self.expiries);
        }
    }

    pub fn reopen_log(&self) {
        if let Some(log) = &self.log {
            log.reopen();
        }
    }

    /// Waits until every request that has ended is in the log, or is counted as lost.
    pub fn flush(&self) {
        let patience = Duration::from_secs(2);
        if let Some(tokenizers) = &self.tokenizers {
            tokenizers.flush();
        }
        if let Some(feed) = self.feeds.last() {
            let (done, wait) = std::sync::mpsc::channel();
            feed.send(Message::Flush(done));
            _ = wait.recv();
        }
        if let Some(lost @ 1..) = self.log.as_ref().map(|log| log.finish(patience)) {
            tracing::warn!("the request log lost {lost} records since the start");
        }
        if self.otlp.get().is_some_and(|otlp| !otlp.flush(patience)) {
            tracing::warn!("the OTLP receiver did not take the last data in time");
        }
    }
}

pub fn increment(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}
