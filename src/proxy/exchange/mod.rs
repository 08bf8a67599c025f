//! One HTTP exchange. A single task owns both directions and the observer, so they share no lock
//! and each piece of the reply is paired with its own arrival stamp.

mod client;
mod reply;
mod upload;

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Method, Request, Response, Version, request};

pub use self::client::Client;
use self::upload::Upload;
use super::channel::Channel;
use super::failure::Failure;
use super::inbound::{Inbound, Tail};
use super::timer::Timer;
use super::upstream::{Link, Progress};
use super::{Proxy, headers, poll_once};
use crate::base::clock::Stamp;
use crate::meter::Ending;
use crate::observe::{Observer, is_grpc};

/// How much one body moves before other tasks get a turn, the one that sends it on among them.
const TURN_BYTES: usize = 32 * 1024;
/// How far an upload is read ahead of the upstream.
const UPLOAD_AHEAD: usize = 256 * 1024;
/// How long an upstream has to answer `Expect: 100-continue`. curl waits as long.
const CONTINUE_WAIT: Duration = Duration::from_secs(1);
/// How long a cancel may wait for the bytes before it, and a refusal for the request that it answers.
const MOMENT: Duration = Duration::from_millis(100);

pub struct Exchange {
    proxy: Rc<Proxy>,
    observer: Observer,
    client: Client,
    upload: Upload,
    version: Version,
    is_grpc: bool,
    may_upgrade: bool,
    wants_body: bool,
    start: Stamp,
    timer: Timer,
    next_eviction: Option<Stamp>,
    /// While set, an HTTP/1 client's body is not read, because reading it would say `100 Continue`.
    holds_upload_until: Option<Stamp>,
}

/// Why there is no reply from the upstream to go on with.
enum Stop {
    ClientLeft,
    Failed(Failure),
}

/// Boxed on its way, since each future that it passes through would otherwise keep room for it.
type Reply = (Box<Link>, Box<Response<Inbound>>);

impl Exchange {
    pub fn run(
        proxy: Rc<Proxy>,
        request: Request<Inbound>,
        client: Client,
        start: Stamp,
    ) -> impl Future<Output = ()> {
        let (head, body) = request.into_parts();
        let settings = &proxy.shared.settings;
        let mut observer = Observer::new(settings, &proxy.recorder, &head, start);
        let upload =
            Upload::new(body, Channel::new(UPLOAD_AHEAD, &settings.budget, None), &mut observer);
        let holds_upload = client.is_http1()
            && head.version == Version::HTTP_11
            && headers::expects_continue(&head.headers);
        let mut exchange = Self {
            next_eviction: observer.eviction_interval().map(|interval| start + interval),
            holds_upload_until: holds_upload.then(|| start + CONTINUE_WAIT),
            version: head.version,
            is_grpc: head.version == Version::HTTP_2 && is_grpc(&head.headers),
            may_upgrade: headers::wants_upgrade(&head),
            wants_body: head.method != Method::HEAD,
            timer: Timer::default(),
            proxy,
            observer,
            client,
            upload,
            start,
        };
        let head = Box::new(head);
        async move {
            // Boxed, so that a long stream does not keep the memory that connecting took.
            match Box::pin(exchange.await_reply(*head)).await {
                Ok((link, reply)) => exchange.relay(link, reply).await,
                Err(Stop::Failed(failure)) => Box::pin(exchange.answer_with(failure)).await,
                Err(Stop::ClientLeft) => {}
            }
        }
    }

    async fn await_reply(&mut self, head: request::Parts) -> Result<Reply, Stop> {
        let tunnel = (head.method == Method::CONNECT).then_some(Failure::CONNECT);
        if let Some(refusal) = self.client.refusal(&self.proxy).or(tunnel) {
            return Err(Stop::Failed(refusal));
        }
        let upstream = Rc::clone(if self.is_grpc { &self.proxy.grpc } else { &self.proxy.http });
        let (body, progress) = (self.upload.channel.clone(), Progress::default());
        let mut sending = std::pin::pin!(upstream.send(head, &body, self.is_grpc, &progress));
        let result = poll_fn(|cx| self.poll_head(sending.as_mut(), &progress, cx)).await;
        if matches!(result, Err(Stop::ClientLeft)) {
            self.client_left().await;
            if self.upload.is_broken && progress.was_sent() {
                // Lets the upstream have the part of the body that came before the break.
                _ = tokio::time::timeout(MOMENT, sending).await;
            }
        }
        body.forget_replay();
        result
    }

    fn poll_head(
        &mut self,
        sending: Pin<&mut impl Future<Output = Result<Reply, Failure>>>,
        progress: &Progress,
        cx: &mut Context,
    ) -> Poll<Result<Reply, Stop>> {
        self.pump_upload(cx);
        // Checked first, so that a request is not sent on for a client that has already gone.
        if self.has_client_left(cx) {
            return Poll::Ready(Err(Stop::ClientLeft));
        }
        let reply = sending.poll(cx);
        if let Some(sent) = progress.take_sent() {
            self.observer.sent_upstream(sent);
        }
        if progress.take_continue() && reply.is_pending() {
            self.client.send_continue();
            self.holds_upload_until = None;
            cx.waker().wake_by_ref();
        }
        if reply.is_ready() {
            return reply.map_err(Stop::Failed);
        }
        let limit = self.proxy.shared.config.timeouts.response_head;
        let head_due =
            limit.map(|limit| (self.start + limit.0, "the upstream sent no response head in time"));
        self.poll_deadlines(head_due, cx).map(|failure| Err(Stop::Failed(failure)))
    }

    fn pump_upload(&mut self, cx: &mut Context) {
        if self.holds_upload_until.is_none() {
            self.upload.pump(&self.client, &mut self.observer, cx);
        }
    }

    /// Also sends the client what it can take. Only meaningful before the reply has ended.
    fn has_client_left(&mut self, cx: &mut Context) -> bool {
        self.client.poll_send(cx).is_ready() || self.upload.is_broken
    }

    async fn client_left(&mut self) {
        poll_once(|cx| self.pump_upload(cx)).await;
        self.upload.cut();
        self.observer.end(Ending::ClientLeft, Stamp::now());
    }

    /// Runs the chores that are due, and is ready when a limit that the operator set has passed.
    fn poll_deadlines(
        &mut self,
        phase: Option<(Stamp, &'static str)>,
        cx: &mut Context,
    ) -> Poll<Failure> {
        let total = self.proxy.shared.config.timeouts.total;
        let total =
            total.map(|limit| (self.start + limit.0, "the request passed its total time limit"));
        let limit = phase.into_iter().chain(total).min();
        loop {
            let due = [limit.map(|(at, _)| at), self.next_eviction, self.holds_upload_until];
            let Some(due) = due.into_iter().flatten().min() else { return Poll::Pending };
            std::task::ready!(self.timer.poll_until(due, cx));
            if self.next_eviction == Some(due) {
                let now = Stamp::now();
                self.observer.evict(now);
                self.next_eviction =
                    self.observer.eviction_interval().map(|interval| now + interval);
            } else if self.holds_upload_until == Some(due) {
                self.holds_upload_until = None;
                cx.waker().wake_by_ref();
            } else if let Some((_, cause)) = limit {
                return Poll::Ready(Failure::timeout(cause));
            }
        }
    }

    /// Answers in the upstream's place.
    async fn answer_with(&mut self, failure: Failure) {
        // A refused connection is known before the body is, and the body names the model.
        let read_request = poll_fn(|cx| {
            self.pump_upload(cx);
            let is_coming = self.upload.is_open() && self.holds_upload_until.is_none();
            if is_coming && self.upload.channel.has_room(cx) {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        });
        _ = tokio::time::timeout(MOMENT, read_request).await;
        if failure.reset.is_some_and(|reason| self.client.send_reset(reason)) {
            return self.observer.end(failure.ending(), Stamp::now());
        }
        let (head, body) = failure.reply(self.is_grpc);
        self.observer.answered_locally(head.status, self.is_grpc.then(|| failure.grpc_status()));
        self.observer.end(failure.ending(), Stamp::now());
        if self.wants_body {
            self.client.push(body, Stamp::now());
        }
        self.client.close(Tail::End(None));
        self.client.send_head(head);
        self.client.set_upload_unread(self.upload.is_open());
        poll_fn(|cx| self.client.poll_delivered(cx)).await;
    }
}
