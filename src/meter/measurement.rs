//! A request that has ended, before a tokenizer has had its say.

use std::time::Duration;

use super::transcript::Transcript;
use super::{Record, SequenceRecord, TokenGap, TokenSource, millis, per_token};

pub struct Closed {
    pub record: SequenceRecord,
    pub last_token_gap: Option<TokenGap>,
    /// First to last chunk, where the sequence qualifies for a time per output token.
    pub decoding: Option<Duration>,
    pub first_arrival_tokens: u64,
    /// The part of the server's count that was never streamed, unless that is unknown.
    pub unstreamed_tokens: Option<u64>,
    pub transcript: Option<Box<Transcript>>,
}

pub struct Measurement {
    record: Record,
    sequences: Vec<Closed>,
}

impl Measurement {
    pub(super) fn new(record: Record, sequences: impl Iterator<Item = Closed>) -> Self {
        Self { record, sequences: sequences.collect() }
    }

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
        self.record.sequences = self.sequences.into_iter().map(Closed::into_record).collect();
        let first_tokens = self.record.sequences.iter().filter_map(|sequence| sequence.ttft_ms);
        self.record.ttft_ms = first_tokens.reduce(f64::min);
        self.record
    }
}

impl Closed {
    fn into_record(self) -> SequenceRecord {
        SequenceRecord { tpot_ms: self.time_per_output_token().map(millis), ..self.record }
    }

    fn time_per_output_token(&self) -> Option<Duration> {
        let is_billed = self.record.token_source? == TokenSource::Server;
        let unstreamed = if is_billed { self.unstreamed_tokens? } else { 0 };
        let streamed = self.record.output_tokens?.checked_sub(unstreamed)?;
        per_token(self.decoding?, streamed.checked_sub(self.first_arrival_tokens)?)
    }
}
