//! Where a body goes.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll};

use http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};

use super::http2_sink::Http2Sink;
use super::piece::Tail;
use crate::net::Connection;

pub enum Sink {
    /// HTTP/1, for bytes that need no framing or have theirs already.
    Verbatim(Connection),
    /// HTTP/1, with a chunk for each piece.
    Chunks(Connection),
    Http2(Http2Sink),
    /// For a request of our own. It keeps the start of the reply, if there is a place for that.
    Own(Option<Rc<RefCell<Vec<u8>>>>),
}

const MOST_KEPT: usize = 4096;

/// The peer takes nothing more.
pub struct Gone;

impl Sink {
    pub fn has_room(&self) -> bool {
        match self {
            Self::Verbatim(connection) | Self::Chunks(connection) => connection.has_room(),
            Self::Http2(sink) => sink.has_room(),
            Self::Own(_) => true,
        }
    }

    /// `bytes` must not be empty, since an empty chunk would end the body.
    pub fn put(&mut self, bytes: &[u8], is_last: bool) {
        match self {
            Self::Verbatim(connection) => connection.put(bytes),
            Self::Chunks(connection) => {
                connection.stage(format!("{:X}\r\n", bytes.len()).as_bytes());
                connection.stage(bytes);
                connection.stage(b"\r\n");
            }
            Self::Http2(sink) => sink.put(bytes, is_last),
            Self::Own(Some(kept)) => {
                let mut kept = kept.borrow_mut();
                let room = MOST_KEPT.saturating_sub(kept.len());
                kept.extend(bytes.iter().take(room));
            }
            Self::Own(None) => {}
        }
    }

    /// On HTTP/1, a break is told by closing the connection, which is its owner's to do.
    pub fn end(&mut self, tail: Tail) {
        match (self, tail) {
            (Self::Http2(sink), tail) => sink.end(tail),
            (Self::Chunks(connection), Tail::End(trailers)) => {
                connection.stage(b"0\r\n");
                if let Some(trailers) = &trailers {
                    let is_allowed =
                        |name| ![CONTENT_LENGTH, TRANSFER_ENCODING, HOST].contains(name);
                    for (name, value) in trailers.fields.iter().filter(|(name, _)| is_allowed(name))
                    {
                        let name = trailers.spelling(name).as_bytes();
                        connection.stage(&[name, b": ", value.as_bytes(), b"\r\n"].concat());
                    }
                }
                connection.stage(b"\r\n");
            }
            _ => {}
        }
    }

    /// Writes what was put, and is ready once that is done. On HTTP/2 another task writes, so
    /// unless the caller `waits` for that, it is taken as done.
    pub fn poll_flush(&mut self, cx: &mut Context, waits: bool) -> Poll<Result<(), Gone>> {
        match self {
            Self::Verbatim(connection) | Self::Chunks(connection) => {
                connection.poll_flush(cx).map_err(|_| Gone)
            }
            Self::Http2(sink) if waits => sink.poll_written(cx).map(Ok),
            Self::Http2(_) | Self::Own(_) => Poll::Ready(Ok(())),
        }
    }

    /// Ready if the peer has gone. On HTTP/1, that shows only in a flush.
    pub fn poll_gone(&mut self, cx: &mut Context) -> Poll<()> {
        match self {
            Self::Http2(sink) => sink.poll_gone(cx),
            _ => Poll::Pending,
        }
    }
}
