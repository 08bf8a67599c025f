//! The admin thread.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use super::routes::Router;
use super::state::Admin;
use super::{chores, connections};
use crate::base::threads;

/// Serves on a thread of its own, until the sender of the admin's `stage` is dropped.
pub fn start(listener: TcpListener, admin: Arc<Admin>) -> io::Result<()> {
    let serve = move || {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let mut stage = admin.stage.clone();
        tokio::task::spawn_local(connections::serve(listener, Router::new(&admin)));
        tokio::task::spawn_local(chores::run(admin));
        Ok(async move { while stage.changed().await.is_ok() {} })
    };
    threads::spawn("admin", serve).map(drop)
}
