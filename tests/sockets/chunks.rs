//! An HTTP/1.1 reply's chunks reach the client directly while it keeps up, and through the queue
//! otherwise. The client must not be able to tell.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use crate::support::raw::*;
use crate::support::{Sidecar, text};

/// The data of the next chunk, which is empty for the last.
async fn next_chunk(client: &mut End) -> Vec<u8> {
    let mut size = String::new();
    soon(client.0.read_line(&mut size)).await.unwrap();
    let size = usize::from_str_radix(size.strip_suffix("\r\n").unwrap(), 16).unwrap();
    let data = client.take(size).await;
    assert_eq!(client.take(2).await, b"\r\n");
    data
}

#[tokio::test]
async fn a_client_that_stalls_and_recovers_gets_every_byte_in_order() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "limits.read_ahead=64MiB");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    let (mut random, mut events) = (StdRng::seed_from_u64(7), 1);
    for _ in 0..2 {
        // More than the kernel holds for a client that does not read, and each piece is let
        // through before the next, so the socket fills up in the middle of a direct write.
        let mut sent = String::new();
        while sent.len() < 6 << 20 {
            let word = format!("\"{}\"", format!("{events} ").repeat(random.random_range(1..3000)));
            let event = TOKEN.replace("\"a\"", &word);
            upstream.send(chunk(&event)).await;
            sent += &event;
            events += 1;
            sidecar.reaches("tokenclock_output_chunks_total", events).await;
        }
        let mut received = Vec::new();
        while received.len() < sent.len() {
            received.extend(next_chunk(&mut client).await);
        }
        assert!(received == sent.as_bytes());
        upstream.pass(&mut client, &chunk(": ping\n\n")).await;
    }
    upstream.pass(&mut client, &(chunk(DONE) + LAST_CHUNK)).await;
    assert_eq!(sidecar.record().await.unmeasured, None);
}

#[tokio::test]
async fn chunks_that_came_together_stay_apart_and_leave_together() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.streaming(sidecar.address).await;
    let several = [TOKEN, ":\n\n", TOKEN].map(chunk).concat();
    for write in [several.clone(), several + &chunk(DONE) + LAST_CHUNK] {
        upstream.send(&write).await;
        let mut read = Vec::with_capacity(4096);
        soon(client.0.read_buf(&mut read)).await.unwrap();
        assert_eq!(text(&read), write);
    }
    sidecar.reaches("tokenclock_forward_delay_seconds_count", 8).await;
}

#[tokio::test]
async fn each_reply_on_a_connection_is_framed_as_its_own_head_says() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let mut client = End::connect(sidecar.address).await;
    let chunked = [&chunk("ab"), &chunk("cd"), LAST_CHUNK].map(str::to_owned);
    let sized = ["ab", "cd", "ef"].map(str::to_owned);
    let replies = [
        ("transfer-encoding: chunked", &chunked),
        ("content-length: 6", &sized),
        ("transfer-encoding: gzip, chunked", &chunked),
        ("Transfer-Encoding: Chunked", &chunked),
    ];
    // All at once, so that each reply's first bytes are close behind the last of the one before.
    client.send(GET.repeat(replies.len())).await;
    for (framing, pieces) in replies {
        let mut upstream = server.accept().await;
        upstream.message().await;
        upstream.pass(&mut client, &format!("HTTP/1.1 200 OK\r\n{framing}\r\n\r\n")).await;
        for piece in pieces {
            upstream.pass(&mut client, piece).await;
        }
    }
}

#[tokio::test]
async fn a_reply_that_ends_with_its_connection_reaches_the_client_in_chunks() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
    upstream.send("HTTP/1.0 200 OK\r\n\r\n").await;
    assert_eq!(client.head().await, "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n");
    for piece in ["a", "0\r\n\r\n"] {
        upstream.send(piece).await;
        assert_eq!(text(&next_chunk(&mut client).await), piece);
    }
    drop(upstream);
    assert_eq!(next_chunk(&mut client).await, b"");
}

#[tokio::test]
async fn a_coding_that_is_stated_twice_or_does_nothing_reaches_the_client_as_plain_chunks() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let chunks = chunk("hello") + LAST_CHUNK;
    for (codings, body) in
        [("chunked\r\ntransfer-encoding: chunked", &*chunks), ("identity", "hello")]
    {
        let (mut client, mut upstream) = server.exchange(sidecar.address, GET).await;
        upstream
            .send(format!("HTTP/1.1 200 OK\r\ntransfer-encoding: {codings}\r\n\r\n{body}"))
            .await;
        drop(upstream);
        assert_eq!(client.head().await, "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n");
        assert_eq!(client.take(chunks.len()).await, chunks.as_bytes());
    }
}
