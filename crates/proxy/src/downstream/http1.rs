//! Serves a client that speaks HTTP/1. Its exchanges run one after another on this task.

use std::future::poll_fn;

use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{HeaderValue, Response, StatusCode, Version, response};

use super::greeting::in_time;
use super::parser::{Head, Parser};
use super::presence::{BRIEFLY, Presence};
use crate::body::{Http1Body, Piece, Progress, Sink, Tail};
use crate::drain::Stage;
use crate::exchange::{self, Conclusion, Incoming, ReplyBody, Responder};
use crate::headers;
use crate::lent::NoBody;
use crate::net::Connection;
use crate::runtime::latch::Latch;
use crate::timer::Lull;
use crate::worker::Worker;
use base::gauge::Entered;

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

pub async fn serve(worker: &Worker, connection: Connection, is_over_limit: bool) {
    let mut client = Http1Client {
        worker,
        connection,
        parser: None,
        body: None,
        version: Version::HTTP_11,
        is_over_limit,
        keeps_alive: false,
        has_replied: false,
        promise: None,
        leaving: Latch::default(),
    };
    loop {
        let Some((request, _presence)) = Box::pin(client.next_request()).await else { break };
        match exchange::run(&worker.proxy(), &mut client, request).await {
            Conclusion::Delivered if client.keeps_alive => {
                if client.body.is_some() && !Box::pin(client.discard_body()).await {
                    break;
                }
            }
            Conclusion::Upgraded(mut upstream) => {
                // A tunnel may be silent for as long as its two ends like.
                _ = Box::pin(client.tunnel(&mut upstream)).await;
                return;
            }
            Conclusion::Broken if client.version == Version::HTTP_10 && client.has_replied => {
                return Box::pin(client.connection.reset()).await;
            }
            Conclusion::Delivered | Conclusion::Broken => break,
        }
    }
    Box::pin(client.close()).await;
}

struct Http1Client<'a> {
    worker: &'a Worker,
    connection: Connection,
    /// Only from a request's first byte until its reply's head is written.
    parser: Option<Box<Parser>>,
    /// The request's, until its end.
    body: Option<Box<Http1Body>>,
    version: Version,
    is_over_limit: bool,
    keeps_alive: bool,
    has_replied: bool,
    /// Held while the client has been left to believe that it can send another request.
    promise: Option<Entered>,
    /// Spares each chunk of a reply a look at the client's socket.
    leaving: Latch,
}

impl Http1Client<'_> {
    async fn next_request(&mut self) -> Option<(Box<Incoming>, Presence)> {
        let config = &self.worker.proxy().shared.config;
        // The reads below replace the old latch's waker, so it would never hear of this socket again.
        self.leaving = Latch::default();
        self.await_bytes().await?;
        self.connection.keep_segments_apart(false);
        let parser = self.parser.insert(Parser::new(&self.connection, config));
        let request = in_time(self.worker, self.is_over_limit, poll_fn(|cx| parser.poll_head(cx)));
        let Head { parts: head, arrival, framing } = request.await?;
        let body = |framing| Box::new(Http1Body { connection: self.connection.clone(), framing });
        self.body = framing.map(body);
        self.version = head.version;
        self.keeps_alive = !self.is_over_limit && headers::keeps_alive(head.version, &head.headers);
        self.has_replied = false;
        let (presence, refusal) = Presence::enter(self.worker, &head, self.is_over_limit);
        let has_body = self.body.is_some();
        Some((Box::new(Incoming { head, arrival, has_body, refusal }), presence))
    }

    /// The connection is idle, and holds no buffer.
    async fn await_bytes(&self) -> Option<()> {
        let mut idle = Lull::default();
        let outages = self.worker.drain.outages();
        poll_fn(|cx| {
            while !self.connection.has_unread() {
                self.connection.keep_segments_apart(true);
                match self.connection.poll_fill(cx) {
                    Poll::Ready(Ok(true)) => {}
                    Poll::Ready(_) => return Poll::Ready(None),
                    Poll::Pending if self.worker.drain.outages() != outages => {
                        return Poll::Ready(None);
                    }
                    Poll::Pending => {
                        // A client that has just had a reply may be sending its next request. That
                        // is served, and its reply says that the connection ends.
                        let patience = match self.worker.drain.stage() {
                            Stage::Emptying | Stage::Closing => BRIEFLY,
                            _ => self.worker.timeouts().client_idle.0,
                        };
                        let is_over = idle.has_lasted(true, patience, cx);
                        return if is_over { Poll::Ready(None) } else { Poll::Pending };
                    }
                }
            }
            Poll::Ready(Some(()))
        })
        .await
    }

    /// The reply came early, and did not say that the connection ends. So what the upstream left of
    /// the request is read here, for as long as it keeps coming. Returns whether it ended.
    async fn discard_body(&mut self) -> bool {
        let patience = self.worker.timeouts().flush.0;
        while self.body.is_some() {
            let read = poll_fn(|cx| self.poll_request(cx, true, |_| {}));
            match tokio::time::timeout(patience, read).await {
                Ok(Progress::More) => tokio::task::yield_now().await,
                Ok(Progress::Tail(Tail::End(_))) => {}
                Ok(Progress::Tail(Tail::Broken(_))) | Err(_) => return false,
            }
        }
        true
    }

    async fn tunnel(mut self, upstream: &mut Connection) -> std::io::Result<(u64, u64)> {
        self.promise = None;
        poll_fn(|cx| self.connection.poll_flush(cx)).await?;
        tokio::io::copy_bidirectional(&mut self.connection, upstream).await
    }

    async fn close(self) {
        let was_refused = self.parser.as_ref().is_some_and(|parser| parser.has_failed());
        let may_be_sending = was_refused || self.body.is_some() || self.connection.has_unread();
        let patience = if may_be_sending { self.worker.timeouts().flush.0 } else { Duration::ZERO };
        drop((self.body, self.parser, self.promise));
        self.connection.close_gently(patience).await;
    }
}

impl Responder for Http1Client<'_> {
    fn poll_request(
        &mut self,
        cx: &mut Context,
        has_room: bool,
        take: impl FnMut(Piece),
    ) -> Poll<Progress> {
        let Some(body) = self.body.as_mut().filter(|_| has_room) else { return Poll::Pending };
        let step = ready!(body.poll_read(cx, take));
        match step {
            Progress::More => {}
            Progress::Tail(Tail::End(_)) => self.body = None,
            Progress::Tail(Tail::Broken(_)) => self.keeps_alive = false,
        }
        Poll::Ready(step)
    }

    fn poll_left(&mut self, cx: &mut Context) -> Poll<()> {
        // Whoever still reads the request would take the latch's place as the socket's waker.
        if self.has_replied && self.body.is_none() {
            self.leaving.poll(cx, |cx| self.connection.poll_closed(cx))
        } else {
            self.connection.poll_closed(cx)
        }
    }

    fn send_continue(&mut self) {
        self.connection.stage(CONTINUE);
        // A socket that cannot take this much has a client that is not waiting for it.
        _ = self.connection.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    fn abandon_request(&mut self) {
        self.keeps_alive &= self.body.is_none();
    }

    fn retire_connection(&mut self) {
        self.keeps_alive = false;
    }

    fn send_head(&mut self, mut head: response::Parts, body: ReplyBody) -> Option<Sink> {
        self.keeps_alive &= self.worker.drain.stage() == Stage::Serving;
        if !self.keeps_alive
            && self.version == Version::HTTP_11
            && head.status != StatusCode::SWITCHING_PROTOCOLS
        {
            head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let has_length = head.headers.contains_key(CONTENT_LENGTH);
        // hyper drops a `Content-Length` if the body says that it is empty, as a 304's would.
        let is_empty = body == ReplyBody::None && !has_length;
        self.has_replied =
            self.parser.take()?.write_head(Response::from_parts(head, NoBody { is_empty }));
        self.promise = self.keeps_alive.then(|| self.worker.load.kept_alive.enter());
        let adds_chunks =
            body == ReplyBody::Payload && !has_length && self.version == Version::HTTP_11;
        let sink = if adds_chunks { Sink::Chunks } else { Sink::Verbatim };
        self.has_replied.then(|| sink(self.connection.clone()))
    }
}
