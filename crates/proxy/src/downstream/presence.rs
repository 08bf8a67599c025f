//! Counts an exchange as open, against the serving limits.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::request;

use crate::failure::Failure;
use crate::worker::Worker;
use base::gauge::Entered;

/// How long a connection that is over the limit, or new during a drain, has to send its request.
pub const BRIEFLY: Duration = Duration::from_secs(1);

pub struct Presence {
    _stream: Entered,
    work: Option<Entered>,
}

impl Presence {
    /// Also returns the limit that the exchange is past, if any.
    pub fn enter(
        worker: &Worker,
        head: &request::Parts,
        is_over_limit: bool,
    ) -> (Self, Option<Failure>) {
        let load = &worker.load;
        let stream = load.streams.enter();
        let refusal = if is_over_limit {
            Some(Failure::TOO_MANY_CONNECTIONS)
        } else if stream.others >= worker.proxy().shared.config.limits.streams {
            load.refused_streams.fetch_add(1, Relaxed);
            Some(Failure::TOO_MANY_STREAMS)
        } else {
            None
        };
        // That call never ends by itself, so a drain must not wait for it.
        let work = (head.uri.path() != "/grpc.health.v1.Health/Watch").then(|| load.work.enter());
        (Self { _stream: stream, work }, refusal)
    }

    /// Whether a drain waits for it.
    pub fn is_work(&self) -> bool {
        self.work.is_some()
    }
}
