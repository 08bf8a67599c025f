//! The figures of one label set.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use super::histogram::{Exemplar, Histogram, just_before_now};
use base::config::Config;
use base::lock;
use base::time::Stamp;
use record::{ByCause, Figure, Ledger, Miss, Outcome, PartsSource, Record, TokenSource};
use tokenclock_core::dialect::Operation;
use tokenclock_core::meter::{Latency, Sample};

pub const TOKENS_PER_CHUNK_BUCKETS: [f64; 6] = [1.0, 1.5, 2.0, 4.0, 8.0, 16.0];

const SOURCES: usize = TokenSource::ALL.len();
const OUTCOMES: usize = Outcome::ALL.len();

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SetLabels {
    pub protocol: &'static str,
    pub operation: Operation,
    /// The model, then one value for each configured header.
    pub values: Vec<String>,
}

impl SetLabels {
    pub fn model(&self) -> &str {
        self.values.first().map_or("", String::as_str)
    }
}

/// The pipeline writes, and a scrape takes a copy.
pub struct SeriesSet {
    pub labels: SetLabels,
    pub created: SystemTime,
    series: Mutex<Series>,
    last_used: AtomicU64,
}

impl SeriesSet {
    pub fn new(labels: SetLabels) -> Self {
        Self { labels, created: just_before_now(), series: Mutex::default(), last_used: 0.into() }
    }

    pub fn series(&self) -> MutexGuard<'_, Series> {
        lock(&self.series)
    }

    pub fn touch(&self, now: Stamp) {
        self.last_used.fetch_max(now.as_nanos(), Relaxed);
    }

    pub fn last_used(&self) -> Stamp {
        Stamp::from_nanos(self.last_used.load(Relaxed))
    }
}

#[derive(Clone, Default)]
pub struct Series {
    /// By prompt-size class.
    pub first_token: Vec<Histogram>,
    pub first_answer: Histogram,
    pub abandoned_wait: Histogram,
    pub chunk_gap: Histogram,
    pub token_gap: [Histogram; SOURCES],
    pub per_output_token: [Histogram; SOURCES],
    /// By `stream`, then outcome, like `requests`.
    pub duration: [[Histogram; OUTCOMES]; 2],
    pub input_sizes: Histogram,
    pub output_sizes: Histogram,
    pub tokens_per_chunk: Histogram,
    /// By source.
    pub queue_wait: [Histogram; PartsSource::ALL.len()],
    pub stalled_ms: ByCause,
    pub stalled_others_ms: f64,
    pub time_ms: Ledger,
    pub delay_caused_ms: f64,
    /// What these requests added to their engine's steps.
    pub prefill_work_ms: f64,
    pub decode_work_ms: f64,
    /// By reason.
    pub missed_tokens: [u64; Miss::ALL.len()],
    pub missed_ms: [f64; Miss::ALL.len()],
    pub requests: [[u64; OUTCOMES]; 2],
    pub chunks: u64,
    pub input_tokens: [u64; SOURCES],
    pub output_tokens: [u64; SOURCES],
    pub cached_tokens: u64,
    pub reasoning_tokens: u64,
    /// By name, which outlasts a reload: met, then missed.
    pub slos: std::collections::BTreeMap<String, [u64; 2]>,
}

/// What a request's samples are filed under.
#[derive(Clone, Copy)]
pub struct Filing<'a> {
    pub config: &'a Config,
    pub trace_id: Option<u128>,
}

impl Filing<'_> {
    fn observe(self, histogram: &mut Histogram, bounds: &[f64], value: f64) {
        histogram.observe(bounds, value, 1);
        if let Some(trace_id) = self.trace_id {
            histogram.attach(bounds, Exemplar { trace_id, value, time: SystemTime::now() });
        }
    }
}

impl Series {
    pub fn add_sample(&mut self, sample: Sample, request_bytes: usize, filing: Filing) {
        let buckets = &filing.config.buckets;
        let seconds = sample.seconds();
        let (histogram, bounds) = match sample.of {
            Latency::FirstToken => {
                let sizes = &filing.config.labels.prompt_sizes;
                self.first_token.resize_with(sizes.len() + 1, Histogram::default);
                let class = sizes.partition_point(|size| size.bytes() < request_bytes);
                return filing.observe(&mut self.first_token[class], &buckets.first_token, seconds);
            }
            Latency::FirstAnswer => (&mut self.first_answer, &buckets.first_token),
            Latency::ChunkGap => (&mut self.chunk_gap, &buckets.token_gap),
            Latency::TokenGap(source) => (&mut self.token_gap[source as usize], &buckets.token_gap),
        };
        histogram.observe(bounds, seconds, sample.count.into());
    }

    pub fn add_request(&mut self, record: &Record, filing: Filing) {
        let stream = usize::from(record.stream);
        let outcome = record.outcome as usize;
        let buckets = &filing.config.buckets;
        self.requests[stream][outcome] += 1;
        if let Some(seconds) = record.duration_ms.map(|millis| millis / 1e3) {
            filing.observe(&mut self.duration[stream][outcome], &buckets.duration, seconds);
            if record.is_abandoned_wait() {
                filing.observe(&mut self.abandoned_wait, &buckets.first_token, seconds);
            }
        }
        for sequence in &record.sequences {
            if let Some(tokens) = sequence.tokens_per_chunk {
                self.tokens_per_chunk.observe(&TOKENS_PER_CHUNK_BUCKETS, tokens, 1);
            }
            if let Some((millis, source)) = sequence.sample(Figure::Tpot).zip(sequence.token_source)
            {
                let histogram = &mut self.per_output_token[source as usize];
                filing.observe(histogram, &buckets.token_gap, millis / 1e3);
            }
        }
        if let Some((source, tokens)) = record.processed_input_tokens() {
            self.input_tokens[source as usize] += tokens;
            self.input_sizes.observe(&buckets.tokens, tokens as f64, 1);
        }
        for (source, tokens) in record.output_tokens() {
            self.output_tokens[source as usize] += tokens;
        }
        if let Some(tokens) = record.total_output_tokens() {
            self.output_sizes.observe(&buckets.tokens, tokens as f64, 1);
        }
        let usage = record.usage.unwrap_or_default();
        self.cached_tokens += usage.cached_tokens.map_or(0, u64::from);
        self.reasoning_tokens += usage.reasoning_tokens.map_or(0, u64::from);
    }

    pub fn add_explanation(&mut self, record: &Record, config: &Config) {
        self.stalled_ms.add(record.stalled_ms.unwrap_or_default());
        self.stalled_others_ms += record.stalled_others_ms.unwrap_or(0.0);
        self.time_ms.add(&record.time_ms.unwrap_or_default());
        self.delay_caused_ms += record.delay_caused_ms.unwrap_or(0.0);
        let work = record.engine_ms.unwrap_or_default();
        self.prefill_work_ms += work.prefill;
        self.decode_work_ms += work.decode.unwrap_or(0.0);
        if let Some((cache, miss)) =
            record.cache.as_ref().and_then(|cache| Some((cache, cache.miss?)))
        {
            self.missed_tokens[miss as usize] += u64::from(cache.missed_tokens());
            self.missed_ms[miss as usize] += cache.lost_ms.unwrap_or(0.0);
        }
        let stated = || Some((record.server_timing?.queue_ms?, PartsSource::Server));
        let in_parts = record.ttft_parts.and_then(|parts| Some((parts.queue_ms?, parts.source)));
        if let Some((ms, source)) = in_parts.or_else(stated) {
            self.queue_wait[source as usize].observe(&config.buckets.first_token, ms / 1e3, 1);
        }
    }

    pub fn add_verdict(&mut self, slo: &str, met: bool) {
        self.slos.entry(slo.into()).or_default()[usize::from(!met)] += 1;
    }
}
