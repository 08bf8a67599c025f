//! The client's end of an exchange, in whichever HTTP version.

use std::task::{Context, Poll};

use h2::Reason;
use http::response;

use crate::body::{Piece, Progress, Sink};

/// What follows a reply's head.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplyBody {
    None,
    Payload,
    /// It is in chunks already. Only for an HTTP/1.1 client.
    Chunks,
}

pub trait Responder {
    /// Reads the request's body once. Without room, it takes only what cannot be left where it is.
    fn poll_request(
        &mut self,
        cx: &mut Context,
        has_room: bool,
        take: impl FnMut(Piece),
    ) -> Poll<Progress>;

    /// Ready if the client has left. On HTTP/2 that is the sink's to tell, once there is one.
    fn poll_left(&mut self, cx: &mut Context) -> Poll<()>;

    fn send_continue(&mut self);

    /// What is left of the request's body will not be read, and the reply's head should say so.
    fn abandon_request(&mut self) {}

    /// Asks the client to open a new connection for its next request, which a load balancer can then
    /// give to another replica. Requests that are running on this one go on.
    fn retire_connection(&mut self) {}

    /// `None` if the client has left, or the head cannot be said in its version.
    fn send_head(&mut self, head: response::Parts, body: ReplyBody) -> Option<Sink>;

    /// Passes on a reset that came in place of a head. Returns false if this client has no resets.
    fn send_reset(&mut self, _reason: Reason) -> bool {
        false
    }
}
