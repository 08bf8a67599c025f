//! The measuring side of one exchange: bytes and instants go in, samples and records come out.
//!
//! Nothing here can change traffic. Even a panic stays inside, and so does the time that a large
//! event takes to parse.

mod body;
mod by_key;
mod helper;
mod observer;
mod open;
mod reading;
mod recorder;
mod requests;
mod settings;
mod status;
mod watch;

pub use body::is_grpc;
pub use helper::Helper;
pub use observer::Observer;
pub use recorder::{Description, Origin, Recorder, TraceParent, Tracker};
pub use settings::Settings;
