//! Asks the twin about a scenario, and says how far its answer can be trusted. That the twin matches the log proves
//! nothing about steps that the log never had, so a range widens with the distance from what was seen.

use super::answer::{Check, Estimate, Headroom, Limit, Prediction, Statistics};
use super::outcomes::{Figures, Outcomes, Target, statistics};
use super::sample::Traffic;
use super::twin::{Load, Twin};
use crate::config::Slo;
use crate::engine::scheduler::Limits;
use crate::record::{EngineCosts, QueueFor};

/// How wrong the costs of decoding and of prefill may be for steps like those seen, and how much more for each
/// factor of e between those and the scenario's.
const DOUBT: [f64; 2] = [0.015, 0.03];
const DOUBT_WITH_DISTANCE: [f64; 2] = [0.025, 0.09];
/// Beyond this factor no value is given.
const TOO_FAR: f64 = 6.0;
/// The loads between which headroom is looked for.
pub const LOADS: [f64; 2] = [1.0 / 16.0, 16.0];

#[derive(Clone, Copy)]
pub struct Scenario {
    pub limits: Limits,
    pub replicas: u32,
    pub load: f64,
}

pub struct Forecaster<'a> {
    pub twin: Twin,
    /// The twin on the log as it is.
    pub seen: Outcomes,
    pub check: Check,
    pub traffic: &'a Traffic,
    /// The engines that the traffic was spread over.
    pub engines: u32,
    pub slo: Option<Slo>,
    pub goal: f64,
    pub progress: &'a dyn Fn(),
}

pub fn check(seen: &Outcomes) -> Check {
    let error = |figure: fn(&Figures) -> Option<f64>, statistic: usize| {
        let pairs =
            || seen.served.iter().filter_map(|it| figure(&it.figures).zip(figure(&it.seen?)));
        let both =
            statistics(pairs().map(|pair| pair.0)).zip(statistics(pairs().map(|pair| pair.1)));
        both.map_or(0.0, |(ours, logs)| rounded(ours[statistic] / logs[statistic].max(1e-3) - 1.0))
    };
    Check {
        ttft_mean: error(|it| it.ttft, 0),
        ttft_p99: error(|it| it.ttft, 3),
        tpot_mean: error(|it| it.tpot, 0),
    }
}

/// To three decimals, for shares and loads as well as times.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

impl Forecaster<'_> {
    /// `doubt` is added to the costs of decoding and of prefill, as shares of them.
    pub fn run(&self, scenario: Scenario, doubt: [f64; 2]) -> Outcomes {
        (self.progress)();
        let ([decode, prefill], costs) =
            (doubt.map(|share| (1.0 + share).max(0.3)), self.twin.costs);
        let costs = EngineCosts {
            step_ms: costs.step_ms * decode,
            context_token_ns: costs.context_token_ns * decode.powi(2),
            sequence_us: costs.sequence_us * decode.powi(2),
            prompt_token_us: costs.prompt_token_us.map(|cost| cost * prefill),
            attention_ns: costs.attention_ns.map(|cost| cost * prefill),
            ..costs
        };
        let load = scenario.load * f64::from(self.engines) / f64::from(scenario.replicas);
        Twin { costs, limits: scenario.limits, ..self.twin }
            .run(&self.traffic.segments, Load::Times(load))
    }

    /// The doubt in the costs for such a run, and why it is too much if it is.
    fn doubt(&self, run: &Outcomes) -> ([f64; 2], Option<String>) {
        let batch = run.most_running as f64 / self.seen.most_running.max(1) as f64;
        let prompts = run.typical_prompt_step().max(1.0) / self.seen.typical_prompt_step().max(1.0);
        let distance = [batch.ln().max(0.0), prompts.ln().max(-0.5 * prompts.ln())];
        let refusal = match () {
            () if prompts > TOO_FAR => Some(format!(
                "its steps read {:.0} prompt tokens where the log's read {:.0}; a log with long prompts and a larger budget would tell",
                run.typical_prompt_step(),
                self.seen.typical_prompt_step()
            )),
            () if batch > TOO_FAR && run.most_running > 32 => Some(format!(
                "it runs {} requests at once where the log ran {}; a log of a busier time would tell",
                run.most_running, self.seen.most_running
            )),
            () => None,
        };
        // Steps of one size cannot tell what a token costs from what hides in the fixed part. Larger ones would.
        let seen_ms =
            self.twin.costs.prefill_ms(self.seen.typical_prompt_step(), 0.0).unwrap_or(0.0);
        let hidden = (1.0 - 1.0 / prompts).max(0.0) * self.twin.costs.step_ms
            / (self.twin.costs.step_ms + seen_ms)
            / 2.0;
        let own_error = [self.check.tpot_mean.abs() / 2.0, self.check.tpot_mean.abs() + hidden];
        (
            [0, 1].map(|cost| {
                DOUBT[cost] + own_error[cost] + DOUBT_WITH_DISTANCE[cost] * distance[cost]
            }),
            refusal,
        )
    }

    pub fn predict(&self, scenario: Scenario) -> Prediction {
        let run = |doubt| self.run(scenario, doubt);
        let middle = run([0.0; 2]);
        let (doubt, refusal) = self.doubt(&middle);
        let runs = [&middle, &run(doubt.map(|share| -share)), &run(doubt)];
        let estimate = |values: [f64; 3], slack: f64| Estimate {
            value: refusal.is_none().then_some(rounded(values[0])),
            low: rounded(values.into_iter().fold(f64::MAX, f64::min) / (1.0 + slack)),
            high: rounded(values.into_iter().fold(0.0, f64::max) * (1.0 + slack)),
        };
        // `slack` is for what the twin leaves out, such as jitter, which tells most on a tail.
        let figure = |figure: fn(&Figures) -> Option<f64>, slack: f64| {
            let all = [
                runs[0].statistics(figure)?,
                runs[1].statistics(figure)?,
                runs[2].statistics(figure)?,
            ];
            let [mean, p50, p90, p99] = [0, 1, 2, 3].map(|which| {
                estimate(all.map(|it| it[which]), slack + [0.0, 0.02, 0.02, 0.04][which])
            });
            Some(Statistics { mean, p50, p90, p99 })
        };
        let met = self.slo.as_ref().map(|slo| estimate(runs.map(|run| run.met(slo)), 0.01));
        Prediction {
            ttft_ms: figure(|it| it.ttft, 0.03 + self.check.ttft_mean.abs()),
            tpot_ms: figure(|it| it.tpot, 0.005),
            max_gap_ms: figure(|it| it.max_gap, 0.08),
            duration_ms: figure(|it| Some(it.duration), 0.01),
            met: met.map(|met| Estimate { high: met.high.min(1.0), ..met }),
            queue_grows: middle.queue_grows(),
            kv_tokens_needed: middle.most_tokens,
            refusal,
        }
    }

    /// The highest load that meets the goal and the run just above it, searching from `start` by `stride`.
    fn capacity(
        &self,
        scenario: Scenario,
        slo: &Slo,
        doubt: [f64; 2],
        start: f64,
        mut stride: f64,
    ) -> (f64, Option<Outcomes>) {
        let mut passed = None;
        let mut failed = None;
        let mut load = start.clamp(LOADS[0], LOADS[1]);
        loop {
            let run = self.run(Scenario { load, ..scenario }, doubt);
            match run.met(slo) >= self.goal && !run.queue_grows() {
                true => passed = Some(load),
                false => failed = Some((load, run)),
            }
            load = match (passed, &failed) {
                (Some(low), Some((high, _))) if high / low > 1.03 => f64::sqrt(low * high),
                (Some(low), None) if low < LOADS[1] => LOADS[1].min(low * stride),
                (None, Some((high, _))) if *high > LOADS[0] => LOADS[0].max(high / stride),
                _ => return (passed.unwrap_or(0.0), failed.map(|(_, run)| run)),
            };
            stride = (stride * stride).min(2.0);
        }
    }

    pub fn headroom(&self, scenario: Scenario, slo: &Slo) -> Headroom {
        let (load, beyond) = self.capacity(scenario, slo, [0.0; 2], 1.0, 1.5);
        let (doubt, refusal) =
            self.doubt(&self.run(Scenario { load: load.max(LOADS[0]), ..scenario }, [0.0; 2]));
        let [low, high] = [1.0, -1.0]
            .map(|sign| self.capacity(scenario, slo, doubt.map(|share| sign * share), load, 1.1).0);
        let slack = 1.04 + self.check.ttft_mean.abs() / 2.0;
        Headroom {
            load: refusal.is_none().then_some(rounded(load)),
            low: rounded(low.min(load) / slack),
            high: rounded(high.max(load) * slack),
            limit: beyond.map(|run| limit(&run, slo)),
        }
    }
}

fn limit(run: &Outcomes, slo: &Slo) -> Limit {
    let queue = QueueFor::ALL
        .into_iter()
        .max_by(|a, b| run.queued_ms[*a as usize].total_cmp(&run.queued_ms[*b as usize]));
    match (run.commonest_miss(slo), queue.filter(|reason| run.queued_ms[*reason as usize] > 0.0)) {
        (Some(Target::Pace), _)
            if run.streamed_ms[1] > 0.2 * run.streamed_ms[0]
                || slo.tpot.is_none() && slo.duration.is_none() =>
        {
            Limit::PrefillStalls
        }
        (Some(Target::Pace), _) => Limit::Pace,
        (_, Some(QueueFor::Slots)) => Limit::Slots,
        (_, Some(QueueFor::Memory)) => Limit::Memory,
        _ => Limit::Prefill,
    }
}
