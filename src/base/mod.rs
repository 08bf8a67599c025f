//! What every other module may use: time, bounds on memory, counts, threads and diagnostics.

pub mod budget;
pub mod clock;
pub mod diagnostics;
pub mod gauge;
mod named_enum;
pub mod threads;

pub(crate) use named_enum::named_enum;
