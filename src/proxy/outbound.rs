//! Sends what a channel holds, as an HTTP/1 body or on an HTTP/2 stream.
//!
//! Both libraries discard queued output when a body breaks, so each sender waits until the bytes
//! before a break have been written. The exchange bounds that wait.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::{Reason, SendStream};
use http_body::{Body, Frame};
use tokio::sync::oneshot;

use super::channel::Channel;
use super::inbound::{Piece, Tail};
use crate::net::Wire;

#[derive(Debug, thiserror::Error)]
#[error("the other side's body broke off")]
pub struct Broken;

pub struct Http1Body {
    channel: Channel,
    wire: Rc<Wire>,
    /// hyper drops a `Content-Length` if the body says at once that it is empty, as a 304's does.
    announces_end: bool,
}

impl Http1Body {
    pub fn new(channel: &Channel, wire: &Rc<Wire>) -> Self {
        Self { channel: channel.clone(), wire: Rc::clone(wire), announces_end: true }
    }

    /// Call when the head is handed to hyper.
    pub fn after_head(mut self, headers: &http::HeaderMap) -> Self {
        self.announces_end = !headers.contains_key(http::header::CONTENT_LENGTH);
        self.wire.expect_flush();
        self
    }
}

impl Body for Http1Body {
    type Data = Bytes;
    type Error = Broken;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Broken>>> {
        let frame = match ready!(self.channel.poll_take(cx)) {
            Piece::Data(bytes) => Some(Frame::data(bytes)),
            Piece::Tail(Tail::End(trailers)) => trailers.map(|map| Frame::trailers(*map)),
            Piece::Tail(Tail::Broken(_)) => {
                ready!(self.wire.poll_flushed(cx));
                return Poll::Ready(Some(Err(Broken)));
            }
        };
        self.wire.expect_flush();
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.announces_end && self.channel.is_at_plain_end()
    }
}

impl Drop for Http1Body {
    fn drop(&mut self) {
        self.channel.abandon();
    }
}

/// h2 buffers whatever it is given. We give it this much between checks that the peer's window
/// covers it, because a check for each token would wake the task twice.
const UNCHECKED_BYTES: usize = 4096;

/// Bytes on their way through h2, which drops them once they are written or never will be.
pub struct Tracked {
    bytes: Bytes,
    _unwritten: Option<Rc<oneshot::Sender<()>>>,
}

impl Buf for Tracked {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

pub struct Http2Sender {
    stream: SendStream<Tracked>,
    unchecked: usize,
    /// Shared with each piece that h2 holds. Ours goes with the last, and then `written` follows.
    unwritten: Option<Rc<oneshot::Sender<()>>>,
    written: oneshot::Receiver<()>,
    state: Sending,
}

enum Sending {
    Data,
    /// Until h2 has written all that it was given. A break follows as a reset.
    Flushing(Option<Reason>),
    Done,
}

impl Http2Sender {
    pub fn new(stream: SendStream<Tracked>, head_ended_it: bool) -> Self {
        let (unwritten, written) = oneshot::channel();
        let state = if head_ended_it { Sending::Done } else { Sending::Data };
        Self { stream, unchecked: 0, unwritten: Some(Rc::new(unwritten)), written, state }
    }

    /// Ready once all is written, or the peer wants no more.
    pub fn poll_send(&mut self, channel: &Channel, cx: &mut Context) -> Poll<()> {
        loop {
            self.state = match self.state {
                Sending::Done => return Poll::Ready(()),
                Sending::Data => ready!(self.poll_data(channel, cx)).unwrap_or(Sending::Done),
                Sending::Flushing(reset) => {
                    self.unwritten = None;
                    _ = ready!(Pin::new(&mut self.written).poll(cx));
                    reset.inspect(|reason| self.stream.send_reset(*reason));
                    Sending::Done
                }
            };
        }
    }

    fn send_data(&mut self, bytes: Bytes, is_last: bool) -> Result<(), h2::Error> {
        self.stream.send_data(Tracked { bytes, _unwritten: self.unwritten.clone() }, is_last)
    }

    /// Ready with the next state, or `None` if the stream or its connection is gone.
    fn poll_data(&mut self, channel: &Channel, cx: &mut Context) -> Poll<Option<Sending>> {
        if self.stream.poll_reset(cx).is_ready() {
            return Poll::Ready(None);
        }
        loop {
            let Some(room) = ready!(self.poll_room(channel.next_length().unwrap_or(0), cx)) else {
                return Poll::Ready(None);
            };
            let (sent, reset) = match channel.take(room) {
                None => return Poll::Pending,
                Some(Piece::Data(bytes)) if !channel.is_at_plain_end() => {
                    match self.send_data(bytes, false) {
                        Ok(()) => continue,
                        Err(_) => return Poll::Ready(None),
                    }
                }
                Some(Piece::Data(last)) => (self.send_data(last, true), None),
                Some(Piece::Tail(Tail::End(None))) => (self.send_data(Bytes::new(), true), None),
                Some(Piece::Tail(Tail::End(Some(trailers)))) => {
                    (self.stream.send_trailers(*trailers), None)
                }
                // The empty frame shows when the head, too, has been written.
                Some(Piece::Tail(Tail::Broken(reason))) => {
                    (self.send_data(Bytes::new(), false), reason.or(Some(Reason::INTERNAL_ERROR)))
                }
            };
            return Poll::Ready(sent.ok().map(|()| Sending::Flushing(reset)));
        }
    }

    /// How many of the next `length` bytes may be sent now.
    fn poll_room(&mut self, length: usize, cx: &mut Context) -> Poll<Option<usize>> {
        if self.unchecked + length <= UNCHECKED_BYTES {
            self.unchecked += length;
            return Poll::Ready(Some(length));
        }
        self.stream.reserve_capacity(length);
        while self.stream.capacity() == 0 {
            if !matches!(ready!(self.stream.poll_capacity(cx)), Some(Ok(_))) {
                return Poll::Ready(None);
            }
        }
        self.unchecked = 0;
        Poll::Ready(Some(self.stream.capacity()))
    }

    /// Breaks the stream now, whatever is still queued.
    pub fn reset(&mut self, reason: Reason) {
        self.stream.send_reset(reason);
        self.state = Sending::Done;
    }
}
