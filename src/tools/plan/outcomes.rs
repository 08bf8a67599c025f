//! What became of the requests in a simulated run.

use std::iter::repeat;
use std::ops::Range;

use crate::tools::bench::ENDLESS_GROWTH;
use base::config::Slo;
use record::slo::{self, Latencies, Slowness};
use record::{Outcome, PromptWork, QueueFor};
use tokenclock_core::scheduler::{Limits, Step};

/// With fewer requests, a long wait near the end may be chance.
const TELLING_REQUESTS: usize = 200;

#[derive(Clone, Copy)]
pub struct Served {
    pub arrived_ms: f64,
    pub latencies: Latencies,
    /// What the log has for the same request, if it succeeded there.
    pub seen: Option<Latencies>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub struct Outcomes {
    pub served: Vec<Served>,
    /// The parts of `served` whose queue could grow without end, each with the time over which its requests arrived.
    pub open_loops: Vec<(Range<usize>, f64)>,
    /// The time that requests queued, by `QueueFor`.
    pub queued_ms: [f64; QueueFor::ALL.len()],
    /// The time that streams spent in steps, and the part of it which was others' prefill.
    pub streamed_ms: f64,
    pub stalled_ms: f64,
    /// The prompt tokens of each step that read any.
    pub prompt_steps: Vec<f64>,
    /// The sum, over those tokens, of how many come before each in its prompt.
    pub prompt_attention: f64,
    /// The most that ran at once, and the most tokens that they held.
    pub most_running: usize,
    pub most_tokens: u64,
}

#[derive(Clone, Copy, serde::Serialize)]
pub struct Statistics<T = f64> {
    pub mean: T,
    pub p50: T,
    pub p90: T,
    pub p99: T,
}

pub fn statistics(values: impl Iterator<Item = f64>) -> Option<Statistics> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let at = |percent: usize| {
        values.get((values.len() * percent).div_ceil(100).saturating_sub(1)).copied()
    };
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    Some(Statistics { mean, p50: at(50)?, p90: at(90)?, p99: at(99)? })
}

impl Outcomes {
    /// A step that took so many `ms`, of which its prompts added `prefill_ms`. The engine has so many `open` sequences.
    pub fn add_step(&mut self, step: &Step, limits: Limits, ms: f64, prefill_ms: f64, open: usize) {
        let PromptWork { tokens, attention, .. } = step.prompt_work();
        let reason = match () {
            () if tokens + f64::from(step.decoding) >= limits.batch_tokens.into() => {
                QueueFor::Prefill
            }
            () if step.running >= limits.slots as usize => QueueFor::Slots,
            () => QueueFor::Memory,
        };
        self.queued_ms[reason as usize] += ms * step.waiting as f64;
        self.queued_ms[QueueFor::Prefill as usize] +=
            prefill_ms * open.saturating_sub(step.waiting + step.running) as f64;
        let streams = step.running.saturating_sub(step.prefill.len()) as f64;
        self.streamed_ms += ms * streams;
        self.stalled_ms += prefill_ms * streams;
        self.prompt_steps.extend((tokens > 0.0).then_some(tokens));
        self.prompt_attention += attention;
        self.most_running = self.most_running.max(step.running);
        self.most_tokens = self.most_tokens.max(step.held_tokens);
    }

    /// Over the successes, as in a report.
    pub fn statistics(&self, figure: fn(&Latencies) -> Option<f64>) -> Option<Statistics> {
        statistics(
            self.served
                .iter()
                .filter(|it| it.outcome == Outcome::Ok)
                .filter_map(|it| figure(&it.latencies)),
        )
    }

    /// The share of requests that meet the targets, among those that say anything about them.
    pub fn met(&self, slo: &Slo) -> f64 {
        let verdict = |it: &Served| {
            let misses = it.latencies.miss(slo).is_some();
            slo::verdict_on(slo, it.latencies.ttft.is_some(), it.outcome, misses, misses)
        };
        let verdicts = || self.served.iter().filter_map(verdict);
        verdicts().filter(|met| *met).count() as f64 / verdicts().count().max(1) as f64
    }

    /// Whether the last quarter of the arrivals wait so much longer than the first that the queue would never drain. That
    /// is asked of all engines together, and of each segment that is large enough, which may be a peak or one replica.
    pub fn queue_grows(&self) -> bool {
        let grows = |loops: &[(Range<usize>, f64)]| {
            let wait = |quarter: Range<f64>| {
                let all = loops
                    .iter()
                    .flat_map(|(part, span)| self.served[part.clone()].iter().zip(repeat(*span)));
                let within = all.filter(|(it, span)| quarter.contains(&(it.arrived_ms / span)));
                let share_of_span = |(it, span): (&Served, f64)| {
                    it.latencies.ttft.unwrap_or(it.latencies.duration) / span.max(10e3)
                };
                Some(statistics(within.map(share_of_span))?.p50)
            };
            wait(0.0..0.25)
                .zip(wait(0.75..f64::MAX))
                .is_some_and(|(early, late)| late - early > 0.75 * ENDLESS_GROWTH)
        };
        let large = self.open_loops.chunks(1).filter(|it| it[0].0.len() >= TELLING_REQUESTS);
        large.chain([&self.open_loops[..]]).any(grows)
    }

    /// The prompt tokens of the step that a typical prompt token is read in.
    pub fn typical_prompt_step(&self) -> f64 {
        self.prompt_steps.iter().map(|tokens| tokens.powi(2)).sum::<f64>() / self.prompt_tokens()
    }

    /// Nine in ten of the steps that read prompts read at least so many tokens.
    pub fn small_prompt_step(&self) -> f64 {
        statistics(self.prompt_steps.iter().map(|tokens| -tokens)).map_or(0.0, |it| -it.p90)
    }

    fn prompt_tokens(&self) -> f64 {
        self.prompt_steps.iter().sum::<f64>().max(1.0)
    }

    /// The length of the prompt that a typical prompt token is part of. On average, half of it comes before that token.
    pub fn typical_prompt(&self) -> f64 {
        2.0 * self.prompt_attention / self.prompt_tokens()
    }

    /// Where most of the requests that missed their targets lost the time, if any did.
    pub fn commonest_miss(&self, slo: &Slo) -> Option<Slowness> {
        let count = |kind: &Slowness| {
            self.served.iter().filter(|it| it.latencies.miss(slo) == Some(*kind)).count()
        };
        [Slowness::WhileStreaming, Slowness::BeforeFirstToken]
            .into_iter()
            .max_by_key(count)
            .filter(|kind| count(kind) > 0)
    }
}
