//! Asks the twin about a scenario, and says how far its answer can be trusted. That the twin matches the log proves
//! nothing about steps that the log never had, so a range widens with the distance from what was seen.

use super::answer::{Check, Estimate, Headroom, Limit, Prediction, Statistics};
use super::outcomes::{Figures, Outcomes, Target, statistics};
use super::sample::Traffic;
use super::twin::{Load, Twin};
use base::config::Slo;
use record::{CostModel, Curve, QueueFor};
use tokenclock_core::scheduler::Limits;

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
    /// The fewest slots that the engine can have, if their number was assumed.
    pub fewest_slots: Option<u32>,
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
        max_gap_mean: error(|it| it.max_gap, 0),
    }
}

/// To three decimals, for shares and loads as well as times.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

/// A step is bound by memory or by arithmetic, and a little prefill hides in the former. So beyond the steps that were
/// seen, a token costs at least what the last ones added, and at most its share of the whole step. `dearness` chooses
/// between those, from zero to one.
fn extend_prefill(costs: &mut CostModel, dearness: f64, budget: f64) {
    let step_ms = costs.decode.at(1.0);
    let Some(prefill) = &mut costs.prefill else { return };
    let Some(seen) = prefill.step_tokens_seen.filter(|seen| *seen > 0.0) else { return };
    // Where a step's tokens are shared out by their times, some come out above the log's budget.
    let seen = seen.min(budget);
    let ms = prefill.tokens.at(seen);
    let least = 2.0 * (ms - prefill.tokens.at(seen / 2.0)) / seen;
    let most = least.max((step_ms + ms) / seen);
    prefill.tokens.0.retain(|[tokens, _]| *tokens < seen);
    prefill
        .tokens
        .0
        .extend([[seen, ms], [2.0 * seen, ms + seen * (least + dearness * (most - least))]]);
}

/// Beyond the batches that were seen, a sequence costs what one more token costs a step, which prompts have shown, and
/// something of its own. For a mixture of experts that is far below a straight line, since a large batch has already
/// loaded every expert. At a `dearness` of one, the curve is no lower than that line.
fn extend_decode(costs: &mut CostModel, dearness: f64) {
    let (seen, Some(prefill)) = (costs.sequences_seen[1], &costs.prefill) else { return };
    let slope = |curve: &Curve| 2.0 * (curve.at(seen) - curve.at(seen / 2.0)) / seen;
    let (ms, last_slope) = (costs.decode.at(seen), slope(&costs.decode).max(0.0));
    let own = (last_slope - slope(&prefill.tokens)).max(0.0);
    let point = |sequences: f64| {
        let (more, as_tokens) =
            (sequences - seen, prefill.tokens.at(sequences) - prefill.tokens.at(seen));
        let rises = [as_tokens.min(more * last_slope), as_tokens + more * own, more * last_slope];
        let rise = if dearness > 0.5 {
            rises[1].max(rises[2])
        } else {
            rises[usize::from(dearness > 0.0)]
        };
        [sequences, ms + rise]
    };
    if seen >= 2.0 {
        costs.decode.0.retain(|[sequences, _]| *sequences < seen);
        costs.decode.0.extend((0..8).map(|doublings| point(seen * f64::from(1 << doublings))));
    }
}

impl Forecaster<'_> {
    /// The scenario at its worst, given what was only assumed about the engine.
    fn at_worst(&self, mut scenario: Scenario) -> Scenario {
        if scenario.limits.slots == self.twin.limits.slots {
            scenario.limits.slots = self.fewest_slots.unwrap_or(scenario.limits.slots);
        }
        scenario
    }

    /// `doubt` is added to the costs of decoding and of prefill, as shares of them.
    pub fn run(&self, scenario: Scenario, doubt: [f64; 2]) -> Outcomes {
        (self.progress)();
        let [decode, prefill] = doubt.map(|share| (1.0 + share).max(0.3));
        let mut costs = self.twin.costs.scaled(decode, prefill, 1.0);
        let dearness = doubt.map(|share| if share == 0.0 { 0.5 } else { f64::from(share > 0.0) });
        extend_prefill(&mut costs, dearness[1], self.twin.limits.batch_tokens.into());
        extend_decode(&mut costs, dearness[0]);
        let load = scenario.load * f64::from(self.engines) / f64::from(scenario.replicas);
        Twin { costs, limits: scenario.limits, ..self.twin.clone() }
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
        let own_error = [self.check.tpot_mean.abs() / 2.0, self.check.tpot_mean.abs()];
        (
            [0, 1].map(|cost| {
                DOUBT[cost] + own_error[cost] + DOUBT_WITH_DISTANCE[cost] * distance[cost]
            }),
            refusal,
        )
    }

    pub fn can_predict(&self, scenario: Scenario) -> bool {
        self.doubt(&self.run(scenario, [0.0; 2])).1.is_none()
    }

    pub fn predict(&self, scenario: Scenario) -> Prediction {
        let run = |doubt| self.run(scenario, doubt);
        let middle = run([0.0; 2]);
        let (doubt, refusal) = self.doubt(&middle);
        let (best, worst) = (run(doubt.map(|share| -share)), run(doubt));
        let is_near_limit =
            self.fewest_slots.is_some_and(|slots| worst.most_running > slots as usize);
        let limited = is_near_limit.then(|| self.run(self.at_worst(scenario), doubt));
        let runs = [&middle, &best, &worst, limited.as_ref().unwrap_or(&worst)];
        let estimate = |values: [f64; 4], slack: f64| Estimate {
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
                runs[3].statistics(figure)?,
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
            max_gap_ms: figure(
                |it| it.max_gap,
                0.08 + self.check.max_gap_mean.ln_1p().abs().exp_m1(),
            ),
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
        let [low, high] = [(1.0, self.at_worst(scenario)), (-1.0, scenario)]
            .map(|(sign, it)| self.capacity(it, slo, doubt.map(|share| sign * share), load, 1.1).0);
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
