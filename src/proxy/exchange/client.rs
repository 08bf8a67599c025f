//! The client's end of one exchange: where the reply goes, and how we learn that the client left.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::Reason;
use h2::server::SendResponse;
use http::{Response, StatusCode, response};
use tokio::sync::oneshot;

use crate::base::budget::Budget;
use crate::base::clock::Stamp;
use crate::net::{Connection, Wire};
use crate::proxy::Proxy;
use crate::proxy::channel::Channel;
use crate::proxy::client::{Peer, Presence};
use crate::proxy::failure::Failure;
use crate::proxy::inbound::{Piece, Tail};
use crate::proxy::outbound::{Http1Body, Http2Sender, Tracked};
use crate::proxy::shortcut::Shortcut;

pub struct Client {
    reply: Channel,
    shortcut: Option<Shortcut>,
    sink: Sink,
    /// Absent for a request of our own.
    connection: Option<(Rc<Peer>, Presence)>,
}

enum Sink {
    /// hyper takes the head from here, and the body from the channel.
    Http1(Option<oneshot::Sender<Box<response::Parts>>>),
    Http2Head(SendResponse<Tracked>),
    Http2Body(Http2Sender),
    Nobody,
}

impl Client {
    pub fn http1(
        proxy: &Proxy,
        peer: &Rc<Peer>,
        path: &str,
        head: oneshot::Sender<Box<response::Parts>>,
    ) -> Self {
        Self::new(proxy, peer, path, Sink::Http1(Some(head)))
    }

    pub fn http2(
        proxy: &Proxy,
        peer: &Rc<Peer>,
        path: &str,
        respond: SendResponse<Tracked>,
    ) -> Self {
        Self::new(proxy, peer, path, Sink::Http2Head(respond))
    }

    /// Discards the reply.
    pub fn nobody() -> Self {
        let reply = Channel::new(usize::MAX, &Budget::new(usize::MAX), None);
        Self { reply, shortcut: None, sink: Sink::Nobody, connection: None }
    }

    fn new(proxy: &Proxy, peer: &Rc<Peer>, path: &str, sink: Sink) -> Self {
        let (config, budget) = (&proxy.shared.config, &proxy.shared.settings.budget);
        let recorder = config.measure.then(|| Rc::clone(&proxy.recorder));
        let reply = Channel::new(config.limits.read_ahead.bytes(), budget, recorder);
        let connection = Some((Rc::clone(peer), Presence::new(proxy, peer, path)));
        Self { reply, shortcut: None, sink, connection }
    }

    /// What hyper sends as the reply's body.
    pub fn http1_body(&self, wire: &Rc<Wire>) -> Http1Body {
        Http1Body::new(&self.reply, wire)
    }

    /// If the queue has none, the task is woken when it has.
    pub fn has_room(&self, cx: &Context) -> bool {
        self.reply.has_room(cx)
    }

    /// Follow with `poll_send` or `close` in the same turn.
    pub fn push(&mut self, bytes: Bytes, arrival: Stamp) {
        match &mut self.shortcut {
            Some(shortcut) => shortcut.push(bytes, arrival, &self.reply),
            None => self.reply.push(bytes, arrival),
        }
    }

    pub fn close(&mut self, tail: Tail) {
        if let Some(mut shortcut) = self.shortcut.take() {
            shortcut.hand_back(&self.reply);
        }
        self.reply.close(tail);
    }

    pub fn is_http1(&self) -> bool {
        matches!(self.sink, Sink::Http1(_))
    }

    /// When the client's latest bytes arrived.
    pub fn arrival(&self) -> Stamp {
        self.connection.as_ref().map_or_else(Stamp::now, |(peer, _)| peer.wire.arrival())
    }

    /// The serving limit that this exchange is past, if any.
    pub fn refusal(&self, proxy: &Proxy) -> Option<Failure> {
        let (peer, presence) = self.connection.as_ref()?;
        if peer.refusal.is_none() && presence.stream.others >= proxy.shared.config.limits.streams {
            proxy.shared.load.refused_streams.fetch_add(1, Relaxed);
            return Some(Failure::TOO_MANY_STREAMS);
        }
        peer.refusal
    }

    /// hyper sends an HTTP/1 client's `100 Continue` itself, once we read the body.
    pub fn send_continue(&mut self) {
        if let Sink::Http2Head(respond) = &mut self.sink {
            let mut interim = Response::new(());
            *interim.status_mut() = StatusCode::CONTINUE;
            _ = respond.send_informational(interim);
        }
    }

    /// If the reply's channel has already ended, the head ends the stream, as a trailers-only
    /// gRPC reply must.
    pub fn send_head(&mut self, head: response::Parts) {
        match &mut self.sink {
            Sink::Http1(sender) => {
                let plain = self.connection.as_ref().filter(|(peer, _)| peer.is_plain);
                self.shortcut = plain.and_then(|(peer, _)| Shortcut::for_reply(&head, &peer.wire));
                _ = sender.take().map(|sender| sender.send(Box::new(head)));
            }
            Sink::Http2Head(respond) => {
                let has_no_body = self.reply.is_at_plain_end();
                match respond.send_response(Response::from_parts(head, ()), has_no_body) {
                    Ok(stream) => {
                        self.sink = Sink::Http2Body(Http2Sender::new(stream, has_no_body))
                    }
                    Err(_) => respond.send_reset(Reason::INTERNAL_ERROR),
                }
            }
            Sink::Http2Body(_) | Sink::Nobody => {}
        }
    }

    /// Passes on a reset that came in place of a head. Returns false if this client has no resets.
    pub fn send_reset(&mut self, reason: Reason) -> bool {
        let Sink::Http2Head(respond) = &mut self.sink else { return false };
        respond.send_reset(reason);
        true
    }

    /// Sends what it can. Ready once the client has taken the whole reply, or has left.
    pub fn poll_send(&mut self, cx: &mut Context) -> Poll<()> {
        match &mut self.sink {
            Sink::Http1(_) => {
                self.shortcut.iter_mut().for_each(|shortcut| shortcut.write(&self.reply));
                self.reply.poll_abandoned(cx)
            }
            Sink::Http2Head(respond) => respond.poll_reset(cx).map(drop),
            Sink::Http2Body(sender) => sender.poll_send(&self.reply, cx),
            Sink::Nobody => loop {
                match self.reply.take(usize::MAX) {
                    Some(Piece::Data(_)) => {}
                    Some(Piece::Tail(_)) => return Poll::Ready(()),
                    None => return Poll::Pending,
                }
            },
        }
    }

    /// Like `poll_send`, but also waits for hyper's own buffer, so that a drain cuts nothing off.
    pub fn poll_delivered(&mut self, cx: &mut Context) -> Poll<()> {
        ready!(self.poll_send(cx));
        match &self.connection {
            Some((peer, _)) if self.is_http1() => peer.wire.poll_flushed(cx),
            _ => Poll::Ready(()),
        }
    }

    /// Breaks the reply off now, for a client that will not take the bytes before the break.
    pub fn abort(&mut self) {
        match (&mut self.sink, &self.connection) {
            (Sink::Http2Body(sender), _) => sender.reset(Reason::INTERNAL_ERROR),
            (Sink::Http1(_), Some((peer, _))) => peer.abort(),
            _ => {}
        }
    }

    pub fn set_upload_unread(&self, is_unread: bool) {
        self.connection.iter().for_each(|(peer, _)| peer.upload_is_unread.set(is_unread));
    }

    /// Leaves the upstream's connection for the client's connection to join after the 101.
    pub fn hand_over(&mut self, upstream: Connection) {
        if let Some((peer, presence)) = self.connection.take() {
            peer.tunnel.replace(Some(Box::new((upstream, presence))));
        }
    }
}

/// If the exchange's task dies, hyper must not wait for the rest of the body.
impl Drop for Client {
    fn drop(&mut self) {
        self.close(Tail::Broken(None));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_is_dropped_unended_breaks_off() {
        let client = Client::nobody();
        let reply = client.reply.clone();
        drop(client);
        assert!(matches!(reply.take(1), Some(Piece::Tail(Tail::Broken(None)))));
    }
}
