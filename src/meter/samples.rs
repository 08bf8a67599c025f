//! What a stream adds to the histograms while it runs.

use std::time::Duration;

use crate::record::TokenSource;

/// What one chunk adds. The gaps are those of the arrival before it, whose size is known only once
/// a later one begins.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChunkSamples {
    pub first_token: Option<Duration>,
    pub first_answer: Option<Duration>,
    /// Each with the number of chunks that had it, which may be none.
    pub(super) chunk_gaps: [(Duration, u64); 3],
    pub(super) token_gaps: [Option<TokenGap>; 2],
    pub doubtful: Doubtful,
}

impl ChunkSamples {
    pub fn chunk_gaps(&self) -> impl Iterator<Item = (Duration, u64)> {
        self.chunk_gaps.iter().copied().filter(|(_, count)| *count > 0)
    }

    pub fn token_gaps(&self) -> impl Iterator<Item = TokenGap> {
        self.token_gaps.iter().copied().flatten()
    }
}

/// How many of the samples are estimates, because their chunks were read too late.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Doubtful {
    pub first_answers: u64,
    pub chunk_gaps: u64,
    pub token_gaps: u64,
}

/// `tokens` samples of `each`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenGap {
    pub each: Duration,
    pub tokens: u64,
    pub source: TokenSource,
}
