//! What a stream adds to the histograms while it runs.

use std::time::Duration;

use crate::record::TokenSource;

/// What one chunk adds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ChunkSamples {
    pub first_token: Option<Duration>,
    pub first_answer: Option<Duration>,
    pub gap: Option<Duration>,
    /// Belongs to the previous arrival, whose size is known only once a later one begins.
    pub token_gap: Option<TokenGap>,
    pub withheld: Withheld,
}

/// Samples that are left out because their chunks were read too late.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Withheld {
    pub first_answer: bool,
    pub gap: bool,
    pub token_gaps: u32,
}

/// `tokens` samples of `each`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TokenGap {
    pub each: Duration,
    pub tokens: u64,
    pub source: TokenSource,
}
