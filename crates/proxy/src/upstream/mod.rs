//! Dials the upstream, pools its connections, and sends it heads.

mod connect;
mod http1;
mod http2;
mod idle;
mod link;
mod target;

pub use connect::Upstream;
pub use link::{Continued, Link, SendError};
pub use target::Target;
