//! A request that has ended, before a tokenizer has had its say.

use super::bounds::Tolerance;
use super::pace::{self, Bill, Reasoning};
use super::samples::TokenGap;
use super::trace::Trace;
use super::transcript::Transcript;
use crate::record::{Doubt, millis};
use crate::record::{Record, SequenceRecord, TokenSource};

pub struct Closed {
    pub record: SequenceRecord,
    pub last_token_gap: Option<TokenGap>,
    /// Present if the sequence qualifies for a time per output token.
    pub trace: Option<Trace>,
    pub reasoning: Reasoning,
    pub transcript: Option<Box<Transcript>>,
}

pub struct Measurement {
    pub(super) record: Record,
    pub(super) sequences: Vec<Closed>,
    pub(super) longest_stop: u32,
    pub(super) tolerance: Tolerance,
}

impl Measurement {
    /// The record so far, without its sequences.
    pub fn record(&mut self) -> &mut Record {
        &mut self.record
    }

    /// The inter-token samples of each sequence's last arrival.
    pub fn last_token_gaps(&self) -> impl Iterator<Item = TokenGap> {
        self.sequences.iter().filter_map(|sequence| sequence.last_token_gap)
    }

    /// Counts each sequence's whole text, once.
    pub fn tokenize(&mut self, count: impl Fn(&str) -> Option<u64>) {
        for Closed { record, transcript, .. } in &mut self.sequences {
            let Some(transcript) = transcript.take().filter(|t| !t.text().is_empty()) else {
                continue;
            };
            record.tokenizer_tokens = count(&String::from_utf8_lossy(transcript.text()));
            if record.tokenizer_tokens.is_some() && record.token_source != Some(TokenSource::Server)
            {
                record.output_tokens = record.tokenizer_tokens;
                record.token_source = Some(TokenSource::Tokenizer);
            }
        }
    }

    pub fn into_record(mut self) -> Record {
        let paced = |closed: Closed| closed.into_record(self.longest_stop, self.tolerance);
        self.record.sequences = self.sequences.into_iter().map(paced).collect();
        let first_tokens = self.record.sequences.iter().filter_map(|sequence| sequence.ttft_ms);
        self.record.ttft_ms = first_tokens.reduce(f64::min);
        self.record
    }
}

impl Closed {
    fn into_record(self, longest_stop: u32, tolerance: Tolerance) -> SequenceRecord {
        let mut record = self.record;
        let bill = match record.token_source.zip(record.output_tokens) {
            Some((TokenSource::Server, tokens)) => {
                Bill::Server { tokens, reasoning: self.reasoning }
            }
            Some((TokenSource::Tokenizer, tokens)) => Bill::Text(tokens),
            _ => Bill::Unknown,
        };
        let Some(pace) = self.trace.and_then(|trace| pace::pace(&trace, bill, longest_stop)) else {
            return record;
        };
        record.bounds_ms.tpot = Some(pace.bounds.as_millis());
        record.tpot_ms = tolerance.admit(pace.bounds).map(millis);
        if record.tpot_ms.is_none() {
            record.withheld.tpot = Some(Doubt::UnplacedTokens);
        } else if !matches!(bill, Bill::Unknown) {
            record.tokens_per_chunk = Some((pace.tokens_per_chunk * 100.0).round() / 100.0);
        }
        record
    }
}
