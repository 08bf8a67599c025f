//! Time per output token. There is one rule: a span is divided only by tokens that lie in it.
//!
//! TPOT is the time from the first chunk to the last, over the tokens that were made in that time. Each chunk holds at
//! least one token, but the server may count more: say 120 tokens for 100 chunks. The other 20 are called *spare*.
//! Usually they are in chunks that held several, and so inside the span. But hidden reasoning is made before the first
//! chunk, and a tool call's closing markup after the last. If the stream gives a reason to suspect that, TPOT gets
//! bounds: the low one has all spare tokens inside the span, and the high one as many outside as there was time for.

use super::bounds::{Bounds, Tolerance};
use super::trace::{Stretch, TOGETHER, Thought, Trace};
use crate::dialect::Sort;
use base::time::Span;

/// The tokens that open and close a thought, and are billed without being shown.
const THOUGHT_MARKS: u64 = 4;
/// Even digits and Chinese average more. Text that is shorter is not all that was billed.
const FEWEST_BYTES_PER_TOKEN: u64 = 2;
/// A chunk that is longer than this, or has several words, may hold several tokens.
const MOST_BYTES_PER_TOKEN: u64 = 16;
/// In a shorter answer, one token at either end changes the pace too much to compare it.
const TELLING_CHUNKS: u64 = 8;

/// What is known of a sequence's tokens apart from its stream.
#[derive(Clone, Copy)]
pub enum Count {
    /// Nothing, so each chunk stands for a token.
    Unknown,
    /// A tokenizer's count of the text that was streamed.
    Text(u64),
    /// The server's count, and the part of it that is reasoning, if that is known.
    Server { tokens: u64, reasoning: Reasoning },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reasoning {
    Unstated,
    Tokens(u64),
    /// The request has some, and this sequence's share is not stated.
    Shared,
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub bounds: Bounds,
    /// The most tokens that lie in the span, over its chunks.
    pub tokens_per_chunk: f64,
    pub stretch: Stretch,
}

impl Pace {
    /// A gateway can hold the first tokens back and then send them all at once, which we call a rush. They were made during
    /// the `wait` for the first chunk, so only the part of the span after them shows the engine's pace.
    pub fn allowing_for_a_rush(self, wait: Span, tolerance: Tolerance) -> Self {
        let Stretch { last, tokens, first_arrival, rush: (until, rushed), .. } = self.stretch;
        let span = self.stretch.span();
        let inside = tokens - first_arrival.tokens;
        if rushed <= first_arrival.tokens {
            return self;
        }
        let scaled = |pace: Span, time: Span, count: u64| {
            let factor = time.ratio_to(span) * inside as f64 / count as f64;
            if factor.is_finite() { pace.mul_f64(factor) } else { Span::from_nanos(u64::MAX) }
        };
        let Bounds { low, high } = self.bounds;
        let slowest = scaled(high, wait + span, (tokens - 1).max(1)).max(high);
        let after = |pace| scaled(pace, last.after(until), tokens - rushed);
        let widened = Bounds { low, high: slowest };
        let bounds = match after(high) {
            _ if tolerance.admits(widened) => self.bounds,
            // At the later pace, the rushed tokens could not have been made within the wait, or no token came later. So
            // the later pace is not the engine's either, and only the bounds are known.
            later if later > slowest => widened,
            later => Bounds { low: after(low), high: later },
        };
        Self { bounds, ..self }
    }

    /// The engine says that it took `decoding` for `tokens`. If the wire is much faster, the tokens
    /// were not sent as they were made.
    pub fn beside_stated(self, decoding: Span, tokens: u64) -> Self {
        let stated = per_token(decoding, tokens).zip(per_token(decoding, tokens.saturating_sub(1)));
        match stated.filter(|(least, _)| *least > self.bounds.high.mul_f64(1.25)) {
            Some((_, high)) => Self { bounds: Bounds { high, ..self.bounds }, ..self },
            None => self,
        }
    }

    /// The bounds, with the doubt about when the span's two ends arrived.
    pub fn with_late_reads(&self) -> Bounds {
        let Stretch { first_doubt, last_doubt, chunks, chunks_after_first_arrival, .. } =
            self.stretch;
        let span = self.stretch.span();
        // Chunks that were read with the first may have come after it, and then lie in the span.
        let inside = if first_doubt > TOGETHER { chunks - 1 } else { chunks_after_first_arrival };
        let share = chunks_after_first_arrival as f64 / inside as f64;
        let scale = |changed: Span| changed.ratio_to(span) * share;
        Bounds {
            low: self.bounds.low.mul_f64(scale(span - last_doubt)),
            high: self.bounds.high.mul_f64(scale(span + first_doubt).max(1.0)),
        }
    }
}

/// Several chunks that were all read at once, and may have come over some time.
pub fn of_one_late_read(trace: &Trace) -> Option<Bounds> {
    let whole =
        trace.whole.filter(|whole| whole.span().is_zero() && whole.first_doubt > TOGETHER)?;
    Some(Bounds { low: Span::ZERO, high: per_token(whole.first_doubt, whole.chunks - 1)? })
}

/// For how long before the first chunk, or after the last, the engine may have been making spare tokens.
#[derive(Clone, Copy, PartialEq)]
enum Beyond {
    Time(Span),
    Unbounded,
}

const NOTHING: Beyond = Beyond::Time(Span::ZERO);

/// `longest_stop` is the size of the request's longest stop string. `None` without two arrivals.
pub fn pace(trace: &Trace, count: Count, longest_stop: u32) -> Option<Pace> {
    let whole = trace.whole.filter(|whole| !whole.span().is_zero())?;
    let (tokens, reasoning, is_stated) = match count {
        Count::Unknown => return per_chunk(trace, whole),
        Count::Server { tokens, .. } | Count::Text(tokens)
            if trace.has_running_total
                && whole.first_arrival.is_stated
                && tokens >= whole.tokens =>
        {
            return between(whole, whole.tokens - whole.first_arrival.tokens, 0);
        }
        Count::Text(tokens) => (tokens, Reasoning::Unstated, false),
        Count::Server { tokens, reasoning } => (tokens, reasoning, true),
    };
    let all = Placing { trace, stretch: whole, tokens, is_stated, longest_stop };
    let thought = trace.thought.as_deref().copied().unwrap_or_default();
    match reasoning {
        Reasoning::Tokens(billed @ 1..) => all.with_reasoning(thought, billed),
        // Text of fewer bytes than the count has tokens is not all that was made.
        _ if trace.thought.is_none() && all.text_contradicts_the_count() => {
            all.place(Beyond::Unbounded)
        }
        // Some servers show reasoning and state none.
        Reasoning::Tokens(0) if thought.bytes == 0 => all.place(NOTHING),
        _ if trace.thought.is_none() && reasoning != Reasoning::Shared => all.place(NOTHING),
        _ if !all.text_holds_the_count() || thought.bytes == 0 => all.place(Beyond::Unbounded),
        _ if thought.was_streamed => all.place(NOTHING),
        _ => all.place(all.time_of(thought.bytes + THOUGHT_MARKS)),
    }
}

/// The pace if no count is known, so that each chunk stands for a token. A server that sent empty events before the first
/// chunk sends one for each token that has no text, so the empty events between chunks may be tokens too.
fn per_chunk(trace: &Trace, whole: Stretch) -> Option<Pace> {
    let held = if trace.blanks.before > 0 { trace.blanks.between } else { 0 };
    between(whole, whole.tokens - whole.first_arrival.tokens, held.into())
}

/// The pace of a stretch that holds `fewest` tokens after its first arrival, and perhaps `more`.
fn between(stretch: Stretch, fewest: u64, more: u64) -> Option<Pace> {
    let most = fewest.saturating_add(more);
    let bounds =
        Bounds { low: per_token(stretch.span(), most)?, high: per_token(stretch.span(), fewest)? };
    Some(Pace {
        bounds,
        stretch,
        tokens_per_chunk: most as f64 / stretch.chunks_after_first_arrival as f64,
    })
}

fn per_token(span: Span, tokens: u64) -> Option<Span> {
    Some(Span::from_nanos(span.as_nanos().checked_div(tokens)?))
}

/// Works out how many of a count's `tokens` lie inside a stretch of chunks.
#[derive(Clone, Copy)]
struct Placing<'a> {
    trace: &'a Trace,
    stretch: Stretch,
    tokens: u64,
    /// The count is the server's, and so includes an end token.
    is_stated: bool,
    longest_stop: u32,
}

impl Placing<'_> {
    /// Reasoning counts only if it was streamed as its own tokens. Otherwise the answer has a span
    /// of its own.
    fn with_reasoning(self, thought: Thought, billed: u64) -> Option<Pace> {
        let rest = self.tokens.saturating_sub(billed);
        let answer = self.trace.answer().copied().filter(|answer| !answer.span().is_zero());
        let is_inside_answer = answer.is_some_and(|answer| answer.tokens > rest + rest / 4 + 2);
        if is_inside_answer && self.text_holds_the_count() {
            return self.place(NOTHING);
        }
        let of_answer = answer.and_then(|stretch| {
            let answer = Self { stretch, tokens: rest.max(stretch.tokens), ..self };
            // After shown reasoning, the first chunk of an answer is no smaller than the others.
            let first_chunk = answer.tokens.div_ceil(stretch.tokens.max(1)).max(1);
            answer.place(if thought.bytes > 0 { answer.time_of(first_chunk - 1) } else { NOTHING })
        });
        let of_all = self.place(NOTHING)?;
        let is_counted = billed <= thought.tokens + THOUGHT_MARKS;
        // Reasoning is made no faster than the answer. If it seems so, part of it is not shown.
        let is_too_fast =
            of_answer.is_some_and(|own| of_all.bounds.high < own.bounds.low.mul_f64(0.9));
        let could_be_all = thought.was_streamed && thought.bytes / FEWEST_BYTES_PER_TOKEN >= billed;
        if (thought.was_streamed && is_counted) || (could_be_all && !is_too_fast) {
            return Some(of_all);
        }
        let is_short =
            answer.is_some_and(|answer| answer.chunks_after_first_arrival < TELLING_CHUNKS);
        match of_answer {
            Some(own) if could_be_all && is_short => {
                Some(Pace { bounds: Bounds { low: of_all.bounds.low, ..own.bounds }, ..own })
            }
            Some(own) if thought.interrupted_answer => {
                let low = per_token(answer?.span(), self.tokens)?.min(own.bounds.low);
                Some(Pace { bounds: Bounds { low, ..own.bounds }, ..own })
            }
            Some(own) => Some(own),
            None => self.place(Beyond::Unbounded),
        }
    }

    fn text_holds_the_count(self) -> bool {
        self.tokens <= self.stretch.tokens + THOUGHT_MARKS
            || self.stretch.bytes / FEWEST_BYTES_PER_TOKEN >= self.tokens
    }

    fn text_contradicts_the_count(self) -> bool {
        let Stretch { bytes, tokens, last_sort, .. } = self.stretch;
        bytes > 0 && last_sort == Some(Sort::Text) && self.tokens > bytes + tokens + THOUGHT_MARKS
    }

    /// About how long this many tokens take.
    fn time_of(self, tokens: u64) -> Beyond {
        let each = per_token(self.stretch.span(), self.tokens.saturating_sub(tokens + 1));
        let time = each.map(|each| each * tokens);
        time.map_or(Beyond::Unbounded, Beyond::Time)
    }

    /// `unshown` is what reasoning may have taken before the first chunk.
    fn place(self, unshown: Beyond) -> Option<Pace> {
        let Self { trace, stretch, tokens, .. } = self;
        let first = stretch.first_arrival;
        let Some(surplus @ 1..) = tokens.checked_sub(stretch.tokens) else {
            return between(stretch, tokens.checked_sub(first.tokens)?, 0);
        };
        let certain = stretch.tokens - first.tokens;
        if self.has_an_event_for_each(surplus) {
            return between(stretch, certain + u64::from(trace.blanks.between), 0);
        }
        let ends_on_token = trace.finished.is_some_and(|finished| {
            self.is_stated && finished.by_model && (!finished.with_chunk || surplus == 1)
        });
        let end_token = u64::from(ends_on_token);
        let more_in_first = first.words.saturating_sub(first.tokens).min(surplus - end_token);
        let spare = surplus - end_token - more_in_first;
        let inside = certain + spare;
        let pace = between(stretch, certain, spare)?;
        let mut pace =
            if spare == 0 { pace } else { self.place_spare(pace, inside, end_token, unshown)? };

        let span = stretch.span();
        let fewest = inside.saturating_sub(self.most_in_first() - first.tokens - more_in_first);
        if fewest < inside {
            let fewest = fewest.max(stretch.later_words.min(inside)).max(certain);
            pace.bounds.high = pace.bounds.high.max(per_token(span, fewest)?);
        }
        // An end token takes a step of its own. If the finish did not wait for one, then the server held the last
        // chunk until it had seen that token, as SGLang does with text that might begin a stop string, or
        // made it in the same step.
        let trail = trace.finished.map_or(Span::ZERO, |finished| finished.at.after(stretch.last));
        if ends_on_token && trail < pace.bounds.low / 2 {
            pace.bounds.low = pace.bounds.low.min(per_token(span, inside + 1)?);
        }
        Some(pace)
    }

    /// The most tokens that the first arrival can hold. Its words are only the fewest, which matters where a
    /// server sends a block of text at once, as for a diffusion model. Its text is taken to have at most twice as many
    /// tokens to a byte as the whole reply's.
    fn most_in_first(self) -> u64 {
        let Stretch { first_arrival: first, bytes, .. } = self.stretch;
        let fewest = first.words.max(first.tokens);
        let has_several =
            first.words > first.tokens || first.bytes > MOST_BYTES_PER_TOKEN * first.tokens;
        if first.is_stated || !has_several {
            return fewest;
        }
        self.tokens
            .saturating_mul(2 * first.bytes)
            .div_ceil(bytes.max(1))
            .min(first.bytes)
            .max(fewest)
    }

    /// `pace` has room for all spare tokens to lie outside the span. This narrows it, by what its two ends show.
    fn place_spare(
        self,
        mut pace: Pace,
        inside: u64,
        end_token: u64,
        unshown: Beyond,
    ) -> Option<Pace> {
        let stretch = self.stretch;
        let ends = Ends::new(self, pace);
        let (before, after) = (ends.before(), ends.after());
        let (before, after) = match (unshown, before, after) {
            (NOTHING, NOTHING, NOTHING) => {
                return ends.with_split_characters(pace, inside, end_token);
            }
            (Beyond::Time(unshown), Beyond::Time(before), Beyond::Time(after)) => {
                (unshown + before, after)
            }
            _ => return Some(pace),
        };
        // Some servers send the opening event only with their first token, so one more token may have been made before it.
        let tokens =
            inside + if after.is_zero() { 0 } else { end_token } - u64::from(!before.is_zero());
        if let Some(widest) = per_token(stretch.span() + before + after, tokens) {
            pace.bounds.high = widest.clamp(pace.bounds.low, pace.bounds.high);
        }
        Some(pace)
    }

    /// Whether there is exactly one empty event for each spare token, counting a finish without text as one if need be.
    /// Then we know where each of those tokens lies.
    fn has_an_event_for_each(self, surplus: u64) -> bool {
        let blanks = self.trace.blanks;
        let blanks = [blanks.before, blanks.between, blanks.after].map(u64::from).iter().sum();
        let bare_finish = self.trace.finished.is_some_and(|finished| !finished.with_chunk);
        blanks > 0 && (blanks..=blanks + u64::from(bare_finish)).contains(&surplus)
    }
}

/// The silences at both ends of a stretch, and the evidence that tokens were made in them.
#[derive(Clone, Copy)]
struct Ends<'a> {
    of: Placing<'a>,
    /// From the opening event to the first chunk.
    lead: Span,
    /// From the last chunk to the finish.
    trail: Span,
    /// The time of a token if all are inside, and of a chunk.
    token: Span,
    chunk: Span,
    tokens_per_chunk: f64,
}

impl<'a> Ends<'a> {
    fn new(of: Placing<'a>, pace: Pace) -> Self {
        let finished = of.trace.finished.map_or(of.stretch.last, |finished| finished.at);
        Self {
            of,
            lead: of.stretch.first.after(of.trace.opened),
            trail: finished.after(of.stretch.last),
            token: pace.bounds.low,
            chunk: pace.bounds.high,
            tokens_per_chunk: pace.tokens_per_chunk,
        }
    }

    fn before(self) -> Beyond {
        let Placing { trace, stretch, longest_stop, .. } = self.of;
        if stretch.first_arrival.sort == Some(Sort::Structured) {
            // If the opening event came just before a tool call, it was held back with the call, and does not show when
            // the engine began on that.
            return if self.lead >= self.chunk * 2 {
                Beyond::Time(self.lead)
            } else {
                Beyond::Unbounded
            };
        }
        match (longest_stop, trace.blanks.before) {
            _ if self.lead < self.token / 2 => NOTHING,
            (2.., _) => Beyond::Time(self.lead.min(self.chunk * u64::from(longest_stop - 1))),
            (_, 1..) if !self.opens_on_split_character() => Beyond::Time(self.lead),
            _ => NOTHING,
        }
    }

    fn after(self) -> Beyond {
        let by_model = self.of.trace.finished.is_some_and(|finished| finished.by_model);
        let may_hide_tokens = self.of.stretch.last_sort == Some(Sort::Structured)
            || (by_model && self.of.longest_stop > 1);
        let is_long = self.trail > self.token + self.token / 2;
        if may_hide_tokens && is_long { Beyond::Time(self.trail) } else { NOTHING }
    }

    /// Whether a silence is about as long as the tokens of one character take.
    fn fits_a_character(self, silence: Span) -> bool {
        let tokens = silence.ratio_to(self.token);
        (0.5..self.tokens_per_chunk.ceil() + 2.0).contains(&tokens)
    }

    fn opens_on_split_character(self) -> bool {
        self.of.stretch.first_arrival.is_multibyte && self.fits_a_character(self.lead)
    }

    /// Plain text has all its tokens inside the span, with one exception. A character such as an emoji takes several tokens,
    /// and is sent only once it is whole. If the text begins with one, or was cut off inside one, the span is extended to
    /// take in the silence at that end.
    fn with_split_characters(self, pace: Pace, mut tokens: u64, end_token: u64) -> Option<Pace> {
        let mut span = self.of.stretch.span();
        if self.opens_on_split_character() {
            span = span + self.lead;
        }
        if self.of.stretch.ends_multibyte && self.fits_a_character(self.trail) {
            span = span + self.trail;
            tokens += end_token;
        }
        Some(Pace { bounds: Bounds::exactly(per_token(span, tokens)?), ..pace })
    }
}
