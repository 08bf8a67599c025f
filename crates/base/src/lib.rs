//! The few types that every other crate of tokenclock shares: instants, the memory budget, outcomes and the settings.
//!
//! They are here so that the proxy and the measuring core can exchange them without knowing each other. The proxy
//! stamps bytes with a [`time::Arrival`] and ends an exchange with an [`Outcome`], and both read a [`config::Config`].

pub mod budget;
pub mod cautions;
pub mod config;
pub mod gauge;
mod generations;
pub mod media;
mod named_enum;
mod outcome;
mod prefetch;
pub mod ranking;
mod span;
pub mod time;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use generations::Generations;
pub use outcome::Outcome;
pub use prefetch::prefetch;

/// A panic elsewhere must not stop the measuring: at worst, one sample is half recorded.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For the commands that carry no traffic of others, and so may wait. Like `eprintln!`, which would
/// panic if standard error is a pipe whose reader has left.
#[macro_export]
macro_rules! tell {
    ($($words:tt)*) => {{
        use std::io::Write;
        _ = writeln!(std::io::stderr(), $($words)*);
    }};
}
