//! What the admin routes read.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::watch;

use crate::telemetry::Telemetry;
use base::gauge::Gauge;
use proxy::Stage;
use proxy::runtime::threads;

pub struct Admin {
    /// The calls that wait for a drain, and have asked for connections to be closed.
    pub(super) closers: Gauge,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) stage: watch::Sender<Stage>,
    /// Where clients connect. `watch` has no such address.
    pub(super) listen: Option<SocketAddr>,
}

impl Admin {
    pub fn new(
        telemetry: &Arc<Telemetry>,
        stage: watch::Sender<Stage>,
        listen: Option<SocketAddr>,
    ) -> Arc<Self> {
        Arc::new(Self {
            closers: Gauge::default(),
            telemetry: Arc::clone(telemetry),
            stage,
            listen,
        })
    }

    /// Connections stay on their thread, and so the check gets a task that ends with its caller's.
    pub async fn check_upstreams(self: Arc<Self>) -> Result<(), String> {
        // `watch` sends nothing to the server.
        let Some(shared) = self.telemetry.source.proxy().map(|it| it.get()) else { return Ok(()) };
        let mut check = tokio::task::JoinSet::new();
        check.spawn_local(async move { shared.check_upstreams().await });
        check.join_all().await.into_iter().collect()
    }
}

/// Work that grows with the series runs at low priority, and leaves this thread free for probes.
pub fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    tokio::task::spawn_blocking(|| {
        threads::yield_to_traffic();
        work()
    })
}
