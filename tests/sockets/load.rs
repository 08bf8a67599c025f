//! Replays, sweeps and searches. Their timing is checked in `tests/peers/`.

use serde_json::{Value, json};

use crate::report::json_of;
use crate::support::raw::*;
use crate::support::{Process, command, run, simulator, text, words};

const QUICK: &str = "--first-token 2ms --token-gap 1ms";

fn file(content: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    file
}

/// The heads and bodies of the requests that `bench` sends, all refused, and what it then says.
async fn sent(flags: &str, count: usize) -> (Vec<(String, Value)>, String) {
    let server = Server::new().await;
    let line = format!("bench --target http://{} --concurrency 1 {flags}", server.address);
    let mut bench =
        Process::start(command().args(words(&line)).stdout(std::process::Stdio::null()));
    let mut requests = Vec::new();
    for _ in 0..count {
        let mut connection = server.accept().await;
        let (head, body) = connection.message().await;
        requests.push((head, serde_json::from_slice(body.as_ref()).unwrap()));
        let refusal = chunk(r#"{"error":{"message":"No such \u001b model"}}"#);
        connection.send(format!("HTTP/1.1 400 Bad\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n{refusal}{LAST_CHUNK}")).await;
    }
    assert_eq!(bench.exit().await.code(), Some(1));
    let said = crate::support::eventually("the results", || {
        Some(bench.diagnostics()).filter(|said| said.contains("[RESULT]"))
    })
    .await;
    (requests, said)
}

fn prompt((_, body): &(String, Value)) -> Vec<&str> {
    body["messages"][0]["content"].as_str().unwrap().split(' ').collect()
}

fn record(second: u32, changes: Value) -> String {
    let sequence = json!({"index": 0, "chunks": 4, "output_tokens": 4, "token_source": "server"});
    let mut record = json!({"v": 1, "start": format!("2026-01-02T03:04:{second:02}Z"), "protocol": "openai_chat", "model": "m", "stream": true,
        "path": "/", "outcome": "ok", "in_flight_at_start": 0, "sequences_requested": 1, "sequences": [sequence]});
    record.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    format!("{record}\n")
}

#[tokio::test]
async fn a_log_is_replayed_in_the_order_of_its_starts_with_its_lengths_and_tenants() {
    let cached = json!({"input_tokens": 30, "usage": {"input_tokens": 30, "cached_tokens": 20}});
    let log = file(
        &[
            record(2, json!({"request_bytes": 200, "stream": false, "sequences_requested": 2})),
            record(1, json!({"input_tokens": 9, "labels": {"tenant": "acme"}})),
            record(3, json!({"outcome": "rejected"})),
            record(4, cached.clone()),
            record(5, cached),
            r#"{"v":1,"sta"#.into(),
        ]
        .concat(),
    );
    let flags = "--speed 1000 --label-header tenant=x-team --header a:b --extra-body {\"ignore_eos\":null,\"top_k\":3}";
    let (requests, said) = sent(&format!("--replay {} {flags}", log.path().display()), 4).await;
    let [(head, first), (_, second), ..] = &requests[..] else { panic!() };
    assert!(head.contains("x-team: acme\r\n") && head.contains("\na: b\r\n"), "{head}");
    assert_eq!(
        json!([first["model"], first["max_tokens"], first["top_k"], first.get("ignore_eos")]),
        json!(["m", 4, 3, null])
    );
    assert_eq!(json!([second["stream"], second["n"], second["max_tokens"]]), json!([false, 2, 2]));
    let prompts: Vec<_> = requests.iter().map(prompt).collect();
    assert_eq!(prompts.iter().map(Vec::len).collect::<Vec<_>>(), [9, 50, 30, 30]);
    assert!(prompts[2][..20] == prompts[3][..20] && prompts[2] != prompts[3]);
    for words in [
        "row 6: skipped",
        "1 recorded requests were refused",
        "1 recorded requests have no input count",
        "the server said: No such",
    ] {
        assert!(said.contains(words) && !said.contains('\u{1b}'), "{said}");
    }
}

#[tokio::test]
async fn equal_blocks_give_equal_text_and_only_a_seed_repeats_a_run() {
    let row = |ids: [u8; 2]| json!({"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": ids});
    let trace = file(&format!("\u{feff}{}\r\n{}\r\n", row([0, 1]), row([0, 2])));
    let (requests, _) = sent(&format!("--replay {}", trace.path().display()), 2).await;
    let [first, second] = [0, 1].map(|at| prompt(&requests[at]));
    assert!(first.len() == 600 && first[..512] == second[..512] && first[512..] != second[512..]);
    for (seed, is_repeated) in [("", false), ("--seed 0", true)] {
        let flags = format!("--requests 1 {seed}");
        assert_eq!(sent(&flags, 1).await.0[0].1 == sent(&flags, 1).await.0[0].1, is_repeated);
    }
}

#[test]
fn a_replay_gives_up_where_its_clients_did_and_stands_beside_the_original() {
    let (_simulator, address) = simulator("--first-token 1h");
    let log =
        file(&record(1, json!({"outcome": "cancelled", "duration_ms": 200.0, "sequences": []})));
    let summary = json_of(&format!(
        "bench --target http://{address} --replay {} --json",
        log.path().display()
    ));
    assert_eq!(
        [&summary["outcomes"], &summary["original"]["outcomes"]],
        [&json!({"cancelled": 1}); 2]
    );
    assert!(summary["abandoned_wait_ms"]["min"].as_f64().unwrap() >= 199.0);
}

#[test]
fn a_released_log_replays_and_no_input_is_overwritten() {
    let (_simulator, address) = simulator(QUICK);
    let sample = include_str!("../samples/requests-v1.jsonl");
    let log = file(sample);
    let replay =
        format!("bench --target http://{address} --speed 1000 --replay {}", log.path().display());
    let output = run(&replay);
    assert!(output.status.success() && text(&output.stdout).contains("original"), "{output:?}");
    for flag in ["--request-log", "--html"] {
        let refused = run(&format!("{replay} {flag} {}", log.path().display()));
        assert!(refused.status.code() == Some(2) && text(&refused.stderr).contains("overwritten"));
    }
    assert_eq!(std::fs::read_to_string(&log).unwrap(), sample);
}

#[test]
fn a_log_can_go_to_standard_output_and_short_replies_are_warned_of() {
    let (_simulator, address) = simulator(QUICK);
    let output = run(&format!(
        "bench --target http://{address} --requests 2 --request-rate 500 --request-log - --extra-body {{\"max_tokens\":1}}"
    ));
    let records = text(&output.stdout)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    assert!(
        records.len() == 2 && records.iter().all(|record| record["schedule_delay_ms"].is_f64())
    );
    let said = text(&output.stderr);
    assert!(
        said.contains("2 replies were shorter than asked") && said.contains("TTFT from due"),
        "{said}"
    );
}

#[test]
fn a_sweeps_warnings_name_their_level_and_its_page_states_shares_as_they_were_given() {
    let ((_simulator, address), page) = (simulator(QUICK), file(""));
    let output = run(&format!(
        "bench --target http://{address} --request-rate 100,200 --requests 2 --output-len 50 --length-spread 0.07 --extra-body {{\"max_tokens\":1}} --html {}",
        page.path().display()
    ));
    let said = text(&output.stderr);
    assert!(
        ["100", "200"].iter().all(|rate| said.contains(&format!("warning: at {rate}"))),
        "{said}"
    );
    assert!(std::fs::read_to_string(&page).unwrap().contains("±7%"));
}

#[test]
fn a_sweep_runs_each_rate_and_a_search_that_no_level_passes_names_the_limit() {
    let ((_simulator, address), page) = (simulator(QUICK), file(""));
    let bench = format!("bench --target http://{address} --output-len 3 --json");
    let sweep = json_of(&format!(
        "{bench} --request-rate 100,200 --duration 50ms --html {}",
        page.path().display()
    ));
    assert_eq!([0, 1].map(|at| &sweep["levels"][at]["summary"]["requests"]), [5, 10]);
    assert!(std::fs::read_to_string(&page).unwrap().contains("\"load\":200.0"));

    let output = run(&format!(
        "{bench} --find-capacity --request-rate 1600 --requests 5 --slo-tpot 1ns --slo-duration 1ns"
    ));
    let search: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        (output.status.code(), &search["capacity"]["request_rate"]),
        (Some(1), &Value::Null)
    );
    assert!(
        search["capacity"]["fails_at"] == 100.0 && search["capacity"]["limit"].is_string(),
        "{search}"
    );
    assert!(text(&run(&format!("{bench} --find-capacity")).stderr).contains("needs a target"));
}
