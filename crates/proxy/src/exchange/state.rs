//! What the phases of an exchange share.

use std::task::{Context, Poll, ready};

use http::{Method, Version, request};

use super::responder::Responder;
use super::upload::Upload;
use crate::failure::Failure;
use crate::headers;
use crate::net::Connection;
use crate::runtime::clock;
use crate::tap::{End, Observer};
use crate::timer::Timer;
use crate::worker::Proxy;
use base::config::Timeouts;
use base::media::is_grpc;
use base::time::{Arrival, Stamp};

/// How long a cancel may wait for the bytes before it, and a refusal for the request that it answers.
pub const MOMENT: std::time::Duration = std::time::Duration::from_millis(100);

/// A request whose head has arrived.
pub struct Incoming {
    pub head: request::Parts,
    pub arrival: Arrival,
    pub has_body: bool,
    /// Set if it is past a serving limit.
    pub refusal: Option<Failure>,
}

/// What the client's connection is left with.
pub enum Conclusion {
    Delivered,
    /// The reply did not reach its end, and the client must be able to tell.
    Broken,
    /// The client has had a 101, and this is the upstream's connection.
    Upgraded(Connection),
}

/// Why there is no reply from the upstream to go on with.
pub enum Stop {
    ClientLeft,
    Failed(Failure),
}

/// A limit that the operator set, and what is said when it passes.
pub type Deadline = (Stamp, &'static str);

pub struct Exchange<'a, R> {
    pub proxy: &'a Proxy,
    pub client: &'a mut R,
    pub observer: Box<dyn Observer>,
    /// `None` once the upstream has answered and wants nothing more.
    pub upload: Option<Box<Upload>>,
    /// Whether the upstream got the request up to its end.
    pub request_was_whole: bool,
    pub version: Version,
    pub is_grpc: bool,
    pub may_upgrade: bool,
    pub wants_body: bool,
    pub start: Stamp,
    /// The request's, until its wait on the way in has been reported.
    pub unreported_arrival: Option<Arrival>,
    pub total: Option<Stamp>,
    pub timer: Timer,
    next_eviction: Option<Stamp>,
}

impl<'a, R: Responder> Exchange<'a, R> {
    pub fn new(proxy: &'a Proxy, client: &'a mut R, request: &Incoming) -> Self {
        let head = &request.head;
        let start = request.arrival.latest;
        let shared = &proxy.shared;
        let mut observer = proxy.tap.observe(&shared.config, head, request.arrival);
        let upload = Upload::new(request.has_body, &shared.budget, &mut *observer);
        Self {
            next_eviction: observer.eviction_interval().map(|interval| start + interval),
            total: shared.config.timeouts.total.map(|limit| start + limit.0),
            unreported_arrival: shared.config.measure.then_some(request.arrival),
            version: head.version,
            is_grpc: head.version == Version::HTTP_2 && is_grpc(&head.headers),
            may_upgrade: headers::wants_upgrade(head),
            wants_body: head.method != Method::HEAD,
            timer: Timer::default(),
            upload: Some(Box::new(upload)),
            request_was_whole: false,
            proxy,
            client,
            observer,
            start,
        }
    }

    pub fn timeouts(&self) -> &'a Timeouts {
        &self.proxy.shared.config.timeouts
    }

    /// Ready once the upstream has the whole request, or wants no more of it.
    pub fn poll_upload(&mut self, cx: &mut Context) -> Poll<()> {
        if let Some(upload) = &mut self.upload {
            self.request_was_whole = ready!(upload.poll_move(self.client, &mut *self.observer, cx));
        }
        Poll::Ready(())
    }

    pub fn poll_client_left(&mut self, cx: &mut Context) -> Poll<()> {
        if self.upload.as_ref().is_some_and(|upload| upload.is_broken()) {
            return Poll::Ready(());
        }
        self.client.poll_left(cx)
    }

    /// Records that the client has left, and lets the upstream have the part of a request that came before its break.
    pub async fn client_left(&mut self) -> Conclusion {
        let was_cut = std::future::poll_fn(|cx| {
            _ = self.poll_upload(cx);
            Poll::Ready(self.upload.as_mut().is_some_and(|upload| upload.cut()))
        });
        let was_cut = was_cut.await;
        self.observer.end(End::ClientLeft, clock::now().into());
        if was_cut {
            _ = tokio::time::timeout(MOMENT, std::future::poll_fn(|cx| self.poll_upload(cx))).await;
        }
        self.upload = None;
        Conclusion::Broken
    }

    /// Runs the chores that are due, and is ready when a limit that the operator set has passed.
    pub fn poll_deadlines(&mut self, phase: Option<Deadline>, cx: &mut Context) -> Poll<Failure> {
        let total = self.total.map(|due| (due, "the request passed its total time limit"));
        let limit = phase.into_iter().chain(total).min();
        loop {
            let due = limit.map(|(due, _)| due).into_iter().chain(self.next_eviction).min();
            let Some(due) = due else { return Poll::Pending };
            ready!(self.timer.poll_until(due, cx));
            if let Some((_, cause)) = limit.filter(|(at, _)| *at == due) {
                return Poll::Ready(Failure::timeout(cause));
            }
            let now = clock::now();
            self.observer.evict(now);
            self.next_eviction = self.observer.eviction_interval().map(|interval| now + interval);
        }
    }
}
