//! What records add up to: summaries, rankings, stories and advice. Each is worked out here, once, so that the
//! terminal, the HTML report and the live page cannot disagree. Memory does not grow with the number of records.

mod backdrop;
mod culprits;
mod distribution;
mod facts;
mod group;
mod headline;
mod lane;
pub mod page;
mod periods;
pub mod remedies;
mod speed;
mod spending;
pub mod story;
mod summary;
pub mod tables;
mod tally;
pub mod text;
mod tiles;

pub use backdrop::Period;
pub use distribution::{Distribution, Z_95};
pub use headline::{Finding, Topic};
pub use lane::Lane;
pub use periods::{Merge, Periods};
pub use speed::{SpeedChange, typical_costs};
pub use spending::Spending;
pub use summary::{Brief, Interval, Percentiles, Report, Slow, Summary};
pub use tally::Tally;
pub use tiles::{Tile, tiles};
