//! What the proxy calls. The work is done on the spot, unless it would hold up other streams.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode, request};

use super::body::is_grpc;
use super::helper::{Errand, Helper};
use super::reading::Direction;
use super::recorder::Recorder;
use super::settings::Settings;
use super::watch::Watch;
use crate::base::clock::{Arrival, Stamp};
use crate::dialect::{Dialect, Routes};
use crate::meter::Ending;

/// Parsing this much takes about a quarter of a millisecond.
const MOST_AT_ONCE: usize = 96 * 1024;

/// Records every request of its exchange exactly once, at the latest soon after it is dropped.
pub struct Observer {
    /// `None` while it is away on an errand.
    watch: Option<Box<Watch>>,
    errand: Option<Errand>,
    /// Without one, everything is done on the spot.
    helper: Option<Arc<Helper>>,
    eviction_interval: Option<Duration>,
}

impl Observer {
    pub fn new(
        settings: &Arc<Settings>,
        recorder: &Arc<dyn Recorder>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let find =
            |routes: &Routes| routes.find(&head.method, head.uri.path(), is_grpc(&head.headers));
        Self::with_dialect(settings.routes.as_ref().and_then(find), settings, recorder, head, start)
    }

    pub fn with_dialect(
        dialect: Option<&'static Dialect>,
        settings: &Arc<Settings>,
        recorder: &Arc<dyn Recorder>,
        head: &request::Parts,
        start: Arrival,
    ) -> Self {
        let watch = Box::new(Watch::new(dialect, settings, recorder, head, start));
        let eviction_interval = watch.eviction_interval();
        Self { watch: Some(watch), errand: None, helper: None, eviction_interval }
    }

    pub fn helped_by(self, helper: Option<&Arc<Helper>>) -> Self {
        Self { helper: helper.cloned(), ..self }
    }

    pub fn request_data(&mut self, bytes: &[u8], at: impl Into<Arrival>) {
        self.data(Direction::Request, bytes, at.into());
    }

    pub fn request_end(&mut self) {
        self.call(Watch::request_end);
    }

    /// The request's head was handed to a connection to the upstream.
    pub fn sent_upstream(&mut self, at: Stamp) {
        self.call(move |watch| watch.sent_upstream(at));
    }

    pub fn reply_head(&mut self, status: StatusCode, headers: &HeaderMap, at: impl Into<Arrival>) {
        let at = at.into();
        match self.here() {
            Some(watch) => watch.reply_head(status, headers, at),
            None => {
                let headers = headers.clone();
                self.call(move |watch| watch.reply_head(status, &headers, at));
            }
        }
    }

    pub fn reply_data(&mut self, bytes: &[u8], at: impl Into<Arrival>) {
        self.data(Direction::Reply, bytes, at.into());
    }

    pub fn reply_end(&mut self, trailers: Option<&HeaderMap>, at: impl Into<Arrival>) {
        let (trailers, at) = (trailers.cloned(), at.into());
        // An event that lacks its last line end is parsed only now.
        self.leave_if_heavy(Direction::Reply, 0);
        self.call(move |watch| watch.reply_end(trailers.as_ref(), at));
    }

    /// Notes the reply that we gave in the upstream's place.
    pub fn answered_locally(&mut self, status: StatusCode, grpc_status: Option<u32>) {
        self.call(move |watch| watch.answered_locally(status, grpc_status));
    }

    /// While this holds, the client and not the upstream sets the pace of the reply.
    pub fn set_backpressure(&mut self, holds: bool) {
        self.call(move |watch| watch.set_backpressure(holds));
    }

    /// Whether the exact arrival of what comes next is worth some effort.
    pub fn awaits_first_token(&mut self) -> bool {
        self.here().is_none_or(|watch| watch.awaits_first_token())
    }

    /// How often `evict` should be called, on a stream whose requests may never say they ended.
    pub fn eviction_interval(&self) -> Option<Duration> {
        self.eviction_interval
    }

    pub fn evict(&mut self, now: Stamp) {
        self.call(move |watch| watch.evict(now));
    }

    /// Ends every open request. Only the first call counts.
    pub fn end(&mut self, ending: Ending, at: impl Into<Arrival>) {
        let at = at.into();
        self.call(move |watch| watch.end(ending, at));
    }

    /// The watch, unless the helper still has work to do with it.
    fn here(&mut self) -> Option<&mut Watch> {
        if self.watch.is_none() {
            self.watch = Some(self.errand.as_ref()?.take_back()?);
            self.errand = None;
        }
        self.watch.as_deref_mut()
    }

    fn call(&mut self, call: impl FnOnce(&mut Watch) + Send + 'static) {
        match (&mut self.watch, &self.errand) {
            (Some(watch), _) => call(watch),
            (None, Some(errand)) => errand.add(Box::new(call)),
            (None, None) => {}
        }
    }

    fn data(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        if bytes.is_empty() {
            return;
        }
        self.leave_if_heavy(direction, bytes.len());
        match (&mut self.watch, &mut self.errand) {
            (Some(watch), _) => watch.read(|reading| reading.data(direction, bytes, at)),
            (None, Some(errand)) => errand.add_data(direction, bytes, at),
            (None, None) => {}
        }
    }

    fn leave_if_heavy(&mut self, direction: Direction, more: usize) {
        if self.here().is_some_and(|watch| watch.weight(direction, more) > MOST_AT_ONCE)
            && let Some(helper) = &self.helper
            && let Some(watch) = self.watch.take()
        {
            self.errand = Some(helper.errand(watch));
        }
    }
}
