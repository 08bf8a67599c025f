//! Follows an exchange's statuses and its end, and takes both bodies through their framing and dialect.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method, StatusCode, request};

use super::body::{ReplyBody, RequestBody, is_event_stream};
use super::requests::Requests;
use super::settings::Settings;
use super::status;
use crate::dialect::{Decoder, Dialect, Fact, Facts, Scope};
use crate::meter::Ending;
use crate::pipeline::{Event, Feed, Origin};
use base::media::is_grpc;
use base::time::{Arrival, Stamp};
use record::{Outcome, Unmeasured, clip};

/// Where SMG and LiteLLM name the worker that they chose.
const WORKER_HEADERS: [&str; 2] = ["x-smg-routed-worker-id", "x-litellm-model-id"];

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Request,
    Reply,
}

/// Reports each of its requests exactly once, at the latest when it is dropped.
pub struct Exchange {
    settings: Arc<Settings>,
    feed: Arc<Feed>,
    is_grpc: bool,
    /// When a gRPC client stops waiting.
    deadline: Option<Stamp>,
    /// The path of a POST, while it may turn out to hold no generation.
    post: Option<Box<str>>,
    has_ended: bool,
    /// `None` for other traffic, and once the exchange has ended.
    measured: Option<(Box<dyn Decoder>, Requests)>,
    /// The two bodies. Each is `None` unless there is still a reason to read it.
    request: Option<Box<RequestBody>>,
    reply: Option<ReplyBody>,
    latest_reply_data: Arrival,
}

impl Exchange {
    /// It is other traffic until `measure` is called.
    pub fn new(
        settings: &Arc<Settings>,
        feed: &Arc<Feed>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let is_grpc = is_grpc(&head.headers);
        let patience = status::grpc_patience(&head.headers).filter(|_| is_grpc);
        let is_post = settings.routes.is_some() && head.method == Method::POST;
        Self {
            settings: Arc::clone(settings),
            feed: Arc::clone(feed),
            deadline: patience.map(|wait| start.latest + wait),
            post: is_post.then(|| clip(head.uri.path()).into()),
            has_ended: false,
            measured: None,
            request: None,
            reply: None,
            latest_reply_data: start,
            is_grpc,
        }
    }

    pub fn measure(&mut self, dialect: &'static Dialect, head: &request::Parts, start: Arrival) {
        let origin = Arc::new(Origin::new(head, &self.settings.label_headers));
        let mut requests = Requests::new(dialect, &self.settings, &self.feed, origin, start);
        match RequestBody::new(dialect, &head.headers, &self.settings) {
            Ok(body) => self.request = Some(Box::new(body)),
            Err(reason) => requests.unreadable_request(reason, start),
        }
        self.post.take_if(|_| dialect.scope == Scope::Exchange);
        self.measured = Some(((dialect.decoder)(head.uri.path()), requests));
    }

    pub fn requests(&mut self) -> Option<&mut Requests> {
        self.measured.as_mut().map(|(_, requests)| requests)
    }

    /// How often to look for silent requests, on a stream whose requests may never say they ended.
    pub fn eviction_interval(&mut self) -> Option<Duration> {
        (self.requests()?.scope() == Scope::Message).then(|| self.settings.evict_after / 4)
    }

    pub fn reads(&self, direction: Direction) -> bool {
        match direction {
            Direction::Request => self.request.is_some(),
            Direction::Reply => self.reply.is_some(),
        }
    }

    /// About how many bytes may have to be parsed in one go, if this many more of a body came.
    pub fn weight(&self, direction: Direction, more: usize) -> usize {
        match direction {
            Direction::Request => self.request.as_ref().map_or(0, |body| body.weight(more)),
            Direction::Reply => self.reply.as_ref().map_or(0, |body| body.weight(more)),
        }
    }

    #[inline]
    pub fn prefetch(&self) {
        base::prefetch(self);
        if let Some((decoder, _)) = &self.measured {
            base::prefetch(&**decoder);
        }
    }

    /// Only the decoder knows where its template lies, so call this a while after `prefetch`.
    pub fn prefetch_template(&self) {
        if let Some((decoder, _)) = &self.measured {
            decoder.prefetch();
        }
    }

    pub fn data(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        match direction {
            Direction::Request => self.request_data(bytes, at),
            Direction::Reply => self.reply_data(bytes, at),
        }
    }

    /// Part of a body could not be kept until there was time to read it.
    pub fn lose_data(&mut self, direction: Direction, reason: Unmeasured, at: Arrival) {
        match (direction, &mut self.measured) {
            (Direction::Request, Some((_, requests))) if self.request.take().is_some() => {
                requests.unreadable_request(reason, at);
            }
            (Direction::Reply, _) if self.reply.is_some() => self.give_up(reason),
            _ => {}
        }
    }

    fn request_data(&mut self, bytes: &[u8], at: Arrival) {
        let (Some(body), Some((decoder, requests))) = (&mut self.request, &mut self.measured)
        else {
            return;
        };
        let pushed = body.push(bytes, |request| {
            if !requests.expects_request() {
                return Ok(());
            }
            match request.and_then(|request| decoder.request(request)) {
                Err(reason) if requests.scope() == Scope::Message => {
                    requests.unreadable_message(reason.in_request(), at);
                    Ok(())
                }
                asks => requests.asked(asks?, at),
            }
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

    pub fn request_end(&mut self) {
        if self.request.take().is_some()
            && let Some(requests) = self.requests().filter(|it| it.scope() == Scope::Exchange)
        {
            requests.lose_track(Unmeasured::MalformedRequest);
        }
    }

    pub fn reply_head(&mut self, status: StatusCode, headers: &HeaderMap, at: Arrival) {
        self.note_status(status, None);
        if self.requests().is_none_or(|requests| !requests.needs_reply())
            && let Some((path, routes)) = self.post.as_ref().zip(self.settings.routes.as_ref())
            && is_event_stream(headers)
            && !routes.leaves_out(path)
        {
            self.feed.offer(Event::UnknownStream(path.clone()));
        }
        if let Some(ending) = status::of_http(status) {
            self.end(ending, at);
        } else if self.is_grpc && headers.contains_key("grpc-status") {
            self.reply_end(Some(headers), at);
        } else if let Some((decoder, requests)) = &mut self.measured {
            match ReplyBody::new(requests.dialect(), &**decoder, headers, &self.settings) {
                Ok(body) => {
                    decoder.headers(headers, &mut requests.at(at));
                    if let Some(name) =
                        WORKER_HEADERS.iter().find_map(|name| headers.get(*name)?.to_str().ok())
                    {
                        requests.at(at).tell(Fact::Worker(name));
                    }
                    self.reply = Some(body);
                }
                Err(reason) => self.give_up(reason),
            }
        }
    }

    pub fn note_status(&mut self, status: StatusCode, grpc_status: Option<u32>) {
        if let Some(requests) = self.requests() {
            (requests.exchange.status, requests.exchange.grpc_status) =
                (Some(status.as_u16()), grpc_status);
        }
    }

    fn reply_data(&mut self, bytes: &[u8], at: Arrival) {
        let (Some(body), Some((decoder, requests))) = (&mut self.reply, &mut self.measured) else {
            return;
        };
        self.latest_reply_data = at;
        let pushed = body.push(bytes, &mut **decoder, &mut requests.at(at));
        match pushed {
            Err(reason) => self.give_up(reason),
            Ok(()) if !requests.needs_reply() => self.reply = None,
            Ok(()) => {}
        }
    }

    pub fn reply_end(&mut self, trailers: Option<&HeaderMap>, at: Arrival) {
        if !self.is_grpc {
            return self.end(Ending::BodyEnded, at);
        }
        let status = trailers.and_then(|map| map.get("grpc-status")?.to_str().ok()?.parse().ok());
        if let Some(requests) = self.requests() {
            requests.exchange.grpc_status = status;
        }
        self.end(status::of_grpc(status), at);
    }

    /// Ends every open request. Only the first call that completes counts.
    pub fn end(&mut self, ending: Ending, at: Arrival) {
        if self.has_ended {
            return;
        }
        let blames_upstream =
            matches!(ending.outcome(), Outcome::UpstreamError | Outcome::Truncated);
        let is_overdue = self.deadline.is_some_and(|deadline| at.latest >= deadline);
        let ending = if blames_upstream && is_overdue { Ending::ClientLeft } else { ending };
        self.settle(ending, at);
        (self.has_ended, self.request) = (true, None);
        if !self.measured.take().is_some_and(|(_, mut requests)| requests.end_all(ending, at)) {
            self.feed.offer(Event::OtherTraffic(ending.outcome(), self.post.take()));
        }
    }

    /// Lets the decoder state what it held back, while its requests are still open.
    fn settle(&mut self, ending: Ending, at: Arrival) {
        let (Some(mut body), Some((decoder, requests))) = (self.reply.take(), &mut self.measured)
        else {
            return;
        };
        let complete = ending == Ending::BodyEnded;
        // An event that lacks its last line end came with the last bytes.
        let last = if body.is_opaque() { at } else { self.latest_reply_data };
        let ended =
            if complete { body.end(&mut **decoder, &mut requests.at(last)) } else { Ok(()) };
        match ended {
            Ok(()) => decoder.end(complete, &mut requests.at(at)),
            Err(reason) => self.give_up(reason),
        }
    }

    fn give_up(&mut self, reason: Unmeasured) {
        self.reply = None;
        if let Some(requests) = self.requests() {
            requests.unreadable_reply(reason);
        }
    }

    /// Runs `call`. If that panics, the bodies are read no further, and false is returned.
    pub fn contain(&mut self, call: impl FnOnce(&mut Self)) -> bool {
        let completed = catch_unwind(AssertUnwindSafe(|| call(self))).is_ok();
        if !completed {
            self.request = None;
            if catch_unwind(AssertUnwindSafe(|| self.give_up(Unmeasured::InternalError))).is_err() {
                self.measured = None;
            }
        }
        completed
    }

    /// For a call that ends the exchange. If a decoder panics in it, the second try does without that.
    pub fn contain_ending(&mut self, call: impl Fn(&mut Self)) {
        if !self.contain(&call) {
            self.contain(call);
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.has_ended {
            let ending =
                Ending::Failed(Outcome::ProxyError, "the proxy stopped before the reply ended");
            self.contain_ending(|exchange| exchange.end(ending, exchange.latest_reply_data));
        }
    }
}
