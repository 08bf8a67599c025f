//! Simulated engines that combine hard things at random: a survey of them, and the seeds on which it has found a fault.

use serde_json::json;
use std::collections::BTreeSet;

use record::Part;
use tokenclock_core::scheduler::Limits;

use crate::ledgers::records_of;
use crate::scoring::{best_fit, scores, shortfalls, totals};
use crate::simulation::{BASE, LIMITS, Simulation};

/// The engine that the survey lists under this name, such as `155-ranks`.
fn engine(name: &str) -> Simulation {
    let (simulation, found) = Simulation::random(name.split('-').next().unwrap().parse().unwrap());
    assert_eq!(found, name);
    simulation
}

macro_rules! reach_every_target {
    ($($(#[$why:meta])+ $test:ident: $name:literal at $load:literal;)+) => {$(
        $(#[$why])+
        #[test]
        fn $test() {
            let trace = engine($name).scaled(1.0, $load).run();
            assert_eq!(shortfalls($name, &scores(&trace, &records_of(&trace, true))), [""; 0]);
        }
    )+};
}

reach_every_target! {
    /// A short prompt overtakes one that is being tokenized, whose prefill then takes 20 seconds.
    a_long_prompt_that_was_overtaken_is_still_first_in_line: "6122-graphs-budget256" at 1.0;
    /// An unstreamed prompt begins in the step that ends another long one.
    one_prompts_work_does_not_hide_that_of_the_next: "6106-unstreamed" at 1.0;
    /// A request leaves and the next is let in, both between two chunks of the other streams.
    a_queue_for_slots_shows_under_a_stream_interval: "6168-interval3-slots-budget8192" at 1.0;
    /// Most of a round is decoding even while a prompt is read, and yet the engine has no step to spare.
    a_small_budget_under_a_stream_interval_is_no_time_to_spare: "6114-interval2-slots-budget256" at 1.0;
    /// Only the lengths of whole rounds show these prompts.
    unstreamed_prompts_are_found_under_a_stream_interval: "6185-interval3-unstreamed" at 1.0;
    /// Those that are not found seem to have cost nothing.
    a_prefill_that_was_not_found_teaches_no_cost: "6225-interval2-budget256-unstreamed" at 1.0;
    /// The only two streams often send in the same steps, for hundreds of rounds.
    a_stream_interval_at_a_light_load_is_no_speculation: "4140-interval3" at 0.15;
    /// Both ranks have the same pace, and their chunks have several tokens.
    a_stall_on_one_rank_does_not_join_it_to_the_other: "6359-speculative-ranks" at 1.0;
}

/// One rank's first rows, all of one stream, fit a step that costs nothing but context. Later batches are far faster.
/// Until that is mended its prompts seem to cost nothing, so for a while they are wrongly said to be read elsewhere.
#[test]
fn a_bad_first_fit_does_not_keep_better_rows_out() {
    let trace = engine("5181-budget256-ranks").run();
    let mut scores = scores(&trace, &records_of(&trace, true));
    assert!(scores.remove("false elsewhere").unwrap() < 15.0);
    assert_eq!(shortfalls("5181", &scores), [""; 0]);
}

/// The waits in these engines are long and partly unexplained, but their prompts do slow the streams.
#[test]
fn prompts_that_slow_the_streams_are_not_read_elsewhere() {
    for name in ["20136-memory-budget8192-unstreamed", "20120-interval5-budget256-unstreamed"] {
        let trace = engine(name).run();
        assert_eq!(scores(&trace, &records_of(&trace, true))["false elsewhere"], 0.0, "{name}");
    }
}

/// With a stream interval, ranks look like one engine. Each rank's prefill would pass for a pause or a preemption.
#[test]
fn ranks_with_a_stream_interval_get_no_cause_rather_than_a_false_one() {
    for seed in [1123, 1160, 1168] {
        let (simulation, name) = Simulation::random(seed);
        assert!(simulation.ranks > 1 && simulation.interval > 1, "{name}");
        let trace = simulation.run();
        let records = records_of(&trace, true);
        let unexplained = records.values().filter(|it| it.unexplained.is_some()).count();
        assert!(unexplained * 10 > records.len() * 9, "{name}: {unexplained}");
        assert!(scores(&trace, &records)["misplaced"] < 1.0, "{name}");
    }
}

/// Minutes can pass between two stalls that show the ranks. What was learnt meanwhile would be that of one mixed engine.
#[test]
fn quiet_ranks_with_a_stream_interval_stay_in_doubt() {
    let quiet = engine("40032-graphs-interval5-ranks").scaled(1.0, 0.15);
    let trace = Simulation { seconds: 1800.0, ..quiet }.run();
    let records = records_of(&trace, true);
    let late = trace.requests.iter().filter(|it| it.start_ms > 1200e3);
    assert_eq!(late.filter(|it| records[&it.id].engine_costs.is_some()).count(), 0);
}

/// Streams that are preempted together look like another rank's, for as long as memory is short.
#[test]
fn preemption_under_a_stream_interval_does_not_keep_one_engine_in_doubt() {
    let limits = Limits { kv_tokens: Some(16_000), ..LIMITS };
    let trace = Simulation { interval: 5, rate: 5.0, seconds: 1500.0, limits, ..BASE }.run();
    let records = records_of(&trace, true);
    let doubted = records.values().filter(|it| it.engine_saturation.is_none()).count();
    assert!(5 * doubted < records.len(), "{doubted} of {}", records.len());
}

/// At a light load a rank often runs one stream, whose stalls no other stream shares.
#[test]
fn a_lone_stall_under_a_stream_interval_casts_doubt_on_the_engine() {
    let trace = engine("4108-interval3-ranks").scaled(1.0, 0.15).run();
    let scores = scores(&trace, &records_of(&trace, true));
    assert!(scores["misplaced"] < 15.0, "{scores:?}");
}

/// As in a benchmark, the prompts differ in bytes but not in tokens, so their cost does not vary with what we see of them.
#[test]
fn prompts_of_one_size_are_not_learnt_as_a_fixed_cost() {
    for (tokens, rate) in [(1500.0, 6.0), (6000.0, 1.5)] {
        let limits = Limits { batch_tokens: 8192, ..LIMITS };
        let trace = Simulation { sizes: Some([tokens, 150.0]), rate, limits, ..BASE }.run();
        let records = records_of(&trace, true);
        let curves = best_fit(records.values());
        let [half, whole] =
            [tokens / 2.0, tokens].map(|it| curves.prompt_ms(it, 0.0, 8.0).unwrap());
        assert!(half < 0.75 * whole, "{tokens}: {half} and {whole}");
    }
}

/// These engines never pause. Yet in each, a large part of the others' prefill could pass for a pause.
#[test]
fn slow_steps_that_the_curves_do_not_expect_are_no_pause() {
    let cases = [
        // An unstreamed prompt's slow steps look like the usual pace, and so teach too low a cost.
        "78-unstreamed",
        // A rank's streams stand still while they are sorted, and its first curve is too cheap for long prompts.
        "35-ranks-sglang",
        // Short prompts overtake a long unstreamed one while that is being tokenized.
        "314-unstreamed-sglang",
        // The curve has seen one stream, and then sixty run.
        "243-experts-interval5-budget256-sglang",
        // A stream interval hides the steps that read an unstreamed prompt.
        "1159-interval2-unstreamed",
        // A stream interval shows only roughly what a prompt cost, and no long one has been timed yet.
        "2029-interval3",
        // The same in the first seconds, where each step of a small budget also looks like time to spare.
        "2032-experts-interval2-budget256",
        // A prompt is preempted before its first token, and read again later.
        "2049-memory",
    ];
    for name in cases {
        let records = records_of(&engine(name).run(), true);
        let sum = totals(records.values());
        let share = sum[Part::Pause] / (sum[Part::Pause] + sum[Part::OthersPrefill]);
        assert!(share < 0.02, "{name}: {share}");
    }
}

/// The curves expect a long unstreamed prompt's steps, but it is tokenized for so long that they come later than due.
#[test]
fn a_prefill_that_was_not_found_is_no_pause() {
    let records = records_of(&engine("4385-unstreamed").scaled(0.15, 1.0).run(), true);
    let sum = totals(records.values());
    let share = sum[Part::Pause] / sum[Part::OthersPrefill];
    assert!(share < 0.02, "{share}");
}

/// A prompt of 40,000 tokens is still being read when the records of those that it stalled can wait no longer.
#[test]
fn a_prefill_that_outlasts_a_records_wait_is_found_on_one_of_two_ranks() {
    let trace = engine("155-ranks").run();
    let scores = scores(&trace, &records_of(&trace, true));
    assert!(scores["placed"] > 97.0 && scores["queue_for"] > 97.0, "{scores:?}");
}

/// A stream that is still being sorted can be the only one that runs, so the engine's known streams leave a hole.
#[test]
fn an_engine_that_is_sometimes_idle_stays_one_engine() {
    for seed in [3013, 3077, 3138] {
        let records = records_of(&Simulation::random(seed).0.run(), true);
        let engines: BTreeSet<_> = records.values().filter_map(|it| it.engine.as_ref()).collect();
        assert_eq!(engines.len(), 1, "{seed}");
    }
}

#[test]
fn a_first_token_in_a_step_that_ended_before_its_request_gives_a_possible_record() {
    let trace = Simulation::random(6435).0.scaled(1.0, 0.15).run();
    assert_eq!(records_of(&trace, false).len(), trace.requests.len());
}

/// `SEEDS=0..200 cargo test --profile quick --test measuring random_engines -- --ignored --nocapture`
///
/// `PACE=0.15` gives the steps of a small model on an H100, and `LOAD=0.15` an engine that is often idle.
#[test]
#[ignore = "a survey for those who change the method; some mixes miss the targets, as docs/why-slow.md says"]
fn random_engines() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..80".into());
    let (first, last) = seeds.split_once("..").unwrap();
    let factor = |name| std::env::var(name).map_or(1.0, |it| it.parse().unwrap());
    let mut missed = Vec::new();
    for seed in first.parse().unwrap()..last.parse().unwrap() {
        let (simulation, name) = Simulation::random(seed);
        let trace = simulation.scaled(factor("PACE"), factor("LOAD")).run();
        missed.extend(shortfalls(&name, &scores(&trace, &records_of(&trace, seed % 2 == 0))));
    }
    assert_eq!(missed, [""; 0]);
}

/// All prompts begin with one text, and the simulated engine has no prefix cache, so it reads that text every time.
#[test]
fn costs_are_right_and_no_hit_is_invented_when_the_prefix_cache_is_off() {
    for seed in 1..=6 {
        let mut trace = Simulation { rate: 4.0, seconds: 200.0, seed, ..BASE }.run();
        let unshared = records_of(&trace, true);
        for (number, request) in (1..).zip(&mut trace.requests) {
            let words = request.messages[0][1][1].as_u64().unwrap();
            let own = (20 + number * 37 % 300).min(words);
            request.messages =
                vec![vec!["user".into(), json!([0, words - own]), json!([number, own])]];
        }
        let shared = records_of(&trace, true);
        let late = || trace.requests.iter().filter(|it| it.start_ms > 100e3);
        let id = &late().next_back().unwrap().id;
        let [truth, found] = [&unshared, &shared].map(|it| {
            it[id].engine_costs.as_ref().unwrap().model().prompt_ms(3000.0, 0.0, 4.0).unwrap()
        });
        let caches = late().filter_map(|it| shared[&it.id].cache.as_ref());
        let sum = |of: fn(&record::Cache) -> u32| caches.clone().map(of).sum::<u32>();
        let [cached, reusable] =
            [sum(|it| it.cached_tokens.unwrap_or(0)), sum(|it| it.shared_tokens)];
        assert!((found / truth - 1.0).abs() < 0.07, "{seed}: {found} for {truth}");
        assert!(8 * cached < reusable, "{seed}: {cached} of {reusable}");
    }
}
