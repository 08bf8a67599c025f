//! What the scrape and the log publish.

use std::collections::BTreeSet;
use std::io::Read;

use crate::support::raw::*;
use crate::support::{Sidecar, get, text};

const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":10,\"completion_tokens\":42}}\n\n";
const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

async fn complete(server: &Server, sidecar: &Sidecar, request: &str, events: &[&str]) {
    let (mut client, mut upstream) = server.exchange(sidecar.address, request).await;
    upstream.pass(&mut client, SSE_HEAD).await;
    for event in events.iter().chain([&DONE]) {
        upstream.pass(&mut client, &chunk(event)).await;
    }
}

/// Every family's type, name and label names.
fn contract(scrape: &str) -> String {
    let family = |line: &str| {
        let (name, kind) = line
            .strip_prefix("# TYPE ")
            .filter(|rest| !rest.starts_with("process_"))?
            .split_once(' ')?;
        let suffix = if kind == "histogram" { "_count{" } else { "{" };
        let series =
            scrape.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(suffix));
        let labels: BTreeSet<_> = series
            .flat_map(|pairs| pairs.split(','))
            .filter_map(|pair| Some(pair.split_once('=')?.0))
            .collect();
        Some(
            format!("{kind} {name} {}", Vec::from_iter(labels).join(" ")).trim_end().to_owned()
                + "\n",
        )
    };
    scrape.lines().filter_map(family).collect()
}

#[tokio::test]
async fn metric_names_and_log_keys_are_the_published_ones() {
    let server = Server::new().await;
    // Tokens that come as fast as these would have their pace withheld, and its metric would be missing.
    let sidecar =
        Sidecar::start(server.address, "slo=[{name='chat',ttft='1h'}] tolerance.absolute=1m");
    complete(&server, &sidecar, &chat("m"), &[TOKEN, TOKEN, USAGE]).await;
    drop(server.streaming(sidecar.address).await);
    sidecar.records(2).await;
    let found = contract(&sidecar.scrape().0);
    assert_eq!(found, include_str!("../metrics.txt"), "\n{found}");
    let docs = include_str!("../../docs/metrics.md");
    for name in found.lines().filter_map(|line| line.split(' ').nth(1)) {
        assert!(docs.contains(&format!("`{name}`")), "{name} is not documented");
    }

    let keys = |line: &str| {
        let record: serde_json::Value = serde_json::from_str(line.lines().next().unwrap()).unwrap();
        [&record, &record["usage"], &record["sequences"][0]]
            .map(|part| part.as_object().unwrap().keys().cloned().collect::<Vec<_>>())
    };
    let written = keys(&std::fs::read_to_string(&sidecar.log).unwrap());
    assert_eq!(written, keys(include_str!("../samples/requests-v1-admin-port.jsonl")));
    let released = keys(include_str!("../samples/requests-v1.jsonl"));
    assert!(
        released.iter().zip(&written).all(|(old, new)| old.iter().all(|key| new.contains(key)))
    );
}

#[tokio::test]
async fn a_series_says_when_it_was_zero() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    complete(&server, &sidecar, &chat("m"), &[TOKEN, TOKEN]).await;
    sidecar.record().await;
    let scrape =
        text(&get(sidecar.admin, "/metrics", "accept: application/openmetrics-text\r\n").1);
    for family in [
        "gen_ai_server_time_to_first_token_seconds",
        "gen_ai_server_request_duration_seconds",
        "tokenclock_output_chunks",
    ] {
        let line = scrape.lines().find(|line| line.starts_with(&format!("{family}_created{{")));
        let created: f64 = line.unwrap().rsplit(' ').next().unwrap().parse().unwrap();
        assert!((before - 0.003..now()).contains(&created), "{family}");
    }
}

#[tokio::test]
async fn counters_are_born_at_zero_and_a_total_counts_once() {
    let server = Server::new().await;
    let sidecar =
        Sidecar::start(server.address, "slo=[{name='easy',ttft='1h'},{name='hard',ttft='1ns'}]");
    for family in
        ["unmeasured_total", "requests_in_flight", "stalled_streams", "forward_delay_seconds_count"]
    {
        assert_eq!(sidecar.scrape().sum(&format!("tokenclock_{family}")), 0.0);
    }
    let two = post("/v1/chat/completions", "", r#"{"model":"m","stream":true,"n":2}"#);
    let (mut client, mut upstream) = server.exchange(sidecar.address, &two).await;
    upstream.pass(&mut client, &format!("{SSE_HEAD}{}", chunk(TOKEN))).await;
    // A chunk is measured after it is forwarded, so the client can be ahead of the metrics.
    sidecar
        .reaches("gen_ai_server_time_to_first_token_seconds_count gen_ai_request_model=m", 1)
        .await;
    sidecar.reaches("tokenclock_output_chunks_total", 1).await;
    let open = sidecar.scrape();
    assert_eq!(open.sum("tokenclock_requests_total outcome=upstream_error stream=false"), 0.0);
    assert_eq!(open.sum("tokenclock_slo_requests_total slo=easy result=missed"), 0.0);

    for event in [&TOKEN.replace(":0", ":1"), USAGE, DONE] {
        upstream.pass(&mut client, &chunk(event)).await;
    }
    sidecar.record().await;
    let ended = sidecar.scrape();
    for (selector, expected) in [
        ("tokenclock_output_tokens_total", 42.0),
        ("tokenclock_output_tokens_total token_source=server", 42.0),
        ("tokenclock_input_tokens_total", 10.0),
        ("gen_ai_server_time_to_first_token_seconds_count", 2.0),
        ("tokenclock_slo_requests_total slo=easy result=met", 1.0),
        ("tokenclock_slo_requests_total slo=hard result=missed", 1.0),
        ("tokenclock_forward_delay_seconds_count", 4.0),
    ] {
        assert_eq!(ended.sum(selector), expected, "{selector}");
    }
}

#[tokio::test]
async fn a_hung_engine_shows_before_any_request_ends() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "stall.waiting=50ms stall.streaming=1h");
    let _open = (
        server.exchange(sidecar.address, &chat("new")).await,
        server.streaming(sidecar.address).await,
    );
    sidecar.reaches("tokenclock_stalled_streams gen_ai_request_model=new phase=waiting", 1).await;
    let scrape = sidecar.scrape();
    assert_eq!(scrape.sum("tokenclock_stalled_streams"), 1.0);
    assert!(scrape.sum("tokenclock_oldest_waiting_seconds gen_ai_request_model=new") > 0.05);
}

#[tokio::test]
async fn refused_names_take_no_series_and_odd_names_stay_text() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut after_first = 0;
    for typo in 0..1000 {
        let (mut client, mut upstream) =
            server.exchange(sidecar.address, &chat(&format!("typo-{typo}"))).await;
        upstream.pass(&mut client, &EMPTY_OK.replace("200 OK", "400 Bad Request")).await;
        after_first = if typo == 0 { sidecar.scrape().series() } else { after_first };
    }
    assert_eq!(
        sidecar
            .scrape()
            .sum("tokenclock_requests_total gen_ai_request_model=other outcome=rejected"),
        1000.0
    );
    assert_eq!(sidecar.scrape().series(), after_first);

    let name = "a\"} 1\nfake_metric{b=\"\\";
    complete(&server, &sidecar, &chat(name), &[TOKEN]).await;
    assert_eq!(sidecar.records(1001).await[1000].model.as_deref(), Some(name));
    for accept in ["text/plain", "application/openmetrics-text"] {
        let scrape = text(&get(sidecar.admin, "/metrics", &format!("accept: {accept}\r\n")).1);
        assert!(
            scrape.contains(r#"gen_ai_request_model="a\"} 1\nfake_metric{b=\"\\""#)
                && !scrape.contains("\nfake")
        );
    }
}

#[tokio::test]
async fn headers_and_sizes_become_bounded_labels_and_a_trace_an_exemplar() {
    let server = Server::new().await;
    let settings =
        "labels.headers.tenant=x-tenant labels.max_header_values=1 labels.prompt_sizes=['1KiB']";
    let sidecar = Sidecar::start(server.address, settings);
    for (tenant, size) in [("a", 10), ("b", 2000)] {
        let headers = format!(
            "x-tenant: {tenant}\r\nx-request-id: r1\r\ntraceparent: 00-{TRACE}-b7ad6b7169203331-01\r\n"
        );
        let body = serde_json::json!({"stream": true, "prompt": "x".repeat(size)}).to_string();
        complete(&server, &sidecar, &post("/v1/completions", &headers, &body), &[TOKEN]).await;
    }
    let record = sidecar.records(2).await.remove(1);
    assert_eq!(
        (record.trace_id.as_deref(), record.request_id.as_deref(), &*record.labels["tenant"]),
        (Some(TRACE), Some("r1"), "b")
    );
    for labels in ["tenant=a prompt_size=up_to_1KiB", "tenant=other prompt_size=over_1KiB"] {
        assert_eq!(
            sidecar
                .scrape()
                .sum(&format!("gen_ai_server_time_to_first_token_seconds_count {labels}")),
            1.0
        );
    }

    let (head, body) = get(
        sidecar.admin,
        "/metrics",
        "accept: application/openmetrics-text;version=1.0.0\r\naccept-encoding: gzip\r\n",
    );
    assert!(
        head.contains("content-encoding: gzip") && head.contains("application/openmetrics-text"),
        "{head}"
    );
    let mut scrape = String::new();
    flate2::read::GzDecoder::new(&*body).read_to_string(&mut scrape).unwrap();
    assert!(
        scrape.contains(&format!(" 1 # {{trace_id=\"{TRACE}\"}} ")) && scrape.ends_with("# EOF\n")
    );
}

#[tokio::test]
async fn buckets_reach_long_requests_and_can_be_set() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "buckets.token_gap=[0.5,7777]");
    complete(&server, &sidecar, &chat("m"), &[TOKEN, TOKEN]).await;
    sidecar.record().await;
    for bucket in [
        "gen_ai_server_request_duration_seconds_bucket le=3600",
        "gen_ai_server_time_to_first_token_seconds_bucket le=600",
        "tokenclock_inter_chunk_latency_seconds_bucket le=7777",
    ] {
        assert_eq!(sidecar.scrape().sum(bucket), 1.0);
    }
}

#[tokio::test]
async fn other_traffic_and_plain_forwarding_are_counted_but_not_timed() {
    for (settings, path) in [("", "/v1/other"), ("measure=false", "/v1/completions")] {
        let server = Server::new().await;
        let mut sidecar = Sidecar::start(server.address, settings);
        let (mut client, mut upstream) =
            server.exchange(sidecar.address, &post(path, "", "{}")).await;
        upstream.pass(&mut client, &format!("{SSE_HEAD}{}{LAST_CHUNK}", chunk(TOKEN))).await;
        sidecar.reaches("tokenclock_passthrough_requests_total outcome=ok", 1).await;
        assert!(!sidecar.scrape().0.contains("gen_ai_server"));
        // The exit flushes the log, so an empty one is not merely early.
        sidecar.process.signal(nix::sys::signal::Signal::SIGTERM);
        assert!(sidecar.process.exit().await.success());
        assert!(sidecar.records_so_far().is_empty());
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_frozen_proxy_does_not_count_its_own_delay() {
    use nix::sys::signal::Signal;
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let before_request = std::time::Instant::now();
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    sidecar.process.signal(Signal::SIGSTOP);
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    upstream.send(format!("{SSE_HEAD}{}{}", chunk(TOKEN), chunk(DONE))).await;
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    let before_thaw = before_request.elapsed().as_secs_f64() * 1e3;
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    sidecar.process.signal(Signal::SIGCONT);
    client.head().await;
    assert!((50.0..before_thaw).contains(&sidecar.record().await.ttft_ms.unwrap()));
}

#[tokio::test]
async fn the_series_of_an_idle_label_value_go() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "labels.expire_after=1s");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("brief")).await;
    upstream
        .pass(&mut client, &format!("{SSE_HEAD}{}{LAST_CHUNK}", [TOKEN, DONE].map(chunk).concat()))
        .await;
    let is_shown = || sidecar.get("/metrics").1.contains("\"brief\"");
    crate::support::eventually("the label to show", || is_shown().then_some(())).await;
    crate::support::eventually("the label to go", || (!is_shown()).then_some(())).await;
}
