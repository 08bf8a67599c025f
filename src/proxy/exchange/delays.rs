//! Reports how long a reply's pieces waited for us.

use std::sync::Arc;

use crate::base::clock::{Arrival, Stamp};
use crate::pipeline::{Event, Feed};

/// Pieces that arrived together are reported together.
pub struct Delays {
    feed: Option<Arc<Feed>>,
    arrival: Arrival,
    pieces: u32,
}

impl Delays {
    pub fn new(feed: Option<Arc<Feed>>) -> Self {
        Self { feed, arrival: Arrival::default(), pieces: 0 }
    }

    pub fn handed_over(&mut self, arrival: Arrival) {
        if arrival != self.arrival {
            self.report();
            self.arrival = arrival;
        }
        self.pieces += 1;
    }

    pub fn report(&mut self) {
        let pieces = std::mem::take(&mut self.pieces);
        if let Some(feed) = self.feed.as_ref().filter(|_| pieces > 0) {
            feed.offer(Event::ReplyForwarded { arrival: self.arrival, at: Stamp::now(), pieces });
        }
    }
}
