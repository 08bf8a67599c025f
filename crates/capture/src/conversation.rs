//! The requests and replies of one connection. It lends their bytes to an observer, as the proxy does.

use std::collections::VecDeque;

use http::{Method, StatusCode};

use crate::message::{self, Body, Fault, HeadBuffer};
use crate::shared::Shared;
use base::time::{Span, Stamp};
use record::{Outcome, Unmeasured};
use tokenclock_core::meter::Ending;
use tokenclock_core::observe::Observer;

/// A reply that we cannot read is taken to be in its engine's batch for this long after each of its segments.
const RUNNING: Span = Span::from_millis(2000);
/// An encrypted or HTTP/2 reply that goes on for longer than this is taken for one stream.
const ONE_WRITE: Span = Span::from_millis(5);
/// An encrypted or HTTP/2 segment that is smaller is flow control or a ping, and no request.
const SMALLEST_REQUEST: usize = 64;

pub enum Conversation {
    Reading(Reading),
    /// We do not know where messages begin, until a segment starts with a request line.
    Adrift(Adrift),
}

#[derive(Default)]
pub struct Reading {
    /// Oldest first. There are several if the client pipelines.
    exchanges: VecDeque<Exchange>,
    request_head: HeadBuffer,
    /// It is the newest exchange's, unless the server has answered that already.
    request_body: Option<Body>,
    reply_head: HeadBuffer,
    reply_body: Option<Body>,
}

struct Exchange {
    observer: Observer,
    is_head_request: bool,
}

#[derive(Default)]
pub struct Adrift {
    /// Why replies have no record. `None` if nothing more is expected on the connection.
    reason: Option<Unmeasured>,
    /// The current reply has been counted, or has a record.
    is_counted: bool,
    /// The reply that comes next belongs to a request that has been counted, or has a record.
    awaits_counted_reply: bool,
    /// It is TLS or HTTP/2.
    is_opaque: bool,
    /// When such a connection's server first sent something after the client's latest request.
    replied_at: Option<Stamp>,
    streamed_at: Option<Stamp>,
}

impl Conversation {
    pub fn adrift(reason: Unmeasured) -> Self {
        Self::Adrift(Adrift { reason: Some(reason), ..Adrift::default() })
    }

    pub fn has_exchange(&self) -> bool {
        matches!(self, Self::Reading(reading) if !reading.exchanges.is_empty())
    }

    /// Whether it carries a stream that loads the engine, and that no observer follows.
    pub fn runs_unread(&self, now: Stamp) -> bool {
        matches!(self, Self::Adrift(Adrift { streamed_at: Some(at), .. }) if now.after(*at) < RUNNING)
    }

    pub fn client_bytes(&mut self, bytes: &[u8], at: Stamp, shared: &mut Shared) {
        if let Self::Adrift(adrift) = self {
            if adrift.is_opaque && bytes.len() >= SMALLEST_REQUEST {
                shared.note_unread(at);
                adrift.replied_at = None;
            }
            if !message::starts_request(bytes) {
                return adrift.recognise(bytes, at, shared);
            }
            *self = Self::Reading(Reading::default());
        }
        if let Self::Reading(reading) = self
            && let Err(fault) = reading.client_bytes(bytes, at, shared)
        {
            self.fail(fault, Unmeasured::MalformedRequest, bytes, at, shared);
        }
    }

    pub fn server_bytes(&mut self, bytes: &[u8], at: Stamp, shared: &mut Shared) {
        match self {
            Self::Reading(reading) => match reading.server_bytes(bytes, at, shared) {
                Ok(true) => {}
                Ok(false) => self.end(Ending::BodyEnded, at, shared),
                Err(fault) => self.fail(fault, Unmeasured::MalformedReply, bytes, at, shared),
            },
            Self::Adrift(adrift) => {
                adrift.recognise(bytes, at, shared);
                if bytes.starts_with(b"HTTP/1.") && !bytes.starts_with(b"HTTP/1.1 100") {
                    adrift.is_counted = std::mem::take(&mut adrift.awaits_counted_reply);
                }
                let is_new = !adrift.awaits_counted_reply
                    && !std::mem::replace(&mut adrift.is_counted, true);
                if let Some(reason) = adrift.reason.filter(|_| is_new) {
                    shared.count_unrecorded(reason, at);
                }
                let is_last = bytes
                    .strip_suffix(b"0\r\n\r\n")
                    .is_some_and(|it| it.is_empty() || it.ends_with(b"\n"));
                let is_only_head = bytes.starts_with(b"HTTP/") && bytes.ends_with(b"\r\n\r\n");
                let goes_on = match adrift.is_opaque {
                    true => at.after(*adrift.replied_at.get_or_insert(at)) > ONE_WRITE,
                    false => bytes.ends_with(b"\n") && !is_last && !is_only_head,
                };
                adrift.streamed_at = goes_on.then_some(at);
            }
        }
    }

    fn fail(
        &mut self,
        fault: Fault,
        if_malformed: Unmeasured,
        bytes: &[u8],
        at: Stamp,
        shared: &mut Shared,
    ) {
        let reason = match fault {
            Fault::Malformed => if_malformed,
            Fault::NoRoom => Unmeasured::MemoryBudget,
        };
        self.lose(reason, at, shared);
        let Self::Adrift(adrift) = self else { return };
        adrift.recognise(bytes, at, shared);
        if reason == Unmeasured::MemoryBudget && !adrift.is_counted {
            shared.count_unrecorded(reason, at);
            adrift.awaits_counted_reply = true;
        }
    }

    /// Bytes are missing, so the open requests keep only the figures that they have so far.
    pub fn lose(&mut self, reason: Unmeasured, at: Stamp, shared: &mut Shared) {
        let reading = match self {
            Self::Reading(reading) => reading,
            Self::Adrift(adrift) => return adrift.reason = adrift.reason.map(|_| reason),
        };
        let (is_counted, has_reply) = (!reading.exchanges.is_empty(), reading.reply_body.is_some());
        reading.close(shared, |observer| observer.abandon(reason, at));
        if !has_reply {
            shared.note_unread(at);
        }
        *self = Self::Adrift(Adrift {
            reason: Some(reason),
            is_counted,
            awaits_counted_reply: is_counted && !has_reply,
            streamed_at: has_reply.then_some(at),
            ..Adrift::default()
        });
    }

    /// The times of the current reply no longer show the server's pace.
    pub fn lose_timing(&mut self, reason: Unmeasured) {
        if let Self::Reading(Reading { exchanges, .. }) = self
            && let Some(exchange) = exchanges.front_mut()
        {
            exchange.observer.lose_timing(reason);
        }
    }

    pub fn server_closed(&mut self, is_reset: bool, at: Stamp, shared: &mut Shared) {
        let cause = match self {
            Self::Reading(Reading { reply_body: Some(Body::UntilClose), .. }) if !is_reset => {
                return self.end(Ending::BodyEnded, at, shared);
            }
            Self::Reading(Reading { reply_body: None, .. }) => {
                "the upstream closed the connection without a reply"
            }
            _ => "the connection to the upstream broke",
        };
        self.end(Ending::Failed(Outcome::Truncated, cause), at, shared);
    }

    pub fn end(&mut self, ending: Ending, at: Stamp, shared: &mut Shared) {
        if let Self::Reading(reading) = self {
            reading.close(shared, |observer| observer.end(ending, at));
        }
        *self = Self::Adrift(Adrift::default());
    }
}

impl Adrift {
    fn recognise(&mut self, bytes: &[u8], at: Stamp, shared: &mut Shared) {
        let protocol = match bytes {
            _ if self.is_opaque => return,
            _ if message::looks_like_tls(bytes) => Unmeasured::Tls,
            _ if message::looks_like_http2(bytes) => Unmeasured::Http2,
            _ => return,
        };
        *self = Self { is_opaque: true, ..Self::default() };
        shared.count_unrecorded(protocol, at);
    }
}

impl Reading {
    fn client_bytes(
        &mut self,
        mut bytes: &[u8],
        at: Stamp,
        shared: &mut Shared,
    ) -> Result<(), Fault> {
        while !bytes.is_empty() {
            if self.request_body.is_none() {
                let head = self.request_head.take(&mut bytes, message::request_head, shared)?;
                let Some(head) = head else { break };
                self.request_body = Body::of(&head.headers)?.or(Some(Body::Length(0)));
                shared.free_exchanges =
                    shared.free_exchanges.checked_sub(1).ok_or(Fault::NoRoom)?;
                shared.seen.requests += 1;
                let mut observer = Observer::new(&shared.settings, &shared.feed, &head, at.into());
                // Nothing stands between the client and the server.
                observer.sent_upstream(at);
                let is_head_request = head.method == Method::HEAD;
                self.exchanges.push_back(Exchange { observer, is_head_request });
            }
            let Some(body) = &mut self.request_body else { break };
            let mut observer = self.exchanges.back_mut().map(|it| &mut it.observer);
            let has_ended = body.take(&mut bytes, |payload| {
                observer.iter_mut().for_each(|it| it.request_data(payload, at));
            })?;
            self.request_body.take_if(|_| has_ended);
            if let Some(observer) = observer {
                if has_ended {
                    observer.request_end();
                }
                observer.catch_up();
            }
        }
        Ok(())
    }

    /// Returns false if the connection has switched to another protocol.
    fn server_bytes(
        &mut self,
        mut bytes: &[u8],
        at: Stamp,
        shared: &mut Shared,
    ) -> Result<bool, Fault> {
        while !bytes.is_empty() {
            let exchange = self.exchanges.front_mut().ok_or(Fault::Malformed)?;
            if self.reply_body.is_none() {
                let head = self.reply_head.take(&mut bytes, message::reply_head, shared)?;
                let Some((status, headers)) = head else { break };
                let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
                if status.is_informational() && !is_upgrade {
                    continue;
                }
                exchange.observer.reply_head(status, &headers, at);
                if is_upgrade {
                    return Ok(false);
                }
                let is_empty = exchange.is_head_request || matches!(status.as_u16(), 204 | 304);
                let body = if is_empty { Some(Body::Length(0)) } else { Body::of(&headers)? };
                self.reply_body = body.or(Some(Body::UntilClose));
            }
            let (Some(body), observer) = (&mut self.reply_body, &mut exchange.observer) else {
                break;
            };
            let has_ended = body.take(&mut bytes, |payload| observer.reply_data(payload, at))?;
            observer.catch_up();
            if has_ended {
                observer.reply_end(None, at);
                self.reply_body = None;
                self.exchanges.pop_front();
                shared.free_exchanges += 1;
            }
        }
        Ok(true)
    }

    fn close(&mut self, shared: &mut Shared, end: impl Fn(&mut Observer)) {
        shared.free_exchanges += self.exchanges.len();
        self.exchanges.drain(..).for_each(|mut exchange| end(&mut exchange.observer));
        self.request_head.release(shared);
        self.reply_head.release(shared);
    }
}
