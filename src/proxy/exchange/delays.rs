//! Reports how long a reply's pieces waited for us.

use std::sync::Arc;
use std::time::Duration;

use crate::base::clock::{Arrival, Stamp};
use crate::observe::Recorder;

/// Pieces that arrived together are reported together.
pub struct Delays {
    recorder: Option<Arc<dyn Recorder>>,
    arrival: Arrival,
    pieces: u32,
}

impl Delays {
    pub fn new(recorder: Option<Arc<dyn Recorder>>) -> Self {
        Self { recorder, arrival: Arrival::default(), pieces: 0 }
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
        let Some(recorder) = self.recorder.as_ref().filter(|_| pieces > 0) else { return };
        let (least, width) = (Stamp::now().since(self.arrival.latest), self.arrival.width());
        if width < Duration::from_micros(250) {
            return recorder.forwarded(least, pieces.into());
        }
        // Where in their window they lie is unknown, so they are spread evenly over it.
        for place in 1..=pieces {
            recorder.forwarded(least + width * place / (pieces + 1), 1);
        }
    }
}
