//! Opens, feeds and closes the requests of one exchange.

use std::sync::Arc;

use super::by_key::{ByKey, SameId};
use super::request::{Common, Request};
use super::settings::Settings;
use crate::dialect::{Ask, Dialect, Fact, Facts, Scope, Wants};
use crate::framing::Parsed;
use crate::meter::Ending;
use crate::pipeline::{Feed, Origin};
use base::time::{Arrival, Stamp};
use record::Unmeasured;

/// How many models one stream remembers as marking their ends.
const MARKING_MODELS: usize = 16;

pub struct Requests {
    dialect: &'static Dialect,
    settings: Arc<Settings>,
    feed: Arc<Feed>,
    pub exchange: Common,
    by_key: ByKey,
    open: usize,
    /// How many have ever been opened.
    opened: u64,
    expects_request: bool,
    reply_is_stream: Option<bool>,
    reply_fault: Option<Unmeasured>,
    backpressure: bool,
    marking_models: Vec<Option<String>>,
}

impl Requests {
    pub fn new(
        dialect: &'static Dialect,
        settings: &Arc<Settings>,
        feed: &Arc<Feed>,
        origin: Arc<Origin>,
        start: Arrival,
    ) -> Self {
        let mut requests = Self {
            dialect,
            settings: Arc::clone(settings),
            feed: Arc::clone(feed),
            exchange: Common { origin, start, sent: None, status: None, grpc_status: None },
            by_key: ByKey::default(),
            open: 0,
            opened: 0,
            expects_request: true,
            reply_is_stream: None,
            reply_fault: None,
            backpressure: false,
            marking_models: Vec::new(),
        };
        if dialect.scope == Scope::Exchange {
            // It counts from its head, also if its body never comes.
            let placeholder = requests.begin(start);
            requests.insert(Box::default(), placeholder);
        }
        requests
    }

    pub fn dialect(&self) -> &'static Dialect {
        self.dialect
    }

    pub fn scope(&self) -> Scope {
        self.dialect.scope
    }

    pub fn expects_request(&self) -> bool {
        self.expects_request
    }

    pub fn awaits_first_token(&self) -> bool {
        let is_whole_reply = self.reply_is_stream == Some(false);
        !is_whole_reply
            && (self.expects_request || self.by_key.any().is_some_and(Request::awaits_first_token))
    }

    pub fn needs_reply(&self) -> bool {
        self.open > 0 || self.expects_request
    }

    fn begin(&mut self, start: Arrival) -> Request {
        let mut open =
            Request::new(self.dialect, &self.settings, &self.feed, &self.exchange.origin, start);
        open.serial = self.opened;
        self.opened += 1;
        open
    }

    fn insert(&mut self, key: Box<[u8]>, mut open: Request) {
        let same_id = self.by_key.entry(key);
        if let Some(other) = same_id.newest_mut() {
            other.lose_track(Unmeasured::AmbiguousId);
            open.lose_track(Unmeasured::AmbiguousId);
        }
        same_id.push(open);
        self.open += 1;
    }

    fn remove(&mut self, key: &[u8]) -> SameId {
        let same_id = self.by_key.remove(key);
        self.open -= same_id.count();
        same_id
    }

    pub fn asked(&mut self, asks: Vec<Ask>, at: Arrival) -> Parsed {
        if self.scope() == Scope::Message {
            asks.into_iter().for_each(|ask| self.asked_on_stream(ask, at));
            return Ok(());
        }
        if asks.len() > self.settings.limits.batch {
            return Err(Unmeasured::TooManySequences);
        }
        if self.scope() == Scope::Exchange && asks.is_empty() {
            return Err(Unmeasured::MalformedRequest);
        }
        self.expects_request = false;
        let mut placeholder = self.remove(b"").take_oldest();
        if self.opened > 0 && placeholder.is_none() {
            // The reply ended before the request did, and was recorded.
            return Ok(());
        }
        for ask in asks {
            let open = placeholder.take().unwrap_or_else(|| self.begin(self.exchange.start));
            self.admit(open, ask, at);
        }
        Ok(())
    }

    fn asked_on_stream(&mut self, mut ask: Ask, at: Arrival) {
        let is_over =
            |same_id: &SameId| same_id.newest().is_some_and(|open| open.seems_over(at.latest));
        if self.open >= self.settings.limits.batch {
            self.evict_where(at.latest, is_over);
        } else if self.by_key.get(&ask.key).is_some_and(is_over) {
            self.remove(&ask.key).into_each().for_each(|open| open.evict(at, &self.exchange));
        }
        if !ask.key.is_empty()
            && self
                .by_key
                .get(b"")
                .and_then(SameId::newest)
                .is_some_and(|open| open.unread.is_some())
        {
            // This client names its requests, so no reply will come for a nameless one.
            self.remove(b"").into_each().for_each(|open| open.evict(at, &self.exchange));
        }
        ask.end_is_marked |= self.marking_models.contains(&ask.model);
        let mut open = self.begin(at);
        let crowded =
            (self.open >= self.settings.limits.batch).then_some(Unmeasured::TooManySequences);
        match self.reply_fault.or(crowded) {
            None => self.admit(open, ask, at),
            Some(reason) => {
                open.asked(Ask { prompt: None, ..ask }, at, &self.settings);
                open.close(Ending::Unfollowed(reason), at, &self.exchange);
            }
        }
    }

    fn admit(&mut self, mut open: Request, mut ask: Ask, at: Arrival) {
        let key = std::mem::take(&mut ask.key);
        open.asked(ask, at, &self.settings);
        if let Some(is_stream) = self.reply_is_stream {
            open.reply_is_stream(is_stream);
        }
        if let Some(reason) = self.reply_fault {
            open.lose_track(reason);
        }
        if self.backpressure {
            open.lose_timing(Unmeasured::Backpressure);
        }
        self.insert(key, open);
    }

    pub fn unreadable_request(&mut self, reason: Unmeasured, at: Arrival) {
        self.expects_request = false;
        match self.scope() {
            Scope::Exchange => self.lose_track(reason),
            // A body of another kind is simply other traffic.
            Scope::Body if reason == Unmeasured::MalformedRequest => {}
            // It may not be a generation at all, so not even its duration is published.
            Scope::Body => {
                let open = self.begin_unread(reason, at);
                self.insert(Box::default(), open);
            }
            Scope::Message => self.unreadable_message(reason, at),
        }
    }

    fn begin_unread(&mut self, reason: Unmeasured, at: Arrival) -> Request {
        let mut open = self.begin(at);
        open.lose_timing(reason);
        open.lose_track(reason);
        open
    }

    /// One request on a stream cannot be read, so its id is not known. It may have none, and then
    /// it stays open so that its replies are not taken for those of the next that has none.
    pub fn unreadable_message(&mut self, reason: Unmeasured, at: Arrival) {
        let mut open = self.begin_unread(reason, at);
        open.unread = Some(reason);
        let others_have_ids = self.open > self.by_key.get(b"").map_or(0, SameId::count);
        if others_have_ids || self.open >= self.settings.limits.batch {
            open.evict(at, &self.exchange);
        } else {
            self.insert(Box::default(), open);
        }
    }

    pub fn unreadable_reply(&mut self, reason: Unmeasured) {
        self.reply_fault.get_or_insert(reason);
        self.missed_event(reason);
    }

    fn missed_event(&mut self, reason: Unmeasured) {
        self.lose_track(reason);
        if self.open > 1 || self.scope() == Scope::Message {
            // They may close with the exchange, which is not when each of them ended.
            self.lose_timing(reason);
        }
    }

    pub fn lose_track(&mut self, reason: Unmeasured) {
        self.by_key.each().for_each(|open| open.lose_track(reason));
    }

    pub fn lose_timing(&mut self, reason: Unmeasured) {
        self.by_key.each().for_each(|open| open.lose_timing(reason));
    }

    fn reply_is_stream(&mut self, is_stream: bool) {
        self.reply_is_stream = Some(is_stream);
        self.by_key.each().for_each(|open| open.reply_is_stream(is_stream));
    }

    pub fn set_backpressure(&mut self, holds: bool) {
        self.backpressure = holds;
        if holds {
            self.lose_timing(Unmeasured::Backpressure);
        }
    }

    pub fn evict_silent(&mut self, now: Stamp) {
        let limit = Some(self.settings.evict_after.into());
        self.evict_where(now, |same_id| {
            same_id.newest().and_then(|open| open.unmarked_silence(now)) >= limit
        });
    }

    fn evict_where(&mut self, now: Stamp, is_due: impl Fn(&SameId) -> bool) {
        for open in self.by_key.extract(is_due) {
            self.open -= 1;
            open.evict(now.into(), &self.exchange);
        }
    }

    /// Returns whether the exchange ever held a request.
    pub fn end_all(&mut self, ending: Ending, at: Arrival) -> bool {
        self.open = 0;
        for open in self.by_key.extract(|_| true) {
            open.end_with_exchange(ending, at, &self.exchange);
        }
        self.opened > 0
    }

    /// Takes the facts of events that arrived at one instant.
    pub fn at(&mut self, at: Arrival) -> impl Facts {
        Arrived { requests: self, at }
    }

    /// Whose an error without an id is, if not a request's that has none. A server that sends such
    /// errors works through a stream's requests in order.
    fn owner_of_nameless_error(&self, now: Stamp) -> Option<Box<[u8]>> {
        let has_nameless = self.by_key.get(b"").is_some_and(|same_id| same_id.count() > 0);
        (self.scope() == Scope::Message && !has_nameless)
            .then(|| self.by_key.lowest(|open| (open.seems_over(now), open.serial)))?
    }

    fn close_oldest(&mut self, key: &[u8], ending: Ending, at: Arrival) {
        let Some(same_id) = self.by_key.get_mut(key) else { return };
        let Some(open) = same_id.take_oldest() else { return };
        if same_id.count() == 0 {
            self.by_key.remove(key);
        }
        self.open -= 1;
        if ending == Ending::Marked
            && !open.end_is_marked
            && self.marking_models.len() < MARKING_MODELS
            && !self.marking_models.contains(open.model())
        {
            self.marking_models.push(open.model().clone());
        }
        open.close(ending, at, &self.exchange);
    }
}

struct Arrived<'a> {
    requests: &'a mut Requests,
    at: Arrival,
}

impl Facts for Arrived<'_> {
    fn missed(&mut self, reason: Unmeasured) {
        self.requests.missed_event(reason);
    }

    fn wants(&self) -> Wants {
        let only = self.requests.by_key.get(b"").and_then(SameId::newest);
        only.map_or(Wants { id: true, text: true }, Request::wants)
    }

    fn about(&mut self, key: &[u8], fact: Fact) {
        if let Fact::IsStream(is_stream) = fact {
            return self.requests.reply_is_stream(is_stream);
        }
        if matches!(fact, Fact::Failed(_))
            && key.is_empty()
            && let Some(owner) = self.requests.owner_of_nameless_error(self.at.latest)
        {
            return self.about(&owner, fact);
        }
        // Replies to requests that we do not know, or no longer know, are passed over.
        let Some(open) = self.requests.by_key.get_mut(key).and_then(SameId::newest_mut) else {
            return;
        };
        if let Some(ending) = open.apply(fact, self.at) {
            self.requests.close_oldest(key, ending, self.at);
        }
    }
}
