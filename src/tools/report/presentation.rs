//! The flags that `report` and `bench` share, and the printing that they govern.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use base::config::{Period, Slo};
use record::{Record, TokenSource};

#[derive(Clone, Default, clap::Args)]
pub struct Presentation {
    /// Prints the summary as JSON
    #[arg(long)]
    pub json: bool,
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
    pub fn targets(&self) -> Option<Slo> {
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

    pub fn target_flags(&self) -> Vec<String> {
        let targets = [
            ("ttft", self.slo_ttft),
            ("tpot", self.slo_tpot),
            ("max-gap", self.slo_max_gap),
            ("duration", self.slo_duration),
        ];
        targets
            .into_iter()
            .filter_map(|(name, target)| {
                Some(format!("--slo-{name} {}ms", record::millis(target?.0)))
            })
            .collect()
    }

    /// Prints whichever form was asked for. A reader that stops early, as `head` does, is no error.
    pub fn print(&self, json: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        self.print_beside(None, json, text)
    }

    /// The same for a command that writes a request `log`. If that goes to standard output, this goes to standard error.
    pub fn print_beside(
        &self,
        log: Option<&Path>,
        json: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(json)? } else { text() };
        let out: &mut dyn Write =
            if log.is_some_and(|log| log == "-") { &mut io::stderr() } else { &mut io::stdout() };
        match writeln!(out, "{}", text.trim_end()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}
