//! What the proxy calls. Bytes are read at the next `catch_up` or other call, on this thread unless that
//! would hold up other streams.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode, request};

use super::exchange::{Direction, Exchange};
use super::helper::{Helper, Offloaded};
use super::requests::Requests;
use super::settings::Settings;
use super::unread::Unread;
use crate::dialect::{Dialect, Routes};
use crate::meter::Ending;
use crate::pipeline::Feed;
use base::media::is_grpc;
use base::time::{Arrival, Stamp};
use record::Unmeasured;

/// Parsing this much takes about a quarter of a millisecond.
const MOST_AT_ONCE: usize = 96 * 1024;
/// More than one turn of the relay brings.
const MOST_UNREAD: usize = 80 * 1024;

/// Reports every request of its exchange exactly once, at the latest soon after it is dropped.
pub struct Observer {
    /// `None` while the helper has it.
    exchange: Option<Box<Exchange>>,
    offloaded: Option<Offloaded>,
    unread: Option<Box<Unread>>,
    /// Without one, everything is done on the spot.
    helper: Option<Arc<Helper>>,
    eviction_interval: Option<Duration>,
}

impl Observer {
    pub fn new(
        settings: &Arc<Settings>,
        feed: &Arc<Feed>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let find =
            |routes: &Routes| routes.find(&head.method, head.uri.path(), is_grpc(&head.headers));
        Self::with_dialect(settings.routes.as_ref().and_then(find), settings, feed, head, start)
    }

    pub fn with_dialect(
        dialect: Option<&'static Dialect>,
        settings: &Arc<Settings>,
        feed: &Arc<Feed>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let mut exchange = Box::new(Exchange::new(settings, feed, head, start));
        if let Some(dialect) = dialect {
            exchange.contain(|exchange| exchange.measure(dialect, head, start));
        }
        let eviction_interval = exchange.eviction_interval();
        Self {
            exchange: Some(exchange),
            offloaded: None,
            unread: None,
            helper: None,
            eviction_interval,
        }
    }

    pub fn helped_by(mut self, helper: Option<&Arc<Helper>>) -> Self {
        self.helper = helper.cloned();
        self
    }

    pub fn request_data(&mut self, bytes: &[u8], at: impl Into<Arrival>) {
        self.keep(Direction::Request, bytes, at.into());
    }

    pub fn request_end(&mut self) {
        self.unread.get_or_insert_with(Unread::empty).ends_request = true;
    }

    /// Reads the bytes so far. Call this once they have been handed on.
    #[inline]
    pub fn catch_up(&mut self) {
        if let Some(unread) = self.unread.take() {
            let ends_request = unread.ends_request;
            unread.read(|direction, bytes, at| self.data(direction, bytes, at));
            if ends_request {
                self.call(Exchange::request_end);
            }
        }
    }

    /// The request's head was handed to a connection to the upstream.
    pub fn sent_upstream(&mut self, at: Stamp) {
        // The body has yet to follow it, so that stays unread.
        let unread = self.unread.take();
        self.tell_requests(move |requests| requests.exchange.sent = Some(at));
        self.unread = unread;
    }

    pub fn reply_head(&mut self, status: StatusCode, headers: &HeaderMap, at: impl Into<Arrival>) {
        let at = at.into();
        self.catch_up();
        match self.here() {
            Some(exchange) => exchange.contain_ending(|it| it.reply_head(status, headers, at)),
            None => {
                let headers = headers.clone();
                self.call(move |exchange| exchange.reply_head(status, &headers, at));
            }
        }
    }

    /// Call this before reading the reply's next bytes.
    #[inline]
    pub fn expect_data(&self) {
        if let Some(exchange) = self.exchange.as_deref() {
            exchange.prefetch();
        }
    }

    pub fn reply_data(&mut self, bytes: &[u8], at: impl Into<Arrival>) {
        self.keep(Direction::Reply, bytes, at.into());
    }

    pub fn reply_end(&mut self, trailers: Option<&HeaderMap>, at: impl Into<Arrival>) {
        let trailers = trailers.cloned();
        let at = at.into();
        self.catch_up();
        // An event that lacks its last line end is parsed only now.
        self.offload_if_heavy(Direction::Reply, 0);
        self.call(move |exchange| exchange.reply_end(trailers.as_ref(), at));
    }

    /// Notes the reply that we gave in the upstream's place.
    pub fn answered_locally(&mut self, status: StatusCode, grpc_status: Option<u32>) {
        self.call(move |exchange| exchange.note_status(status, grpc_status));
    }

    /// While this holds, the client and not the upstream sets the pace of the reply.
    pub fn set_backpressure(&mut self, holds: bool) {
        self.tell_requests(move |requests| requests.set_backpressure(holds));
    }

    /// From here on, arrival times say nothing about the server. Counts and the outcome still hold.
    pub fn lose_timing(&mut self, reason: Unmeasured) {
        self.tell_requests(move |requests| requests.lose_timing(reason));
    }

    /// The rest of the exchange cannot be read, so its requests end with no outcome and no total.
    pub fn abandon(&mut self, reason: Unmeasured, at: Stamp) {
        self.tell_requests(move |requests| requests.lose_track(reason));
        self.end(Ending::Unfollowed(reason), at);
    }

    /// Whether the exact arrival of what comes next is worth some effort.
    pub fn awaits_first_token(&mut self) -> bool {
        self.here()
            .is_none_or(|exchange| exchange.requests().is_some_and(|it| it.awaits_first_token()))
    }

    /// How often `evict` should be called, on a stream whose requests may never say they ended.
    pub fn eviction_interval(&self) -> Option<Duration> {
        self.eviction_interval
    }

    pub fn evict(&mut self, now: Stamp) {
        self.tell_requests(move |requests| requests.evict_silent(now));
    }

    /// Ends every open request. Only the first call counts.
    pub fn end(&mut self, ending: Ending, at: impl Into<Arrival>) {
        let at = at.into();
        self.call(move |exchange| exchange.end(ending, at));
    }

    /// The exchange, unless the helper still has work to do with it.
    fn here(&mut self) -> Option<&mut Exchange> {
        if self.exchange.is_none() {
            self.exchange = Some(self.offloaded.as_ref()?.take_back()?);
            self.offloaded = None;
        }
        self.exchange.as_deref_mut()
    }

    fn tell_requests(&mut self, tell: impl Fn(&mut Requests) + Send + 'static) {
        self.call(move |exchange| {
            if let Some(requests) = exchange.requests() {
                tell(requests);
            }
        });
    }

    fn call(&mut self, call: impl Fn(&mut Exchange) + Send + 'static) {
        self.catch_up();
        match (&mut self.exchange, &self.offloaded) {
            (Some(exchange), _) => exchange.contain_ending(call),
            (None, Some(offloaded)) => offloaded.add(Box::new(|it| it.contain_ending(call))),
            (None, None) => {}
        }
    }

    fn keep(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        if bytes.is_empty() || self.exchange.as_ref().is_some_and(|it| !it.reads(direction)) {
            return;
        }
        if self.unread.as_ref().is_some_and(|unread| unread.size() > MOST_UNREAD) {
            self.catch_up();
        }
        if self.unread.is_none()
            && let Some(exchange) = &self.exchange
        {
            exchange.prefetch_template();
        }
        self.unread.get_or_insert_with(Unread::empty).push(direction, bytes, at);
    }

    fn data(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        self.offload_if_heavy(direction, bytes.len());
        match (&mut self.exchange, &mut self.offloaded) {
            (Some(exchange), _) => _ = exchange.contain(|it| it.data(direction, bytes, at)),
            (None, Some(offloaded)) => offloaded.add_data(direction, bytes, at),
            (None, None) => {}
        }
    }

    fn offload_if_heavy(&mut self, direction: Direction, more: usize) {
        if self.here().is_some_and(|exchange| exchange.weight(direction, more) > MOST_AT_ONCE)
            && let Some(helper) = &self.helper
            && let Some(exchange) = self.exchange.take()
        {
            self.offloaded = Some(helper.take_over(exchange));
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.catch_up();
    }
}
