//! The only place that turns facts and instants into latencies, counts and an outcome.
//! It reads no clock and knows no wire format. `docs/metrics.md` defines each figure.
//!
//! A [`Meter`] follows one request, and has a `sequence` for each of its outputs. TTFT stops in `Sequence::chunk`, at
//! the first event with output. From then on `gaps` times the chunks for the histograms, and `trace` keeps what `pace`
//! needs to work out TPOT once the token count is known.

mod bounds;
mod ending;
mod gaps;
mod measurement;
mod pace;
mod request;
mod samples;
mod sequence;
mod trace;
mod transcript;

pub use bounds::{Bounds, Tolerance};
pub use ending::Ending;
pub use measurement::Measurement;
pub(crate) use request::ChunkSize;
pub use request::{Effect, Meter};
pub use samples::{Latency, Sample, Samples};
