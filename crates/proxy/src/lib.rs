//! A transparent proxy for HTTP/1, HTTP/2 and gRPC that knows when each byte arrived. It forwards requests and replies,
//! and lends their bytes to a [`Tap`]. It knows nothing of LLMs. [`net`] has the sockets and their kernel stamps, and
//! [`runtime`] the clock and the threads.
//!
//! # The way of one request
//!
//! 1. `downstream::serve` takes an accepted connection, and learns its HTTP version from its first
//!    bytes. `downstream::http1` has hyper parse one request at a time. `downstream::http2` drives
//!    h2, and starts a task for each stream. Either wraps the client's end in a `Responder`.
//! 2. `exchange::run` takes over. One task owns both directions and the observer from here on.
//! 3. `exchange::head` asks `upstream` for a connection, new or pooled, sends the request's head as
//!    `headers` rewrote it, and waits for the reply's. Meanwhile `exchange::upload` moves the
//!    request's body. What the server provably did not take is sent again.
//! 4. The responder writes the reply's head. On HTTP/1 hyper is then put away on both sides, with
//!    all its buffers. That works because `lent` only lends hyper the connection: a `HeadReader` stops its
//!    reads at the head's end, and it is given an empty body to write.
//! 5. `exchange::download` relays the reply's body. Each read is cut into pieces (`body::Http1Body`
//!    follows the chunks), and each piece is lent to the observer and pushed to a `body::Outflow`.
//!    That hands it to the client's `body::Sink`, or queues it while the client is behind. A full
//!    queue stops the reads.
//! 6. When the body has ended or broken, the upstream's connection is pooled or closed, and the
//!    client gets what is queued. If no reply came, a `failure::Failure` is sent in its place.
//! 7. `run` returns a `Conclusion`, by which an HTTP/1 connection takes its next request, closes,
//!    or after a 101 becomes a tunnel.
//!
//! # Rules of a turn
//!
//! Each turn moves the upload, asks the responder whether the client has left, reads the upstream,
//! and checks the time limits. The client comes before the upstream so that, if both have news,
//! the request counts as cancelled.
//!
//! A `poll_` function that is pending has registered the task's waker, now or in an earlier turn,
//! unless it was told that there is no room: then the wake comes from the sink that is full. A body
//! moves at most `TURN_BYTES` in one turn, and then lets other tasks run.

mod body;
mod downstream;
mod drain;
mod exchange;
mod failure;
mod headers;
mod http2_io;
mod lent;
mod limits;
mod load;
pub mod net;
pub mod runtime;
mod tap;
mod timer;
mod upstream;
mod worker;

pub use body::ChunkTracker;
pub use downstream::serve;
pub use drain::Stage;
pub use exchange::originate;
pub use load::Load;
pub use tap::{End, Observer, Tap};
pub use worker::{Proxy, Shared, Worker};
