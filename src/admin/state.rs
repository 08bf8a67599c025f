//! What the admin routes read.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::{Semaphore, watch};

use crate::telemetry::Telemetry;
use base::gauge::Gauge;
use proxy::Stage;
use proxy::runtime::threads;

pub struct Admin {
    /// The calls that wait for a drain, and have asked for connections to be closed.
    pub closers: Gauge,
    pub telemetry: Arc<Telemetry>,
    pub stage: watch::Sender<Stage>,
    /// Where clients connect. `watch` has no such address.
    pub listen: Option<SocketAddr>,
    /// Each has one permit, so that one scrape and one reply for the live page are built at a time.
    pub scrape_turns: Arc<Semaphore>,
    pub page_turns: Arc<Semaphore>,
}

impl Admin {
    /// The check cannot move between threads, as a route must, so it runs as a local task. Dropping the caller cancels it.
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

/// Waits for a turn, and then works in the background. The turn lasts until the work ends, even if the caller has hung up.
pub async fn in_turn<T: Send + 'static>(
    turns: Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let turn = turns.acquire_owned().await?;
    let holding_turn = move || {
        let _turn = turn;
        work()
    };
    in_background(holding_turn).await?
}
