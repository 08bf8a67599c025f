//! What the process's threads run on: the clock, their runtimes and priorities, the allocator, and standard error.

pub mod clock;
pub mod diagnostics;
pub(crate) mod latch;
pub mod memory;
pub mod threads;
pub mod wakeups;
