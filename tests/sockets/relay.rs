//! A reply's body passes as the bytes that it is, and no wait on a peer lasts for ever.

use record::Outcome;

use crate::frames::*;
use crate::support::raw::*;
use crate::support::{Sidecar, run, text};

#[tokio::test]
async fn chunks_keep_their_spelling_extensions_and_trailers() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    let (start, end) = TOKEN.split_at(9);
    for bytes in [
        SSE_HEAD,
        &format!("0{:x};a=b\r\n{start}", TOKEN.len()),
        &format!("{end}\r\n"),
        &chunk(DONE),
        "00\r\nSum: 1\r\n\r\n",
    ] {
        upstream.pass(&mut client, bytes).await;
    }
    assert_eq!(sidecar.record().await.sequences[0].chunks, 1);
}

#[tokio::test]
async fn a_malformed_body_is_a_break_and_never_a_clean_end() {
    for tail in ["zz\r\n0\r\n\r\n", "0\r\nno colon\r\n\r\n", "0\n\n", "0\r\n", "0"] {
        let server = Server::new().await;
        let sidecar = Sidecar::start(server.address, "");
        let (mut client, mut upstream) = server.streaming(sidecar.address).await;
        upstream.send(tail).await;
        drop(upstream);
        assert_eq!(client.rest().await.0, "", "{tail:?}");
        assert_eq!(sidecar.record().await.outcome, Outcome::Truncated);
    }
}

/// hyper's `into_parts` is documented only for finished connections, and we use it in mid-reply.
#[tokio::test]
async fn pipelined_requests_survive_hyper_being_put_away() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut client = End::connect(sidecar.address).await;
    let requests = ["one", "two", "three", "four"].map(|body| post("/x", "", body));
    let all = requests.concat();
    client.send(&all[..all.len() - 20]).await;
    let stream = format!("{SSE_HEAD}{}{LAST_CHUNK}", chunk(TOKEN));
    for (request, reply) in requests.iter().zip([&*stream, EMPTY_OK, &stream, EMPTY_OK]) {
        if request.ends_with("four") {
            client.send(&all[all.len() - 20..]).await;
        }
        let mut upstream = server.accept().await;
        assert_eq!(text(&upstream.take(request.len()).await), *request);
        upstream.pass(&mut client, reply).await;
    }
}

#[tokio::test]
async fn a_body_that_does_not_wait_to_be_asked_is_not_held() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let request = post("/x", "expect: 100-continue\r\n", "body");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &request).await;
    // Had it been held, it would have been released with a 100 of our own.
    upstream.pass(&mut client, EMPTY_OK).await;
}

#[tokio::test]
async fn a_large_reply_is_measured_whole() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    let large = TOKEN.replace("\"a\"", &format!("\"{}\"", "word ".repeat(200_000)));
    upstream
        .pass(&mut client, &([&*large, TOKEN, &large, DONE].map(chunk).concat() + LAST_CHUNK))
        .await;
    let record = sidecar.record().await;
    assert_eq!(
        (record.outcome, record.unmeasured, record.sequences[0].chunks),
        (Outcome::Ok, None, 4)
    );
    sidecar.reaches("tokenclock_held_bytes", 0).await;
}

#[tokio::test]
async fn a_client_that_never_takes_a_finished_reply_is_let_go() {
    for setting in ["timeouts.total=2s", "timeouts.client_idle=500ms"] {
        let mut server = Grpc::new().await;
        let sidecar = Sidecar::start(server.address, setting);
        let _unread = Channel::connect(sidecar.address).await.call(PPL, PPL_REQUEST).await;
        server.accept().await.succeed(PPL_TOKEN.repeat(10_000));
        sidecar.record().await;
        let admin = sidecar.admin;
        let drained =
            tokio::task::spawn_blocking(move || crate::support::get(admin, "/drained", ""));
        assert!(drained.await.unwrap().0.contains(" 200 "));
    }
}

#[tokio::test]
async fn an_answered_upload_that_is_idle_is_dropped_on_a_busy_connection() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "timeouts.flush=300ms");
    let channel = Channel::connect(sidecar.address).await;
    let (_reply, _upload) = channel.open(PPL, GRPC, false).await;
    let mut answered = server.accept().await;
    answered.succeed(PPL_TOKEN);
    let busy = async {
        loop {
            let reply = channel.call(PPL, PPL_REQUEST).await;
            server.accept().await.succeed(PPL_TOKEN);
            success(reply).await;
        }
    };
    tokio::select! {
        ended = soon(answered.request.body_mut().data()) => assert!(matches!(ended, Some(Err(_)))),
        () = busy => {}
    }
}

#[tokio::test]
async fn a_refused_stream_does_not_cost_its_connection() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let channel = Channel::connect(sidecar.address).await;
    // Only one connection is ever accepted, so a call on another would never be refused.
    tokio::spawn(async move {
        let mut connection = h2::server::handshake(server.accept_stream().await).await.unwrap();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            respond.send_reset(h2::Reason::REFUSED_STREAM);
        }
    });
    for _ in 0..20 {
        let error = soon(channel.call(PPL, PPL_REQUEST).await).await.unwrap_err();
        assert_eq!(error.reason(), Some(h2::Reason::REFUSED_STREAM));
    }
}

#[test]
fn an_upstream_that_is_ourselves_is_refused_in_every_spelling() {
    for (upstream, listen) in [
        ("0.0.0.0", "127.0.0.1"),
        ("[::]", "[::1]"),
        ("[::ffff:127.0.0.1]", "127.0.0.1"),
        ("127.0.0.1", "[::]"),
    ] {
        let output =
            run(&format!("check --skip-ports --upstream {upstream}:8123 --listen {listen}:8123"));
        assert!(text(&output.stderr).contains("tokenclock's own address"), "{upstream} {listen}");
    }
}

#[tokio::test]
async fn a_refusal_that_leaves_the_body_unread_says_that_the_connection_ends() {
    let (expects, closes) = ("Expect: 100-continue\r\n", "Connection: close\r\n");
    for (expect, close) in [(expects, closes), ("", closes), (expects, "")] {
        let server = Server::new().await;
        let sidecar = Sidecar::start(server.address, "");
        let mut client = End::connect(sidecar.address).await;
        client
            .send(format!("POST /x HTTP/1.1\r\nHost: a\r\n{expect}Content-Length: 9\r\n\r\n"))
            .await;
        let mut upstream = server.accept().await;
        upstream.head().await;
        upstream.send(format!("HTTP/1.1 401 No\r\n{close}Content-Length: 0\r\n\r\n")).await;
        assert!(client.head().await.to_lowercase().contains("connection: close"));
    }
}

#[tokio::test]
async fn a_repeated_length_is_passed_on_once() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &post("/x", "", "")).await;
    upstream.send("HTTP/1.1 200 OK\r\nContent-Length: 2, 2\r\n\r\nok").await;
    assert_eq!(client.message().await.1, "ok");
}

#[tokio::test]
async fn an_upgrade_in_mid_upload_loses_none_of_the_body() {
    const UPGRADE: &str = "Connection: upgrade\r\nUpgrade: x\r\n";
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, body) = (End::connect(sidecar.address).await, "x".repeat(20_000_000));
    let serve = async {
        let mut upstream = server.accept().await;
        upstream.head().await;
        upstream.send(format!("HTTP/1.1 101 Go\r\n{UPGRADE}\r\n")).await;
        let received = upstream.take(body.len() + 1).await;
        assert_eq!(received.iter().position(|byte| *byte == b'!'), Some(body.len()));
    };
    tokio::join!(client.send(post("/x", UPGRADE, &body) + "!"), serve);
}

#[tokio::test]
async fn a_connection_that_an_early_reply_kept_alive_takes_the_next_request() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, body) = (End::connect(sidecar.address).await, "x".repeat(4 << 20));
    client
        .send(format!("POST /x HTTP/1.1\r\nhost: h\r\ncontent-length: {}\r\n\r\n", body.len()))
        .await;
    let mut upstream = server.accept().await;
    upstream.head().await;
    upstream.pass(&mut client, EMPTY_OK).await;
    upstream.reset();
    client.send(body + GET).await;
    assert_eq!(server.accept().await.head().await, GET);
}

#[tokio::test]
async fn a_request_may_have_many_chunk_extensions_and_its_trailers_keep_their_case() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut client = End::connect(sidecar.address).await;
    let (head, end) = (
        "POST /x HTTP/1.1\r\nhost: h\r\ntransfer-encoding: chunked\r\n\r\n",
        "0\r\nX-Sum: 1\r\n\r\n",
    );
    let chunks = format!("1;signature={}\r\na\r\n", "f".repeat(57)).repeat(400);
    client.send(format!("{head}{chunks}{end}")).await;
    let (mut upstream, expected) =
        (server.accept().await, format!("{head}{}{end}", chunk("a").repeat(400)));
    assert_eq!(upstream.take(expected.len()).await, expected.as_bytes());
    upstream.pass(&mut client, EMPTY_OK).await;
}
