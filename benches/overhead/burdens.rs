//! Resident memory under traffic that tempts a proxy to hoard, and what a large reply does to its
//! neighbours.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;

use crate::frames::{Channel, GRPC_REPLY, Grpc, PPL, PPL_REQUEST, PPL_TOKEN};
use crate::support::Sidecar;
use crate::support::raw::{End, Server, TOKEN, chat, chunk, post};
use crate::table::{Bench, heading, number};
use crate::trial::ms;
use proxy::runtime::clock;

const CHAT: &str = "/v1/chat/completions";
/// Freed memory is given back within this time.
const SETTLING: Duration = Duration::from_secs(5);

fn mib(sidecar: &Sidecar, field: &str) -> f64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", sidecar.process.child.id())).unwrap();
    status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<f64>().unwrap()
        / 1024.0
}

fn peak_mib(sidecar: &Sidecar) -> f64 {
    mib(sidecar, "VmHWM:")
}

fn reply_with_logprobs(bytes: usize) -> String {
    let entry = r#"{"token":" the","logprob":-0.25,"bytes":[32,116,104,101],"top_logprobs":[]}"#;
    let entries = vec![entry; bytes / entry.len()].join(",");
    let body = format!(
        r#"{{"choices":[{{"index":0,"message":{{"content":"a"}},"logprobs":{{"content":[{entries}]}},"finish_reason":"stop"}}]}}"#
    );
    format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

async fn idle_connection_kib() -> f64 {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let request =
        post(CHAT, "", &format!(r#"{{"messages":[{{"content":"{}"}}]}}"#, "word ".repeat(40_000)));
    let (reply, before, mut idle) =
        (reply_with_logprobs(200_000), mib(&sidecar, "VmRSS:"), Vec::new());
    for _ in 0..2000 {
        let (mut client, mut upstream) = server.exchange(sidecar.address, &request).await;
        upstream.pass(&mut client, &reply).await;
        idle.push(client);
    }
    sleep(SETTLING).await;
    (mib(&sidecar, "VmRSS:") - before) * 1024.0 / idle.len() as f64
}

async fn unread_tiny_frames_mib() -> f64 {
    let mut server = Grpc::new().await;
    let sidecar = Sidecar::start(server.address, "");
    let (channel, mut open) = (Channel::connect(sidecar.address).await, Vec::new());
    for _ in 0..200 {
        let reply = channel.call(PPL, PPL_REQUEST).await;
        open.push((reply, server.accept().await.reply(GRPC_REPLY, false)));
    }
    let flood = async |(_, stream): &mut (_, h2::SendStream<bytes::Bytes>)| {
        loop {
            stream.reserve_capacity(1024);
            while stream.capacity() < PPL_TOKEN.len() {
                let more = std::future::poll_fn(|cx| stream.poll_capacity(cx));
                if tokio::time::timeout(Duration::from_secs(2), more).await.is_err() {
                    return;
                }
            }
            while stream.capacity() >= PPL_TOKEN.len() {
                stream.send_data(PPL_TOKEN.into(), false).unwrap();
            }
            tokio::task::yield_now().await;
        }
    };
    join_all(open.iter_mut().map(flood)).await;
    peak_mib(&sidecar)
}

async fn images_mib() -> f64 {
    let server = Server::new().await;
    let sidecar = Sidecar::start(
        server.address,
        concat!("tokenizer=", env!("CARGO_MANIFEST_DIR"), "/tests/samples/words"),
    );
    let image = format!(
        r#"{{"type":"image_url","image_url":{{"url":"data:image/png;base64,{}"}}}}"#,
        "A".repeat(20_000_000)
    );
    let request = post(
        CHAT,
        "",
        &format!(r#"{{"messages":[{{"content":[{{"type":"text","text":"one two"}},{image}]}}]}}"#),
    );
    let clients = (0..100).map(|_| async {
        let mut client = End::connect(sidecar.address).await;
        client.send(&request).await;
        client.message().await
    });
    let upstreams = (0..100).map(|_| async {
        let mut upstream = server.accept().await;
        let mut left = request.len() - upstream.head().await.len();
        while left > 0 {
            left -= upstream.take(left.min(1 << 16)).await.len();
        }
        upstream.send(reply_with_logprobs(100)).await;
    });
    tokio::join!(join_all(clients), join_all(upstreams));
    assert!(
        sidecar.records(100).await.iter().all(|record| record.input_tokens == Some(2)),
        "input counts were lost"
    );
    peak_mib(&sidecar)
}

/// At the peak, and a few seconds later.
async fn large_replies_mib() -> [f64; 2] {
    let server = Server::new().await;
    let (sidecar, reply, mut pairs) =
        (Sidecar::start(server.address, ""), reply_with_logprobs(6_000_000), Vec::new());
    for _ in 0..200 {
        pairs.push(server.exchange(sidecar.address, &post(CHAT, "", "{}")).await);
    }
    let pass = async |(client, upstream): &mut (End, End)| {
        for piece in reply.as_bytes().chunks(1 << 16) {
            tokio::join!(upstream.send(piece), client.take(piece.len()));
        }
    };
    join_all(pairs.iter_mut().map(pass)).await;
    sidecar.records(200).await;
    sleep(SETTLING).await;
    [peak_mib(&sidecar), mib(&sidecar, "VmRSS:")]
}

async fn scrapers_mib() -> f64 {
    let server = Server::new().await;
    let sidecar = Sidecar::start(server.address, "labels.max_models=1000");
    for model in 0..1000 {
        let (mut client, mut upstream) =
            server.exchange(sidecar.address, &chat(&model.to_string())).await;
        upstream.pass(&mut client, &reply_with_logprobs(100)).await;
    }
    let mut slow = Vec::new();
    for number in 0..50 {
        let mut scraper = End::connect(sidecar.admin).await;
        scraper.send("GET /metrics HTTP/1.1\r\nhost: h\r\n\r\n").await;
        if number < 20 {
            scraper.head().await;
            slow.push(scraper);
        } else {
            sleep(Duration::from_millis(20)).await;
        }
    }
    assert_eq!(sidecar.get("/metrics").0, 200);
    peak_mib(&sidecar)
}

/// The longest that a token is held, while 6 MB replies pass on the same worker.
async fn bystander_ms(settings: &str) -> f64 {
    let server = Server::new().await;
    let (sidecar, reply) =
        (Sidecar::start(server.address, settings), reply_with_logprobs(6_000_000));
    let (mut reader, mut writer) = server.streaming(sidecar.address).await;
    let mut longest = 0.0f64;
    let stream = async {
        loop {
            let sent = clock::now();
            writer.pass(&mut reader, &chunk(TOKEN)).await;
            longest = longest.max(ms(sent, clock::now()));
            sleep(Duration::from_millis(2)).await;
        }
    };
    let replies = async {
        for _ in 0..8 {
            let (mut client, mut upstream) =
                server.exchange(sidecar.address, &post(CHAT, "", "{}")).await;
            for piece in reply.as_bytes().chunks(1 << 16) {
                _ = tokio::join!(upstream.0.write_all(piece), client.take(piece.len()));
            }
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! { () = stream => {}, () = replies => {} }
    longest
}

impl Bench {
    pub async fn burdens(&mut self) {
        heading("One run, with the default limits", &["tokenclock", "Target"]);
        let [peak, after] = large_replies_mib().await;
        let unmeasured = bystander_ms("measure=false").await;
        for (name, found, most) in [
            (
                "An idle connection after a 200 KB prompt and reply, KiB",
                idle_connection_kib().await,
                16.0,
            ),
            (
                "200 unread gRPC streams of tiny frames: peak, MiB",
                unread_tiny_frames_mib().await,
                340.0,
            ),
            (
                "100 requests with a 20 MB image, and a tokenizer: peak, MiB",
                images_mib().await,
                100.0,
            ),
            ("200 replies of 6 MB at once: peak, MiB", peak, 340.0),
            ("The same, five seconds later, MiB", after, 40.0),
            (
                "1,000 label sets, 20 slow scrapers and 30 that hang up: peak, MiB",
                scrapers_mib().await,
                200.0,
            ),
            (
                "A token beside 6 MB replies: longest delay above `measure = false`, ms",
                bystander_ms("").await - unmeasured,
                5.0,
            ),
        ] {
            let verdict = self.judge(name, format!("≤ {most}"), Some(found <= most));
            println!("| {name} | {} | {verdict} |", number(found));
        }
    }
}
