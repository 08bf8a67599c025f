//! The measuring side of one exchange: bytes and instants go in, and the pipeline's events come out.
//!
//! There are three layers. The [`Observer`] is what the proxy calls: it holds bytes back from parsing until
//! they have been forwarded, and moves heavy parsing to another thread. The `Exchange` contains panics,
//! follows the statuses, and takes both bodies through their framing and their dialect.
//! `Requests` finds whose each fact is, and gives it to that request's meter.
//!
//! Nothing here can change traffic.

mod body;
mod by_key;
mod exchange;
mod helper;
mod observer;
mod request;
mod requests;
mod settings;
mod status;
mod unread;

pub use helper::Helper;
pub use observer::Observer;
pub use settings::Settings;
