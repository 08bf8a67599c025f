//! Requests of our own, for the load generator and the demo.

use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, response};

use super::responder::{ReplyBody, Responder};
use super::run::run;
use super::state::Incoming;
use crate::base::clock::Stamp;
use crate::proxy::body::{Piece, Sink, Step, Tail};
use crate::proxy::worker::Proxy;

/// Sends a request and measures the reply, just as if a client had sent it.
pub async fn originate(proxy: Rc<Proxy>, request: Request<Bytes>) {
    let (head, body) = request.into_parts();
    let request =
        Incoming { head, arrival: Stamp::now().into(), has_body: !body.is_empty(), refusal: None };
    run(&proxy, &mut Ourselves { body }, Box::new(request)).await;
}

struct Ourselves {
    body: Bytes,
}

impl Responder for Ourselves {
    fn poll_request(
        &mut self,
        _: &mut Context,
        _: bool,
        mut take: impl FnMut(Piece),
    ) -> Poll<Step> {
        take(Piece::bare(&std::mem::take(&mut self.body), Stamp::now().into(), true));
        Poll::Ready(Step::Tail(Tail::End(None)))
    }

    fn poll_left(&mut self, _: &mut Context) -> Poll<()> {
        Poll::Pending
    }

    fn send_continue(&mut self) {}

    fn send_head(&mut self, _: response::Parts, _: ReplyBody) -> Option<Sink> {
        Some(Sink::Nowhere)
    }
}
