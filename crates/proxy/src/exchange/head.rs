//! Gets a request to the upstream, never twice if the server may have begun it, and waits for the
//! reply's head.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Response, request};

use super::responder::Responder;
use super::state::{Exchange, Stop};
use crate::headers;
use crate::runtime::clock;
use crate::timer::Timer;
use crate::upstream::{Continued, Link, SendError};

/// Each further attempt follows a refusal that proves the request unprocessed.
const MOST_ATTEMPTS: usize = 4;
/// How long an upstream has to answer `Expect: 100-continue`. curl waits as long.
const CONTINUE_WAIT: Duration = Duration::from_secs(1);

/// Passes on the upstream's `100 Continue`.
#[derive(Default)]
struct Expectation {
    continued: Continued,
    is_answered: bool,
    timer: Timer,
}

impl<R: Responder> Exchange<'_, R> {
    pub async fn await_reply(
        &mut self,
        mut head: request::Parts,
        has_body: bool,
    ) -> Result<Response<Link>, Stop> {
        let shared = &self.proxy.shared;
        let may_retry =
            self.proxy.upstream(self.is_grpc).may_refuse_unprocessed(&head, self.is_grpc);
        let mut expectation = headers::expects_continue(&head).then(Expectation::default);
        if let Some(upload) = &mut self.upload {
            upload.awaits_continue = has_body && expectation.is_some();
        }
        let mut attempts = 0;
        loop {
            attempts += 1;
            let spare = (may_retry && attempts < MOST_ATTEMPTS).then(|| head.clone());
            if let Some(upload) = self.upload.as_mut().filter(|_| spare.is_some()) {
                upload.outflow.keep_for_replay(shared.config.limits.replay.bytes(), &shared.budget);
            }
            let error = match self.attempt(head, has_body, &mut expectation).await? {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let is_rewound = self.upload.as_mut().is_some_and(|upload| upload.outflow.rewind());
            head = spare
                .filter(|_| error.is_unprocessed && is_rewound)
                .ok_or(Stop::Failed(error.failure))?;
        }
    }

    async fn attempt(
        &mut self,
        head: request::Parts,
        has_body: bool,
        expectation: &mut Option<Expectation>,
    ) -> Result<Result<Response<Link>, SendError>, Stop> {
        let upstream = self.proxy.upstream(self.is_grpc);
        let line = self.beside_upload(upstream.connect(&head, self.is_grpc), expectation).await?;
        let continued = expectation.as_ref().map(|expectation| expectation.continued.clone());
        let is_measured = self.observer.wants_exact_arrival();
        let sent =
            line.and_then(|line| upstream.send(line, head, has_body, continued, is_measured));
        let (sink, reply) = match sent {
            Ok(sent) => sent,
            Err(error) => return Ok(Err(error)),
        };
        let now = clock::now();
        self.observer.sent_upstream(now);
        if let Some(arrival) = self.unreported_arrival.take() {
            let delay = now.after(arrival.latest) + arrival.width() / 2;
            self.proxy.tap.request_forwarded(delay);
        }
        if let Some(upload) = &mut self.upload {
            upload.outflow.attach(sink);
        }
        self.beside_upload(reply, expectation).await
    }

    /// Waits for `step`, unless the client leaves or a time limit passes first.
    async fn beside_upload<T>(
        &mut self,
        step: impl Future<Output = T>,
        expectation: &mut Option<Expectation>,
    ) -> Result<T, Stop> {
        let mut step = pin!(step);
        let limit = self.timeouts().response_head;
        let due =
            limit.map(|limit| (self.start + limit.0, "the upstream sent no response head in time"));
        poll_fn(|cx| {
            _ = self.poll_upload(cx);
            // Checked first, so that a request is not sent on for a client that has already gone.
            if self.poll_client_left(cx).is_ready() {
                return Poll::Ready(Err(Stop::ClientLeft));
            }
            let output = step.as_mut().poll(cx);
            if let Some(expectation) = expectation {
                self.answer(expectation, cx);
            }
            match output {
                Poll::Ready(output) => Poll::Ready(Ok(output)),
                Poll::Pending => {
                    self.observer.catch_up();
                    self.poll_deadlines(due, cx).map(|failure| Err(Stop::Failed(failure)))
                }
            }
        })
        .await
    }

    fn answer(&mut self, expectation: &mut Expectation, cx: &mut Context) {
        let Some(upload) = self.upload.as_mut().filter(|_| !expectation.is_answered) else {
            return;
        };
        expectation.is_answered = expectation.continued.has_come()
            || (upload.awaits_continue
                && expectation.timer.poll_until(self.start + CONTINUE_WAIT, cx).is_ready());
        if expectation.is_answered {
            upload.awaits_continue = false;
            self.client.send_continue();
        }
    }
}
