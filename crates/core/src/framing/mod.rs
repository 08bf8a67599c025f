//! Turns bytes into whole events, wherever the bytes were cut. Knows no meaning and no time.

mod digest;
mod form;
mod grpc;
mod held;
mod inflate;
mod json;
mod key;
mod sse;
mod unescape;

pub use digest::{Block, Setting};
pub(crate) use digest::{Digest, Section, Speaker};
pub use form::{Form, FormFields};
pub use grpc::GrpcMessages;
pub(crate) use held::Held;
pub use inflate::{Encoding, Inflater};
pub(crate) use json::JsonValue;
pub use json::{JsonLimits, JsonValues, Keep};
pub use key::HashKey;
pub(crate) use sse::SseEvent;
pub use sse::SseEvents;

/// Parsing stops for good at the first fault.
pub type Parsed = Result<(), record::Unmeasured>;

pub const BOM: &[u8] = b"\xEF\xBB\xBF";

#[cfg(test)]
mod tests;
