//! From a symptom to a request: causes through the running proxy, and in `report`.

use std::io::Write;

use record::PartsSource;
use serde_json::json;

use crate::report::json_of;
use crate::support::raw::*;
use crate::support::{Sidecar, run, text};

const LOG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/requests-v1-causes.jsonl");
const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/requests-v1.jsonl");

fn said(line: &str) -> String {
    let output = run(line);
    assert!(output.status.success(), "{}", text(&output.stderr));
    text(&output.stdout)
}

#[tokio::test]
async fn a_stall_names_its_culprit_across_workers_even_if_that_has_no_id() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "workers=2 instance=pod-7");
    let (mut victim, mut engine) = server.streaming(sidecar.address).await;
    let mut step = async |count| {
        for _ in 0..count {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            engine.pass(&mut victim, &chunk(TOKEN)).await;
        }
    };
    step(20).await;
    let long =
        json!({"model": "m", "stream": true, "max_tokens": 9, "prompt": "word ".repeat(5000)})
            .to_string();
    let (mut culprit, mut prefill) =
        server.exchange(sidecar.address, &post("/v1/completions", "", &long)).await;
    step(1).await;
    tokio::time::sleep(std::time::Duration::from_millis(1000)).await;
    prefill.pass(&mut culprit, &format!("{SSE_HEAD}{}{}", chunk(TOKEN), chunk(DONE))).await;
    step(5).await;
    engine.pass(&mut victim, &chunk(DONE)).await;

    let mut records = sidecar.records(2).await;
    records.sort_by_key(|record| record.request_bytes);
    let [victim, culprit] = &records[..] else { unreachable!() };
    let longest = victim.stalls.iter().max_by(|a, b| a.ms.total_cmp(&b.ms)).unwrap();
    assert!(
        longest.ms >= 1000.0 && longest.by.is_some() && longest.by == culprit.request_id,
        "{records:#?}"
    );
    assert!(culprit.stalled_others_ms >= Some(1000.0));
    assert_eq!((culprit.instance.as_deref(), culprit.max_tokens), (Some("pod-7"), Some(9)));
    let scrape = sidecar.scrape();
    assert!(scrape.sum("tokenclock_stall_seconds_total cause=prefill protocol=openai_chat") >= 1.0);
    assert!(scrape.sum("tokenclock_stall_caused_seconds_total protocol=openai_completions") >= 1.0);
}

#[tokio::test]
async fn a_stated_queue_time_is_used_even_with_explaining_off() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "explain.enabled=false");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    let metrics = "data: {\"choices\":[],\"metrics\":{\"queue_time_ms\":12.5}}\n\n";
    upstream
        .pass(&mut client, &format!("{SSE_HEAD}{}", chunk(&[TOKEN, metrics, DONE].concat())))
        .await;
    let record = sidecar.record().await;
    let parts = record.ttft_parts.unwrap();
    assert_eq!(
        (parts.queue_ms, parts.source, record.stalled_ms),
        (Some(12.5), PartsSource::Server, None)
    );
    assert!(
        (parts.proxy_ms.unwrap() + 12.5 + parts.other_ms.unwrap() - record.ttft_ms.unwrap()).abs()
            < 0.002
    );
    sidecar.reaches("tokenclock_queue_wait_seconds_sum source=server", 0.0125).await;
}

#[test]
fn one_tenants_report_names_the_other_tenants_request() {
    let report = json_of(&format!("report {LOG} --json --where tenant=acme --by instance"));
    assert_eq!((&report["requests"], &report["filtered_out"]), (&json!(2), &json!(1)));
    let culprit = &report["culprits"][0];
    assert_eq!(
        (&culprit["labels"]["tenant"], &culprit["stalled_others_ms"]),
        (&json!("batchco"), &json!(3700.0))
    );
    assert_eq!(report["groups"]["vllm-1"]["abandoned_wait_ms"]["max"], 3000.0);
    assert_eq!(report["longest_waits"][1]["cause"], "queue");
    for (filters, requests) in [
        ("outcome!=ok", 1),
        ("tenant=acme --where tenant=batchco", 3),
        ("tenant=acme --where outcome=ok", 1),
    ] {
        assert_eq!(
            json_of(&format!("report {LOG} --json --where {filters}"))["requests"],
            requests
        );
    }
    assert!(
        text(&run(&format!("report {LOG} --by tennant")).stderr)
            .contains("no record has the key \"tennant\"")
    );
}

#[test]
fn a_replys_id_tells_the_same_story_as_its_requests() {
    let with_reply_ids = |line: &str| {
        let mut record: record::Record = serde_json::from_str(line).unwrap();
        record.response_id = record.request_id.as_ref().map(|id| format!("reply-{id}"));
        serde_json::to_string(&record).unwrap() + "\n"
    };
    let log = tempfile::NamedTempFile::new().unwrap();
    let lines = std::fs::read_to_string(LOG).unwrap();
    std::fs::write(&log, lines.lines().map(with_reply_ids).collect::<String>()).unwrap();
    for id in ["batchco-41", "acme-41"] {
        let story = |id: &str| said(&format!("report {} --request {id}", log.path().display()));
        assert_eq!(story(&format!("reply-{id}")), story(id));
    }
}

#[test]
fn a_story_is_told_from_both_sides_and_from_a_released_log() {
    let story = said(&format!("report {LOG} --request acme-41"));
    assert!(
        story.contains("stalled for 3.7 s, in gaps of up to 24 ms, while the prompt of batchco-41 (tenant batchco"),
        "{story}"
    );
    assert!(
        story.contains("9000 tokens of input") && story.contains("10 ms in the queue (inferred)"),
        "{story}"
    );
    assert!(
        said(&format!("report {LOG} --request batchco-41"))
            .contains("cause of delay for 1 of the requests in this log")
    );
    assert!(said(&format!("report {RELEASED} --request 0")).contains("unavailable"));
    assert_eq!(run(&format!("report {LOG} --request nobody")).status.code(), Some(2));
}

#[test]
fn a_split_compares_both_sides_and_says_how_it_read_the_time() {
    let split = json_of(&format!("report {LOG} --json --split 2026-01-02T08:30:00.750+05:30"));
    assert_eq!((&split["base"]["requests"], &split["other"]["requests"]), (&json!(2), &json!(1)));
    assert!(said(&format!("report {LOG} --split 03:00:01")).contains("2026-01-02T03:00:01Z (UTC)"));
}

#[test]
fn a_cut_archive_gives_what_came_before_and_no_input_is_overwritten() {
    let mut archive = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    archive.write_all(&std::fs::read(LOG).unwrap()).unwrap();
    archive.flush().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, archive.get_ref()).unwrap();
    let path = file.path().display();
    assert_eq!(json_of(&format!("report --json {path}"))["requests"], 3);
    assert!(text(&run(&format!("report {path}")).stderr).contains("cut short"));
    assert_eq!(run(&format!("report {path} --html {path}")).status.code(), Some(2));
    assert_eq!(std::fs::read(&file).unwrap(), *archive.get_ref());
}
