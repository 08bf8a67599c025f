//! Carries one worker's samples and records into the exporter.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::exporter::{DELAY_BUCKETS, Exporter, increment};
use super::feed::{Feed, Message};
use super::otlp::{Otlp, SpanContext};
use super::store::labels::Claim;
use super::store::open_requests::{Identity, OpenRequest};
use super::store::series::Filing;
use crate::base::clock::{Arrival, Stamp};
use crate::base::threads::lock;
use crate::dialect::Prompt;
use crate::explain::Event;
use crate::meter::{ChunkSamples, Measurement};
use crate::observe::{Description, Origin, Recorder, Tracker};
use crate::record::{Outcome, Record};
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

    fn feed(&self) -> Option<&Feed> {
        self.exporter.feeds.get(self.worker)
    }
}

impl Recorder for WorkerExporter {
    fn open(&self, origin: &Origin, description: &Description, start: Stamp) -> Box<dyn Tracker> {
        let key = self.exporter.started.fetch_add(1, Relaxed);
        let open = OpenRequest::new(key, start, origin.labels.clone(), identity(description));
        if let Some(id) = origin.request_id.clone().filter(|id| !id.is_empty()) {
            _ = open.id.set(id);
        }
        if self.exporter.otlp.get().is_some_and(Otlp::wants_spans) {
            _ = open.span.set(Box::new(SpanContext::new(origin.parent.as_deref().cloned())));
        }
        let (slot, in_flight_at_start) = self.exporter.open.insert(self.worker, &open);
        let feed = self.feed().filter(|feed| !feed.is_full());
        if let Some(feed) = feed {
            feed.send(Message::Opened(Arc::clone(&open)));
        } else if self.feed().is_some() {
            increment(&self.exporter.unexplained);
        }
        Box::new(RequestTracker {
            home: self.clone(),
            sight: if feed.is_some() { Sight::Followed } else { Sight::Unexplained },
            latest_event: start,
            size_class: 0,
            trace_id: origin.sampled_trace_id(),
            counting: None,
            open,
            slot,
            in_flight_at_start,
        })
    }

    fn other_traffic(&self, outcome: Outcome) {
        increment(&self.exporter.other_traffic[outcome as usize]);
    }

    fn other_post(&self, path: &str, outcome: Outcome) {
        lock(&self.exporter.forwarded_routes).add(path, outcome == Outcome::Rejected);
    }

    fn unknown_stream(&self, path: &str) {
        lock(&self.exporter.forwarded_routes).hint_at_stream(path);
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

fn identity(description: &Description) -> Identity {
    let Description { dialect, stream, request_bytes, .. } = *description;
    Identity { dialect, model: description.model.as_deref().map(Arc::from), stream, request_bytes }
}

/// What the explaining thread is told of a request.
#[derive(Clone, Copy, PartialEq)]
enum Sight {
    Followed,
    /// Only its end is still to be told.
    Lost,
    Unexplained,
}

struct RequestTracker {
    home: WorkerExporter,
    open: Arc<OpenRequest>,
    sight: Sight,
    latest_event: Stamp,
    size_class: usize,
    trace_id: Option<u128>,
    slot: usize,
    in_flight_at_start: u64,
    counting: Option<Counting>,
}

impl RequestTracker {
    fn add_samples(&self, samples: ChunkSamples, chunks: u64, claim: Claim) {
        let exporter = &self.home.exporter;
        let filing = Filing {
            buckets: &exporter.config.buckets,
            size_class: self.size_class,
            trace_id: self.trace_id,
        };
        exporter.set_of(&self.open, claim).update(self.home.worker, |series| {
            series.chunks += chunks;
            series.add_samples(samples, filing);
        });
        exporter.count_doubtful(samples.doubtful);
    }

    fn tell(&mut self, event: Event) {
        if let Some(feed) = self.home.feed().filter(|_| self.sight != Sight::Unexplained) {
            self.latest_event = self.latest_event.max(event.at());
            feed.send(Message::Event(self.open.key, event));
        }
    }

    fn lose_sight(&mut self) {
        if self.sight == Sight::Followed {
            self.tell(Event::LostSight { at: Stamp::now() });
            self.sight = Sight::Lost;
        }
    }

    /// Returns what takes its record, or the news that it has none.
    fn end(&mut self, at: Stamp, is_cut: bool) -> impl FnOnce(Option<Record>) + Send + use<> {
        self.tell(Event::Ended { at: at.max(self.latest_event), is_cut });
        let sight = std::mem::replace(&mut self.sight, Sight::Unexplained);
        let (home, open) = (self.home.clone(), Arc::clone(&self.open));
        move |record| match (home.feed().filter(|_| sight != Sight::Unexplained), record) {
            (Some(feed), record) => feed.send(Message::Closed(open.key, record.map(Box::new))),
            (None, Some(mut record)) => {
                record.ttft_parts = lock(&open.account).parts(&record);
                home.exporter.complete(&open, record);
            }
            (None, None) => {}
        }
    }
}

impl Tracker for RequestTracker {
    fn describe(&mut self, description: &Description) {
        let sizes = &self.home.exporter.config.labels.prompt_sizes;
        self.size_class = sizes.partition_point(|size| size.bytes() < description.request_bytes);
        let was_stream =
            std::mem::replace(&mut *lock(&self.open.identity), identity(description)).stream;
        if was_stream && !description.stream {
            self.lose_sight();
        }
    }

    fn asked(&mut self, description: &Description, at: Stamp) {
        if self.sight == Sight::Followed && !description.dialect.operation.streams_tokens() {
            self.sight = Sight::Lost;
        }
        let bytes = description.request_bytes.try_into().unwrap_or(u32::MAX);
        self.tell(Event::Asked {
            at,
            bytes,
            streams: description.stream && self.sight == Sight::Followed,
        });
    }

    fn name(&mut self, id: &str) {
        self.open.id.get_or_init(|| id.to_owned());
    }

    fn count_tokens(&mut self, prompt: Option<Prompt>) -> bool {
        let model = lock(&self.open.identity).model.clone();
        let tokenizers = self.home.exporter.tokenizers.as_ref();
        self.counting =
            tokenizers.and_then(|tokenizers| tokenizers.begin(model.as_deref(), prompt));
        self.counting.is_some()
    }

    fn chunk(&mut self, samples: ChunkSamples, at: Arrival) {
        self.add_samples(samples, 1, Claim::Served);
        if self.open.progress(at.latest) && self.sight == Sight::Followed {
            match self.home.feed().is_some_and(Feed::is_full) {
                true => {
                    increment(&self.home.exporter.unexplained);
                    self.lose_sight();
                }
                false => self.tell(Event::Chunk(at)),
            }
        }
    }

    fn excuse_silence(&mut self) {
        self.open.excuse_silence();
        self.lose_sight();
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
        let end = record
            .duration_ms
            .map_or_else(Stamp::now, |ms| self.open.start + Duration::from_secs_f64(ms / 1e3));
        let was_waiting = matches!(record.outcome, Outcome::Cancelled | Outcome::Timeout);
        if was_waiting || record.outcome == Outcome::Ok {
            self.home.exporter.open.note_end(&self.open, end, !was_waiting);
        }
        let complete = self.end(end, record.outcome != Outcome::Ok);
        measurement.last_samples().for_each(|samples| self.add_samples(samples, 0, claim));
        let (exporter, trace_id) = (Arc::clone(&self.home.exporter), self.trace_id);
        let set = Arc::clone(exporter.set_of(&self.open, claim));
        let shard =
            if self.counting.is_some() { exporter.background_shard() } else { self.home.worker };
        let publish = move |record| {
            exporter.publish(&set, shard, trace_id, &record);
            complete(Some(record));
        };
        match self.counting.take().zip(self.home.exporter.tokenizers.as_ref()) {
            None => publish(measurement.into_record()),
            Some((counting, tokenizers)) => tokenizers.finish(counting, measurement, publish),
        }
    }
}

impl Drop for RequestTracker {
    fn drop(&mut self) {
        self.home.exporter.open.remove(self.home.worker, self.slot);
        if self.sight != Sight::Unexplained {
            self.end(Stamp::now(), false)(None);
        }
    }
}
