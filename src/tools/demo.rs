//! The simulator, the proxy and varied traffic in one process. Every figure that it shows comes
//! through the real proxy, over real sockets.

use std::io::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http::{HeaderValue, Request};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::server::{Server, Signals};
use crate::tap::Tap;
use crate::telemetry::Telemetry;
use crate::tools::bench::{Generation, Protocol};
use crate::tools::simulate::{self, Behaviour, Engine, FORCE_HEADER};
use crate::tools::traffic::{Passage, Text, Writer};
use base::config::{Config, ListenAddress, Period, Slo};
use proxy::net;
use proxy::runtime::threads;
use proxy::{Proxy, Shared};
use record::Outcome;

const MODELS: [&str; 3] = ["demo-small", "demo-medium", "demo-large"];
const TENANTS: [&str; 3] = ["acme", "globex", "initech"];
/// It sends a long prompt every few seconds, whose prefill stalls everyone else.
const NOISY_TENANT: &str = "batchco";
const ENGINE: &str = "--slots 32 --token-gap 18ms --prefill-rate 12000 --jitter 0.15 --slowdown 0.01 --eos-rate 0.7 --stall 12s --pause-every 47s --pause 400ms --prefix-cache --kv-tokens 30000";
const MEAN_ARRIVAL_GAP: Duration = Duration::from_millis(80);

#[derive(clap::Args)]
pub struct Options {
    /// Where clients connect
    #[arg(long, env = "TOKENCLOCK_LISTEN", default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: ListenAddress,
    /// Where the metrics and the live page are
    #[arg(
        long,
        env = "TOKENCLOCK_ADMIN_LISTEN",
        default_value = "127.0.0.1:9464",
        value_name = "ADDR"
    )]
    admin_listen: ListenAddress,
    /// Appends one JSON line for each request
    #[arg(long, value_name = "FILE")]
    request_log: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<ExitCode> {
    let signals = Signals::listen()?;
    let server = Server::start(config(options, start_simulator()?)?)?;
    let (address, admin) = (reachable(server.address), reachable(server.admin_address));
    println!(
        "tokenclock is in front of a simulated model server, under simulated traffic.

  Live page  http://{admin}/
  Metrics    http://{admin}/metrics
  Try it     curl -N http://{address}/v1/chat/completions -d '{{\"model\":\"mine\",\"stream\":true,\"messages\":[]}}'

Ctrl-C stops it. Each line covers the last ten seconds, and requests count from the start."
    );
    let client = client_of(address)?;
    let summarised = Arc::clone(&server.telemetry);
    let mut tasks = tokio::task::JoinSet::new();
    let agent = run_agent(Rc::clone(&client));
    tasks.spawn_local(async { _ = agent.await });
    tasks.spawn_local(send_traffic(client));
    tasks.spawn_local(print_summaries(summarised));
    Ok(signals.supervise(server, None, || drop(tasks)).await)
}

fn start_simulator() -> Result<SocketAddr> {
    let behaviour = Behaviour::from_flags(ENGINE)?;
    let listener = net::listen(ListenAddress::loopback(0).0)?;
    let address = listener.local_addr()?;
    threads::spawn("simulator", || {
        simulate::serve(listener, Engine::new(behaviour).map_err(std::io::Error::other)?)
    })?;
    Ok(address)
}

fn in_front_of(upstream: SocketAddr) -> Result<Config> {
    let upstream = upstream.to_string().parse().map_err(|cause: String| anyhow!(cause))?;
    Ok(Config { upstream: Some(upstream), ..Config::default() })
}

fn config(options: Options, simulator: SocketAddr) -> Result<Config> {
    let Options { listen, admin_listen, request_log } = options;
    let slo = Slo {
        name: "interactive".into(),
        ttft: Some(Period::millis(550)),
        max_gap: Some(Period::secs(1)),
        ..Slo::default()
    };
    let model = Some("demo-grpc".into());
    let mut config = Config {
        listen,
        admin_listen,
        request_log,
        model,
        slo: vec![slo],
        ..in_front_of(simulator)?
    };
    config.labels.headers.insert("tenant".into(), "x-tenant".into());
    config.provider = "demo".into();
    config.stall.streaming = Period::secs(3);
    config.validate().map(|()| config)
}

fn reachable(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() { ListenAddress::loopback(address.port()).0 } else { address }
}

/// The demo's own client, which measures nothing.
fn client_of(proxy: SocketAddr) -> Result<Rc<Proxy>> {
    let shared = Shared::new(Config { measure: false, ..in_front_of(proxy)? })?;
    let tap = Tap::unmeasured(&shared)?;
    Ok(Proxy::new(Arc::new(shared), tap))
}

async fn send_traffic(client: Rc<Proxy>) {
    let mut random = StdRng::seed_from_u64(1);
    let mut open = tokio::task::JoinSet::new();
    for number in 0.. {
        // Some leave before the first token, and some in mid-stream.
        let patience = Duration::from_millis(match number % 30 {
            11 => 60,
            26 => 700,
            _ => 60_000,
        });
        if let Ok(request) = request(number, &mut random) {
            open.spawn_local(tokio::time::timeout(
                patience,
                proxy::originate(Rc::clone(&client), request, None),
            ));
        }
        while open.try_join_next().is_some() {}
        let tide = 1.0 + 0.5 * (number as f64 / 120.0).sin();
        tokio::time::sleep(MEAN_ARRIVAL_GAP.mul_f64(tide * random.random_range(0.0..2.0))).await;
    }
}

fn words(text: u64, count: u64) -> String {
    Writer { seed: 1, level: 1, tokenizer: None }.write([Passage::start_of(Text::Own(text), count)])
}

/// Its prompts grow turn by turn. It loses its cache in two ways: by thinking so long that others need the room, and by
/// putting the time in its system prompt.
async fn run_agent(client: Rc<Proxy>) -> Result<()> {
    for number in 0u64.. {
        let (session, turn) = (number / 6, number % 6);
        let system =
            format!("The hour is {}. {}", u64::from(turn >= 2) + 2 * session, words(u64::MAX, 500));
        let prompt = words(u64::MAX - 1 - session, 2500 + 300 * turn);
        let generation = Generation {
            id: number,
            model: Some(MODELS[0]),
            system: Some(&system),
            prompt: &prompt,
            limit: 20,
            sequences: 1,
            stream: true,
            early_stopping: false,
            extra: None,
        };
        let mut request = generation.request(Protocol::Chat, Protocol::Chat.path("").parse()?);
        for (name, value) in [
            ("x-request-id", format!("demo-agent-{number}")),
            ("x-session-id", format!("agent-{session}")),
            ("x-tenant", "agent".into()),
        ] {
            request.headers_mut().insert(name, value.try_into()?);
        }
        proxy::originate(Rc::clone(&client), request, None).await;
        tokio::time::sleep(Duration::from_millis(if turn == 3 { 15_000 } else { 300 })).await;
    }
    Ok(())
}

fn request(number: u64, random: &mut StdRng) -> Result<Request<Bytes>> {
    let protocol = match number % 7 {
        2 | 5 => Protocol::Ppl,
        3 => Protocol::Completions,
        _ => Protocol::Chat,
    };
    let is_noisy = number % 91 == 35;
    let tenant =
        if is_noisy { NOISY_TENANT } else { TENANTS[random.random_range(0..TENANTS.len())] };
    let generation = Generation {
        id: number,
        model: Some(MODELS[random.random_range(0..MODELS.len())]),
        prompt: &words(number, random.random_range(if is_noisy { 9000..16_000 } else { 10..200 })),
        limit: random.random_range(30..120),
        sequences: if number % 9 == 4 { 2 } else { 1 },
        stream: is_noisy || number % 13 != 6,
        early_stopping: true,
        system: None,
        extra: None,
    };
    let mut request = generation.request(protocol, protocol.path("").parse()?);
    let fault = match (number % 350, number % 80) {
        (7, _) => Some("stall"),
        (_, 14) => Some("refuse"),
        (_, 50) => Some("fail"),
        _ => None,
    };
    let headers = request.headers_mut();
    if let Some(fault) = fault {
        headers.insert(FORCE_HEADER, HeaderValue::from_static(fault));
    }
    headers.insert("x-request-id", format!("demo-{tenant}-{number}").try_into()?);
    headers.insert("x-tenant", HeaderValue::from_static(tenant));
    headers.insert(
        "traceparent",
        format!("00-{:032x}-{:016x}-01", random.random::<u128>(), number + 1).try_into()?,
    );
    Ok(request)
}

async fn print_summaries(telemetry: Arc<Telemetry>) {
    let mut seen = 0;
    loop {
        tokio::time::sleep(Duration::from_millis(4100)).await;
        let overview = telemetry.overview();
        let Some(point) = overview.points.last() else { continue };
        let range = |ms: Option<[f64; 3]>| {
            ms.map_or("-".into(), |[p50, _, p99]| format!("p50 {p50:.0} p99 {p99:.0} ms"))
        };
        let ok = overview.outcomes.get(&Outcome::Ok).unwrap_or(&0);
        _ = writeln!(
            std::io::stdout(),
            "TTFT {} | between {} {} | {:.0} tokens/s | {} in flight, {} hung | {ok} of {} ok",
            range(point.ttft_ms),
            match (point.itl_chunk_share > Some(0.0), point.tokens_per_chunk) {
                (true, Some(tokens)) => format!("chunks (of {tokens:.1} tokens)"),
                (true, None) => "chunks".into(),
                (false, _) => "tokens".into(),
            },
            range(point.itl_ms),
            point.tokens_per_second,
            point.in_flight,
            point.stalled,
            overview.outcomes.values().sum::<u64>(),
        );
        let timeline = telemetry.timeline(seen);
        seen = timeline.seen;
        let stalls = timeline
            .ended
            .iter()
            .flat_map(|lane| lane.record.stalls.iter().map(move |stall| (&lane.record, stall)));
        let blamed = stalls.filter_map(|(lane, stall)| {
            Some((lane.request_id.as_ref()?, stall.ms, stall.by.as_ref()?))
        });
        if let Some((victim, ms, culprit)) = blamed.max_by(|a, b| a.1.total_cmp(&b.1)) {
            _ = writeln!(
                std::io::stdout(),
                "  {victim:?} stalled for {:.1} s while the prompt of {culprit:?} was in prefill",
                ms / 1e3
            );
        }
        for record in timeline.ended.iter().map(|lane| &lane.record) {
            if let Some((id, miss)) = record.request_id.as_ref().zip(findings::story::miss(record))
            {
                _ = writeln!(std::io::stdout(), "  {id:?}: {miss}");
            }
        }
    }
}
