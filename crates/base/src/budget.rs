//! The process-wide bound on bytes that are held for measuring and read-ahead.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Leases grow in steps of this size and the first step is free, so ordinary token events never
/// touch the counter that all workers share.
pub const STEP: usize = 16 * 1024;

#[derive(Debug)]
pub struct Budget {
    limit: usize,
    held: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: AtomicUsize::new(0) })
    }

    pub fn held(&self) -> usize {
        self.held.load(Relaxed)
    }
}

/// A share of the budget, given back on drop.
#[derive(Debug)]
pub struct Lease {
    budget: Arc<Budget>,
    charged: usize,
}

impl Lease {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: Arc::clone(budget), charged: 0 }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Covers `bytes` from now on. Changes nothing and returns false if the budget cannot.
    pub fn cover(&mut self, bytes: usize) -> bool {
        let wanted = bytes / STEP * STEP;
        if wanted > self.charged {
            let grow = |held: usize| {
                held.checked_add(wanted - self.charged).filter(|sum| *sum <= self.budget.limit)
            };
            if self.budget.held.fetch_update(Relaxed, Relaxed, grow).is_err() {
                return false;
            }
        } else if wanted < self.charged {
            self.budget.held.fetch_sub(self.charged - wanted, Relaxed);
        }
        self.charged = wanted;
        true
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.cover(0);
    }
}
