//! The constants that both sides of the proxy share.

use base::config::Config;

/// How much one body moves before other tasks get a turn.
pub const TURN_BYTES: usize = crate::net::READ_BYTES;

/// Within the limit on a head's size, its number of fields is limited only loosely.
pub const MOST_HEADERS: usize = 256;

/// What one HTTP/2 stream may send ahead of our reading.
pub const STREAM_WINDOW: u32 = 256 * 1024;

/// Streams that we have reset and still expect frames on. A mass cancel must not end a connection.
pub const RESET_STREAMS: usize = 16_384;

/// The most that hyper buffers. It must hold a whole head.
pub fn hyper_buffer(config: &Config) -> usize {
    config.limits.header_size.bytes().max(64 * 1024)
}

pub fn http2_head(config: &Config) -> u32 {
    config.limits.header_size.bytes().try_into().unwrap_or(u32::MAX)
}
