//! hyper, for the time that it takes to parse one HTTP/1 request's head and write its reply's.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use http::{Request, Response, request};
use http_body::Body;
use hyper::body::Incoming;
use hyper::server::conn::http1 as hyper1;

use crate::body::{ChunkTracker, Framing};
use crate::lent::{HeadReader, Lent, Loan, NoBody};
use crate::limits::{MOST_HEADERS, hyper_buffer};
use crate::net::Connection;
use base::config::Config;
use base::time::Arrival;

pub struct Head {
    pub parts: request::Parts,
    pub arrival: Arrival,
    pub framing: Option<Framing>,
}

pub struct Parser {
    hyper: hyper1::Connection<Lent, Mailbox>,
    mailbox: Mailbox,
    /// Set once hyper will do nothing more. It is false if hyper met a fault.
    ending: Option<bool>,
    /// Never read. If it were dropped, hyper would read the body itself, or close.
    _body: Option<Incoming>,
}

/// Where hyper leaves a request and finds its reply. It needs no waker, since we poll hyper
/// whenever we have put something there.
#[derive(Clone)]
struct Mailbox(Rc<Slots>);

struct Slots {
    loan: Rc<Loan>,
    request: Cell<Option<(Request<Incoming>, Arrival)>>,
    reply: Cell<Option<Response<NoBody>>>,
}

impl hyper::service::Service<Request<Incoming>> for Mailbox {
    type Response = Response<NoBody>;
    type Error = Infallible;
    type Future = Self;

    fn call(&self, request: Request<Incoming>) -> Self {
        self.0.request.set(Some((request, self.0.loan.arrival.get())));
        self.clone()
    }
}

impl Future for Mailbox {
    type Output = Result<Response<NoBody>, Infallible>;

    fn poll(self: Pin<&mut Self>, _: &mut Context) -> Poll<Self::Output> {
        self.0.reply.take().map_or(Poll::Pending, |reply| Poll::Ready(Ok(reply)))
    }
}

impl Parser {
    pub fn new(connection: &Connection, config: &Config) -> Box<Self> {
        let loan = Loan::new(connection);
        let lent = Lent(Rc::clone(&loan));
        let mailbox =
            Mailbox(Rc::new(Slots { loan, request: Cell::new(None), reply: Cell::new(None) }));
        let hyper = hyper1::Builder::new()
            .auto_date_header(false)
            .preserve_header_case(true)
            .header_read_timeout(None)
            // We watch for a close ourselves, so hyper need not read on beyond a request.
            .half_close(true)
            .max_headers(MOST_HEADERS)
            .max_header_size(config.limits.header_size.bytes())
            .max_buf_size(hyper_buffer(config))
            .writev(false)
            .serve_connection(lent, mailbox.clone());
        Box::new(Self { hyper, mailbox, ending: None, _body: None })
    }

    fn poll(&mut self, cx: &mut Context) {
        if self.ending.is_none()
            && let Poll::Ready(result) = self.hyper.poll_without_shutdown(cx)
        {
            self.ending = Some(result.is_ok());
        }
    }

    /// The head comes with the framing of its body, if it has one. `None` if the client has closed, or has sent
    /// something else and the refusal is staged.
    pub fn poll_head(&mut self, cx: &mut Context) -> Poll<Option<Head>> {
        let Slots { loan, request, .. } = &*Rc::clone(&self.mailbox.0);
        loop {
            // A blank line can also come before a request.
            if loan.head_reader.get() == HeadReader::Done {
                loan.head_reader.set(HeadReader::START);
            }
            self.poll(cx);
            if let Some((request, arrival)) = request.take() {
                let (parts, body) = request.into_parts();
                let framing = match body.size_hint().exact() {
                    Some(0) => None,
                    Some(left) => Some(Framing::Length { left }),
                    None => Some(Framing::Chunks(ChunkTracker::default())),
                };
                self._body = Some(body);
                return Poll::Ready(Some(Head { parts, arrival, framing }));
            } else if self.ending.is_some() {
                return Poll::Ready(None);
            } else if loan.head_reader.get() != HeadReader::Done {
                return Poll::Pending;
            }
        }
    }

    pub fn has_failed(&self) -> bool {
        self.ending == Some(false)
    }

    /// Returns whether the head was staged.
    pub fn write_head(mut self, reply: Response<NoBody>) -> bool {
        self.mailbox.0.reply.set(Some(reply));
        self.poll(&mut Context::from_waker(Waker::noop()));
        !self.mailbox.0.loan.connection.is_flushed()
    }
}
