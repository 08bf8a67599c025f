//! What some records add up to. Its JSON form is public: add keys, and change none.

use std::collections::BTreeMap;

use serde::Serialize;

use super::brief::Brief;
use super::link::{Link, Rank, YES};
use super::merge::Merge;
use super::spending::Spending;
use base::config::Slo;
use base::ranking;
use record::{ByCause, Doubt, Figure, Outcome, Part, Record, TokenSource, Unmeasured, slo};

/// How many of the slowest requests are listed.
const SLOWEST: usize = 5;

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
    /// The successes that it leaves out, since their prompts were not counted.
    pub uncounted_inputs: u64,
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
    #[serde(skip)]
    pub(super) cached_tokens: u64,
    #[serde(skip)]
    pub(super) cacheable_tokens: u64,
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

    /// Each with its name, and the requests behind it. The first four are of successes, and not every log has the rest.
    pub fn latencies(&self) -> [(&'static str, Option<Percentiles>, Option<Link>); 10] {
        let most = |rank| Some(Link::most(rank));
        [
            ("TTFT", self.ttft_ms, most(Rank::Ttft)),
            ("TPOT", self.tpot_ms, most(Rank::Tpot)),
            ("Longest gap", self.max_gap_ms, most(Rank::Gap)),
            ("Duration", self.duration_ms, most(Rank::Duration)),
            ("Queue", self.queue_ms, most(Rank::Part(Part::Queue))),
            ("Prefill", self.prefill_ms, most(Rank::Part(Part::OwnPrefill))),
            ("Abandoned wait", self.abandoned_wait_ms, Some(Link::to("gave_up", YES))),
            ("Behind schedule", self.schedule_delay_ms, None),
            ("TTFT from due", self.ttft_from_due_ms, most(Rank::Ttft)),
            ("Duration from due", self.duration_from_due_ms, most(Rank::Duration)),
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
            lost_ms: record.wait_ms(),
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

impl Summary {
    /// The counts of one record.
    pub(super) fn of(record: &Record, targets: Option<&Slo>) -> Self {
        let goodput = |verdict: Option<bool>| Goodput {
            met: (verdict == Some(true)).into(),
            missed: (verdict == Some(false)).into(),
            not_counted: verdict.is_none().into(),
            ..Goodput::default()
        };
        let (cached, input) =
            record.usage.and_then(|it| it.cached_tokens.zip(it.input_tokens)).unwrap_or_default();
        let input_tokens = record.processed_input_tokens().map(|(_, tokens)| tokens);
        let mut summary = Self {
            requests: 1,
            spending: Spending::of(record),
            outcomes: [(record.outcome, 1)].into(),
            unmeasured: record.unmeasured.map(|reason| (reason, 1)).into_iter().collect(),
            input_tokens,
            uncounted_inputs: (input_tokens.is_none() && record.outcome == Outcome::Ok).into(),
            output_tokens: record.total_output_tokens(),
            goodput: targets.map(|targets| goodput(slo::verdict(targets, record))),
            stalled_ms: record.stalled_ms,
            stalled_others_ms: record.stalled_others_ms,
            cached_tokens: cached.min(input).into(),
            cacheable_tokens: input.into(),
            ..Self::default()
        };
        for (source, count) in record.output_tokens() {
            summary.output_tokens_by_source.entry(source).or_default().merge_in(count);
        }
        for sequence in &record.sequences {
            for (figure, doubt) in sequence.withheld.each() {
                *summary.withheld.entry(figure).or_default().entry(doubt).or_default() += 1;
            }
            let has_tpot = record.outcome == Outcome::Ok && sequence.sample(Figure::Tpot).is_some();
            if let Some(source) = sequence.token_source.filter(|_| has_tpot) {
                *summary.tpot_samples_by_source.entry(source).or_default() += 1;
            }
            let stated = sequence
                .output_tokens
                .filter(|_| sequence.token_source == Some(TokenSource::Server));
            let pair = stated.zip(sequence.tokenizer_tokens);
            summary.token_comparison.merge_in(TokenComparison {
                pairs: pair.is_some().into(),
                equal_pairs: pair.is_some_and(|(server, tokenizer)| server == tokenizer).into(),
                unavailable: pair.is_none().into(),
                server_tokens: pair.map(|(server, _)| server),
                tokenizer_tokens: pair.map(|(_, tokenizer)| tokenizer),
                ..TokenComparison::default()
            });
        }
        summary
    }

    /// Adds all but the rates and percentiles, which are worked out at the end.
    pub(super) fn add_counts(&mut self, other: Self) {
        self.requests += other.requests;
        self.cached_tokens += other.cached_tokens;
        self.cacheable_tokens += other.cacheable_tokens;
        self.spending.merge_in(other.spending);
        self.token_comparison.merge_in(other.token_comparison);
        self.input_tokens.merge_in(other.input_tokens);
        self.uncounted_inputs += other.uncounted_inputs;
        self.output_tokens.merge_in(other.output_tokens);
        self.outcomes.merge_in(other.outcomes);
        self.unmeasured.merge_in(other.unmeasured);
        self.output_tokens_by_source.merge_in(other.output_tokens_by_source);
        self.tpot_samples_by_source.merge_in(other.tpot_samples_by_source);
        self.withheld.merge_in(other.withheld);
        self.goodput.merge_in(other.goodput);
        self.stalled_ms.merge_in(other.stalled_ms);
        self.stalled_others_ms.merge_in(other.stalled_others_ms);
        other.slowest.into_iter().for_each(|it| self.offer_duration(it.duration_ms, || it));
        other.longest_waits.into_iter().for_each(|it| self.offer_wait(it.lost_ms, || it));
    }

    pub(super) fn offer_duration(&mut self, ms: f64, request: impl FnOnce() -> Slow) {
        ranking::offer(&mut self.slowest, SLOWEST, |it| it.duration_ms, ms, request);
    }

    pub(super) fn offer_wait(&mut self, ms: f64, request: impl FnOnce() -> Slow) {
        ranking::offer(&mut self.longest_waits, SLOWEST, |it| it.lost_ms, ms, request);
    }
}

impl Merge for Goodput {
    fn merge_in(&mut self, other: Self) {
        self.met += other.met;
        self.missed += other.missed;
        self.not_counted += other.not_counted;
    }
}

impl Merge for TokenComparison {
    fn merge_in(&mut self, other: Self) {
        self.pairs += other.pairs;
        self.equal_pairs += other.equal_pairs;
        self.unavailable += other.unavailable;
        self.server_tokens.merge_in(other.server_tokens);
        self.tokenizer_tokens.merge_in(other.tokenizer_tokens);
    }
}
