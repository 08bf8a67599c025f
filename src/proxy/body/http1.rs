//! An HTTP/1 reply's body, read straight from its connection.

use std::task::{Context, Poll, ready};

use super::chunks::ChunkTracker;
use super::piece::{Piece, Step, Tail};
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
    pub fn poll_read(&mut self, cx: &mut Context, mut take: impl FnMut(Piece)) -> Poll<Step> {
        let Self { connection, framing } = self;
        let mut step = Step::More;
        let read = connection.poll_read(cx, |bytes| match framing {
            Framing::UntilClose => {
                take(Piece::bare(bytes, connection.arrival(), false));
                bytes.len()
            }
            Framing::Length { left } => {
                let payload = &bytes[..(*left).min(bytes.len() as u64) as usize];
                *left -= payload.len() as u64;
                take(Piece::bare(payload, connection.arrival(), *left == 0));
                if *left == 0 {
                    step = Step::Tail(Tail::End(None));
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
                        step = Step::Tail(Tail::End(end.trailers));
                        return bytes.len() - end.surplus;
                    }
                    Err(_) => step = Step::Tail(Tail::Broken(None)),
                }
                bytes.len()
            }
        });
        Poll::Ready(match (ready!(read), framing) {
            (Ok(true), _) => step,
            (Ok(false), Framing::UntilClose) => Step::Tail(Tail::End(None)),
            _ => Step::Tail(Tail::Broken(None)),
        })
    }
}
