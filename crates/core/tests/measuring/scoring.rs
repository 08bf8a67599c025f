//! Scores records against an engine's own steps, on what they find and on what they invent.
//! `docs/why-slow.md` defines the scores.

use std::collections::{BTreeMap, HashMap};

use record::{Cause, CostModel, Ledger, Miss, Part, QueueFor, Record};

use crate::traces::{Engine, Pause, Request, Step, Trace};

/// The costs are learnt until then.
const SETTLED_MS: f64 = 30_000.0;
const LOSSES: [Part; 5] =
    [Part::Queue, Part::OthersPrefill, Part::OthersDecode, Part::PutAside, Part::Pause];
const AT_LEAST: [&str; 4] = ["placed", "delayed_by", "queue_for", "misses"];
const AT_MOST: [(&str, f64); 6] = [
    ("misplaced", 7.0),
    ("false stalls", 5.0),
    ("tenants", 15.0),
    ("costs", 10.0),
    ("false misses", 3.0),
    ("false elsewhere", 0.0),
];

type Shares<'a> = HashMap<&'a str, f64>;

#[derive(Default)]
struct Truth<'a> {
    parts: Ledger,
    by: Shares<'a>,
    queued_for: [f64; QueueFor::ALL.len()],
    work: f64,
}

/// What each prompt added to a step.
fn prefill_shares<'a>(step: &'a Step, engine: &Engine) -> Shares<'a> {
    // In SGLang's steps of prompts alone no stream moves, so all of the step is lost to them.
    let is_prompts_alone = engine.server == "sglang" && step.decoding == 0.0;
    let decoding =
        if is_prompts_alone { 0.0 } else { engine.decoding_ms(step.decoding, step.context) };
    let weight = |[new, old]: &[f64; 2]| new * (24.0 + 1.3e-3 * (old + new / 2.0));
    let each = (step.to_ms - step.from_ms - decoding).max(0.0)
        / step.prefill.values().map(weight).sum::<f64>();
    step.prefill.iter().map(|(id, tokens)| (&**id, each * weight(tokens))).collect()
}

fn truth<'a>(trace: &Trace, shares: &[Shares<'a>], it: &Request) -> Truth<'a> {
    let (engine, context) =
        (&trace.engine, f64::from(it.input_tokens) + f64::from(it.output_tokens) / 2.0);
    let decoded = if it.stream { it.chunks_ms.len() as f64 } else { it.output_tokens.into() };
    let steps = if engine.is_speculative { decoded } else { it.output_tokens.into() };
    let own_ms = engine.decoding_ms(1.0, context) - engine.decoding_ms(0.0, 0.0);
    let mut truth = Truth { work: steps * own_ms, ..Truth::default() };
    truth.parts[Part::Queue] = it.scheduled_ms - it.start_ms;
    let (mut is_aside, done) = (false, it.chunks_ms.last().map_or(it.end_ms, |(ms, _)| *ms));
    let paused =
        |pause: &Pause| (pause.to_ms.min(done) - pause.from_ms.max(it.scheduled_ms)).max(0.0);
    truth.parts[Part::Pause] = trace.pauses.iter().map(paused).sum();
    let first = trace.steps.partition_point(|step| step.to_ms <= it.start_ms);
    let lived =
        trace.steps.iter().zip(shares).skip(first).take_while(|(step, _)| step.to_ms < done);
    for (step, shares) in lived.filter(|(step, _)| step.engine == it.engine) {
        let (length, is_own) = (step.to_ms - step.from_ms, step.prefill.contains_key(&it.id));
        let seen = (step.to_ms - step.from_ms.max(it.start_ms)) / length;
        let others = || shares.iter().filter(|(id, _)| **id != it.id);
        others().for_each(|(id, ms)| *truth.by.entry(id).or_default() += ms * seen);
        truth.work += shares.get(&*it.id).unwrap_or(&0.0);
        is_aside = it.preempted_ms.contains(&step.from_ms) || (is_aside && !is_own);
        let [running, waiting, _] = step.running_waiting_kv;
        if step.from_ms < it.scheduled_ms {
            let tokens = step.decoding + step.prefill.values().map(|[new, _]| new).sum::<f64>();
            let reason = match waiting > 0.0 && tokens < engine.batch_tokens.into() {
                false => QueueFor::Prefill,
                true if running >= f64::from(engine.slots) - 1.0 => QueueFor::Slots,
                true => QueueFor::Memory,
            };
            truth.queued_for[reason as usize] += length * seen;
        } else if is_aside {
            truth.parts[Part::PutAside] += length;
        } else {
            // In a step of prompts alone, the fixed cost is theirs too.
            let is_left_out = step.decoding == 0.0 && !is_own;
            truth.parts[Part::OthersPrefill] +=
                if is_left_out { length } else { others().map(|(_, ms)| ms).sum() };
            let others_context = (step.context - if is_own { 0.0 } else { context }).max(0.0);
            truth.parts[Part::OthersDecode] +=
                engine.decoding_ms(step.decoding, others_context) - engine.decoding_ms(0.0, 0.0);
            let sequences = step.decoding.max(1.0);
            let shared = engine.decoding_ms(sequences, 0.0) - engine.decoding_ms(1.0, 0.0);
            truth.work += shared / sequences;
        }
    }
    truth
}

/// Whether a stall's cause and culprit are borne out.
fn is_true(trace: &Trace, shares: &[Shares], it: &Request, stall: &record::Stall) -> bool {
    let (from, to, mut blame) =
        (it.start_ms + stall.at_ms, it.start_ms + stall.at_ms + stall.ms, Shares::new());
    let first = trace.steps.partition_point(|step| step.to_ms <= from);
    let near = trace
        .steps
        .iter()
        .zip(shares)
        .skip(first)
        .take_while(|(step, _)| step.to_ms <= to + 3000.0);
    for (step, shares) in near.filter(|(step, _)| step.engine == it.engine) {
        let part =
            (to.min(step.to_ms) - from.max(step.from_ms)).max(0.0) / (step.to_ms - step.from_ms);
        shares.iter().for_each(|(id, ms)| *blame.entry(id).or_default() += ms * part);
    }
    let cause = match blame.values().sum::<f64>() > stall.ms / 3.0 {
        _ if it.preempted_ms.iter().any(|ms| (from - 500.0..to).contains(ms)) => Cause::Alone,
        true => Cause::Prefill,
        false => Cause::Pause,
    };
    let most = blame.values().copied().fold(0.0, f64::max);
    stall.cause == cause
        && stall.by.as_ref().is_none_or(|by| *blame.get(&**by).unwrap_or(&0.0) >= most / 2.0)
}

/// In percent. A score that the trace gives too little to judge is left out.
pub fn scores(trace: &Trace, records: &BTreeMap<String, Record>) -> BTreeMap<&'static str, f64> {
    let shares: Vec<_> =
        trace.steps.iter().map(|step| prefill_shares(step, &trace.engine)).collect();
    let mut tallies = BTreeMap::<_, [f64; 2]>::new();
    let mut note = |name, part: f64, whole: f64| {
        let tally = tallies.entry(name).or_default();
        *tally = [tally[0] + part, tally[1] + whole];
    };
    let (mut work, mut latest, mut step_costs) =
        (HashMap::<&str, [f64; 2]>::new(), HashMap::new(), Vec::new());
    for it in &trace.requests {
        let (record, truth, is_settled) =
            (&records[&it.id], truth(trace, &shares, it), it.start_ms > SETTLED_MS);
        for stall in record.stalls.iter().filter(|stall| stall.cause != Cause::Unknown) {
            note(
                "false stalls",
                if is_true(trace, &shares, it, stall) { 0.0 } else { stall.ms },
                stall.ms,
            );
        }
        let miss = record.cache.as_ref().and_then(|cache| cache.miss);
        if let Some(before) =
            it.session.as_ref().and_then(|session| latest.insert(session, it.input_tokens))
        {
            let reason = if it.tenant == "stamped" { Miss::PrefixChanged } else { Miss::Evicted };
            match before.saturating_sub(it.cached_tokens) {
                2001.. if is_settled => note("misses", f64::from(miss == Some(reason)), 1.0),
                ..200 => note("false misses", f64::from(miss.is_some()), 1.0),
                _ => {}
            }
        }
        note("false elsewhere", f64::from(says_elsewhere(record)), 1.0);
        if !is_settled {
            continue;
        }
        let tenant = work.entry(&it.tenant).or_default();
        *tenant =
            [tenant[0] + record.engine_ms.map_or(0.0, |it| it.total()), tenant[1] + truth.work];
        step_costs.push(record.engine_costs.as_ref().map_or(0.0, |costs| costs.step_ms));
        if !it.stream {
            continue;
        }
        let (ours, lost) = (record.time_ms.unwrap(), truth.parts.total());
        note("placed", LOSSES.iter().map(|part| ours[*part].min(truth.parts[*part])).sum(), lost);
        note(
            "misplaced",
            LOSSES.iter().map(|part| (ours[*part] - truth.parts[*part]).max(0.0)).sum(),
            lost,
        );
        let most = truth.by.values().copied().fold(0.0, f64::max);
        if most > (lost / 5.0).max(200.0) {
            let named =
                record.delayed_by.first().and_then(|delay| truth.by.get(&*delay.request_id));
            note("delayed_by", f64::from(*named.unwrap_or(&0.0) >= most / 2.0), 1.0);
        }
        let queued: f64 = truth.queued_for.iter().sum();
        if let Some(reason) = QueueFor::ALL
            .into_iter()
            .find(|it| queued > 500.0 && truth.queued_for[*it as usize] > 0.8 * queued)
        {
            note("queue_for", f64::from(record.queue_for == Some(reason)), 1.0);
        }
    }
    work.values().for_each(|[ours, truth]| note("tenants", (ours - truth).abs(), *truth));
    let mut later = step_costs.split_off(step_costs.len() / 2);
    later.sort_by(f64::total_cmp);
    note(
        "costs",
        (later[later.len() / 2] / trace.engine.decoding_ms(0.0, 0.0) - 1.0).abs() * 10.0,
        10.0,
    );
    let judged = tallies.into_iter().filter(|(_, [_, whole])| *whole >= 10.0);
    judged.map(|(name, [part, whole])| (name, 100.0 * part / whole)).collect()
}

pub fn says_elsewhere(record: &Record) -> bool {
    record.engine_costs.as_ref().is_some_and(|costs| costs.prefill_elsewhere)
}

/// The sum of the records' ledgers.
pub fn totals<'a>(records: impl Iterator<Item = &'a Record>) -> Ledger {
    let mut sum = Ledger::default();
    records.for_each(|record| sum.add(&record.time_ms.unwrap()));
    sum
}

/// Of the cost models that the records carry, the one fitted to the most steps.
pub fn best_fit<'a>(records: impl Iterator<Item = &'a Record>) -> &'a CostModel {
    let models = records.filter_map(|it| it.engine_costs.as_ref()?.curves.as_deref());
    models.max_by_key(|it| it.rows).unwrap()
}

/// Prints the scores, and returns those that miss their targets.
pub fn shortfalls(name: &str, scores: &BTreeMap<&str, f64>) -> Vec<String> {
    let each = || scores.iter().map(|(score, value)| (*score, *value));
    println!(
        "{name}: {}",
        each().map(|(score, value)| format!("{score} {value:.1}")).collect::<Vec<_>>().join(", ")
    );
    let is_short = |(score, value): &(&str, f64)| {
        (AT_LEAST.contains(score) && *value < 90.0)
            || AT_MOST.iter().any(|(name, most)| name == score && value > most)
    };
    each().filter(is_short).map(|(score, value)| format!("{name}: {score} {value:.1}")).collect()
}
