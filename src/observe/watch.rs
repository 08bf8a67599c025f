//! Follows an exchange's statuses and its end, and contains the panics of what reads it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode, request};

use super::body::{is_event_stream, is_grpc};
use super::reading::{Direction, Reading};
use super::recorder::Recorder;
use super::settings::Settings;
use super::status;
use crate::base::clock::{Arrival, Stamp};
use crate::dialect::{Dialect, Scope};
use crate::meter::Ending;
use crate::record::{Outcome, Unmeasured};

/// Records every request of its exchange exactly once, at the latest when it is dropped.
pub struct Watch {
    recorder: Arc<dyn Recorder>,
    is_grpc: bool,
    /// When a gRPC client stops waiting.
    deadline: Option<Stamp>,
    /// `None` for other traffic, and once the exchange has ended.
    reading: Option<Reading>,
    has_ended: bool,
    /// The path of a POST, while it may turn out to hold no generation.
    post: Option<Box<str>>,
    is_left_out: bool,
}

impl Watch {
    pub fn new(
        dialect: Option<&'static Dialect>,
        settings: &Arc<Settings>,
        recorder: &Arc<dyn Recorder>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let begin = || Some(Reading::new(dialect?, settings, recorder, head, start));
        let reading = catch_unwind(AssertUnwindSafe(begin)).unwrap_or(None);
        let is_grpc = is_grpc(&head.headers);
        let may_be_other = dialect.is_none_or(|dialect| dialect.scope != Scope::Exchange)
            && head.method == http::Method::POST;
        let post = settings
            .routes
            .as_ref()
            .filter(|_| may_be_other)
            .map(|_| crate::record::clip(head.uri.path()).into());
        let is_left_out =
            settings.routes.as_ref().is_some_and(|routes| routes.leaves_out(head.uri.path()));
        let deadline = status::grpc_patience(&head.headers)
            .filter(|_| is_grpc)
            .map(|wait| start.latest + wait);
        Self {
            recorder: Arc::clone(recorder),
            is_grpc,
            deadline,
            reading,
            has_ended: false,
            post,
            is_left_out,
        }
    }

    pub fn weight(&self, direction: Direction, more: usize) -> usize {
        self.reading.as_ref().map_or(0, |reading| reading.weight(direction, more))
    }

    pub fn awaits_first_token(&self) -> bool {
        self.reading.as_ref().is_some_and(|reading| reading.requests.awaits_first_token())
    }

    pub fn request_end(&mut self) {
        self.read(Reading::request_end);
    }

    /// The request's head was handed to a connection to the upstream.
    pub fn sent_upstream(&mut self, at: Stamp) {
        self.read(|reading| reading.requests.exchange.sent = Some(at));
    }

    pub fn reply_head(&mut self, status: StatusCode, headers: &HeaderMap, at: Arrival) {
        self.read(|reading| reading.requests.exchange.status = Some(status.as_u16()));
        let is_other = self.reading.as_ref().is_none_or(|reading| !reading.requests.needs_reply());
        if let Some(path) =
            self.post.as_ref().filter(|_| is_other && !self.is_left_out && is_event_stream(headers))
        {
            self.recorder.unknown_stream(path);
        }
        if let Some(ending) = status::of_http(status) {
            self.end(ending, at);
        } else if self.is_grpc && headers.contains_key("grpc-status") {
            self.reply_end(Some(headers), at);
        } else {
            self.read(|reading| reading.reply_head(headers, at));
        }
    }

    pub fn reply_end(&mut self, trailers: Option<&HeaderMap>, at: Arrival) {
        if !self.is_grpc {
            return self.end(Ending::BodyEnded, at);
        }
        let status = trailers.and_then(|map| map.get("grpc-status")?.to_str().ok()?.parse().ok());
        self.read(|reading| reading.requests.exchange.grpc_status = status);
        self.end(status::of_grpc(status), at);
    }

    /// Notes the reply that we gave in the upstream's place.
    pub fn answered_locally(&mut self, status: StatusCode, grpc_status: Option<u32>) {
        self.read(|reading| {
            reading.requests.exchange.status = Some(status.as_u16());
            reading.requests.exchange.grpc_status = grpc_status;
        });
    }

    /// While this holds, the client and not the upstream sets the pace of the reply.
    pub fn set_backpressure(&mut self, holds: bool) {
        self.read(|reading| reading.requests.set_backpressure(holds));
    }

    /// How often `evict` should be called, on a stream whose requests may never say they ended.
    pub fn eviction_interval(&self) -> Option<Duration> {
        let reading = self.reading.as_ref()?;
        (reading.requests.scope() == Scope::Message).then(|| reading.settings.evict_after / 4)
    }

    pub fn evict(&mut self, now: Stamp) {
        self.read(|reading| reading.requests.evict_silent(now));
    }

    /// Ends every open request. Only the first call counts.
    pub fn end(&mut self, ending: Ending, at: Arrival) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let blames_upstream =
            matches!(ending.outcome(), Outcome::UpstreamError | Outcome::Truncated);
        let is_overdue = self.deadline.is_some_and(|deadline| at.latest >= deadline);
        let ending = if blames_upstream && is_overdue { Ending::ClientLeft } else { ending };
        self.read(|reading| reading.settle(ending, at));
        let mut had_requests = false;
        self.read(|reading| had_requests = reading.requests.end_all(ending, at));
        self.reading = None;
        if !had_requests {
            self.recorder.other_traffic(ending.outcome());
            if let Some(path) = &self.post {
                self.recorder.other_post(path, ending.outcome());
            }
        }
    }

    pub fn read(&mut self, step: impl FnOnce(&mut Reading)) {
        let Some(reading) = &mut self.reading else { return };
        if catch_unwind(AssertUnwindSafe(|| step(reading))).is_err()
            && catch_unwind(AssertUnwindSafe(|| reading.give_up(Unmeasured::InternalError)))
                .is_err()
        {
            self.reading = None;
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.has_ended {
            let cause = "the proxy stopped before the reply ended";
            self.end(Ending::Failed(Outcome::ProxyError, cause), Stamp::now().into());
        }
    }
}
