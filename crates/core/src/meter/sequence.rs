//! The timing and counts of one output of a request.

use super::bounds::{Bounds, Tolerance};
use super::gaps::Gaps;
use super::measurement::Closed;
use super::pace::Reasoning;
use super::samples::{Latency, Samples};
use super::trace::{Chunk, Finished, Stretch, Trace};
use super::transcript::Transcript;
use crate::dialect::{Content, Finish, Sort, TextSize, Tokens};
use base::time::{Arrival, Span, Stamp};
use record::{ByFigure, Doubt, SequenceRecord, TokenSource, Usage, millis};

/// One step of an engine makes at most this many events: text, a tool's name, its arguments.
const EVENTS_PER_STEP: u64 = 3;

/// Audio that arrives within this of the last is the same write, cut up on its way.
const SAME_AUDIO: Span = Span::from_millis(1);

/// What a sequence needs to know of its request in order to close.
pub struct Whole {
    pub start: Arrival,
    pub tolerance: Tolerance,
    /// Empty unless the request's usage is this sequence's alone.
    pub usage: Usage,
    pub bills_reasoning: bool,
    pub succeeded: bool,
    /// The request's end, unless its times cannot be trusted.
    pub timed_until: Option<Arrival>,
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
    gaps: Gaps,
    latest_event_was_chunk: bool,
    latest_audio: Option<Stamp>,
    finish_reason: Option<Box<str>>,
    trace: Trace,
    pub transcript: Option<Box<Transcript>>,
}

impl Sequence {
    pub fn new(index: u32, at: Stamp, transcript: Option<Box<Transcript>>) -> Self {
        Self { index, trace: Trace::new(at), transcript, ..Self::default() }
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

    /// Notes audio, and returns it if it is a chunk. It has no tokens, and so no pace.
    pub fn audio(&mut self, at: Stamp, is_stream: bool) -> Option<Chunk> {
        let is_new = self.latest_audio.replace(at).is_none_or(|last| at.after(last) >= SAME_AUDIO);
        let sort = Some(Sort::Structured);
        let size = TextSize::default();
        (is_new && is_stream).then_some(Chunk { sort, size, tokens: 0, is_stated: false })
    }

    /// Some servers list a step's tokens in an event of their own, after those with its text.
    fn lists_earlier_tokens(&self, content: Content, listed: u64) -> bool {
        let is_bare = matches!(content, Content::Nothing | Content::Blank);
        is_bare && listed > 0 && (1..=listed.max(EVENTS_PER_STEP)).contains(&self.unstated_in_a_row)
    }

    fn restate(&mut self, stated: u64) {
        let assumed = std::mem::take(&mut self.unstated_in_a_row);
        self.tokens = self.tokens.saturating_sub(assumed).saturating_add(stated);
        self.unstated -= assumed.min(self.unstated);
        self.trace.restate(assumed, stated);
        self.gaps.restate(assumed, stated);
    }

    /// Times a chunk of a stream. `at` is `None` when its arrival says nothing about the server.
    pub fn chunk(
        &mut self,
        chunk: Chunk,
        start: Arrival,
        at: Option<Arrival>,
        tolerance: Tolerance,
    ) -> Samples {
        self.chunks += 1;
        let Some(at) = at.map(|at| self.gaps.in_order(at)) else { return Samples::default() };
        let (is_first, had_answer) = (self.trace.whole.is_none(), self.trace.answer().is_some());
        self.trace.chunk(chunk, at);
        let mut samples = self.gaps.chunk(chunk, at, tolerance);
        let is_first_answer = !had_answer && self.trace.answer().is_some();
        for (latency, is_due) in
            [(Latency::FirstToken, is_first), (Latency::FirstAnswer, is_first_answer)]
        {
            if is_due {
                let sure = tolerance.span(start, at);
                samples.add(
                    latency,
                    sure.unwrap_or(Bounds::between(start, at).middle()),
                    1,
                    sure.is_none(),
                );
            }
        }
        samples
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
        self.finish_reason = reason.map(Box::from);
        let with_chunk = self.latest_event_was_chunk;
        self.trace.finished = Some(Finished { at, by_model: finish.by_model, with_chunk });
    }

    fn output_tokens(&self, whole: &Whole) -> Option<(u64, TokenSource)> {
        let is_counted = self.unstated == 0 && !self.counts_prompt && self.tokens > 0;
        let followed = |count: Option<u64>| count.filter(|_| whole.is_followed);
        let stated = (whole.usage.output_tokens.or(self.final_tokens).map(u64::from))
            .or(followed(is_counted.then_some(self.tokens)));
        let at_least =
            followed((self.has_chunks() && self.latest_audio.is_none()).then_some(self.tokens));
        (stated.map(|tokens| (tokens, TokenSource::Server)))
            .or(at_least.map(|tokens| (tokens, TokenSource::Chunks)))
    }

    pub fn close(mut self, whole: &Whole) -> Closed {
        let timed_until = whole.timed_until.filter(|_| whole.is_followed);
        let is_unfinished = self.trace.finished.is_none() && !whole.succeeded;
        let longest =
            |end| if is_unfinished { self.gaps.longest_until(end) } else { self.gaps.longest() };
        let max_gap = timed_until.and_then(longest);
        let first = self.trace.whole.map(|stretch| stretch.first_chunk());
        let ttft = first.map(|first| Bounds::between(whole.start, first));
        let wait_for =
            |chunk: Option<Arrival>| whole.tolerance.span(whole.start, chunk?).map(millis);
        let doubt = |bounds: Option<Bounds>| {
            (!whole.tolerance.admits_late(bounds?)).then_some(Doubt::LateRead)
        };
        let gap_bounds = max_gap.map(|(_, bounds)| bounds);
        let withheld = ByFigure { ttft: doubt(ttft), tpot: None, max_gap: doubt(gap_bounds) };
        let count = self.output_tokens(whole);
        Closed {
            last_samples: self.gaps.close(whole.tolerance),
            reasoning: match whole.usage.thought_tokens() {
                Some(tokens) => Reasoning::Tokens(tokens.into()),
                None if whole.bills_reasoning => Reasoning::Shared,
                None => Reasoning::Unstated,
            },
            transcript: self.transcript.take(),
            wait: ttft.map_or(Span::ZERO, |ttft| ttft.high),
            record: SequenceRecord {
                index: self.index,
                ttft_ms: wait_for(first),
                first_answer_ms: wait_for(self.trace.answer().map(Stretch::first_chunk)),
                max_gap_ms: max_gap
                    .filter(|_| withheld.max_gap.is_none())
                    .map(|(gap, _)| millis(gap)),
                bounds_ms: ByFigure {
                    ttft: ttft.map(Bounds::as_millis),
                    tpot: None,
                    max_gap: gap_bounds.map(Bounds::as_millis),
                },
                withheld,
                chunks: self.chunks,
                output_tokens: count.map(|(tokens, _)| tokens),
                token_source: count.map(|(_, source)| source),
                finish_reason: self.finish_reason.map(String::from),
                ..SequenceRecord::default()
            },
            trace: (whole.succeeded && timed_until.is_some() && self.latest_audio.is_none())
                .then_some(self.trace),
        }
    }
}
