//! Prometheus metrics and the request log. Knows no wire format but its own.

mod encode;
mod families;
mod histogram;
mod labels;
mod open_requests;
mod openmetrics;
mod overview;
mod request_log;
mod series;
pub mod slo;
mod tracker;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

pub use encode::Format;
pub use overview::{History, Overview};
pub use request_log::RequestLog;
pub use tracker::WorkerExporter;

use self::histogram::Histogram;
use self::labels::LabelSets;
use self::open_requests::OpenRequests;
use self::overview::Slowest;
use crate::budget::Budget;
use crate::clock::Stamp;
use crate::config::Config;
use crate::load::Load;
use crate::meter::Outcome;
use crate::tokenizer::Counter;
use crate::unmeasured::Unmeasured;

const FORWARD_DELAY_BUCKETS: [f64; 13] =
    [25e-6, 50e-6, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 1.0, 10.0];

pub struct Exporter {
    config: Arc<Config>,
    load: Arc<Load>,
    budget: Arc<Budget>,
    /// Locked once per request, never per chunk.
    sets: Mutex<LabelSets>,
    open: OpenRequests,
    slowest: Mutex<Slowest>,
    forward_delays: Box<[ForwardDelay]>,
    started: AtomicU64,
    unmeasured: [AtomicU64; Unmeasured::ALL.len()],
    other_traffic: [AtomicU64; Outcome::ALL.len()],
    counter: Option<Counter>,
    log: Option<RequestLog>,
}

#[derive(Default)]
#[repr(align(128))]
struct ForwardDelay(Mutex<Histogram>);

impl Exporter {
    /// Loads the tokenizers and opens the log.
    pub fn new(
        config: &Arc<Config>,
        workers: usize,
        load: &Arc<Load>,
        budget: &Arc<Budget>,
    ) -> Result<Arc<Self>> {
        let counter = Counter::for_config(config, budget)?;
        let open_log = |path| RequestLog::open(path, config.limits.log_queue);
        Ok(Arc::new(Self {
            config: Arc::clone(config),
            load: Arc::clone(load),
            budget: Arc::clone(budget),
            // The last shard is the tokenizer thread's.
            sets: Mutex::new(LabelSets::new(config, workers + 1)),
            open: OpenRequests::new(workers),
            slowest: Mutex::default(),
            forward_delays: (0..workers).map(|_| ForwardDelay::default()).collect(),
            started: AtomicU64::default(),
            unmeasured: Default::default(),
            other_traffic: Default::default(),
            counter,
            log: config.request_log.as_deref().map(open_log).transpose()?,
        }))
    }

    pub fn has_tokenizer(&self) -> bool {
        self.counter.is_some()
    }

    pub fn scrape(&self, format: Format, out: &mut dyn std::io::Write) -> Result<()> {
        encode::write(format, families::gather(self, Stamp::now()), out)
    }

    pub fn reopen_log(&self) {
        self.log.iter().for_each(RequestLog::reopen);
    }

    /// Waits, for a bounded time, until every request that has ended is in the log.
    pub fn flush(&self) {
        let patience = Duration::from_secs(2);
        self.counter.iter().for_each(|counter| counter.flush(patience));
        if self.log.as_ref().is_some_and(|log| !log.flush(patience)) {
            tracing::warn!("the request log did not take its last records in time");
        }
    }
}

fn increment(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

/// A panic elsewhere must not stop the metrics: at worst, one sample is half recorded.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
