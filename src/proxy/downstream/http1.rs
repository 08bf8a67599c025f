//! Serves a client that speaks HTTP/1. Its exchanges run one after another on this task.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::header::{CONNECTION, CONTENT_LENGTH};
use http::{HeaderValue, Response, StatusCode, Version, response};
use http_body::Body;

use super::parser::Parser;
use super::presence::{BRIEFLY, Presence};
use crate::net::Connection;
use crate::proxy::body::{Piece, Sink, Step, Tail};
use crate::proxy::drain::Stage;
use crate::proxy::exchange::{self, Conclusion, Incoming, ReplyBody, Responder};
use crate::proxy::headers;
use crate::proxy::lent::{CONTINUE, NoBody};
use crate::proxy::timer::Lull;
use crate::proxy::worker::Proxy;

pub async fn serve(proxy: &Proxy, connection: Connection, is_over_limit: bool) {
    let mut client = Http1Client {
        proxy,
        connection,
        parser: None,
        body: None,
        version: Version::HTTP_11,
        is_over_limit,
        keeps_alive: false,
        has_replied: false,
    };
    while let Some((request, _presence)) = Box::pin(client.next_request()).await {
        let successor = proxy.successor();
        match exchange::run(successor.as_deref().unwrap_or(proxy), &mut client, request).await {
            Conclusion::Delivered if client.may_go_on() => {}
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
    proxy: &'a Proxy,
    connection: Connection,
    /// Only from a request's first byte until both its body and its reply's head are through.
    parser: Option<Box<Parser>>,
    /// The request's, until its end.
    body: Option<Box<hyper::body::Incoming>>,
    version: Version,
    is_over_limit: bool,
    keeps_alive: bool,
    has_replied: bool,
}

impl Http1Client<'_> {
    async fn next_request(&mut self) -> Option<(Box<Incoming>, Presence)> {
        let config = &self.proxy.shared.config;
        if self.parser.is_none() {
            self.await_bytes().await?;
        }
        self.connection.set_vigilant(false);
        let parser = self.parser.get_or_insert_with(|| Parser::new(&self.connection, config));
        let (mut slow, mut unwanted) = (Lull::default(), Lull::default());
        let request = poll_fn(|cx| {
            let request = parser.poll_request(cx);
            let is_unwanted = self.is_over_limit || self.proxy.drain.stage() == Stage::Closing;
            let has_waited_enough = request.is_pending()
                && (slow.has_lasted(true, self.proxy.timeouts().header_read.0, cx)
                    || unwanted.has_lasted(is_unwanted, BRIEFLY, cx));
            if has_waited_enough { Poll::Ready(None) } else { request }
        });
        let (request, arrival) = request.await?;
        let (head, body) = request.into_parts();
        self.body = (!body.is_end_stream()).then(|| Box::new(body));
        self.version = head.version;
        self.keeps_alive = !self.is_over_limit && headers::keeps_alive(head.version, &head.headers);
        self.has_replied = false;
        let (presence, refusal) = Presence::enter(self.proxy, &head, self.is_over_limit);
        let has_body = self.body.is_some();
        Some((Box::new(Incoming { head, arrival, has_body, refusal }), presence))
    }

    /// The connection is idle, and holds no buffer.
    async fn await_bytes(&self) -> Option<()> {
        let mut idle = Lull::default();
        poll_fn(|cx| {
            while !self.connection.has_unread() {
                self.connection.set_vigilant(true);
                match self.connection.poll_fill(cx) {
                    Poll::Ready(Ok(true)) => {}
                    Poll::Ready(_) => return Poll::Ready(None),
                    Poll::Pending if self.proxy.drain.stage() == Stage::Closing => {
                        return Poll::Ready(None);
                    }
                    Poll::Pending => {
                        let is_over =
                            idle.has_lasted(true, self.proxy.timeouts().client_idle.0, cx);
                        return if is_over { Poll::Ready(None) } else { Poll::Pending };
                    }
                }
            }
            Poll::Ready(Some(()))
        })
        .await
    }

    fn may_go_on(&self) -> bool {
        self.keeps_alive && self.body.is_none() && self.proxy.drain.stage() == Stage::Serving
    }

    fn put_parser_away(&mut self) {
        if self.has_replied && self.body.is_none() {
            self.parser = self.parser.take().and_then(Parser::put_away);
        }
    }

    async fn tunnel(mut self, upstream: &mut Connection) -> std::io::Result<(u64, u64)> {
        poll_fn(|cx| self.connection.poll_flush(cx)).await?;
        tokio::io::copy_bidirectional(&mut self.connection, upstream).await
    }

    async fn close(self) {
        let was_refused = self.parser.as_ref().is_some_and(|parser| parser.has_failed());
        let may_be_sending = was_refused || self.body.is_some() || self.connection.has_unread();
        let patience = if may_be_sending { self.proxy.timeouts().flush.0 } else { Duration::ZERO };
        drop((self.body, self.parser));
        self.connection.close_gently(patience).await;
    }
}

impl Responder for Http1Client<'_> {
    fn poll_request(
        &mut self,
        cx: &mut Context,
        has_room: bool,
        mut take: impl FnMut(Piece),
    ) -> Poll<Step> {
        let (Some(parser), Some(body), true) = (&mut self.parser, &mut self.body, has_room) else {
            return Poll::Pending;
        };
        // hyper's connection and body wake each other for every piece. This task polls both anyway.
        let mut next = || Pin::new(&mut **body).poll_frame(&mut Context::from_waker(Waker::noop()));
        let mut frame = next();
        if frame.is_pending() {
            parser.read(cx);
            frame = next();
        }
        let tail = match ready!(frame).map(|frame| frame.map(http_body::Frame::into_data)) {
            Some(Ok(Ok(bytes))) => {
                let is_last = body.is_end_stream();
                take(Piece::bare(&bytes, parser.arrival(), is_last));
                if !is_last {
                    return Poll::Ready(Step::More);
                }
                Tail::End(None)
            }
            Some(Ok(Err(other))) => Tail::End(other.into_trailers().ok().map(Box::new)),
            Some(Err(_)) => return Poll::Ready(Step::Tail(Tail::Broken(None))),
            None => Tail::End(None),
        };
        self.body = None;
        self.put_parser_away();
        Poll::Ready(Step::Tail(tail))
    }

    fn poll_left(&mut self, cx: &mut Context) -> Poll<()> {
        self.connection.poll_closed(cx)
    }

    fn send_continue(&mut self) {
        self.connection.stage(CONTINUE);
        // A socket that cannot take this much has a client that is not waiting for it.
        _ = self.connection.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    fn abandon_request(&mut self) {
        self.keeps_alive &= self.body.is_none();
    }

    fn send_head(&mut self, mut head: response::Parts, body: ReplyBody) -> Option<Sink> {
        self.keeps_alive &= self.proxy.drain.stage() == Stage::Serving;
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
            self.parser.as_mut()?.write_head(Response::from_parts(head, NoBody { is_empty }));
        self.put_parser_away();
        let adds_chunks =
            body == ReplyBody::Payload && !has_length && self.version == Version::HTTP_11;
        let sink = if adds_chunks { Sink::Chunks } else { Sink::Verbatim };
        self.has_replied.then(|| sink(self.connection.clone()))
    }
}
