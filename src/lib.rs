//! The internals of the `tokenclock` binary.
//!
//! This API is not public: it may change in any release. What is stable is the command line, the
//! configuration, the metrics and the request log.

pub mod admin;
pub mod bench;
pub mod budget;
pub mod cli;
pub mod clock;
pub mod config;
pub mod demo;
pub mod diagnostics;
pub mod dialect;
pub mod export;
pub mod framing;
pub mod input;
pub mod load;
pub mod meter;
mod names;
pub mod net;
pub mod observe;
pub mod ppl;
pub mod proxy;
pub mod report;
pub mod server;
pub mod simulate;
pub mod threads;
pub mod tokenizer;
pub mod unmeasured;
