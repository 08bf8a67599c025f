//! Has hyper write a request's head and parse its reply's. Both bodies pass it by.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http::{Request, Response, request};
use http_body::Body;
use hyper::body::Incoming;
use hyper::client::conn::http1 as hyper1;

use super::idle::IdleConnections;
use super::link::{Continued, Link, SendError, Sent};
use super::target::Target;
use crate::body::{ChunkTracker, Framing, Http1Body, Sink};
use crate::failure::Failure;
use crate::headers;
use crate::lent::{HeadReader, Lent, Loan, NoBody};
use crate::limits::{MOST_HEADERS, hyper_buffer};
use crate::net::Connection;

/// The head is only staged, so that it shares a write with the start of the body.
pub fn send(
    target: &Target,
    pool: &Rc<IdleConnections>,
    connection: Connection,
    head: request::Parts,
    has_body: bool,
    continued: Option<Continued>,
) -> Result<Sent, SendError> {
    let loan = Loan::new(&connection);
    let handshake = hyper1::Builder::new()
        .preserve_header_case(true)
        .max_headers(MOST_HEADERS)
        .max_buf_size(hyper_buffer(&target.config))
        .writev(false)
        .handshake(Lent(Rc::clone(&loan)));
    let Some(Ok((mut sender, mut hyper))) = handshake.now_or_never() else {
        return Err(SendError { failure: Failure::NO_REPLY, is_unprocessed: false });
    };
    let head = headers::request_for_http1(head, target, has_body);
    let sink = if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
        Sink::Chunks
    } else {
        Sink::Verbatim
    };
    let mut request = Request::from_parts(head, NoBody { is_empty: !has_body });
    if let Some(continued) = continued {
        hyper::ext::on_informational(&mut request, move |interim| continued.note(interim.status()));
    }
    let reply = sender.send_request(request);
    _ = hyper.poll_without_shutdown(&mut Context::from_waker(Waker::noop()));

    let sink = sink(connection.clone());
    let written_before = connection.bytes_written();
    let pool = target.reuses_http1.then(|| Rc::clone(pool));
    let reply = async move {
        let _sender = sender;
        let mut reply = pin!(reply);
        let mut hyper = Some(hyper);
        let reply =
            poll_fn(|cx| poll_head(&mut hyper, &loan.head_reader, reply.as_mut(), cx)).await;
        let reply = reply.map_err(|error| SendError {
            failure: if error.is_parse() { Failure::INVALID_REPLY } else { Failure::NO_REPLY },
            is_unprocessed: connection.bytes_written() == written_before,
        })?;
        let framing = framing(&reply);
        let is_reusable = headers::keeps_alive(reply.version(), reply.headers())
            && !matches!(framing, Framing::UntilClose);
        Ok(reply.map(|_| Link::Http1 {
            body: Http1Body { connection, framing },
            pool: pool.filter(|_| is_reusable),
        }))
    };
    Ok((sink, reply.boxed_local()))
}

/// Lets hyper read one head after another, until one is no interim reply.
fn poll_head<T>(
    hyper: &mut Option<hyper1::Connection<Lent, NoBody>>,
    head_reader: &Cell<HeadReader>,
    mut reply: Pin<&mut impl Future<Output = T>>,
    cx: &mut Context,
) -> Poll<T> {
    loop {
        if head_reader.get() == HeadReader::Done {
            head_reader.set(HeadReader::START);
        }
        hyper.take_if(|hyper| hyper.poll_without_shutdown(cx).is_ready());
        // Only hyper can make the reply ready, so that needs no waker of its own.
        let head = reply.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if head.is_ready() || head_reader.get() != HeadReader::Done {
            return head;
        }
    }
}

fn framing(reply: &Response<Incoming>) -> Framing {
    match reply.body().size_hint().exact() {
        Some(left) => Framing::Length { left },
        None if headers::is_chunked(reply.headers()) => Framing::Chunks(ChunkTracker::default()),
        None => Framing::UntilClose,
    }
}
