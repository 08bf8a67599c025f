//! Sorts what was captured by its stamps. Several cores stamp packets, so a capture has them only roughly in order.

use std::collections::VecDeque;

use crate::segment::Captured;
use base::time::Stamp;

pub struct InOrder {
    waiting: VecDeque<Captured>,
    bytes: usize,
    most_bytes: usize,
}

impl InOrder {
    pub fn new(most_bytes: usize) -> Self {
        Self { waiting: VecDeque::new(), bytes: 0, most_bytes }
    }

    pub fn add(&mut self, mut batch: Vec<Captured>) {
        batch.sort_by_key(Captured::at);
        for item in batch {
            self.bytes += item.size();
            let is_latest = self.waiting.back().is_none_or(|last| last.at() <= item.at());
            match is_latest {
                true => self.waiting.push_back(item),
                false => {
                    let place = self.waiting.partition_point(|it| it.at() <= item.at());
                    self.waiting.insert(place, item);
                }
            }
        }
    }

    /// The earliest item, if it came by that instant or if too many are waiting.
    pub fn next(&mut self, until: Stamp) -> Option<Captured> {
        let is_full = self.bytes > self.most_bytes;
        let item = self.waiting.pop_front_if(|item| is_full || item.at() <= until)?;
        self.bytes -= item.size();
        Some(item)
    }
}
