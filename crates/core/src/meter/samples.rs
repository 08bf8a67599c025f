//! What a stream adds to the histograms while it runs.

use smallvec::SmallVec;

use base::time::Span;
use record::TokenSource;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Latency {
    FirstToken,
    FirstAnswer,
    ChunkGap,
    TokenGap(TokenSource),
}

/// Some equal samples. It is small, since every write sends two or three to another thread.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub of: Latency,
    nanos: u64,
    pub count: u32,
    /// Its chunks were read too late, so it is an estimate.
    pub is_doubtful: bool,
}

impl Sample {
    pub fn each(self) -> Span {
        Span::from_nanos(self.nanos)
    }

    pub fn seconds(self) -> f64 {
        self.nanos as f64 / 1e9
    }
}

/// What one chunk adds. The gaps are those of the arrival before it, whose size is known only once
/// a later one begins.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Samples(SmallVec<[Sample; 3]>);

impl Samples {
    /// Adds `count` samples that share `span` evenly.
    #[inline]
    pub fn add(&mut self, of: Latency, span: Span, count: u64, is_doubtful: bool) {
        if let Some(nanos) = span.as_nanos().checked_div(count) {
            let count = count.try_into().unwrap_or(u32::MAX);
            self.0.push(Sample { of, nanos, count, is_doubtful });
        }
    }
}

impl std::ops::Deref for Samples {
    type Target = [Sample];

    fn deref(&self) -> &[Sample] {
        &self.0
    }
}
