//! A break on one side is a break on the other, after the bytes that came before it.

use std::future::poll_fn;

use h2::Reason;
use record::{Outcome, Part, Unmeasured};

use crate::frames::*;
use crate::support::Sidecar;
use crate::support::raw::*;

#[tokio::test]
async fn a_client_that_leaves_reaches_a_silent_upstream() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    for phase in ["waiting", "streaming", "unary"] {
        let (client, mut upstream) = match phase {
            "waiting" => server.exchange(sidecar.address, &chat("m")).await,
            "streaming" => server.streaming(sidecar.address).await,
            _ => {
                server
                    .exchange(sidecar.address, &post("/v1/completions", "", r#"{"model":"m"}"#))
                    .await
            }
        };
        sidecar
            .reaches(
                &format!("tokenclock_requests_in_flight gen_ai_request_model=m phase={phase}"),
                1,
            )
            .await;
        drop(client);
        assert_eq!(upstream.rest().await.0, "");
    }
    assert!(sidecar.records(3).await.iter().all(|record| record.outcome == Outcome::Cancelled));
    sidecar.reaches("tokenclock_requests_in_flight", 0).await;
    let scrape = sidecar.scrape();
    assert_eq!(scrape.sum("gen_ai_server_time_to_first_token_seconds_count"), 1.0);
    assert_eq!(scrape.sum("tokenclock_abandoned_wait_seconds_count"), 1.0);
}

#[tokio::test]
async fn a_grpc_cancel_reaches_a_silent_upstream() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let channel = Channel::connect(sidecar.address).await;
    let reply = channel.call(PPL, PPL_REQUEST).await;
    let mut call = server.accept().await;
    drain(call.request.body_mut()).await;
    drop(reply);
    assert_eq!(soon(poll_fn(|cx| call.respond.poll_reset(cx))).await.unwrap(), Reason::CANCEL);

    for request_has_ended in [true, false] {
        let (reply, mut upload) = channel.open(PPL, GRPC, false).await;
        upload.send_data(PPL_REQUEST.into(), request_has_ended).unwrap();
        let mut stream = server.accept().await.reply(GRPC_REPLY, false);
        drop((body_of(reply).await, upload));
        assert_eq!(reset_of(&mut stream).await, Reason::CANCEL);
    }
    sidecar.reaches("tokenclock_requests_total outcome=cancelled", 3).await;
}

#[tokio::test]
async fn an_upstream_that_dies_in_mid_body_gives_no_clean_end() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    for count in [1, 5000] {
        let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
        upstream.send(format!("{SSE_HEAD}{}", chunk(TOKEN).repeat(count))).await;
        drop(upstream);
        let (received, _) = client.rest().await;
        // A chunk that straddles two reads is passed on as two.
        assert_eq!(
            (received.matches('[').count(), received.matches("\n\n").count().abs_diff(count) < 99),
            (count, true)
        );
        assert!(received.ends_with("\n\r\n") && !received.ends_with(LAST_CHUNK));
    }
    let reply =
        Channel::connect(sidecar.address).await.open("/v1/chat/completions", &[], true).await.0;
    let mut upstream = server.accept().await;
    upstream.head().await;
    upstream.send(format!("{SSE_HEAD}{}", chunk(TOKEN).repeat(5000))).await;
    drop(upstream);
    assert_eq!(
        drain(&mut body_of(reply).await).await,
        (TOKEN.repeat(5000).into(), Seen::Reset(Some(Reason::INTERNAL_ERROR)))
    );
    assert!(sidecar.records(3).await.iter().all(|record| record.outcome == Outcome::Truncated));
}

#[tokio::test]
async fn a_break_does_not_wait_for_ever_on_a_client_that_will_not_read() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "timeouts.flush=100ms");
    let (reply, mut upload) = Channel::connect(sidecar.address).await.open("/x", &[], false).await;
    let mut upstream = server.accept().await;
    upstream.head().await;
    upstream.send(format!("{SSE_HEAD}{}", chunk(&"x".repeat(200_000)))).await;
    drop(upstream);
    assert_eq!(reset_of(&mut upload).await, Reason::INTERNAL_ERROR);
    drop(reply);
}

#[tokio::test]
async fn a_lost_grpc_connection_is_unavailable_as_it_would_be_without_us() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let reply = Channel::connect(sidecar.address).await.call(PPL, PPL_REQUEST).await;
    let mut stream = server.accept().await.reply(GRPC_REPLY, false);
    stream.send_data(PPL_TOKEN.into(), false).unwrap();
    let mut body = body_of(reply).await;
    assert_eq!(next(&mut body).await, Seen::Data(PPL_TOKEN.into()));
    drop(server);
    assert!(
        matches!(next(&mut body).await, Seen::Trailers(trailers) if trailers["grpc-status"] == "14")
    );
    assert_eq!(sidecar.record().await.outcome, Outcome::Truncated);
}

#[tokio::test]
async fn an_upload_that_breaks_does_not_look_complete() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (mut client, mut upstream) = server
        .exchange(
            sidecar.address,
            "POST /x HTTP/1.1\r\nhost: h\r\ntransfer-encoding: chunked\r\n\r\n",
        )
        .await;
    client.send(chunk("part")).await;
    drop(client);
    assert_eq!(upstream.rest().await.0, chunk("part"));
}

#[tokio::test]
async fn a_refusal_during_a_large_upload_reaches_the_client() {
    use tokio::io::AsyncWriteExt;
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    for _ in 0..5 {
        let mut client = End::connect(sidecar.address).await;
        let request = post("/v1/completions", "", &" ".repeat(16 << 20));
        // Like most clients, it reads only once it has written everything.
        let (sent, ()) = tokio::join!(soon(client.0.write_all(request.as_bytes())), async {
            let mut upstream = server.accept().await;
            upstream.head().await;
            upstream.send("HTTP/1.1 413 Too Large\r\ncontent-length: 2\r\n\r\nno").await;
        });
        sent.unwrap();
        let (head, body) = client.message().await;
        assert!(head.starts_with("HTTP/1.1 413") && body == "no", "{head}");
    }
}

#[tokio::test]
async fn an_unreachable_upstream_is_a_502_or_unavailable_that_names_the_cause() {
    let (_reserved, address) = closed_port();
    let sidecar = Sidecar::start(address, "");
    let mut client = End::connect(sidecar.address).await;
    let secrets = "authorization: Bearer SECRET\r\n";
    client
        .send(post("/v1/completions?key=SECRET", secrets, r#"{"model":"m","prompt":"SECRET"}"#))
        .await;
    let (head, body) = client.message().await;
    assert!(head.starts_with("HTTP/1.1 502") && head.contains("application/json"), "{head}");
    let error: serde_json::Value = serde_json::from_str(&body).unwrap();
    assert_eq!(error["error"]["message"], "tokenclock: the upstream refused the connection");

    let reply =
        soon(Channel::connect(sidecar.address).await.call(PPL, PPL_REQUEST).await).await.unwrap();
    assert!(reply.headers()["grpc-status"] == "14" && reply.body().is_end_stream());
    let records = sidecar.records(2).await;
    assert_eq!(
        (records[0].outcome, records[0].model.as_deref(), records[0].status),
        (Outcome::Unreachable, Some("m"), Some(502))
    );
    assert_eq!((records[1].outcome, records[1].grpc_status), (Outcome::Unreachable, Some(14)));
    assert_eq!(records[0].time_ms.unwrap()[Part::Unknown], 0.0, "its time went into connecting");

    let published = [
        sidecar.process.diagnostics(),
        format!("{records:?}"),
        sidecar.scrape().0,
        sidecar.get("/live.json").1,
    ];
    assert!(
        published[0].contains("refused the connection") && !published.concat().contains("SECRET")
    );
}

#[tokio::test]
async fn by_default_neither_silence_nor_length_ends_a_stream() {
    let defaults = base::config::Timeouts::default();
    assert_eq!([defaults.response_head, defaults.silence, defaults.total], [None; 3]);
    // Every timer that is on by default is scaled down far below the waits.
    let timers = ["connect", "header_read", "client_idle", "upstream_idle", "flush", "evict"];
    let server = Server::new().await;
    let sidecar = Sidecar::start(
        server.address,
        &timers.map(|name| format!("timeouts.{name}=600ms")).join(" "),
    );
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    for bytes in [SSE_HEAD, &chunk(TOKEN), &format!("{}{LAST_CHUNK}", chunk(DONE))] {
        // The proxy's own timers tell that their time has passed: it closes a silent connection.
        End::connect(sidecar.address).await.rest().await;
        upstream.pass(&mut client, bytes).await;
    }
    assert_eq!(sidecar.record().await.outcome, Outcome::Ok);
}

#[tokio::test]
async fn limits_that_the_operator_sets_end_a_request_as_a_timeout() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "timeouts.response_head=200ms");
    let (mut client, mut upstream) = server.exchange(sidecar.address, &chat("m")).await;
    assert!(client.head().await.starts_with("HTTP/1.1 504"));
    assert_eq!((&*upstream.rest().await.0, sidecar.record().await.outcome), ("", Outcome::Timeout));
    sidecar.reaches("tokenclock_abandoned_wait_seconds_count", 1).await;

    for setting in ["timeouts.silence=200ms", "timeouts.total=1s"] {
        let sidecar = Sidecar::start(server.address, setting);
        let (mut client, mut upstream) = server.streaming(sidecar.address).await;
        assert_eq!(
            (client.rest().await.0, upstream.rest().await.0),
            (String::new(), String::new())
        );
        assert_eq!(sidecar.record().await.outcome, Outcome::Timeout);
    }
}

#[tokio::test]
async fn the_upstream_is_read_ahead_of_a_client_until_the_queue_is_full() {
    for (settings, unmeasured) in
        [("", None), ("limits.read_ahead=16KiB", Some(Unmeasured::Backpressure))]
    {
        let server = Server::new().await;
        let sidecar = Sidecar::start(server.address, settings);
        let (reply, mut upload) = Channel::connect(sidecar.address)
            .await
            .open("/v1/chat/completions", &[("content-length", "2")], false)
            .await;
        upload.send_data("{}".into(), true).unwrap();
        let mut upstream = server.accept().await;
        upstream.message().await;
        tokio::spawn(async move {
            upstream
                .send(format!("{SSE_HEAD}{}{}{LAST_CHUNK}", chunk(TOKEN).repeat(5000), chunk(DONE)))
                .await;
            upstream.rest().await;
        });
        // The client reads nothing, so it grants no window beyond its first 64 KiB.
        match unmeasured {
            None => _ = sidecar.record().await,
            Some(_) => sidecar.reaches("tokenclock_held_back_streams", 1).await,
        }
        assert_eq!(
            drain(&mut body_of(reply).await).await.0,
            (TOKEN.repeat(5000) + DONE).as_bytes()
        );
        let record = sidecar.record().await;
        assert_eq!(
            (record.outcome, record.unmeasured, record.sequences[0].chunks),
            (Outcome::Ok, unmeasured, 5000)
        );
        assert_eq!(record.duration_ms.is_some(), unmeasured.is_none());
    }
}

#[tokio::test]
async fn a_client_that_leaves_behind_stray_bytes_still_reaches_the_upstream() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (client, mut upstream) = server.exchange(sidecar.address, &(chat("m") + "\r\n")).await;
    drop(client);
    assert_eq!(
        (&*upstream.rest().await.0, sidecar.record().await.outcome),
        ("", Outcome::Cancelled)
    );
}

#[tokio::test]
async fn a_client_that_leaves_is_noticed_whatever_read_its_socket_before() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    for earlier in ["a request", "a late body", "stray bytes"] {
        let (mut client, mut upstream) = if earlier == "a late body" {
            let head = "POST /x HTTP/1.1\r\nhost: h\r\ntransfer-encoding: chunked\r\n\r\n";
            let (mut client, mut upstream) = server.exchange(sidecar.address, head).await;
            upstream.pass(&mut client, SSE_HEAD).await;
            (client, upstream)
        } else {
            server.streaming(sidecar.address).await
        };
        upstream.pass(&mut client, &chunk(TOKEN)).await;
        match earlier {
            "a request" => {
                upstream.pass(&mut client, LAST_CHUNK).await;
                drop(upstream);
                client.send(chat("m")).await;
                upstream = server.accept().await;
                upstream.message().await;
                upstream.pass(&mut client, SSE_HEAD).await;
            }
            "a late body" => client.pass(&mut upstream, LAST_CHUNK).await,
            _ => {
                for _ in 0..4 {
                    client.send("\r\n").await;
                    upstream.pass(&mut client, &chunk(TOKEN)).await;
                }
            }
        }
        upstream.pass(&mut client, &chunk(TOKEN)).await;
        drop(client);
        assert_eq!(upstream.rest().await.0, "", "after {earlier}");
    }
}

#[tokio::test]
async fn an_answered_upload_is_not_cut_while_it_moves() {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "timeouts.flush=2s timeouts.header_read=100ms");
    let head = "POST /x HTTP/1.1\r\nhost: h\r\ntransfer-encoding: chunked\r\n\r\n";
    let (mut client, mut upstream) = server.exchange(sidecar.address, head).await;
    upstream.pass(&mut client, EMPTY_OK).await;
    // Paced by the proxy's own timers, so that a slow machine slows both alike.
    for _ in 0..25 {
        End::connect(sidecar.address).await.rest().await;
        client.pass(&mut upstream, &chunk("more")).await;
    }
}
