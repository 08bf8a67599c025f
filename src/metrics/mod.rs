//! The figures that the process keeps, and how a Prometheus scrape shows them.

pub mod prometheus;
pub mod store;
