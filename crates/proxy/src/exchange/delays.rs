//! Reports how long a reply's pieces waited for us.

use std::rc::Rc;

use crate::runtime::clock;
use crate::tap::Tap;
use base::time::Arrival;

/// Pieces that arrived together are reported together.
pub struct Delays {
    tap: Option<Rc<dyn Tap>>,
    arrival: Arrival,
    pieces: u32,
}

impl Delays {
    pub fn new(tap: Option<Rc<dyn Tap>>) -> Self {
        Self { tap, arrival: Arrival::default(), pieces: 0 }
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
        if let Some(tap) = self.tap.as_ref().filter(|_| pieces > 0) {
            tap.reply_forwarded(self.arrival, clock::now(), pieces);
        }
    }
}
