//! The timing and counts of one output of a request.

use std::time::Duration;

use super::measurement::Closed;
use super::transcript::Transcript;
use super::{SequenceRecord, TokenSource, millis, per_token};
use crate::clock::Stamp;
use crate::dialect::{Kind, Tokens, Usage};

/// What one chunk adds to the histograms.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChunkSamples {
    pub first_token: Option<Duration>,
    pub first_answer: Option<Duration>,
    pub gap: Option<Duration>,
    /// Belongs to the previous arrival, whose size is known only once a later one begins.
    pub token_gap: Option<TokenGap>,
}

/// `tokens` samples of `each`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenGap {
    pub each: Duration,
    pub tokens: u64,
    pub source: TokenSource,
}

#[derive(Clone, Copy)]
pub struct Chunk {
    kind: Kind,
    /// Its new tokens, where the server states them.
    stated: Option<u64>,
}

/// The chunks that share one stamp.
#[derive(Clone, Copy)]
struct Arrival {
    at: Stamp,
    tokens: u64,
    all_stated: bool,
}

/// What a sequence needs to know of its request in order to close.
pub struct Whole {
    pub start: Stamp,
    /// Empty unless the request's usage is this sequence's alone.
    pub usage: Usage,
    pub bills_reasoning: bool,
    pub succeeded: bool,
    /// The request's end, unless its times cannot be trusted.
    pub timed_until: Option<Stamp>,
    pub is_followed: bool,
}

#[derive(Default)]
pub struct Sequence {
    index: u32,
    chunks: u64,
    summary_chunks: u64,
    streamed_reasoning: bool,
    /// Tokens so far, with one for each chunk whose size was not stated.
    tokens: u64,
    has_unstated: bool,
    pub counts_prompt: bool,
    pub final_tokens: Option<u32>,
    first_arrival: Option<Arrival>,
    latest_arrival: Option<Arrival>,
    /// The last arrival before the latest that brought any tokens.
    previous_arrival: Option<Stamp>,
    first_answer: Option<Stamp>,
    max_gap: Option<Duration>,
    finished: Option<(Stamp, Option<String>)>,
    pub transcript: Option<Box<Transcript>>,
}

impl Sequence {
    pub fn new(index: u32, transcript: Option<Box<Transcript>>) -> Self {
        Self { index, transcript, ..Self::default() }
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn finished_at(&self) -> Option<Stamp> {
        self.finished.as_ref().map(|(at, _)| *at)
    }

    pub fn lower_bound(&self) -> u64 {
        if self.counts_prompt { 0 } else { self.tokens }
    }

    /// Counts an event's output, and returns it if it is a chunk.
    pub fn count(&mut self, kind: Option<Kind>, tokens: Tokens) -> Option<Chunk> {
        let stated = match tokens {
            Tokens::Unstated => None,
            Tokens::New(new) => Some(u64::from(new)),
            Tokens::Total(total) => {
                self.has_unstated = false;
                Some(u64::from(total).saturating_sub(self.tokens))
            }
        };
        // A token without text is of the same kind as those before it.
        let unseen_kind = match self.first_answer {
            None if self.streamed_reasoning => Kind::Reasoning,
            _ => Kind::Answer,
        };
        let kind = kind.or((stated > Some(0)).then_some(unseen_kind))?;
        self.tokens = self.tokens.saturating_add(stated.unwrap_or(1));
        self.has_unstated |= stated.is_none();
        Some(Chunk { kind, stated })
    }

    /// Times a chunk of a stream. `at` is `None` when its arrival says nothing about the server.
    pub fn chunk(&mut self, chunk: Chunk, start: Stamp, at: Option<Stamp>) -> ChunkSamples {
        self.chunks += 1;
        self.summary_chunks += u64::from(chunk.kind == Kind::ReasoningSummary);
        self.streamed_reasoning |= chunk.kind == Kind::Reasoning;
        let mut samples = ChunkSamples::default();
        let Some(at) = at else { return samples };
        let at = self.latest_arrival.map_or(at, |latest| at.max(latest.at));

        if chunk.kind == Kind::Answer && self.first_answer.is_none() {
            self.first_answer = Some(at);
            samples.first_answer = Some(at.since(start));
        }
        let mut arrival = Arrival { at, tokens: 0, all_stated: true };
        match self.latest_arrival {
            None => samples.first_token = Some(at.since(start)),
            Some(latest) => {
                samples.gap = Some(at.since(latest.at));
                self.max_gap = self.max_gap.max(samples.gap);
                if latest.at == at {
                    arrival = latest;
                } else {
                    samples.token_gap = self.token_gap();
                    if latest.tokens > 0 || self.previous_arrival.is_none() {
                        self.previous_arrival = Some(latest.at);
                    }
                }
            }
        }
        arrival.tokens = arrival.tokens.saturating_add(chunk.stated.unwrap_or(1));
        arrival.all_stated &= chunk.stated.is_some();
        self.latest_arrival = Some(arrival);
        if self.previous_arrival.is_none() {
            self.first_arrival = Some(arrival);
        }
        samples
    }

    /// The inter-token samples of the latest arrival.
    fn token_gap(&self) -> Option<TokenGap> {
        let Arrival { at, tokens, all_stated } = self.latest_arrival?;
        let each = per_token(at.since(self.previous_arrival?), tokens)?;
        let source = if all_stated { TokenSource::Server } else { TokenSource::Chunks };
        Some(TokenGap { each, tokens, source })
    }

    pub fn finish(&mut self, reason: Option<&str>, at: Stamp) {
        // A reason is a name. Anything else might be the user's text.
        let is_name = |reason: &str| {
            reason.len() <= 40
                && reason.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
        };
        let reason = reason.map(|reason| if is_name(reason) { reason } else { "other" });
        self.finished.get_or_insert_with(|| (at, reason.map(str::to_owned)));
    }

    fn output_tokens(&self, whole: &Whole) -> Option<(u64, TokenSource)> {
        let is_counted = !self.has_unstated && !self.counts_prompt && self.tokens > 0;
        let followed = |count: Option<u64>| count.filter(|_| whole.is_followed);
        let stated = (whole.usage.output_tokens.or(self.final_tokens).map(u64::from))
            .or(followed(is_counted.then_some(self.tokens)));
        let at_least = followed((self.chunks > 0).then_some(self.tokens));
        (stated.map(|tokens| (tokens, TokenSource::Server)))
            .or(at_least.map(|tokens| (tokens, TokenSource::Chunks)))
    }

    pub fn close(mut self, whole: &Whole) -> Closed {
        let timed_until = whole.timed_until.filter(|_| whole.is_followed);
        let (first, last) = (self.first_arrival, self.latest_arrival);
        let is_unfinished = self.finished.is_none() && !whole.succeeded;
        let silence = timed_until.zip(last).map(|(end, last)| end.since(last.at));
        let max_gap = self.max_gap.max(silence.filter(|_| is_unfinished));
        let span = first.zip(last).map(|(first, last)| last.at.since(first.at));
        let count = self.output_tokens(whole);
        let all_were_streamed = count.is_some_and(|(tokens, _)| tokens <= self.tokens);
        // Billed reasoning that was never streamed took no part in the span that we divide.
        let unstreamed = match whole.usage.reasoning_tokens {
            _ if self.streamed_reasoning || !whole.bills_reasoning || all_were_streamed => Some(0),
            Some(billed) => Some(u64::from(billed).saturating_sub(self.summary_chunks)),
            None => None,
        };
        let since_start = |at: Stamp| millis(at.since(whole.start));
        Closed {
            last_token_gap: self.token_gap(),
            decoding: span
                .filter(|span| whole.succeeded && timed_until.is_some() && !span.is_zero()),
            first_arrival_tokens: first.map_or(0, |first| first.tokens),
            unstreamed_tokens: unstreamed,
            transcript: self.transcript.take(),
            record: SequenceRecord {
                index: self.index,
                ttft_ms: first.map(|first| since_start(first.at)),
                first_answer_ms: self.first_answer.map(since_start),
                max_gap_ms: timed_until.and(max_gap).map(millis),
                chunks: self.chunks,
                output_tokens: count.map(|(tokens, _)| tokens),
                token_source: count.map(|(_, source)| source),
                finish_reason: self.finished.and_then(|(_, reason)| reason),
                ..SequenceRecord::default()
            },
        }
    }
}
