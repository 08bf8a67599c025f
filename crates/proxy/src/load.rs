//! How many connections and streams are open, against the serving limits.

use std::sync::atomic::AtomicU64;

use base::gauge::Gauge;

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
