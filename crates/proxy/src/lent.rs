//! A connection as hyper sees it. hyper only stages what it writes, and reads only when it is let.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use hyper::rt::{Read, ReadBufCursor, Write};

use crate::net::Connection;
use base::time::Arrival;

#[derive(Clone, Copy, PartialEq)]
pub enum HeadReader {
    /// Stops behind the next blank line, since hyper would read on into the body.
    UntilBlankLine {
        at_line_start: bool,
    },
    Done,
}

impl HeadReader {
    pub const START: Self = Self::UntilBlankLine { at_line_start: false };

    /// How many of `bytes` may pass.
    fn pass(&mut self, bytes: &[u8]) -> usize {
        let Self::UntilBlankLine { at_line_start } = self else { return 0 };
        for (position, byte) in bytes.iter().enumerate() {
            match byte {
                b'\n' if *at_line_start => {
                    *self = Self::Done;
                    return position + 1;
                }
                b'\r' => {}
                _ => *at_line_start = *byte == b'\n',
            }
        }
        bytes.len()
    }
}

pub struct Lent(pub Rc<Loan>);

pub struct Loan {
    pub connection: Connection,
    pub head_reader: Cell<HeadReader>,
    /// Of the bytes that hyper read last.
    pub arrival: Cell<Arrival>,
}

impl Loan {
    pub fn new(connection: &Connection) -> Rc<Self> {
        Rc::new(Self {
            connection: connection.clone(),
            head_reader: Cell::new(HeadReader::Done),
            arrival: Cell::default(),
        })
    }
}

impl Read for Lent {
    /// Registers no waker once the head has been read: whoever starts on the next polls again.
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        mut out: ReadBufCursor,
    ) -> Poll<io::Result<()>> {
        let mut head_reader = self.0.head_reader.get();
        if head_reader == HeadReader::Done {
            return Poll::Pending;
        }
        let mut count = 0;
        while count == 0 {
            let copy = |bytes: &[u8]| {
                count = head_reader.pass(&bytes[..bytes.len().min(out.remaining())]);
                out.put_slice(&bytes[..count]);
                self.0.arrival.set(self.0.connection.arrival());
                count
            };
            if !ready!(self.0.connection.poll_read(cx, copy))? {
                break;
            }
        }
        self.0.head_reader.set(head_reader);
        Poll::Ready(Ok(()))
    }
}

impl Write for Lent {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.connection.stage(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Makes hyper write a head, and leave the body to us.
pub struct NoBody {
    pub is_empty: bool,
}

impl http_body::Body for NoBody {
    type Data = bytes::Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<http_body::Frame<Self::Data>, Self::Error>>> {
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.is_empty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gate_shuts_behind_a_head_wherever_it_is_cut() {
        for head in ["HTTP/1.1 200 OK\r\na: b\r\n\r\n", "HTTP/1.1 200 OK\na: b\n\n"] {
            let reply = format!("{head}3\r\n\r\n\r\n");
            for cut in 0..head.len() {
                let mut head_reader = HeadReader::START;
                let (first, second) = reply.as_bytes().split_at(cut);
                assert_eq!(head_reader.pass(first) + head_reader.pass(second), head.len());
                assert!(head_reader == HeadReader::Done);
            }
        }
    }
}
