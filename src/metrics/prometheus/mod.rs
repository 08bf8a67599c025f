//! A scrape: which families there are, and the three formats in which they are written.

mod families;
mod family;
mod format;
mod own;
mod process;
mod protobuf;
mod text;

pub use families::gather;
pub use family::{Family, FamilyType, Value};
pub use format::Format;
pub use own::Health;
