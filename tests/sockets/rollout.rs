//! Health, readiness, signals, and a drain that cuts no stream.

use std::io::{BufRead, BufReader, Write};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use record::Outcome;
use tokio::io::AsyncBufReadExt;

use crate::frames::*;
use crate::support::raw::*;
use crate::support::{Sidecar, command, eventually, words};

async fn terminate(sidecar: &Sidecar) {
    sidecar.process.signal(Signal::SIGTERM);
    eventually("the drain", || {
        (sidecar.get("/readyz") == (503, "draining\n".into())).then_some(())
    })
    .await;
}

#[tokio::test]
async fn open_streams_finish_and_are_logged_before_the_exit() {
    let (server, mut grpc) = (Server::new().await, Grpc::new().await);
    let mut sidecar = Sidecar::start(
        server.address,
        &format!("workers=2 shutdown.grace=1h grpc_upstream={}", grpc.address),
    );
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    let channel = Channel::connect(sidecar.address).await;
    let (reply, mut call) = (channel.call(PPL, PPL_REQUEST).await, grpc.accept().await);
    // Neither of these may hold up the exit.
    let _watch = (channel.call("/grpc.health.v1.Health/Watch", "").await, grpc.accept().await);
    let (mut idle, mut answered) = server.exchange(sidecar.address, GET).await;
    answered.pass(&mut idle, EMPTY_OK).await;

    terminate(&sidecar).await;
    assert_eq!(idle.rest().await, (String::new(), true));
    eventually("the listener to close", || std::net::TcpStream::connect(sidecar.address).err())
        .await;
    assert_eq!(sidecar.get("/healthz").0, 200);
    upstream.pass(&mut client, &format!("{}{}{LAST_CHUNK}", chunk(TOKEN), chunk(DONE))).await;
    call.succeed(&b"\0\0\0\0\x06\x0a\x04\x08\x01\x10\x07"[..]);
    success(reply).await;
    assert!(sidecar.process.exit().await.success());
    let outcomes: Vec<_> = sidecar.records_so_far().iter().map(|record| record.outcome).collect();
    assert_eq!(outcomes, [Outcome::Ok; 2]);
}

#[tokio::test]
async fn new_requests_are_served_during_the_delay_and_a_second_signal_exits_at_once() {
    let server = Server::new().await;
    let mut sidecar = Sidecar::start(server.address, "shutdown.delay=1h");
    sidecar.process.signal(Signal::SIGTERM);
    eventually("the drain", || sidecar.process.diagnostics().contains("draining").then_some(()))
        .await;
    // Until the worker hears of the drain, a connection may still be kept alive.
    soon(async {
        loop {
            let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
            upstream.send(EMPTY_OK).await;
            let head = client.head().await;
            assert!(head.starts_with("HTTP/1.1 200"));
            if head.contains("connection: close") {
                break;
            }
        }
    })
    .await;
    assert_eq!(sidecar.get("/readyz").0, 503);
    sidecar.process.signal(Signal::SIGTERM);
    assert!(!sidecar.process.exit().await.success());
}

#[tokio::test]
async fn a_stream_that_outlasts_the_grace_period_is_cut_and_recorded() {
    let server = Server::new().await;
    let mut sidecar = Sidecar::start(server.address, "shutdown.grace=100ms");
    let (mut client, _upstream) = server.streaming(sidecar.address).await;
    sidecar.process.signal(Signal::SIGTERM);
    assert_eq!(client.rest().await.0, "");
    sidecar.process.exit().await;
    assert_eq!(sidecar.record().await.outcome, Outcome::ProxyError);
}

#[tokio::test]
async fn the_drain_hook_answers_once_nothing_is_in_flight_and_changes_nothing() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    let mut hook = End::connect(sidecar.admin).await;
    hook.send("GET /drained?delay=10ms HTTP/1.1\r\nhost: h\r\n\r\n").await;
    assert!(
        tokio::time::timeout(std::time::Duration::from_millis(200), hook.head()).await.is_err()
    );
    upstream.pass(&mut client, LAST_CHUNK).await;
    assert!(hook.head().await.starts_with("HTTP/1.1 200"));
    assert_eq!((sidecar.get("/readyz").0, sidecar.get("/drained?delay=soon").0), (200, 400));
}

#[tokio::test]
async fn readiness_follows_the_upstream_and_health_does_not() {
    let (_reserved, address) = closed_port();
    let sidecar = Sidecar::start(address, "forwarding.health_path=/health");
    assert_eq!(sidecar.get("/healthz").0, 200);
    assert_eq!(sidecar.get("/readyz"), (503, "the upstream refused the connection\n".into()));
    let server = Server::at(address).unwrap();
    for status in ["503", "200"] {
        let mut probe = End::connect(sidecar.admin).await;
        probe.send("GET /readyz HTTP/1.1\r\nhost: h\r\n\r\n").await;
        let mut upstream = server.accept().await;
        assert!(upstream.head().await.starts_with("GET /health HTTP/1.1"));
        upstream.send(EMPTY_OK.replace("200", status)).await;
        assert_eq!(&probe.head().await[9..12], status);
    }
}

#[tokio::test]
async fn sighup_reopens_the_log() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    drop(server.streaming(sidecar.address).await);
    sidecar.record().await;
    let rotated = sidecar.log.with_extension("1");
    std::fs::rename(&sidecar.log, &rotated).unwrap();
    sidecar.process.signal(Signal::SIGHUP);
    eventually("a new log", || sidecar.log.exists().then_some(())).await;
    drop(server.streaming(sidecar.address).await);
    sidecar.record().await;
    assert_eq!(std::fs::read_to_string(rotated).unwrap().lines().count(), 1);
}

#[tokio::test]
async fn a_drain_waits_for_the_last_bytes_behind_a_closed_window() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "shutdown.grace=1h");
    // It never answers a GOAWAY, so its close shows when the drain has run out of patience.
    let mut idle = End::connect(sidecar.address).await;
    idle.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").await;
    let reply = Channel::connect(sidecar.address).await.call(PPL, PPL_REQUEST).await;
    let mut stream = server.accept().await.reply(GRPC_REPLY, false);
    // Just over the 65,535 bytes that the client takes without reading.
    (0..5100).for_each(|_| stream.send_data(PPL_TOKEN.into(), false).unwrap());
    stream.send_trailers(map(OK)).unwrap();
    sidecar.record().await;
    terminate(&sidecar).await;
    idle.rest().await;
    assert_eq!(success(reply).await.len(), 5100 * PPL_TOKEN.len());
}

#[tokio::test]
async fn a_connection_whose_stream_began_before_a_drain_gets_one_more_reply_that_says_close() {
    for settings in ["", "shutdown.delay=1h", "shutdown.delay=0s"] {
        let server = Server::new().await;
        let sidecar = Sidecar::start(server.address, settings);
        let (mut client, mut upstream) = server.streaming(sidecar.address).await;
        let mut hook = End::connect(sidecar.admin).await;
        if settings.is_empty() {
            hook.send("GET /drained?close=true HTTP/1.1\r\nhost: h\r\n\r\n").await;
            let is_draining = || sidecar.get("/live.json").1.contains(r#""draining":true"#);
            eventually("the drain", || is_draining().then_some(())).await;
        } else {
            terminate(&sidecar).await;
        }
        upstream.pass(&mut client, &(chunk(DONE) + LAST_CHUNK)).await;
        client.send(GET).await;
        // A probe also connects to the upstream, and sends nothing.
        let mut upstream = loop {
            let mut next = server.accept().await;
            if !soon(next.0.fill_buf()).await.unwrap().is_empty() {
                break next;
            }
        };
        upstream.send(EMPTY_OK).await;
        assert!(client.head().await.contains("connection: close"), "{settings}");
    }
}

#[tokio::test]
async fn a_closing_drain_answers_only_once_idle_connections_are_gone() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut idle, mut upstream) = server.exchange(sidecar.address, GET).await;
    upstream.pass(&mut idle, EMPTY_OK).await;
    assert_eq!(sidecar.get("/drained?close=true").0, 200);
    assert_eq!(idle.rest().await, (String::new(), true));
}

#[tokio::test]
async fn output_that_nobody_reads_holds_up_neither_traffic_nor_the_exit() {
    let (server, (reader, writer)) = (Server::new().await, std::io::pipe().unwrap());
    let mut child = command()
        .args(words(
            "serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --workers 1 --request-log -",
        ))
        .args(["--upstream", &server.address.to_string()])
        .stdout(writer.try_clone().unwrap())
        .stderr(writer.try_clone().unwrap())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(&reader).lines().map(Result::unwrap);
    let line = lines.find(|line| line.contains("listening on ")).unwrap();
    let address = line.split(['n', ',']).find_map(|part| part.trim().parse().ok()).unwrap();
    std::thread::spawn(move || (&writer).write_all(&[b'\n'; 1 << 20]));
    for route in ["a", "b", "c", "d"] {
        // A stream on an unknown route earns a warning.
        let (mut client, mut upstream) =
            server.exchange(address, &post(&format!("/{route}"), "", "")).await;
        upstream.pass(&mut client, &format!("{SSE_HEAD}{}{LAST_CHUNK}", chunk(TOKEN))).await;
        drop(server.streaming(address).await);
    }
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert!(eventually("the exit", || child.try_wait().unwrap()).await.success());
}
