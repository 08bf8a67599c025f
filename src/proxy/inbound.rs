//! A body that arrives, from a client or the upstream, in either HTTP version.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, RecvStream};
use http::HeaderMap;
use http_body::Body;
use hyper::body::Incoming;

/// How a body ends.
#[derive(Clone, Debug)]
pub enum Tail {
    End(Option<Box<HeaderMap>>),
    /// With the peer's code, if it reset an HTTP/2 stream.
    Broken(Option<Reason>),
}

pub enum Piece {
    Data(Bytes),
    Tail(Tail),
}

pub enum Inbound {
    Http1(Incoming),
    Http2(RecvStream),
    Whole(Option<Bytes>),
}

impl Inbound {
    /// Whether it is already known that nothing more will come, trailers included.
    pub fn has_ended(&self) -> bool {
        match self {
            Self::Http1(body) => body.is_end_stream(),
            Self::Http2(stream) => stream.is_end_stream(),
            Self::Whole(bytes) => bytes.is_none(),
        }
    }

    pub fn poll_piece(&mut self, cx: &mut Context) -> Poll<Piece> {
        let tail = match self {
            Self::Whole(bytes) => match bytes.take() {
                Some(bytes) => return Poll::Ready(Piece::Data(bytes)),
                None => Tail::End(None),
            },
            Self::Http1(body) => match ready!(Pin::new(body).poll_frame(cx)) {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(bytes) => return Poll::Ready(Piece::Data(bytes)),
                    Err(frame) => Tail::End(frame.into_trailers().ok().map(Box::new)),
                },
                Some(Err(_)) => Tail::Broken(None),
                None => Tail::End(None),
            },
            Self::Http2(stream) => match ready!(stream.poll_data(cx)) {
                Some(Ok(bytes)) => {
                    // Our queue is the bound, and we stop polling when that is full.
                    _ = stream.flow_control().release_capacity(bytes.len());
                    return Poll::Ready(Piece::Data(bytes));
                }
                Some(Err(error)) => Tail::Broken(reset_code(&error)),
                None => match ready!(stream.poll_trailers(cx)) {
                    Ok(trailers) => Tail::End(trailers.map(Box::new)),
                    Err(error) => Tail::Broken(reset_code(&error)),
                },
            },
        };
        Poll::Ready(Piece::Tail(tail))
    }
}

/// The code of a reset that the peer sent for this one stream.
pub fn reset_code(error: &h2::Error) -> Option<Reason> {
    error.reason().filter(|_| error.is_reset() && error.is_remote())
}
