//! Adds up the parts of a summary, so that two summaries make that of all their records.

use std::collections::BTreeMap;

use record::{ByCause, Ledger};

pub trait Merge: Default {
    fn merge_in(&mut self, other: Self);
}

impl Merge for u64 {
    fn merge_in(&mut self, other: Self) {
        *self = self.saturating_add(other);
    }
}

impl Merge for f64 {
    fn merge_in(&mut self, other: Self) {
        *self += other;
    }
}

impl Merge for Ledger {
    fn merge_in(&mut self, other: Self) {
        self.add(&other);
    }
}

impl Merge for ByCause {
    fn merge_in(&mut self, other: Self) {
        self.add(other);
    }
}

/// `None` means that no record has said, which is not the same as zero.
impl<T: Merge> Merge for Option<T> {
    fn merge_in(&mut self, other: Self) {
        other.into_iter().for_each(|other| self.get_or_insert_default().merge_in(other));
    }
}

impl<K: Ord, V: Merge> Merge for BTreeMap<K, V> {
    fn merge_in(&mut self, other: Self) {
        other.into_iter().for_each(|(key, value)| self.entry(key).or_default().merge_in(value));
    }
}
