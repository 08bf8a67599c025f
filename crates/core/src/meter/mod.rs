//! The only place that turns facts and instants into latencies, counts and an outcome.
//! It reads no clock and knows no wire format. `docs/metrics.md` defines each figure.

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
pub use measurement::{Figures, Measurement};
pub use request::{ChunkSize, Effect, Meter};
pub use samples::{Latency, Sample, Samples};
