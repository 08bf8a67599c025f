//! Tries each setting either way, and keeps the changes that let more requests meet their targets.

use super::answer::{Advice, Headroom, Knob, Prediction, Statistics};
use super::forecast::{Forecaster, LOADS, Scenario, rounded};
use crate::config::Slo;
use crate::findings::text::{listed, span, thousands};

/// A change must raise the share that meets the targets by this much, around the present limit.
const WORTHWHILE: f64 = 0.01;
/// No smaller budget is advised, and one that is smaller is raised to this at least.
const LEAST_BUDGET: u64 = 256;
/// A smaller cache never helps, so none is tried.
const FACTORS: [(Knob, &[f64]); 3] = [
    (Knob::Slots, &[2.0, 4.0, 8.0, 0.5]),
    (Knob::BatchTokens, &[2.0, 0.5, 4.0, 0.25, 0.125]),
    (Knob::KvTokens, &[2.0, 4.0]),
];

fn value(scenario: Scenario, knob: Knob) -> Option<u64> {
    match knob {
        Knob::Slots => Some(scenario.limits.slots.into()),
        Knob::BatchTokens => Some(scenario.limits.batch_tokens.into()),
        Knob::KvTokens => scenario.limits.kv_tokens,
        Knob::Replicas => Some(scenario.replicas.into()),
    }
}

fn with(mut scenario: Scenario, knob: Knob, to: u64) -> Scenario {
    let small = to.clamp(1, u32::MAX.into()) as u32;
    match knob {
        Knob::Slots => scenario.limits.slots = small,
        Knob::BatchTokens => scenario.limits.batch_tokens = small,
        Knob::KvTokens => scenario.limits.kv_tokens = Some(to),
        Knob::Replicas => scenario.replicas = small,
    }
    scenario
}

/// The best first. More replicas cost GPUs, so they come last.
pub fn advise(
    forecaster: &Forecaster,
    now: Scenario,
    slo: &Slo,
    today: &Prediction,
    headroom: Headroom,
) -> Vec<Advice> {
    let limit = headroom.cautious_load();
    if limit >= LOADS[1] {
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
    let score = |scenario| {
        loads
            .map(|load| forecaster.run(Scenario { load, ..scenario }, [0.0; 2]).met(slo))
            .iter()
            .sum::<f64>()
            / 2.0
    };
    let base = score(now);
    let mut changes = Vec::new();
    for (knob, factors) in FACTORS {
        let Some(from) = value(now, knob) else { continue };
        let least = if knob == Knob::BatchTokens { LEAST_BUDGET } else { 1 };
        let mut values: Vec<_> =
            factors.iter().map(|factor| ((from as f64 * factor) as u64).max(least)).collect();
        values.dedup();
        // A larger change must earn its place too.
        let better = |best: (f64, u64), next: (f64, u64)| {
            if next.0 > best.0 + WORTHWHILE { next } else { best }
        };
        let (best, to) = values
            .into_iter()
            .map(|to| (score(with(now, knob, to)), to))
            .fold((base, from), better);
        changes.extend((to != from).then_some((best, knob, from, to)));
    }
    changes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let replicas = u64::from(now.replicas);
    let needed = match limit {
        0.0 => Some(2 * replicas)
            .filter(|more| score(with(now, Knob::Replicas, *more)) > base + WORTHWHILE),
        _ => Some(((replicas as f64 * now.load / limit).ceil() as u64).max(replicas + 1)),
    };
    changes.extend(needed.map(|to| (0.0, Knob::Replicas, replicas, to)));
    let advice = |(_, setting, from, to)| {
        let changed = with(now, setting, to);
        let (predicted, [vllm, sglang]) = (forecaster.predict(changed), flags(setting, to));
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
        Advice {
            setting,
            from,
            to,
            vllm,
            sglang,
            price: price(setting, to - from.min(to), today, &predicted),
            predicted,
            headroom,
        }
    };
    // Where the goal is missed today, it is also a gain that more requests meet it.
    let met = |prediction: &Prediction| prediction.met.map_or(0.0, |it| it.value.unwrap_or(it.low));
    let helps = |it: &Advice| {
        it.headroom.cautious_load() > 1.03 * limit
            || (limit < now.load && met(&it.predicted) > met(today) + WORTHWHILE)
    };
    changes.into_iter().map(advice).filter(helps).collect()
}

fn flags(knob: Knob, to: u64) -> [String; 2] {
    match knob {
        Knob::Slots => [format!("--max-num-seqs {to}"), format!("--max-running-requests {to}")],
        Knob::BatchTokens => {
            [format!("--max-num-batched-tokens {to}"), format!("--chunked-prefill-size {to}")]
        }
        Knob::KvTokens => [
            "--gpu-memory-utilization, or --kv-cache-dtype fp8".into(),
            format!("--max-total-tokens {to} and --mem-fraction-static"),
        ],
        Knob::Replicas => [
            format!("more pods, or --data-parallel-size {to}"),
            format!("more pods, or --dp-size {to}"),
        ],
    }
}

/// What it takes, and the figures that it makes worse.
fn price(knob: Knob, added: u64, today: &Prediction, changed: &Prediction) -> String {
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
            Some(format!("the KV cache must hold {} tokens", thousands(changed.kv_tokens_needed)))
        }
        _ => None,
    };
    Some(listed(resource.into_iter().chain(worse.filter(|_| knob != Knob::Replicas))))
        .filter(|words| !words.is_empty())
        .unwrap_or("no figure gets worse at this load".into())
}
