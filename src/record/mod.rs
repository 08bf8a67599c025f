//! What is stored about a request, and the rules that judge it. The proxy writes these, and
//! `report` reads them.

mod figures;
mod outcome;
mod request;
pub mod slo;
mod unmeasured;
mod usage;

pub use figures::{ByFigure, Doubt, Figure, Sample, millis};
pub use outcome::Outcome;
pub use request::{LOG_VERSION, Record, SequenceRecord, TokenSource, clip};
pub use unmeasured::Unmeasured;
pub use usage::Usage;
