//! Histograms and counters: by label set, and for the whole process.

pub mod histogram;
pub mod labels;
mod routes;
pub mod series;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use self::histogram::Histogram;
use self::labels::{Claim, LabelSets};
use self::routes::ForwardedRoutes;
use self::series::{Filing, SeriesSet};
use base::config::Config;
use base::time::{Span, Stamp};
use record::{Doubt, Figure, Outcome, Record, Unmeasured};
use tokenclock_core::meter::{Latency, Sample};
use tokenclock_core::pipeline::{Completed, Event, Request};

pub const DELAY_BUCKETS: [f64; 13] =
    [25e-6, 50e-6, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.1, 1.0, 10.0];

/// The names of the figures that exist only as samples.
pub const SAMPLED_FIGURES: [&str; 3] = ["first_answer", "inter_chunk", "inter_token"];

/// A request's label set. It is looked up at the first chunk or at the end, since only then is it
/// known whether the upstream knows its names.
pub type Filed = Option<Arc<SeriesSet>>;

/// What has no label of a request's.
#[derive(Clone, Default)]
pub struct Totals {
    pub reply_delay: Histogram,
    pub request_delay: Histogram,
    pub unmeasured: [u64; Unmeasured::ALL.len()],
    pub withheld: [[u64; Doubt::ALL.len()]; Figure::ALL.len()],
    pub estimated: [u64; SAMPLED_FIGURES.len()],
    pub other_traffic: [u64; Outcome::ALL.len()],
    /// How often label sets have been removed, and their counts with them.
    pub expiries: u64,
}

/// What a scrape or the live page reads, while the store goes on.
pub struct Snapshot {
    pub config: Arc<Config>,
    pub sets: Vec<Arc<SeriesSet>>,
    /// The models that have a label, and how many more may show while their first request waits.
    pub models: (Vec<String>, usize),
    pub totals: Totals,
    pub forwarded_routes: BTreeMap<String, u64>,
}

pub struct Store {
    config: Arc<Config>,
    sets: LabelSets,
    totals: Totals,
    forwarded_routes: ForwardedRoutes,
    now: Stamp,
    next_expiry: Stamp,
}

impl Store {
    pub fn new(config: &Arc<Config>) -> Self {
        Self {
            config: Arc::clone(config),
            sets: LabelSets::new(config),
            totals: Totals::default(),
            forwarded_routes: ForwardedRoutes::default(),
            now: Stamp::default(),
            next_expiry: Stamp::default(),
        }
    }

    /// Also frees the series of label values that have been idle too long.
    pub fn advance(&mut self, now: Stamp, config: &Arc<Config>) {
        self.now = now;
        if !Arc::ptr_eq(config, &self.config) {
            self.sets.pin(config);
            self.config = Arc::clone(config);
        }
        if now >= self.next_expiry {
            self.next_expiry = now + Duration::from_secs(1);
            self.totals.expiries += u64::from(self.sets.expire(now));
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            config: Arc::clone(&self.config),
            sets: self.sets.all(),
            models: self.sets.models(),
            totals: self.totals.clone(),
            forwarded_routes: self.forwarded_routes.counts().clone(),
        }
    }

    pub fn set_of<'a>(&mut self, request: &'a mut Request<Filed>) -> &'a SeriesSet {
        let set = request.notes.take().unwrap_or_else(|| {
            let claim = match request.end.as_ref().map(|end| end.outcome) {
                None | Some(Outcome::Ok) => Claim::Served,
                Some(Outcome::Rejected | Outcome::Overloaded) => Claim::Refused,
                Some(_) => Claim::Unproven,
            };
            let values = request.label_values(&self.config);
            self.sets.resolve(request.description.dialect, &values, claim, self.now)
        });
        request.notes.insert(set)
    }

    pub fn add_samples(&mut self, request: &mut Request<Filed>, samples: &[Sample], chunks: u64) {
        let bytes = request.description.request_bytes;
        let trace_id = request.origin.sampled_trace_id();
        let mut series = self.set_of(request).series();
        series.chunks += chunks;
        for sample in samples {
            series.add_sample(*sample, bytes, Filing { config: &self.config, trace_id });
            let figure = match sample.of {
                // A withheld TTFT is counted from its record.
                _ if !sample.is_doubtful => continue,
                Latency::FirstToken => continue,
                Latency::FirstAnswer => 0,
                Latency::ChunkGap => 1,
                Latency::TokenGap(_) => 2,
            };
            self.totals.estimated[figure] += u64::from(sample.count);
        }
    }

    pub fn add_request(&mut self, request: &mut Request<Filed>, completed: &Completed) {
        let record = &completed.record;
        let trace_id = request.origin.sampled_trace_id();
        let set = self.set_of(request);
        set.touch(self.now);
        let mut series = set.series();
        series.add_request(record, Filing { config: &self.config, trace_id });
        for (slo, is_met) in &completed.verdicts {
            series.add_verdict(slo, *is_met);
        }
        if let Some(reason) = record.unmeasured {
            self.totals.unmeasured[reason as usize] += 1;
        }
        for (figure, doubt) in record.sequences.iter().flat_map(|sequence| sequence.withheld.each())
        {
            let count = &mut self.totals.withheld[figure as usize][doubt as usize];
            *count += 1;
            if *count == 1 {
                tracing::warn!("a {} figure was withheld: {}", figure.name(), doubt.remedy());
            }
        }
    }

    pub fn add_explanation(&mut self, request: &mut Request<Filed>, record: &Record) {
        self.set_of(request).series().add_explanation(record, &self.config);
    }

    pub fn add_traffic(&mut self, event: Event) {
        let totals = &mut self.totals;
        match event {
            Event::Request(..) | Event::Unread(_) => {}
            Event::Unrecorded(reason) => totals.unmeasured[reason as usize] += 1,
            Event::OtherTraffic(outcome, post) => {
                totals.other_traffic[outcome as usize] += 1;
                if let Some(path) = post {
                    self.forwarded_routes.add(&path, outcome == Outcome::Rejected);
                }
            }
            Event::UnknownStream(path) => self.forwarded_routes.hint_at_stream(&path),
            Event::RequestForwarded(delay) => {
                totals.request_delay.observe(&DELAY_BUCKETS, delay.as_secs_f64(), 1);
            }
            Event::ReplyForwarded { arrival, at, pieces } => {
                let least = at.after(arrival.latest);
                let width = arrival.width();
                let mut observe = |delay: Span, count: u32| {
                    totals.reply_delay.observe(&DELAY_BUCKETS, delay.as_secs_f64(), count.into());
                };
                if width < Span::from_micros(250) {
                    return observe(least, pieces);
                }
                // Where in their window they lie is unknown, so they are spread evenly over it.
                (1..=pieces).for_each(|place| {
                    observe(least + width * place.into() / u64::from(pieces + 1), 1)
                });
            }
        }
    }
}
