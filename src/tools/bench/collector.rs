//! Takes the meter's findings for the load generator's own requests.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use indicatif::ProgressBar;

use crate::base::clock::{Arrival, Stamp};
use crate::base::threads::lock;
use crate::dialect::Prompt;
use crate::meter::{ChunkSamples, Measurement, TokenGap};
use crate::observe::{Description, Origin, Recorder, Tracker};

pub struct Finished {
    /// The request's place in the run.
    pub number: usize,
    pub measurement: Measurement,
    pub token_gaps: Vec<TokenGap>,
}

/// Texts are tokenized after the run, so that counting them disturbs no timing.
pub struct Collector {
    pub finished: Mutex<Vec<Finished>>,
    in_flight: AtomicU64,
    keeps_text: bool,
    progress: ProgressBar,
}

impl Collector {
    pub fn new(keeps_text: bool, progress: ProgressBar) -> Arc<Self> {
        Arc::new(Self {
            finished: Mutex::default(),
            in_flight: AtomicU64::new(0),
            keeps_text,
            progress,
        })
    }
}

/// Also sent as `x-request-id`, so that a proxy's log can be joined to ours.
pub fn request_id(number: usize) -> String {
    format!("bench-{number}")
}

impl Recorder for Arc<Collector> {
    fn open(&self, origin: &Origin, _: &Description, _: Stamp) -> Box<dyn Tracker> {
        let number =
            origin.request_id.as_deref().and_then(|id| id.strip_prefix("bench-")?.parse().ok());
        Box::new(Collecting {
            collector: Arc::clone(self),
            number: number.unwrap_or(usize::MAX),
            in_flight_at_start: self.in_flight.fetch_add(1, Relaxed),
            token_gaps: Vec::new(),
        })
    }
}

struct Collecting {
    collector: Arc<Collector>,
    number: usize,
    in_flight_at_start: u64,
    token_gaps: Vec<TokenGap>,
}

impl Tracker for Collecting {
    fn describe(&mut self, _: &Description) {}

    fn count_tokens(&mut self, _: Option<Prompt>) -> bool {
        self.collector.keeps_text
    }

    fn chunk(&mut self, samples: ChunkSamples, _: Arrival) {
        self.token_gaps.extend(samples.token_gap);
    }

    fn close(self: Box<Self>, mut measurement: Measurement) {
        let Self { collector, number, in_flight_at_start, mut token_gaps } = *self;
        measurement.record().in_flight_at_start = in_flight_at_start;
        token_gaps.extend(measurement.last_samples().filter_map(|samples| samples.token_gap));
        collector.in_flight.fetch_sub(1, Relaxed);
        collector.progress.inc(1);
        lock(&collector.finished).push(Finished { number, measurement, token_gaps });
    }
}
