//! The figures of one label set.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use super::histogram::{Exemplar, Histogram, just_before_now};
use crate::base::clock::Stamp;
use crate::base::threads::lock;
use crate::config::Buckets;
use crate::dialect::{Dialect, Operation};
use crate::meter::{ChunkSamples, TokenGap};
use crate::record::{Cause, Figure, Outcome, PartsSource, Record, TokenSource};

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
    pub fn new(dialect: &Dialect, values: Vec<String>) -> Self {
        Self { protocol: dialect.name, operation: dialect.operation, values }
    }

    pub fn model(&self) -> &str {
        self.values.first().map_or("", String::as_str)
    }
}

/// Each worker writes to a shard of its own, so only a scrape ever contends for its lock.
pub struct SeriesSet {
    pub labels: SetLabels,
    pub created: SystemTime,
    shards: Box<[Shard]>,
    last_used: AtomicU64,
}

#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<Option<Box<Series>>>);

impl SeriesSet {
    pub fn new(labels: SetLabels, shards: usize, now: Stamp) -> Self {
        let shards = (0..shards).map(|_| Shard::default()).collect();
        Self {
            labels,
            created: just_before_now(),
            shards,
            last_used: AtomicU64::new(now.as_nanos()),
        }
    }

    pub fn update(&self, shard: usize, change: impl FnOnce(&mut Series)) {
        change(lock(&self.shards[shard].0).get_or_insert_default());
    }

    pub fn visit(&self, mut read: impl FnMut(&Series)) {
        for shard in &self.shards {
            if let Some(series) = &*lock(&shard.0) {
                read(series);
            }
        }
    }

    pub fn merged(&self) -> Series {
        let mut all = Series::default();
        self.visit(|series| all.merge(series));
        all
    }

    pub fn touch(&self, now: Stamp) {
        self.last_used.fetch_max(now.as_nanos(), Relaxed);
    }

    pub fn last_used(&self) -> Stamp {
        Stamp::from_nanos(self.last_used.load(Relaxed))
    }
}

#[derive(Default)]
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
    /// By cause.
    pub stalled: [Duration; Cause::ALL.len()],
    pub stalled_others: Duration,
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
    pub buckets: &'a Buckets,
    pub size_class: usize,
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
    pub fn add_samples(&mut self, samples: ChunkSamples, filing: Filing) {
        let buckets = filing.buckets;
        if let Some(wait) = samples.first_token {
            let histogram = grown(&mut self.first_token, filing.size_class);
            filing.observe(histogram, &buckets.first_token, wait.as_secs_f64());
        }
        if let Some(wait) = samples.first_answer {
            self.first_answer.observe(&buckets.first_token, wait.as_secs_f64(), 1);
        }
        for (gap, count) in samples.chunk_gaps() {
            self.chunk_gap.observe(&buckets.token_gap, gap.as_secs_f64(), count);
        }
        for gap in samples.token_gaps() {
            self.add_token_gap(gap, buckets);
        }
    }

    fn add_token_gap(&mut self, gap: TokenGap, buckets: &Buckets) {
        let histogram = &mut self.token_gap[gap.source as usize];
        histogram.observe(&buckets.token_gap, gap.each.as_secs_f64(), gap.tokens);
    }

    pub fn add_request(&mut self, record: &Record, filing: Filing) {
        let (stream, outcome) = (usize::from(record.stream), record.outcome as usize);
        let buckets = filing.buckets;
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

    pub fn add_queue_wait(&mut self, record: &Record, buckets: &Buckets) {
        let stated = || Some((record.server_timing?.queue_ms?, PartsSource::Server));
        if let Some((ms, source)) = record
            .ttft_parts
            .and_then(|parts| Some((parts.queue_ms?, parts.source)))
            .or_else(stated)
        {
            self.queue_wait[source as usize].observe(&buckets.first_token, ms / 1e3, 1);
        }
    }

    pub fn add_verdict(&mut self, slo: &str, met: bool) {
        self.slos.entry(slo.into()).or_default()[usize::from(!met)] += 1;
    }

    fn merge(&mut self, other: &Self) {
        fn merge_each(ours: &mut [Histogram], theirs: &[Histogram]) {
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| ours.merge(theirs));
        }
        fn add_each(ours: &mut [u64], theirs: &[u64]) {
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours += theirs);
        }
        for (class, histogram) in other.first_token.iter().enumerate() {
            grown(&mut self.first_token, class).merge(histogram);
        }
        for (slo, verdicts) in &other.slos {
            add_each(self.slos.entry(slo.clone()).or_default().as_mut_slice(), verdicts);
        }
        self.first_answer.merge(&other.first_answer);
        self.abandoned_wait.merge(&other.abandoned_wait);
        self.chunk_gap.merge(&other.chunk_gap);
        self.input_sizes.merge(&other.input_sizes);
        self.output_sizes.merge(&other.output_sizes);
        self.tokens_per_chunk.merge(&other.tokens_per_chunk);
        merge_each(&mut self.token_gap, &other.token_gap);
        merge_each(&mut self.per_output_token, &other.per_output_token);
        merge_each(self.duration.as_flattened_mut(), other.duration.as_flattened());
        add_each(self.requests.as_flattened_mut(), other.requests.as_flattened());
        add_each(&mut self.input_tokens, &other.input_tokens);
        add_each(&mut self.output_tokens, &other.output_tokens);
        merge_each(&mut self.queue_wait, &other.queue_wait);
        self.stalled.iter_mut().zip(other.stalled).for_each(|(ours, theirs)| *ours += theirs);
        self.stalled_others += other.stalled_others;
        self.chunks += other.chunks;
        self.cached_tokens += other.cached_tokens;
        self.reasoning_tokens += other.reasoning_tokens;
    }
}

fn grown<T: Default>(items: &mut Vec<T>, index: usize) -> &mut T {
    if items.len() <= index {
        items.resize_with(index + 1, T::default);
    }
    &mut items[index]
}
