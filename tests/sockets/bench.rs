//! `tokenclock bench` against `tokenclock simulate`. Its timing is checked in `tests/peers/`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::report::json_of;
use crate::support::raw::*;
use crate::support::{Process, Sidecar, command, run, simulator, text, words};
use crate::tokenizers::WORDS;

const DATASET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/sharegpt.json");
const QUICK: &str = "--first-token 5ms --token-gap 2ms";
const FIRST_TOKEN_MS: f64 = 5.0;

#[tokio::test]
async fn every_protocol_runs_a_dataset_and_agrees_with_the_proxy() {
    let (_simulator, address) = simulator(QUICK);
    for (scheme, flags, protocol) in [
        ("", "", "ppl"),
        ("http://", "", "openai_chat"),
        ("http://", "--protocol completions", "openai_completions"),
    ] {
        let (sidecar, log) = (Sidecar::start(address, ""), tempfile::NamedTempFile::new().unwrap());
        let output = run(&format!(
            "bench --target={scheme}{} {flags} --dataset {DATASET} --tokenizer {WORDS} --request_rate 500 --early_stopping=false --warmup 1 --json --request-log {}",
            sidecar.address,
            log.path().display(),
        ));
        let said = text(&output.stderr);
        for line in [
            "and skipped 2",
            "[RESULT] request count: 2\n",
            "[RESULT] avg input len: 3, total input len: 7\n",
            "[RESULT] avg gen len: 3, real total gen len: 7, expected total gen len: 7\n",
        ] {
            assert!(said.contains(line) && output.status.success(), "{said}");
        }
        let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(summary["token_comparison"]["equal_pairs"], 2);
        assert_eq!(json_of(&format!("report --json {}", log.path().display())), summary);

        let mut proxied = sidecar.records(3).await;
        assert_eq!(proxied.remove(0).request_id.as_deref(), Some("bench-warmup-0"));
        proxied.sort_by_key(|record| record.request_id.clone());
        let seen = proxied.iter().map(|record| {
            (record.request_id.as_deref().unwrap(), &*record.protocol, record.total_output_tokens())
        });
        assert_eq!(
            seen.collect::<Vec<_>>(),
            [("bench-0", protocol, Some(2)), ("bench-1", protocol, Some(5))]
        );
        // However slow the machine, the proxy's clock runs inside the client's, and the server's inside that.
        for line in std::fs::read_to_string(&log).unwrap().lines() {
            let outer: record::Record = serde_json::from_str(line).unwrap();
            let inner =
                proxied.iter().find(|record| record.request_id == outer.request_id).unwrap();
            let [[low, high], [_, outer_high]] =
                [inner, &outer].map(|record| record.sequences[0].bounds_ms.ttft.unwrap());
            assert!(high >= FIRST_TOKEN_MS && low <= outer_high, "{low} {high} {outer_high}");
        }
    }
}

#[test]
fn failures_are_counted_kept_out_of_the_latencies_and_fail_the_run() {
    let (_simulator, address) = simulator(&format!("{QUICK} --failure-rate 0.5"));
    let output = run(&format!("bench --target {address} --requests 40 --output-len 4 --json"));
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    let (ok, failed) = (
        summary["outcomes"]["ok"].as_u64().unwrap(),
        summary["outcomes"]["upstream_error"].as_u64().unwrap(),
    );
    assert_eq!(
        (ok + failed, &summary["ttft_ms"]["count"], output.status.code()),
        (40, &json!(ok), Some(1))
    );
    let said = text(&output.stderr);
    assert!(
        said.contains(&format!("request count: {ok}\n"))
            && said.contains("input token counts are unavailable"),
        "{said}"
    );
}

#[test]
fn summed_usage_is_unavailable_for_comparison_and_refused_as_the_only_source() {
    let (_simulator, address) = simulator(QUICK);
    let line = format!(
        "bench --target http://{address}/v1 --n 2 --requests 3 --output-len 4 --tokenizer {WORDS} --early-stopping --json"
    );
    let summary = json_of(&line);
    assert_eq!(
        [
            &summary["output_tokens"],
            &summary["token_comparison"]["pairs"],
            &summary["token_comparison"]["unavailable"]
        ],
        [24, 0, 6]
    );
    let refused = run(&format!("{line} --token-source server"));
    assert!(refused.status.code() == Some(2) && text(&refused.stderr).contains("--n above 1"));
}

#[test]
fn a_concurrency_limit_holds_and_falling_behind_is_reported() {
    let ((_simulator, address), log) =
        (simulator("--first-token 30ms"), tempfile::NamedTempFile::new().unwrap());
    let flags = "--requests 8 --output-len 1 --concurrency 2 --request-rate 10000";
    let output =
        run(&format!("bench --target {address} {flags} --request-log {}", log.path().display()));
    assert!(text(&output.stderr).contains("fell behind the schedule"));
    let log = std::fs::read_to_string(log.path()).unwrap();
    let others = log.lines().map(|line| {
        serde_json::from_str::<Value>(line).unwrap()["in_flight_at_start"].as_u64().unwrap()
    });
    assert_eq!(others.max(), Some(1));
}

#[tokio::test]
async fn ctrl_c_prints_what_finished_and_the_key_comes_from_the_environment() {
    let server = Server::new().await;
    let line = format!("bench --target http://{} --requests 3 --concurrency 1", server.address);
    let mut bench = Process::start(
        command().args(words(&line)).env("OPENAI_API_KEY", "k").stdout(std::process::Stdio::null()),
    );
    let mut first = server.accept().await;
    assert!(first.message().await.0.contains("authorization: Bearer k\r\n"));
    first.send(format!("{SSE_HEAD}{}{}{LAST_CHUNK}", chunk(TOKEN), chunk(DONE))).await;
    let _second = server.accept().await;
    bench.signal(Signal::SIGINT);
    assert_eq!(bench.exit().await.code(), Some(130));
    crate::support::eventually("the results", || {
        bench.diagnostics().contains("request count: 1\n").then_some(())
    })
    .await;
}

#[tokio::test]
async fn the_load_ends_when_its_terminal_closes() {
    // A child inherits an ignored SIGHUP, as under `nohup`, but not a handled one.
    let _handled = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap();
    let server = Server::new().await;
    let line = format!("bench --target http://{} --requests 3 --concurrency 1", server.address);
    let mut bench = Process::start(command().args(words(&line)));
    let _first = server.accept().await;
    bench.signal(Signal::SIGHUP);
    assert!(!bench.exit().await.success());
}
