//! The real binary over real loopback sockets. Tests wait for events, and assert no speed.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod admin;
mod bench;
mod bounds;
mod breaks;
mod caveats;
mod chunks;
mod cli;
mod files;
mod findings;
mod fleets;
mod frames;
mod http1;
mod http2;
mod import;
mod incident;
#[cfg(target_os = "linux")]
mod late;
mod load;
mod metrics;
mod outages;
mod packets;
mod pooling;
mod relay;
mod reload;
mod report;
mod rollout;
mod simulator;
mod soak;
#[path = "../support/mod.rs"]
mod support;
mod tls;
mod tokenizers;
mod watch;
mod watch_causes;
