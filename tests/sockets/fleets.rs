//! `report` and `plan` on the logs of real fleets, whose troubles were staged. `tests/fleets/README.md` has the truths.

use std::io::Read;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::report::json_of;
use crate::support::{run, text};

fn lines_of(fleet: &str) -> Vec<String> {
    let mut all = String::new();
    let folder = format!("{}/tests/fleets/{fleet}", env!("CARGO_MANIFEST_DIR"));
    for entry in std::fs::read_dir(folder).unwrap() {
        let file = std::fs::File::open(entry.unwrap().path()).unwrap();
        flate2::read::GzDecoder::new(file).read_to_string(&mut all).unwrap();
    }
    all.lines().map(String::from).collect()
}

fn saved(lines: impl IntoIterator<Item = String>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, lines.into_iter().map(|line| line + "\n").collect::<String>()).unwrap();
    file
}

fn answer(command: &str, lines: impl IntoIterator<Item = String>) -> Value {
    let file = saved(lines);
    json_of(&format!("{command} --json {}", file.path().display()))
}

fn costly_topics(report: &Value) -> Vec<&str> {
    let findings = report["findings"].as_array().unwrap().iter();
    findings
        .filter(|it| it["cost_ms"].is_number())
        .map(|it| it["topic"].as_str().unwrap())
        .collect()
}

#[test]
fn each_fleet_opens_with_its_true_cause_and_cost_and_with_no_other() {
    for (fleet, topic, words, seconds, requests) in [
        ("slow-replica", "speed", "vllm-b", 230.0, 732),
        ("unbalanced", "imbalance", "vllm-a 257 requests", 2472.0, 338),
        ("round-robin", "routing", "69 turns", 30.0, 211),
        ("slow-router", "hop", "36 of 148", 10.9, 148),
    ] {
        let report = answer("report", lines_of(fleet));
        let first = &report["findings"][0];
        assert_eq!(costly_topics(&report), [topic]);
        assert!(first["text"].as_str().unwrap().contains(words), "{first}");
        assert!((first["cost_ms"].as_f64().unwrap() / 1e3 / seconds - 1.0).abs() < 0.06, "{first}");
        assert_eq!(
            (&report["requests"], report["replicas"].as_object().unwrap().len()),
            (&json!(requests), 3)
        );
    }
    assert_eq!(costly_topics(&answer("report", lines_of("sticky"))), [""; 0]);
}

#[test]
fn sidecars_that_share_no_ids_say_that_routing_cannot_be_judged() {
    let pods =
        lines_of("round-robin").into_iter().filter(|it| !it.contains(r#""instance":"edge""#));
    let said = answer("report", pods)["findings"].to_string();
    assert!(said.contains("cannot be told") && said.contains("sessions.key_file"), "{said}");
}

#[test]
fn neither_order_nor_repeats_nor_a_log_systems_wrapping_change_a_report() {
    const TIME: &str = "2026-12-31T12:43:25.123456789Z";
    let lines = lines_of("slow-router");
    let clean = answer("report", lines.clone());
    let wrappings: [fn(&str) -> String; 8] = [
        |line| format!("[pod/vllm-a/tokenclock] {TIME} {line}"),
        |line| format!("tokenclock-1  | {line}\r"),
        |line| format!("Dec 31 12:43:25 gpu1 tokenclock[71]: {line}"),
        |line| format!("{TIME} stdout P {}\n{TIME} stdout F {}", &line[..20], &line[20..]),
        |line| {
            format!(r#"{{"log":{},"stream":"stdout","time":"{TIME}"}}"#, json!(format!("{line}\n")))
        },
        |line| json!({"MESSAGE": line, "_PID": "71"}).to_string(),
        |line| json!({"labels": {"app": "vllm"}, "line": line, "timestamp": TIME}).to_string(),
        |line| json!({"record": line}).to_string(),
    ];
    for (seed, wrap) in (0..).zip(wrappings) {
        let message = format!("{TIME}  INFO listening on 0.0.0.0:8080");
        let mut all: Vec<_> =
            lines.iter().chain(&lines[..50]).chain([&message]).map(|it| wrap(it)).collect();
        all.shuffle(&mut StdRng::seed_from_u64(seed));
        let file = saved(all);
        let output = run(&format!("report --json {}", file.path().display()));
        assert_eq!(text(&output.stderr), "", "wrapping {seed}");
        assert_eq!(
            serde_json::from_slice::<Value>(&output.stdout).unwrap(),
            clean,
            "wrapping {seed}"
        );
    }
}

#[test]
fn a_plan_mends_the_routing_before_it_buys_a_replica() {
    let plan = answer("plan --slo-ttft 5s", lines_of("unbalanced"));
    assert_eq!(plan["settings"]["replicas"]["value"], 3);
    let better = &plan["fleet"]["better_routing"];
    assert_eq!(better["routing"], "least-loaded");
    assert!(better["predicted"]["ttft_ms"]["mean"]["high"].as_f64().unwrap() < 1000.0, "{better}");
    assert!(plan["advice"].as_array().unwrap().iter().all(|it| it["setting"] != "replicas"));
    assert_eq!(plan["fleet"]["one_replica_lost"]["queue_grows"], true);
}

#[test]
fn sticky_routing_is_advised_only_where_sessions_move() {
    let advised =
        |fleet| answer("plan", lines_of(fleet))["fleet"]["better_routing"]["routing"].clone();
    assert_eq!([advised("round-robin"), advised("sticky")], [json!("sticky"), Value::Null]);
}

#[test]
fn replicas_are_counted_through_a_rollout_and_a_quiet_night() {
    let lines = lines_of("sticky");
    let later =
        |line: &String, hour: usize| line.replace("2026-12-31T12", &format!("2026-12-31T{hour}"));
    let rolled = lines
        .iter()
        .map(|line| later(line, 13).replace(r#""instance":"vllm"#, r#""instance":"new"#));
    let last = rolled.clone().next().unwrap();
    let night = (14..24).map(|hour| last.replace("2026-12-31T13", &format!("2026-12-31T{hour}")));
    let plan = answer("plan", lines.iter().cloned().chain(rolled).chain(night));
    assert_eq!(plan["settings"]["replicas"]["value"], 3);
}
