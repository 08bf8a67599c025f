//! The phases of an exchange, in order.

use std::future::poll_fn;
use std::ops::ControlFlow::{self, Break, Continue};
use std::task::{Context, Poll};

use http::header::CONTENT_LENGTH;
use http::{Method, Response, StatusCode, Version};

use super::delays::Delays;
use super::download::{Delivery, Download};
use super::responder::{ReplyBody, Responder};
use super::state::{Conclusion, Exchange, Incoming, MOMENT, Stop};
use crate::body::{Outflow, Sink, Tail, Trailers};
use crate::failure::Failure;
use crate::headers;
use crate::runtime::clock;
use crate::tap::End;
use crate::upstream::Link;
use crate::worker::Proxy;
use base::Outcome;

/// The first and last phases are boxed, so that a long stream does not keep the memory of either.
pub async fn run(proxy: &Proxy, client: &mut impl Responder, request: Box<Incoming>) -> Conclusion {
    let mut exchange = Exchange::new(proxy, client, &request);
    let (mut download, mut delivery) = match Box::pin(exchange.begin(request)).await {
        Continue(relay) => relay,
        Break(conclusion) => return conclusion,
    };
    let result = poll_fn(|cx| exchange.poll_download(&mut download, &mut delivery, cx)).await;
    Box::pin(exchange.finish(download.link, delivery, result)).await
}

impl<R: Responder> Exchange<'_, R> {
    /// Up to the reply's head. Goes on if a body follows.
    async fn begin(
        &mut self,
        request: Box<Incoming>,
    ) -> ControlFlow<Conclusion, (Download, Delivery)> {
        let Incoming { head, has_body, refusal, .. } = *request;
        let reply = match refusal.or((head.method == Method::CONNECT).then_some(Failure::CONNECT)) {
            Some(refusal) => Err(Stop::Failed(refusal)),
            None => self.await_reply(head, has_body).await,
        };
        if let Some(upload) = &mut self.upload {
            upload.outflow.forget_replay();
        }
        match reply {
            Ok(reply) if reply.status() == StatusCode::SWITCHING_PROTOCOLS => {
                Break(self.switch_protocols(reply).await)
            }
            Ok(reply) => self.pass_head(reply).await,
            Err(Stop::Failed(failure)) => Break(self.answer_with(failure).await),
            Err(Stop::ClientLeft) => Break(self.client_left().await),
        }
    }

    async fn pass_head(
        &mut self,
        reply: Response<Link>,
    ) -> ControlFlow<Conclusion, (Download, Delivery)> {
        let (head, link) = reply.into_parts();
        self.observer.reply_head(head.status, &head.headers, link.arrival());
        // A client that was refused before it began its body may or may not still send that.
        let is_unbegun = self.upload.as_ref().is_some_and(|upload| upload.awaits_continue);
        if is_unbegun || headers::ends_connection(&head) {
            self.client.abandon_request();
        }
        let head = headers::reply_for(self.version, head);
        let promised = match head.status.as_u16() {
            _ if self.version == Version::HTTP_2 => None,
            status if matches!(status, 204 | 304) || !self.wants_body => Some(0),
            _ => head
                .headers
                .get(CONTENT_LENGTH)
                .and_then(|length| length.to_str().ok()?.parse().ok()),
        };
        let body = match self.version {
            _ if link.has_ended() || promised == Some(0) => ReplyBody::None,
            Version::HTTP_11 if link.is_chunked() => ReplyBody::Chunks,
            _ => ReplyBody::Payload,
        };
        let Some(sink) = self.client.send_head(head, body) else {
            return Break(self.client_left().await);
        };
        let mut delivery = self.delivery(sink);
        if body == ReplyBody::None {
            self.observer.reply_end(None, link.arrival());
            delivery.outflow.close(Tail::End(None));
            return Break(self.finish(link, delivery, Ok(())).await);
        }
        let download = Download {
            keeps_coding: body == ReplyBody::Chunks,
            silent_since: link.arrival().latest,
            held_back: None,
            keeps_segments_apart: true,
            promised,
            link,
        };
        Continue((download, delivery))
    }

    fn delivery(&self, sink: Sink) -> Delivery {
        let shared = &self.proxy.shared;
        let mut outflow = Outflow::new(shared.config.limits.read_ahead.bytes(), &shared.budget);
        outflow.attach(sink);
        Delivery {
            outflow,
            delays: Delays::new(shared.config.measure.then(|| std::rc::Rc::clone(&self.proxy.tap))),
        }
    }

    async fn finish(
        &mut self,
        link: Link,
        mut delivery: Delivery,
        result: Result<(), Stop>,
    ) -> Conclusion {
        match result {
            Ok(()) => {
                poll_fn(|cx| self.poll_answered_upload(&link, &mut delivery, cx)).await;
                self.upload = None;
                link.release(self.request_was_whole);
                self.deliver(delivery).await
            }
            Err(Stop::ClientLeft) => self.client_left().await,
            Err(Stop::Failed(failure)) => {
                self.upload = None;
                drop(link);
                self.observer.end(failure.ending(), clock::now().into());
                self.look_for_an_outage_after(failure);
                // With no proxy, a gRPC client would report a lost connection as UNAVAILABLE and
                // might retry. A reset would make that INTERNAL.
                delivery.outflow.close(match failure.reset {
                    None if self.is_grpc => Tail::End(Some(Trailers::of(failure.grpc_trailers()))),
                    reset => Tail::Broken(reset),
                });
                self.total = Some(clock::now() + self.timeouts().flush.0);
                self.deliver(delivery).await;
                Conclusion::Broken
            }
        }
    }

    /// The upstream may have answered early and still want the rest of the request. That goes on
    /// for as long as it keeps moving.
    fn poll_answered_upload(
        &mut self,
        link: &Link,
        delivery: &mut Delivery,
        cx: &mut Context,
    ) -> Poll<()> {
        _ = delivery.poll_send(cx);
        let is_done = self.poll_upload(cx).is_ready();
        let patience = self.timeouts().flush.0;
        let Some(upload) =
            self.upload.as_mut().filter(|upload| !is_done && !upload.awaits_continue)
        else {
            return Poll::Ready(());
        };
        let answered = *upload.answered.get_or_insert(link.arrival().latest);
        let due = upload.last_moved.unwrap_or(answered).max(answered) + patience;
        self.timer.poll_until(self.total.map_or(due, |total| total.min(due)), cx)
    }

    /// Waits until the client has what is queued. One that takes nothing is as good as idle.
    async fn deliver(&mut self, mut delivery: Delivery) -> Conclusion {
        let idle = clock::now() + self.timeouts().client_idle.0;
        let due = self.total.map_or(idle, |total| total.min(idle));
        poll_fn(|cx| match delivery.poll_send(cx) {
            Poll::Ready(true) => Poll::Ready(Conclusion::Delivered),
            Poll::Pending if delivery.outflow.poll_gone(cx).is_pending() => {
                self.timer.poll_until(due, cx).map(|()| Conclusion::Broken)
            }
            _ => Poll::Ready(Conclusion::Broken),
        })
        .await
    }

    /// Answers in the upstream's place.
    async fn answer_with(&mut self, failure: Failure) -> Conclusion {
        // A refused connection is known before the body is, and the body names the model.
        let read_request = poll_fn(|cx| {
            _ = self.poll_upload(cx);
            let is_arriving = self.upload.as_ref().is_some_and(|upload| upload.is_arriving());
            if is_arriving { Poll::Pending } else { Poll::Ready(()) }
        });
        _ = tokio::time::timeout(MOMENT, read_request).await;
        self.upload = None;
        if failure.reset.is_some_and(|reason| self.client.send_reset(reason)) {
            self.observer.end(failure.ending(), clock::now().into());
            return Conclusion::Broken;
        }
        self.client.abandon_request();
        // Our own port stays open when the engine dies, so a kept-alive client would otherwise stay with
        // this replica and fail until the engine is back.
        if failure.ends_connection() {
            self.client.retire_connection();
        }
        self.look_for_an_outage_after(failure);
        let (head, text) = failure.reply(self.is_grpc);
        self.observer.answered_locally(head.status, self.is_grpc.then(|| failure.grpc_status()));
        self.observer.end(failure.ending(), clock::now().into());
        let text = if self.wants_body { &text[..] } else { &[] };
        let body = if text.is_empty() { ReplyBody::None } else { ReplyBody::Payload };
        let Some(sink) = self.client.send_head(head, body) else { return Conclusion::Broken };
        let mut delivery = self.delivery(sink);
        delivery.outflow.push(text, clock::now(), true);
        delivery.outflow.close(Tail::End(None));
        self.total = Some(clock::now() + self.timeouts().flush.0);
        self.deliver(delivery).await
    }

    fn look_for_an_outage_after(&self, failure: Failure) {
        if failure.ends_connection() && failure.outcome == Outcome::Truncated {
            self.proxy.upstream(self.is_grpc).look_for_an_outage();
        }
    }

    /// Returns false if the client leaves or a time limit passes first.
    async fn finish_upload(&mut self) -> bool {
        poll_fn(|cx| {
            let is_unbegun = self.upload.as_ref().is_some_and(|upload| upload.awaits_continue);
            if is_unbegun || self.poll_upload(cx).is_ready() {
                return Poll::Ready(true);
            }
            let is_over =
                self.poll_client_left(cx).is_ready() || self.poll_deadlines(None, cx).is_ready();
            if is_over { Poll::Ready(false) } else { Poll::Pending }
        })
        .await
    }

    /// After a 101 the two connections are joined, and their bytes are no longer looked at.
    async fn switch_protocols(&mut self, reply: Response<Link>) -> Conclusion {
        let (head, link) = reply.into_parts();
        let arrival = link.arrival();
        let Some(upstream) = link.into_connection().filter(|_| self.may_upgrade) else {
            return self.answer_with(Failure::INVALID_REPLY).await;
        };
        // The new protocol starts only behind the request's body, part of which may still be queued.
        if !self.finish_upload().await {
            return self.client_left().await;
        }
        self.observer.reply_head(head.status, &head.headers, arrival);
        self.observer.end(End::Upgraded, arrival);
        match self.client.send_head(headers::reply_for(self.version, head), ReplyBody::None) {
            Some(_) => Conclusion::Upgraded(upstream),
            None => Conclusion::Broken,
        }
    }
}
