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
pub(crate) use http1::{Framing, Http1Body};
pub(crate) use http2_sink::{Http2Sink, Tracked};
pub(crate) use http2_source::{Http2Body, reset_code};
pub(crate) use outflow::Outflow;
pub(crate) use piece::{Piece, Tail};
pub use piece::{Progress, Trailers};
pub use sink::Sink;
