//! What `report` and `plan` conclude from logs with ledgers.

use serde_json::{Value, json};

use crate::report::json_of;
use crate::support::{run, text};

const LOG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/requests-v1-ledger.jsonl");

/// A request that takes a second, with some of its keys replaced.
pub fn record(second: u32, keys: Value) -> Value {
    let mut record = json!({
        "v": 1, "start": format!("2026-01-02T03:{:02}:{:02}Z", second / 60, second % 60), "protocol": "openai_chat", "model": "m", "stream": true,
        "path": "/", "outcome": "ok", "duration_ms": 1000, "in_flight_at_start": 0, "request_id": format!("r{second}"), "input_tokens": 1000,
        "sequences": [{"index": 0, "chunks": 100, "output_tokens": 100, "token_source": "server"}], "engine": "m#1", "time_ms": {"own_decode": 1000},
    });
    record.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    record
}

pub fn report(records: impl IntoIterator<Item = Value>, flags: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    // Records that are equal in every way would count as one.
    let line = |(number, mut record): (usize, Value)| {
        record["in_flight_at_start"] = number.into();
        format!("{record}\n")
    };
    std::fs::write(&file, records.into_iter().enumerate().map(line).collect::<String>()).unwrap();
    let output = run(&format!("report {} {flags}", file.path().display()));
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout).split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn a_flood_is_laid_to_its_tenant_and_not_to_one_large_request() {
    let quiet = (0..100).map(|second| record(second, json!({"labels": {"tenant": "acme"}, "delay_caused_ms": if second == 51 { 2400 } else { 0 }})));
    let queued = json!({"labels": {"tenant": "batchco"}, "delay_caused_ms": 900, "duration_ms": 9000, "queue_for": "slots", "time_ms": {"queue": 8000, "own_decode": 1000}});
    let log = || quiet.clone().chain((0..30).map(|number| record(50 + number % 3, queued.clone())));
    let narrowed = report(log(), "--since 03:00:50 --until 03:00:53");
    assert!(narrowed.contains("If that is more than batchco usually sends"), "{narrowed}");
    let said = report(log(), "");
    for phrase in [
        "from 2026-01-02 03:00:50 UTC to 2026-01-02 03:00:53 UTC",
        "for a free slot (100%)",
        "Tenant batchco caused 92%",
        "raise --max-num-seqs",
    ] {
        assert!(said.contains(phrase), "{phrase}: {said}");
    }
}

#[test]
fn a_queue_is_divided_by_what_it_was_for() {
    let queued = |second: u32| {
        let reason = [Some("memory"), Some("prefill"), None][(second % 20 / 9) as usize];
        let queue = if reason == Some("prefill") { 3000 } else { 4000 };
        let time = json!({"queue": queue, "own_decode": 1000});
        record(second, json!({"duration_ms": queue + 1000, "queue_for": reason, "time_ms": time}))
    };
    let said = report((0..100).map(queued), "");
    for phrase in
        ["(51%), the queue behind", "(38%) and other queueing (11%)", "KV cache more room"]
    {
        assert!(said.contains(phrase), "{phrase}: {said}");
    }
}

#[test]
fn a_queue_during_a_pause_is_laid_to_the_pause() {
    let time = json!({"queue": 7000, "own_decode": 1000});
    let keys = json!({"duration_ms": 8000, "queue_for": "pause", "time_ms": time, "delay_caused_ms": 0, "engine_saturation": 0.2});
    let said = report((0..20).map(|second| record(second, keys.clone())), "");
    assert!(
        said.contains("The whole engine stood still") && !said.contains("no known culprit"),
        "{said}"
    );
}

#[test]
fn refusals_are_no_health() {
    let said = report(
        (0..9).map(|second| record(second, json!({"outcome": "rejected", "status": 401}))),
        "",
    );
    assert!(
        said.starts_with("9 of 9 requests were refused. The commonest error: HTTP 401.")
            && !said.contains("less than a quarter"),
        "{said}"
    );
}

#[test]
fn a_comparison_says_when_only_the_prefill_changed() {
    let said = |prefill: f64, decode: f64| {
        let costs = |prefill: f64, decode: f64| json!({"engine_costs": {"step_ms": 10.0 * decode, "prompt_token_us": 50.0 * prefill, "attention_ns": 0, "prompt_step_ms": 0}});
        let later = (60..120).map(|at| record(at, costs(prefill, decode)));
        report((0..60).map(|at| record(at, costs(1.0, 1.0))).chain(later), "--split 03:01")
    };
    let only = said(1.6, 1.0);
    assert!(
        only.contains("Its prefill takes 60% longer, and its decoding about as long"),
        "{only}"
    );
    assert!(!said(1.6, 1.5).contains("Its prefill takes"));
}

#[test]
fn a_slower_engine_is_told_from_lighter_traffic() {
    let costs = |times: f64| json!({"engine_costs": {"step_ms": 10.0 * times, "prompt_token_us": 50.0 * times, "attention_ns": 0, "prompt_step_ms": 0}});
    let records = || {
        (0..60)
            .map(|at| record(at, costs(1.0)))
            .chain((60..180).step_by(2).map(|at| record(at, costs(1.4))))
    };
    let said = report(records(), "--split 03:01");
    assert!(
        said.contains("takes 40% longer on the same work. The traffic brings 50% less work"),
        "{said}"
    );
    assert!(
        report(records(), "").contains(
            "was slower from about 2026-01-02 03:01:01 UTC: the same work took 40% longer"
        )
    );
    assert!(!report(records(), "--until 03:01").contains("was slower"));
    let recovered = report(records().chain((180..240).map(|at| record(at, costs(1.0)))), "");
    assert!(
        recovered.contains("It has recovered") && !recovered.contains("Restart"),
        "{recovered}"
    );
}

#[test]
fn a_slowdown_of_only_the_prefill_or_only_the_decoding_is_named_and_costed() {
    let said = |speed: f64, prefill_speed: f64| {
        let keys = |speed, prefill_speed| {
            json!({
                "engine_costs": {"step_ms": 10, "speed": speed, "prefill_speed": prefill_speed}, "instance": "a",
                "duration_ms": 1000, "time_ms": {"own_prefill": 100, "others_prefill": 100, "own_decode": 800},
            })
        };
        let changed = (60..120).map(|at| record(at, keys(speed, prefill_speed)));
        report((0..60).map(|at| record(at, keys(1.0, 1.0))).chain(changed), "")
    };
    for (said, words, cost) in [
        (
            said(1.0, 2.0),
            "the same prefill took 100% longer, and decoding about as long",
            "59 requests about 5.9 s",
        ),
        (
            said(2.0, 1.0),
            "the same prefill took about as long, and decoding 100% longer",
            "59 requests about 23.6 s",
        ),
    ] {
        assert!(said.contains(words) && said.contains(cost), "{said}");
    }
    assert!(!said(1.0, 1.1).contains("was slower"));
}

#[test]
fn a_turn_on_another_replica_is_found_in_merged_logs() {
    let cache = json!({"reusable_tokens": 0, "cached_tokens": 0, "source": "server"});
    let turn = |second, instance| {
        record(second, json!({"session": "s", "instance": instance, "cache": cache}))
    };
    assert!(report([turn(5, "b"), turn(0, "a")], "--session s").contains("r5: It missed the prefix cache because its last turn had gone to another replica or rank, so 1,000 tokens"));
    assert!(report([turn(5, "b"), turn(0, "a")], "").contains("other_engine 1 1,000"));
    assert!(report([turn(5, "a"), turn(0, "a")], "--session s").contains("of which 0 missed"));
}

#[test]
fn a_repeated_id_still_leads_to_its_culprit() {
    let victim = |second| {
        record(
            second,
            json!({"request_id": "again", "delayed_by": [{"request_id": "r9", "ms": 500}]}),
        )
    };
    let said = report(
        [
            record(0, json!({"request_id": "again"})),
            record(9, json!({"delay_caused_ms": 500})),
            victim(10),
        ],
        "--request again",
    );
    assert!(said.contains("500 ms to r9 (m, 1000 tokens of input)"), "{said}");
}

#[test]
fn a_stored_ledger_opens_whole_and_a_plan_says_what_a_log_lacks() {
    let report = json_of(&format!("report {LOG} --json"));
    assert_eq!(
        (&report["skipped_lines"], &report["cache_misses"]["evicted"]["turns"]),
        (&json!(0), &json!(1))
    );
    for (log, cause) in
        [(LOG.into(), "a plan needs 30"), (LOG.replace("-ledger", ""), "holds no engine costs")]
    {
        let output = run(&format!("plan {log}"));
        assert!(
            output.status.code() == Some(2) && text(&output.stderr).contains(cause),
            "{}",
            text(&output.stderr)
        );
    }
}

#[test]
fn prefill_that_slows_streams_without_stalling_them_is_no_reason_for_a_smaller_budget() {
    let advice = |stalled_ms: u32| {
        let keys = json!({
            "duration_ms": 3000, "time_ms": {"others_prefill": 2000, "own_decode": 1000},
            "stalled_ms": {"prefill": stalled_ms, "pause": 0, "alone": 0, "unknown": 0},
        });
        report((0..60).map(|second| record(second, keys.clone())), "")
    };
    assert!(advice(1900).contains("Runbook: Long prompts stall streams"));
    assert!(advice(100).contains("Runbook: A queue behind prompts"));
}

#[test]
fn the_largest_tenant_is_not_told_off_for_its_usual_traffic() {
    let request = |number: u32| {
        let second = number / 10;
        let wait = if (50..55).contains(&second) { 8000 } else { 0 };
        record(
            second,
            json!({
                "labels": {"tenant": if number.is_multiple_of(10) { "small" } else { "large" }}, "delay_caused_ms": wait,
                "duration_ms": 1000 + wait, "queue_for": "slots", "time_ms": {"queue": wait, "own_decode": 1000},
            }),
        )
    };
    let said = report((0..1000).map(request), "");
    assert!(said.contains("Tenant large caused 90%") && !said.contains("A noisy tenant"), "{said}");
}

#[test]
fn a_queue_of_like_prompts_may_be_for_the_cache_as_well_as_for_slots() {
    let names_the_cache = |spread: u32| {
        let keys = |second: u32| {
            json!({
                "duration_ms": 3000, "time_ms": {"queue": 2000, "own_decode": 1000}, "queue_for": "slots",
                "input_tokens": 1000 + spread * second,
            })
        };
        report((0..60).map(|second| record(second, keys(second))), "").contains("A full KV cache")
    };
    assert_eq!([1, 50].map(names_the_cache), [true, false]);
}

#[test]
fn a_queue_without_a_reason_gets_no_advice_about_prompts() {
    let keys = json!({"duration_ms": 3000, "time_ms": {"queue": 2000, "own_decode": 1000}});
    let said = report((0..60).map(|second| record(second, keys.clone())), "");
    assert!(
        said.contains("does not show what these requests queued for")
            && !said.contains("Reading prompts"),
        "{said}"
    );
}

#[test]
fn a_smaller_budget_is_advised_only_below_the_prompts_that_stalled_streams() {
    let advice = |more: Value| {
        let mut keys = json!({
            "duration_ms": 3000, "time_ms": {"others_prefill": 2000, "own_decode": 1000}, "input_tokens": 3000,
            "stalled_ms": {"prefill": 1900, "pause": 0, "alone": 0, "unknown": 0}, "stalled_others_ms": 1900,
        });
        keys.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        report((0..60).map(|second| record(second, keys.clone())), "")
    };
    assert!(
        advice(json!({}))
            .contains("about 3,000 new tokens, so only a budget well below that helps")
    );
    assert!(!advice(json!({"input_tokens": 300})).contains("--max-num-batched-tokens"));
    let small_steps = json!({"step_ms": 10, "curves": {"decode": [[1, 10], [2, 10]], "prefill": {"tokens": [[0, 0], [256, 99]], "step_tokens_seen": 256}}});
    assert!(!advice(json!({"engine_costs": small_steps})).contains("--max-num-batched-tokens"));
    // As with `--where` on the tenant that suffers: the long prompts are others'.
    let of_victims = advice(json!({"input_tokens": 300, "stalled_others_ms": 100}));
    assert!(of_victims.contains("--max-num-batched-tokens") && !of_victims.contains("new tokens"));
}

#[test]
fn a_culprit_is_charged_its_own_share_of_a_stall() {
    let stall = json!({"at_ms": 100, "ms": 700, "lost_ms": 690, "cause": "prefill", "by": "r0"});
    let victim = json!({"stalls": [stall], "delayed_by": [{"request_id": "r0", "ms": 400}]});
    let said = report([record(0, json!({})), record(1, victim)], "--request r0 --json");
    assert!(said.contains(r#""delayed_ms": 400.0"#), "{said}");
}

#[test]
fn one_long_stream_does_not_make_an_engine_look_less_full() {
    let busy = json!({"engine_ms": {"prefill": 660}, "engine_costs": {"step_ms": 10}});
    let steady = (180..240).map(|second| record(second, busy.clone()));
    let long = record(30, json!({"duration_ms": 180_000, "time_ms": {"own_decode": 180_000}}));
    let report: Value = serde_json::from_str(&report(steady.chain([long]), "--json")).unwrap();
    assert!(
        (report["engine_fullness"].as_f64().unwrap() - 0.66).abs() < 0.01,
        "{}",
        report["engine_fullness"]
    );
}

/// The JSON pointer of each fractional number.
fn figures_in(value: &Value, path: String) -> Vec<String> {
    match value {
        Value::Object(members) => {
            members.iter().flat_map(|(key, it)| figures_in(it, format!("{path}/{key}"))).collect()
        }
        Value::Array(items) => {
            (0..).zip(items).flat_map(|(at, it)| figures_in(it, format!("{path}/{at}"))).collect()
        }
        _ => value.is_f64().then_some(path).into_iter().collect(),
    }
}

#[test]
fn a_record_with_any_impossible_figure_is_skipped() {
    let mut sound: Vec<Value> = (std::fs::read_to_string(LOG).unwrap()
        + include_str!("../samples/requests-v1-curves.jsonl"))
    .lines()
    .map(|it| serde_json::from_str(it).unwrap())
    .collect();
    sound[0]["hops"] =
        json!([{"role": "engine", "instance": "a", "duration_ms": 9.5, "ttft_ms": 2.5}]);
    let mut damaged = std::collections::BTreeMap::new();
    for record in &sound {
        for path in figures_in(record, String::new()) {
            *damaged.entry(path.clone()).or_insert(record.clone()).pointer_mut(&path).unwrap() =
                1e308.into();
        }
    }
    assert!(damaged.contains_key("/stalled_ms/prefill"));
    let count = damaged.len();
    let report: Value =
        serde_json::from_str(&report(sound.into_iter().chain(damaged.into_values()), "--json"))
            .unwrap();
    assert_eq!(report["skipped_lines"], count);
}

#[test]
fn those_who_queue_are_not_blamed_for_requests_that_began_earlier_or_have_no_record() {
    let keys = |tenant: &str, queue_ms: u32, caused_ms: u32| {
        json!({
            "labels": {"tenant": tenant}, "delay_caused_ms": caused_ms, "duration_ms": queue_ms + 1000, "queue_for": "slots",
            "time_ms": {"queue": queue_ms, "own_decode": 1000}, "engine_saturation": 1,
            "engine_costs": {"step_ms": 10},
        })
    };
    let quiet = (0..100).map(|second| record(second, keys("acme", 0, 0)));
    let queued = (0..10).map(|number| record(50 + number % 3, keys("victim", 8000, 500)));
    let holder = record(20, keys("holder", 0, 75_000));
    let said = report(quiet.clone().chain(queued.clone()).chain([holder]), "");
    assert!(said.contains("Tenant holder caused 94%"), "{said}");
    let said = report(quiet.chain(queued), "");
    assert!(said.contains("no known culprit") && !said.contains("Tenant victim caused"), "{said}");
}

#[test]
fn a_burst_of_failures_has_its_time_and_its_tenant_among_scattered_ones() {
    let failed = |second, tenant| {
        record(second, json!({"outcome": "truncated", "labels": {"tenant": tenant}}))
    };
    let usual = (0..150).map(|second| record(second, json!({"labels": {"tenant": "acme"}})));
    let scattered = (0..17).map(|number| failed(9 * number, "acme"));
    let said = report(usual.chain(scattered).chain((0..25).map(|_| failed(100, "unlucky"))), "");
    let expected = "of them ended within 2 seconds from 2026-01-02 03:01:40 UTC. Tenant unlucky had 60% of them.";
    assert!(said.contains(expected), "{said}");
}

#[test]
fn a_queue_for_prefill_gpus_of_their_own_asks_for_more_of_those() {
    for is_elsewhere in [true, false] {
        let queued = json!({"duration_ms": 9000, "queue_for": "prefill", "time_ms": {"queue": 8000, "own_decode": 1000}, "engine_costs": {"step_ms": 10, "prefill_elsewhere": is_elsewhere}});
        let said = report((0..50).map(|second| record(second, queued.clone())), "");
        assert_eq!(said.contains("Add a prefill worker"), is_elsewhere, "{said}");
        assert_eq!(said.contains("another budget"), !is_elsewhere, "{said}");
    }
}
