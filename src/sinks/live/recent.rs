//! The requests that ended last, for the live page's timeline.

use std::collections::VecDeque;
use std::sync::Arc;

use super::slowest::KEPT;
use crate::base::clock::Stamp;
use crate::record::Lane;

const MOST_LANES: usize = 5000;

#[derive(Default)]
pub struct Recent {
    lanes: VecDeque<(Stamp, Arc<Lane>)>,
    /// How many there have ever been.
    pub count: u64,
}

impl Recent {
    pub fn add(&mut self, lane: Lane, now: Stamp) {
        self.count += 1;
        self.lanes.push_back((now, Arc::new(lane)));
        while self.lanes.len() > MOST_LANES
            || self.lanes.front().is_some_and(|(at, _)| now.since(*at) > KEPT)
        {
            self.lanes.pop_front();
        }
    }

    /// Those that are still kept, of all but the first `seen`.
    pub fn after(&self, seen: u64) -> Vec<Arc<Lane>> {
        let new = self.count.saturating_sub(seen).min(self.lanes.len() as u64) as usize;
        self.lanes.range(self.lanes.len() - new..).map(|(_, lane)| Arc::clone(lane)).collect()
    }
}
