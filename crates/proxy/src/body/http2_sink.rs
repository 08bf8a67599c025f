//! Sends a body on an HTTP/2 stream.
//!
//! h2 buffers whatever it is given, and discards that at a reset. So we count what it still holds:
//! that bounds it, and tells when the bytes before a break have been written.

use std::cell::Cell;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use bytes::Buf;
use h2::{Reason, SendStream};

use super::piece::Tail;

const MOST_HELD: usize = 32 * 1024;
/// What a frame costs inside h2 beside its bytes.
const FRAME_COST: usize = 320;

#[derive(Default)]
struct Holding {
    cost: Cell<usize>,
    /// Woken when h2 holds nothing.
    waiter: Cell<Option<Waker>>,
}

/// Bytes on their way through h2, which drops them once they are written or never will be.
pub struct Tracked {
    bytes: Box<[u8]>,
    written: usize,
    holding: Rc<Holding>,
}

impl Buf for Tracked {
    fn remaining(&self) -> usize {
        self.bytes.len() - self.written
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    fn advance(&mut self, count: usize) {
        self.written += count;
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        self.holding.cost.update(|cost| cost - self.bytes.len() - FRAME_COST);
        if self.holding.cost.get() == 0
            && let Some(waiter) = self.holding.waiter.take()
        {
            waiter.wake();
        }
    }
}

pub struct Http2Sink {
    stream: SendStream<Tracked>,
    holding: Rc<Holding>,
    has_ended: bool,
    /// What the stream is reset with when this is dropped, unless it has ended and is written.
    reset: Reason,
}

impl Http2Sink {
    pub fn new(stream: SendStream<Tracked>, has_ended: bool, reset: Reason) -> Self {
        Self { stream, holding: Rc::default(), has_ended, reset }
    }

    pub fn has_room(&self) -> bool {
        self.holding.cost.get() < MOST_HELD
    }

    /// An error shows in `poll_gone`.
    pub fn put(&mut self, bytes: &[u8], is_last: bool) {
        self.holding.cost.update(|cost| cost + bytes.len() + FRAME_COST);
        let tracked =
            Tracked { bytes: bytes.into(), written: 0, holding: Rc::clone(&self.holding) };
        self.has_ended = is_last;
        _ = self.stream.send_data(tracked, is_last);
    }

    pub fn end(&mut self, tail: Tail) {
        match tail {
            _ if self.has_ended => {}
            Tail::End(None) => self.put(&[], true),
            Tail::End(Some(trailers)) => {
                self.has_ended = self.stream.send_trailers(trailers.fields).is_ok()
            }
            Tail::Broken(reset) => {
                // The empty frame shows when the head, too, has been written.
                self.put(&[], false);
                self.reset = reset.unwrap_or(self.reset);
            }
        }
    }

    pub fn poll_written(&self, cx: &Context) -> Poll<()> {
        if self.holding.cost.get() == 0 {
            return Poll::Ready(());
        }
        self.holding.waiter.set(Some(cx.waker().clone()));
        Poll::Pending
    }

    /// Ready if the peer has reset the stream, or the connection is lost.
    pub fn poll_gone(&mut self, cx: &mut Context) -> Poll<()> {
        self.stream.poll_reset(cx).map(drop)
    }
}

impl Drop for Http2Sink {
    fn drop(&mut self) {
        if !self.has_ended || self.holding.cost.get() > 0 {
            self.stream.send_reset(self.reset);
        }
    }
}
