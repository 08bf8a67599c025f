//! From a sample of the log to a simulated engine that is known to reproduce it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::answer::Check;
use super::engine::SimulatedEngine;
use super::forecast;
use super::inference::{Inferred, TokensPer, infer};
use super::outcomes::{Outcomes, statistics};
use super::rivals::Given;
use super::routing::Routing;
use super::sample::Sampler;
use super::users::Load;
use findings::text::{percent, printable};
use findings::{SlowEngine, Speeds, typical_costs};
use record::{Batch, CostModel, EngineCosts, Outcome, Part, Record};

const LEAST_REQUESTS: usize = 30;
/// The most that the simulation may err on the log itself.
const TOLERATED: Check = Check { ttft_mean: 0.4, ttft_p99: 1.0, tpot_mean: 0.2, max_gap_mean: 3.0 };
/// A request shows how many steps it took only if its unknown time is under this share of its own decoding.
const MOST_UNKNOWN: f64 = 0.1;
/// More tokens in a chunk come of a gateway that buffers, and not of the engine.
const MOST_TOKENS_PER_STEP: f64 = 64.0;
/// The share of requests from which pauses or cancellations can move a p99.
const NOTABLE: f64 = 0.01;

pub struct Fitted {
    pub model: String,
    pub costs: EngineCosts,
    /// How many requests it rests on.
    pub sampled: usize,
    pub inferred: Inferred,
    /// The simulation of the log as it is, and its error.
    pub seen: Outcomes,
    pub check: Check,
    /// A sentence on the slowest of the replicas that the fit leaves out.
    pub slow_replica: Option<String>,
    pub notes: Vec<String>,
}

/// Whether a request loaded the engines of this model. An adapter's did, although it names another.
pub fn is_for(model: &str, record: &Record) -> bool {
    record.engine_family().or(record.model.as_deref()).is_none_or(|name| name == model)
}

/// `progress` is called once for each simulation.
pub fn fit(log: &Sampler, given: Given, progress: &dyn Fn()) -> Result<Fitted> {
    let (model, mut notes) = busiest_model(log)?;
    let of_model = || log.records().filter(|record| is_for(&model, record));
    // All replicas are simulated with one set of costs, so one that is slower than the others would mislead the search.
    let mut speeds = Speeds::default();
    of_model().for_each(|record| speeds.add(record));
    let mut slow = speeds.slow_engines();
    let is_among = |slow: &[SlowEngine], record: &Record| {
        slow.iter().any(|it| it.instance == record.instance.as_deref().unwrap_or_default())
    };
    if of_model().filter(|it| it.engine_costs.is_some() && !is_among(&slow, it)).count()
        < LEAST_REQUESTS
    {
        slow.clear();
    }
    let is_ours = |record: &Record| is_for(&model, record) && !is_among(&slow, record);
    let ours = || log.records().filter(|record| is_ours(record));
    let costs = typical_costs(ours().filter_map(|record| record.engine_costs.as_ref()))
        .context("the log holds no engine costs")?;
    let recorded = log.traffic(is_ours, Routing::Recorded)?;
    let sampled = recorded.requests().count();
    ensure!(
        sampled >= LEAST_REQUESTS,
        "the log has {sampled} requests to go by, and a plan needs {LEAST_REQUESTS}"
    );
    ensure!(
        costs.prompt_token_us.is_some(),
        "the log does not show what a prompt costs the engine; that takes a minute in which prompts arrive while others stream"
    );
    let start = |limits| SimulatedEngine::new(costs.model(), costs.prefill_elsewhere, limits);
    let inferred = infer(&recorded, &start, tokens_per(ours(), &costs.model()), given, progress);
    let seen = inferred.engine.run(&recorded.segments, Load::AsRecorded);
    let check = forecast::check(&seen);
    ensure!(
        check.ttft_mean.abs() <= TOLERATED.ttft_mean
            && check.ttft_p99.abs() <= TOLERATED.ttft_p99
            && check.tpot_mean.abs() <= TOLERATED.tpot_mean
            && check.max_gap_mean.ln_1p().abs() <= TOLERATED.max_gap_mean.ln_1p(),
        "the model cannot predict even this log: it errs by {} in mean TTFT, {} in p99 TTFT, {} in mean TPOT and {} in the longest gaps. It needs all of the engine's traffic, from a time in which its speed and settings stayed the same; --since and --until choose one{}",
        percent(check.ttft_mean),
        percent(check.ttft_p99),
        percent(check.tpot_mean),
        percent(check.max_gap_mean),
        if ours().map(|it| &it.instance).all_equal() {
            ""
        } else {
            ". If the replicas' settings differ, choose one with --where instance=NAME"
        }
    );
    let failed = of_model().filter(|record| record.outcome.is_failure()).count();
    notes.extend((failed > 0).then(|| {
        let share = percent(failed as f64 / of_model().count() as f64);
        format!("{failed} of the sampled requests failed, which is {share}. Failures are not predicted, so the share that meets the targets holds only once they are cured. Those that failed before any output are left out of the load, unless they timed out.")
    }));
    let left = ours().filter(|it| it.outcome == Outcome::Cancelled && !it.has_output()).count();
    notes.extend((left as f64 > NOTABLE * sampled as f64).then(|| {
        format!("{left} of the sampled requests were cancelled before any output. Each is taken to wait as long again. If it then leaves within the targets, it counts neither as meeting nor as missing them, so choose targets below your clients' patience.")
    }));
    let paused = ours().filter(|it| it.stalled_ms.is_some_and(|ms| ms.pause > 0.0)).count();
    notes.extend((paused as f64 > NOTABLE * sampled as f64).then(|| {
        format!("{paused} of the sampled requests met a pause of the whole engine. The predictions leave pauses out, so they hold only once those are cured.")
    }));
    notes.extend(costs.prefill_elsewhere.then(|| {
        "Prompts are read on other GPUs, which are taken to work as one, in order.".into()
    }));
    let slow_replica = slow.first().map(|it| it.words.clone());
    Ok(Fitted { model, costs, sampled, inferred, seen, check, slow_replica, notes })
}

fn tokens_per<'a>(records: impl Iterator<Item = &'a Record>, costs: &CostModel) -> TokensPer {
    let streams: Vec<_> = records.filter(|it| it.stream && it.outcome == Outcome::Ok).collect();
    let per_chunk =
        streams.iter().flat_map(|it| &it.sequences).filter_map(|it| it.tokens_per_chunk);
    let tokens_and_steps = |record: &&Record| {
        let tokens = record.sequences.first()?.output_tokens? as f64 - 1.0;
        let alone =
            Batch { sequences: 1.0, context: record.prompt_tokens()? as f64 + tokens / 2.0 };
        let ledger =
            record.time_ms.filter(|it| it[Part::Unknown] < MOST_UNKNOWN * it[Part::OwnDecode])?;
        Some((tokens, ledger[Part::OwnDecode] / costs.decode_ms(alone)))
    };
    let add = |sums: (f64, f64), more: (f64, f64)| (sums.0 + more.0, sums.1 + more.1);
    let (tokens, steps) = streams.iter().filter_map(tokens_and_steps).fold((0.0, 0.0), add);
    let [chunk, step] = [statistics(per_chunk).map_or(1.0, |it| it.mean), tokens / steps.max(1.0)]
        .map(|it| it.min(MOST_TOKENS_PER_STEP));
    TokensPer { chunk, step }
}

/// Of the models whose engines' costs are known, with a note on the others.
fn busiest_model(log: &Sampler) -> Result<(String, Vec<String>)> {
    ensure!(log.offered > 0, "the log holds no request to plan from");
    ensure!(
        !log.records().all(|record| record.outcome.is_failure()),
        "every request in the log failed; `tokenclock report` says how"
    );
    let mut counts = BTreeMap::<_, u64>::new();
    log.records()
        .filter(|it| it.engine_costs.is_some())
        .filter_map(Record::engine_family)
        .for_each(|name| *counts.entry(name).or_default() += 1);
    let (model, _) = counts.iter().max_by_key(|(_, count)| **count).context(
        "the log holds no engine costs. They take a minute or so of streamed requests that overlap, and from `serve` they need explaining to be on",
    )?;
    let note = format!(
        "The log has the engines of {} models. This is for the busiest, {}; choose another with --where model=NAME.",
        counts.len(),
        printable(model)
    );
    Ok((model.to_string(), (counts.len() > 1).then_some(note).into_iter().collect()))
}
