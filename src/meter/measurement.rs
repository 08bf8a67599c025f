//! A request that has ended, before a tokenizer has had its say.

use std::time::Duration;

use super::bounds::{Bounds, Tolerance};
use super::pace::{self, Bill, Reasoning};
use super::samples::ChunkSamples;
use super::trace::Trace;
use super::transcript::Transcript;
use crate::record::{Doubt, from_millis, millis};
use crate::record::{Record, SequenceRecord, TokenSource};

pub struct Closed {
    pub record: SequenceRecord,
    pub last_samples: ChunkSamples,
    /// Present if the sequence qualifies for a time per output token.
    pub trace: Option<Trace>,
    pub reasoning: Reasoning,
    /// The most that its first chunk took.
    pub wait: Duration,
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
    pub fn last_samples(&self) -> impl Iterator<Item = ChunkSamples> {
        self.sequences.iter().map(|sequence| sequence.last_samples)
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
        // With several sequences, the engine's time is not any one's.
        let stated = self.record.server_timing.filter(|_| self.sequences.len() == 1);
        let decoding = stated.and_then(|stated| stated.decode_ms).map(from_millis);
        let paced =
            |closed: Closed| closed.into_record(self.longest_stop, decoding, self.tolerance);
        self.record.sequences = self.sequences.into_iter().map(paced).collect();
        let soonest =
            |sequence: &&SequenceRecord| sequence.bounds_ms.ttft.map_or(f64::MAX, |[low, _]| low);
        let first = self.record.sequences.iter().min_by(|a, b| soonest(a).total_cmp(&soonest(b)));
        self.record.ttft_ms = first.and_then(|sequence| sequence.ttft_ms);
        self.record
    }
}

impl Closed {
    fn into_record(
        self,
        longest_stop: u32,
        decoding: Option<Duration>,
        tolerance: Tolerance,
    ) -> SequenceRecord {
        let mut record = self.record;
        let bill = match record.token_source.zip(record.output_tokens) {
            Some((TokenSource::Server, tokens)) => {
                Bill::Server { tokens, reasoning: self.reasoning }
            }
            Some((TokenSource::Tokenizer, tokens)) => Bill::Text(tokens),
            _ => Bill::Unknown,
        };
        let Some(trace) = &self.trace else { return record };
        let Some(pace) = pace::pace(trace, bill, longest_stop) else {
            record.bounds_ms.tpot = pace::of_one_late_read(trace).map(Bounds::as_millis);
            record.withheld.tpot = record.bounds_ms.tpot.map(|_| Doubt::LateRead);
            return record;
        };
        let pace = match (pace.allowing_for_a_rush(self.wait, tolerance), decoding, bill) {
            (pace, Some(decoding), Bill::Server { tokens, .. }) => {
                pace.beside_stated(decoding, tokens)
            }
            (pace, ..) => pace,
        };
        let bounds = pace.with_late_reads();
        record.bounds_ms.tpot = Some(bounds.as_millis());
        if !tolerance.admits(pace.bounds) {
            record.withheld.tpot = Some(Doubt::UnplacedTokens);
        } else if !tolerance.admits_late(bounds) {
            record.withheld.tpot = Some(Doubt::LateRead);
        } else {
            // The slow end of the bounds, so that the server never looks faster than it may be.
            record.tpot_ms = Some(millis(pace.bounds.high));
            let size = (pace.tokens_per_chunk * 100.0).round() / 100.0;
            record.tokens_per_chunk = Some(size).filter(|_| !matches!(bill, Bill::Unknown));
        }
        record
    }
}
