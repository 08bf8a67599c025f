//! The gaps between a sequence's chunks, and between its tokens.
//!
//! After a late read, several of the server's writes share one stamp. Leaving their gaps out would
//! bend a histogram, since the long gaps of a stall are still sure and the short ones are not. But
//! the sum of those gaps is known, so they are placed: evenly, unless the sum shows a stall, which
//! then goes into one of them.

use super::bounds::{Bounds, Tolerance};
use super::samples::{Latency, Samples};
use super::trace::{Chunk, TOGETHER};
use base::time::{Arrival, Span, Stamp};
use record::TokenSource;

/// The chunks that share one stamp.
#[derive(Clone, Copy)]
struct Burst {
    first: Arrival,
    last: Arrival,
    chunks: u64,
    tokens: u64,
    all_stated: bool,
}

/// Where a burst's writes are taken to lie.
struct Placed {
    writes: u64,
    /// The gap before the burst's first write, which is `None` if that began the sequence, and the gap before each later one.
    first_gap: Option<Span>,
    later_gap: Span,
}

#[derive(Default)]
pub struct Gaps {
    latest: Option<Burst>,
    /// The end of the burst before the latest, and the instant at which that was placed.
    previous: Option<(Arrival, Stamp)>,
    /// The gaps before bursts that brought no token, which belong to the next token.
    without_tokens: Span,
    /// The mean gaps of the latest bursts, whose median is the pace. Zero until there have been three.
    recent: [Span; 3],
    /// How many chunks the server wrote at once, when that could last be seen.
    chunks_per_write: u64,
    /// The longest gap as the stamps give it, and its bounds.
    longest: Option<(Span, Bounds)>,
}

impl Gaps {
    /// No chunk arrives before the one before it.
    pub fn in_order(&self, at: Arrival) -> Arrival {
        let floor = self.latest.map_or(at, |burst| burst.last);
        Arrival { earliest: at.earliest.max(floor.earliest), latest: at.latest.max(floor.latest) }
    }

    pub fn chunk(&mut self, chunk: Chunk, at: Arrival, tolerance: Tolerance) -> Samples {
        self.longest = self.longest_until(at);
        let is_same_burst = self.latest.is_some_and(|burst| burst.last.latest == at.latest);
        let samples = if is_same_burst { Samples::default() } else { self.close(tolerance) };
        let fresh = Burst { first: at, last: at, chunks: 0, tokens: 0, all_stated: true };
        let burst = self.latest.get_or_insert(fresh);
        burst.last = at;
        burst.chunks += 1;
        burst.tokens = burst.tokens.saturating_add(chunk.tokens);
        burst.all_stated &= chunk.is_stated;
        samples
    }

    /// Ends the latest burst, and returns its samples.
    pub fn close(&mut self, tolerance: Tolerance) -> Samples {
        let mut samples = Samples::default();
        let Some(burst) = self.latest.take() else { return samples };
        let is_gap_sure = self
            .previous
            .is_none_or(|(previous, _)| tolerance.admits(Bounds::between(previous, burst.first)));
        let is_one_write = burst.first.width() <= tolerance.absolute;
        let Placed { writes, first_gap, later_gap } = self.place(burst, is_one_write);
        let later_span = later_gap * (writes - 1);
        let source = if burst.all_stated { TokenSource::Server } else { TokenSource::Chunks };
        let in_first = burst.tokens.div_ceil(writes);
        if let Some(gap) = first_gap {
            samples.add(Latency::ChunkGap, gap, 1, !is_gap_sure);
            let span = gap + std::mem::take(&mut self.without_tokens);
            samples.add(Latency::TokenGap(source), span, in_first, !is_gap_sure);
            if in_first == 0 {
                self.without_tokens = span + later_span;
            }
        }
        if burst.chunks > 1 {
            samples.add(Latency::ChunkGap, later_span, writes - 1, true);
            samples.add(Latency::ChunkGap, Span::ZERO, burst.chunks - writes, !is_one_write);
            samples.add(Latency::TokenGap(source), later_span, burst.tokens - in_first, true);
        }
        samples
    }

    fn place(&mut self, burst: Burst, is_one_write: bool) -> Placed {
        if is_one_write {
            let end = burst.last.latest;
            let previous = self.previous;
            let first_gap = previous.map(|(_, previous_end)| end.after(previous_end));
            (self.previous, self.chunks_per_write) = (Some((burst.last, end)), burst.chunks);
            self.note_mean(first_gap.unwrap_or_default());
            return Placed { writes: 1, first_gap, later_gap: Span::ZERO };
        }
        let writes = burst.chunks.div_ceil(self.chunks_per_write.max(1));
        let mut recent = self.recent;
        recent.sort_unstable();
        let pace = recent[1..].iter().copied().find(|gap| !gap.is_zero());

        // If n writes fell somewhere in a window, the last is expected one (n + 1)th of the window before its end.
        let doubt = burst.last.width();
        let end = burst.last.latest - (doubt / (writes + 1)).min(pace.unwrap_or(doubt));
        let window = end.after(burst.first.earliest);
        let Some((_, previous_end)) = self.previous.replace((burst.last, end)) else {
            return Placed { writes, first_gap: None, later_gap: window / writes };
        };
        let sum = end.after(previous_end);
        let mean = sum / writes;
        self.note_mean(mean);
        let unless_stalled = pace.filter(|pace| mean > *pace * 3).unwrap_or(mean);
        let later_gap = unless_stalled.min(window / (writes - 1));
        let later = later_gap * (writes - 1);
        Placed { writes, first_gap: Some(sum - later), later_gap }
    }

    fn note_mean(&mut self, gap: Span) {
        if gap >= TOGETHER {
            self.recent = [self.recent[1], self.recent[2], gap];
        }
    }

    /// The server has now stated `stated` tokens for chunks that were taken to hold `assumed`.
    pub fn restate(&mut self, assumed: u64, stated: u64) {
        if let Some(burst) = &mut self.latest {
            burst.tokens = burst.tokens.saturating_sub(assumed) + stated;
            burst.all_stated = true;
        }
    }

    pub fn longest(&self) -> Option<(Span, Bounds)> {
        self.longest
    }

    /// Counts the silence up to `end` as a gap too.
    pub fn longest_until(&self, end: Arrival) -> Option<(Span, Bounds)> {
        let last = self.latest?.last;
        let gap = end.latest.after(last.latest);
        let bounds = Bounds::between(last, end);
        Some(
            self.longest
                .map_or((gap, bounds), |(longest, widest)| (longest.max(gap), widest.max(bounds))),
        )
    }
}
