//! Chooses a request's HTTP version and connection.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use http::{Method, Request, StatusCode, request};

use super::idle::IdleConnections;
use super::link::{Continued, SendError, Sent};
use super::target::{Offer, Target};
use super::{http1, http2};
use crate::failure::Failure;
use crate::headers;
use crate::net::Connection;
use base::Outcome;

/// A process that dies closes its sockets one by one, so its port may outlast a stream by a moment.
const DYING: Duration = Duration::from_millis(20);

/// One worker's connections to a target.
pub struct Upstream {
    target: Arc<Target>,
    http1: Rc<IdleConnections>,
    http2: Rc<http2::Pool>,
    /// The last TLS handshake that offered both versions chose HTTP/2.
    prefers_http2: Cell<bool>,
    /// All streams break together, and one look at the port serves them all.
    is_looking: Rc<Cell<bool>>,
}

/// A connection, or a place on one, that is ready for a request.
pub enum Line {
    Http1(Connection),
    Http2(http2::Slot),
}

impl Upstream {
    pub fn new(target: &Arc<Target>) -> Self {
        Self {
            target: Arc::clone(target),
            http1: IdleConnections::new(target),
            http2: http2::Pool::new(target),
            prefers_http2: Cell::new(false),
            is_looking: Rc::default(),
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

    pub async fn connect(&self, head: &request::Parts, is_grpc: bool) -> Result<Line, SendError> {
        let offer = self.offer(head, is_grpc);
        if offer == Offer::Http2 || (offer == Offer::Either && self.prefers_http2.get()) {
            let slot = self.http2.slot().await.inspect_err(|_| self.prefers_http2.set(false));
            let is_unprocessed = offer == Offer::Either;
            return slot.map(Line::Http2).map_err(|failure| SendError { failure, is_unprocessed });
        }
        let unreachable = |failure| SendError { failure, is_unprocessed: false };
        let connection = match self.http1.take() {
            Some(idle) => idle,
            None => Box::pin(self.target.dial(offer)).await.map_err(unreachable)?,
        };
        if !connection.negotiated_http2() {
            return Ok(Line::Http1(connection));
        }
        self.prefers_http2.set(true);
        self.http2.adopt(connection).await.map(Line::Http2).map_err(unreachable)
    }

    pub fn send(
        &self,
        line: Line,
        head: request::Parts,
        has_body: bool,
        continued: Option<Continued>,
        wants_exact_arrival: bool,
    ) -> Result<Sent, SendError> {
        let target = &self.target;
        match line {
            Line::Http1(connection) => {
                connection.keep_segments_apart(wants_exact_arrival);
                http1::send(target, &self.http1, connection, head, has_body, continued)
            }
            Line::Http2(slot) => {
                slot.keep_segments_apart(wants_exact_arrival && !target.shares_http2());
                slot.send(headers::request_for_http2(head, target), has_body, continued)
            }
        }
    }

    /// A stream has broken. If the engine has died, dialling it tells the idle clients so.
    pub fn look_for_an_outage(&self) {
        if self.target.outages.is_some() && !self.is_looking.replace(true) {
            let (target, is_looking) = (Arc::clone(&self.target), Rc::clone(&self.is_looking));
            tokio::task::spawn_local(async move {
                tokio::time::sleep(DYING).await;
                _ = target.dial(Offer::Either).await;
                is_looking.set(false);
            });
        }
    }

    pub async fn check_connects(&self) -> Result<(), String> {
        self.target.dial(Offer::Either).await.map(drop).map_err(|failure| failure.cause.into())
    }

    /// The kernel accepts connections for a process that has hung, so this waits for the process to
    /// react. Any reaction will do: a 404, or a gRPC server that hangs up on HTTP/1. It does not ask
    /// for `/health`, which some servers lack, and for which SGLang generates a token.
    pub async fn check_replies(&self) -> Result<(), String> {
        match self.ask(Method::HEAD, "/").await? {
            Err(failure) if failure.outcome != Outcome::Truncated => Err(failure.cause.into()),
            _ => Ok(()),
        }
    }

    pub async fn check_health(&self, path: &str) -> Result<(), String> {
        match self.ask(Method::GET, path).await? {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(format!("the upstream's health path answered {status}")),
            Err(failure) => Err(failure.cause.into()),
        }
    }

    /// The outer error is for a path that is not valid.
    async fn ask(&self, method: Method, path: &str) -> Result<Result<StatusCode, Failure>, String> {
        let request = Request::builder().method(method).uri(path).body(());
        let (head, ()) = request.map_err(|error| error.to_string())?.into_parts();
        let reply = async {
            let line = self.connect(&head, false).await?;
            let (mut sink, reply) = self.send(line, head, false, None, false)?;
            join(std::future::poll_fn(|cx| sink.poll_flush(cx, true)), reply).await.1
        };
        Ok(reply.await.map(|reply| reply.status()).map_err(|error| error.failure))
    }
}
