//! The `tokenclock` binary: its command line, and all that joins the other crates into a running process.
//!
//! `cli` parses the command. For `serve`, `server` starts the forwarding threads, each with a `tap` into the measuring
//! core. `driver` runs the core's pipeline on a thread of its own, into the `sinks`: the `metrics`, the request log,
//! OTLP and the live page. `admin` serves those through `telemetry`. `watch` feeds the same pipeline from
//! captured packets. The other commands are in `tools`.
//!
//! This API is not public: it may change in any release. What is stable is the command line, the
//! configuration, the metrics and the request log.

mod admin;
mod cli;
mod driver;
mod files;
mod metrics;
mod runbook;
mod server;
mod session_key;
mod sinks;
mod source;
mod tap;
mod telemetry;
mod tokenizer;
mod tools;
mod watch;

pub use cli::main;

/// What the tests and benchmarks reach for, beside the binary itself.
pub mod for_tests {
    pub use crate::metrics::prometheus::Format;
    pub use crate::tap::Tap;
    pub use crate::tools::{plan, ppl};
}
