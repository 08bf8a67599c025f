//! What the admin routes read.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::base::clock::Stamp;
use crate::base::threads::{self, lock};
use crate::export::{Exporter, History, Overview, Timeline};
use crate::proxy::{Shared, Stage};

pub struct Admin {
    pub(super) shared: Arc<Shared>,
    pub(super) exporter: Arc<Exporter>,
    pub(super) stage: watch::Receiver<Stage>,
    /// Where clients connect.
    pub(super) listen: SocketAddr,
    pub(super) history: Mutex<History>,
}

impl Admin {
    pub fn new(
        shared: &Arc<Shared>,
        exporter: &Arc<Exporter>,
        stage: watch::Receiver<Stage>,
        listen: SocketAddr,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::clone(shared),
            exporter: Arc::clone(exporter),
            stage,
            listen,
            history: Mutex::default(),
        })
    }

    /// Connections stay on their thread, and so the check gets a task that ends with its caller's.
    pub async fn check_upstreams(self: Arc<Self>) -> Result<(), String> {
        let mut check = tokio::task::JoinSet::new();
        check.spawn_local(async move { self.shared.check_upstreams().await });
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
