//! Turns bytes into whole events, wherever the bytes were cut. Knows no meaning and no time.

mod digest;
mod form;
mod grpc;
mod held;
mod inflate;
mod json;
mod sse;
mod unescape;

pub use digest::{Block, Digest, Section, Setting, Speaker};
pub use form::{Form, FormFields};
pub use grpc::GrpcMessages;
pub use held::Held;
pub use inflate::{Encoding, Inflater};
pub use json::{JsonLimits, JsonValue, JsonValues, Keep, Shape};
pub use sse::{SseEvent, SseEvents};

/// Parsing stops for good at the first fault.
pub type Parsed = Result<(), record::Unmeasured>;

pub const BOM: &[u8] = b"\xEF\xBB\xBF";

#[cfg(test)]
mod tests;
