//! A body on its way through: where it comes from, where it goes, and the queue between.

mod chunks;
mod http1;
mod http2_sink;
mod http2_source;
mod outflow;
mod piece;
mod queue;
mod sink;

pub use chunks::ChunkTracker;
pub use http1::{Framing, Http1Body};
pub use http2_sink::{Http2Sink, Tracked};
pub use http2_source::{Http2Body, reset_code};
pub use outflow::Outflow;
pub use piece::{Piece, Progress, Tail, Trailers};
pub use sink::Sink;
