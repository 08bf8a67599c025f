//! Tries each setting either way, and keeps the changes that let more requests meet their targets.

use super::answer::{Advice, Headroom, Knob, Prediction, Statistics};
use super::forecast::{Forecaster, MOST_LOAD, Scenario, rounded};
use base::config::Slo;
use findings::remedies::{Flags, LEAST_BUDGET};
use findings::text::{listed, span, thousands};
use tokenclock_core::scheduler::Order;

/// A change must raise the share that meets the targets by this much, around the present limit.
const WORTHWHILE: f64 = 0.01;
/// The search for the headroom is exact to this share, so a smaller change of it is none.
const HEADROOM_NOISE: f64 = 0.03;
/// A gain in headroom of this share is worth trying, even if the range allows for a loss.
const WORTH_A_RISK: f64 = 0.15;
const MOST_BUDGET: u64 = 32_768;

/// The values to try, the nearest first. A smaller cache never helps, so none is tried.
fn candidates(knob: Knob, from: u64) -> Vec<u64> {
    let mut values: Vec<_> = match knob {
        Knob::Slots => vec![2 * from, 4 * from, 8 * from, from.div_ceil(2)],
        Knob::BatchTokens => {
            (LEAST_BUDGET.ilog2()..=MOST_BUDGET.ilog2()).map(|power| 1 << power).collect()
        }
        Knob::KvTokens | Knob::Replicas => vec![2 * from, 4 * from],
    };
    values.retain(|to| *to != from);
    values.sort_by_key(|to| to.max(&from) / to.min(&from));
    values
}

fn value(scenario: Scenario, knob: Knob) -> Option<u64> {
    match knob {
        Knob::Slots => Some(scenario.limits.slots.into()),
        Knob::BatchTokens => Some(scenario.limits.batch_tokens.into()),
        Knob::KvTokens => scenario.limits.kv_tokens,
        Knob::Replicas => Some(scenario.replicas.into()),
    }
}

/// The engine as the flags for this change would leave it.
fn with(mut scenario: Scenario, knob: Knob, to: u64) -> Scenario {
    let small = to.clamp(1, u32::MAX.into()) as u32;
    match knob {
        Knob::Slots => scenario.limits.slots = small,
        Knob::BatchTokens => {
            // With `--enable-mixed-chunk`, SGLang decodes beside a prompt's chunks, as vLLM does.
            if small < scenario.limits.batch_tokens {
                scenario.limits.order = Order::Vllm;
            }
            scenario.limits.batch_tokens = small;
            scenario.limits.slots = scenario.limits.slots.min(small);
        }
        Knob::KvTokens => scenario.limits.kv_tokens = Some(to),
        Knob::Replicas => scenario.replicas = small,
    }
    scenario
}

/// The best first, and those that cannot keep up with the load after those that can. More replicas cost GPUs, so they come last.
pub fn advise(
    forecaster: &Forecaster,
    now: Scenario,
    slo: &Slo,
    today: &Prediction,
    headroom: Headroom,
    are_slots_known: bool,
) -> Vec<Advice> {
    let limit = headroom.cautious_load();
    if limit >= MOST_LOAD {
        return Vec::new();
    }
    // Near a goal of 99% the headroom turns on a request or two. The share that is met just beyond it is steadier.
    // Far beyond it nothing is met, whatever the settings.
    let loads = if limit < now.load {
        let far = now.load.min((3.0 * limit).max(1.0));
        [far.midpoint(limit), far]
    } else {
        [1.2 * limit, 1.5 * limit]
    };
    // Of a headroom that is only a range, the low end counts, so changes are judged by the costs that gave it.
    let run = if headroom.load.is_some() { Forecaster::run } else { Forecaster::run_at_worst };
    let score = |scenario| {
        loads
            .map(|load| run(&forecaster.brief(), Scenario { load, ..scenario }).met(slo))
            .iter()
            .sum::<f64>()
            / 2.0
    };
    let met = |prediction: &Prediction| prediction.met.map_or(0.0, |it| it.value.unwrap_or(it.low));
    let base = score(now);
    let mut changes = Vec::new();
    for knob in [Knob::Slots, Knob::BatchTokens, Knob::KvTokens] {
        let Some(from) = value(now, knob) else { continue };
        // A larger change must earn its place too.
        let better = |best: (f64, u64), next: (f64, u64)| {
            if next.0 > best.0 + WORTHWHILE { next } else { best }
        };
        let (best, to) = candidates(knob, from)
            .into_iter()
            // vLLM refuses more slots than its budget, so that has to be raised first.
            .filter(|to| knob != Knob::Slots || *to < from || *to <= now.limits.batch_tokens.into())
            .filter(|to| forecaster.brief().knows_steps_of(with(now, knob, *to)))
            .map(|to| (score(with(now, knob, to)), to))
            .fold((base, from), better);
        changes.extend((to != from).then_some((best, knob, from, to)));
    }
    changes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let replicas = u64::from(now.replicas);
    let needed = match limit {
        0.0 => Some(2 * replicas)
            .filter(|more| score(with(now, Knob::Replicas, *more)) > base + WORTHWHILE),
        // A headroom that is only a range can lie below a load at which the goal is met.
        _ if met(today) >= forecaster.goal && !today.queue_grows => Some(replicas + 1),
        _ => Some(((replicas as f64 * now.load / limit).ceil() as u64).max(replicas + 1)),
    };
    changes.extend(needed.map(|to| (0.0, Knob::Replicas, replicas, to)));
    let advice = |(_, setting, from, to)| {
        let changed = with(now, setting, to);
        let predicted = forecaster.predict(changed);
        let Flags { vllm, sglang } = match setting {
            Knob::Slots => Flags::for_slots(to),
            Knob::BatchTokens => {
                Flags::for_budget(from, to, now.limits.slots.into(), are_slots_known)
            }
            Knob::KvTokens => Flags::for_more_cache(),
            Knob::Replicas => Flags::for_replicas(to),
        };
        let headroom = match setting {
            Knob::Replicas => {
                let more = |load: f64| rounded(load * to as f64 / from as f64);
                Headroom {
                    load: headroom.load.map(more),
                    low: more(headroom.low),
                    high: more(headroom.high),
                    ..headroom
                }
            }
            _ => forecaster.headroom(changed, slo),
        };
        let kv_tokens = || forecaster.kv_tokens_for(changed, headroom);
        Advice {
            setting,
            from,
            to,
            vllm,
            sglang,
            price: price(setting, to - from.min(to), today, &predicted, kv_tokens),
            predicted,
            headroom,
        }
    };
    let is_below = |load: f64, other: f64| load < (1.0 - HEADROOM_NOISE) * other;
    // Where the goal is missed today, it is also a gain that more requests meet it, unless that costs headroom.
    let helps = |it: &Advice| {
        let (load, gain) = (it.headroom.cautious_load(), met(&it.predicted) - met(today));
        let is_better = load > (1.0 + HEADROOM_NOISE) * limit
            || (limit < now.load && !is_below(load, limit) && gain > 2.0 * WORTHWHILE);
        // A small gain is not worth a change to steps whose cost the log has not shown.
        let may_harm =
            is_below(it.headroom.low, headroom.low) && load < (1.0 + WORTH_A_RISK) * limit;
        is_better && !may_harm
    };
    let mut advice: Vec<_> = changes.into_iter().map(advice).filter(helps).collect();
    // Fewer slots can meet a target for the streams by making first tokens wait ever longer.
    advice.sort_by_key(|it| (it.setting == Knob::Replicas, it.predicted.queue_grows));
    advice
}

/// What it takes, and the figures that it makes worse.
fn price(
    knob: Knob,
    added: u64,
    today: &Prediction,
    changed: &Prediction,
    kv_tokens: impl Fn() -> u64,
) -> String {
    type Figure = fn(&Prediction) -> Option<f64>;
    let figures: [(_, Figure); 4] = [
        ("the median first token", |it| it.ttft_ms?.p50.value),
        ("the p99 first token", |it| it.ttft_ms?.p99.value),
        ("the mean time per token", |it| it.tpot_ms?.mean.value),
        ("the p99 longest gap", |it| it.max_gap_ms.and_then(|Statistics { p99, .. }| p99.value)),
    ];
    let worse = figures.into_iter().filter_map(|(name, figure)| {
        let (before, after) =
            figure(today).zip(figure(changed)).filter(|(before, after)| *after > 1.05 * before)?;
        Some(format!("{name} rises from {} to {}", span(before), span(after)))
    });
    let resource = match knob {
        Knob::Replicas => Some(format!("it takes the GPUs of {added} more")),
        Knob::KvTokens => Some("it takes GPU memory".into()),
        Knob::Slots if added > 0 => {
            Some(format!("the KV cache must hold {} tokens", thousands(kv_tokens())))
        }
        _ => None,
    };
    Some(listed(resource.into_iter().chain(worse.filter(|_| knob != Knob::Replicas))))
        .filter(|words| !words.is_empty())
        .unwrap_or_else(|| match today.refusal.is_some() || changed.refusal.is_some() {
            true => "unknown, since the figures are only ranges".into(),
            false => "no figure gets worse at this load".into(),
        })
}
