//! The figures that the process keeps: histograms by label set, and the requests in flight.

pub mod histogram;
pub mod labels;
pub mod open_requests;
pub mod routes;
pub mod series;
