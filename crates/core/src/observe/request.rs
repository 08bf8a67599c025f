//! One request between its start and its record.

use std::sync::Arc;

use super::settings::Settings;
use crate::dialect::{Ask, Dialect, Fact, Prompt, Wants};
use crate::engine::BYTES_PER_TOKEN;
use crate::meter::{Effect, Ending, Meter};
use crate::pipeline::{Asked, Chunks, Description, End, Feed, Origin, Progress, Reporter};
use base::time::{Arrival, Span, Stamp};
use record::{Unmeasured, clip};

/// What the requests of one exchange have in common.
pub struct Common {
    pub origin: Arc<Origin>,
    pub start: Arrival,
    pub sent: Option<Stamp>,
    pub status: Option<u16>,
    pub grpc_status: Option<u32>,
}

pub struct Request {
    meter: Meter,
    reporter: Reporter,
    description: Description,
    always_framed_as_stream: bool,
    pub end_is_marked: bool,
    /// Its place among the requests of its exchange.
    pub serial: u64,
    /// Why its message could not be read, so that its replies cannot be found either.
    pub unread: Option<Unmeasured>,
    /// Kept apart from the meter, which may have stopped following the output.
    last_output: Option<Stamp>,
    longest_silence: Span,
}

impl Request {
    pub fn new(
        dialect: &'static Dialect,
        settings: &Settings,
        feed: &Arc<Feed>,
        origin: &Arc<Origin>,
        start: Arrival,
    ) -> Self {
        let model = settings.default_model.clone();
        let description =
            Description { dialect, model, stream: false, request_bytes: 0, max_tokens: None };
        let reporter = feed.open(origin, description.clone(), start.latest);
        Self {
            meter: Meter::new(start, settings.limits.sequences, settings.tolerance),
            reporter,
            description,
            always_framed_as_stream: false,
            end_is_marked: true,
            serial: 0,
            unread: None,
            last_output: None,
            longest_silence: Span::ZERO,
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
        let is_counted = settings.tokenized.covers(self.description.model.as_deref());
        let by_ids = ask.input_ids.map(|ids| f64::from(ids) * BYTES_PER_TOKEN);
        let asked = Asked {
            description: self.description.clone(),
            rough_size: by_ids
                .unwrap_or_else(|| ask.prompt.as_ref().map_or(ask.bytes, Prompt::size) as f64),
            prompt: ask.prompt.filter(|_| is_counted),
            digest: ask.digest,
            sequences: ask.sequences,
        };
        self.reporter.tell(Progress::Asked(at.latest, Box::new(asked)));
        self.pass_on_id();
        if is_counted || settings.tokenized.outputs_only {
            self.meter.keep_text(settings.limits.event.bytes(), &settings.budget);
        }
        self.excuse_if_unmeasured();
    }

    pub fn awaits_first_token(&self) -> bool {
        self.meter.awaits_first_token()
    }

    pub fn wants(&self) -> Wants {
        self.meter.wants()
    }

    pub fn model(&self) -> &Option<String> {
        &self.description.model
    }

    pub fn reply_is_stream(&mut self, is_stream: bool) {
        let stream = is_stream && (self.description.stream || !self.always_framed_as_stream);
        if stream != self.description.stream {
            self.description.stream = stream;
            self.meter.set_stream(stream);
            self.reporter.tell(Progress::IsStream(stream));
        }
    }

    pub fn lose_track(&mut self, reason: Unmeasured) {
        self.meter.lose_track(reason);
        self.reporter.tell_unfollowed();
    }

    pub fn lose_timing(&mut self, reason: Unmeasured) {
        self.meter.lose_timing(reason);
        self.reporter.tell_unfollowed();
    }

    fn pass_on_id(&mut self) {
        if let Some(id) = self.meter.id() {
            self.reporter.tell(Progress::Named(id.into()));
        }
    }

    fn excuse_if_unmeasured(&mut self) {
        if self.meter.unmeasured().is_some() {
            self.reporter.tell_unfollowed();
        }
    }

    /// Returns the request's ending, if this fact is one.
    pub fn apply(&mut self, fact: Fact, at: Arrival) -> Option<Ending> {
        let at = self.meter.within_request(at);
        self.end_is_marked |= matches!(fact, Fact::EndIsMarked);
        if matches!(fact, Fact::Output { .. } | Fact::Audio | Fact::Foreign) {
            match self.last_output.replace(at.latest) {
                Some(last) => {
                    self.longest_silence = self.longest_silence.max(at.latest.after(last))
                }
                None if !self.end_is_marked => self.reporter.tell_unfollowed(),
                None => {}
            }
        }
        let Some(effect) = self.meter.apply(fact, at) else {
            self.excuse_if_unmeasured();
            return None;
        };
        match effect {
            Effect::Named => self.pass_on_id(),
            Effect::Worker(worker) => self.reporter.tell(Progress::Worker(worker)),
            Effect::OutputOpened => self.reporter.tell(Progress::OutputOpened(at.latest)),
            Effect::Chunk(samples, size) => {
                self.reporter.tell_chunks(Chunks { arrival: at, count: 1, samples, size })
            }
            Effect::Ended(ending) => return Some(ending),
        }
        None
    }

    /// How long it has been silent, if it has had output and may end without saying so.
    pub fn unmarked_silence(&self, now: Stamp) -> Option<Span> {
        self.last_output.filter(|_| !self.end_is_marked).map(|last| now.after(last))
    }

    /// Whether it has been silent for much longer than it ever was while it ran.
    pub fn seems_over(&self, now: Stamp) -> bool {
        let usual = (self.longest_silence * 3).max(Span::from_millis(50));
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
        let Common { sent, status, grpc_status, .. } = *exchange;
        let accepted = status.is_some_and(|status| (200..300).contains(&status));
        let measurement = self.meter.finish(ending, at, accepted);
        let outcome = measurement.figures.outcome;
        let is_generation = ending != Ending::Acknowledged;
        let end = End {
            at: at.latest,
            outcome,
            is_generation,
            sent,
            status,
            grpc_status,
            usage: measurement.figures.usage,
        };
        self.reporter.tell(Progress::Ended(Box::new(end)));
        self.reporter.finish(Progress::Measured(Box::new(measurement)));
    }
}
