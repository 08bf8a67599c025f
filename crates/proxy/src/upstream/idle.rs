//! HTTP/1 connections to the upstream that wait for their next request.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use super::target::Target;
use crate::net::Connection;
use crate::runtime::clock;
use base::time::Stamp;

const MOST_IDLE: usize = 256;
/// llama.cpp closes just after each stream although it advertises keep-alive, so a connection that
/// carried one rests until such a close would have shown.
const REST_AFTER_STREAM: Duration = Duration::from_millis(100);

struct Idle {
    connection: Connection,
    usable_from: Stamp,
    expires: Stamp,
}

pub struct IdleConnections {
    target: Arc<Target>,
    /// Oldest first.
    idle: RefCell<VecDeque<Idle>>,
    is_reaping: Cell<bool>,
}

impl IdleConnections {
    pub fn new(target: &Arc<Target>) -> Rc<Self> {
        let target = Arc::clone(target);
        Rc::new(Self { target, idle: RefCell::default(), is_reaping: Cell::new(false) })
    }

    pub fn take(&self) -> Option<Connection> {
        let mut idle = self.idle.borrow_mut();
        while !idle.is_empty() {
            let now = clock::now();
            let newest = idle.iter().rposition(|idle| idle.usable_from <= now)?;
            let Idle { connection, expires, .. } = idle.remove(newest)?;
            if now < expires
                && self.target.may_reuse(connection.opened(), now)
                && connection.is_quiet()
            {
                return Some(connection);
            }
        }
        None
    }

    pub fn keep(self: &Rc<Self>, connection: Connection, carried_stream: bool) {
        let rest = if carried_stream { REST_AFTER_STREAM } else { Duration::ZERO };
        let now = clock::now();
        if !self.target.may_reuse(connection.opened(), now + rest) {
            return;
        }
        let mut idle = self.idle.borrow_mut();
        if idle.len() >= MOST_IDLE {
            idle.pop_front();
        }
        let expires = now + self.target.config.timeouts.upstream_idle.0;
        idle.push_back(Idle { connection, usable_from: now + rest, expires });
        if !self.is_reaping.replace(true) {
            tokio::task::spawn_local(Self::reap(Rc::downgrade(self), expires));
        }
    }

    async fn reap(pool: Weak<Self>, mut next: Stamp) {
        loop {
            tokio::time::sleep_until(clock::deadline(next)).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut idle = pool.idle.borrow_mut();
            idle.retain(|idle| idle.expires > next);
            match idle.front() {
                Some(oldest) => next = oldest.expires,
                None => return pool.is_reaping.set(false),
            }
        }
    }
}
