//! The gaps between a sequence's chunks, and between its tokens.

use std::time::Duration;

use super::bounds::{Bounds, Tolerance};
use super::pace::per_token;
use super::samples::{ChunkSamples, TokenGap};
use super::trace::Chunk;
use crate::base::clock::Arrival;
use crate::record::TokenSource;

/// The chunks that share one stamp.
#[derive(Clone, Copy)]
struct Burst {
    first: Arrival,
    last: Arrival,
    tokens: u64,
    all_stated: bool,
}

#[derive(Default)]
pub struct Gaps {
    latest: Option<Burst>,
    /// The end of the last burst before the latest that brought any tokens.
    previous: Option<Arrival>,
    /// By the stamps, and at the least and the most.
    longest: Option<(Duration, Bounds)>,
}

impl Gaps {
    /// No chunk arrives before the one before it.
    pub fn in_order(&self, at: Arrival) -> Arrival {
        let floor = self.latest.map_or(at, |burst| burst.last);
        Arrival { earliest: at.earliest.max(floor.earliest), latest: at.latest.max(floor.latest) }
    }

    pub fn chunk(&mut self, chunk: Chunk, at: Arrival, tolerance: Tolerance) -> ChunkSamples {
        let mut samples = ChunkSamples::default();
        let mut burst = Burst { first: at, last: at, tokens: 0, all_stated: true };
        if let Some(latest) = self.latest {
            if latest.last.latest == at.latest {
                burst = Burst { last: at, ..latest };
            } else {
                samples = self.token_samples(tolerance);
                if latest.tokens > 0 || self.previous.is_none() {
                    self.previous = Some(latest.last);
                }
            }
            samples.gap = tolerance.span(latest.last, at);
            samples.withheld.gap = samples.gap.is_none();
            self.longest = self.longest_until(at);
        }
        burst.tokens = burst.tokens.saturating_add(chunk.tokens);
        burst.all_stated &= chunk.is_stated;
        self.latest = Some(burst);
        samples
    }

    /// The inter-token samples of the latest burst.
    pub fn token_samples(&self, tolerance: Tolerance) -> ChunkSamples {
        let mut samples = ChunkSamples::default();
        let Some((Burst { first, tokens, all_stated, .. }, previous)) =
            self.latest.zip(self.previous)
        else {
            return samples;
        };
        match tolerance.span(previous, first) {
            Some(gap) => {
                let source = if all_stated { TokenSource::Server } else { TokenSource::Chunks };
                samples.token_gap =
                    per_token(gap, tokens).map(|each| TokenGap { each, tokens, source });
            }
            None => samples.withheld.token_gaps = tokens.try_into().unwrap_or(u32::MAX),
        }
        samples
    }

    /// The server has now stated `stated` tokens for chunks that were taken to hold `assumed`.
    pub fn restate(&mut self, assumed: u64, stated: u64) {
        if let Some(burst) = &mut self.latest {
            burst.tokens = burst.tokens.saturating_sub(assumed) + stated;
            burst.all_stated = true;
        }
    }

    pub fn longest(&self) -> Option<(Duration, Bounds)> {
        self.longest
    }

    /// Counts the silence up to `end` as a gap too.
    pub fn longest_until(&self, end: Arrival) -> Option<(Duration, Bounds)> {
        let last = self.latest?.last;
        let (gap, bounds) = (end.latest.since(last.latest), Bounds::between(last, end));
        Some(
            self.longest
                .map_or((gap, bounds), |(longest, widest)| (longest.max(gap), widest.max(bounds))),
        )
    }
}
