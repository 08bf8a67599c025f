//! Recorded traffic, for `bench --replay` to send and for `plan` to simulate: our own log or a public trace, as
//! chains of turns whose prompts share what the originals shared.

mod chains;
mod formats;
mod json;
mod prompts;
mod rows;
mod table;
mod text;
mod weka;
mod words;

pub use chains::{Chain, Chains, RecordedTurn};
pub use formats::rows;
pub use rows::{Row, Unit};
pub use text::{Passage, Text};
pub use words::Writer;

/// The output limit of a request that gives no hint of one.
pub const DEFAULT_TOKENS: u32 = 128;
pub const MOST_SEQUENCES: u32 = 1024;
