//! Carries one worker's samples and records into the exporter.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::exporter::{DELAY_BUCKETS, Exporter, increment};
use super::store::labels::{Claim, UNKNOWN};
use super::store::open_requests::{Identity, OpenRequest};
use super::store::series::{Filing, SeriesSet};
use crate::base::clock::{Arrival, Stamp};
use crate::base::threads::lock;
use crate::dialect::{Dialect, Prompt};
use crate::meter::{ChunkSamples, Measurement, Withheld};
use crate::observe::{Description, Origin, Recorder, Tracker};
use crate::record::slo;
use crate::record::{Outcome, Record, Sample};
use crate::tokenizer::Counting;

#[derive(Clone)]
pub struct WorkerExporter {
    exporter: Arc<Exporter>,
    worker: usize,
}

impl WorkerExporter {
    pub fn new(exporter: &Arc<Exporter>, worker: usize) -> Self {
        Self { exporter: Arc::clone(exporter), worker }
    }
}

impl Recorder for WorkerExporter {
    fn open(&self, origin: &Origin, description: &Description, start: Stamp) -> Box<dyn Tracker> {
        increment(&self.exporter.started);
        let (open, key, in_flight_at_start) = self.exporter.open.insert(self.worker, start);
        let header = |label| origin.labels.get(label).cloned().unwrap_or_default();
        let mut tracker = Box::new(RequestTracker {
            home: self.clone(),
            open,
            key,
            in_flight_at_start,
            dialect: description.dialect,
            model: None,
            headers: self.exporter.config.labels.headers.keys().map(header).collect(),
            size_class: 0,
            trace_id: origin.trace_id,
            set: None,
            counting: None,
        });
        tracker.describe(description);
        tracker
    }

    fn other_traffic(&self, outcome: Outcome) {
        increment(&self.exporter.other_traffic[outcome as usize]);
    }

    fn request_forwarded(&self, delay: Duration) {
        lock(&self.exporter.delays[self.worker].request).observe(
            &DELAY_BUCKETS,
            delay.as_secs_f64(),
            1,
        );
    }

    fn forwarded(&self, delay: Duration, pieces: u64) {
        let histogram = &self.exporter.delays[self.worker].reply;
        lock(histogram).observe(&DELAY_BUCKETS, delay.as_secs_f64(), pieces);
    }
}

struct RequestTracker {
    home: WorkerExporter,
    open: Arc<OpenRequest>,
    key: usize,
    in_flight_at_start: u64,
    dialect: &'static Dialect,
    model: Option<Arc<str>>,
    headers: Vec<String>,
    size_class: usize,
    trace_id: Option<u128>,
    /// Looked up once, at the first chunk or the end: only then is it known what the name is worth.
    set: Option<Arc<SeriesSet>>,
    counting: Option<Counting>,
}

impl RequestTracker {
    fn take_set(&mut self, claim: Claim, now: Stamp) -> Arc<SeriesSet> {
        self.set.take().unwrap_or_else(|| {
            let model = self.model.as_deref().unwrap_or(UNKNOWN);
            let wanted: Vec<_> =
                [model].into_iter().chain(self.headers.iter().map(|v| &**v)).collect();
            lock(&self.home.exporter.sets).resolve(self.dialect, &wanted, claim, now)
        })
    }

    fn filing(&self) -> Filing<'_> {
        let buckets = &self.home.exporter.config.buckets;
        Filing { buckets, size_class: self.size_class, trace_id: self.trace_id }
    }
}

impl Tracker for RequestTracker {
    fn describe(&mut self, description: &Description) {
        let sizes = &self.home.exporter.config.labels.prompt_sizes;
        self.size_class = sizes.partition_point(|size| size.bytes() < description.request_bytes);
        self.dialect = description.dialect;
        self.model = description.model.as_deref().map(Arc::from);
        self.open.identify(Identity {
            protocol: self.dialect.name,
            model: self.model.clone(),
            stream: description.stream,
        });
    }

    fn count_tokens(&mut self, prompt: Option<Prompt>) -> bool {
        let tokenizers = self.home.exporter.tokenizers.as_ref();
        self.counting =
            tokenizers.and_then(|tokenizers| tokenizers.begin(self.model.as_deref(), prompt));
        self.counting.is_some()
    }

    fn chunk(&mut self, samples: ChunkSamples, at: Arrival) {
        let at = at.latest;
        let set = self.take_set(Claim::Served, at);
        set.update(self.home.worker, |series| {
            series.chunks += 1;
            series.add_samples(samples, self.filing());
        });
        self.home.exporter.count_withheld(samples.withheld);
        self.set = Some(set);
        self.open.progress(at);
    }

    fn excuse_silence(&mut self) {
        self.open.excuse_silence();
    }

    fn dismiss(self: Box<Self>, _: Measurement) {
        self.home.other_traffic(Outcome::Ok);
    }

    fn close(mut self: Box<Self>, mut measurement: Measurement) {
        let record = measurement.record();
        record.in_flight_at_start = self.in_flight_at_start;
        let claim = match record.outcome {
            Outcome::Ok => Claim::Served,
            Outcome::Rejected | Outcome::Overloaded => Claim::Refused,
            _ => Claim::Unproven,
        };
        let set = self.take_set(claim, Stamp::now());
        let (worker, trace_id) = (self.home.worker, self.trace_id);
        for samples in measurement.last_samples() {
            set.update(worker, |series| series.add_samples(samples, self.filing()));
            self.home.exporter.count_withheld(samples.withheld);
        }
        let exporter = Arc::clone(&self.home.exporter);
        match self.counting.take().zip(self.home.exporter.tokenizers.as_ref()) {
            None => exporter.publish(&set, worker, trace_id, measurement.into_record()),
            Some((counting, tokenizers)) => {
                tokenizers.finish(counting, measurement, move |record| {
                    exporter.publish(&set, exporter.delays.len(), trace_id, record);
                })
            }
        }
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        self.home.exporter.open.remove(self.home.worker, self.key);
    }
}

impl Exporter {
    fn count_withheld(&self, withheld: Withheld) {
        let Withheld { first_answer, gap, token_gaps } = withheld;
        let counts = [
            (Sample::FirstAnswer, first_answer.into()),
            (Sample::InterChunk, gap.into()),
            (Sample::InterToken, token_gaps),
        ];
        for (sample, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            self.read_late[sample as usize].fetch_add(count.into(), Relaxed);
        }
    }

    fn publish(&self, set: &SeriesSet, shard: usize, trace_id: Option<u128>, record: Record) {
        let now = Stamp::now();
        set.touch(now);
        set.update(shard, |series| {
            series.add_request(
                &record,
                Filing { buckets: &self.config.buckets, size_class: 0, trace_id },
            );
            for (position, slo) in slo::applicable(&self.config.slo, set.labels.model()) {
                if let Some(met) = slo::verdict(slo, &record) {
                    series.add_verdict(position, met);
                }
            }
        });
        if record.duration_ms.is_none() && record.duration_bounds_ms.is_some() {
            increment(&self.read_late[Sample::Duration as usize]);
        }
        if let Some(reason) = record.unmeasured {
            increment(&self.unmeasured[reason as usize]);
        }
        for (figure, doubt) in record.sequences.iter().flat_map(|sequence| sequence.withheld.each())
        {
            if self.withheld[figure as usize][doubt as usize].fetch_add(1, Relaxed) == 0 {
                tracing::warn!("a {} figure was withheld: {}", figure.name(), doubt.remedy());
            }
        }
        lock(&self.slowest).offer(&record, now);
        if let Some(log) = &self.log {
            log.write(record);
        }
    }
}
