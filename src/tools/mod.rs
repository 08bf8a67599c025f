//! The commands beside `serve` and `watch`.

pub mod bench;
pub mod demo;
pub mod flags;
mod import;
pub mod input;
pub mod log;
mod moment;
pub mod output;
pub mod plan;
pub mod ppl;
pub mod report;
pub mod simulate;
mod traffic;
