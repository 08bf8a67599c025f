//! The request's body on its way from the client to the upstream.

use std::sync::Arc;
use std::task::{Context, Poll};

use h2::Reason;

use super::responder::Responder;
use crate::body::{Outflow, Piece, Progress, Tail};
use crate::limits::TURN_BYTES;
use crate::runtime::clock;
use crate::runtime::threads::resume_after_others;
use crate::tap::Observer;
use base::budget::Budget;
use base::time::Stamp;

/// How far an upload is read ahead of the upstream.
const READ_AHEAD: usize = 256 * 1024;

#[derive(Clone, Copy, PartialEq)]
enum Body {
    Coming,
    Ended,
    Broken,
}

pub struct Upload {
    body: Body,
    pub outflow: Outflow,
    /// When a piece last came or left the queue. `None` before the first.
    pub last_moved: Option<Stamp>,
    /// When the reply ended, if that was first.
    pub answered: Option<Stamp>,
    /// The client has asked whether to send its body, and has neither been told nor begun.
    pub awaits_continue: bool,
}

impl Upload {
    pub fn new(has_body: bool, budget: &Arc<Budget>, observer: &mut dyn Observer) -> Self {
        let outflow = Outflow::new(READ_AHEAD, budget);
        let mut upload = Self {
            body: Body::Coming,
            outflow,
            last_moved: None,
            answered: None,
            awaits_continue: false,
        };
        if !has_body {
            upload.close(Tail::End(None), observer);
        }
        upload
    }

    pub fn is_broken(&self) -> bool {
        self.body == Body::Broken
    }

    /// Whether waiting a little would bring more of it.
    pub fn is_arriving(&self) -> bool {
        self.body == Body::Coming && !self.awaits_continue && self.outflow.has_room()
    }

    /// Ready once the upstream takes no more, with whether it got the request up to its end.
    pub fn poll_move(
        &mut self,
        client: &mut impl Responder,
        observer: &mut dyn Observer,
        cx: &mut Context,
    ) -> Poll<bool> {
        self.read(client, observer, cx);
        if self.outflow.poll_gone(cx).is_ready() {
            return Poll::Ready(false);
        }
        let was_full = !self.outflow.has_room();
        let sent = self.outflow.poll_send(cx, |_| self.last_moved = Some(clock::now()));
        if self.outflow.is_attached() {
            observer.catch_up();
        }
        if was_full && self.outflow.has_room() {
            cx.waker().wake_by_ref();
        }
        sent.map(|sent| sent.is_ok() && self.body == Body::Ended)
    }

    fn read(&mut self, client: &mut impl Responder, observer: &mut dyn Observer, cx: &mut Context) {
        let mut moved = 0;
        while self.body == Body::Coming {
            if moved >= TURN_BYTES {
                return resume_after_others(cx);
            }
            let has_room = self.outflow.has_room();
            let take = |piece: Piece| {
                moved += piece.payload.len();
                self.last_moved = Some(piece.arrival.latest);
                self.awaits_continue = false;
                observer.request_data(piece.payload, piece.arrival);
                self.outflow.push(piece.payload, piece.arrival.latest, piece.is_last);
            };
            match client.poll_request(cx, has_room, take) {
                Poll::Pending => return,
                Poll::Ready(Progress::More) => {}
                Poll::Ready(Progress::Tail(tail)) => self.close(tail, observer),
            }
        }
    }

    /// The client has left, so what it has not sent will never come. Returns whether the upstream
    /// has yet to hear of such a break.
    pub fn cut(&mut self) -> bool {
        if self.body == Body::Coming {
            self.body = Body::Broken;
            self.outflow.close(Tail::Broken(Some(Reason::CANCEL)));
        }
        self.is_broken() && self.outflow.is_attached()
    }

    fn close(&mut self, tail: Tail, observer: &mut dyn Observer) {
        self.body = match tail {
            Tail::End(_) => Body::Ended,
            Tail::Broken(_) => Body::Broken,
        };
        if self.body == Body::Ended {
            observer.request_end();
        }
        self.outflow.close(tail);
    }
}
