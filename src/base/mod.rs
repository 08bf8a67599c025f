//! What every other module may use: time, bounds on memory, counts, threads and diagnostics.

pub mod budget;
pub mod clock;
pub mod diagnostics;
pub mod files;
pub mod gauge;
pub mod latch;
pub mod memory;
mod named_enum;
pub mod ranking;
mod span;
pub mod threads;
pub mod wakeups;

pub(crate) use named_enum::named_enum;
