//! A body that arrives on an HTTP/2 stream.

use std::task::{Context, Poll, ready};

use h2::{Reason, RecvStream};

use super::piece::{Piece, Progress, Tail, Trailers};
use crate::net::Connection;

pub struct Http2Body {
    stream: RecvStream,
    pub connection: Connection,
    /// Bytes that were taken, and that the peer may not yet send more for.
    uncredited: usize,
}

impl Http2Body {
    pub fn new(stream: RecvStream, connection: &Connection) -> Self {
        Self { stream, connection: connection.clone(), uncredited: 0 }
    }

    /// Whether it is already known that nothing more will come, trailers included.
    pub fn has_ended(&self) -> bool {
        self.stream.is_end_stream()
    }

    /// Takes every frame that h2 has, even without room: there, each costs hundreds of bytes
    /// however small it is. The peer is held back by its window instead.
    pub fn poll_read(
        &mut self,
        cx: &mut Context,
        has_room: bool,
        mut take: impl FnMut(Piece),
    ) -> Poll<Progress> {
        let tail = loop {
            match self.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(bytes))) => {
                    self.uncredited += bytes.len();
                    let is_last = self.has_ended();
                    take(Piece::bare(&bytes, self.connection.arrival(), is_last));
                    if is_last {
                        break Tail::End(None);
                    }
                }
                Poll::Ready(Some(Err(error))) => break Tail::Broken(reset_code(&error)),
                Poll::Ready(None) => match ready!(self.stream.poll_trailers(cx)) {
                    Ok(trailers) => break Tail::End(trailers.map(Trailers::of)),
                    Err(error) => break Tail::Broken(reset_code(&error)),
                },
                Poll::Pending => {
                    // h2 would not announce less, and asking it takes a lock.
                    if has_room && self.uncredited >= 4096 {
                        _ = self
                            .stream
                            .flow_control()
                            .release_capacity(std::mem::take(&mut self.uncredited));
                    }
                    return Poll::Pending;
                }
            }
        };
        Poll::Ready(Progress::Tail(tail))
    }
}

/// The code of a reset that the peer sent for this one stream.
pub fn reset_code(error: &h2::Error) -> Option<Reason> {
    error.reason().filter(|_| error.is_reset() && error.is_remote())
}
