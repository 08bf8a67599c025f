//! When the engine dies or hangs, its clients can move to another replica, as they could without us.

use nix::sys::signal::Signal;

use crate::frames::*;
use crate::support::raw::*;
use crate::support::{Sidecar, eventually};

#[tokio::test]
async fn our_own_502_closes_the_connection() {
    let (_reserved, address) = closed_port();
    let sidecar = Sidecar::start(address, "");
    let mut client = End::connect(sidecar.address).await;
    client.send(chat("m")).await;
    let (head, _) = client.message().await;
    assert!(head.starts_with("HTTP/1.1 502") && head.contains("connection: close"), "{head}");
    assert_eq!(client.rest().await, (String::new(), true));
}

#[tokio::test]
async fn our_own_unavailable_sends_goaway() {
    let (_reserved, address) = closed_port();
    let sidecar = Sidecar::start(address, "");
    let channel = Channel::connect(sidecar.address).await;
    let reply = soon(channel.call(PPL, PPL_REQUEST).await).await.unwrap();
    assert_eq!(reply.headers()["grpc-status"], "14");
    eventually("the GOAWAY", || channel.is_going_away().then_some(())).await;
}

#[tokio::test]
async fn idle_connections_close_when_the_engine_dies_under_another_clients_stream() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "workers=2");
    let (mut idle, mut answered) = server.exchange(sidecar.address, GET).await;
    answered.pass(&mut idle, EMPTY_OK).await;
    let (_streaming, upstream) = server.streaming(sidecar.address).await;
    drop((server, upstream));
    assert_eq!(idle.rest().await, (String::new(), true));
}

#[tokio::test]
async fn an_engine_that_accepts_and_never_replies_is_not_ready() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "forwarding.ready_when=replies");
    for (reply, status) in [(Some(EMPTY_OK.replace("200", "404")), "200"), (None, "503")] {
        let mut probe = End::connect(sidecar.admin).await;
        probe.send("GET /readyz HTTP/1.1\r\nhost: h\r\n\r\n").await;
        let mut upstream = server.accept().await;
        assert!(upstream.head().await.starts_with("HEAD / "));
        upstream.send(reply.unwrap_or_default()).await;
        assert_eq!(&probe.head().await[9..12], status);
    }
}

#[tokio::test]
async fn a_second_signal_still_writes_the_records_that_wait_beside_a_hung_stream() {
    let server = Server::new().await;
    let mut sidecar = Sidecar::start(server.address, "");
    let _hung = server.streaming(sidecar.address).await;
    for _ in 0..50 {
        let (mut client, mut upstream) = server.streaming(sidecar.address).await;
        upstream.pass(&mut client, &(chunk(DONE) + LAST_CHUNK)).await;
    }
    sidecar.reaches("tokenclock_requests_total", 50).await;
    sidecar.process.signal(Signal::SIGTERM);
    eventually("the drain", || sidecar.process.diagnostics().contains("draining").then_some(()))
        .await;
    sidecar.process.signal(Signal::SIGTERM);
    sidecar.process.exit().await;
    assert_eq!(sidecar.records_so_far().len(), 50);
    eventually("the count", || {
        sidecar.process.diagnostics().contains("get no record: 1").then_some(())
    })
    .await;
}
