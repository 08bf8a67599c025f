//! The commands beside `serve`.

pub mod bench;
pub mod demo;
mod input;
mod output;
pub mod ppl;
pub mod report;
pub mod simulate;
pub mod traffic;
