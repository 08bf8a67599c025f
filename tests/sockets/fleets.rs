//! `report` and `plan` on the logs of real fleets, whose troubles were staged. `tests/fleets/README.md` has the truths.

use std::io::Read;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::report::json_of;
use crate::support::{Sidecar, run, simulator, text};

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
    let file = saved(pods.clone());
    let output = run(&format!("plan --routing sticky {}", file.path().display()));
    assert!(text(&output.stderr).contains("another routing cannot be predicted"));
    let said = answer("report", pods)["findings"].to_string();
    assert!(said.contains("cannot be told") && said.contains("sessions.key_file"), "{said}");
}

#[test]
fn neither_order_nor_repeats_nor_a_log_systems_wrapping_change_a_report() {
    const TIME: &str = "2026-12-31T12:43:25.123456789Z";
    let lines = lines_of("slow-router");
    let clean = answer("report", lines.clone());
    let wrappings: [fn(&str) -> String; 9] = [
        |line| format!("[pod/vllm-a/tokenclock] {TIME} {line}"),
        |line| format!("tokenclock-1  | {line}\r"),
        |line| format!("Dec 31 12:43:25 gpu1 tokenclock[71]: {line}"),
        |line| format!("{TIME} stdout P {}\n{TIME} stdout F {}", &line[..20], &line[20..]),
        |line| {
            format!(r#"{{"log":{},"stream":"stdout","time":"{TIME}"}}"#, json!(format!("{line}\n")))
        },
        |line| json!({"MESSAGE": line, "_PID": "71"}).to_string(),
        |line| json!({"labels": {"app": "vllm"}, "line": line, "timestamp": TIME}).to_string(),
        |line| json!({"log": line, "stream": "stdout"}).to_string(),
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
fn pretty_printed_records_read_like_the_log_and_one_that_is_cut_short_is_named() {
    let lines = lines_of("slow-router");
    let records: Vec<record::Record> =
        lines.iter().map(|it| serde_json::from_str(it).unwrap()).collect();
    let mut each: Vec<_> =
        records.iter().map(|it| serde_json::to_string_pretty(it).unwrap()).collect();
    let clean = answer("report", lines);
    assert_eq!(answer("report", each.clone()), clean);
    assert_eq!(answer("report", vec![serde_json::to_string_pretty(&records).unwrap()]), clean);
    assert_eq!(answer("report", [each.concat()]), clean);
    assert_eq!(answer("report", [format!("[{}]", each.join(", "))]), clean);
    // As after `jq --sort-keys`, and inside a database's own object.
    let sorted = json!(records);
    assert!(format!("{:#}", sorted[0]).ends_with("\"v\": 1\n}"));
    let sorted_each = sorted.as_array().unwrap().iter().map(|it| format!("{it:#}"));
    assert_eq!(answer("report", sorted_each.clone()), clean);
    assert_eq!(answer("report", [format!("{:#}", json!({"data": sorted, "rows": 1}))]), clean);
    let (traffic, log) = (saved(sorted_each), saved(lines_of("slow-router")));
    json_of(&format!(
        "plan --json {} --traffic {}",
        log.path().display(),
        traffic.path().display()
    ));

    for cut in [3, each.len() - 1] {
        each[cut].truncate(200);
    }
    let file = saved(each);
    let said = text(&run(&format!("report {}", file.path().display())).stderr).to_string();
    assert_eq!(said.matches("skipped: the record is cut short").count(), 2, "{said}");
    assert_eq!(said.lines().count(), 2, "{said}");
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

fn leg(instance: &str, start: &str, keys: Value) -> String {
    let mut record = json!({
        "v": 1, "start": format!("2026-01-02T03:00:{start}Z"), "protocol": "openai_chat", "model": "m", "path": "/", "outcome": "ok",
        "stream": true, "in_flight_at_start": 0, "request_id": "r", "instance": instance, "sequences": [],
    });
    record.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    record.to_string()
}

fn streamed(ttft_ms: u32, duration_ms: u32) -> Value {
    json!({"ttft_ms": ttft_ms, "duration_ms": duration_ms, "sequences": [{"index": 0, "ttft_ms": ttft_ms, "chunks": 9}]})
}

#[test]
fn a_prefill_leg_and_a_decode_leg_are_one_request_with_the_users_figures() {
    let prefill =
        leg("prefill", "00.010", json!({"stream": false, "max_tokens": 1, "duration_ms": 800}));
    let decode = leg("decode", "01.000", streamed(50, 2000));
    let edge = leg("edge", "00.000", streamed(1050, 3000));
    let legs = answer("report", [decode.clone(), prefill.clone()]);
    assert_eq!((&legs["requests"], &legs["ttft_ms"]["max"]), (&json!(1), &json!(850.0)));
    let all = answer("report", [decode, edge, prefill]);
    assert_eq!((&all["requests"], &all["ttft_ms"]["max"]), (&json!(1), &json!(1050.0)));
    assert_eq!((costly_topics(&all), &all["findings"][0]["cost_ms"]), (vec!["hop"], &json!(200.0)));
}

#[test]
fn an_id_that_two_clients_use_at_once_is_still_two_requests() {
    let reply = |instance, id: &str| {
        let mut keys = streamed(50, 2000);
        keys["response_id"] = id.into();
        leg(instance, "00.000", keys)
    };
    assert_eq!(answer("report", [reply("a", "one"), reply("b", "two")])["requests"], 2);
}

#[test]
fn a_failure_is_part_of_another_instances_request_only_if_that_one_stands_in_front() {
    let served = |instance, second, id: &str, ms| {
        let mut keys = streamed(50, ms);
        keys["request_id"] = id.into();
        leg(instance, second, keys)
    };
    let failed = leg("b", "20.000", json!({"outcome": "upstream_error", "duration_ms": 5}));
    let outcomes = |lines: Vec<String>| answer("report", lines)["outcomes"].clone();
    let on_a = served("a", "20.010", "r", 2000);
    assert_eq!(outcomes(vec![failed.clone(), on_a.clone()]), json!({"ok": 1, "upstream_error": 1}));
    let on_edge = served("edge", "19.999", "r", 2020);
    assert_eq!(outcomes(vec![failed.clone(), on_a, on_edge.clone()]), json!({"ok": 1}));
    // The log of the replica that served the second try is missing.
    let earlier = [served("edge", "00.000", "q", 2010), served("a", "00.001", "q", 2000)];
    assert_eq!(outcomes([earlier, [failed, on_edge]].concat()), json!({"ok": 2}));
}

#[test]
fn an_outage_counts_once_although_the_edges_log_began_before_the_replicas() {
    let mut earlier = streamed(50, 2000);
    earlier["request_id"] = "q".into();
    let failed =
        |at, second, ms| leg(at, second, json!({"outcome": "upstream_error", "duration_ms": ms}));
    let failures = |inner_start| {
        let outage = [failed("edge", "20.000", 9), failed("a", inner_start, 5)];
        let lines = outage.into_iter().chain([leg("edge", "00.000", earlier.clone())]);
        answer("report", lines)["outcomes"]["upstream_error"].clone()
    };
    assert_eq!([failures("20.002"), failures("20.100")], [1, 2]);
}

#[test]
fn an_edge_that_gave_up_stays_in_front_although_the_replica_went_on() {
    let earlier = [("edge", "00.000", 2010), ("a", "00.001", 2000)].map(|(at, second, ms)| {
        let mut keys = streamed(50, ms);
        keys["request_id"] = "q".into();
        leg(at, second, keys)
    });
    let timed_out = leg("edge", "20.000", json!({"outcome": "timeout", "duration_ms": 3000}));
    let mut finished = streamed(4100, 9000);
    finished["time_ms"] = json!({"queue": 4000, "own_prefill": 100, "own_decode": 4900});
    let cancelled =
        json!({"outcome": "cancelled", "duration_ms": 3002, "time_ms": {"queue": 3002}});
    for keys in [finished, cancelled] {
        let lines = [timed_out.clone(), leg("a", "20.001", keys)];
        let report = answer("report", earlier.iter().cloned().chain(lines));
        assert_eq!(report["outcomes"], json!({"ok": 1, "timeout": 1}));
        assert!(report["replicas"]["edge"].is_null(), "{}", report["replicas"]);
        let time = &report["time_ms"];
        assert_eq!([&time["queue"], &time["own_decode"]], [3000.0, 0.0]);
    }
}

#[test]
fn sidecars_on_one_host_are_told_apart_by_their_admin_ports() {
    let on_one_host = |line: String| {
        ["a", "b", "c"].iter().zip(9464..).fold(line, |line, (pod, port)| {
            let own = format!(r#""instance":"vllm-{pod}""#);
            line.replace(&own, &format!(r#""instance":"gpus","admin_port":{port}"#))
        })
    };
    let lines = || lines_of("unbalanced").into_iter().map(on_one_host);
    let first = &answer("report", lines())["findings"][0]["text"];
    assert!(first.as_str().unwrap().contains("sent gpus:9464 257 requests"), "{first}");
    let alone = lines().filter(|line| line.contains("\"admin_port\":9464"));
    let requests = |name| answer(&format!("report --where instance={name}"), alone.clone());
    assert_eq!(["gpus", "gpus:9464"].map(|name| requests(name)["requests"].clone()), [257, 257]);
    assert_eq!(answer("report --where instance=gpus", lines())["requests"], 338);
    assert_eq!(answer("report --where instance=gpus:9464", lines())["requests"], 257);
}

/// The engines had 12 slots, and at twice the load that decides the TTFT.
#[test]
fn a_plan_names_a_slow_replica_and_allows_for_slots_that_the_others_only_touched() {
    let plan = answer("plan --load 2", lines_of("slow-replica"));
    assert!(plan["slow_replica"].as_str().unwrap().contains("vllm-b"), "{plan}");
    let told = answer("plan --load 2 --slots 12", lines_of("slow-replica"));
    let [high, value] = [(&plan, "high"), (&told, "value")]
        .map(|(it, key)| it["predicted"]["ttft_ms"]["mean"][key].as_f64().unwrap());
    assert!(high > value, "{high} and {value}");
}

#[tokio::test]
async fn replicas_give_a_conversation_one_id_only_if_they_share_a_key() {
    let (_simulator, address) = simulator("--first-token 1ms --tokens 2");
    let body =
        json!({"model": "m", "messages": [{"role": "user", "content": "Take care. ".repeat(9)}]});
    let session_with = async |secret: Option<&str>| {
        let key = saved(secret.map(String::from));
        let setting = secret.map(|_| format!("sessions.key_file={}", key.path().display()));
        let sidecar = Sidecar::start(address, &setting.unwrap_or_default());
        let url = format!("http://{}/v1/chat/completions", sidecar.address);
        let client =
            ureq::Agent::new_with_config(ureq::config::Config::builder().proxy(None).build());
        client
            .post(url)
            .content_type("application/json")
            .send(body.to_string())
            .unwrap()
            .body_mut()
            .read_to_vec()
            .unwrap();
        sidecar.record().await.session.unwrap()
    };
    let id = session_with(Some("a secret that replicas share")).await;
    assert_eq!(id, session_with(Some("a secret that replicas share\r")).await);
    assert_ne!(id, session_with(Some("the secret of another fleet")).await);
    assert!(id.starts_with("k-") && session_with(None).await.starts_with("s-"));

    let short = saved(["short".into()]);
    let output = run(&format!(
        "check --upstream {address} --set sessions.key_file={}",
        short.path().display()
    ));
    assert!(text(&output.stderr).contains("at least 16 bytes"), "{}", text(&output.stderr));
}

fn renamed(lines: &[String], prefix: &str) -> Vec<String> {
    let rename =
        |line: &String| line.replace("\"vllm-", &format!("\"{prefix}-")).replace("j2r", prefix);
    lines.iter().map(rename).collect()
}

#[test]
fn several_overloaded_replicas_are_all_counted_and_all_relieved() {
    let lines = lines_of("unbalanced");
    let fleet: Vec<_> = ["p", "q", "r", "s"].iter().flat_map(|it| renamed(&lines, it)).collect();
    let first = &answer("report", fleet.clone())["findings"][0];
    assert!(
        first["text"].as_str().unwrap().contains("It overloaded q-a, r-a and s-a too"),
        "{first}"
    );
    assert!((first["cost_ms"].as_f64().unwrap() / (4.0 * 2472e3) - 1.0).abs() < 0.06, "{first}");
    assert_eq!(answer("plan", fleet)["fleet"]["better_routing"]["routing"], "least-loaded");
}

#[test]
fn replicas_that_fall_silent_are_blamed_before_any_tenant() {
    let is_kept = |line: &String| {
        line.contains("\"vllm-a\"") || line.as_str() < r#"{"v":1,"start":"2026-12-31T12:35:55"#
    };
    let first =
        &answer("report", lines_of("unbalanced").into_iter().filter(is_kept))["findings"][0];
    assert!(first["text"].as_str().unwrap().contains("as few as 1 of the 3 replicas"), "{first}");
}

#[test]
fn a_replys_id_joins_hops_and_a_failure_to_join_is_told() {
    let seen_by = |instance: &str, start, ms| {
        let mut keys = streamed(50, ms);
        keys["response_id"] = "chatcmpl-8d5c1f0e77a64b2c9e3a".into();
        keys["request_id"] = instance.into();
        leg(instance, start, keys)
    };
    assert_eq!(
        answer("report", [seen_by("edge", "00.000", 2001), seen_by("a", "00.001", 2000)])["requests"],
        1
    );
    let skewed = saved([seen_by("edge", "00.000", 2001), seen_by("a", "30.000", 2000)]);
    let output = run(&format!("report {}", skewed.path().display()));
    assert!(text(&output.stderr).contains("could not be joined"));
}

#[test]
fn a_session_that_only_the_inner_hop_named_is_not_found_and_the_error_says_why() {
    let seen_by = |instance: &str, start, ms| {
        let mut keys = streamed(50, ms);
        (keys["request_id"], keys["session"]) = ("r".into(), format!("s-{instance}").into());
        leg(instance, start, keys)
    };
    let log = saved([seen_by("edge", "00.000", 2001), seen_by("a", "00.001", 2000)]);
    let ask = |session| run(&format!("report {} --session {session}", log.path().display()));
    assert!(text(&ask("s-edge").stdout).contains("has 1 turn"));
    assert!(text(&ask("s-a").stderr).contains("has the session of the first"));
}

#[test]
fn an_imported_fleet_has_each_request_once() {
    let file = saved(lines_of("slow-router"));
    let plain = text(&run(&format!("import {}", file.path().display())).stdout);
    assert_eq!(plain.lines().count(), 148);
    assert_eq!(costly_topics(&answer("report", plain.lines().map(String::from))), ["hop"]);
}
