//! A reply's way from the upstream.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_util::future::LocalBoxFuture;
use http::{Response, StatusCode};

use super::idle::IdleConnections;
use crate::body::{Framing, Http1Body, Http2Body, Piece, Progress, Sink};
use crate::failure::Failure;
use crate::net::Connection;
use base::time::Arrival;

pub struct SendError {
    pub failure: Failure,
    /// The server provably took no part of the request.
    pub is_unprocessed: bool,
}

/// A request whose head is on its way: where its body goes, and its reply.
pub type Sent = (Sink, LocalBoxFuture<'static, Result<Response<Link>, SendError>>);

/// Whether the upstream has said `100 Continue`. hyper tells that to a thread-safe callback.
#[derive(Clone, Default)]
pub struct Continued(Arc<AtomicBool>);

impl Continued {
    pub fn note(&self, interim: StatusCode) {
        self.0.fetch_or(interim == StatusCode::CONTINUE, Relaxed);
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// Dropping it, and the request's sink, cancels the request at the upstream at once.
pub enum Link {
    Http1 {
        body: Http1Body,
        /// Where the connection goes afterwards, if it can be used again.
        pool: Option<Rc<IdleConnections>>,
    },
    Http2 {
        body: Http2Body,
        /// Keeps its place among the connection's streams.
        _slot: Box<dyn Any>,
    },
}

impl Link {
    fn connection(&self) -> &Connection {
        match self {
            Self::Http1 { body, .. } => &body.connection,
            Self::Http2 { body, .. } => &body.connection,
        }
    }

    pub fn prefetch(&self) {
        self.connection().prefetch();
    }

    /// When the upstream's latest bytes arrived.
    pub fn arrival(&self) -> Arrival {
        self.connection().arrival()
    }

    /// When the very last of those did.
    pub fn end_arrival(&self) -> Arrival {
        match self {
            Self::Http1 { body, .. } => body.connection.end_arrival(),
            Self::Http2 { body, .. } => body.connection.arrival(),
        }
    }

    /// The first token is no longer awaited.
    pub fn relax(&self) {
        self.connection().keep_segments_apart(false);
    }

    /// Whether the head was the whole reply.
    pub fn has_ended(&self) -> bool {
        match self {
            Self::Http1 { body, .. } => matches!(body.framing, Framing::Length { left: 0 }),
            Self::Http2 { body, .. } => body.has_ended(),
        }
    }

    pub fn is_chunked(&self) -> bool {
        matches!(self, Self::Http1 { body: Http1Body { framing: Framing::Chunks(_), .. }, .. })
    }

    /// Without room, it takes only what cannot be left where it is, and may register no waker.
    pub fn poll_read(
        &mut self,
        cx: &mut Context,
        has_room: bool,
        take: impl FnMut(Piece),
    ) -> Poll<Progress> {
        match self {
            Self::Http1 { body, .. } if has_room => body.poll_read(cx, take),
            Self::Http1 { .. } => Poll::Pending,
            Self::Http2 { body, .. } => body.poll_read(cx, has_room, take),
        }
    }

    /// Ends a link whose reply is complete, keeping its connection if the request was too.
    pub fn release(self, request_was_whole: bool) {
        let carried_stream = self.is_chunked();
        if let (Self::Http1 { body, pool: Some(pool) }, true) = (self, request_was_whole) {
            pool.keep(body.connection, carried_stream);
        }
    }

    /// The bare connection, after a 101.
    pub fn into_connection(self) -> Option<Connection> {
        self.relax();
        match self {
            Self::Http1 { body, .. } => Some(body.connection),
            Self::Http2 { .. } => None,
        }
    }
}
