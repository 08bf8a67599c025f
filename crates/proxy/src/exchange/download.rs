//! The reply's body on its way from the upstream to the client.

use std::task::{Context, Poll};

use super::delays::Delays;
use super::responder::Responder;
use super::state::{Exchange, Stop};
use crate::body::{Outflow, Piece, Progress, Tail};
use crate::failure::Failure;
use crate::limits::TURN_BYTES;
use crate::runtime::clock;
use crate::runtime::threads::resume_after_others;
use crate::upstream::Link;
use base::gauge::Entered;
use base::time::Stamp;

/// The client's side of a reply.
pub struct Delivery {
    pub outflow: Outflow,
    pub delays: Delays,
}

impl Delivery {
    /// Ready once the client has all that there is, with false if it has gone instead.
    pub fn poll_send(&mut self, cx: &mut Context) -> Poll<bool> {
        // Before the write, which is no longer our wait.
        self.delays.report();
        let sent = self.outflow.poll_send(cx, |arrival| self.delays.handed_over(arrival.into()));
        self.delays.report();
        sent.map(|sent| sent.is_ok())
    }
}

pub struct Download {
    pub link: Link,
    /// Chunks go on with the framing that they came in.
    pub keeps_coding: bool,
    /// What an HTTP/1 client was promised and has not had. After that it may send its next request.
    pub promised: Option<u64>,
    pub silent_since: Stamp,
    pub held_back: Option<Entered>,
    pub keeps_segments_apart: bool,
}

impl<R: Responder> Exchange<'_, R> {
    /// One turn of a reply. Ready when the upstream has ended it, or it cannot go on.
    pub fn poll_download(
        &mut self,
        download: &mut Download,
        delivery: &mut Delivery,
        cx: &mut Context,
    ) -> Poll<Result<(), Stop>> {
        download.link.prefetch();
        delivery.outflow.prefetch();
        self.observer.expect_data();
        if self.poll_upload(cx).is_ready() {
            self.upload.take_if(|upload| !upload.is_broken());
        }
        // Before the upstream is read: if we were away and both have news, the client left unserved.
        if self.poll_client_left(cx).is_ready() || delivery.outflow.poll_gone(cx).is_ready() {
            return Poll::Ready(Err(Stop::ClientLeft));
        }
        let had_room = delivery.outflow.has_room();
        match self.read_ahead(download, delivery, cx) {
            Poll::Ready(Tail::End(trailers)) => {
                delivery.outflow.close(Tail::End(trailers.clone()));
                _ = delivery.poll_send(cx);
                let fields = trailers.as_ref().map(|trailers| &trailers.fields);
                self.observer.reply_end(fields, download.link.end_arrival());
                return Poll::Ready(Ok(()));
            }
            Poll::Ready(Tail::Broken(reset)) => {
                return Poll::Ready(Err(Stop::Failed(Failure::broken(reset))));
            }
            Poll::Pending => {}
        }
        let was_full = !delivery.outflow.has_room();
        if delivery.poll_send(cx).is_ready() {
            return Poll::Ready(Err(Stop::ClientLeft));
        }
        self.observer.catch_up();
        // The queue counts as full only if it stays so after the client has had a turn.
        if was_full && (had_room || delivery.outflow.has_room()) {
            cx.waker().wake_by_ref();
        } else if was_full {
            self.set_held_back(download, true);
        }
        if download.keeps_segments_apart && !self.observer.wants_exact_arrival() {
            download.keeps_segments_apart = false;
            download.link.relax();
        }
        let limit = self.timeouts().silence.filter(|_| download.held_back.is_none());
        let due = limit
            .map(|limit| (download.silent_since + limit.0, "the upstream was silent too long"));
        self.poll_deadlines(due, cx).map(|failure| Err(Stop::Failed(failure)))
    }

    /// Reads the upstream at its own pace, for as long as the queue has room.
    fn read_ahead(
        &mut self,
        download: &mut Download,
        delivery: &mut Delivery,
        cx: &mut Context,
    ) -> Poll<Tail> {
        let mut moved = 0;
        while moved < TURN_BYTES {
            let has_room = delivery.outflow.has_room();
            let take = |piece: Piece| {
                moved += piece.coded.len();
                download.silent_since = piece.arrival.latest;
                if let Some(promised) = &mut download.promised {
                    *promised = promised.saturating_sub(piece.payload.len() as u64);
                }
                self.observer.reply_data(piece.payload, piece.arrival);
                let bytes = if download.keeps_coding { piece.coded } else { piece.payload };
                if delivery.outflow.push(bytes, piece.arrival.latest, piece.is_last)
                    && !piece.payload.is_empty()
                {
                    delivery.delays.handed_over(piece.arrival);
                }
            };
            match download.link.poll_read(cx, has_room, take) {
                Poll::Ready(Progress::Tail(tail)) => return Poll::Ready(tail),
                _ if download.promised == Some(0) => return Poll::Ready(Tail::End(None)),
                Poll::Ready(Progress::More) => {}
                Poll::Pending => {
                    if has_room {
                        self.set_held_back(download, false);
                    }
                    return Poll::Pending;
                }
            }
        }
        resume_after_others(cx);
        Poll::Pending
    }

    fn set_held_back(&mut self, download: &mut Download, is_held_back: bool) {
        if download.held_back.is_some() != is_held_back {
            download.held_back = is_held_back.then(|| self.proxy.shared.load.held_back.enter());
            download.silent_since = clock::now();
            self.observer.set_backpressure(is_held_back);
        }
    }
}
