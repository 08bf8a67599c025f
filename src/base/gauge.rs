//! How many connections and streams are open, against the serving limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub struct Load {
    pub connections: Gauge,
    pub streams: Gauge,
    /// The streams that a drain waits for: all but those that only watch a server's health.
    pub work: Gauge,
    /// HTTP/1 connections whose latest reply did not say that they end.
    pub kept_alive: Gauge,
    /// The replies that are not being read, because their clients are too far behind.
    pub held_back: Gauge,
    pub refused_connections: AtomicU64,
    pub refused_streams: AtomicU64,
}

#[derive(Clone, Default)]
pub struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Counts one more until the returned value is dropped.
    pub fn enter(&self) -> Entered {
        Entered { gauge: self.clone(), others: self.0.fetch_add(1, Relaxed) }
    }
}

pub struct Entered {
    gauge: Gauge,
    /// How many there were before this one.
    pub others: usize,
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.gauge.0.fetch_sub(1, Relaxed);
    }
}
