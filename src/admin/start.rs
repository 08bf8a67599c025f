//! The admin thread.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use super::routes::Router;
use super::state::Admin;
use super::{chores, connections};
use proxy::runtime::threads;

/// Serves on a thread of its own, until the process ends.
pub fn start(listener: TcpListener, admin: Arc<Admin>) -> io::Result<()> {
    let serve = move || {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        tokio::task::spawn_local(connections::serve(listener, Router::new(&admin)));
        tokio::task::spawn_local(chores::run(admin));
        Ok(std::future::pending())
    };
    threads::spawn("admin", serve).map(drop)
}
