//! Serves a client's connection, from its first byte to its close.

mod greeting;
mod http1;
mod http2;
mod parser;
mod presence;

pub use greeting::serve;
