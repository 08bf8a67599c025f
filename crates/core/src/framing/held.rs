//! Bytes that wait for the rest of their event.

use std::sync::Arc;

use base::budget::{Budget, Lease, STEP};
use record::Unmeasured;

/// A byte buffer with a size limit, charged to the budget.
#[derive(Debug)]
pub struct Held {
    bytes: Vec<u8>,
    limit: usize,
    lease: Lease,
}

impl Held {
    pub fn new(limit: usize, budget: &Arc<Budget>) -> Self {
        Self { bytes: Vec::new(), limit, lease: Lease::new(budget) }
    }

    pub fn extend(&mut self, more: &[u8]) -> Result<(), Unmeasured> {
        let length = self.bytes.len() + more.len();
        self.admit(length)?;
        if !self.lease.cover(length) {
            return Err(Unmeasured::MemoryBudget);
        }
        self.bytes.extend_from_slice(more);
        Ok(())
    }

    /// Applies the size limit to bytes that need no buffering, so that it does not depend on
    /// where a body was cut.
    pub fn admit(&self, length: usize) -> Result<(), Unmeasured> {
        if length > self.limit { Err(Unmeasured::EventTooLarge) } else { Ok(()) }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        self.lease.budget()
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        if self.bytes.capacity() >= STEP {
            self.bytes = Vec::new();
            self.lease.cover(0);
        }
    }

    /// Moves the bytes and their charge out, leaving an empty buffer with the same limit.
    pub fn take(&mut self) -> Self {
        let empty = Self::new(self.limit, self.lease.budget());
        std::mem::replace(self, empty)
    }
}

impl std::ops::Deref for Held {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_share_one_budget_and_give_it_back() {
        let budget = Budget::new(4 * STEP);
        let (mut first, mut second) = (Held::new(1 << 20, &budget), Held::new(1 << 20, &budget));
        first.extend(&[0; 3 * STEP]).unwrap();
        assert_eq!(second.extend(&[0; 2 * STEP]), Err(Unmeasured::MemoryBudget));
        first.clear();
        second.extend(&[0; 2 * STEP]).unwrap();
        assert_eq!(budget.held(), 2 * STEP);
        drop(second);
        assert_eq!(budget.held(), 0);
    }

    #[test]
    fn small_buffers_work_when_the_budget_is_spent() {
        assert_eq!(Held::new(1 << 20, &Budget::new(0)).extend(&[0; 500]), Ok(()));
    }
}
