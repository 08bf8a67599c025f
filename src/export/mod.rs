//! Prometheus metrics, OpenTelemetry and the request log. Knows no wire format but its own.

mod explaining;
mod exporter;
mod feed;
mod otlp;
mod overview;
mod prometheus;
mod publish;
mod recent;
mod request_log;
mod slowest;
mod start;
mod store;
mod timeline;
mod tracker;

pub use exporter::Exporter;
pub use overview::{History, Overview};
pub use request_log::RequestLog;
pub use timeline::Timeline;
pub use tracker::WorkerExporter;

pub use self::prometheus::{Format, gather};
pub use otlp::Otlp;
