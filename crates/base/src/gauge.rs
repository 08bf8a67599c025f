//! A count of things that are open, which each lowers when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Default)]
pub struct Gauge(Arc<AtomicUsize>);

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Counts one more until the returned value is dropped.
    pub fn enter(&self) -> Entered {
        Entered { gauge: self.clone(), others: self.0.fetch_add(1, Relaxed) }
    }
}

pub struct Entered {
    gauge: Gauge,
    /// How many there were before this one.
    pub others: usize,
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.gauge.0.fetch_sub(1, Relaxed);
    }
}
