//! Gets a request to the upstream, on a new or pooled connection, and never twice if the server
//! may have begun it.

mod http1;
mod http2;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use anyhow::Result;
use http::{Request, Response, request};

use super::channel::Channel;
use super::failure::Failure;
use super::headers;
use super::inbound::{Inbound, Piece, Tail};
use crate::base::budget::Budget;
use crate::base::clock::Stamp;
use crate::config::{Config, HostHeader, Reuse, UpstreamUrl};
use crate::net::tls::{ClientTls, HTTP1, HTTP2};
use crate::net::{Connection, dial};

/// Each further attempt follows a refusal that proves the request unprocessed.
const MOST_ATTEMPTS: usize = 4;

/// One upstream address, and how to talk to it.
pub struct Target {
    pub url: UpstreamUrl,
    pub rewrites_host: bool,
    reuses_http1: bool,
    config: Arc<Config>,
    /// By `Offer`.
    tls: Option<[ClientTls; 3]>,
}

/// The HTTP versions that a new connection may turn out to speak.
#[derive(Clone, Copy, PartialEq)]
enum Offer {
    Http1,
    Http2,
    Either,
}

impl Target {
    pub fn new(url: &UpstreamUrl, config: &Arc<Config>) -> Result<Self> {
        let tls =
            url.is_tls.then(|| ClientTls::new(&config.upstream_tls, url.host())).transpose()?;
        let forwarding = &config.forwarding;
        Ok(Self {
            url: url.clone(),
            rewrites_host: match forwarding.host_header {
                HostHeader::Auto => url.is_tls,
                setting => setting == HostHeader::Rewrite,
            },
            reuses_http1: match forwarding.reuse_connections {
                // On loopback a new connection is cheap, and cannot race the server's keep-alive.
                Reuse::Auto => url.is_tls || !url.is_loopback(),
                setting => setting == Reuse::Always,
            },
            config: Arc::clone(config),
            tls: tls.map(|tls| {
                [&[HTTP1][..], &[HTTP2], &[HTTP2, HTTP1]].map(|offer| tls.offering(offer))
            }),
        })
    }

    async fn dial(&self, offer: Offer) -> Result<Connection, Failure> {
        let tls = self.tls.as_ref().map(|by_offer| &by_offer[offer as usize]);
        match tokio::time::timeout(self.config.timeouts.connect.0, dial(&self.url, tls)).await {
            Ok(dialled) => dialled.map_err(|error| Failure::of_dial(&error)),
            Err(_) => Err(Failure::CONNECT_TIMED_OUT.reported(&self.url)),
        }
    }
}

/// What has happened to a request that is still waiting for its reply.
#[derive(Default)]
pub struct Progress {
    was_sent: Cell<bool>,
    sent: Cell<Option<Stamp>>,
    /// Shared with a callback that hyper requires to be thread-safe.
    continued: Arc<AtomicBool>,
}

impl Progress {
    fn sending(&self) {
        self.was_sent.set(true);
        self.sent.set(Some(Stamp::now()));
    }

    pub fn was_sent(&self) -> bool {
        self.was_sent.get()
    }

    pub fn take_sent(&self) -> Option<Stamp> {
        self.sent.take()
    }

    /// Whether the upstream has said `100 Continue` since the last call.
    pub fn take_continue(&self) -> bool {
        self.continued.swap(false, Relaxed)
    }
}

struct SendError {
    failure: Failure,
    /// The server provably took no part of the request.
    is_unprocessed: bool,
}

type Sent = Result<(Link, Response<Inbound>), SendError>;

/// One worker's connections to a target.
pub struct Upstream {
    target: Arc<Target>,
    http1: Rc<http1::Pool>,
    http2: Rc<http2::Pool>,
    /// The last TLS handshake that offered both versions chose HTTP/2.
    prefers_http2: Cell<bool>,
}

impl Upstream {
    pub fn new(target: &Arc<Target>) -> Rc<Self> {
        let (http1, http2) = (http1::Pool::new(target), http2::Pool::new(target));
        Rc::new(Self { target: Arc::clone(target), http1, http2, prefers_http2: Cell::new(false) })
    }

    /// Returns when the reply's head has arrived. The link must be driven from then on.
    pub async fn send(
        &self,
        head: request::Parts,
        body: &Channel,
        is_grpc: bool,
        progress: &Progress,
    ) -> Result<(Box<Link>, Box<Response<Inbound>>), Failure> {
        let offer = match () {
            () if headers::wants_upgrade(&head) => Offer::Http1,
            () if is_grpc || self.target.config.forwarding.force_http2 => Offer::Http2,
            () if self.target.url.is_tls => Offer::Either,
            () => Offer::Http1,
        };
        // Nothing refuses a request unprocessed on a new HTTP/1 connection, so it needs no copy.
        let may_retry = offer != Offer::Http1 || self.target.reuses_http1;
        let mut head = head;
        for attempt in 1.. {
            let spare = (may_retry && attempt < MOST_ATTEMPTS).then(|| Box::new(head.clone()));
            if spare.is_some() {
                body.keep_for_replay(self.target.config.limits.replay.bytes());
            }
            match (self.attempt(head, body, offer, progress).await, spare) {
                (Ok((link, reply)), _) => return Ok((Box::new(link), Box::new(reply))),
                (Err(error), Some(spare)) if error.is_unprocessed && body.rewind() => head = *spare,
                (Err(error), _) => return Err(error.failure),
            }
        }
        Err(Failure::NO_REPLY)
    }

    async fn attempt(
        &self,
        head: request::Parts,
        body: &Channel,
        offer: Offer,
        progress: &Progress,
    ) -> Sent {
        let unsent = |failure| SendError { failure, is_unprocessed: false };
        if offer == Offer::Http2 || (offer == Offer::Either && self.prefers_http2.get()) {
            let slot = self.http2.slot().await.inspect_err(|_| self.prefers_http2.set(false));
            let slot = slot
                .map_err(|failure| SendError { failure, is_unprocessed: offer == Offer::Either })?;
            return slot.send(headers::request_for_http2(head, &self.target), body, progress).await;
        }
        let connection = match self.http1.take_idle() {
            Some(idle) => idle,
            None => Box::pin(self.target.dial(offer)).await.map_err(unsent)?,
        };
        if connection.negotiated_http2() {
            self.prefers_http2.set(true);
            let slot = self.http2.adopt(connection).await.map_err(unsent)?;
            return slot.send(headers::request_for_http2(head, &self.target), body, progress).await;
        }
        let head = headers::request_for_http1(head, &self.target, !body.is_at_plain_end());
        self.http1.send(connection, head, body, progress).await
    }

    /// Whether the upstream accepts a connection and, given a path, answers it with success.
    pub async fn check(&self, path: Option<&str>, budget: &Arc<Budget>) -> Result<(), String> {
        let Some(path) = path else {
            return self
                .target
                .dial(Offer::Either)
                .await
                .map(drop)
                .map_err(|failure| failure.cause.into());
        };
        let (head, ()) =
            Request::get(path).body(()).map_err(|error| error.to_string())?.into_parts();
        let body = Channel::new(0, budget, None);
        body.close(Tail::End(None));
        match self.send(head, &body, false, &Progress::default()).await {
            Ok((_, reply)) if reply.status().is_success() => Ok(()),
            Ok((_, reply)) => {
                Err(format!("the upstream's health path answered {}", reply.status()))
            }
            Err(failure) => Err(failure.cause.into()),
        }
    }
}

/// A request's way to the upstream. Dropping it cancels the request there at once.
#[expect(clippy::large_enum_variant, reason = "boxing would cost a cache miss for each chunk")]
pub enum Link {
    Http1(http1::Link),
    Http2(http2::Link),
}

impl Link {
    /// When the upstream's latest bytes arrived.
    pub fn arrival(&self) -> Stamp {
        match self {
            Self::Http1(link) => link.wire.arrival(),
            Self::Http2(link) => link.wire.arrival(),
        }
    }

    /// Call in place of `poll_reply` while there is no room for a piece. On HTTP/1 the request
    /// moves only with the connection, whereas on HTTP/2 `start_turn` has seen to it.
    pub fn hold_back(&mut self, cx: &mut Context) {
        if let Self::Http1(link) = self {
            link.drive(cx);
        }
    }

    /// Call before the first `poll_reply` each time that the task runs.
    pub fn start_turn(&mut self, request: &Channel, cx: &mut Context) {
        if let Self::Http2(link) = self {
            _ = link.poll_upload(request, cx);
        }
    }

    /// Takes the next piece of the reply. After a piece, call it again.
    pub fn poll_reply(
        &mut self,
        reply: &mut Inbound,
        request: &Channel,
        cx: &mut Context,
    ) -> Poll<Piece> {
        match self {
            Self::Http1(link) => link.poll_reply(reply, request, cx),
            Self::Http2(_) => reply.poll_piece(cx),
        }
    }

    /// Ready once the upstream has the whole request, or wants no more of it.
    pub fn poll_upload(&mut self, body: &Channel, cx: &mut Context) -> Poll<()> {
        match self {
            Self::Http1(link) => link.poll_upload(body, cx),
            Self::Http2(link) => link.poll_upload(body, cx),
        }
    }

    /// Ends a link whose reply is complete, keeping its connection if the request was too.
    pub async fn release(self, request_is_complete: bool) {
        match self {
            Self::Http1(link) if request_is_complete => link.release().await,
            Self::Http1(_) => {}
            Self::Http2(link) => link.release(request_is_complete),
        }
    }

    /// The bare connection, after a 101.
    pub async fn into_connection(self) -> Option<Connection> {
        match self {
            Self::Http1(link) => link.into_connection().await,
            Self::Http2(_) => None,
        }
    }
}
