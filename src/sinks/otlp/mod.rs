//! Spans and metrics over OTLP, from a thread of their own. A receiver can cost us data, never traffic.

mod attributes;
mod delivery;
mod metrics;
mod sending;
mod settings;
mod span;
mod transport;

pub use sending::{Otlp, SpanQueue};
