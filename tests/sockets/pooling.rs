//! No request fails, waits or runs twice because of how we handle upstream connections.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use base::config::Timeouts;
use h2::Reason;

use crate::frames::*;
use crate::support::Sidecar;
use crate::support::raw::*;

#[tokio::test]
async fn a_server_that_closes_after_each_stream_loses_no_request_and_every_reply_terminates() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut client = End::connect(sidecar.address).await;
    for _ in 0..500 {
        client.send(chat("m")).await;
        let mut upstream = server.accept().await;
        upstream.message().await;
        // The end comes apart from the data, which is the order in which hyper once left it unflushed.
        upstream.pass(&mut client, &format!("{SSE_HEAD}{}{}", chunk(TOKEN), chunk(DONE))).await;
        upstream.pass(&mut client, LAST_CHUNK).await;
    }
    sidecar.reaches("tokenclock_requests_total outcome=ok", 500).await;
}

#[tokio::test]
async fn on_loopback_no_upstream_connection_outlives_its_request() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut streams = Vec::new();
    for _ in 0..100 {
        streams.push(server.streaming(sidecar.address).await);
    }
    for (client, upstream) in &mut streams {
        upstream.pass(client, LAST_CHUNK).await;
        assert_eq!(upstream.rest().await, (String::new(), true));
    }
}

#[tokio::test]
async fn reused_connections_are_dropped_when_idle_or_closed() {
    assert!(Timeouts::default().upstream_idle.0 < Duration::from_secs(5));
    let server = Server::new().await;
    let sidecar = Sidecar::start(
        server.address,
        "forwarding.reuse_connections=always timeouts.upstream_idle=2s",
    );
    let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
    for _ in 0..3 {
        upstream.pass(&mut client, EMPTY_OK).await;
        client.pass(&mut upstream, GET).await;
    }
    upstream.pass(&mut client, EMPTY_OK).await;
    drop(upstream);
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    assert_eq!(upstream.rest().await, (String::new(), true));
}

#[tokio::test]
async fn a_request_that_the_server_may_have_begun_is_not_sent_again() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "forwarding.reuse_connections=always");
    let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    client.pass(&mut upstream, &chat("m")).await;
    upstream.reset();
    let (head, body) = client.message().await;
    assert!(head.starts_with("HTTP/1.1 502") && body.contains("without a reply"), "{head}{body}");
    let mut client = End::connect(sidecar.address).await;
    client.send(GET).await;
    assert_eq!(server.accept().await.head().await, GET);
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_if_its_copy_fits() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "limits.replay=1KiB");
    let channel = Channel::connect(sidecar.address).await;
    for (size, reason, is_resent) in [
        (100, Reason::REFUSED_STREAM, true),
        (2000, Reason::REFUSED_STREAM, false),
        (100, Reason::INTERNAL_ERROR, false),
    ] {
        let reply = channel.call("/any.Service/Call", vec![7; size]).await;
        let mut first = server.accept().await;
        drain(first.request.body_mut()).await;
        first.respond.send_reset(reason);
        if is_resent {
            let mut second = server.accept().await;
            assert_eq!(drain(second.request.body_mut()).await, (vec![7; size], Seen::End));
            second.succeed("done");
            assert_eq!(success(reply).await, b"done");
        } else {
            assert_eq!(soon(reply).await.unwrap_err().reason(), Some(reason));
        }
    }
}

#[tokio::test]
async fn at_the_servers_stream_limit_another_connection_is_opened() {
    let mut server = Grpc::on(Server::new().await, 2);
    let sidecar = Sidecar::start(server.address, "");
    let (mut replies, mut calls) = (Vec::new(), Vec::new());
    for _ in 0..7 {
        replies.push(Channel::connect(sidecar.address).await.call(PPL, PPL_REQUEST).await);
    }
    for _ in 0..7 {
        calls.push(server.accept().await);
    }
    assert_eq!(server.connections.load(SeqCst), 4);
}

#[tokio::test]
async fn no_call_fails_or_repeats_around_a_goaway() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let channel = Channel::connect(sidecar.address).await;
    let long = channel.call("/any.Service/Long", "").await;
    let mut running = server.accept().await;
    for number in 0..300 {
        let reply = channel.call("/any.Service/Call", number.to_string()).await;
        if number % 10 == 0 {
            server.go_away();
        }
        let mut call = server.accept().await;
        let (data, _) = drain(call.request.body_mut()).await;
        call.succeed(data);
        assert_eq!(success(reply).await, number.to_string().as_bytes());
    }
    running.succeed("end");
    assert_eq!(success(long).await, b"end");
    assert!(server.connections.load(SeqCst) > 10);
}

#[tokio::test]
async fn a_restarted_upstream_is_dialled_again() {
    let (_reserved, address) = closed_port();
    let sidecar = Sidecar::start(address, "");
    for _ in 0..3 {
        let mut server = Grpc::on(Server::at(address).unwrap(), 100);
        let channel = Channel::connect(sidecar.address).await;
        let reply = channel.call("/any.Service/Call", "").await;
        server.accept().await.succeed("up");
        assert_eq!(success(reply).await, b"up");
        drop(server);
        crate::support::eventually("the outage", || {
            (sidecar.get("/readyz").0 == 503).then_some(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_goaway_on_every_connection_at_once_fails_no_call() {
    let mut server = Grpc::on(Server::new().await, 2);
    let sidecar = Sidecar::start(server.address, "");
    let (channel, mut open) = (Channel::connect(sidecar.address).await, Vec::new());
    for _ in 0..12 {
        open.push((channel.call("/any.Service/Long", "").await, server.accept().await));
    }
    server.go_away();
    // Leaves one call on each of six connections, so each has room and stays open.
    let mut kept = Vec::new();
    for (position, (reply, mut call)) in open.into_iter().enumerate() {
        if position % 2 == 0 {
            kept.push((reply, call));
        } else {
            call.succeed("");
            success(reply).await;
        }
    }
    let reply = channel.call("/any.Service/Call", "").await;
    server.accept().await.succeed("new");
    assert_eq!(success(reply).await, b"new");
}
