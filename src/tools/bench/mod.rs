//! The load generator. It sends through the proxy's own upstream path and measures with the
//! proxy's own framing, dialects and meter, so every figure has one definition.

mod collector;
mod command;
mod dataset;
mod job;
mod legacy;
mod level;
mod options;
mod replay;
mod request;
mod results;
mod schedule;
mod search;
mod sender;
mod sweep;
mod verdict;
mod workload;

pub use command::run;
pub use options::Options;
pub use request::{Generation, Protocol};
pub use verdict::ENDLESS_GROWTH;
