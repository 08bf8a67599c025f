//! HTTP/1 is unchanged, byte for byte.

use std::net::SocketAddr;

use crate::support::raw::*;
use crate::support::{Sidecar, text};

enum Step {
    Client(String),
    Server(String),
    ServerCloses,
    ClientCloses,
}

fn client(bytes: impl Into<String>) -> Step {
    Step::Client(bytes.into())
}

fn server(bytes: impl Into<String>) -> Step {
    Step::Server(bytes.into())
}

/// Each step is sent only once the step before has been read, so a byte that waited for a later
/// one would hang the script. Returns what was read at each step.
async fn play(script: &[Step], server: &Server, address: SocketAddr) -> Vec<String> {
    use tokio::io::AsyncWriteExt;
    let Step::Client(first) = &script[0] else { panic!("the client starts") };
    let mut client = End::connect(address).await;
    client.send(first).await;
    let mut upstream = server.accept().await;
    let mut seen = vec![text(&upstream.take(first.len()).await)];
    for step in &script[1..] {
        let (from, to) = match step {
            Step::Client(_) | Step::ClientCloses => (&mut client, &mut upstream),
            Step::Server(_) | Step::ServerCloses => (&mut upstream, &mut client),
        };
        seen.push(match step {
            Step::Client(bytes) | Step::Server(bytes) => {
                text(&tokio::join!(from.send(bytes), to.take(bytes.len())).1)
            }
            Step::ServerCloses | Step::ClientCloses => {
                from.0.shutdown().await.unwrap();
                format!("{:?}", to.rest().await)
            }
        });
    }
    seen
}

async fn is_transparent(script: &[Step]) {
    let server = Server::new().await;
    let direct = play(script, &server, server.address).await;
    for settings in ["", "measure=false"] {
        let sidecar = Sidecar::start(server.address, settings);
        assert_eq!(play(script, &server, sidecar.address).await, direct, "{settings}");
    }
}

#[tokio::test]
async fn a_stream_passes_piece_by_piece_and_its_head_is_not_held() {
    let (start, rest) = TOKEN.split_at(9);
    let request =
        post("/v1/chat/completions?a=%20b", "Accept-Encoding: gzip\r\n", r#"{"stream":true}"#);
    let (request_head, request_body) = request.split_at(request.len() - 15);
    let script = [
        client(request_head),
        client(&request_body[..4]),
        client(&request_body[4..]),
        server(SSE_HEAD),
    ];
    let chunks = [start, rest, ": ping\n\n", DONE].map(|data| server(chunk(data)));
    is_transparent(
        &script.into_iter().chain(chunks).chain([server(LAST_CHUNK)]).collect::<Vec<_>>(),
    )
    .await;
}

#[tokio::test]
async fn headers_keep_their_case_order_and_repeats_and_none_is_added() {
    is_transparent(&[
        client("PURGE /a//b/../%2F?q HTTP/1.1\r\nX-b: 1\r\nX-b: 2\r\nHOST: Public.Example:81\r\nAuthorization: k\r\nx-empty:\r\n\r\n"),
        server("HTTP/1.1 418 Short And Stout\r\nSet-Cookie: a\r\nSet-Cookie: b\r\nContent-Length: 2\r\nx-Last: é\r\n\r\nhi"),
    ])
    .await;
}

#[tokio::test]
async fn replies_without_a_body_keep_their_heads() {
    for (request, reply) in [
        ("HEAD / HTTP/1.1\r\nhost: h\r\n\r\n", "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\n"),
        ("HEAD / HTTP/1.1\r\nhost: h\r\n\r\n", "HTTP/1.1 200 OK\r\nx: y\r\n\r\n"),
        ("OPTIONS * HTTP/1.1\r\nhost: h\r\n\r\n", "HTTP/1.1 204 No Content\r\nallow: GET\r\n\r\n"),
        (GET, "HTTP/1.1 304 Not Modified\r\netag: x\r\ncontent-length: 5\r\n\r\n"),
        (&post("/", "", ""), EMPTY_OK),
    ] {
        is_transparent(&[client(request), server(reply)]).await;
    }
}

#[tokio::test]
async fn trailers_pass_in_both_directions() {
    is_transparent(&[
        client("POST /x HTTP/1.1\r\nhost: h\r\nte: trailers\r\ntrailer: x-sum\r\ntransfer-encoding: chunked\r\n\r\n"),
        client(chunk("up")),
        client("0\r\nx-sum: 1\r\n\r\n"),
        server("HTTP/1.1 200 OK\r\ntrailer: x-sum\r\ntransfer-encoding: chunked\r\n\r\n"),
        server(chunk("down")),
        server("0\r\nx-sum: 2\r\n\r\n"),
    ])
    .await;
}

#[tokio::test]
async fn the_upstream_decides_whether_to_continue() {
    let head = "POST /v1/completions HTTP/1.1\r\nhost: h\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n";
    is_transparent(&[
        client(head),
        server("HTTP/1.1 100 Continue\r\n\r\n"),
        client("{}"),
        server(EMPTY_OK),
    ])
    .await;
    is_transparent(&[
        client(head),
        server("HTTP/1.1 417 Expectation Failed\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"),
    ])
    .await;
    // A client may stop waiting, and a server may never say anything.
    is_transparent(&[client(head), client("{}")]).await;
}

#[tokio::test]
async fn an_upload_goes_on_beside_and_after_an_early_reply() {
    is_transparent(&[
        client("POST /x HTTP/1.1\r\nhost: h\r\ncontent-length: 6\r\n\r\nab"),
        server(format!("{SSE_HEAD}{}", chunk("early"))),
        client("cd"),
        server(LAST_CHUNK),
        client("ef"),
    ])
    .await;
}

#[tokio::test]
async fn a_websocket_upgrade_becomes_a_tunnel() {
    for (first, second) in
        [(Step::ClientCloses, Step::ServerCloses), (Step::ServerCloses, Step::ClientCloses)]
    {
        is_transparent(&[
            client("GET /v1/realtime HTTP/1.1\r\nHost: h\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: k\r\n\r\n"),
            server("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nfirst frame"),
            client("a frame"),
            server("another"),
            first,
            second,
        ])
        .await;
    }
}

#[tokio::test]
async fn large_and_unreadable_bodies_pass_whole() {
    let large: String = (0..400_000).map(|n| format!("{n:07}\n")).collect();
    let request = post("/v1/chat/completions", "", &large);
    let reply = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: {}\r\n\r\n{large}",
        large.len()
    );
    is_transparent(&[client(&request[..80]), client(&request[80..]), server(reply)]).await;
}

#[tokio::test]
async fn an_unreadable_reply_arrives_whole_and_counts_as_unmeasured() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    for bytes in [&chunk("data: {\"choices\":[\n\n"), &chunk(TOKEN), &chunk(DONE), LAST_CHUNK] {
        upstream.pass(&mut client, bytes).await;
    }
    sidecar.reaches("tokenclock_unmeasured_total reason=malformed_reply", 1).await;
    assert_eq!(sidecar.scrape().sum("tokenclock_requests_total outcome=ok"), 1.0);
}

#[tokio::test]
async fn compressed_bytes_pass_untouched_and_are_measured() {
    use std::io::Write;
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    upstream
        .pass(&mut client, &SSE_HEAD.replace("OK\r\n", "OK\r\ncontent-encoding: gzip\r\n"))
        .await;
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    for event in [TOKEN, TOKEN, TOKEN, DONE] {
        encoder.write_all(event.as_bytes()).and_then(|()| encoder.flush()).unwrap();
        let flushed = std::mem::take(encoder.get_mut());
        let framed = [format!("{:X}\r\n", flushed.len()).as_bytes(), &flushed, b"\r\n"].concat();
        upstream.send(&framed).await;
        assert_eq!(client.take(framed.len()).await, framed);
    }
    assert_eq!(sidecar.record().await.sequences[0].chunks, 3);
}

#[tokio::test]
async fn an_http_1_0_client_gets_a_body_that_ends_with_the_connection() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    for (ending, is_clean) in [(LAST_CHUNK, true), ("", false)] {
        let mut client = End::connect(sidecar.address).await;
        client.send("GET /x HTTP/1.0\r\n\r\n").await;
        let mut upstream = server.accept().await;
        assert_eq!(
            upstream.head().await,
            format!("GET /x HTTP/1.1\r\nhost: {}\r\n\r\n", server.address)
        );
        upstream.send(format!("{SSE_HEAD}{}", chunk("hi"))).await;
        assert_eq!(
            client.head().await,
            "HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
        );
        assert_eq!(client.take(2).await, b"hi");
        upstream.send(ending).await;
        drop(upstream);
        assert_eq!(client.rest().await, (String::new(), is_clean));
    }
}

#[tokio::test]
async fn only_hop_by_hop_headers_are_removed() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut client = End::connect(sidecar.address).await;
    for _ in 0..2 {
        client.send("GET / HTTP/1.1\r\nconnection: x-hop\r\na: 1\r\nx-hop: 1\r\nhost: h\r\nte: gzip, trailers\r\nb: 2\r\n\r\n").await;
        let mut upstream = server.accept().await;
        assert_eq!(
            upstream.head().await,
            "GET / HTTP/1.1\r\na: 1\r\nhost: h\r\nte: trailers\r\nb: 2\r\n\r\n"
        );
        upstream.send("HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\nkeep-alive: timeout=5\r\n\r\nhi").await;
        drop(upstream);
        let expected = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
        assert_eq!(text(&client.take(expected.len()).await), expected);
    }
}

#[tokio::test]
async fn only_the_configured_upstream_is_dialled() {
    let (server, decoy) =
        (Server::new().await, std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let (sidecar, elsewhere) = (Sidecar::start(server.address, ""), decoy.local_addr().unwrap());
    for (target, path) in [
        (format!("http://{elsewhere}/x"), "/x".into()),
        (format!("//{elsewhere}/x"), format!("//{elsewhere}/x")),
    ] {
        let mut client = End::connect(sidecar.address).await;
        client.send(format!("GET {target} HTTP/1.1\r\nhost: {elsewhere}\r\n\r\n")).await;
        assert_eq!(
            server.accept().await.head().await,
            format!("GET {path} HTTP/1.1\r\nhost: {elsewhere}\r\n\r\n")
        );
    }
    let mut client = End::connect(sidecar.address).await;
    client.send(format!("CONNECT {elsewhere} HTTP/1.1\r\nhost: {elsewhere}\r\n\r\n")).await;
    assert!(client.head().await.starts_with("HTTP/1.1 405"));
    decoy.set_nonblocking(true).unwrap();
    assert!(decoy.accept().is_err());
}

#[tokio::test]
async fn host_can_be_rewritten_and_no_path_is_reserved() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(
        format!("localhost:{}/v1/", server.address.port()),
        "forwarding.host_header=rewrite",
    );
    for path in ["/metrics", "/healthz"] {
        let mut client = End::connect(sidecar.address).await;
        client.send(format!("GET {path} HTTP/1.1\r\nhost: h\r\n\r\n")).await;
        let expected =
            format!("GET {path} HTTP/1.1\r\nhost: localhost:{}\r\n\r\n", server.address.port());
        assert_eq!(server.accept().await.head().await, expected);
    }
}

#[tokio::test]
async fn ipv6_works_on_both_sides() {
    let Ok(server) = Server::at("[::1]:0".parse().unwrap()) else {
        return eprintln!("skipped: no IPv6 loopback");
    };
    let sidecar = Sidecar::start(server.address, "listen=[::1]:0");
    let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
    upstream.pass(&mut client, EMPTY_OK).await;
}
