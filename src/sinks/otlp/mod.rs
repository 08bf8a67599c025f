//! Spans, metrics and logs over OTLP, each from a thread of its own. A receiver can cost us data, never traffic.

mod attributes;
mod delivery;
mod logs;
mod metrics;
mod sending;
mod settings;
mod span;
mod transport;

pub use sending::{Otlp, Queue, SpanQueue};
