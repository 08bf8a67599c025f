//! `import`, and `report` on a benchmark's own file.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::{run, text};

/// A request's start, its TTFT and its gaps in seconds, and its prompt's tokens.
type Row = (f64, f64, Vec<f64>, u32);

/// Three streams at 25 ms a step. A prompt of 9,000 tokens comes after a second, and stalls them for 500 ms.
fn requests() -> Vec<Row> {
    let gaps: Vec<_> = (0..120).map(|step| if step == 40 { 0.525 } else { 0.025 }).collect();
    let mut requests = vec![(0.0, 0.025, gaps, 10); 3];
    requests.push((1.015, 0.535, vec![0.025; 30], 9000));
    requests
}

fn vllm_result() -> Value {
    let rows = requests();
    let column = |of: &dyn Fn(&Row) -> Value, failed: [Value; 2]| {
        rows.iter().map(of).chain(failed).collect::<Vec<_>>()
    };
    json!({
        "date": "20260102-030405", "model_id": "m", "num_prompts": 6,
        "start_times": column(&|row| json!(7000.0 + row.0), [json!(7002.0), json!(7002.5)]),
        "ttfts": column(&|row| json!(row.1), [json!(0.0), json!(0.05)]),
        "itls": column(&|row| json!(row.2), [json!([]), json!([0.025])]),
        "input_lens": column(&|row| json!(row.3), [json!(10), json!(10)]),
        "output_lens": column(&|row| json!(row.2.len() + 1), [json!(0), json!(0)]),
        "errors": column(&|_| json!(""), [json!("Too Many Requests"), json!("Traceback: connection reset")]),
    })
}

fn aiperf_export() -> String {
    let row = |(number, (start, ttft, gaps, prompt)): (usize, Row)| {
        let in_ms = |value: Value| json!({"value": value, "unit": "ms"});
        let count = |tokens: usize| json!({"value": tokens, "unit": "tokens"});
        json!({
            "metadata": {"x_request_id": number.to_string(), "request_start_ns": 1_767_323_045_000_000_000 + (start * 1e9) as u64},
            "metrics": {
                "time_to_first_token": in_ms(json!(ttft * 1e3)),
                "inter_chunk_latency": in_ms(gaps.iter().map(|gap| gap * 1e3).collect()),
                "input_sequence_length": count(prompt as usize), "output_sequence_length": count(gaps.len() + 1),
                "usage_prompt_cache_read_tokens": count(8),
            },
            "error": null,
        })
    };
    let refused = json!({
        "metadata": {"request_start_ns": 1_767_323_047_000_000_000u64, "request_end_ns": 1_767_323_047_004_000_000u64},
        "metrics": {}, "error": {"code": 429, "message": "busy"},
    });
    requests()
        .into_iter()
        .enumerate()
        .map(row)
        .chain([refused])
        .map(|it| format!("{it}\n"))
        .collect()
}

fn run_on(command: &str, contents: impl AsRef<[u8]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    let output = run(&format!("{command} {}", file.path().display()));
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// By their ids.
fn imported(contents: impl AsRef<[u8]>) -> Vec<Value> {
    let log = run_on("import", contents).unwrap();
    let mut records: Vec<Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    records.sort_by_key(|record| record["request_id"].to_string());
    records
}

#[track_caller]
fn assert_explained(records: &[Value]) {
    let stall = &records[0]["stalls"][0];
    assert_eq!((&stall["cause"], &stall["by"]), (&json!("prefill"), &json!("3")));
    assert!((records[0]["time_ms"]["others_prefill"].as_f64().unwrap() - 500.0).abs() < 2.0);
    assert_eq!(
        (&records[3]["ttft_ms"], &records[3]["input_tokens"]),
        (&json!(535.0), &json!(9000))
    );
    assert_eq!(
        (&records[4]["outcome"], &records[4]["status"]),
        (&json!("overloaded"), &json!(429))
    );
    assert!(records.iter().all(|record| record["session"].is_null()));
}

#[test]
fn vllms_result_is_explained_with_its_failed_rows_plain_or_compressed() {
    let plain = vllm_result().to_string();
    let records = imported(&plain);
    assert_explained(&records);
    assert_eq!((records.len(), &records[5]["outcome"]), (6, &json!("truncated")));
    let as_python_writes =
        r#"{"request_rate": Infinity, "label": "a \\\" NaN", "std_ttft_ms": NaN, "#;
    assert_eq!(imported(plain.replacen('{', as_python_writes, 1)), records);
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(plain.as_bytes()).unwrap();
    assert_eq!(imported(packed.finish().unwrap()), records);
    assert_eq!(imported(format!("\u{feff}{:#}", vllm_result())), records);
}

#[test]
fn aiperfs_export_is_explained_with_its_cached_counts() {
    let records = imported(aiperf_export());
    assert_explained(&records);
    assert_eq!(records[3]["usage"]["cached_tokens"], 8);
    assert_eq!(records[0]["start"], "2026-01-02T03:04:05.000000Z");
}

#[test]
fn a_row_without_chunks_was_not_streamed_and_did_not_queue() {
    let whole = json!({
        "metadata": {"x_request_id": "whole", "request_start_ns": 1_767_323_045_100_000_000u64},
        "metrics": {"request_latency": {"value": 800, "unit": "ms"}, "output_sequence_length": {"value": 30}},
    });
    let record = imported(format!("{}{whole}", aiperf_export())).pop().unwrap();
    assert_eq!((&record["stream"], &record["queue_for"]), (&json!(false), &Value::Null));
}

#[test]
fn a_cancelled_row_may_have_had_tokens_and_a_warm_up_is_no_result() {
    let cancelled = json!({
        "metadata": {"request_start_ns": 1_767_323_045_100_000_000u64, "request_end_ns": 1_767_323_047_100_000_000u64, "was_cancelled": true},
        "metrics": {"error_isl": {"value": 10}}, "error": {"code": 499},
    });
    let export = aiperf_export().replacen(
        r#""metadata":{"#,
        r#""metadata":{"benchmark_phase":"warmup","#,
        1,
    );
    let report = run_on("report --json --slo-ttft 1s", format!("{export}{cancelled}")).unwrap();
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["outcomes"], json!({"ok": 3, "cancelled": 1, "overloaded": 1}));
    assert_eq!(
        (&report["abandoned_wait_ms"], &report["goodput"]["share"]),
        (&Value::Null, &json!(0.75))
    );
    let summary = run_on("report", r#"{"aiperf_version": "0.13.0"}"#).unwrap_err();
    assert!(summary.contains("profile_export.jsonl"), "{summary}");
}

#[test]
fn report_takes_a_benchmarks_file_as_it_does_its_log() {
    for contents in [vllm_result().to_string(), aiperf_export()] {
        let direct = run_on("report --request 0", &contents).unwrap();
        assert!(direct.contains("prompt of 3"), "{direct}");
        assert_eq!(
            direct,
            run_on("report --request 0", run_on("import", &contents).unwrap()).unwrap()
        );
    }
}

#[test]
fn a_file_that_cannot_be_explained_is_refused_with_the_reason() {
    for (key, value, reason) in [
        ("start_times", Value::Null, "no start_times"),
        ("ttfts", Value::Null, "--save-detailed"),
        (
            "output_lens",
            json!([4_000_000_000u32, 1, 1, 1, 0, 0]),
            "more output tokens than its time allows",
        ),
        ("input_lens", json!([10]), "1 input_lens for 6 ttfts"),
        ("ttfts", json!([0.1, 0.1, -4.0, 0.1, 0.0, 0.1]), "request 2"),
    ] {
        let mut result = vllm_result();
        result[key] = value;
        for command in ["import", "report"] {
            let error = run_on(command, result.to_string()).unwrap_err();
            assert!(error.contains(reason), "{command}: {error}");
        }
    }
    assert!(run_on("import", "{}").unwrap_err().contains("neither"));
}
