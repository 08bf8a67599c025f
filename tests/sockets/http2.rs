//! HTTP/2 and gRPC are unchanged, frame for frame.

use std::future::poll_fn;
use std::net::SocketAddr;

use bytes::Bytes;
use h2::Reason;
use record::Outcome;

use self::Frame::*;
use self::Side::*;
use crate::frames::*;
use crate::support::Sidecar;
use crate::support::raw::*;

#[derive(Clone, Copy)]
enum Side {
    Client,
    Upstream,
}

#[derive(Clone, Copy)]
enum Frame {
    Head(Headers),
    OnlyHead(Headers),
    Data(&'static [u8]),
    LastData(&'static [u8]),
    Trailers(Headers),
    Reset(Reason),
}

const METADATA: Headers = &[
    ("content-type", "application/grpc+proto"),
    ("te", "trailers"),
    ("grpc-timeout", "5S"),
    ("x-repeated", "1"),
    ("x-repeated", "2"),
    ("x-blob-bin", "AAEC"),
];
const STATUS: Headers = &[
    ("grpc-status", "0"),
    ("grpc-message", "caf%C3%A9"),
    ("x-custom", "1"),
    ("x-blob-bin", "AAE="),
];
const MESSAGE: &[u8] = b"\0\0\0\0\x02hi";

/// Each frame is sent only once the one before has been read. Returns what was read.
async fn play(
    path: &str,
    headers: Headers,
    script: &[(Side, Frame)],
    server: &mut Grpc,
    address: SocketAddr,
) -> Vec<String> {
    let (reply, upload) = Channel::connect(address).await.open(path, headers, false).await;
    let mut call = server.accept().await;
    let request = &call.request;
    let mut seen = vec![format!("{} {} {:?}", request.method(), request.uri(), request.headers())];
    let (mut reply, mut senders, mut download) = (Some(reply), [Some(upload), None], None);
    for (side, frame) in script.iter().copied() {
        let sender = &mut senders[side as usize];
        match (frame, sender.as_mut()) {
            (Head(headers) | OnlyHead(headers), _) => {
                *sender = Some(call.reply(headers, matches!(frame, OnlyHead(_))))
            }
            (Data(data) | LastData(data), Some(stream)) => {
                stream.send_data(data.into(), matches!(frame, LastData(_))).unwrap()
            }
            (Trailers(trailers), Some(stream)) => stream.send_trailers(map(trailers)).unwrap(),
            (Reset(reason), Some(stream)) => stream.send_reset(reason),
            (Reset(reason), None) => call.respond.send_reset(reason),
            _ => panic!("a head comes first"),
        }
        seen.push(match (side, &mut download) {
            (Client, _) => observe(call.request.body_mut(), frame).await,
            (Upstream, Some(body)) => observe(body, frame).await,
            (Upstream, None) => match soon(reply.take().unwrap())
                .await
                .map(http::Response::into_parts)
            {
                Ok((head, body)) => format!("{head:?} {}", download.insert(body).is_end_stream()),
                Err(error) => format!("{:?}", error.reason()),
            },
        });
    }
    seen
}

async fn observe(body: &mut h2::RecvStream, sent: Frame) -> String {
    match sent {
        LastData(_) => format!("{:?}", drain(body).await),
        _ => format!("{:?}", next(body).await),
    }
}

async fn is_transparent(path: &str, headers: Headers, script: &[(Side, Frame)]) {
    let mut server = Grpc::new().await;
    let (direct, sidecar) = (
        server.address,
        Sidecar::start(
            server.address,
            if headers == METADATA { "" } else { "forwarding.force_http2=true" },
        ),
    );
    let expected = play(path, headers, script, &mut server, direct).await;
    assert_eq!(play(path, headers, script, &mut server, sidecar.address).await, expected);
}

#[tokio::test]
async fn all_four_kinds_of_call_keep_their_messages_metadata_and_trailers() {
    let (head, status) = ((Upstream, Head(GRPC_REPLY)), (Upstream, Trailers(STATUS)));
    let (up, last, down) =
        ((Client, Data(MESSAGE)), (Client, LastData(MESSAGE)), (Upstream, Data(MESSAGE)));
    let (start, rest) = ((Upstream, Data(&MESSAGE[..3])), (Upstream, Data(&MESSAGE[3..])));
    let half_close = (Client, LastData(b""));
    is_transparent("/grpc.health.v1.Health/Check", METADATA, &[last, head, down, status]).await;
    is_transparent(PPL, METADATA, &[last, head, down, start, rest, status]).await;
    is_transparent("/any.Service/Upload", METADATA, &[up, up, half_close, head, down, status])
        .await;
    let reflection = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    is_transparent(reflection, METADATA, &[head, up, down, up, down, half_close, status]).await;
    is_transparent("/any.Service/EndsEarly", METADATA, &[up, head, status]).await;
}

#[tokio::test]
async fn a_trailers_only_reply_stays_one_frame() {
    let only = (Upstream, OnlyHead(&[("content-type", "application/grpc"), ("grpc-status", "12")]));
    is_transparent(PPL, METADATA, &[only]).await;
    is_transparent(PPL, METADATA, &[(Client, LastData(PPL_REQUEST)), only]).await;
}

#[tokio::test]
async fn resets_pass_with_their_codes() {
    let (head, down) = ((Upstream, Head(GRPC_REPLY)), (Upstream, Data(MESSAGE)));
    for reason in [Reason::CANCEL, Reason::ENHANCE_YOUR_CALM, Reason::NO_ERROR] {
        is_transparent(PPL, METADATA, &[(Upstream, Reset(reason))]).await;
        is_transparent(PPL, METADATA, &[head, down, (Upstream, Reset(reason))]).await;
        is_transparent(PPL, METADATA, &[(Client, Data(MESSAGE)), head, (Client, Reset(reason))])
            .await;
    }
}

#[tokio::test]
async fn plain_http2_passes_with_trailers_both_ways() {
    let headers = &[("cookie", "a=1"), ("cookie", "b=2"), ("content-length", "2")];
    let script = [
        (Client, Data(b"up")),
        (Client, Trailers(&[("x-sum", "1")])),
        (Upstream, Head(&[("x", "y")])),
        (Upstream, LastData(b"down")),
    ];
    is_transparent("/x?y", headers, &script).await;
}

#[tokio::test]
async fn an_http2_client_reaches_an_http1_upstream_and_grpc_its_own_port() {
    let (server, mut grpc) = (Server::new().await, Grpc::new().await);
    let sidecar = Sidecar::start(server.address, &format!("grpc_upstream={}", grpc.address));
    let channel = Channel::connect(sidecar.address).await;
    let headers = &[("cookie", "a=1"), ("cookie", "b=2"), ("expect", "100-continue")];
    let (mut reply, mut upload) = channel.open("/v1/chat/completions", headers, false).await;
    let mut upstream = server.accept().await;
    let expected = "cookie: a=1; b=2\r\nexpect: 100-continue\r\nhost: public.example\r\ntransfer-encoding: chunked\r\n\r\n";
    assert_eq!(upstream.head().await, format!("POST /v1/chat/completions HTTP/1.1\r\n{expected}"));
    upstream.send("HTTP/1.1 100 Continue\r\n\r\n").await;
    assert_eq!(
        soon(poll_fn(|cx| reply.poll_informational(cx))).await.unwrap().unwrap().status(),
        100
    );
    upload.send_data("{}".into(), true).unwrap();
    assert_eq!(upstream.take(12).await, b"2\r\n{}\r\n0\r\n\r\n");
    upstream.send(format!("{SSE_HEAD}{}{}{LAST_CHUNK}", chunk(TOKEN), chunk(DONE))).await;
    assert_eq!(
        drain(&mut body_of(reply).await).await,
        (format!("{TOKEN}{DONE}").into(), Seen::End)
    );
    assert_eq!(sidecar.record().await.outcome, Outcome::Ok);

    let reply = channel.call("/any.Service/Call", MESSAGE).await;
    grpc.accept().await.succeed(MESSAGE);
    assert_eq!(success(reply).await, MESSAGE);
}

#[tokio::test]
async fn unread_streams_of_large_or_tiny_frames_delay_no_other() {
    for (frame, count) in [(Bytes::from(vec![0; 1 << 16]), 100), (Bytes::from(vec![0; 30]), 20_000)]
    {
        let mut server = Grpc::new().await;
        // The small queue leaves most frames unread inside h2, where they have a budget.
        let sidecar = Sidecar::start(server.address, "limits.read_ahead=16KiB");
        let (channel, mut stalled) = (Channel::connect(sidecar.address).await, Vec::new());
        for _ in 0..3 {
            let reply = channel.call(PPL, PPL_REQUEST).await;
            let mut stream = server.accept().await.reply(GRPC_REPLY, false);
            (0..count).for_each(|_| stream.send_data(frame.clone(), false).unwrap());
            stream.send_trailers(map(OK)).unwrap();
            stalled.push(reply);
        }
        for _ in 0..3 {
            let healthy = channel.call("/any.Service/Call", MESSAGE).await;
            server.accept().await.succeed(vec![1; 1 << 20]);
            assert_eq!(success(healthy).await.len(), 1 << 20);
        }
        for reply in stalled {
            assert_eq!(success(reply).await.len(), frame.len() * count);
        }
        assert_eq!(server.connections.load(std::sync::atomic::Ordering::SeqCst), 1);
    }
}

#[tokio::test]
async fn thousands_of_calls_on_one_channel_run_side_by_side_and_can_all_be_cancelled() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (channel, mut replies, mut calls) =
        (Channel::connect(sidecar.address).await, Vec::new(), Vec::new());
    for _ in 0..3000 {
        replies.push(channel.call(PPL, PPL_REQUEST).await);
    }
    for _ in 0..3000 {
        calls.push(server.accept().await);
    }
    let survivor = replies.remove(0);
    drop(replies);
    sidecar.reaches("tokenclock_requests_total outcome=cancelled", 2999).await;
    calls[0].succeed(PPL_TOKEN);
    assert_eq!(success(survivor).await, PPL_TOKEN);
}

/// The proxy runs in this process, so that its timers can be moved on by a day.
#[tokio::test(flavor = "local")]
async fn a_quiet_call_gets_no_pings() {
    use base::config::{Config, InForce};
    use proxy::{Shared, Worker};
    let (server, listener) = (Server::new().await, Server::new().await);
    let upstream = Some(server.address.to_string().parse().unwrap());
    let config = Config { upstream, measure: false, ..Config::default() };
    let shared = Shared::new(config).unwrap();
    let tap = tokenclock::for_tests::Tap::unmeasured(&shared).unwrap();
    let worker = Worker::new(&InForce::new(shared), tap);
    let address = listener.address;
    tokio::task::spawn_local(async move {
        let connection = proxy::net::Connection::new(listener.accept_stream().await);
        proxy::serve(worker, connection, false).await
    });

    let reply = Channel::connect(address).await.call(PPL, PPL_REQUEST).await;
    let mut upstream = server.accept().await;
    upstream.send(b"\0\0\0\x04\0\0\0\0\0").await;
    upstream.take(24).await;
    let next_frame = async |upstream: &mut End| {
        let head = upstream.take(9).await;
        upstream.take(usize::from(u16::from_be_bytes([head[1], head[2]]))).await;
        (head[3], head[4])
    };
    let (data, ping, acknowledged) = (0, 6, 1);
    while next_frame(&mut upstream).await.0 != data {}
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_secs(24 * 3600)).await;
    tokio::time::resume();
    // The answer to a ping of the server's comes behind any that the proxy sent.
    upstream.send(b"\0\0\x08\x06\0\0\0\0\0anything").await;
    loop {
        match next_frame(&mut upstream).await {
            (kind, flags) if kind == ping => break assert_eq!(flags, acknowledged),
            _ => {}
        }
    }
    // `:status: 200`, with END_STREAM.
    upstream.send(b"\0\0\x01\x01\x05\0\0\0\x01\x88").await;
    assert_eq!(soon(reply).await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_bodiless_reply_whose_end_comes_late_keeps_an_http1_clients_connection() {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "forwarding.force_http2=true");
    let mut client = End::connect(sidecar.address).await;
    for answered in 1..=2 {
        client.send(GET.replace("GET", "HEAD")).await;
        let _unended = server.accept().await.reply(&[], false);
        assert!(client.head().await.starts_with("HTTP/1.1 200"));
        sidecar.reaches("tokenclock_passthrough_requests_total outcome=ok", answered).await;
    }
}
