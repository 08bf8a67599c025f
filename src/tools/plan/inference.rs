//! Finds the settings with which the simulation does, request by request, what the log shows.

use std::ops::RangeInclusive;

use super::engine::SimulatedEngine;
use super::misfit::{Misfits, misfit};
use super::outcomes::{Outcomes, statistics};
use super::rivals::{Given, Rivals};
use super::segment::{Segment, Traffic};
use super::users::Load;
use base::named_enum;
use record::QueueFor;
use tokenclock_core::scheduler::{Limits, Order};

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
/// The same for a limit that the log's own queue reasons do not point to. Any limit just under the busiest moment
/// delays a few requests, and can match their waits by luck.
const FAR_BETTER: f64 = 0.78;
/// Powers of two.
const BUDGETS: RangeInclusive<u32> = 6..=15;
/// Tokens for each step. Less may be the error of the decode curve.
const SURELY_SPECULATED: f64 = 1.3;
const ENOUGH_REQUESTS: usize = 3000;
/// So many requests, and one in so many, must have been kept out before a limit is looked for.
const TELLING_WAITS: [usize; 2] = [3, 50];

named_enum! {
    pub enum Source {
        Inferred = "inferred",
        Assumed = "assumed",
    }
}

impl Source {
    fn of(is_shown: bool) -> Self {
        if is_shown { Self::Inferred } else { Self::Assumed }
    }
}

pub struct Inferred {
    pub engine: SimulatedEngine,
    pub slots: Source,
    pub batch_tokens: Source,
    pub kv_tokens: Source,
    pub order: Source,
    pub rivals: Rivals,
}

#[derive(Clone)]
struct Search<'a> {
    segments: &'a [Segment],
    best: SimulatedEngine,
    /// How far the best engine is from the log: in all, and in each stretch.
    error: f64,
    misfits: Misfits,
    progress: &'a dyn Fn(),
}

impl Search<'_> {
    fn run(&self, engine: &SimulatedEngine) -> Outcomes {
        (self.progress)();
        engine.as_logged().run(self.segments, Load::AsRecorded)
    }

    /// Tries each of `values` for one setting, and keeps the best if its error is below `margin` times the present one.
    fn choose<T>(
        &mut self,
        values: impl IntoIterator<Item = T>,
        margin: f64,
        set: impl Fn(&mut SimulatedEngine, T),
    ) {
        let (start, needed) = (self.best.clone(), self.error * margin);
        for value in values {
            let mut engine = start.clone();
            set(&mut engine, value);
            let outcomes = self.run(&engine);
            let error = misfit(&outcomes.served);
            if error < self.error.min(needed) {
                (self.best, self.error, self.misfits) = (engine, error, Misfits::of(outcomes));
            }
        }
    }

    /// The same search, from this change to the best engine.
    fn with(&self, change: impl Fn(&mut SimulatedEngine)) -> Self {
        let mut other = self.clone();
        change(&mut other.best);
        let outcomes = other.run(&other.best);
        (other.error, other.misfits) = (misfit(&outcomes.served), Misfits::of(outcomes));
        other
    }

    fn rules_out(&self, other: &Self) -> bool {
        self.misfits.rules_out(&other.misfits)
    }

    fn fit_budget(&mut self) {
        let budgets = BUDGETS.map(|power| 1 << power);
        let is_usual = self.best.limits.batch_tokens == USUAL.batch_tokens;
        let margin = if is_usual { CLEARLY_BETTER } else { 1.0 };
        self.choose(budgets, margin, |engine, it| engine.limits.batch_tokens = it);
    }

    /// A full cache also holds the batch at a nearly constant size, so slots are a limit only if the log shows that, or
    /// if they explain it far better than memory does. Requests that stream nothing may hold some more of them.
    fn fit_room(&mut self, room: Room, unlimited: u32) {
        let slots = if room.is_by_slots { room.most_streaming } else { unlimited };
        *self = self.with(|engine| (engine.limits.slots, engine.limits.kv_tokens) = (slots, None));
        let more = (room.most_streaming..=room.most_streaming + 2)
            .chain([room.most_streaming.next_power_of_two()]);
        if room.is_by_slots {
            // After a late read, a request that ended can seem to overlap the one that took its slot.
            let fewer =
                (room.most_streaming.saturating_sub(2)..room.most_streaming).filter(|it| *it > 0);
            self.choose(fewer.chain(more), FAR_BETTER, |engine, it| engine.limits.slots = it);
        } else {
            let mut by_slots = self.clone();
            by_slots.choose(more, CLEARLY_BETTER, |engine, it| engine.limits.slots = it);
            self.fit_memory(if room.is_by_memory { CLEARLY_BETTER } else { FAR_BETTER });
            let is_settled = room.is_by_memory && self.best.limits.kv_tokens.is_some();
            if !is_settled && by_slots.error < self.error * FAR_BETTER {
                *self = by_slots;
            }
        }
    }

    fn fit_memory(&mut self, margin: f64) {
        let set = |engine: &mut SimulatedEngine, tokens: f64| {
            engine.limits.kv_tokens = Some((tokens / 1e3).ceil() as u64 * 1000)
        };
        let peak = self.run(&self.best).most_tokens as f64;
        let near_peak = (1..4).map(|step| peak * 0.95f64.powi(step));
        self.choose((-8..=10).map(|step| peak * 1.25f64.powi(step)).chain(near_peak), margin, set);
        if let Some(near) = self.best.limits.kv_tokens {
            self.choose((-4..=4).map(|step| near as f64 * 1.03f64.powi(step)), 1.0, set);
        }
    }

    /// Fits the time outside the steps, which is tokenizing and the front end, and corrects the costs a little, since
    /// their fit ignored the slowest steps.
    fn fit_the_rest(&mut self) {
        self.choose([!self.best.limits.plans_ahead], 1.0, |engine, it| {
            engine.limits.plans_ahead = it
        });
        if self.best.prefill_elsewhere {
            let requests = self.segments.iter().flat_map(|it| it.chains.iter().flatten());
            let tpot = statistics(requests.filter_map(|it| it.seen?.tpot)).map_or(0.0, |it| it.p50);
            self.choose([1.0, 1.5, 2.0, 2.5, 3.0], 1.0, |engine, steps| {
                engine.handover_ms = steps * tpot * engine.tokens_per_step
            });
        }
        self.choose([0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0], 1.0, |engine, micros| {
            engine.tokenizing_ms = micros / 1e3
        });
        self.choose([0.98, 1.02], CLEARLY_BETTER, |engine, it| {
            engine.costs = engine.costs.scaled(it, 1.0, 1.0)
        });
        self.choose([0.96, 1.04], CLEARLY_BETTER, |engine, it| {
            engine.costs = engine.costs.scaled(1.0, it, 1.0)
        });
        let outcomes = self.run(&self.best);
        let late = statistics(
            outcomes.served.iter().filter_map(|it| Some(it.seen?.ttft? - it.latencies.ttft?)),
        );
        // A front end that seems to take more than a few steps would only be making up for a wrong setting.
        let ms = (self.best.frontend_ms + late.map_or(0.0, |it| it.p50))
            .clamp(0.0, 20.0 + 2.0 * self.best.costs.decode.at(1.0));
        self.choose([ms], 1.0, |engine, ms| engine.frontend_ms = ms);
    }

    /// The engines that fit the log about as well as the best one.
    fn rivals(&self, other_order: &Self, room: Room, unlimited: u32) -> Rivals {
        let best = self.best.limits;
        let with = |limits| self.with(|engine| engine.limits = limits);
        let if_possible = |other: &Self| (!self.rules_out(other)).then(|| other.best.as_logged());
        // Requests also hold a slot while their prompts are read, so the streams' peak may be too few.
        let fewest_slots = || {
            let at_peak = if_possible(&with(Limits { slots: room.most_streaming, ..best }));
            at_peak.unwrap_or_else(|| {
                let slots = self.run(&self.best).most_running.max(1) as u32;
                with(Limits { slots, ..best }).best.as_logged()
            })
        };
        let other_room = if best.slots != unlimited {
            let mut by_memory = self.with(|engine| engine.limits.slots = unlimited);
            by_memory.fit_memory(1.0);
            Some(by_memory).filter(|it| it.best.limits.kv_tokens.is_some())
        } else {
            let by_slots = Limits { slots: room.most_streaming, kv_tokens: None, ..best };
            best.kv_tokens.map(|_| with(by_slots))
        };
        let budgets = BUDGETS.map(|power| 1 << power).filter(|it| *it != best.batch_tokens);
        // An engine that only decodes is the same under any budget and order of work.
        let reads_prompts = !self.best.prefill_elsewhere;
        let mut budgets = budgets
            .filter(|_| reads_prompts)
            .filter_map(|batch_tokens| if_possible(&with(Limits { batch_tokens, ..best })));
        Rivals {
            fewest_slots: (best.slots == unlimited).then(fewest_slots),
            other_room: other_room.as_ref().and_then(if_possible),
            budgets: [budgets.next(), budgets.next_back()].into_iter().flatten().collect(),
            other_order: if_possible(other_order).filter(|_| reads_prompts),
            changed_by_flags: Vec::new(),
        }
    }
}

/// The means of the log's streams.
#[derive(Clone, Copy)]
pub struct TokensPer {
    pub chunk: f64,
    /// By the time that they spent decoding. Some servers send each token of a speculative step as a chunk of its own.
    pub step: f64,
}

/// `start` has the log's costs. A `given` order and budget that fit the log are taken to be the engine's own.
pub fn infer(
    traffic: &Traffic,
    start: &dyn Fn(Limits) -> SimulatedEngine,
    tokens_per: TokensPer,
    given: Given,
    progress: &dyn Fn(),
) -> Inferred {
    let sizes = traffic.segments.iter().scan(0, |sum, it| {
        Some(std::mem::replace(sum, *sum + it.chains.iter().map(Vec::len).sum::<usize>()))
    });
    let segments =
        &traffic.segments[..sizes.take_while(|before| *before < ENOUGH_REQUESTS).count()];
    let requests = segments.iter().flat_map(|segment| segment.chains.iter().flatten());
    let telling = TELLING_WAITS[0].max(requests.clone().count() / TELLING_WAITS[1]);
    let has_limit = requests.filter(|it| it.lacked.is_some()).count() >= telling;
    let room = Room::shown_by(segments);
    let unlimited = USUAL.slots.max((2 * room.most_streaming).next_power_of_two());
    let best = start(Limits { slots: unlimited, ..USUAL });
    let mut search =
        Search { segments, best, error: f64::MAX, misfits: Misfits::default(), progress };
    // Several tokens in a chunk are one step's with speculative decoding, and several steps' with a stream interval.
    let tokens = tokens_per.chunk.max(1.0);
    let speculated =
        Some(tokens_per.step).filter(|it| *it > SURELY_SPECULATED && (it - tokens).abs() > 0.5);
    search.choose([1.0, tokens].into_iter().chain(speculated), 1.0, |engine, it| {
        (engine.tokens_per_step, engine.steps_per_chunk) = (it, (tokens / it).round().max(1.0));
    });
    let fit = |order, budget: Option<u32>| {
        let batch_tokens = budget.unwrap_or(USUAL.batch_tokens);
        let mut search = search.with(|it| it.limits = Limits { order, batch_tokens, ..it.limits });
        for _ in 0..2 {
            if has_limit {
                search.fit_room(room, unlimited);
            }
            if budget.is_none() {
                search.fit_budget();
            }
            search.fit_the_rest();
        }
        search
    };
    // Under one order a wrong budget can pass for the other order, so each has a search of its own.
    let [vllm, sglang] = [Order::Vllm, Order::Sglang].map(|order| fit(order, None));
    let (best, other) =
        if sglang.error < CLEARLY_BETTER * vllm.error { (sglang, vllm) } else { (vllm, sglang) };
    let found = best.best.limits;
    let Limits { order, batch_tokens, .. } = given.over(found);
    let as_given = ((order, batch_tokens) != (found.order, found.batch_tokens))
        .then(|| fit(order, given.batch_tokens))
        .filter(|as_given| !best.rules_out(as_given));
    let search = as_given.as_ref().unwrap_or(&best);
    let limits = search.best.limits;
    let mut rivals =
        search.rivals(if limits.order == found.order { &other } else { &best }, room, unlimited);
    let is_room_shown = rivals.other_room.is_none();
    let reads_prompts = !search.best.prefill_elsewhere;
    let is_budget_shown =
        reads_prompts && rivals.budgets.is_empty() && limits.batch_tokens == found.batch_tokens;
    let is_order_shown = reads_prompts && rivals.other_order.is_none();
    rivals.changed_by_flags.extend(as_given.is_some().then(|| best.best.as_logged()));
    rivals.settle(given, limits);
    Inferred {
        slots: Source::of(is_room_shown && limits.slots != unlimited),
        batch_tokens: Source::of(is_budget_shown),
        kv_tokens: Source::of(is_room_shown && limits.kv_tokens.is_some()),
        order: Source::of(is_order_shown),
        engine: search.best.as_logged(),
        rivals,
    }
}

/// What the log shows of an engine's room for requests.
#[derive(Clone, Copy)]
struct Room {
    /// The most sequences between their first token and their last.
    most_streaming: u32,
    /// Most requests that had been kept out were let in when that many streamed.
    is_by_slots: bool,
    is_by_memory: bool,
}

impl Room {
    fn shown_by(segments: &[Segment]) -> Self {
        let (mut most, mut when_let_in) = (1, Vec::new());
        for segment in segments {
            let mut changes = Vec::new();
            for it in segment.chains.iter().flatten() {
                let mut streams =
                    it.choices.iter().filter_map(|it| it.streamed.as_ref()).peekable();
                while let Some(streamed) = streams.next() {
                    // Choices that are let in together have filled the engine only with the last of them.
                    let lacked = it.lacked.filter(|_| streams.peek().is_none());
                    changes.extend([
                        (it.start + streamed.start, 1i64, lacked),
                        (it.start + streamed.end, -1, None),
                    ]);
                }
            }
            changes.sort_by(|a, b| a.0.total_cmp(&b.0));
            let mut streaming = 0;
            for (_, change, lacked) in changes {
                streaming += change;
                most = most.max(streaming);
                when_let_in.extend(lacked.map(|lacked| (streaming, lacked)));
            }
        }
        // Others leave while its prompt is read, and several may be let in together.
        let at_the_limit =
            when_let_in.iter().filter(|(streaming, _)| *streaming >= most - 1 - most / 16).count();
        // If all prompts have one size, a full cache looks just like that, and only the log's own verdict can tell.
        let for_memory =
            when_let_in.iter().filter(|(_, lacked)| *lacked == QueueFor::Memory).count();
        let is_mostly = |count: usize| 3 * count > 2 * when_let_in.len();
        Self {
            most_streaming: most as u32,
            is_by_slots: is_mostly(at_the_limit) && !is_mostly(for_memory),
            is_by_memory: is_mostly(for_memory),
        }
    }
}
