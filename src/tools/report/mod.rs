//! Summarises request logs, in memory that does not grow with their length.

mod command;
pub mod compare;
mod culprits;
mod distribution;
mod group;
mod incident;
pub mod moment;
mod presentation;
pub mod reader;
mod selection;
mod story;
mod summary;
pub mod table;
mod tally;
pub mod text;

pub use command::{Options, run};
pub use distribution::{Distribution, Z_95};
pub use incident::Incident;
pub use presentation::{Counts, Presentation};
pub use summary::{Percentiles, Report, Summary};
pub use tally::Tally;
