//! All requests together: from what the meters find to one finished record for each.
//!
//! # The way of one request, from the meter to the log
//!
//! 1. Its observer, on a forwarding thread, tells a [`Reporter`] how it progresses: it opened, it was
//!    read, a chunk came with these samples, it ended with this measurement. Each of those is an
//!    [`Event`] in that thread's [`Feed`], and is all the work that the thread does about it.
//! 2. The binary's `driver` has a thread and the clock. It empties the feeds every 80 ms, and whenever someone
//!    looks. If the model has a tokenizer, the measurement goes by that first.
//! 3. The [`Pipeline`] keeps a [`Request`] for each. Samples go to the [`Sink`] at once. `explaining`
//!    passes its progress on to `engine`, which works out where its time goes. That work runs on a second
//!    thread, as the jobs of `inference`.
//! 4. Once a request is measured, `recording` makes its record. Its SLO verdicts are decided there, and
//!    so is its id, unless another request has already named it as a culprit. The sink counts it at once.
//! 5. Within a few seconds the explanation is added, and the sink takes the [`Completed`]. In `serve` the
//!    sink is `sinks::Sinks`, which shows it on the live page, and queues it for the log and for OTLP.
//!    `bench` has a sink that adds it to its results.
//!
//! A feed that is full drops chunks, and then new requests, and [`Intake`] counts both. A request whose
//! observer is lost to a panic gets no record.
//!
//! A pipeline reads no clock. The driver tells it the time, and so do the tests.

mod completed;
mod event;
mod explaining;
mod feed;
mod hang;
mod inference;
mod name;
mod origin;
mod recording;
mod request;
mod requests;
mod sink;

pub use completed::Completed;
pub use event::{Asked, Chunks, Description, End, Event, Key, Opening, Progress, Unread};
pub(crate) use feed::Reporter;
pub use feed::{Feed, Intake};
pub use hang::EngineSilence;
pub use name::{TraceLink, UNKNOWN_MODEL};
pub use origin::{Origin, TraceParent};
pub use request::{InFlight, OpenRequest, OpenState, Phase, Request};
pub use requests::{Identity, Pipeline};
pub use sink::Sink;
