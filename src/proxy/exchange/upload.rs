//! The request's body on its way from the client to the upstream.

use std::task::{Context, Poll};

use h2::Reason;

use super::{Client, TURN_BYTES};
use crate::base::clock::Stamp;
use crate::observe::Observer;
use crate::proxy::channel::Channel;
use crate::proxy::inbound::{Inbound, Piece, Tail};

pub struct Upload {
    /// `None` once the body has ended or broken.
    body: Option<Inbound>,
    pub channel: Channel,
    pub is_broken: bool,
    pub last_moved: Stamp,
}

impl Upload {
    pub fn new(body: Inbound, channel: Channel, observer: &mut Observer) -> Self {
        let mut upload =
            Self { body: Some(body), channel, is_broken: false, last_moved: Stamp::default() };
        upload.close_if_ended(observer);
        upload
    }

    pub fn is_open(&self) -> bool {
        self.body.is_some()
    }

    /// Moves what has arrived into the channel.
    pub fn pump(&mut self, client: &Client, observer: &mut Observer, cx: &mut Context) {
        let mut moved = 0;
        while let Some(body) = &mut self.body
            && self.channel.has_room(cx)
        {
            if moved >= TURN_BYTES {
                return cx.waker().wake_by_ref();
            }
            match body.poll_piece(cx) {
                Poll::Pending => return,
                Poll::Ready(Piece::Tail(tail)) => self.close(tail, observer),
                Poll::Ready(Piece::Data(bytes)) => {
                    let arrival = client.arrival();
                    moved += bytes.len();
                    self.last_moved = arrival;
                    observer.request_data(&bytes, arrival);
                    self.channel.push(bytes, arrival);
                    self.close_if_ended(observer);
                }
            }
        }
    }

    /// The client has left, so what it has not sent will never come.
    pub fn cut(&mut self) {
        if self.body.take().is_some() {
            self.is_broken = true;
            self.channel.close(Tail::Broken(Some(Reason::CANCEL)));
        }
    }

    fn close_if_ended(&mut self, observer: &mut Observer) {
        if self.body.as_ref().is_some_and(Inbound::has_ended) {
            self.close(Tail::End(None), observer);
        }
    }

    fn close(&mut self, tail: Tail, observer: &mut Observer) {
        match tail {
            Tail::End(_) => observer.request_end(),
            Tail::Broken(None) => return self.cut(),
            Tail::Broken(Some(_)) => self.is_broken = true,
        }
        self.body = None;
        self.channel.close(tail);
    }
}
