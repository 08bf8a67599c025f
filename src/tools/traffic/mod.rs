//! Recorded traffic, for `bench --replay` to send and for `plan` to simulate: our own log or a public trace, as
//! chains of turns whose prompts share what the originals shared.

mod chains;
mod json;
mod prompts;
mod rows;
mod table;
mod weka;
mod words;

pub use chains::{Chain, Chains, Turn};
pub use prompts::{Piece, Text, hash};
pub use rows::{Row, Unit, rows};
pub use words::Writer;

/// The output limit of a request that gives no hint of one.
pub const DEFAULT_TOKENS: u32 = 128;
pub const MOST_SEQUENCES: u32 = 1024;
