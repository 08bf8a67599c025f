//! The only place that turns facts and instants into latencies, counts and an outcome.
//! It reads no clock and knows no wire format. `docs/metrics.md` defines each figure.

mod bounds;
mod measurement;
mod outcome;
mod pace;
mod record;
mod request;
mod samples;
mod sequence;
mod trace;
mod transcript;

pub use bounds::{ByFigure, Doubt, Figure, Tolerance, millis};
pub use measurement::Measurement;
pub use outcome::{Ending, Outcome};
pub use record::{LOG_VERSION, Record, SequenceRecord, TokenSource, clip};
pub use request::{Meter, Step};
pub use samples::{ChunkSamples, TokenGap};
