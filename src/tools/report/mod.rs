//! Summarises request logs, in memory that does not grow with their length.

mod compare;
mod reader;
mod summary;
mod table;
mod tally;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, ensure};

pub use tally::Tally;

use self::summary::Report;
use crate::config::{Period, Slo};
use crate::record::{Record, TokenSource};

#[derive(clap::Args)]
pub struct Options {
    /// Request logs from `serve` or `bench`, plain or gzipped [default: standard input]
    files: Vec<PathBuf>,
    /// Puts this log beside the others, with the change in each figure
    #[arg(long, value_name = "OTHER")]
    compare: Option<PathBuf>,
    /// Adds a summary for each model
    #[arg(long)]
    by_model: bool,
    /// Keeps requests that started at or after this: a UTC time, a date, or a duration ago
    #[arg(long, value_parser = moment, value_name = "TIME")]
    since: Option<SystemTime>,
    /// Keeps requests that started before this
    #[arg(long, value_parser = moment, value_name = "TIME")]
    until: Option<SystemTime>,
    #[command(flatten)]
    presentation: Presentation,
}

/// The flags that `report` and `bench` share.
#[derive(Clone, Default, clap::Args)]
pub struct Presentation {
    /// Prints the summary as JSON
    #[arg(long)]
    json: bool,
    /// Which token counts to use
    #[arg(long, alias = "token_source", default_value = "best")]
    pub token_source: Counts,
    /// Goodput target for the time to first token
    #[arg(long, alias = "slo_ttft", value_name = "DURATION")]
    slo_ttft: Option<Period>,
    /// Goodput target for the time per output token
    #[arg(long, alias = "slo_tpot", value_name = "DURATION")]
    slo_tpot: Option<Period>,
    /// Goodput target for the longest gap between chunks
    #[arg(long, alias = "slo_max_gap", value_name = "DURATION")]
    slo_max_gap: Option<Period>,
    /// Goodput target for a request's duration
    #[arg(long, alias = "slo_duration", value_name = "DURATION")]
    slo_duration: Option<Period>,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Counts {
    /// The server's, else the tokenizer's, else the number of chunks
    #[default]
    Best,
    /// Only what the server stated
    Server,
}

impl Counts {
    /// Removes the counts that are not wanted, and the figures that rest on them.
    pub fn filter(self, mut record: Record) -> Record {
        let is_unwanted = |source| self == Self::Server && source != Some(TokenSource::Server);
        if is_unwanted(record.input_token_source) {
            (record.input_tokens, record.input_token_source) = (None, None);
        }
        for sequence in
            record.sequences.iter_mut().filter(|sequence| is_unwanted(sequence.token_source))
        {
            (sequence.output_tokens, sequence.token_source, sequence.tpot_ms) = (None, None, None);
            (sequence.bounds_ms.tpot, sequence.withheld.tpot, sequence.tokens_per_chunk) =
                (None, None, None);
        }
        record
    }
}

impl Presentation {
    fn targets(&self) -> Option<Slo> {
        let Self {
            slo_ttft: ttft,
            slo_tpot: tpot,
            slo_max_gap: max_gap,
            slo_duration: duration,
            ..
        } = *self;
        Some(Slo { ttft, tpot, max_gap, duration, ..Slo::default() })
            .filter(|slo| *slo != Slo::default())
    }

    pub fn print(&self, report: &Report) -> Result<()> {
        emit(&if self.json { serde_json::to_string_pretty(report)? } else { table::render(report) })
    }
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let time = humantime::parse_rfc3339_weak(text)
        .or_else(|_| humantime::parse_rfc3339_weak(&format!("{text} 00:00:00")));
    let ago = || SystemTime::now().checked_sub(text.parse::<Period>().ok()?.0);
    time.ok()
        .or_else(ago)
        .ok_or("write a UTC time such as 2026-01-02T03:04:05Z, a date, or a duration such as 15m")
}

pub fn run(options: &Options) -> Result<()> {
    let standard_input = [PathBuf::from("-")];
    ensure!(
        !options.files.is_empty() || !std::io::stdin().is_terminal(),
        "name a request log, or pipe one to standard input"
    );
    let files = if options.files.is_empty() { &standard_input[..] } else { &options.files };
    let report = summarise(files, options)?;
    let Some(other) = &options.compare else { return options.presentation.print(&report) };
    let other = summarise(std::slice::from_ref(other), options)?;
    emit(&match options.presentation.json {
        true => serde_json::to_string_pretty(&compare::json(&report, &other)?)?,
        false => compare::table(&report, &other),
    })
}

fn summarise(files: &[PathBuf], options: &Options) -> Result<Report> {
    let mut tally = Tally::new(&options.presentation, options.by_model);
    (tally.since, tally.until) = (options.since, options.until);
    for file in files {
        tally.skipped_lines += reader::read(file, |record| {
            tally.add(&options.presentation.token_source.filter(record))
        })?;
    }
    Ok(tally.into_report())
}

/// A reader that stops early, as `head` does, is no error.
fn emit(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
