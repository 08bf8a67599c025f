//! A finished summary. Its JSON form is public: add keys, and change none.

use std::collections::BTreeMap;

use serde::Serialize;

use super::backdrop::Backdrop;
use super::headline::Finding;
use super::periods::Merge;
use super::speed::SpeedChange;
use super::spending::Spending;
use record::{ByCause, Doubt, EngineCosts, Figure, Outcome, Record, TokenSource, Unmeasured};

#[derive(Serialize)]
pub struct Report {
    pub v: u32,
    #[serde(flatten)]
    pub all: Summary,
    /// Empty unless it was asked for.
    pub models: BTreeMap<String, Summary>,
    /// The key of `groups`, if any were asked for.
    pub by: Option<String>,
    pub groups: BTreeMap<String, Summary>,
    /// The filters in words, with their times in UTC.
    #[serde(skip)]
    pub selection: String,
    pub skipped_lines: u64,
    /// Records that the filters left out.
    pub filtered_out: u64,
    /// Some of the traffic of its time was left out, so its tenants need not include the culprit.
    #[serde(skip)]
    pub is_partial: bool,
    pub findings: Vec<Finding>,
    /// By the values of their labels. Requests with none are under the empty name.
    pub tenants: BTreeMap<String, Spending>,
    /// The median, for each model that has engines of its own.
    pub engine_costs: BTreeMap<String, EngineCosts>,
    /// Of the fullest engine, from 0 to 1. `None` if its costs are unknown or some of its traffic was left out.
    pub engine_fullness: Option<f64>,
    /// Near one if more traffic would mostly have queued, whether for work, slots or memory.
    pub engine_saturation: Option<f64>,
    #[serde(skip)]
    pub backdrop: Backdrop,
}

impl Report {
    /// How the engines' speed and the traffic differ in a later run, by model.
    pub fn speed_changes(&self, later: &Self) -> BTreeMap<String, SpeedChange> {
        let seconds =
            [self, later].map(|it| Some(it.all.requests as f64 / it.all.arrivals_per_second?));
        self.backdrop.speeds.changes(&later.backdrop.speeds, seconds)
    }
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
    pub longest_waits: Vec<Slow>,
    /// Of streams that were given up before their first token.
    pub abandoned_wait_ms: Option<Percentiles>,
    pub queue_ms: Option<Percentiles>,
    pub prefill_ms: Option<Percentiles>,
    /// `None` if no record says.
    pub stalled_ms: Option<ByCause>,
    pub stalled_others_ms: Option<f64>,
    #[serde(flatten)]
    pub spending: Spending,
    pub culprits: Vec<Culprit>,
    /// Over the requests that state their cached tokens.
    pub cached_input_share: Option<f64>,
    /// These three are known for a load test that had a schedule.
    pub schedule_delay_ms: Option<Percentiles>,
    pub ttft_from_due_ms: Option<Percentiles>,
    pub duration_from_due_ms: Option<Percentiles>,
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

    /// Those that not every log has.
    pub fn waits(&self) -> [(&'static str, Option<Percentiles>); 6] {
        [
            ("Queue", self.queue_ms),
            ("Prefill", self.prefill_ms),
            ("Abandoned wait", self.abandoned_wait_ms),
            ("Behind schedule", self.schedule_delay_ms),
            ("TTFT from due", self.ttft_from_due_ms),
            ("Duration from due", self.duration_from_due_ms),
        ]
    }

    pub fn refusals(&self) -> u64 {
        self.outcomes.get(&Outcome::Rejected).copied().unwrap_or(0)
    }

    pub fn failures(&self) -> u64 {
        self.outcomes
            .iter()
            .filter(|(outcome, _)| outcome.is_failure())
            .map(|(_, count)| count)
            .sum()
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
    pub intervals: Intervals,
}

/// Where a figure lies with 95% confidence. An end is `None` if there are too few samples to tell it.
pub type Interval = [Option<f64>; 2];

#[derive(Clone, Copy, Default, Serialize)]
pub struct Intervals {
    pub mean: Interval,
    pub p50: Interval,
    pub p90: Interval,
    pub p95: Interval,
    pub p99: Interval,
}

impl Intervals {
    /// In the order of `Percentiles::columns`. A maximum has none.
    pub fn columns(self) -> [Interval; 6] {
        [self.mean, self.p50, self.p90, self.p95, self.p99, [None; 2]]
    }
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

/// Who a request was.
#[derive(Clone, Default, Serialize)]
pub struct Brief {
    pub start: Option<String>,
    pub request_id: Option<String>,
    pub model: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub input_tokens: Option<u32>,
    pub request_bytes: Option<u64>,
}

impl Brief {
    pub fn of(record: &Record) -> Self {
        Self {
            start: Some(record.start.to_string()),
            request_id: record.request_id.clone(),
            model: record.model.clone(),
            labels: record.labels.clone(),
            input_tokens: record.input_tokens,
            request_bytes: record.request_bytes,
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Slow {
    #[serde(flatten)]
    pub request: Brief,
    pub outcome: Outcome,
    pub duration_ms: f64,
    pub ttft_ms: Option<f64>,
    pub output_tokens: Option<u64>,
    /// All its time but its own decoding.
    pub lost_ms: f64,
    pub cause: Option<&'static str>,
}

impl Slow {
    pub fn of(record: &Record) -> Self {
        Self {
            request: Brief::of(record),
            outcome: record.outcome,
            duration_ms: record.duration_ms.unwrap_or(0.0),
            ttft_ms: record.ttft_ms,
            output_tokens: record.total_output_tokens(),
            lost_ms: record.lost_ms(),
            cause: record.main_cause(),
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Culprit {
    #[serde(flatten)]
    pub request: Brief,
    pub stalled_others_ms: f64,
    pub delay_caused_ms: Option<f64>,
}

pub(super) fn add_to(sum: &mut Option<u64>, count: u64) {
    *sum = Some(sum.unwrap_or(0).saturating_add(count));
}

fn add_each<K: Ord>(sums: &mut BTreeMap<K, u64>, counts: BTreeMap<K, u64>) {
    for (key, count) in counts {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(count);
    }
}

impl Summary {
    /// Adds all that is counted record by record. Its lists keep their `listed` worst requests.
    pub(super) fn add_counts(&mut self, other: Self, listed: usize) {
        self.requests += other.requests;
        self.spending.merge(other.spending);
        add_each(&mut self.outcomes, other.outcomes);
        add_each(&mut self.unmeasured, other.unmeasured);
        add_each(&mut self.output_tokens_by_source, other.output_tokens_by_source);
        add_each(&mut self.tpot_samples_by_source, other.tpot_samples_by_source);
        for (figure, counts) in other.withheld {
            add_each(self.withheld.entry(figure).or_default(), counts);
        }
        let (ours, theirs) = (&mut self.token_comparison, other.token_comparison);
        ours.pairs += theirs.pairs;
        ours.equal_pairs += theirs.equal_pairs;
        ours.unavailable += theirs.unavailable;
        for (sum, count) in [
            (&mut ours.server_tokens, theirs.server_tokens),
            (&mut ours.tokenizer_tokens, theirs.tokenizer_tokens),
            (&mut self.input_tokens, other.input_tokens),
            (&mut self.output_tokens, other.output_tokens),
        ] {
            if let Some(count) = count {
                add_to(sum, count);
            }
        }
        if let Some(theirs) = other.goodput {
            let ours = self.goodput.get_or_insert_default();
            ours.met += theirs.met;
            ours.missed += theirs.missed;
            ours.not_counted += theirs.not_counted;
        }
        if let Some(stalled) = other.stalled_ms {
            self.stalled_ms.get_or_insert_default().add(stalled);
        }
        if let Some(ms) = other.stalled_others_ms {
            *self.stalled_others_ms.get_or_insert_default() += ms;
        }
        self.slowest.extend(other.slowest);
        self.slowest.sort_by(|a, b| b.duration_ms.total_cmp(&a.duration_ms));
        self.slowest.truncate(listed);
        self.longest_waits.extend(other.longest_waits);
        self.longest_waits.sort_by(|a, b| b.lost_ms.total_cmp(&a.lost_ms));
        self.longest_waits.truncate(listed);
    }
}
