//! Ledgers beside an engine's own account of its steps: real vLLM's, and our scheduler's.

use std::collections::BTreeMap;

use record::{Part, Record};
use tokenclock_core::scheduler::{Limits, Order};

use crate::playing::{Exchange, play};
use crate::scoring::{scores, shortfalls, totals};
use crate::simulation::{BASE, LIMITS, Simulation};
use crate::traces::{Gpu, Request, Trace, read};

pub fn records_of(trace: &Trace, states_usage: bool) -> BTreeMap<String, Record> {
    play(&trace.requests.iter().map(|it| it.exchange(states_usage)).collect::<Vec<_>>())
}

/// A copy of a request, so many `ms` later. Its id ends with `mark`, and its prompt begins with it so as to share no prefix.
pub fn later(request: &Request, mark: &str, ms: f64) -> Exchange {
    let mut exchange = request.exchange(true);
    exchange.id += mark;
    exchange.body = exchange.body.replacen(r#"content":""#, &format!(r#"content":"{mark} "#), 1);
    (exchange.start, exchange.uploaded) = (request.start_ms + ms, request.start_ms + ms);
    exchange.writes.iter_mut().for_each(|(at, _)| *at += ms);
    exchange
}

/// What one run must reach beside the common targets. They are just under today's figures, so that a loss shows.
struct Floors {
    placed: f64,
    misplaced: f64,
    /// How many scores have enough behind them to be judged, so that none can vanish and pass.
    judged: usize,
}

fn assert_scores(name: &str, trace: &Trace, states_usage: bool, floors: Floors) {
    let scores = scores(trace, &records_of(trace, states_usage));
    assert_eq!(shortfalls(name, &scores), [""; 0]);
    assert!(
        scores["placed"] >= floors.placed && scores["misplaced"] <= floors.misplaced,
        "{scores:?}"
    );
    assert_eq!(scores.len(), floors.judged, "{scores:?}");
}

macro_rules! scored {
    ($($name:ident: $trace:expr, $states_usage:literal => $floors:expr;)+) => {$(
        #[test]
        fn $name() {
            assert_scores(stringify!($name), &$trace, $states_usage, $floors);
        }
    )+};
}

scored! {
    h100_stream_interval: read("h100-interval.json.gz"), true => Floors { placed: 96.0, misplaced: 3.0, judged: 8 };
    h100_pauses: read("h100-paused.json.gz"), true => Floors { placed: 96.0, misplaced: 1.0, judged: 7 };
    h100_mixture_of_experts: read("h100-experts.json.gz"), true => Floors { placed: 98.0, misplaced: 1.0, judged: 6 };
    h100_small_cache: read("h100-small-cache.json.gz"), true => Floors { placed: 96.0, misplaced: 2.0, judged: 8 };
    h100_few_slots: read("h100-few-slots.json.gz"), false => Floors { placed: 98.0, misplaced: 1.0, judged: 8 };
    vllm_mixed_without_usage: read("paced-mixed.json.gz"), false => Floors { placed: 98.0, misplaced: 3.0, judged: 8 };
    vllm_small_budget: read("paced-small-budget.json.gz"), true => Floors { placed: 97.0, misplaced: 3.0, judged: 7 };
    vllm_steps_that_hardly_show_a_prompt: read("paced-small-steps.json.gz"), true => Floors { placed: 95.0, misplaced: 3.0, judged: 7 };
    vllm_few_slots: read("paced-few-slots.json.gz"), true => Floors { placed: 98.0, misplaced: 2.0, judged: 8 };
    vllm_small_cache: read("paced-small-cache.json.gz"), true => Floors { placed: 98.0, misplaced: 3.0, judged: 8 };
    vllm_two_ranks: read("paced-two-ranks.json.gz"), true => Floors { placed: 97.0, misplaced: 5.0, judged: 8 };
    vllm_unstreamed: read("paced-unstreamed.json.gz"), true => Floors { placed: 98.0, misplaced: 5.0, judged: 8 };
    vllm_agents: read("paced-agents.json.gz"), true => Floors { placed: 98.0, misplaced: 3.0, judged: 10 };
    simulated_in_sglangs_order: Simulation { limits: Limits { order: Order::Sglang, ..LIMITS }, ..BASE }.run(), true => Floors { placed: 98.0, misplaced: 2.0, judged: 8 };
    simulated_speculative: Simulation { speculated: 4, rate: 11.0, seed: 2, ..BASE }.run(), true => Floors { placed: 98.0, misplaced: 2.0, judged: 8 };
    simulated_stream_interval: Simulation { interval: 4, seed: 3, ..BASE }.run(), true => Floors { placed: 95.0, misplaced: 7.0, judged: 8 };
    simulated_four_ranks: Simulation { ranks: 4, rate: 24.0, pace: 5.0, seed: 4, ..BASE }.run(), false => Floors { placed: 98.0, misplaced: 4.0, judged: 8 };
    simulated_mixture_of_experts: Simulation { gpu: Gpu::Experts, rate: 6.0, seed: 5, ..BASE }.run(), true => Floors { placed: 98.0, misplaced: 2.0, judged: 6 };
    simulated_padded_batches: Simulation { gpu: Gpu::Graphs, rate: 5.0, seed: 6, ..BASE }.run(), true => Floors { placed: 97.0, misplaced: 4.0, judged: 7 };
    simulated_prompts_of_one_size: Simulation { sizes: Some([2000.0, 150.0]), seed: 7, ..BASE }.run(), true => Floors { placed: 98.0, misplaced: 3.0, judged: 6 };
    simulated_skewed_speculation: Simulation { speculated: 5, is_skewed: true, rate: 11.0, seed: 8, ..BASE }.run(), true => Floors { placed: 98.0, misplaced: 3.0, judged: 8 };
    simulated_long_stream_interval: Simulation { interval: 10, rate: 6.0, seed: 9, ..BASE }.run(), true => Floors { placed: 96.0, misplaced: 5.0, judged: 7 };
    simulated_slow_front_end: Simulation { sending_ms: 0.7, seed: 10, ..BASE }.run(), true => Floors { placed: 97.0, misplaced: 2.0, judged: 7 };
}

/// Nothing on the wire says which rank had a request that streams nothing, so much of its prefill stays unknown.
#[test]
fn unstreamed_requests_on_two_ranks_are_each_counted_once() {
    let trace = Simulation { ranks: 2, unstreamed: 0.6, rate: 16.0, seed: 11, ..BASE }.run();
    let scores = scores(&trace, &records_of(&trace, true));
    println!("{scores:.1?}");
    assert!(scores["costs"] < 3.0 && scores["misplaced"] < 5.0, "{scores:?}");
    assert!(scores["placed"] > 58.0 && scores["false stalls"] < 14.0, "{scores:?}");
}

/// Each role comes a step before its token, as when a parser holds the start of a reply back. The engine never paused.
#[test]
fn the_prefill_of_held_back_output_is_no_pause_under_a_stream_interval() {
    let trace: Trace = read("h100-interval.json.gz");
    let mut exchanges: Vec<_> = trace.requests.iter().map(|it| it.exchange(true)).collect();
    exchanges.iter_mut().for_each(|exchange| exchange.writes[0].0 -= 5.0);
    let scores = scores(&trace, &play(&exchanges));
    assert!(scores["false stalls"] < 1.0 && scores["placed"] > 92.0, "{scores:?}");
}

#[test]
fn many_adapters_or_many_fast_streams_are_one_engine() {
    let adapters = Simulation { adapters: 100, seconds: 40.0, seed: 12, ..BASE };
    // About 200 streams, at 5 ms a step.
    let fast = Simulation {
        pace: 0.28,
        sizes: Some([100.0, 700.0]),
        rate: 16.0,
        seconds: 10.0,
        sending_ms: 0.015,
        seed: 13,
        ..BASE
    };
    for simulation in [adapters, fast] {
        let records = records_of(&simulation.run(), true);
        let mut engines = BTreeMap::<_, usize>::new();
        records.values().for_each(|it| *engines.entry(&it.engine).or_default() += 1);
        assert!(engines.values().any(|count| 100 * count >= 97 * records.len()), "{engines:?}");
        let sum = totals(records.values());
        assert!(sum[Part::Unknown] + sum[Part::Pause] < 0.02 * sum[Part::OwnDecode]);
    }
}

/// Qwen2.5 1.5B's shape on an H100, beside a later copy of the same run that stands for a second rank.
#[test]
fn ranks_with_steps_of_two_milliseconds_are_told_apart() {
    let trace: Trace = read("h100-fast-chunks.json.gz");
    let on_rank = |rank, ms| trace.requests.iter().map(move |it| later(it, rank, ms));
    let records = play(&on_rank("a", 0.0).chain(on_rank("b", 3217.3)).collect::<Vec<_>>());
    let is_right = |(id, it): &(&String, &Record)| {
        it.engine.as_deref() == Some(if id.ends_with('a') { "paced#1" } else { "paced#2" })
    };
    assert_eq!(records.iter().filter(is_right).count(), records.len());
}

#[test]
fn a_curved_cost_is_never_taken_for_a_change_of_speed() {
    for (gpu, seed) in [(Gpu::Experts, 14), (Gpu::Graphs, 15)] {
        for record in records_of(&Simulation { gpu, rate: 6.0, seed, ..BASE }.run(), true).values()
        {
            assert_eq!(record.engine_costs.as_ref().map_or(Some(1.0), |it| it.speed), Some(1.0));
        }
    }
}

#[test]
fn saturation_counts_slots_and_memory_as_well_as_work() {
    let usual = |rate, limits| {
        let records = records_of(
            &Simulation { rate, limits, sizes: Some([1500.0, 150.0]), seconds: 60.0, ..BASE }.run(),
            true,
        );
        let mut all: Vec<_> = records.values().filter_map(|it| it.engine_saturation).collect();
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    };
    let idle = usual(4.0, LIMITS);
    let full = [
        usual(4.0, Limits { slots: 4, ..LIMITS }),
        usual(4.0, Limits { kv_tokens: Some(6000), ..LIMITS }),
        usual(22.0, LIMITS),
    ];
    assert!(idle < 0.5 && full.iter().all(|it| *it > 0.85), "{idle} {full:?}");
}

/// A burst fills the 32 slots. For most of the next hour, about six are in use.
#[test]
fn saturation_stays_a_share_of_the_limit_long_after_that_was_reached() {
    let (limits, sizes) = (Limits { slots: 32, ..LIMITS }, Some([200.0, 50.0]));
    let quiet = Simulation {
        pace: 12.0,
        rate: 18.0,
        seconds: 3000.0,
        is_evenly_paced: true,
        limits,
        sizes,
        ..BASE
    };
    let trace = quiet.run_with(|requests| {
        let burst = requests[100].start_ms;
        requests[100..300]
            .iter_mut()
            .for_each(|it| it.start_ms = burst + (it.start_ms - burst) / 20.0);
    });
    let records = records_of(&trace, true);
    let saturation = |number: usize| records[&trace.requests[number].id].engine_saturation.unwrap();
    let (full, late) = (saturation(290), saturation(trace.requests.len() - 20));
    assert!(full > 0.7 && late < 0.3, "{full} and {late}");
}

/// In this run, every step is made 40% longer just before the 30th second. A step took 13 ms until then.
#[test]
fn a_slowdown_shows_in_the_costs_within_seconds_and_is_not_blamed_on_others() {
    let trace: Trace = read("paced-slowdown.json.gz");
    let records = records_of(&trace, true);
    let started = |from: f64, to: f64| {
        let within = trace.requests.iter().filter(move |it| (from..to).contains(&it.start_ms));
        within.map(|it| &records[&it.id])
    };
    for (from, to, step_ms) in [(10e3, 22e3, 13.0), (35e3, 80e3, 18.2)] {
        for record in started(from, to) {
            let costs = record.engine_costs.as_ref().unwrap();
            assert!((costs.step_ms / step_ms - 1.0).abs() < 0.03, "{costs:?}");
        }
        let sum = totals(started(from, to));
        assert!(sum[Part::OthersDecode] < 0.1 * sum[Part::OwnDecode]);
    }
}

/// From the 45th second on, another process used the H100 too, and the engine's log shows steps that are 39% longer.
#[test]
fn a_shared_gpu_shows_as_a_change_of_speed() {
    let trace: Trace = read("h100-shared.json.gz");
    let records = records_of(&trace, true);
    for (ends, speed) in [(10e3..44e3, 1.0), (50e3..100e3, 1.39)] {
        let within = trace.requests.iter().filter(|it| ends.contains(&it.end_ms));
        let speeds = within.map(|it| records[&it.id].engine_costs.as_ref().unwrap().speed.unwrap());
        let worst = speeds.map(|found| (found - speed).abs()).reduce(f64::max);
        assert!(worst.is_some_and(|error| error < 0.06), "{ends:?}: {worst:?}");
    }
}

/// The H100's run of Llama 8B's shape, with steps of 6.2 ms, and then that of Qwen2.5 1.5B's, with 2.2 ms.
#[test]
fn a_much_faster_model_behind_the_same_name_is_learnt_within_seconds() {
    let [slow, fast]: [Trace; 2] = ["h100-paused.json.gz", "h100-fast-chunks.json.gz"].map(read);
    let before = slow.requests.iter().filter(|it| it.end_ms < 20e3).map(|it| it.exchange(true));
    let after = fast.requests.iter().map(|it| later(it, "fast", 25e3));
    let records = play(&before.chain(after).collect::<Vec<_>>());
    for request in fast.requests.iter().filter(|it| it.start_ms > 5e3) {
        let costs = records[&format!("{}fast", request.id)].engine_costs.as_ref().unwrap();
        assert!((costs.step_ms / 2.2 - 1.0).abs() < 0.15, "{costs:?}");
    }
}

/// `TRACES="a.json.gz b.json.gz" cargo test --test measuring other_traces -- --ignored --nocapture`
///
/// With `LOGS=1` it scores the request log beside each trace, which the sidecar wrote during the run.
#[test]
#[ignore = "it needs traces, such as those that tests/peers/paced/load records"]
fn other_traces() {
    let paths = std::env::var("TRACES").unwrap();
    let logged = |path: &str| {
        let log = std::fs::read_to_string(path.replace(".json.gz", ".jsonl")).unwrap();
        let records = log.lines().map(|line| serde_json::from_str::<Record>(line).unwrap());
        records.map(|it| (it.request_id.clone().unwrap(), it)).collect()
    };
    let missed = |path| {
        let trace = read(path);
        let records = match std::env::var("LOGS") {
            Ok(_) => logged(path),
            Err(_) => records_of(&trace, std::env::var("NO_USAGE").is_err()),
        };
        shortfalls(path, &scores(&trace, &records))
    };
    assert_eq!(paths.split_whitespace().flat_map(missed).collect::<Vec<_>>(), [""; 0]);
}
