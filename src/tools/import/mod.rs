//! Turns a benchmark's saved results into records, with ledgers.
//!
//! `vllm` and `aiperf` read the times of each request's chunks. `explain` plays those through the same explainer
//! that `serve` uses, in virtual time. `import`, `report` and `plan` take such files by way of [`records`].

mod aiperf;
mod explain;
mod vllm;

use std::io::{BufRead, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::tools::input;
use record::{Outcome, Record, Usage};

/// So much of a file's start shows its format.
const TELLING_BYTES: u64 = 1 << 20;
/// About a year. A larger time is damage, and would overflow a timestamp.
const LONGEST_MS: f64 = 3e10;

#[derive(Clone, Copy)]
pub enum Format {
    Vllm,
    Aiperf,
    AiperfSummary,
}

/// One request of a benchmark. Times are milliseconds.
struct Timed {
    id: Option<String>,
    model: Option<String>,
    /// Since 1970.
    start: f64,
    /// From its start. Empty if it was not streamed, or failed before any output.
    chunks: Vec<f64>,
    /// It may have had chunks that the benchmark did not save.
    lacks_chunks: bool,
    /// It loaded the engine, but is no part of the benchmark's result.
    is_warm_up: bool,
    duration: Option<f64>,
    usage: Usage,
    outcome: Outcome,
    status: Option<u16>,
}

impl Timed {
    fn chunks(first: Option<f64>, gaps: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut gaps = gaps.into_iter();
        std::iter::successors(first, |at| Some(at + gaps.next()?)).collect()
    }

    fn check(&self) -> Result<()> {
        let is_time = |ms: &f64| (0.0..LONGEST_MS).contains(ms);
        ensure!((0.0..100.0 * LONGEST_MS).contains(&self.start), "its start is not a time");
        ensure!(
            self.chunks.is_sorted() && self.chunks.iter().chain(&self.duration).all(is_time),
            "it has a latency that is negative or impossibly long"
        );
        // No engine makes a hundred tokens in a millisecond.
        let most = 1000.0 + 100.0 * self.duration.unwrap_or(0.0);
        ensure!(
            f64::from(self.usage.output_tokens.unwrap_or(0)) <= most,
            "it has more output tokens than its time allows"
        );
        Ok(())
    }
}

/// What an HTTP status means, or else the client's `error`, or whether the request had begun its reply.
fn failure(status: Option<u16>, error: &str, has_output: bool) -> Outcome {
    match status {
        Some(429 | 503) => Outcome::Overloaded,
        Some(400..500) => Outcome::Rejected,
        None if error.contains("Cannot connect") || error.contains("ConnectorError") => {
            Outcome::Unreachable
        }
        None if error.contains("TimeoutError") => Outcome::Timeout,
        _ if has_output => Outcome::Truncated,
        _ => Outcome::UpstreamError,
    }
}

/// Opens a file, and says which benchmark wrote it, if one did.
pub fn open(path: &Path) -> Result<(Box<dyn BufRead>, Option<Format>)> {
    let (mut input, mut start) = (input::open(path)?, Vec::new());
    // An error comes again when the file is read on, and the reader then knows the line.
    _ = input.by_ref().take(TELLING_BYTES).read_to_end(&mut start);
    let format = format_of(&String::from_utf8_lossy(&start));
    Ok((Box::new(Cursor::new(start).chain(input)), format))
}

/// Goes by the keys in the `start` of a file.
pub fn format_of(start: &str) -> Option<Format> {
    let has_key = |key: &&str| start.contains(&format!("\"{key}\":"));
    match () {
        () if ["protocol", "outcome"].iter().all(has_key) => None,
        () if has_key(&"request_start_ns") => Some(Format::Aiperf),
        () if has_key(&"aiperf_version") => Some(Format::AiperfSummary),
        () => ["start_times", "ttfts", "input_lens", "num_prompts"]
            .iter()
            .any(has_key)
            .then_some(Format::Vllm),
    }
}

/// In the order of their ends, as in a log.
pub fn records(input: impl BufRead, format: Format, name: &str) -> Result<Vec<Record>> {
    let read = || {
        let requests = match format {
            Format::Vllm => vllm::read(input)?,
            Format::Aiperf => aiperf::read(input, name)?,
            Format::AiperfSummary => {
                bail!("it is AIPerf's summary; the requests are in profile_export.jsonl beside it")
            }
        };
        ensure!(requests.iter().any(|it| !it.is_warm_up), "it holds no request");
        Ok(explain::records(&requests))
    };
    read().with_context(|| format!("cannot import {name}"))
}
