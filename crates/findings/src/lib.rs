//! What request records add up to: summaries, rankings, stories and advice. Each is worked out here, once, so that the
//! terminal, the HTML report and the live page cannot disagree. This crate does not know how records were measured, and
//! its memory does not grow with their number.
//!
//! 1. Give each record to a [`Tally`]. It keeps a `summary` of all of them and of each `group`, and a `backdrop` of who
//!    lost what time when, and of each engine's `speed`.
//! 2. [`Tally::into_report`] finishes that into a [`Report`]. `headline` writes its opening sentences, the [`Finding`]s,
//!    and takes the advice in them from [`remedies`].
//! 3. [`tables`] and [`tiles`] lay a report out, for the terminal or for a [`page`]. [`story`] tells one request.
//! 4. On a page, every figure has a [`Link`] to its requests, and [`Notable`] chooses the requests that the page keeps.

mod backdrop;
mod balance;
mod breakdown;
mod breakdown_tables;
mod brief;
mod culprits;
mod distribution;
mod errors;
mod facts;
mod fleet;
mod fleet_findings;
mod group;
mod headline;
mod lane;
pub mod link;
mod merge;
mod notable;
pub mod page;
mod periods;
pub mod remedies;
mod report;
mod speed;
mod spending;
pub mod story;
mod summary;
pub mod tables;
mod tally;
pub mod text;
mod tiles;

pub use backdrop::Period;
pub use brief::Brief;
pub use distribution::{Z_95, band_of};
pub use group::Measure;
pub use lane::{Lane, Open};
pub use link::{Link, Rank};
pub use merge::Merge;
pub use notable::Notable;
pub use periods::Periods;
pub use report::{Finding, Report, Topic};
pub use speed::{SlowEngine, Speeds, typical_costs};
pub use summary::{Interval, Percentiles, Slow, Summary};
pub use tally::Tally;
pub use tiles::{Tile, tiles};
