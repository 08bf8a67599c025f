//! Takes the meter's findings for the load generator's own requests.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::job::Facts;
use crate::base::clock::{Arrival, Stamp};
use crate::dialect::Prompt;
use crate::explain::{Event, Key};
use crate::meter::{ChunkSamples, Measurement, TokenGap};
use crate::observe::{Description, Origin, Recorder, Tracker};

/// From the thread that sends to the one that adds up, so that no tokenizer or file disturbs a timing.
pub enum Message {
    /// With its delay behind the schedule.
    Sent(Key, Facts, Option<Duration>),
    Opened(Key, Stamp),
    Event(Key, Event),
    Closed(Key, Box<Measurement>, Vec<TokenGap>),
    EndOfLevel,
}

pub struct Collector {
    pub messages: mpsc::Sender<Message>,
    in_flight: AtomicU64,
    keeps_text: bool,
}

impl Collector {
    pub fn new(keeps_text: bool) -> (Arc<Self>, mpsc::Receiver<Message>) {
        let (messages, receiver) = mpsc::channel();
        (Arc::new(Self { messages, in_flight: AtomicU64::new(0), keeps_text }), receiver)
    }
}

/// Also sent as `x-request-id`, so that a proxy's log can be joined to ours.
pub fn request_id(number: Key) -> String {
    format!("bench-{number}")
}

impl Recorder for Arc<Collector> {
    fn open(&self, origin: &Origin, _: &Description, start: Stamp) -> Box<dyn Tracker> {
        let number =
            origin.request_id.as_deref().and_then(|id| id.strip_prefix("bench-")?.parse().ok());
        let number = number.unwrap_or(Key::MAX);
        _ = self.messages.send(Message::Opened(number, start));
        Box::new(Collecting {
            collector: Arc::clone(self),
            number,
            in_flight_at_start: self.in_flight.fetch_add(1, Relaxed),
            token_gaps: Vec::new(),
        })
    }
}

struct Collecting {
    collector: Arc<Collector>,
    number: Key,
    in_flight_at_start: u64,
    token_gaps: Vec<TokenGap>,
}

impl Collecting {
    fn tell(&self, event: Event) {
        _ = self.collector.messages.send(Message::Event(self.number, event));
    }
}

impl Tracker for Collecting {
    fn describe(&mut self, _: &Description) {}

    fn asked(&mut self, description: &Description, at: Stamp) {
        let bytes = description.request_bytes.try_into().unwrap_or(u32::MAX);
        self.tell(Event::Asked { at, bytes, streams: description.stream });
    }

    fn count_tokens(&mut self, _: Option<Prompt>) -> bool {
        self.collector.keeps_text
    }

    fn chunk(&mut self, samples: ChunkSamples, at: Arrival) {
        self.tell(Event::Chunk(at));
        self.token_gaps.extend(samples.token_gaps());
    }

    fn close(self: Box<Self>, mut measurement: Measurement) {
        let is_cut = measurement.record().outcome != crate::record::Outcome::Ok;
        self.tell(Event::Ended { at: Stamp::now(), is_cut });
        let Self { collector, number, in_flight_at_start, mut token_gaps } = *self;
        measurement.record().in_flight_at_start = in_flight_at_start;
        measurement.last_samples().for_each(|samples| token_gaps.extend(samples.token_gaps()));
        collector.in_flight.fetch_sub(1, Relaxed);
        _ = collector.messages.send(Message::Closed(number, Box::new(measurement), token_gaps));
    }
}
