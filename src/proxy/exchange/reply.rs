//! The reply on its way from the upstream to the client.

use std::future::poll_fn;
use std::task::{Context, Poll};

use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};

use super::{Exchange, MOMENT, Stop, TURN_BYTES};
use crate::base::clock::Stamp;
use crate::meter::Ending;
use crate::proxy::failure::Failure;
use crate::proxy::headers;
use crate::proxy::inbound::{Inbound, Piece, Tail};
use crate::proxy::upstream::Link;

struct Download {
    link: Link,
    body: Inbound,
    /// Bytes that the head declared and that have not arrived.
    declared: Option<u64>,
    is_held_back: bool,
    silent_since: Stamp,
}

impl Exchange {
    pub(super) async fn relay(&mut self, link: Box<Link>, reply: Box<Response<Inbound>>) {
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Box::pin(self.switch_protocols(link, reply)).await;
        }
        let (mut download, has_ended) = self.pass_head(*link, *reply);
        let result =
            if has_ended { Ok(()) } else { poll_fn(|cx| self.poll_reply(&mut download, cx)).await };
        Box::pin(self.finish(download, result)).await;
    }

    /// Returns whether the head was the whole reply.
    fn pass_head(&mut self, link: Link, reply: Response<Inbound>) -> (Download, bool) {
        let ((head, body), at) = (reply.into_parts(), link.arrival());
        self.observer.reply_head(head.status, &head.headers, at);
        let has_ended = body.has_ended();
        if has_ended {
            self.end_reply(None, at);
        }
        let has_no_body = !self.wants_body || matches!(head.status.as_u16(), 204 | 304);
        let length = || head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        let declared = if has_no_body { Some(0) } else { length() };
        self.client.send_head(headers::reply_for(self.version, head));
        (Download { link, body, declared, is_held_back: false, silent_since: at }, has_ended)
    }

    fn poll_reply(&mut self, download: &mut Download, cx: &mut Context) -> Poll<Result<(), Stop>> {
        self.pump_upload(cx);
        if let Poll::Ready(result) = self.read_ahead(download, cx) {
            return Poll::Ready(result.map_err(Stop::Failed));
        }
        if self.has_client_left(cx) {
            // hyper lets go of a body once its declared length is through.
            if download.declared == Some(0) && self.client.is_http1() {
                self.end_reply(None, download.link.arrival());
                return Poll::Ready(Ok(()));
            }
            return Poll::Ready(Err(Stop::ClientLeft));
        }
        let limit = self.proxy.shared.config.timeouts.silence.filter(|_| !download.is_held_back);
        let due = limit
            .map(|limit| (download.silent_since + limit.0, "the upstream was silent too long"));
        self.poll_deadlines(due, cx).map(|failure| Err(Stop::Failed(failure)))
    }

    /// Reads the upstream at its own pace, for as long as the queue has room.
    fn read_ahead(
        &mut self,
        download: &mut Download,
        cx: &mut Context,
    ) -> Poll<Result<(), Failure>> {
        let mut moved = 0;
        download.link.start_turn(&self.upload.channel, cx);
        loop {
            let has_room = self.client.has_room(cx);
            if moved > 0 && (moved >= TURN_BYTES || !has_room) {
                // The queue counts as full only if it stays so after the client has had a turn.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if !has_room {
                self.set_held_back(download, true);
                download.link.hold_back(cx);
                return Poll::Pending;
            }
            let piece = download.link.poll_reply(&mut download.body, &self.upload.channel, cx);
            let at = download.link.arrival();
            match piece {
                Poll::Pending => {
                    self.set_held_back(download, false);
                    return Poll::Pending;
                }
                Poll::Ready(Piece::Data(bytes)) => {
                    moved += bytes.len();
                    download.silent_since = at;
                    download.declared =
                        download.declared.map(|left| left.saturating_sub(bytes.len() as u64));
                    self.observer.reply_data(&bytes, at);
                    self.client.push(bytes, at);
                    if download.body.has_ended() {
                        self.end_reply(None, at);
                        return Poll::Ready(Ok(()));
                    }
                }
                Poll::Ready(Piece::Tail(Tail::End(trailers))) => {
                    self.end_reply(trailers, at);
                    return Poll::Ready(Ok(()));
                }
                Poll::Ready(Piece::Tail(Tail::Broken(reset))) => {
                    return Poll::Ready(Err(Failure::broken(reset)));
                }
            }
        }
    }

    fn set_held_back(&mut self, download: &mut Download, is_held_back: bool) {
        if std::mem::replace(&mut download.is_held_back, is_held_back) != is_held_back {
            download.silent_since = Stamp::now();
            self.observer.set_backpressure(is_held_back);
        }
    }

    fn end_reply(&mut self, trailers: Option<Box<http::HeaderMap>>, at: Stamp) {
        self.observer.reply_end(trailers.as_deref(), at);
        self.client.close(Tail::End(trailers));
    }

    async fn finish(&mut self, download: Download, result: Result<(), Stop>) {
        let Download { mut link, body, .. } = download;
        let patience = self.proxy.shared.config.timeouts.flush.0;
        match result {
            Ok(()) => {
                self.finish_upload(&mut link).await;
                self.client.set_upload_unread(self.upload.is_open());
                drop(body);
                link.release(!self.upload.is_open() && !self.upload.is_broken).await;
                poll_fn(|cx| self.client.poll_delivered(cx)).await;
            }
            Err(Stop::ClientLeft) => {
                self.client_left().await;
                _ = tokio::time::timeout(
                    MOMENT,
                    poll_fn(|cx| link.poll_upload(&self.upload.channel, cx)),
                )
                .await;
                self.client.abort();
            }
            Err(Stop::Failed(failure)) => {
                drop((body, link));
                self.observer.end(failure.ending(), Stamp::now());
                // With no proxy, a gRPC client would report a lost connection as UNAVAILABLE and
                // might retry. A reset would make that INTERNAL.
                self.client.close(match failure.reset {
                    None if self.is_grpc => Tail::End(Some(Box::new(failure.grpc_trailers()))),
                    reset => Tail::Broken(reset),
                });
                self.client.set_upload_unread(self.upload.is_open());
                let delivered = poll_fn(|cx| self.client.poll_delivered(cx));
                if tokio::time::timeout(patience, delivered).await.is_err() {
                    self.client.abort();
                }
            }
        }
    }

    /// The upstream may have answered early and still want the rest of the request. That goes on
    /// for as long as it keeps moving.
    async fn finish_upload(&mut self, link: &mut Link) {
        let patience = self.proxy.shared.config.timeouts.flush.0;
        poll_fn(|cx| {
            _ = self.client.poll_send(cx);
            self.pump_upload(cx);
            if self.holds_upload_until.is_some()
                || link.poll_upload(&self.upload.channel, cx).is_ready()
            {
                return Poll::Ready(());
            }
            self.timer.poll_until(link.arrival().max(self.upload.last_moved) + patience, cx)
        })
        .await;
    }

    /// After a 101 the two connections are joined, and their bytes are no longer looked at.
    async fn switch_protocols(&mut self, link: Box<Link>, reply: Box<Response<Inbound>>) {
        let at = link.arrival();
        let upgraded = if self.may_upgrade { link.into_connection().await } else { None };
        let Some(upstream) = upgraded else {
            return self.answer_with(Failure::INVALID_REPLY).await;
        };
        let (head, _) = reply.into_parts();
        self.observer.reply_head(head.status, &head.headers, at);
        self.observer.end(Ending::BodyEnded, at);
        self.client.hand_over(upstream);
        self.client.close(Tail::End(None));
        self.client.send_head(headers::reply_for(self.version, head));
    }
}
