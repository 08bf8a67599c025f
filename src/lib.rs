//! The internals of the `tokenclock` binary.
//!
//! This API is not public: it may change in any release. What is stable is the command line, the
//! configuration, the metrics and the request log.

pub mod admin;
pub mod base;
pub mod cli;
pub mod config;
pub mod dialect;
pub mod engine;
pub mod findings;
pub mod framing;
pub mod meter;
pub mod metrics;
pub mod net;
pub mod observe;
pub mod page;
pub mod pipeline;
pub mod proxy;
pub mod record;
pub mod server;
pub mod sinks;
pub mod telemetry;
pub mod tokenizer;
pub mod tools;
