//! The measuring side of one exchange: bytes and instants go in, samples and records come out.
//!
//! Nothing comes back to the caller, so nothing here can change traffic. Even a panic stays inside.

mod body;
mod by_key;
mod open;
mod recorder;
mod requests;
mod status;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode, request};

pub use body::is_grpc;
pub use recorder::{Description, Origin, Recorder, Tracker};

use self::body::{ReplyBody, RequestBody};
use self::requests::Requests;
use crate::base::budget::Budget;
use crate::base::clock::Stamp;
use crate::config::{Config, Limits};
use crate::dialect::{Decoder, Dialect, Routes, Scope};
use crate::meter::{Ending, Tolerance};
use crate::record::Outcome;
use crate::record::Unmeasured;

/// What the observers of one process share.
pub struct Settings {
    /// `None` turns measuring off.
    pub routes: Option<Routes>,
    pub limits: Limits,
    pub budget: Arc<Budget>,
    /// Names the model where the request does not.
    pub default_model: Option<String>,
    pub label_headers: Vec<(String, HeaderName)>,
    pub wants_prompts: bool,
    pub evict_after: Duration,
    pub tolerance: Tolerance,
}

impl Settings {
    pub fn new(config: &Config, budget: &Arc<Budget>, wants_prompts: bool) -> anyhow::Result<Self> {
        let header = |(label, name): (&String, &String)| Some((label.clone(), name.parse().ok()?));
        Ok(Self {
            routes: Some(Routes::new(&config.routes)?).filter(|_| config.measure),
            limits: config.limits.clone(),
            budget: Arc::clone(budget),
            default_model: config.model.clone(),
            label_headers: config.labels.headers.iter().filter_map(header).collect(),
            wants_prompts,
            evict_after: config.timeouts.evict.0,
            tolerance: Tolerance {
                relative: config.tolerance.relative,
                absolute: config.tolerance.absolute.0,
            },
        })
    }
}

/// Records every request of its exchange exactly once, at the latest when it is dropped.
pub struct Observer {
    recorder: Rc<dyn Recorder>,
    is_grpc: bool,
    /// When a gRPC client stops waiting.
    deadline: Option<Stamp>,
    /// `None` for other traffic, and once the exchange has ended.
    reading: Option<Reading>,
    has_ended: bool,
}

struct Reading {
    settings: Arc<Settings>,
    decoder: Box<dyn Decoder>,
    request: Option<Box<RequestBody>>,
    reply: Option<ReplyBody>,
    latest_reply_data: Stamp,
    requests: Requests,
}

impl Observer {
    pub fn new(
        settings: &Arc<Settings>,
        recorder: &Rc<dyn Recorder>,
        head: &request::Parts,
        start: Stamp,
    ) -> Self {
        let is_grpc = is_grpc(&head.headers);
        let find = |routes: &Routes| routes.find(&head.method, head.uri.path(), is_grpc);
        let dialect = settings.routes.as_ref().and_then(find);
        Self::with_dialect(dialect, settings, recorder, head, start)
    }

    pub fn with_dialect(
        dialect: Option<&'static Dialect>,
        settings: &Arc<Settings>,
        recorder: &Rc<dyn Recorder>,
        head: &request::Parts,
        start: Stamp,
    ) -> Self {
        let begin = || Some(Reading::new(dialect?, settings, recorder, head, start));
        let reading = catch_unwind(AssertUnwindSafe(begin)).unwrap_or(None);
        let is_grpc = is_grpc(&head.headers);
        let deadline =
            status::grpc_patience(&head.headers).filter(|_| is_grpc).map(|wait| start + wait);
        Self { recorder: Rc::clone(recorder), is_grpc, deadline, reading, has_ended: false }
    }

    pub fn request_data(&mut self, bytes: &[u8], at: Stamp) {
        self.read(|reading| reading.request_data(bytes, at));
    }

    pub fn request_end(&mut self) {
        self.read(Reading::request_end);
    }

    /// The request's head was handed to a connection to the upstream.
    pub fn sent_upstream(&mut self, at: Stamp) {
        self.read(|reading| reading.requests.exchange.sent = Some(at));
    }

    pub fn reply_head(&mut self, status: StatusCode, headers: &HeaderMap, at: Stamp) {
        self.read(|reading| reading.requests.exchange.status = Some(status.as_u16()));
        if let Some(ending) = status::of_http(status) {
            self.end(ending, at);
        } else if self.is_grpc && headers.contains_key("grpc-status") {
            self.reply_end(Some(headers), at);
        } else {
            self.read(|reading| reading.reply_head(headers, at));
        }
    }

    pub fn reply_data(&mut self, bytes: &[u8], at: Stamp) {
        self.read(|reading| reading.reply_data(bytes, at));
    }

    pub fn reply_end(&mut self, trailers: Option<&HeaderMap>, at: Stamp) {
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
    pub fn end(&mut self, ending: Ending, at: Stamp) {
        if std::mem::replace(&mut self.has_ended, true) {
            return;
        }
        let blames_upstream =
            matches!(ending.outcome(), Outcome::UpstreamError | Outcome::Truncated);
        let is_overdue = self.deadline.is_some_and(|deadline| at >= deadline);
        let ending = if blames_upstream && is_overdue { Ending::ClientLeft } else { ending };
        self.read(|reading| reading.settle(ending, at));
        let mut had_requests = false;
        self.read(|reading| had_requests = reading.requests.end_all(ending, at));
        self.reading = None;
        if !had_requests {
            self.recorder.other_traffic(ending.outcome());
        }
    }

    fn read(&mut self, step: impl FnOnce(&mut Reading)) {
        let Some(reading) = &mut self.reading else { return };
        if catch_unwind(AssertUnwindSafe(|| step(reading))).is_err()
            && catch_unwind(AssertUnwindSafe(|| reading.give_up(Unmeasured::InternalError)))
                .is_err()
        {
            self.reading = None;
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        if !self.has_ended {
            let cause = "the proxy stopped before the reply ended";
            self.end(Ending::Failed(Outcome::ProxyError, cause), Stamp::now());
        }
    }
}

impl Reading {
    fn new(
        dialect: &'static Dialect,
        settings: &Arc<Settings>,
        recorder: &Rc<dyn Recorder>,
        head: &request::Parts,
        start: Stamp,
    ) -> Self {
        let origin = Origin::new(head, &settings.label_headers);
        let mut requests = Requests::new(dialect, settings, recorder, origin, start);
        let request = RequestBody::new(dialect, &head.headers, settings)
            .inspect_err(|reason| requests.unreadable_request(*reason, start))
            .ok()
            .map(Box::new);
        let decoder = (dialect.decoder)(head.uri.path());
        Self {
            settings: Arc::clone(settings),
            decoder,
            request,
            reply: None,
            latest_reply_data: start,
            requests,
        }
    }

    fn request_data(&mut self, bytes: &[u8], at: Stamp) {
        let Self { request: Some(body), decoder, requests, .. } = self else { return };
        let pushed = body.push(bytes, |request| {
            if requests.expects_request() {
                requests.asked(decoder.request(request)?, at)?;
            }
            Ok(())
        });
        if let Err(reason) = pushed
            && requests.expects_request()
        {
            requests.unreadable_request(reason.in_request(), at);
        }
        if !requests.expects_request() {
            self.request = None;
        }
    }

    fn request_end(&mut self) {
        if self.request.take().is_some() && self.requests.scope() == Scope::Exchange {
            self.requests.lose_track(Unmeasured::MalformedRequest);
        }
    }

    fn reply_head(&mut self, headers: &HeaderMap, at: Stamp) {
        match ReplyBody::new(self.requests.dialect(), headers, &self.settings) {
            Ok(body) => {
                self.decoder.headers(headers, &mut self.requests.at(at));
                self.reply = Some(body);
            }
            Err(reason) => self.give_up(reason),
        }
    }

    fn reply_data(&mut self, bytes: &[u8], at: Stamp) {
        let Some(body) = &mut self.reply else { return };
        self.latest_reply_data = at;
        let pushed = body.push(bytes, &mut *self.decoder, &mut self.requests.at(at));
        match pushed {
            Err(reason) => self.give_up(reason),
            Ok(()) if !self.requests.needs_reply() => self.reply = None,
            Ok(()) => {}
        }
    }

    /// Lets the decoder state what it held back, while its requests are still open.
    fn settle(&mut self, ending: Ending, at: Stamp) {
        let Some(mut body) = self.reply.take() else { return };
        let complete = ending == Ending::BodyEnded;
        let ended = match complete {
            true => body.end(&mut *self.decoder, &mut self.requests.at(self.latest_reply_data)),
            false => Ok(()),
        };
        match ended {
            Ok(()) => self.decoder.end(complete, &mut self.requests.at(at)),
            Err(reason) => self.give_up(reason),
        }
    }

    fn give_up(&mut self, reason: Unmeasured) {
        self.reply = None;
        if reason == Unmeasured::InternalError {
            self.request = None;
        }
        self.requests.unreadable_reply(reason);
    }
}
