//! Something for each stretch of a log's time. The stretches grow with the log, so that they stay few.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::merge::Merge;
use record::unix_millis;

const MOST_PERIODS: u64 = 200;

#[derive(Default)]
pub struct Periods<T> {
    /// A period is a second, doubled this many times.
    doublings: u32,
    by_number: BTreeMap<u64, T>,
}

impl<T: Merge> Periods<T> {
    pub fn at(&mut self, time: SystemTime) -> &mut T {
        let second = (unix_millis(time) / 1e3) as u64;
        self.by_number.entry(second >> self.doublings).or_default();
        while self.numbers().is_some_and(|[first, last]| last - first > MOST_PERIODS) {
            self.doublings += 1;
            for (number, half) in std::mem::take(&mut self.by_number) {
                self.by_number.entry(number / 2).or_default().merge_in(half);
            }
        }
        self.by_number.entry(second >> self.doublings).or_default()
    }

    fn numbers(&self) -> Option<[u64; 2]> {
        Some([*self.by_number.keys().next()?, *self.by_number.keys().next_back()?])
    }

    pub fn length_ms(&self) -> u64 {
        1000 << self.doublings
    }

    /// From the first to the last, each with its start in milliseconds since 1970. An empty one is `None`.
    pub fn each(&self) -> impl Iterator<Item = (u64, Option<&T>)> {
        let numbers = self.numbers().into_iter().flat_map(|[first, last]| first..=last);
        numbers.map(|number| (number * self.length_ms(), self.by_number.get(&number)))
    }
}

/// The run of values with the largest sum, and that sum: the maximum-subarray problem. It is empty if none is positive.
pub fn best_run(values: impl Iterator<Item = f64>) -> (f64, std::ops::Range<usize>) {
    let (mut best, mut run) = ((0.0, 0..0), (0.0, 0..0));
    for (position, value) in values.enumerate() {
        run = if run.0 > 0.0 {
            (run.0 + value, run.1.start..position + 1)
        } else {
            (value, position..position + 1)
        };
        if run.0 > best.0 {
            best = run.clone();
        }
    }
    best
}
