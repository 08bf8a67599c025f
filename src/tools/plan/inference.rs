//! Finds the settings with which the twin does, request by request, what the log shows.

use std::ops::RangeInclusive;

use super::outcomes::{Figures, Outcomes, statistics};
use super::sample::{Segment, Traffic};
use super::twin::{Knee, Load, Twin};
use crate::base::named_enum;
use crate::engine::scheduler::{Limits, Order};
use crate::record::EngineCosts;

/// vLLM's on an H100, but for its slots, which are 1,024 there.
const USUAL: Limits = Limits {
    slots: 256,
    batch_tokens: 8192,
    kv_tokens: None,
    order: Order::Vllm,
    plans_ahead: true,
};
/// A setting replaces the usual one only if it explains the log this much better.
const CLEARLY_BETTER: f64 = 0.97;
/// Powers of two.
const BUDGETS: RangeInclusive<u32> = 6..=15;
const ENOUGH_REQUESTS: usize = 3000;

named_enum! {
    pub enum Source {
        Inferred = "inferred",
        Assumed = "assumed",
    }
}

pub struct Inferred {
    pub twin: Twin,
    /// Of the slots, the budget, the KV cache and the order.
    pub sources: [Source; 4],
}

/// The mean distance between each request's figures and the log's, on a logarithmic scale.
fn error(outcomes: &Outcomes) -> f64 {
    let distance = |figure: fn(&Figures) -> Option<f64>, floor: f64| {
        let pairs =
            outcomes.served.iter().filter_map(|it| figure(&it.figures).zip(figure(&it.seen?)));
        statistics(pairs.map(|(ours, seen)| ((ours + floor) / (seen + floor)).ln().abs()))
            .map_or(0.0, |[mean, ..]| mean)
    };
    distance(|it| it.ttft, 20.0)
        + distance(|it| it.max_gap, 20.0)
        + distance(|it| it.tpot, 1.0)
        + distance(|it| Some(it.duration), 20.0)
}

struct Search<'a> {
    segments: &'a [Segment],
    best: Twin,
    error: f64,
    progress: &'a dyn Fn(),
}

impl Search<'_> {
    fn run(&self, twin: &Twin) -> Outcomes {
        (self.progress)();
        twin.run(self.segments, Load::AsRecorded)
    }

    /// Takes the best of some values, if it beats the present by `margin`. Returns their errors.
    fn choose<T>(
        &mut self,
        values: impl IntoIterator<Item = T>,
        margin: f64,
        set: impl Fn(&mut Twin, T),
    ) -> Vec<f64> {
        let start = self.best;
        let needed = self.error * margin;
        let try_value = |value| {
            let mut twin = start;
            set(&mut twin, value);
            let error = error(&self.run(&twin));
            if error < self.error.min(needed) {
                (self.best, self.error) = (twin, error);
            }
            error
        };
        values.into_iter().map(try_value).collect()
    }

    /// Under a small budget a prompt's work hides in the steps' fixed cost, so the log states no cost for it. The
    /// waits still show it, though only together with the budget.
    fn fit_hidden_prompts(&mut self) {
        let step_ms = self.best.costs.step_ms;
        // `per_step` tokens take as long as a step, and a token costs double after `doubling` others.
        let set_cost = |twin: &mut Twin, per_step: f64, doubling: f64| {
            twin.costs.prompt_token_us = Some(1e3 * step_ms / per_step);
            twin.costs.attention_ns = Some(1e6 * step_ms / per_step / doubling);
            twin.knee = Some(Knee { hiding_ms: 0.8 * step_ms, sharpness: 2.0 });
        };
        let pairs = BUDGETS.flat_map(|budget| (0..=11).map(move |power| (budget, power)));
        self.choose(pairs, 1.0, |twin, (budget, power)| {
            twin.limits.batch_tokens = 1 << budget;
            set_cost(twin, 2f64.powi(power), 16e3);
        });
        let roughly = 1e3 * step_ms / self.best.costs.prompt_token_us.unwrap_or(1.0);
        let pairs = (-4..=4).flat_map(|step| [8e3, 16e3, 32e3, 128e3].map(|far| (step, far)));
        self.choose(pairs, 1.0, |twin, (step, doubling)| {
            set_cost(twin, roughly * 1.1f64.powi(step), doubling);
        });
    }

    /// Where most prompts take one step, the log can hardly tell a cost of each prompt from one of each step, though
    /// under a smaller budget the two differ much. So the usual knee stands unless another is clearly better.
    fn fit_knee(&mut self) {
        let step_ms = self.best.costs.step_ms;
        let knee = |share: f64, sharpness| Some(Knee { hiding_ms: share * step_ms, sharpness });
        self.error = f64::MAX;
        self.choose([0.0, 0.1, 0.2, 0.3, 0.45], 1.0, |twin, share| {
            (twin.knee, twin.admitting_ms) = (knee(0.8, 3.0), share * step_ms);
        });
        let others =
            [0.4, 0.6, 0.8, 1.0].into_iter().flat_map(|share| [knee(share, 2.0), knee(share, 5.0)]);
        self.choose(others.chain([None]), CLEARLY_BETTER, |twin, knee| twin.knee = knee);
    }

    fn fit_frontend(&mut self) {
        let outcomes = self.run(&self.best);
        let late = statistics(
            outcomes.served.iter().filter_map(|it| Some(it.seen?.ttft? - it.figures.ttft?)),
        );
        // More than a few steps would hide a wrong setting.
        let ms = (self.best.frontend_ms + late.map_or(0.0, |[_, median, ..]| median))
            .clamp(0.0, 20.0 + 2.0 * self.best.costs.step_ms);
        self.choose([ms], 1.0, |twin, ms| twin.frontend_ms = ms);
    }
}

/// `tokens_per_chunk` is the log's mean.
pub fn infer(
    traffic: &Traffic,
    costs: EngineCosts,
    tokens_per_chunk: f64,
    progress: &dyn Fn(),
) -> Inferred {
    let sizes = traffic.segments.iter().scan(0, |sum, it| {
        Some(std::mem::replace(sum, *sum + it.chains.iter().map(Vec::len).sum::<usize>()))
    });
    let segments =
        &traffic.segments[..sizes.take_while(|before| *before < ENOUGH_REQUESTS).count()];
    let requests = || segments.iter().flat_map(|segment| segment.chains.iter().flatten());
    let most_streaming = segments.iter().map(most_streaming).max().unwrap_or(1);
    let limits =
        Limits { slots: USUAL.slots.max((2 * most_streaming).next_power_of_two()), ..USUAL };
    let mut search = Search {
        segments,
        best: Twin {
            costs,
            limits,
            tokens_per_step: 1.0,
            frontend_ms: 0.0,
            tokenizing_ms: 0.0,
            admitting_ms: 0.0,
            knee: None,
        },
        error: f64::MAX,
        progress,
    };
    // Several tokens in a chunk are several steps' or, with speculative decoding, one step's.
    search.choose([1.0, tokens_per_chunk.max(1.0)], 1.0, |twin, tokens| {
        twin.tokens_per_step = tokens
    });
    if costs.prompt_token_us.is_none() {
        search.fit_hidden_prompts();
    }
    let mut shown = [false; 4];
    for _ in 0..2 {
        if requests().filter(|it| it.lacked_a_slot).count() >= 3 {
            let near = (most_streaming.saturating_sub(2).max(1)..=most_streaming + 2)
                .chain([most_streaming.next_power_of_two()]);
            search.choose(near, 1.0, |twin, slots| twin.limits.slots = slots);
        }
        let budgets =
            search.choose(BUDGETS.map(|power| 1 << power), CLEARLY_BETTER, |twin, tokens| {
                twin.limits.batch_tokens = tokens
            });
        // A budget that no step ever filled shows only that it is no smaller.
        shown[1] = budgets.last().is_some_and(|largest| largest * CLEARLY_BETTER > search.error);
        if requests().filter(|it| it.lacked_memory).count() >= 3 {
            let peak = search.run(&search.best).most_tokens as f64;
            let set = |twin: &mut Twin, tokens: f64| {
                twin.limits.kv_tokens = Some((tokens / 1e3).ceil() as u64 * 1000)
            };
            if search.best.limits.kv_tokens.is_none() {
                search.choose((-8..=10).map(|step| peak * 1.25f64.powi(step)), CLEARLY_BETTER, set);
            }
            let around = search
                .best
                .limits
                .kv_tokens
                .into_iter()
                .flat_map(|near| (-4..=4).map(move |step| near as f64 * 1.03f64.powi(step)));
            search.choose(around, 1.0, set);
        }
        let orders = search.choose([Order::Vllm, Order::Sglang], CLEARLY_BETTER, |twin, order| {
            twin.limits.order = order
        });
        shown[3] = orders.iter().any(|error| error * CLEARLY_BETTER > search.error);
        search
            .choose([true, false], 1.0, |twin, plans_ahead| twin.limits.plans_ahead = plans_ahead);
        search.choose([0.0, 1.0, 2.0, 4.0, 8.0], 1.0, |twin, micros| {
            twin.tokenizing_ms = micros / 1e3
        });
        search.fit_frontend();
        search.fit_knee();
    }
    (shown[0], shown[2]) =
        (search.best.limits.slots != limits.slots, search.best.limits.kv_tokens.is_some());
    Inferred {
        twin: search.best,
        sources: shown.map(|is_shown| if is_shown { Source::Inferred } else { Source::Assumed }),
    }
}

/// The most sequences that the log shows between their first token and their last.
fn most_streaming(segment: &Segment) -> u32 {
    let ends = segment.chains.iter().flatten().filter_map(|it| {
        let seen = it.seen?;
        let count = i64::from(it.sequences);
        Some([(it.start + seen.ttft?, count), (it.start + seen.duration, -count)])
    });
    let mut ends: Vec<_> = ends.flatten().collect();
    ends.sort_by(|a, b| a.0.total_cmp(&b.0));
    ends.iter().fold((0, 1), |(open, most), (_, change)| (open + change, most.max(open + change))).1
        as u32
}
