//! What each path answers, and the limits on those that take time.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Method, StatusCode, request};
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;
use tower::util::BoxCloneService;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::reply::{Reply, reply, text};
use super::state::Admin;
use super::{health, live, scrape};

pub const DRAINED: &str = "/drained";

/// No one route can take all of the listener's connections.
const MOST_AT_ONCE: usize = 24;
const READINESS_TIMEOUT: Duration = Duration::from_secs(2);
/// Prometheus has given up by then.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(60);

type Route = BoxCloneService<request::Parts, Reply, BoxError>;

#[derive(Clone)]
pub struct Router {
    metrics: Route,
    live: Route,
    readiness: Route,
    flowing: Route,
    drained: Route,
}

fn limited<F>(
    admin: &Arc<Admin>,
    timeout: Duration,
    answer: impl Fn(Arc<Admin>, request::Parts) -> F + Clone + Send + 'static,
) -> Route
where
    F: Future<Output = anyhow::Result<Reply>> + Send + 'static,
{
    let admin = Arc::clone(admin);
    ServiceBuilder::new()
        .boxed_clone()
        .load_shed()
        .concurrency_limit(MOST_AT_ONCE)
        .timeout(timeout)
        .service_fn(move |head| answer(Arc::clone(&admin), head))
}

impl Router {
    pub fn new(admin: &Arc<Admin>) -> Self {
        Self {
            metrics: limited(admin, SCRAPE_TIMEOUT, scrape::metrics),
            live: limited(admin, SCRAPE_TIMEOUT, |admin, head| match head.uri.path() {
                "/live.json" => live::overview(admin).left_future(),
                _ => live::timeline(admin, head.uri).right_future(),
            }),
            readiness: limited(admin, READINESS_TIMEOUT, |admin, _| health::readiness(admin)),
            flowing: limited(admin, SCRAPE_TIMEOUT, |admin, _| health::flowing(admin)),
            // Its caller decides how long a drain may take.
            drained: limited(admin, Duration::MAX, health::drained),
        }
    }

    pub async fn route(self, head: request::Parts) -> Reply {
        if !matches!(head.method, Method::GET | Method::HEAD) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served");
        }
        if let Some((content_type, content)) = findings::page::file(head.uri.path()) {
            return reply(StatusCode::OK, content_type, content);
        }
        let (route, on_timeout) = match head.uri.path() {
            "/metrics" => (self.metrics, "the scrape took too long"),
            "/live.json" | "/timeline.json" => (self.live, "the overview took too long"),
            "/readyz" => (self.readiness, "the upstream did not answer in time"),
            "/flowing" => (self.flowing, "looking at the streams took too long"),
            DRAINED => (self.drained, ""),
            "/runbook.json" => {
                let sections = serde_json::json!(crate::runbook::sections());
                return reply(StatusCode::OK, "application/json", sections.to_string());
            }
            "/healthz" => return text(StatusCode::OK, "ok"),
            _ => {
                return text(
                    StatusCode::NOT_FOUND,
                    "try /, /metrics, /healthz, /readyz, /flowing or /drained",
                );
            }
        };
        route.oneshot(head).await.unwrap_or_else(|error| match error {
            _ if error.is::<Elapsed>() => text(StatusCode::SERVICE_UNAVAILABLE, on_timeout),
            _ if error.is::<Overloaded>() => {
                text(StatusCode::SERVICE_UNAVAILABLE, "too many such requests at once")
            }
            _ => text(StatusCode::INTERNAL_SERVER_ERROR, "cannot build the reply"),
        })
    }
}
