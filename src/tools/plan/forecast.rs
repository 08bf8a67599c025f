//! Asks the simulation about a scenario, and says how far its answer can be trusted. That the simulation matches the log proves
//! nothing about steps that the log never had, so a range widens with the distance from what was seen.

use super::answer::{Check, Estimate, Headroom, Limit, Prediction, Statistics};
use super::engine::SimulatedEngine;
use super::extrapolation::{Outlook, extend_decode, extend_prefill, reshape_small_prefill};
use super::outcomes::{self, Outcomes, statistics};
use super::rivals::{Given, Rivals};
use super::segment::Traffic;
use super::users::Load;
use base::config::Slo;
use record::QueueFor;
use record::slo::{Latencies, Slowness};
use tokenclock_core::scheduler::{Limits, Order};

/// How wrong the costs may be, as shares of them.
#[derive(Clone, Copy)]
struct Doubt {
    decode: f64,
    prefill: f64,
}

/// For steps like those in the log, and what is added for each factor of e between those and the scenario's.
const DOUBT: Doubt = Doubt { decode: 0.015, prefill: 0.03 };
const DOUBT_WITH_DISTANCE: Doubt = Doubt { decode: 0.025, prefill: 0.09 };

/// How many times as large as in the log a run's batches, the prompt tokens of its steps, and its prompts are.
#[derive(Clone, Copy)]
struct Growth {
    batch: f64,
    steps: f64,
    prompts: f64,
}

/// Beyond this factor no value is given.
const TOO_FAR: f64 = 6.0;
/// Attention is a small part of what a prompt of up to so many tokens costs, so such prompts hardly show its cost.
const SHORT_PROMPT: f64 = 1500.0;
/// The loads between which headroom is looked for.
pub const LEAST_LOAD: f64 = 1.0 / 16.0;
pub const MOST_LOAD: f64 = 16.0;

#[derive(Clone, Copy)]
pub struct Scenario {
    pub limits: Limits,
    pub replicas: u32,
    pub load: f64,
}

#[derive(Clone)]
pub struct Forecaster<'a> {
    pub engine: SimulatedEngine,
    /// The simulation on the log as it is.
    pub seen: &'a Outcomes,
    /// That of `seen`, which every simulation needs.
    pub small_prompt_step: f64,
    pub check: Check,
    pub traffic: &'a Traffic,
    /// The engines that the traffic was spread over.
    pub engines: u32,
    pub rivals: &'a Rivals,
    pub given: Given,
    pub slo: Option<Slo>,
    pub goal: f64,
    pub progress: &'a dyn Fn(),
    /// See [`Load::Times`].
    pub is_brief: bool,
}

pub fn check(seen: &Outcomes) -> Check {
    let error = |figure: fn(&Latencies) -> Option<f64>,
                 statistic: fn(outcomes::Statistics) -> f64| {
        let pairs =
            || seen.served.iter().filter_map(|it| figure(&it.latencies).zip(figure(&it.seen?)));
        let both =
            statistics(pairs().map(|pair| pair.0)).zip(statistics(pairs().map(|pair| pair.1)));
        both.map_or(0.0, |(ours, logs)| rounded(statistic(ours) / statistic(logs).max(1e-3) - 1.0))
    };
    Check {
        ttft_mean: error(|it| it.ttft, |it| it.mean),
        ttft_p99: error(|it| it.ttft, |it| it.p99),
        tpot_mean: error(|it| it.tpot, |it| it.mean),
        max_gap_mean: error(|it| it.max_gap, |it| it.mean),
    }
}

/// To three decimals, for shares and loads as well as times.
pub fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

impl<'a> Forecaster<'a> {
    pub fn with_traffic(&self, traffic: &'a Traffic) -> Self {
        Self { traffic, ..self.clone() }
    }

    /// For searches, which take many runs.
    pub fn brief(&self) -> Self {
        Self { is_brief: true, ..self.clone() }
    }

    /// The same question of this engine and of each rival. A rival keeps its own settings unless the command line
    /// gives them or a piece of advice changes them.
    fn variants(&self, scenario: Scenario) -> impl Iterator<Item = (Self, Scenario)> {
        fn kept<T: PartialEq>(asked: T, present: T, rivals: T) -> T {
            if asked == present { rivals } else { asked }
        }
        let (asked, present) = (scenario.limits, self.given.over(self.engine.limits));
        [&self.engine].into_iter().chain(self.rivals.all()).map(move |engine| {
            let own = self.given.over(engine.limits);
            let limits = Limits {
                slots: kept(asked.slots, present.slots, own.slots),
                batch_tokens: kept(asked.batch_tokens, present.batch_tokens, own.batch_tokens),
                kv_tokens: kept(asked.kv_tokens, present.kv_tokens, own.kv_tokens),
                order: kept(asked.order, present.order, own.order),
                ..asked
            };
            (Self { engine: engine.clone(), ..self.clone() }, Scenario { limits, ..scenario })
        })
    }

    /// With the costs as they most likely are.
    pub fn run(&self, scenario: Scenario) -> Outcomes {
        self.run_with(scenario, Outlook::Likely, DOUBT)
    }

    /// With the highest costs that the log allows.
    pub fn run_at_worst(&self, scenario: Scenario) -> Outcomes {
        self.run_with(scenario, Outlook::Dear, self.doubt(&self.run(scenario)).0)
    }

    fn run_with(&self, scenario: Scenario, outlook: Outlook, doubt: Doubt) -> Outcomes {
        (self.progress)();
        let factor = |share: f64| (1.0 + [-share, 0.0, share][outlook as usize]).max(0.3);
        let mut costs = self.engine.costs.scaled(factor(doubt.decode), factor(doubt.prefill), 1.0);
        let Limits { order, batch_tokens, .. } = self.engine.logged;
        let reads_prompts = !self.engine.prefill_elsewhere;
        let budget = (reads_prompts && order == Order::Vllm).then_some(batch_tokens);
        extend_prefill(&mut costs, outlook, budget);
        extend_decode(&mut costs, outlook, reads_prompts);
        reshape_small_prefill(
            &mut costs,
            outlook,
            self.seen.most_running as f64..self.small_prompt_step,
        );
        let replicas = f64::from(scenario.replicas) / f64::from(self.engines);
        let load = Load::Times { users: scenario.load, replicas, is_brief: self.is_brief };
        SimulatedEngine { costs, limits: scenario.limits, ..self.engine.clone() }
            .run(&self.traffic.segments, load)
    }

    fn growth(&self, run: &Outcomes) -> Growth {
        Growth {
            batch: run.most_running as f64 / self.seen.most_running.max(1) as f64,
            steps: run.typical_prompt_step().max(1.0) / self.seen.typical_prompt_step().max(1.0),
            prompts: run.typical_prompt() / self.seen.typical_prompt().max(SHORT_PROMPT),
        }
    }

    /// Why the steps of this run are too unlike the log's to give a value, if they are.
    fn unlike_steps(&self, run: &Outcomes, Growth { batch, steps, .. }: Growth) -> Option<String> {
        if steps > TOO_FAR {
            return Some(format!(
                "its steps read {:.0} prompt tokens where the log's read {:.0}; a log with long prompts and a larger budget would tell",
                run.typical_prompt_step(),
                self.seen.typical_prompt_step()
            ));
        }
        (batch > TOO_FAR && run.most_running > 32).then(|| {
            format!(
                "it runs {} requests at once where the log ran {}; a log of a busier time would tell",
                run.most_running, self.seen.most_running
            )
        })
    }

    /// The doubt in the costs for such a run, and why it is too much if it is.
    fn doubt(&self, run: &Outcomes) -> (Doubt, Option<String>) {
        let growth @ Growth { batch, steps, prompts } = self.growth(run);
        let unlike_prompts = (prompts > TOO_FAR).then(|| {
            format!(
                "its prompts have about {:.0} tokens where the log's had {:.0}; a log with such prompts would tell",
                run.typical_prompt(),
                self.seen.typical_prompt()
            )
        });
        let refusal = unlike_prompts.or_else(|| self.unlike_steps(run, growth));
        // Smaller steps than the log's are less of a guess than larger ones. Attention adds to each token in
        // proportion to its prompt's length, so the doubt from longer prompts grows in that proportion too.
        let prompt_distance = steps.ln().max(-0.5 * steps.ln()) + (prompts - 1.0).max(0.0);
        let own_error = self.check.tpot_mean.abs();
        let decode =
            DOUBT.decode + own_error / 2.0 + DOUBT_WITH_DISTANCE.decode * batch.ln().max(0.0);
        let prefill = DOUBT.prefill + own_error + DOUBT_WITH_DISTANCE.prefill * prompt_distance;
        (Doubt { decode, prefill }, refusal)
    }

    /// Whether the log has shown steps like those of these settings. No setting changes the prompts, so they do not count.
    pub fn knows_steps_of(&self, scenario: Scenario) -> bool {
        let run = self.run(scenario);
        self.unlike_steps(&run, self.growth(&run)).is_none()
    }

    pub fn predict(&self, scenario: Scenario) -> Prediction {
        let likely = self.run(scenario);
        let (doubt, refusal) = self.doubt(&likely);
        let extremes = |(it, scenario): (Self, _)| {
            [Outlook::Cheap, Outlook::Dear].map(|outlook| it.run_with(scenario, outlook, doubt))
        };
        let others: Vec<_> = self.variants(scenario).flat_map(extremes).collect();
        // `slack` is for what the simulation leaves out, such as jitter, which matters most in a tail.
        let estimate = |value: f64, others: Vec<f64>, slack: f64| Estimate {
            value: refusal.is_none().then_some(rounded(value)),
            low: rounded(others.iter().copied().fold(value, f64::min) / (1.0 + slack)),
            high: rounded(others.into_iter().fold(value, f64::max) * (1.0 + slack)),
        };
        let figure = |figure: fn(&Latencies) -> Option<f64>, slack: f64| {
            let found = likely.statistics(figure)?;
            let others: Vec<_> = others.iter().filter_map(|run| run.statistics(figure)).collect();
            let one = |of: fn(&outcomes::Statistics) -> f64, more: f64| {
                estimate(of(&found), others.iter().map(of).collect(), slack + more)
            };
            Some(Statistics {
                mean: one(|it| it.mean, 0.0),
                p50: one(|it| it.p50, 0.02),
                p90: one(|it| it.p90, 0.02),
                p99: one(|it| it.p99, 0.04),
            })
        };
        let met =
            |slo| estimate(likely.met(slo), others.iter().map(|run| run.met(slo)).collect(), 0.01);
        let met = self.slo.as_ref().map(met);
        Prediction {
            ttft_ms: figure(|it| it.ttft, 0.03 + self.check.ttft_mean.abs()),
            tpot_ms: figure(|it| it.tpot, 0.005),
            max_gap_ms: figure(
                |it| it.max_gap,
                0.08 + self.check.max_gap_mean.ln_1p().abs().exp_m1(),
            ),
            duration_ms: figure(|it| Some(it.duration), 0.01),
            met: met.map(|met| Estimate { high: met.high.min(1.0), ..met }),
            queue_grows: likely.queue_grows(),
            kv_tokens_needed: likely.most_tokens,
            refusal,
        }
    }

    /// The highest load that meets the goal and the run just above it, searching from `start` by `stride`.
    fn capacity(
        &self,
        scenario: Scenario,
        slo: &Slo,
        (outlook, doubt): (Outlook, Doubt),
        start: f64,
        mut stride: f64,
    ) -> (f64, Option<Outcomes>) {
        let mut passed = None;
        let mut failed = None;
        let mut load = start.clamp(LEAST_LOAD, MOST_LOAD);
        loop {
            let run = self.brief().run_with(Scenario { load, ..scenario }, outlook, doubt);
            match run.met(slo) >= self.goal && !run.queue_grows() {
                true => passed = Some(load),
                false => failed = Some((load, run)),
            }
            load = match (passed, &failed) {
                (Some(low), Some((high, _))) if high / low > 1.03 => f64::sqrt(low * high),
                (Some(low), None) if low < MOST_LOAD => MOST_LOAD.min(low * stride),
                (None, Some((high, _))) if *high > LEAST_LOAD => LEAST_LOAD.max(high / stride),
                _ => return (passed.unwrap_or(0.0), failed.map(|(_, run)| run)),
            };
            stride = (stride * stride).min(2.0);
        }
    }

    /// What the KV cache must hold, both at the scenario's load and at its `headroom`.
    pub fn kv_tokens_for(&self, scenario: Scenario, headroom: Headroom) -> u64 {
        let load = headroom.cautious_load().min(MOST_LOAD).max(scenario.load);
        self.brief().run(Scenario { load, ..scenario }).most_tokens
    }

    pub fn headroom(&self, scenario: Scenario, slo: &Slo) -> Headroom {
        let (load, beyond) = self.capacity(scenario, slo, (Outlook::Likely, DOUBT), 1.0, 1.5);
        let (doubt, refusal) =
            self.doubt(&self.brief().run(Scenario { load: load.max(LEAST_LOAD), ..scenario }));
        let capacity = |it: &Self, scenario, outlook| {
            it.capacity(scenario, slo, (outlook, doubt), load, 1.1).0
        };
        let each = |outlook| {
            self.variants(scenario).map(move |(it, scenario)| capacity(&it, scenario, outlook))
        };
        let low = each(Outlook::Dear).fold(load, f64::min);
        let high = each(Outlook::Cheap).fold(load, f64::max);
        let slack = 1.04 + self.check.ttft_mean.abs() / 2.0;
        Headroom {
            load: refusal.is_none().then_some(rounded(load)),
            low: rounded(low / slack),
            high: rounded(high * slack),
            limit: beyond.map(|run| limit(&run, slo)),
        }
    }
}

fn limit(run: &Outcomes, slo: &Slo) -> Limit {
    let queue = QueueFor::ALL
        .into_iter()
        .max_by(|a, b| run.queued_ms[*a as usize].total_cmp(&run.queued_ms[*b as usize]));
    match (run.commonest_miss(slo), queue.filter(|reason| run.queued_ms[*reason as usize] > 0.0)) {
        (Some(Slowness::WhileStreaming), _)
            if run.stalled_ms > 0.2 * run.streamed_ms
                || slo.tpot.is_none() && slo.duration.is_none() =>
        {
            Limit::PrefillStalls
        }
        (Some(Slowness::WhileStreaming), _) => Limit::Pace,
        (_, Some(QueueFor::Slots)) => Limit::Slots,
        (_, Some(QueueFor::Memory)) => Limit::Memory,
        _ => Limit::Prefill,
    }
}
