//! The admin listener: metrics, health, readiness, the drain hook and the live page.
//! Every route only reads.

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{self, HeaderName, HeaderValue};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::{Semaphore, watch};

use crate::base::clock::Stamp;
use crate::base::threads;
use crate::config::Period;
use crate::export::{self, Exporter, Format, History, Overview};
use crate::net;
use crate::proxy::{self, Shared, Stage};

const MOST_CONNECTIONS: usize = 64;
const READINESS_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than common scrape intervals, so that Prometheus keeps its connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(130);
const TEXT: &str = "text/plain; charset=utf-8";
/// The page loads nothing from elsewhere, and runs no script but its own.
const PAGE_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:";

type Reply = Response<Full<Bytes>>;

pub struct Admin {
    shared: Arc<Shared>,
    exporter: Arc<Exporter>,
    stage: watch::Receiver<Stage>,
    history: Mutex<History>,
    /// Scrapes take turns, which bounds their memory.
    scraping: Semaphore,
}

impl Admin {
    /// Serves on a thread of its own, until the sender of `stage` is dropped.
    pub fn start(
        listener: TcpListener,
        shared: &Arc<Shared>,
        exporter: &Arc<Exporter>,
        stage: watch::Receiver<Stage>,
    ) -> Result<Arc<Self>> {
        let (shared, exporter) = (Arc::clone(shared), Arc::clone(exporter));
        let admin = Arc::new(Self {
            shared,
            exporter,
            stage,
            history: Mutex::default(),
            scraping: Semaphore::new(1),
        });
        let serving = Arc::clone(&admin);
        threads::spawn(
            "admin",
            || Ok(serving.serve(tokio::net::TcpListener::from_std(listener)?)),
        )?;
        Ok(admin)
    }

    pub fn overview(&self) -> Overview {
        self.history
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .overview(&self.exporter, Stamp::now())
    }

    async fn serve(self: Arc<Self>, listener: tokio::net::TcpListener) {
        let mut stage = self.stage.clone();
        let mut ticks = tokio::time::interval(History::TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut connections = std::collections::VecDeque::<tokio::task::JoinHandle<()>>::new();
        loop {
            tokio::select! {
                stream = net::accept(&listener) => {
                    connections.retain(|connection| !connection.is_finished());
                    // The oldest makes room, so that idle connections cannot lock out a probe.
                    if connections.len() >= MOST_CONNECTIONS {
                        connections.pop_front().iter().for_each(|oldest| oldest.abort());
                    }
                    connections.push_back(tokio::task::spawn_local(Arc::clone(&self).serve_connection(stream)));
                }
                _ = ticks.tick() => {
                    let admin = Arc::clone(&self);
                    in_background(move || {
                        admin.history.lock().unwrap_or_else(PoisonError::into_inner).tick(&admin.exporter, Stamp::now());
                    });
                }
                changed = stage.changed() => if changed.is_err() { return },
            }
        }
    }

    async fn serve_connection(self: Arc<Self>, stream: tokio::net::TcpStream) {
        let service = hyper::service::service_fn(|request| {
            let admin = Arc::clone(&self);
            async move { Ok::<_, Infallible>(admin.route(request).await) }
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        _ = builder.serve_connection(TokioIo::new(stream), service).await;
    }

    async fn route(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served");
        }
        let file =
            |content_type, content: &'static str| reply(StatusCode::OK, content_type, content);
        match request.uri().path() {
            "/metrics" => self.metrics(request.headers()).await,
            "/healthz" => text(StatusCode::OK, "ok"),
            "/readyz" => self.readiness().await,
            "/drained" => self.drained(request.uri().query()).await,
            "/" => file("text/html; charset=utf-8", include_str!("page/index.html")),
            "/live.css" => file("text/css; charset=utf-8", include_str!("page/live.css")),
            "/live.js" => file("text/javascript; charset=utf-8", include_str!("page/live.js")),
            "/live.json" => {
                let json = in_background(move || serde_json::to_vec(&self.overview())).await;
                match json {
                    Ok(Ok(json)) => reply(StatusCode::OK, "application/json", json),
                    _ => text(StatusCode::INTERNAL_SERVER_ERROR, "cannot build the overview"),
                }
            }
            _ => text(StatusCode::NOT_FOUND, "try /, /metrics, /healthz, /readyz or /drained"),
        }
    }

    async fn metrics(&self, headers: &HeaderMap) -> Reply {
        let joined = |name: HeaderName| {
            let values: Vec<_> =
                headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect();
            values.join(",")
        };
        let (format, gzip) = (
            Format::negotiate(&joined(header::ACCEPT)),
            accepts_gzip(&joined(header::ACCEPT_ENCODING)),
        );
        let (_turn, exporter) = (self.scraping.acquire().await, Arc::clone(&self.exporter));
        let encoded = in_background(move || -> Result<Vec<u8>> {
            let families = export::gather(&exporter, Stamp::now());
            let mut body = Vec::new();
            if gzip {
                let mut compressed = GzEncoder::new(&mut body, Compression::fast());
                format.write(families, &mut compressed)?;
                compressed.finish()?;
            } else {
                format.write(families, &mut body)?;
            }
            Ok(body)
        });
        let Ok(Ok(body)) = encoded.await else {
            return text(StatusCode::INTERNAL_SERVER_ERROR, "cannot encode the metrics");
        };
        let mut reply = reply(StatusCode::OK, format.content_type(), body);
        if gzip {
            reply.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        reply
    }

    async fn readiness(&self) -> Reply {
        if *self.stage.borrow() != Stage::Serving {
            return text(StatusCode::SERVICE_UNAVAILABLE, "draining");
        }
        match tokio::time::timeout(READINESS_TIMEOUT, proxy::check_upstreams(&self.shared)).await {
            Ok(Ok(())) => text(StatusCode::OK, "ok"),
            Ok(Err(cause)) => text(StatusCode::SERVICE_UNAVAILABLE, &cause),
            Err(_) => text(StatusCode::SERVICE_UNAVAILABLE, "the upstream did not answer in time"),
        }
    }

    /// Answers once nothing is in flight. `delay` first covers the time in which a load balancer
    /// still sends new requests.
    async fn drained(&self, query: Option<&str>) -> Reply {
        let delay = match query
            .filter(|query| !query.is_empty())
            .map(|query| query.strip_prefix("delay=")?.parse().ok())
        {
            None => Period::secs(0),
            Some(Some(delay)) => delay,
            Some(None) => {
                return text(
                    StatusCode::BAD_REQUEST,
                    "the only parameter is a duration, as in ?delay=10s",
                );
            }
        };
        tokio::time::sleep(delay.0).await;
        while self.shared.load.work.get() > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        text(StatusCode::OK, "nothing is in flight")
    }
}

/// Work that grows with the series runs at low priority, and leaves this thread free for probes.
fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    tokio::task::spawn_blocking(|| {
        threads::yield_to_traffic();
        work()
    })
}

fn accepts_gzip(accept_encoding: &str) -> bool {
    accept_encoding.split(',').any(|offer| {
        let (coding, quality) = offer.split_once(';').unwrap_or((offer, ""));
        let is_refused = quality.trim().strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0));
        coding.trim().eq_ignore_ascii_case("gzip") && !is_refused
    })
}

fn text(status: StatusCode, line: &str) -> Reply {
    reply(status, TEXT, format!("{line}\n"))
}

fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, PAGE_POLICY),
    ] {
        reply.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    reply
}
