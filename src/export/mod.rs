//! Prometheus metrics and the request log. Knows no wire format but its own.

mod exporter;
mod overview;
mod prometheus;
mod request_log;
mod slowest;
mod store;
mod tracker;

pub use exporter::Exporter;
pub use overview::{History, Overview};
pub use request_log::RequestLog;
pub use tracker::WorkerExporter;

pub use self::prometheus::{Format, gather};
