//! HTTP/1 connections to the upstream. The exchange's own task drives each while it is in use.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::header::TRANSFER_ENCODING;
use http::{Request, StatusCode, request};
use hyper::client::conn::http1 as hyper1;
use hyper_util::rt::TokioIo;

use super::{Progress, SendError, Sent, Target};
use crate::base::clock::Stamp;
use crate::net::{Connection, Wire};
use crate::proxy::channel::Channel;
use crate::proxy::failure::Failure;
use crate::proxy::http1::{MOST_HEADERS, buffer_size};
use crate::proxy::inbound::{Inbound, Piece};
use crate::proxy::outbound::Http1Body;
use crate::proxy::{headers, poll_once};

const MOST_IDLE: usize = 256;
/// llama.cpp closes just after each stream although it advertises keep-alive, so a connection that
/// carried one rests until such a close would have shown.
const REST_AFTER_STREAM: Duration = Duration::from_millis(100);

/// Idle connections are kept bare, without hyper's buffers.
struct Idle {
    connection: Connection,
    usable_from: Stamp,
    expires: Stamp,
}

pub struct Pool {
    target: Arc<Target>,
    /// Oldest first.
    idle: RefCell<VecDeque<Idle>>,
    is_reaping: Cell<bool>,
}

impl Pool {
    pub fn new(target: &Arc<Target>) -> Rc<Self> {
        Rc::new(Self {
            target: Arc::clone(target),
            idle: RefCell::default(),
            is_reaping: Cell::new(false),
        })
    }

    pub fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        while !idle.is_empty() {
            let now = Stamp::now();
            let newest = idle.iter().rposition(|idle| idle.usable_from <= now)?;
            let Idle { connection, expires, .. } = idle.remove(newest)?;
            if now < expires && connection.is_quiet() {
                return Some(connection);
            }
        }
        None
    }

    fn keep(self: &Rc<Self>, connection: Connection, rest: Duration) {
        let (now, mut idle) = (Stamp::now(), self.idle.borrow_mut());
        if idle.len() >= MOST_IDLE {
            idle.pop_front();
        }
        let expires = now + self.target.config.timeouts.upstream_idle.0;
        idle.push_back(Idle { connection, usable_from: now + rest, expires });
        if !self.is_reaping.replace(true) {
            tokio::task::spawn_local(Self::reap(Rc::downgrade(self), expires));
        }
    }

    async fn reap(pool: Weak<Self>, mut next: Stamp) {
        loop {
            tokio::time::sleep_until(next.deadline()).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut idle = pool.idle.borrow_mut();
            idle.retain(|idle| idle.expires > next);
            match idle.front() {
                Some(oldest) => next = oldest.expires,
                None => return pool.is_reaping.set(false),
            }
        }
    }

    pub async fn send(
        self: &Rc<Self>,
        connection: Connection,
        head: request::Parts,
        body: &Channel,
        progress: &Progress,
    ) -> Sent {
        let wire = connection.wire();
        let written_before = wire.bytes_written();
        let failed = |error: hyper::Error| SendError {
            failure: if error.is_parse() { Failure::INVALID_REPLY } else { Failure::NO_REPLY },
            is_unprocessed: wire.bytes_written() == written_before,
        };
        let (mut sender, driver) = hyper1::Builder::new()
            .preserve_header_case(true)
            .max_headers(MOST_HEADERS)
            .max_buf_size(buffer_size(&self.target.config))
            .writev(false)
            .handshake(TokioIo::new(connection))
            .await
            .map_err(failed)?;
        let outgoing = Http1Body::new(body, &wire).after_head(&head.headers);
        let mut request = Request::from_parts(head, outgoing);
        if headers::expects_continue(request.headers()) {
            let continued = Arc::clone(&progress.continued);
            hyper::ext::on_informational(&mut request, move |interim| {
                continued.fetch_or(interim.status() == StatusCode::CONTINUE, Relaxed);
            });
        }
        progress.sending();
        let mut reply = pin!(sender.send_request(request));
        let mut link = Link {
            driver: Some(driver),
            finished: None,
            sender,
            wire: Rc::clone(&wire),
            pool: Rc::clone(self),
            rest: Duration::ZERO,
            has_whole_request: false,
        };
        let reply = poll_fn(|cx| {
            link.drive(cx);
            reply.as_mut().poll(cx)
        });
        let reply = reply.await.map_err(failed)?;
        if reply.headers().contains_key(TRANSFER_ENCODING) {
            link.rest = REST_AFTER_STREAM;
        }
        Ok((super::Link::Http1(link), reply.map(Inbound::Http1)))
    }
}

type Driver = hyper1::Connection<TokioIo<Connection>, Http1Body>;

pub struct Link {
    /// `None` once hyper is done with the connection, which is then in `finished`.
    driver: Option<Driver>,
    finished: Option<Box<Connection>>,
    sender: hyper1::SendRequest<Http1Body>,
    pub wire: Rc<Wire>,
    pool: Rc<Pool>,
    rest: Duration,
    /// hyper has taken the request's body, or all of it that it ever will.
    has_whole_request: bool,
}

impl Link {
    /// hyper reads no further until the piece that it has read is taken, so each piece keeps the
    /// stamp of its own read.
    pub fn drive(&mut self, cx: &mut Context) {
        if let Some(driver) = &mut self.driver
            && driver.poll_without_shutdown(cx).is_ready()
        {
            self.finished = self.driver.take().map(|driver| Box::new(dismantle(driver).0));
        }
    }

    /// hyper's connection and body wake each other for every piece. This task polls both in turn
    /// anyway, so it gives its waker only to what it may have to wait for.
    pub fn poll_reply(
        &mut self,
        reply: &mut Inbound,
        request: &Channel,
        cx: &mut Context,
    ) -> Poll<Piece> {
        let unheard = &mut Context::from_waker(Waker::noop());
        self.drive(unheard);
        if let piece @ Poll::Ready(_) = reply.poll_piece(unheard) {
            return piece;
        }
        self.has_whole_request = self.has_whole_request || request.is_abandoned();
        let only_reads = self.has_whole_request && self.wire.is_flushed();
        if only_reads && self.wire.awaits_bytes() && self.wire.poll_readable(cx).is_pending() {
            return Poll::Pending;
        }
        self.drive(cx);
        reply.poll_piece(unheard)
    }

    pub fn poll_upload(&mut self, body: &Channel, cx: &mut Context) -> Poll<()> {
        self.drive(cx);
        if self.driver.is_some() {
            std::task::ready!(body.poll_abandoned(cx));
            std::task::ready!(self.wire.poll_flushed(cx));
        }
        Poll::Ready(())
    }

    pub async fn release(mut self) {
        poll_once(|cx| self.drive(cx)).await;
        if self.pool.target.reuses_http1
            && self.sender.is_ready()
            && let Some((connection, false)) = self.driver.take().map(dismantle)
        {
            self.pool.keep(connection, self.rest);
        }
    }

    pub async fn into_connection(mut self) -> Option<Connection> {
        let patience = self.pool.target.config.timeouts.flush.0;
        let finished = poll_fn(|cx| {
            self.drive(cx);
            if self.driver.is_some() { Poll::Pending } else { Poll::Ready(()) }
        });
        tokio::time::timeout(patience, finished).await.ok()?;
        self.finished.map(|connection| *connection)
    }
}

/// Takes the connection back from hyper. Also returns whether hyper had read beyond the reply.
fn dismantle(driver: Driver) -> (Connection, bool) {
    let parts = driver.into_parts();
    let mut connection = parts.io.into_inner();
    connection.put_back(&parts.read_buf);
    (connection, !parts.read_buf.is_empty())
}
