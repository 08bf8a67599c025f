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
use crate::base::clock::Stamp;
use crate::proxy::body::{Piece, Sink, Step, Tail};
use crate::proxy::worker::Proxy;

/// Sends a request and measures the reply, just as if a client had sent it, and had left after
/// `patience`. Returns the server's words if it refused.
pub async fn originate(
    proxy: Rc<Proxy>,
    request: Request<Bytes>,
    patience: Option<Duration>,
) -> Option<String> {
    let (head, body) = request.into_parts();
    let request =
        Incoming { head, arrival: Stamp::now().into(), has_body: !body.is_empty(), refusal: None };
    let leaving = patience.map(|patience| Box::pin(tokio::time::sleep(patience)));
    let mut ourselves = Ourselves { body, leaving, refusal: Rc::default() };
    run(&proxy, &mut ourselves, Box::new(request)).await;
    let refusal = ourselves.refusal.take();
    (!refusal.is_empty()).then(|| message(&String::from_utf8_lossy(&refusal)))
}

/// The sentence in an error's JSON, or else its text.
fn message(body: &str) -> String {
    let json = body
        .find('{')
        .and_then(|at| serde_json::Deserializer::from_str(&body[at..]).into_iter().next()?.ok());
    let json: serde_json::Value = json.unwrap_or_default();
    let sentence = ["/error/message", "/message", "/error", "/detail"]
        .into_iter()
        .find_map(|path| json.pointer(path)?.as_str());
    sentence
        .unwrap_or(body)
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .chars()
        .take(400)
        .collect()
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
    ) -> Poll<Step> {
        take(Piece::bare(&std::mem::take(&mut self.body), Stamp::now().into(), true));
        Poll::Ready(Step::Tail(Tail::End(None)))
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
