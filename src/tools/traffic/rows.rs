//! One request of recorded traffic, whatever format it was read from.

use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};

use super::text::Passage;
use record::{LOG_VERSION, Outcome, Record, SequenceRecord, Time, TokenSource, Usage};

/// Beyond any model's context. A larger count is a slip, and would take all our memory.
pub const MOST_TOKENS: u32 = 20_000_000;

#[derive(Clone)]
pub struct Row {
    /// For a trace, a record with little but a start and lengths.
    pub record: Record,
    /// The start of its prompt, where the trace numbers that.
    pub blocks: Vec<Passage>,
    /// Since the reply to its session's last turn, where the trace states that.
    pub pause: Option<Duration>,
    /// It holds only what its turn adds to the conversation.
    pub is_addition: bool,
}

impl Row {
    pub fn logged(record: Record) -> Self {
        Self { record, blocks: Vec::new(), pause: None, is_addition: false }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Unit {
    Seconds,
    Milliseconds,
}

pub type Rows = Box<dyn Iterator<Item = Result<Row>>>;

/// Data frames write whole numbers as `12.0`.
pub fn count(cell: &str) -> Result<u32> {
    cell.trim_end_matches(".0").parse().map_err(|_| anyhow!("{cell:?} is not a count of tokens"))
}

pub fn after_epoch(seconds: f64) -> Option<SystemTime> {
    (0.0..2e11)
        .contains(&seconds)
        .then(|| SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds))
}

pub fn traced(start: SystemTime, input: u32, output: u32) -> Result<Row> {
    ensure!(
        input.max(output) <= MOST_TOKENS,
        "{} tokens are more than any model takes",
        input.max(output)
    );
    ensure!(start >= SystemTime::UNIX_EPOCH, "its time is before 1970");
    let source = Some(TokenSource::Server);
    let record = Record {
        v: LOG_VERSION,
        start: Time(start),
        stream: true,
        // That is how BurstGPT marks a failed request.
        outcome: if output == 0 { Outcome::Rejected } else { Outcome::Ok },
        usage: Some(Usage::of(Some(input), Some(output))),
        input_tokens: Some(input),
        input_token_source: source,
        sequences_requested: 1,
        sequences: vec![SequenceRecord {
            output_tokens: Some(output.into()),
            token_source: source,
            ..SequenceRecord::default()
        }],
        ..Record::default()
    };
    Ok(Row::logged(record))
}
