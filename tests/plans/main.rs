//! Predicts one run of the paced vLLM from the log of another. `docs/plan.md` publishes what this prints.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]
#![expect(dead_code, reason = "the core's tests use the rest of their helpers")]

#[path = "../../crates/core/tests/measuring/playing.rs"]
mod playing;
#[path = "../../crates/core/tests/measuring/possible.rs"]
mod possible;
#[path = "../../crates/core/tests/measuring/rig.rs"]
mod rig;
#[path = "../../crates/core/tests/measuring/sampling.rs"]
mod sampling;
mod settings;
#[path = "../../crates/core/tests/measuring/simulation.rs"]
mod simulation;
mod survey;
#[path = "../../crates/core/tests/measuring/traces.rs"]
mod traces;
mod traffic;

use std::collections::BTreeMap;

use clap::Parser;
use record::Record;
use serde_json::Value;
use tokenclock::for_tests::plan;
use tokenclock_core::scheduler::Limits;

use crate::playing::play;
use crate::simulation::{BASE, LIMITS, Simulation};
use crate::traces::{Trace, read};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: plan::Options,
}

struct Log {
    file: tempfile::NamedTempFile,
    /// The mean TTFT, its p99, and the mean TPOT.
    truth: [f64; 3],
}

fn log(name: &str) -> Log {
    log_of(&read(format!("paced-{name}.json.gz")))
}

fn log_of(trace: &Trace) -> Log {
    log_with(&play(&trace.requests.iter().map(|it| it.exchange(true)).collect::<Vec<_>>()))
}

fn log_with(records: &BTreeMap<String, Record>) -> Log {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        records.values().map(|it| serde_json::to_string(it).unwrap() + "\n").collect::<String>(),
    )
    .unwrap();
    let sorted = |figure: fn(&Record) -> Option<f64>| {
        let mut values: Vec<_> = records.values().filter_map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let (ttft, tpot) = (sorted(|it| it.ttft_ms), sorted(|it| it.sequences.first()?.tpot_ms));
    let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
    Log { file, truth: [mean(&ttft), ttft[(ttft.len() * 99).div_ceil(100) - 1], mean(&tpot)] }
}

fn options(log: &Log, flags: &str) -> plan::Options {
    let line = format!("plan {} {flags}", log.file.path().display());
    Command::parse_from(line.split_whitespace()).options
}

fn answer(log: &Log, flags: &str) -> anyhow::Result<Value> {
    Ok(serde_json::to_value(plan::answer(&options(log, flags))?)?)
}

fn ask(log: &Log, flags: &str) -> Value {
    answer(log, flags).unwrap()
}

#[test]
fn one_run_is_predicted_from_another() {
    // Each with its slots, its budget and its KV cache.
    let runs = [
        ("light", 256, 8192, 384_000),
        ("mixed", 256, 8192, 384_000),
        ("few-slots", 16, 8192, 384_000),
        ("small-budget", 256, 512, 384_000),
        ("tiny-budget", 256, 256, 384_000),
        ("small-cache", 256, 8192, 48_000),
    ];
    let logs: BTreeMap<_, _> = runs.iter().map(|(name, ..)| (*name, log(name))).collect();
    let (mut worst, mut widest, mut inside) = ([0.0f64; 3], 0.0f64, Vec::new());
    for from in ["light", "mixed", "small-budget", "tiny-budget"] {
        for (to, slots, budget, cache) in runs.into_iter().filter(|(to, ..)| *to != from) {
            let flags = format!(
                "--traffic {} --slots {slots} --batch-tokens {budget} --kv-tokens {cache}",
                logs[to].file.path().display()
            );
            let answer = ask(&logs[from], &flags);
            for (which, (place, truth)) in ["ttft_ms/mean", "ttft_ms/p99", "tpot_ms/mean"]
                .into_iter()
                .zip(logs[to].truth)
                .enumerate()
            {
                let [value, low, high] = ["value", "low", "high"].map(|key| {
                    answer.pointer(&format!("/predicted/{place}/{key}")).unwrap().as_f64()
                });
                println!(
                    "{from} to {to}, {place}: {value:?} from {low:?} to {high:?}, and truly {truth:.1}"
                );
                inside.push(low <= Some(truth) && Some(truth) <= high);
                if !from.ends_with("budget") {
                    worst[which] = worst[which].max((value.unwrap() / truth - 1.0).abs());
                }
                if [from, to].iter().all(|name| ["light", "mixed"].contains(name)) {
                    widest = widest.max((high.unwrap() - low.unwrap()) / 2.0 / value.unwrap());
                }
            }
        }
    }
    let share = inside.iter().filter(|is| **is).count() as f64 / inside.len() as f64;
    println!("worst errors {worst:.3?}, inside {share:.3} of {}, widest {widest:.3}", inside.len());
    assert!(worst[0] < 0.15 && worst[1] < 0.2 && worst[2] < 0.05 && share >= 0.9 && widest < 0.25);
}

#[test]
fn on_an_h100_one_limit_is_predicted_from_the_log_of_another() {
    let [slots, cache] =
        ["few-slots", "small-cache"].map(|it| log_of(&read(format!("h100-{it}.json.gz"))));
    for (from, to, limits, setting, value) in [
        (&slots, &cache, "--slots 1024 --kv-tokens 48000", "slots", 16.0),
        (&cache, &slots, "--slots 16 --kv-tokens 463184", "kv_tokens", 48_000.0),
    ] {
        let answer = ask(from, &format!("--traffic {} {limits}", to.file.path().display()));
        let inferred = answer["settings"][setting]["value"].as_f64().unwrap();
        assert!((inferred / value - 1.0).abs() < 0.05, "{}", answer["settings"]);
        for (place, truth) in ["ttft_ms/mean", "ttft_ms/p99", "tpot_ms/mean"].iter().zip(to.truth) {
            let [low, high] = ["low", "high"].map(|end| {
                answer.pointer(&format!("/predicted/{place}/{end}")).unwrap().as_f64().unwrap()
            });
            assert!((low..high).contains(&truth), "{place}: {truth} is not in {low} to {high}");
        }
    }
}

/// The light run's batches have 27 sequences at most, and those of the other 72. A straight line would give five times the TTFT.
#[test]
fn a_mixture_of_experts_is_predicted_at_twice_its_load() {
    let [light, busy] =
        ["h100-experts-light.json.gz", "h100-experts.json.gz"].map(|it| log_of(&read(it)));
    let flags = format!("--traffic {} --slots 1024 --kv-tokens 161232", busy.file.path().display());
    let predicted = &ask(&light, &flags)["predicted"];
    let found = [
        &predicted["ttft_ms"]["mean"],
        &predicted["ttft_ms"]["p99"],
        &predicted["tpot_ms"]["mean"],
    ];
    for (found, truth) in found.into_iter().zip(busy.truth) {
        assert!((found["value"].as_f64().unwrap() / truth - 1.0).abs() < 0.25, "{found} {truth}");
    }
}

/// The log's prompts all have 1,500 tokens, and none of its steps fills the budget. Those in question do.
#[test]
fn the_range_covers_prompts_and_steps_of_a_size_that_the_log_never_had() {
    let limits = Limits { batch_tokens: 4096, ..LIMITS };
    let run = |prompt, rate| {
        log_of(&Simulation { limits, sizes: Some([prompt, 150.0]), rate, ..BASE }.run())
    };
    let (short, long) = (run(1500.0, 4.0), run(8000.0, 1.5));
    let asked = ask(&short, &format!("--traffic {}", long.file.path().display()));
    // The longest gap is one step that reads a whole budget, which takes about 515 ms.
    let truths = [("ttft_ms", "mean", long.truth[0]), ("max_gap_ms", "p50", 515.0)];
    for (figure, statistic, truth) in truths {
        let range = &asked["predicted"][figure][statistic];
        assert!(
            range["low"].as_f64() < Some(truth) && Some(truth) < range["high"].as_f64(),
            "{truth}: {range}"
        );
    }
}

/// Every step of the log reads about 2,000 prompt tokens. In a step of 512, half of them are almost free.
#[test]
fn a_small_budget_is_predicted_from_a_log_of_long_prompts() {
    let run = |batch_tokens| {
        let limits = Limits { batch_tokens, ..LIMITS };
        log_of(&Simulation { limits, sizes: Some([4000.0, 100.0]), rate: 3.0, ..BASE }.run())
    };
    let mean = &ask(&run(2048), "--batch-tokens 512")["predicted"]["ttft_ms"]["mean"];
    let truth = Some(run(512).truth[0]);
    assert!(mean["low"].as_f64() < truth && truth < mean["high"].as_f64(), "{truth:?}: {mean}");
}

#[test]
fn each_what_if_moves_the_wait_its_own_way() {
    let log = log("mixed");
    let wait = |flags| ask(&log, flags)["predicted"]["ttft_ms"]["mean"]["value"].as_f64().unwrap();
    let today = wait("");
    assert!(wait("--load 1.5") > 1.3 * today);
    assert!(wait("--without tenant=documents") < 0.7 * today);
    assert!(wait("--replicas 2") < 0.9 * today);
}

#[test]
fn another_load_or_size_is_predicted_as_such_a_run_turns_out() {
    let run = |rate, ranks| {
        log_of(&Simulation { rate, ranks, sizes: Some([1500.0, 150.0]), ..BASE }.run())
    };
    let log = run(8.0, 1);
    for (flags, truth) in [("--load 1.5", run(12.0, 1)), ("--load 3 --replicas 2", run(24.0, 2))] {
        let tpot = ask(&log, flags)["predicted"]["tpot_ms"]["mean"]["value"].as_f64().unwrap();
        assert!(
            (tpot / truth.truth[2] - 1.0).abs() < 0.1 && tpot > 1.15 * log.truth[2],
            "{flags}: {tpot}, {:?}",
            truth.truth
        );
    }
}

#[test]
fn the_goal_is_met_at_the_load_that_is_given_as_headroom() {
    let (log, targets) = (log("light"), "--replicas 3 --slo-tpot 60ms --goal 95%");
    let load = ask(&log, targets)["headroom"]["load"].as_f64().unwrap();
    let met = |load: f64| {
        let answer = ask(&log, &format!("{targets} --load {load}"));
        answer["predicted"]["met"]["value"].as_f64().unwrap()
    };
    assert!(load > 3.0 && met(load) >= 0.95 && met(1.1 * load) < 0.95, "{load}: {}", met(load));
}

#[test]
fn a_setting_that_is_far_off_is_advised_before_replicas() {
    let log = log("light");
    let first = |flags| ask(&log, flags)["advice"][0]["setting"].clone();
    assert_eq!(first("--slo-ttft 5s --goal 90% --batch-tokens 16"), "batch_tokens");
    assert_eq!(first("--slo-ttft 5s --goal 90% --slots 4 --load 20"), "slots");
}

#[test]
fn steps_far_beyond_those_seen_get_a_range_and_no_value() {
    let predicted = &ask(&log("small-budget"), "--batch-tokens 16384")["predicted"];
    let mean = &predicted["ttft_ms"]["mean"];
    assert!(
        mean["value"].is_null() && mean["low"].as_f64().map(|ms| 2.0 * ms) < mean["high"].as_f64(),
        "{mean}"
    );
    assert!(predicted["refusal"].as_str().unwrap().contains("a larger budget would tell"));
}

#[test]
fn prompts_far_longer_than_those_seen_get_a_range_and_no_value() {
    let run =
        |prompt, rate| log_of(&Simulation { sizes: Some([prompt, 150.0]), rate, ..BASE }.run());
    let (short, long) = (run(1500.0, 4.0), run(30_000.0, 0.2));
    let predicted = &ask(&short, &format!("--traffic {}", long.file.path().display()))["predicted"];
    assert!(predicted["ttft_ms"]["mean"]["value"].is_null(), "{predicted}");
    assert!(predicted["refusal"].as_str().unwrap().contains("a log with such prompts"));
    assert!(predicted["ttft_ms"]["mean"]["high"].as_f64() > Some(long.truth[0]), "{predicted}");
    let flags = format!("--traffic {} --slo-max-gap 300ms", long.file.path().display());
    let first = &ask(&short, &flags)["advice"][0];
    assert_eq!(first["setting"], "batch_tokens");
    assert!(first["price"].as_str().unwrap().starts_with("unknown"), "{first}");
}

/// This log has no curves, only one cost for each prompt token.
#[test]
fn a_log_without_curves_is_predicted_as_it_was() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fleets/round-robin/pod-a.jsonl.gz");
    let answer = plan::answer(&Command::parse_from(["plan", path]).options).unwrap();
    let mean = &serde_json::to_value(answer).unwrap()["predicted"]["ttft_ms"]["mean"];
    let logged_ms = 656.0;
    assert!((mean["value"].as_f64().unwrap() / logged_ms - 1.0).abs() < 0.1, "{mean}");
}

#[test]
fn pauses_are_said_to_be_left_out() {
    let is_told =
        |name| ask(&log_of(&read(name)), "")["notes"].to_string().contains("leave pauses out");
    assert_eq!(["h100-paused.json.gz", "h100-few-slots.json.gz"].map(is_told), [true, false]);
}

/// `simulate --speculate` sends them so.
#[test]
fn speculation_is_found_when_each_token_is_a_chunk_of_its_own() {
    let mut trace = Simulation { speculated: 4, rate: 6.0, ..BASE }.run();
    for request in &mut trace.requests {
        let each = request.chunks_ms.iter().flat_map(|(ms, tokens)| vec![(*ms, 1); *tokens]);
        request.chunks_ms = each.collect();
    }
    let log = log_of(&trace);
    let tpot = &ask(&log, "")["predicted"]["tpot_ms"]["mean"];
    assert!((tpot["value"].as_f64().unwrap() / log.truth[2] - 1.0).abs() < 0.05, "{tpot}");
}

#[test]
fn advice_that_cannot_keep_up_with_the_load_comes_after_that_which_can() {
    let limits = Limits { slots: 16, ..LIMITS };
    let log = log_of(&Simulation { limits, sizes: Some([300.0, 64.0]), rate: 6.0, ..BASE }.run());
    let answer = ask(&log, "--slots 16 --slo-max-gap 45ms --load 4 --goal 85%");
    let settings =
        answer["advice"].as_array().unwrap().iter().filter(|it| it["setting"] != "replicas");
    let grows: Vec<_> = settings.map(|it| it["predicted"]["queue_grows"] == true).collect();
    assert_eq!(grows, [false, true], "{}", answer["advice"]);
}

#[test]
fn a_question_that_has_no_answer_is_refused_with_its_cause() {
    let log = log("light");
    for (flags, cause) in [
        ("--kv-tokens 1000", "too small for the largest prompt"),
        ("--without tenant=nobody", "no request matches --without"),
        ("--where tenant=chat", "would hide part of an engine's traffic"),
        ("--where model=other", "no request in the log matches model=other"),
    ] {
        let error = answer(&log, flags).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_fleet_is_proved_on_all_of_its_logs() {
    let (one, other) = (log("light"), log("mixed"));
    let (first, second) = (one.file.path().display(), other.file.path().display());
    let text = std::fs::read_to_string(other.file.path()).unwrap();
    std::fs::write(&other.file, text.replace(r#""instance":null"#, r#""instance":"other""#))
        .unwrap();
    let answer = ask(&one, &second.to_string());
    assert_eq!(answer["settings"]["replicas"]["value"], 2);
    assert!(
        answer["proof"]
            .as_str()
            .unwrap()
            .starts_with(&format!("tokenclock import {first} {second} >"))
    );
}

#[test]
fn requests_that_were_turned_away_do_not_run_to_their_max_tokens() {
    let (log, targets) = (log("light"), "--slo-ttft 2s --goal 90%");
    let before = ask(&log, targets)["headroom"].clone();
    let text = std::fs::read_to_string(log.file.path()).unwrap();
    let refusal = |line| {
        let Record { v, start, model, input_tokens, .. } = serde_json::from_str(line).unwrap();
        let (outcome, max_tokens) = (record::Outcome::Overloaded, Some(i32::MAX as u32));
        let record =
            Record { v, start, model, input_tokens, outcome, max_tokens, ..Record::default() };
        serde_json::to_string(&record).unwrap() + "\n"
    };
    std::fs::write(&log.file, text.lines().step_by(20).map(refusal).collect::<String>() + &text)
        .unwrap();
    assert_eq!(ask(&log, targets)["headroom"], before);
}

#[test]
fn a_budget_far_below_the_present_one_is_found_with_the_flags_that_it_needs() {
    let first = &ask(&log("light"), "--slo-max-gap 60ms --goal 90% --slots 1024")["advice"][0];
    let to = first["to"].as_u64().unwrap();
    assert!(first["setting"] == "batch_tokens" && to < 1024, "{first}");
    assert_eq!(first["vllm"], format!("--max-num-batched-tokens {to} --max-num-seqs {to}"));
    assert_eq!(first["sglang"], format!("--chunked-prefill-size {to} --enable-mixed-chunk"));
}
