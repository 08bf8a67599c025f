//! Spans and metrics over OTLP, from a thread of their own. A receiver can cost us data, never traffic.

mod attributes;
mod delivery;
mod metrics;
mod pipeline;
mod settings;
mod span;
mod transport;

pub use delivery::Fate;
pub use pipeline::Otlp;
pub use settings::Signal;
pub use span::SpanContext;
