//! What the admin routes read.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::base::clock::Stamp;
use crate::base::threads::{self, lock};
use crate::export::{Exporter, History, Overview};
use crate::proxy::{Shared, Stage};

pub struct Admin {
    pub(super) shared: Arc<Shared>,
    pub(super) exporter: Arc<Exporter>,
    pub(super) stage: watch::Receiver<Stage>,
    pub(super) history: Mutex<History>,
}

impl Admin {
    pub fn new(
        shared: &Arc<Shared>,
        exporter: &Arc<Exporter>,
        stage: watch::Receiver<Stage>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::clone(shared),
            exporter: Arc::clone(exporter),
            stage,
            history: Mutex::default(),
        })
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
