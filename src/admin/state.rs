//! What the admin routes read.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::base::clock::Stamp;
use crate::base::gauge::Gauge;
use crate::base::threads::{self, lock};
use crate::export::{Exporter, History, Overview, Timeline};
use crate::proxy::{Shared, Stage};

pub struct Admin {
    /// As it was at the start.
    pub(super) shared: Arc<Shared>,
    pub reloaded: Mutex<Arc<Shared>>,
    /// The calls that wait for a drain, and have asked for connections to be closed.
    pub(super) closers: Gauge,
    pub(super) exporter: Arc<Exporter>,
    pub(super) stage: watch::Sender<Stage>,
    /// Where clients connect.
    pub(super) listen: SocketAddr,
    pub(super) history: Mutex<History>,
}

impl Admin {
    pub fn new(
        shared: &Arc<Shared>,
        exporter: &Arc<Exporter>,
        stage: watch::Sender<Stage>,
        listen: SocketAddr,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::clone(shared),
            reloaded: Mutex::new(Arc::clone(shared)),
            closers: Gauge::default(),
            exporter: Arc::clone(exporter),
            stage,
            listen,
            history: Mutex::default(),
        })
    }

    /// Connections stay on their thread, and so the check gets a task that ends with its caller's.
    pub async fn check_upstreams(self: Arc<Self>) -> Result<(), String> {
        let mut check = tokio::task::JoinSet::new();
        let shared = Arc::clone(&lock(&self.reloaded));
        check.spawn_local(async move { shared.check_upstreams().await });
        check.join_all().await.into_iter().collect()
    }

    pub fn timeline(&self, seen: u64) -> Timeline {
        Timeline::after(seen, &self.exporter, Stamp::now())
    }

    pub fn overview(&self) -> Overview {
        lock(&self.history).overview(&self.exporter, Stamp::now())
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
