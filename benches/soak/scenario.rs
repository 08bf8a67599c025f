//! Healthy streams among cancels, resets, stalled readers and upstream restarts, over HTTP/1,
//! HTTP/2 and gRPC. Each request's fate follows from its number and the seed.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokenclock::for_tests::ppl;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::support::raw::{DONE, Server, closed_port, connect, framed, soon};
use crate::support::{Sidecar, eventually};

const CLIENTS: usize = 32;
const OUTAGE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Healthy,
    /// The client stops reading a large reply for a while. It must still arrive whole.
    StalledReader,
    ClientLeaves,
    UpstreamBreaks,
}

#[derive(Clone, Copy)]
struct Plan {
    key: u64,
    is_grpc: bool,
    is_http2: bool,
    fate: Fate,
    chunks: u32,
    /// How many chunks pass before the sabotage.
    cut: u32,
}

impl Plan {
    fn new(key: u64) -> Self {
        let mut random = StdRng::seed_from_u64(key);
        let fate = match random.random_range(0..20) {
            0 => Fate::StalledReader,
            1..=3 => Fate::ClientLeaves,
            4..=5 => Fate::UpstreamBreaks,
            _ => Fate::Healthy,
        };
        let (transport, chunks) = (random.random_range(0..3), random.random_range(2..60));
        Self {
            key,
            is_grpc: transport == 2,
            is_http2: transport > 0,
            fate,
            chunks,
            cut: random.random_range(0..chunks - 1),
        }
    }

    fn chunk(self, position: u32) -> Bytes {
        let padding = if self.fate == Fate::StalledReader { 20_000 } else { 0 };
        let (text, is_last) = (
            format!("{}-{position}{}", self.key, ".".repeat(padding)),
            position + 1 == self.chunks,
        );
        if self.is_grpc {
            let response =
                ppl::Response { status: is_last.into(), generated: text, ..Default::default() };
            return framed(&ppl::BatchedResponse { rsp: vec![response] }).into();
        }
        let event = format!(
            "data: {{\"choices\":[{{\"index\":0,\"delta\":{{\"content\":\"{text}\"}}}}]}}\n\n"
        );
        (event + if is_last { DONE } else { "" }).into()
    }

    fn request(self) -> Request<Full<Bytes>> {
        let (path, content_type, body) = if self.is_grpc {
            let batch = ppl::BatchedRequest { req: vec![ppl::Request::default()] };
            ("/ppl.llm.proto.LLMService/Generation", "application/grpc", framed(&batch))
        } else {
            // Enough names to overflow the label slots.
            let body = format!("{{\"model\":\"m{}\",\"stream\":true}}", self.key % 150);
            ("/v1/chat/completions", "application/json", body.into_bytes())
        };
        let request =
            Request::post(format!("http://soak{path}")).header("content-type", content_type);
        request.header("x-plan", self.key).body(Full::from(body)).unwrap()
    }
}

async fn answer(
    request: Request<Incoming>,
) -> Result<Response<impl http_body::Body<Data = Bytes, Error = &'static str>>, Infallible> {
    let plan = Plan::new(request.headers()["x-plan"].to_str().unwrap().parse().unwrap());
    _ = request.into_body().collect().await;
    let chunks = stream::iter(0..plan.chunks).then(move |position| async move {
        sleep(Duration::from_millis(2)).await;
        let breaks = plan.fate == Fate::UpstreamBreaks && position == plan.cut;
        if breaks { Err("sabotage") } else { Ok(Frame::data(plan.chunk(position))) }
    });
    let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let frames = chunks.chain(stream::iter(plan.is_grpc.then(|| Ok(Frame::trailers(status)))));
    let content_type = if plan.is_grpc { "application/grpc" } else { "text/event-stream" };
    Ok(Response::builder()
        .header("content-type", content_type)
        .body(StreamBody::new(frames))
        .unwrap())
}

async fn upstream(server: Server) {
    let mut connections = JoinSet::new();
    loop {
        let stream = TokioIo::new(server.listener.accept().await.unwrap().0);
        stream.inner().set_nodelay(true).unwrap();
        while connections.try_join_next().is_some() {}
        connections.spawn(async {
            let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
            builder.http2().max_local_error_reset_streams(None);
            _ = builder.serve_connection(stream, hyper::service::service_fn(answer)).await;
        });
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tally {
    pub intact: u64,
    pub sabotaged: u64,
    pub caught_by_restart: u64,
    pub restarts: u64,
}

#[derive(Default)]
struct Shared {
    next_key: AtomicU64,
    /// Odd while the upstream is restarting.
    epoch: AtomicU64,
    tally: Mutex<Tally>,
}

/// One HTTP/2 connection for all clients. As in real ones, a call that a GOAWAY turned away goes on a new connection.
#[derive(Default)]
struct Channel(tokio::sync::Mutex<Option<(u64, http2::SendRequest<Full<Bytes>>)>>);

impl Channel {
    async fn send(&self, plan: Plan, address: SocketAddr) -> hyper::Result<Response<Incoming>> {
        let mut retired = None;
        loop {
            let (number, mut sender) = self.other_than(retired, address).await?;
            let result = sender.send_request(plan.request()).await;
            let is_turned_away = |error: &hyper::Error| {
                let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
                error.is_canceled() || error.is_closed() || cause.is_some_and(h2::Error::is_go_away)
            };
            if !result.as_ref().is_err_and(is_turned_away) {
                return result;
            }
            retired = Some(number);
        }
    }

    async fn other_than(
        &self,
        retired: Option<u64>,
        address: SocketAddr,
    ) -> hyper::Result<(u64, http2::SendRequest<Full<Bytes>>)> {
        let mut current = self.0.lock().await;
        if let Some(open) = current.clone().filter(|(number, _)| Some(*number) != retired) {
            return Ok(open);
        }
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(1 << 16)
            .initial_connection_window_size(1 << 30)
            .max_local_error_reset_streams(None);
        let (sender, driver) = builder.handshake(TokioIo::new(connect(address).await)).await?;
        tokio::spawn(driver);
        Ok(current.insert((retired.map_or(0, |number| number + 1), sender)).clone())
    }
}

/// Returns whether the reply ended in success. What does arrive must always be the right bytes.
async fn exchange(
    plan: Plan,
    address: SocketAddr,
    channel: &Channel,
) -> Result<bool, Box<dyn Error>> {
    let mut connection = JoinSet::new();
    let reply = if plan.is_http2 {
        channel.send(plan, address).await?
    } else {
        let stream = connect(address).await;
        if plan.key.is_multiple_of(2) {
            // Leaves with a reset, and not with an orderly close.
            socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        }
        let (mut sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
        connection.spawn(driver);
        sender.send_request(plan.request()).await?
    };
    if reply.status() != 200 {
        return Ok(false);
    }
    if plan.fate == Fate::StalledReader {
        sleep(Duration::from_millis(300)).await;
    }
    let expected: Vec<u8> = (0..plan.chunks).flat_map(|position| plan.chunk(position)).collect();
    let (mut body, mut rest, mut is_ok) = (reply.into_body(), &*expected, !plan.is_grpc);
    for position in 0.. {
        if plan.fate == Fate::ClientLeaves && position == plan.cut {
            return Ok(false);
        }
        match body.frame().await.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => {
                rest = rest
                    .strip_prefix(&*data)
                    .unwrap_or_else(|| panic!("stream {} was changed", plan.key))
            }
            Some(Err(trailers)) => {
                is_ok = trailers.trailers_ref().is_some_and(|map| map["grpc-status"] == "0")
            }
            None => break,
        }
    }
    assert!(!is_ok || rest.is_empty(), "stream {} was cut short, yet ended cleanly", plan.key);
    Ok(is_ok)
}

async fn client(shared: Arc<Shared>, address: SocketAddr, channel: Arc<Channel>, until: Instant) {
    while Instant::now() < until {
        let (plan, epoch) =
            (Plan::new(shared.next_key.fetch_add(1, SeqCst)), shared.epoch.load(SeqCst));
        let result =
            soon(exchange(plan, address, &channel)).await.map_err(|error| format!("{error:?}"));
        let met_restart = epoch % 2 == 1 || epoch != shared.epoch.load(SeqCst);
        let mut tally = shared.tally.lock().unwrap();
        match plan.fate {
            Fate::ClientLeaves | Fate::UpstreamBreaks => tally.sabotaged += 1,
            _ if result == Ok(true) => tally.intact += 1,
            _ if met_restart => tally.caught_by_restart += 1,
            _ => panic!("stream {} failed for no reason: {result:?}", plan.key),
        }
    }
}

/// Runs the soak and checks its books. `sample` is called at each restart of the upstream.
pub async fn run(seed: u64, length: Duration, mut sample: impl FnMut(&Sidecar)) -> Tally {
    let (_reserved, address) = closed_port();
    let sidecar =
        Sidecar::start(address, "workers=2 timeouts.upstream_idle=500ms limits.read_ahead=128KiB");
    let descriptors = || sidecar.scrape().find("process_open_fds");
    let baseline = descriptors();
    let (shared, until) = (
        Arc::new(Shared { next_key: (seed << 32).into(), ..Shared::default() }),
        Instant::now() + length,
    );

    let (channel, mut clients) = (Arc::new(Channel::default()), JoinSet::new());
    let mut serving = tokio::spawn(upstream(Server::at(address).unwrap()));
    for _ in 0..CLIENTS {
        clients.spawn(client(Arc::clone(&shared), sidecar.address, channel.clone(), until));
    }
    while Instant::now() < until {
        sleep((length / 3).min(Duration::from_secs(5))).await;
        sample(&sidecar);
        shared.epoch.fetch_add(1, SeqCst);
        serving.abort();
        _ = serving.await;
        sleep(OUTAGE).await;
        serving = tokio::spawn(upstream(Server::at(address).unwrap()));
        sleep(OUTAGE).await;
        shared.epoch.fetch_add(1, SeqCst);
        shared.tally.lock().unwrap().restarts += 1;
    }
    clients.join_all().await;
    drop(channel);

    let sent = (shared.next_key.load(SeqCst) - (seed << 32)) as f64;
    sidecar.reaches("tokenclock_requests_total", sent).await;
    sidecar.reaches("tokenclock_requests_started_total", sent).await;
    for gauge in ["requests_in_flight", "stalled_streams", "client_connections", "held_bytes"] {
        sidecar.reaches(&format!("tokenclock_{gauge}"), 0).await;
    }
    let lines = || memchr::memchr_iter(b'\n', &std::fs::read(&sidecar.log).unwrap()).count() as f64;
    eventually("a record for each request", || (lines() == sent).then_some(())).await;
    eventually("descriptors to return to their baseline", || {
        (descriptors() <= baseline).then_some(())
    })
    .await;
    let tally = shared.tally.lock().unwrap().clone();
    assert!(sidecar.scrape().sum("tokenclock_requests_total outcome=ok") >= tally.intact as f64);
    tally
}
