//! A finished summary. Its JSON form is public: add keys, and change none.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::record::Unmeasured;
use crate::record::{Doubt, Figure, Outcome, TokenSource};

#[derive(Serialize)]
pub struct Report {
    pub v: u32,
    #[serde(flatten)]
    pub all: Summary,
    /// Empty unless it was asked for.
    pub models: BTreeMap<String, Summary>,
    pub skipped_lines: u64,
    /// Records outside the time range.
    pub filtered_out: u64,
}

#[derive(Default, Serialize)]
pub struct Summary {
    pub requests: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub unmeasured: BTreeMap<Unmeasured, u64>,
    /// Figures of sequences that were too uncertain to publish.
    pub withheld: BTreeMap<Figure, BTreeMap<Doubt, u64>>,
    pub start: Option<String>,
    /// From the first start to the last end. Every rate is over this.
    pub seconds: Option<f64>,
    /// From the first start to the last.
    pub arrivals_per_second: Option<f64>,
    pub successes_per_second: Option<f64>,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub output_tokens_by_source: BTreeMap<TokenSource, u64>,
    pub input_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub ttft_ms: Option<Percentiles>,
    pub tpot_ms: Option<Percentiles>,
    /// What the samples in `tpot_ms` were divided by.
    pub tpot_samples_by_source: BTreeMap<TokenSource, u64>,
    /// The mean, over the sequences whose tokens were counted.
    pub tokens_per_chunk: Option<f64>,
    pub max_gap_ms: Option<Percentiles>,
    pub duration_ms: Option<Percentiles>,
    pub goodput: Option<Goodput>,
    pub token_comparison: TokenComparison,
    pub slowest: Vec<Slow>,
}

impl Summary {
    /// How many of the TPOT samples are really the time of a chunk.
    pub fn tpots_per_chunk(&self) -> u64 {
        self.tpot_samples_by_source.get(&TokenSource::Chunks).copied().unwrap_or(0)
    }

    pub fn latencies(&self) -> [(&'static str, Option<Percentiles>); 4] {
        [
            ("TTFT", self.ttft_ms),
            ("TPOT", self.tpot_ms),
            ("Longest gap", self.max_gap_ms),
            ("Duration", self.duration_ms),
        ]
    }
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Percentiles {
    pub count: u64,
    pub mean: f64,
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

impl Percentiles {
    pub fn columns(self) -> [(&'static str, f64); 6] {
        let Self { mean, p50, p90, p95, p99, max, .. } = self;
        [("mean", mean), ("p50", p50), ("p90", p90), ("p95", p95), ("p99", p99), ("max", max)]
    }
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Goodput {
    pub met: u64,
    pub missed: u64,
    /// Requests that say nothing about the targets, or whose bounds lie on both sides of one.
    pub not_counted: u64,
    pub share: Option<f64>,
    pub per_second: Option<f64>,
}

/// Server and tokenizer counts, over only those sequences that have both.
#[derive(Clone, Copy, Default, Serialize)]
pub struct TokenComparison {
    pub pairs: u64,
    pub equal_pairs: u64,
    pub unavailable: u64,
    pub coverage: Option<f64>,
    pub partial: bool,
    pub server_tokens: Option<u64>,
    pub tokenizer_tokens: Option<u64>,
}

#[derive(Clone, Serialize)]
pub struct Slow {
    pub start: String,
    pub request_id: Option<String>,
    pub model: Option<String>,
    pub outcome: Outcome,
    pub duration_ms: f64,
    pub ttft_ms: Option<f64>,
    pub output_tokens: Option<u64>,
}
