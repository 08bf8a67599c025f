//! The figures that the process keeps: histograms by label set, and the requests in flight.

pub mod histogram;
pub mod labels;
pub mod open_requests;
pub mod series;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic elsewhere must not stop the metrics: at worst, one sample is half recorded.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
