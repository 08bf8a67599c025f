//! The commands beside `serve`.

pub mod bench;
pub mod demo;
mod flags;
mod import;
mod input;
pub mod log;
mod moment;
mod output;
pub mod plan;
pub mod ppl;
pub mod report;
pub mod simulate;
mod traffic;
