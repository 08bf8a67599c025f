//! Whether the settings that `plan` calls inferred are the engine's, and whether its ranges allow for the rest.

use serde_json::json;
use tokenclock_core::scheduler::{Limits, Order};

use crate::simulation::{BASE, LIMITS, Simulation};
use crate::traces::read;
use crate::{ask, log, log_of, log_with, options, plan, sampling};

/// The engine had 1,024 slots, and its KV cache would have filled first.
#[test]
fn a_limit_that_is_only_assumed_is_called_so() {
    let log = log_of(&read("h100-experts.json.gz"));
    let text = |flags: &str| {
        let answer = plan::answer(&options(&log, &format!("--slo-ttft 2s {flags}"))).unwrap();
        answer.text().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let [assumed, given] = ["", "--slots 256"].map(text);
    assert!(
        assumed.contains("The limit is the queue for slots, if there are only the 256"),
        "{assumed}"
    );
    assert!(given.contains("The limit is the queue for slots."), "{given}");
}

#[test]
fn a_bad_setting_is_inferred_and_is_the_first_advice() {
    for (name, setting, value, targets) in [
        ("few-slots", "slots", 16.0, "--slo-ttft 2s"),
        ("small-budget", "batch_tokens", 512.0, "--slo-ttft 1500ms"),
        ("tiny-budget", "batch_tokens", 256.0, "--slo-ttft 2s"),
        ("small-cache", "kv_tokens", 48_000.0, "--slo-ttft 2s"),
    ] {
        let answer = ask(&log(name), &format!("{targets} --goal 95%"));
        let (inferred, first) =
            (answer["settings"][setting]["value"].as_f64().unwrap(), &answer["advice"][0]);
        assert!((inferred / value - 1.0).abs() < 0.1, "{name}: {}", answer["settings"]);
        assert!(
            first["setting"] == setting && first["to"].as_f64() > Some(inferred),
            "{name}: {first}"
        );
    }
}

#[test]
fn sglangs_order_and_a_full_cache_are_not_taken_for_other_settings() {
    for kv_tokens in [None, Some(40_000)] {
        let limits = Limits { order: Order::Sglang, batch_tokens: 8192, kv_tokens, ..LIMITS };
        let settings = &ask(&log_of(&Simulation { limits, ..BASE }.run()), "")["settings"];
        // A full cache makes the queue chaotic, and the order may then be left as assumed.
        let order = [&settings["order"]["value"], &settings["order"]["source"]];
        assert!(
            order == ["sglang", "inferred"] || (kv_tokens.is_some() && order[1] == "assumed"),
            "{settings}"
        );
        assert_eq!(settings["slots"]["source"], "assumed");
        let ratio = settings["kv_tokens"]["value"].as_f64().map(|tokens| tokens / 40_000.0);
        assert_eq!(ratio.map(|it| (it - 1.0).abs() < 0.15), kv_tokens.map(|_| true), "{settings}");
    }
}

/// No stream shows where one step of a long prompt ends and the next begins.
#[test]
fn a_small_budget_is_inferred_in_sglangs_order_too() {
    assert_eq!(ask(&log("sglang-chunks"), "")["settings"]["batch_tokens"]["value"], 4096);
    for batch_tokens in [512, 1024, 2048] {
        let limits = Limits { order: Order::Sglang, batch_tokens, ..LIMITS };
        let settings =
            &ask(&log_of(&Simulation { limits, rate: 6.0, ..BASE }.run()), "")["settings"];
        assert_eq!(settings["batch_tokens"]["value"], batch_tokens, "{settings}");
    }
}

/// A stream interval hides the ends of the steps, so several settings fit such a log about equally well.
#[test]
fn a_setting_is_called_inferred_only_if_the_log_rules_out_the_others() {
    let mut shown = [0; 2];
    for seed in 1..=6 {
        for (order, batch_tokens) in [(Order::Vllm, 2048), (Order::Sglang, 8192)] {
            let limits = Limits { order, batch_tokens, ..LIMITS };
            let log = log_of(&Simulation { limits, interval: 5, seed, rate: 4.0, ..BASE }.run());
            let answer = ask(&log, "");
            let truths = [("order", json!(order.name())), ("batch_tokens", json!(batch_tokens))];
            for ((name, truth), shown) in truths.into_iter().zip(&mut shown) {
                let found = &answer["settings"][name];
                let is_inferred = found["source"] == "inferred";
                assert!(!is_inferred || found["value"] == truth, "{seed}, {name}: {found}");
                let hint = format!("with --{}", name.replace('_', "-"));
                assert_eq!(answer["notes"].to_string().contains(&hint), !is_inferred, "{seed}");
                *shown += usize::from(is_inferred);
            }
        }
    }
    assert!(shown[0] >= 4 && shown[1] >= 3, "{shown:?}");
}

/// Whichever order fits a little better, the user knows the engine's.
#[test]
fn a_given_order_that_fits_the_log_is_taken_for_the_engines() {
    let limits = Limits { order: Order::Sglang, batch_tokens: 8192, ..LIMITS };
    let log = |seed| log_of(&Simulation { limits, interval: 5, seed, rate: 4.0, ..BASE }.run());
    let order = |log: &_, flags| ask(log, flags)["settings"]["order"].clone();
    let unclear = (1..=6).map(log).find(|log| order(log, "")["source"] == "assumed").unwrap();
    assert_eq!(order(&unclear, "--order vllm")["value"], "vllm");
    assert_eq!(order(&unclear, "--order sglang")["value"], "sglang");
    assert_eq!(order(&crate::log("light"), "--order sglang")["value"], "vllm");
}

#[test]
fn stating_the_true_budget_does_not_change_the_prediction_of_the_log() {
    for seed in 1..=4 {
        let limits = Limits { order: Order::Sglang, batch_tokens: 256, ..LIMITS };
        let log = log_of(&Simulation { limits, seed, rate: 4.0, ..BASE }.run());
        let mean = &ask(&log, "--batch-tokens 256")["predicted"]["ttft_ms"]["mean"];
        let error = mean["value"].as_f64().unwrap() / log.truth[0] - 1.0;
        assert!(error.abs() < 0.2, "{seed}: {}, {mean}", log.truth[0]);
    }
}

/// Prompts of a few hundred tokens never fill a budget of 512, so the engine may have that already.
#[test]
fn the_range_of_the_headroom_covers_the_budgets_that_fit() {
    let log = log_of(&Simulation { sizes: Some([300.0, 64.0]), rate: 6.0, ..BASE }.run());
    let headroom =
        |flags| ask(&log, &format!("--slots 16 --slo-max-gap 45ms {flags}"))["headroom"].clone();
    let [open, small] = ["", "--batch-tokens 512"].map(headroom);
    assert!(open["high"].as_f64() >= small["load"].as_f64(), "{open} {small}");
    assert!(open["load"].as_f64() < small["low"].as_f64(), "{open} {small}");
}

#[test]
fn the_range_covers_slots_that_the_log_barely_reached() {
    let sizes = Some([500.0, 150.0]);
    let at =
        |rate| Simulation { limits: Limits { slots: 12, ..LIMITS }, sizes, rate, ..BASE }.run();
    let answer = ask(&log_of(&at(4.5)), "--load 2.5");
    let mean = &answer["predicted"]["ttft_ms"]["mean"];
    let truth = Some(log_of(&at(11.25)).truth[0]);
    assert_eq!(answer["settings"]["slots"]["source"], "assumed");
    assert!(
        truth > mean["value"].as_f64().map(|ms| 3.0 * ms) && truth <= mean["high"].as_f64(),
        "{truth:?}: {mean}"
    );
}

/// The end of one reply is read late, and so seems to overlap the request that took its slot.
#[test]
fn one_late_read_does_not_add_a_slot() {
    let limits = Limits { slots: 6, ..LIMITS };
    let mut trace = Simulation { limits, sizes: Some([600.0, 80.0]), rate: 10.0, ..BASE }.run();
    let middle = trace.requests.len() / 2;
    for request in &mut trace.requests[middle..middle + 3] {
        request.chunks_ms.last_mut().unwrap().0 += 150.0;
    }
    assert_eq!(ask(&log_of(&trace), "")["settings"]["slots"]["value"], 6);
}

#[test]
fn slots_that_are_only_assumed_are_called_so() {
    let log = log("light");
    let is_told = |flags| ask(&log, flags)["notes"].to_string().contains("with --slots");
    assert!(is_told("") && !is_told("--slots 64"));
}

/// With prompts of one size, a full cache holds the batch at one size, just as slots would.
#[test]
fn a_full_cache_in_a_benchmark_is_not_called_a_limit_on_the_slots() {
    let limits = Limits { kv_tokens: Some(24_000), ..LIMITS };
    let benchmark = Simulation { limits, sizes: Some([4000.0, 100.0]), rate: 4.0, ..BASE };
    let log = log_of(&benchmark.run());
    let answer = ask(&log, "");
    assert_eq!(answer["settings"]["slots"]["source"], "assumed", "{}", answer["settings"]);
    let is_in_doubt =
        |flags| ask(&log, flags)["notes"].to_string().contains("slots as well as a KV cache");
    assert!(is_in_doubt("--slots 64") && !is_in_doubt("--slots 64 --kv-tokens 24000"));
}

#[test]
fn slots_are_inferred_when_the_choices_of_a_request_differ_in_length() {
    for (period, choices, rate) in [(10, 2, 9.0), (4, 4, 5.0), (1, 4, 2.2)] {
        for seed in 1..=2 {
            let run = |slots| {
                let simulation =
                    Simulation { limits: Limits { slots, ..LIMITS }, rate, seed, ..BASE };
                log_with(&sampling::run(simulation, period, choices).1)
            };
            let (few, more) = (run(12), run(16));
            let settings = &ask(&few, "")["settings"];
            let ttft = &ask(&few, "--slots 16")["predicted"]["ttft_ms"]["mean"];
            assert_eq!(
                settings["slots"],
                json!({"source": "inferred", "value": 12}),
                "{period}, {seed}"
            );
            let error = ttft["value"].as_f64().unwrap() / more.truth[0] - 1.0;
            assert!(error.abs() < 0.1, "{period}, {seed}: {ttft} for {}", more.truth[0]);
        }
    }
}

/// The wait for a slot comes before the first token, and no budget of the decoding engine's limits the prefill GPU.
#[test]
fn the_slots_of_an_engine_that_only_decodes_are_found() {
    let run = |slots| {
        let limits = Limits { slots, ..LIMITS };
        let decoder = Simulation { limits, rate: 5.5, seconds: 300.0, ..BASE };
        log_of(&decoder.disaggregated(1, |_| ()).trace)
    };
    let (log, truth) = (run(8), run(64).truth[0]);
    assert!(log.truth[0] > 1.5 * truth, "{:?}", log.truth);
    let answer = ask(&log, "--slots 64");
    assert!(!answer["notes"].to_string().contains("--batch-tokens"), "{}", answer["notes"]);
    let [value, high] =
        ["value", "high"].map(|key| answer["predicted"]["ttft_ms"]["mean"][key].as_f64().unwrap());
    assert!((value / truth - 1.0).abs() < 0.15 && high < 2.0 * truth, "{value}, {high}: {truth}");
}

/// A budget of 512 would let a few more of today's requests meet the target, but may take a fifth off the headroom.
#[test]
fn a_small_gain_that_may_cost_headroom_is_not_advised() {
    let answer = ask(&log("few-slots"), "--slo-ttft 4s");
    let advice = answer["advice"].as_array().unwrap();
    let settings: Vec<_> = advice.iter().map(|it| it["setting"].as_str().unwrap()).collect();
    assert_eq!(settings, ["slots", "replicas"]);
}
