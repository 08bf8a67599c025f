//! A request that has ended. A tokenizer may still count its text, and its figures are then worked out.

use super::bounds::{Bounds, Tolerance};
use super::pace::{self, Count, Pace, Reasoning};
use super::samples::Samples;
use super::trace::Trace;
use super::transcript::Transcript;
use base::time::Span;
use record::{Doubt, Record, SequenceRecord, TokenSource, from_millis, millis};

pub struct Closed {
    pub record: SequenceRecord,
    pub last_samples: Samples,
    /// Present if the sequence qualifies for a time per output token.
    pub trace: Option<Trace>,
    pub reasoning: Reasoning,
    /// The most that its first chunk took.
    pub wait: Span,
    pub transcript: Option<Box<Transcript>>,
}

pub struct Measurement {
    /// The part of its record that the meter fills in, so far without the sequences.
    pub figures: Record,
    /// Zero if it is not known.
    pub(super) duration: Span,
    pub(super) sequences: Vec<Closed>,
    pub(super) longest_stop: u32,
    pub(super) tolerance: Tolerance,
}

impl Measurement {
    /// The gap samples of each sequence's last arrival.
    pub fn last_samples(&self) -> impl Iterator<Item = &Samples> {
        self.sequences.iter().map(|sequence| &sequence.last_samples)
    }

    /// Counts each sequence's whole text, once.
    pub fn tokenize(&mut self, mut count: impl FnMut(&str) -> Option<u64>) {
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

    pub fn into_figures(mut self) -> Record {
        // With several sequences, the engine's time is not any one's.
        let stated = self.figures.server_timing.filter(|_| self.sequences.len() == 1);
        let decoding = stated.and_then(|stated| stated.decode_ms).map(|ms| from_millis(ms).into());
        let paced = |closed: Closed| {
            closed.into_record(self.longest_stop, decoding, self.duration, self.tolerance)
        };
        self.figures.sequences = self.sequences.into_iter().map(paced).collect();
        self.figures
    }
}

impl Closed {
    fn into_record(
        self,
        longest_stop: u32,
        decoding: Option<Span>,
        duration: Span,
        tolerance: Tolerance,
    ) -> SequenceRecord {
        let mut record = self.record;
        let count = match record.token_source.zip(record.output_tokens) {
            Some((TokenSource::Server, tokens)) => {
                Count::Server { tokens, reasoning: self.reasoning }
            }
            Some((TokenSource::Tokenizer, tokens)) => Count::Text(tokens),
            _ => Count::Unknown,
        };
        let Some(trace) = &self.trace else { return record };
        let Some(pace) = pace::pace(trace, count, longest_stop) else {
            record.bounds_ms.tpot = pace::of_one_late_read(trace).map(Bounds::as_millis);
            record.withheld.tpot = record.bounds_ms.tpot.map(|_| Doubt::LateRead);
            return record;
        };
        let pace = match (pace.allowing_for_a_rush(self.wait, tolerance), decoding, count) {
            (pace, Some(decoding), Count::Server { tokens, .. }) => {
                pace.beside_stated(decoding, tokens)
            }
            (pace, ..) => pace,
        };
        // Each kind of doubt widens the bounds by itself, and together they could make them longer than the request.
        let pace = Pace { bounds: pace.bounds.at_most(duration), ..pace };
        let bounds = pace.with_late_reads().at_most(duration);
        record.bounds_ms.tpot = Some(bounds.as_millis());
        if !tolerance.admits(pace.bounds) {
            record.withheld.tpot = Some(Doubt::UnplacedTokens);
        } else if !tolerance.admits_late(bounds) {
            record.withheld.tpot = Some(Doubt::LateRead);
        } else {
            // The slow end of the bounds, so that the server never looks faster than it may be.
            record.tpot_ms = Some(millis(pace.bounds.high));
            let size = (pace.tokens_per_chunk * 100.0).round() / 100.0;
            record.tokens_per_chunk = Some(size).filter(|_| !matches!(count, Count::Unknown));
        }
        record
    }
}
