//! What is stored about a request, and the rules that judge it. The proxy writes these, and
//! `report` reads them.

mod cache;
mod costs;
mod explanation;
mod figures;

mod ledger;
mod possible;
mod request;
pub mod slo;
mod time;
mod unmeasured;
mod usage;

pub use cache::{Cache, Miss};
pub use explanation::{ByCause, Cause, PartsSource, ServerTiming, Stall, TtftParts};
pub use figures::{ByFigure, Doubt, Figure, from_millis, millis, to_the_microsecond};

pub use base::Outcome;
pub use costs::{Batch, CostModel, Curve, EngineCosts, PrefillCosts, PromptWork};
pub use ledger::{Delay, EngineWork, Ledger, Part, QueueFor, Unexplained};
pub use request::{LOG_VERSION, Record, SequenceRecord, TokenSource, clip};
pub use time::{Time, unix_millis};
pub use unmeasured::Unmeasured;
pub use usage::Usage;
