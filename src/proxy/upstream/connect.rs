//! Chooses a request's HTTP version and connection.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join;
use http::{Request, request};

use super::idle::IdleConnections;
use super::link::{Continued, SendError, Sent};
use super::target::{Offer, Target};
use super::{http1, http2};
use crate::net::Connection;
use crate::proxy::headers;

/// One worker's connections to a target.
pub struct Upstream {
    target: Arc<Target>,
    http1: Rc<IdleConnections>,
    http2: Rc<http2::Pool>,
    /// The last TLS handshake that offered both versions chose HTTP/2.
    prefers_http2: Cell<bool>,
}

/// A connection, or a place on one, that is ready for a request.
pub struct Line<'a> {
    upstream: &'a Upstream,
    way: Way,
}

enum Way {
    Http1(Connection),
    Http2(http2::Slot),
}

impl Upstream {
    pub fn new(target: &Arc<Target>) -> Self {
        Self {
            target: Arc::clone(target),
            http1: IdleConnections::new(target.config.timeouts.upstream_idle.0),
            http2: http2::Pool::new(target),
            prefers_http2: Cell::new(false),
        }
    }

    fn offer(&self, head: &request::Parts, is_grpc: bool) -> Offer {
        match () {
            () if headers::wants_upgrade(head) => Offer::Http1,
            () if is_grpc || self.target.config.forwarding.force_http2 => Offer::Http2,
            () if self.target.url.is_tls => Offer::Either,
            () => Offer::Http1,
        }
    }

    /// Whether the server could turn the request away before it begins on it. On a new HTTP/1
    /// connection it cannot, so such a request is never sent again and needs no copy.
    pub fn may_refuse_unprocessed(&self, head: &request::Parts, is_grpc: bool) -> bool {
        self.offer(head, is_grpc) != Offer::Http1 || self.target.reuses_http1
    }

    pub fn connect<'a>(
        &'a self,
        head: &request::Parts,
        is_grpc: bool,
    ) -> impl Future<Output = Result<Line<'a>, SendError>> + use<'a> {
        let offer = self.offer(head, is_grpc);
        async move { Ok(Line { upstream: self, way: self.way(offer).await? }) }
    }

    async fn way(&self, offer: Offer) -> Result<Way, SendError> {
        if offer == Offer::Http2 || (offer == Offer::Either && self.prefers_http2.get()) {
            let slot = self.http2.slot().await.inspect_err(|_| self.prefers_http2.set(false));
            let is_unprocessed = offer == Offer::Either;
            return slot.map(Way::Http2).map_err(|failure| SendError { failure, is_unprocessed });
        }
        let unreachable = |failure| SendError { failure, is_unprocessed: false };
        let connection = match self.http1.take() {
            Some(idle) => idle,
            None => Box::pin(self.target.dial(offer)).await.map_err(unreachable)?,
        };
        if !connection.negotiated_http2() {
            return Ok(Way::Http1(connection));
        }
        self.prefers_http2.set(true);
        self.http2.adopt(connection).await.map(Way::Http2).map_err(unreachable)
    }

    /// Whether the upstream accepts a connection and, given a path, answers it with success.
    pub async fn check(&self, path: Option<&str>) -> Result<(), String> {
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
        let reply = async {
            let (mut sink, reply) =
                self.connect(&head, false).await?.send(head, false, None, false)?;
            join(std::future::poll_fn(|cx| sink.poll_flush(cx, true)), reply).await.1
        };
        match reply.await.map(|reply| reply.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(format!("the upstream's health path answered {status}")),
            Err(error) => Err(error.failure.cause.into()),
        }
    }
}

impl Line<'_> {
    pub fn send(
        self,
        head: request::Parts,
        has_body: bool,
        continued: Option<Continued>,
        awaits_first_token: bool,
    ) -> Result<Sent, SendError> {
        let Upstream { target, http1: pool, .. } = self.upstream;
        match self.way {
            Way::Http1(connection) => {
                connection.keep_segments_apart(awaits_first_token);
                http1::send(target, pool, connection, head, has_body, continued)
            }
            Way::Http2(slot) => {
                slot.keep_segments_apart(awaits_first_token && !target.shares_http2());
                slot.send(headers::request_for_http2(head, target.host()), has_body, continued)
            }
        }
    }
}
