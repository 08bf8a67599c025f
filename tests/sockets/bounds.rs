//! Past a serving limit comes a quick refusal, and the process carries on.

use std::process::Command;

use record::Outcome;

use crate::frames::*;
use crate::support::raw::*;
use crate::support::{BINARY, Sidecar, eventually};

#[tokio::test]
async fn a_head_that_is_too_large_gets_431() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let with_header =
        |size| format!("GET / HTTP/1.1\r\nhost: h\r\nx-big: {}\r\n\r\n", "x".repeat(size));
    let (mut client, mut upstream) = server.exchange(sidecar.address, &with_header(60_000)).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    client.send(with_header(70_000)).await;
    assert!(client.head().await.starts_with("HTTP/1.1 431"));

    let headers = vec![("x-big", &*"x".repeat(70_000).leak())].leak();
    let reply = Channel::connect(sidecar.address).await.open("/", headers, true).await.0;
    assert_eq!(soon(reply).await.unwrap().status(), 431);
}

#[tokio::test]
async fn past_the_limit_on_streams_or_connections_comes_a_503_or_unavailable() {
    for limit in ["streams", "connections"] {
        let server = Server::new().await;
        let sidecar = Sidecar::start(server.address, &format!("limits.{limit}=1"));
        let (mut first, mut upstream) = server.streaming(sidecar.address).await;
        let mut second = End::connect(sidecar.address).await;
        second.send(chat("m")).await;
        let (head, body) = second.message().await;
        assert!(
            head.starts_with("HTTP/1.1 503") && body.contains(&format!("limit of {limit}")),
            "{head}{body}"
        );
        let reply = Channel::connect(sidecar.address).await.call(PPL, PPL_REQUEST).await;
        assert_eq!(soon(reply).await.unwrap().headers()["grpc-status"], "14");
        assert!(
            sidecar.records(2).await.iter().all(|record| record.outcome == Outcome::ProxyError)
        );
        sidecar.reaches(&format!("tokenclock_refused_total limit={limit}"), 2).await;

        upstream.pass(&mut first, LAST_CHUNK).await;
        drop((first, second));
        sidecar.reaches("tokenclock_client_connections", 0).await;
        server.streaming(sidecar.address).await;
    }
}

#[tokio::test]
async fn slow_heads_and_idle_connections_are_closed() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "timeouts.header_read=300ms");
    for start in ["", "P", "GET / HTTP/1.1\r\nhost:"] {
        let mut client = End::connect(sidecar.address).await;
        client.send(start).await;
        assert_eq!(client.rest().await.0, "");
    }
    // Between requests, only the idle limit counts.
    let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    tokio::time::sleep(std::time::Duration::from_millis(600)).await;
    client.send(GET).await;
    let mut upstream = server.accept().await;
    upstream.head().await;
    upstream.pass(&mut client, EMPTY_OK).await;
    client.send("GET /").await;
    assert_eq!(client.rest().await.0, "");

    let sidecar = Sidecar::start(server.address, "timeouts.client_idle=200ms");
    let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    let _channel = Channel::connect(sidecar.address).await;
    assert_eq!(client.rest().await, (String::new(), true));
    sidecar.reaches("tokenclock_client_connections", 0).await;
}

pub fn with_open_files(limits: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{limits}; exec \"$0\" \"$@\""), BINARY]);
    command
}

#[tokio::test]
async fn running_out_of_descriptors_is_waited_out() {
    let server = Server::new().await;
    let sidecar = Sidecar::start_with(with_open_files("ulimit -n 48"), server.address, "");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(End::connect(sidecar.address).await);
    }
    eventually("exhaustion", || {
        sidecar.process.diagnostics().contains("cannot accept").then_some(())
    })
    .await;
    upstream.pass(&mut client, &chunk(TOKEN)).await;
    crowd.last_mut().unwrap().rest().await;
    drop(crowd);
    sidecar.reaches("tokenclock_client_connections", 1).await;
    server.streaming(sidecar.address).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_soft_limit_on_descriptors_is_raised() {
    let sidecar = Sidecar::start_with(
        with_open_files("ulimit -S -n 100; ulimit -H -n 900"),
        closed_port().1,
        "",
    );
    assert_eq!(sidecar.scrape().sum("process_max_fds"), 900.0);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_log_disk_costs_records_and_no_traffic() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "request_log=/dev/full");
    for _ in 0..3 {
        let (mut client, mut upstream) = server.streaming(sidecar.address).await;
        upstream.pass(&mut client, &format!("{}{LAST_CHUNK}", chunk(DONE))).await;
    }
    sidecar.reaches("tokenclock_log_records_lost_total", 3).await;
}

#[tokio::test]
async fn past_a_measuring_limit_traffic_still_flows() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "limits.event=1KiB limits.memory=0");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    upstream.pass(&mut client, &chunk(&format!("data: {}\n\n", "x".repeat(2000)))).await;
    upstream.pass(&mut client, LAST_CHUNK).await;
    sidecar.reaches("tokenclock_unmeasured_total reason=event_too_large", 1).await;

    let body = "x".repeat(1 << 20);
    let (mut client, mut upstream) = server.exchange(sidecar.address, &post("/x", "", &body)).await;
    upstream
        .pass(
            &mut client,
            &format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len()),
        )
        .await;
}
