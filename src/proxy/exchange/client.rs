//! The client's end of one exchange: where the reply goes, and how we learn that the client left.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use h2::Reason;
use h2::server::SendResponse;
use http::{Response, StatusCode, response};
use tokio::sync::oneshot;

use crate::budget::Budget;
use crate::clock::Stamp;
use crate::net::Connection;
use crate::proxy::Proxy;
use crate::proxy::channel::Channel;
use crate::proxy::client::{Peer, Presence};
use crate::proxy::failure::Failure;
use crate::proxy::inbound::Piece;
use crate::proxy::outbound::{Http2Sender, Tracked};

pub struct Client {
    reply: Channel,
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
        Self { reply, sink: Sink::Nobody, connection: None }
    }

    fn new(proxy: &Proxy, peer: &Rc<Peer>, path: &str, sink: Sink) -> Self {
        let (config, budget) = (&proxy.shared.config, &proxy.shared.settings.budget);
        let recorder = config.measure.then(|| Rc::clone(&proxy.recorder));
        let reply = Channel::new(config.limits.read_ahead.bytes(), budget, recorder);
        Self { reply, sink, connection: Some((Rc::clone(peer), Presence::new(proxy, peer, path))) }
    }

    pub fn reply(&self) -> &Channel {
        &self.reply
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
            Sink::Http1(sender) => _ = sender.take().map(|sender| sender.send(Box::new(head))),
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
            Sink::Http1(_) => self.reply.poll_abandoned(cx),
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
