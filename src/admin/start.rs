//! The admin thread.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use tokio::sync::{Semaphore, watch};

use super::routes::Router;
use super::state::Admin;
use super::{chores, connections};
use crate::telemetry::Telemetry;
use proxy::{Stage, runtime::threads};

/// Serves on a thread of its own, until the process ends.
pub fn start(
    listener: TcpListener,
    telemetry: &Arc<Telemetry>,
    stage: watch::Sender<Stage>,
    listen: Option<SocketAddr>,
) -> io::Result<()> {
    let admin = Arc::new(Admin {
        closers: Default::default(),
        telemetry: Arc::clone(telemetry),
        stage,
        listen,
        scrape_turns: Arc::new(Semaphore::new(1)),
        page_turns: Arc::new(Semaphore::new(1)),
    });
    let serve = move || {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        tokio::task::spawn_local(connections::serve(listener, Router::new(&admin)));
        tokio::task::spawn_local(chores::run(admin));
        Ok(std::future::pending())
    };
    threads::spawn("admin", serve).map(drop)
}
