//! An HTTP/1 body, read straight from its connection.

use std::task::{Context, Poll, ready};

use super::chunks::ChunkTracker;
use super::piece::{Piece, Progress, Tail};
use crate::net::Connection;

/// What tells the end of a body.
pub enum Framing {
    Length { left: u64 },
    Chunks(ChunkTracker),
    UntilClose,
}

pub struct Http1Body {
    pub connection: Connection,
    pub framing: Framing,
}

impl Http1Body {
    /// Reads once.
    pub fn poll_read(&mut self, cx: &mut Context, mut take: impl FnMut(Piece)) -> Poll<Progress> {
        let Self { connection, framing } = self;
        let mut step = Progress::More;
        let read = connection.poll_read(cx, |bytes| match framing {
            Framing::UntilClose => {
                take_events(connection, bytes, false, &mut take);
                bytes.len()
            }
            Framing::Length { left } => {
                let payload = &bytes[..(*left).min(bytes.len() as u64) as usize];
                *left -= payload.len() as u64;
                take_events(connection, payload, *left == 0, &mut take);
                if *left == 0 {
                    step = Progress::Tail(Tail::End(None));
                }
                payload.len()
            }
            Framing::Chunks(tracker) => {
                let followed = tracker.push(bytes, |coded, payload, ends_read| {
                    // A server writes a chunk in one go, so all of it came with its end.
                    let arrival =
                        if ends_read { connection.end_arrival() } else { connection.arrival() };
                    take(Piece { payload, coded, arrival, is_last: false });
                });
                match followed {
                    Ok(None) => {}
                    Ok(Some(end)) => {
                        step = Progress::Tail(Tail::End(end.trailers));
                        return bytes.len() - end.surplus;
                    }
                    Err(_) => step = Progress::Tail(Tail::Broken(None)),
                }
                bytes.len()
            }
        });
        Poll::Ready(match (ready!(read), framing) {
            (Ok(true), _) => step,
            (Ok(false), Framing::UntilClose) => Progress::Tail(Tail::End(None)),
            _ => Progress::Tail(Tail::Broken(None)),
        })
    }
}

/// Without chunks nothing shows where a server's writes ended. But the very last byte of a read has
/// an exact arrival, and so has the event that it completes.
fn take_events(connection: &Connection, bytes: &[u8], is_last: bool, take: &mut impl FnMut(Piece)) {
    let content = bytes.trim_ascii_end();
    let earlier_lines = memchr::memrchr(b'\n', content).map_or(0, |line_end| line_end + 1);
    let (earlier, last_line) = bytes.split_at(earlier_lines);
    if earlier.is_empty() || connection.arrival() == connection.end_arrival() {
        return take(Piece::bare(bytes, connection.end_arrival(), is_last));
    }
    take(Piece::bare(earlier, connection.arrival(), false));
    take(Piece::bare(last_line, connection.end_arrival(), is_last));
}
