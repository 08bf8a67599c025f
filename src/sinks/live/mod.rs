//! The live page's data.

mod overview;
mod recent;
mod slowest;
mod timeline;

pub use overview::{History, Overview};
pub use recent::Recent;
pub use slowest::{SlowRow, Slowest};
pub use timeline::Timeline;
