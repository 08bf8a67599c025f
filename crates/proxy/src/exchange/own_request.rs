//! Requests of our own, for the load generator and the demo.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, response};

use super::responder::{ReplyBody, Responder};
use super::run::run;
use super::state::Incoming;
use crate::body::{Piece, Progress, Sink, Tail};
use crate::runtime::clock;
use crate::worker::Proxy;

/// Sends a request and measures the reply, just as if a client had sent it, and had left after
/// `patience`. Returns the start of the reply if the server refused.
pub async fn originate(
    proxy: Rc<Proxy>,
    request: Request<Bytes>,
    patience: Option<Duration>,
) -> Option<String> {
    let (head, body) = request.into_parts();
    let request =
        Incoming { head, arrival: clock::now().into(), has_body: !body.is_empty(), refusal: None };
    let leaving = patience.map(|patience| Box::pin(tokio::time::sleep(patience)));
    let mut ourselves = Ourselves { body, leaving, refusal: Rc::default() };
    run(&proxy, &mut ourselves, Box::new(request)).await;
    let refusal = ourselves.refusal.take();
    (!refusal.is_empty()).then(|| String::from_utf8_lossy(&refusal).into_owned())
}

struct Ourselves {
    body: Bytes,
    leaving: Option<Pin<Box<tokio::time::Sleep>>>,
    refusal: Rc<RefCell<Vec<u8>>>,
}

impl Responder for Ourselves {
    fn poll_request(
        &mut self,
        _: &mut Context,
        _: bool,
        mut take: impl FnMut(Piece),
    ) -> Poll<Progress> {
        take(Piece::bare(&std::mem::take(&mut self.body), clock::now().into(), true));
        Poll::Ready(Progress::Tail(Tail::End(None)))
    }

    fn poll_left(&mut self, cx: &mut Context) -> Poll<()> {
        self.leaving.as_mut().map_or(Poll::Pending, |leaving| leaving.as_mut().poll(cx))
    }

    fn send_continue(&mut self) {}

    fn send_head(&mut self, head: response::Parts, _: ReplyBody) -> Option<Sink> {
        let grpc_message = head.headers.get("grpc-message").map(|words| words.as_bytes());
        self.refusal.borrow_mut().extend(grpc_message.unwrap_or_default());
        Some(Sink::Own((!head.status.is_success()).then(|| Rc::clone(&self.refusal))))
    }
}
