//! One request between its start and its record.

use std::time::Duration;

use super::recorder::{Description, Origin, Recorder, Tracker};
use super::settings::Settings;
use crate::base::clock::{Arrival, Stamp};
use crate::dialect::{Ask, Dialect, Fact};
use crate::meter::{Ending, Meter, Step};
use crate::record::Unmeasured;
use crate::record::{LOG_VERSION, Record, clip, millis};

/// What the requests of one exchange have in common.
pub struct Common {
    pub origin: Origin,
    pub start: Arrival,
    pub sent: Option<Stamp>,
    pub status: Option<u16>,
    pub grpc_status: Option<u32>,
}

pub struct Open {
    start: Arrival,
    meter: Meter,
    tracker: Box<dyn Tracker>,
    description: Description,
    always_framed_as_stream: bool,
    pub end_is_marked: bool,
    /// Its place among the requests of its exchange.
    pub serial: u64,
    /// Why its message could not be read, so that its replies cannot be found either.
    pub unread: Option<Unmeasured>,
    /// Kept apart from the meter, which may have stopped following the output.
    last_output: Option<Stamp>,
    longest_silence: Duration,
}

impl Open {
    pub fn new(
        dialect: &'static Dialect,
        settings: &Settings,
        recorder: &dyn Recorder,
        origin: &Origin,
        start: Arrival,
    ) -> Self {
        let model = settings.default_model.clone();
        let description =
            Description { dialect, model, stream: false, request_bytes: 0, max_tokens: None };
        let tracker = recorder.open(origin, &description, start.latest);
        Self {
            start,
            meter: Meter::new(start, settings.limits.sequences, settings.tolerance),
            tracker,
            description,
            always_framed_as_stream: false,
            end_is_marked: true,
            serial: 0,
            unread: None,
            last_output: None,
            longest_silence: Duration::ZERO,
        }
    }

    pub fn asked(&mut self, ask: Ask, at: Arrival, settings: &Settings) {
        self.meter.asked(&ask);
        self.always_framed_as_stream = ask.always_framed_as_stream;
        self.end_is_marked = ask.end_is_marked;
        let named = ask.model.as_deref().filter(|name| !name.is_empty()).map(clip);
        self.description = Description {
            dialect: ask.dialect.unwrap_or(self.description.dialect),
            model: named.or(self.description.model.take()),
            stream: ask.stream,
            request_bytes: ask.bytes,
            max_tokens: ask.max_tokens,
        };
        self.tracker.describe(&self.description);
        self.tracker.asked(&self.description, at.latest);
        self.pass_on_id();
        if self.tracker.count_tokens(ask.prompt) {
            self.meter.keep_text(settings.limits.event.bytes(), &settings.budget);
        }
        self.excuse_if_unmeasured();
    }

    pub fn awaits_first_token(&self) -> bool {
        self.meter.awaits_first_token()
    }

    pub fn model(&self) -> &Option<String> {
        &self.description.model
    }

    pub fn reply_is_stream(&mut self, is_stream: bool) {
        let stream = is_stream && (self.description.stream || !self.always_framed_as_stream);
        if stream != self.description.stream {
            self.description.stream = stream;
            self.meter.apply(Fact::IsStream(stream), self.start);
            self.tracker.describe(&self.description);
        }
    }

    pub fn lose_track(&mut self, reason: Unmeasured) {
        self.meter.lose_track(reason);
        self.tracker.excuse_silence();
    }

    pub fn lose_timing(&mut self, reason: Unmeasured) {
        self.meter.lose_timing(reason);
        self.tracker.excuse_silence();
    }

    fn pass_on_id(&mut self) {
        if let Some(id) = self.meter.id() {
            self.tracker.name(id);
        }
    }

    fn excuse_if_unmeasured(&mut self) {
        if self.meter.unmeasured().is_some() {
            self.tracker.excuse_silence();
        }
    }

    /// Returns the request's ending, if this fact is one.
    pub fn apply(&mut self, fact: Fact, at: Arrival) -> Option<Ending> {
        self.end_is_marked |= matches!(fact, Fact::EndIsMarked);
        if matches!(fact, Fact::Output { .. } | Fact::Audio | Fact::Foreign) {
            match self.last_output.replace(at.latest) {
                Some(last) => {
                    self.longest_silence = self.longest_silence.max(at.latest.since(last))
                }
                None if !self.end_is_marked => self.tracker.excuse_silence(),
                None => {}
            }
        }
        match self.meter.apply(fact, at) {
            Step::Nothing => self.excuse_if_unmeasured(),
            Step::Named => self.pass_on_id(),
            Step::Chunk(samples) => self.tracker.chunk(samples, at),
            Step::Ended(ending) => return Some(ending),
        }
        None
    }

    /// How long it has been silent, if it has had output and may end without saying so.
    pub fn unmarked_silence(&self, now: Stamp) -> Option<Duration> {
        self.last_output.filter(|_| !self.end_is_marked).map(|last| now.since(last))
    }

    /// Whether it has been silent for much longer than it ever was while it ran.
    pub fn seems_over(&self, now: Stamp) -> bool {
        let usual = (self.longest_silence * 3).max(Duration::from_millis(50));
        let has_finished = self.meter.all_finished_at().is_some();
        self.unmarked_silence(now).is_some_and(|silence| has_finished || silence > usual)
    }

    /// Ends it along with its exchange. One that may have ended unannounced is not blamed.
    pub fn end_with_exchange(self, ending: Ending, at: Arrival, exchange: &Common) {
        let may_be_over = match ending {
            Ending::BodyEnded | Ending::ClientLeft => self.unmarked_silence(at.latest).is_some(),
            _ => self.seems_over(at.latest),
        };
        if may_be_over || self.unread.is_some() {
            self.evict(at, exchange)
        } else {
            self.close(ending, at, exchange)
        }
    }

    pub fn evict(self, at: Arrival, exchange: &Common) {
        let ending = self.unread.map_or(Ending::Evicted, Ending::Unfollowed);
        self.close(ending, at, exchange);
    }

    pub fn close(self, ending: Ending, at: Arrival, exchange: &Common) {
        let utc = |time| humantime::format_rfc3339_micros(time).to_string();
        let start = self.start.latest.wall_time();
        let origin = exchange.origin.clone();
        let record = Record {
            v: LOG_VERSION,
            start: utc(start),
            end: Some(utc(start + at.latest.since(self.start.latest))),
            protocol: self.description.dialect.name.into(),
            model: self.description.model,
            status: exchange.status,
            grpc_status: exchange.grpc_status,
            path: origin.path,
            request_id: origin.request_id,
            trace_id: origin.parent.map(|parent| format!("{:032x}", parent.trace_id)),
            labels: origin.labels,
            upstream_wait_ms: exchange.sent.map(|sent| millis(sent.since(self.start.latest))),
            request_bytes: Some(self.description.request_bytes as u64).filter(|bytes| *bytes > 0),
            max_tokens: self.description.max_tokens,
            ..Record::default()
        };
        let measurement = self.meter.finish(ending, at, record);
        if ending == Ending::Acknowledged {
            self.tracker.dismiss(measurement);
        } else {
            self.tracker.close(measurement);
        }
    }
}
