//! The request log's format: one [`Record`] for each request, and the rules that judge it.
//!
//! The measuring core fills a record in, the binary writes it as a line of JSON, and `report` and `plan` read it back.
//! Logs of every release must keep opening, so add keys with defaults, and change none. [`slo`] says whether a record
//! met its targets, and [`CostModel`] is the formula for an engine's step.

mod cache;
mod costs;
mod explanation;
mod figures;

mod hop;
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
pub use hop::{Hop, Role};
pub use ledger::{Delay, EngineWork, Ledger, Part, QueueFor, Unexplained};
pub use request::{LOCAL_SESSION, LOG_VERSION, Record, SequenceRecord, TokenSource, clip};
pub use time::{Time, unix_millis};
pub use unmeasured::Unmeasured;
pub use usage::Usage;
