//! Follows HTTP/1 exchanges in copies of packets, and lends their bytes to the same observer that the proxy uses.
//! It sends nothing, and keeps no packet for longer than it takes to put it in order.
//!
//! 1. A [`LiveCapture`] or [`read_file`] gives [`Captured`] items: TCP `segment`s with their kernel stamps, and notice of
//!    what the capture itself lost. An [`InOrder`] queue sorts them by time.
//! 2. The [`Watcher`] finds each segment's `connection`. Each direction has a `stream`, which drops repeated bytes and
//!    fills or reports holes.
//! 3. A segment is stamped when it leaves the server, which is later than the server's write if the client is slow.
//!    `sender` works out from the acknowledgements whether that can have happened.
//! 4. The `conversation` cuts the bytes into HTTP `message`s, and calls the observer. After a hole it cannot read on, so
//!    it counts what it misses and starts again at the connection's next request.
//!
//! Only the two sources do I/O. Everything after them is told the time, so a file gives the same records on every run.

mod connection;
mod conversation;
mod file;
mod in_order;
#[cfg_attr(not(target_os = "linux"), path = "live_elsewhere.rs")]
mod live;
mod message;
mod ports;
mod segment;
mod sender;
mod shared;
mod stream;
mod watcher;

pub use file::{FileSummary, read_file};
pub use in_order::InOrder;
pub use live::LiveCapture;
pub use ports::{PortRange, Ports};
pub use segment::{Captured, Segment};
pub use shared::{MemoryShares, Seen};
pub use watcher::Watcher;
