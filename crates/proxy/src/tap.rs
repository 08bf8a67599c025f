//! How the proxy lends traffic to whoever measures it. Nothing that these traits return can change that traffic.

use std::sync::Arc;
use std::time::Duration;

use base::Outcome;
use base::config::Config;
use base::time::{Arrival, Span, Stamp};
use http::{HeaderMap, StatusCode, request};

/// One forwarding thread's way to the measuring side.
pub trait Tap {
    /// A request's head has arrived. It is served under this `config` until it ends.
    fn observe(
        &self,
        config: &Arc<Config>,
        head: &request::Parts,
        arrival: Arrival,
    ) -> Box<dyn Observer>;

    /// A request was handed to the upstream so long after its arrival.
    fn request_forwarded(&self, delay: Span);

    /// So many `pieces` of a reply, which arrived together, were handed to the client `at` this instant.
    fn reply_forwarded(&self, arrival: Arrival, at: Stamp, pieces: u32);
}

/// Why an exchange ended, unless that was the end of its reply's body.
#[derive(Clone, Copy)]
pub enum End {
    /// The reply was a 101, and the connection is now a tunnel.
    Upgraded,
    ClientLeft,
    /// With a cause in our own fixed words, since a server's message can quote the prompt.
    Failed(Outcome, &'static str),
}

/// Sees one request and its reply. It only keeps the bytes that it is lent, and reads them in `catch_up`, so that
/// forwarding them comes first.
pub trait Observer {
    fn request_data(&mut self, bytes: &[u8], at: Arrival);
    fn request_end(&mut self);
    /// The request's head was handed to a connection to the upstream.
    fn sent_upstream(&mut self, at: Stamp);
    fn reply_head(&mut self, status: StatusCode, headers: &HeaderMap, at: Arrival);
    /// The reply's next bytes are about to be read.
    fn expect_data(&self);
    fn reply_data(&mut self, bytes: &[u8], at: Arrival);
    fn reply_end(&mut self, trailers: Option<&HeaderMap>, at: Arrival);
    /// The bytes so far have been handed on.
    fn catch_up(&mut self);
    /// We replied in the upstream's place.
    fn answered_locally(&mut self, status: StatusCode, grpc_status: Option<u32>);
    /// While this holds, the client and not the upstream sets the pace of the reply.
    fn set_backpressure(&mut self, holds: bool);
    /// Whether the exact arrival of what comes next is worth extra system calls.
    fn wants_exact_arrival(&mut self) -> bool;
    /// How often `evict` should be called, on a stream whose requests may never say that they ended.
    fn eviction_interval(&self) -> Option<Duration>;
    fn evict(&mut self, now: Stamp);
    /// Only the first call counts.
    fn end(&mut self, end: End, at: Arrival);
}
