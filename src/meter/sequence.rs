//! The timing and counts of one output of a request.

use std::time::Duration;

use super::bounds::Bounds;
use super::measurement::Closed;
use super::pace::{Reasoning, per_token};
use super::samples::{ChunkSamples, TokenGap};
use super::trace::{Chunk, Finished, Trace};
use super::transcript::Transcript;
use crate::base::clock::Stamp;
use crate::dialect::{Content, Finish, Sort, TextSize, Tokens};
use crate::record::Usage;
use crate::record::{ByFigure, millis};
use crate::record::{SequenceRecord, TokenSource};

/// One step of an engine makes at most this many events: text, a tool's name, its arguments.
const EVENTS_PER_STEP: u64 = 3;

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
    /// Tokens so far, with one for each chunk whose size was not stated.
    tokens: u64,
    /// The chunks whose size was not stated: all of them, and the latest that came in a row.
    unstated: u64,
    unstated_in_a_row: u64,
    pub counts_prompt: bool,
    pub final_tokens: Option<u32>,
    latest_arrival: Option<Arrival>,
    /// The last arrival before the latest that brought any tokens.
    previous_arrival: Option<Stamp>,
    latest_event_was_chunk: bool,
    max_gap: Option<Duration>,
    finish_reason: Option<String>,
    trace: Trace,
    pub transcript: Option<Box<Transcript>>,
}

impl Sequence {
    pub fn new(index: u32, at: Stamp, transcript: Option<Box<Transcript>>) -> Self {
        Self {
            index,
            trace: Trace { opened: at, ..Trace::default() },
            transcript,
            ..Self::default()
        }
    }

    pub fn index(&self) -> u32 {
        self.index
    }

    pub fn finished_at(&self) -> Option<Stamp> {
        self.trace.finished.map(|finished| finished.at)
    }

    pub fn has_chunks(&self) -> bool {
        self.chunks > 0
    }

    pub fn lower_bound(&self) -> u64 {
        if self.counts_prompt { 0 } else { self.tokens }
    }

    pub fn open(&mut self, at: Stamp) {
        if !self.has_chunks() {
            self.trace.opened = at;
        }
    }

    pub fn reasons(&mut self) {
        self.trace.reasons();
    }

    /// Counts an event's output, and returns it if it is a chunk.
    pub fn count(&mut self, content: Content, tokens: Tokens) -> Option<Chunk> {
        self.latest_event_was_chunk = false;
        let stated = match tokens {
            Tokens::Unstated => None,
            Tokens::New(new) if self.lists_earlier_tokens(content, new.into()) => {
                self.restate(new.into());
                return None;
            }
            Tokens::New(new) => Some(u64::from(new)),
            Tokens::Total(total) => {
                self.unstated = 0;
                Some(u64::from(total).saturating_sub(self.tokens))
            }
        };
        let (sort, size) = match (content, stated) {
            (Content::Shown(sort, size), _) => (Some(sort), size),
            (Content::Ids, Some(1..)) => (Some(Sort::Text), TextSize::default()),
            (_, Some(1..)) => (None, TextSize::default()),
            (Content::Blank, None) => {
                self.trace.blank();
                return None;
            }
            _ => return None,
        };
        let chunk = Chunk { sort, size, tokens: stated.unwrap_or(1), is_stated: stated.is_some() };
        self.tokens = self.tokens.saturating_add(chunk.tokens);
        self.unstated += u64::from(!chunk.is_stated);
        self.unstated_in_a_row = if chunk.is_stated { 0 } else { self.unstated_in_a_row + 1 };
        self.trace.has_running_total = matches!(tokens, Tokens::Total(_));
        self.latest_event_was_chunk = true;
        Some(chunk)
    }

    /// Some servers list a step's tokens in an event of their own, after those with its text.
    fn lists_earlier_tokens(&self, content: Content, listed: u64) -> bool {
        let is_bare = matches!(content, Content::Nothing | Content::Blank);
        is_bare && listed > 0 && (1..=listed.max(EVENTS_PER_STEP)).contains(&self.unstated_in_a_row)
    }

    fn restate(&mut self, stated: u64) {
        let assumed = std::mem::take(&mut self.unstated_in_a_row);
        self.tokens = (self.tokens - assumed).saturating_add(stated);
        self.unstated -= assumed.min(self.unstated);
        self.trace.restate(assumed, stated);
        if let Some(arrival) = &mut self.latest_arrival {
            arrival.tokens = arrival.tokens.saturating_sub(assumed) + stated;
            arrival.all_stated = true;
        }
    }

    /// Times a chunk of a stream. `at` is `None` when its arrival says nothing about the server.
    pub fn chunk(&mut self, chunk: Chunk, start: Stamp, at: Option<Stamp>) -> ChunkSamples {
        self.chunks += 1;
        let mut samples = ChunkSamples::default();
        let Some(at) = at else { return samples };
        let at = self.latest_arrival.map_or(at, |latest| at.max(latest.at));

        let had_answer = self.trace.answer.is_some();
        self.trace.chunk(chunk, at);
        if !had_answer && self.trace.answer.is_some() {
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
        arrival.tokens = arrival.tokens.saturating_add(chunk.tokens);
        arrival.all_stated &= chunk.is_stated;
        self.latest_arrival = Some(arrival);
        samples
    }

    /// The inter-token samples of the latest arrival.
    fn token_gap(&self) -> Option<TokenGap> {
        let Arrival { at, tokens, all_stated } = self.latest_arrival?;
        let each = per_token(at.since(self.previous_arrival?), tokens)?;
        let source = if all_stated { TokenSource::Server } else { TokenSource::Chunks };
        Some(TokenGap { each, tokens, source })
    }

    pub fn finish(&mut self, finish: Finish, at: Stamp) {
        if self.trace.finished.is_some() {
            return;
        }
        // A reason is a name. Anything else might be the user's text.
        let is_name = |reason: &str| {
            reason.len() <= 40
                && reason.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b))
        };
        let reason = finish.reason.map(|reason| if is_name(reason) { reason } else { "other" });
        self.finish_reason = reason.map(str::to_owned);
        let with_chunk = self.latest_event_was_chunk;
        self.trace.finished = Some(Finished { at, by_model: finish.by_model, with_chunk });
    }

    fn output_tokens(&self, whole: &Whole) -> Option<(u64, TokenSource)> {
        let is_counted = self.unstated == 0 && !self.counts_prompt && self.tokens > 0;
        let followed = |count: Option<u64>| count.filter(|_| whole.is_followed);
        let stated = (whole.usage.output_tokens.or(self.final_tokens).map(u64::from))
            .or(followed(is_counted.then_some(self.tokens)));
        let at_least = followed(self.has_chunks().then_some(self.tokens));
        (stated.map(|tokens| (tokens, TokenSource::Server)))
            .or(at_least.map(|tokens| (tokens, TokenSource::Chunks)))
    }

    pub fn close(mut self, whole: &Whole) -> Closed {
        let timed_until = whole.timed_until.filter(|_| whole.is_followed);
        let is_unfinished = self.trace.finished.is_none() && !whole.succeeded;
        let silence = timed_until.zip(self.latest_arrival).map(|(end, last)| end.since(last.at));
        let max_gap = timed_until.and(self.max_gap.max(silence.filter(|_| is_unfinished)));
        let ttft = self.trace.whole.map(|stretch| stretch.first.since(whole.start));
        let count = self.output_tokens(whole);
        let exactly = |figure: Option<Duration>| Some(Bounds::exactly(figure?).as_millis());
        Closed {
            last_token_gap: self.token_gap(),
            reasoning: match whole.usage.thought_tokens() {
                Some(tokens) => Reasoning::Tokens(tokens.into()),
                None if whole.bills_reasoning => Reasoning::Shared,
                None => Reasoning::Unstated,
            },
            transcript: self.transcript.take(),
            record: SequenceRecord {
                index: self.index,
                ttft_ms: ttft.map(millis),
                first_answer_ms: self.trace.answer.map(|it| millis(it.first.since(whole.start))),
                max_gap_ms: max_gap.map(millis),
                bounds_ms: ByFigure { ttft: exactly(ttft), tpot: None, max_gap: exactly(max_gap) },
                chunks: self.chunks,
                output_tokens: count.map(|(tokens, _)| tokens),
                token_source: count.map(|(_, source)| source),
                finish_reason: self.finish_reason,
                ..SequenceRecord::default()
            },
            trace: (whole.succeeded && timed_until.is_some()).then_some(self.trace),
        }
    }
}
