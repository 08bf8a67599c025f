//! The engine's recent typical gap, in which every threshold is measured.

use std::collections::VecDeque;
use std::time::Duration;

use crate::base::clock::Stamp;

/// Shorter gaps lie between events of one step.
pub const LEAST_STEP: Duration = Duration::from_millis(1);

const KEPT: usize = 256;
const ENOUGH: usize = 4;

#[derive(Default)]
pub struct Pace {
    /// About one for each step, so that a crowd of streams does not shorten the memory.
    gaps: VecDeque<Duration>,
    last_sampled: Stamp,
    samples_since_update: usize,
    typical: Option<Duration>,
}

impl Pace {
    pub fn typical(&self) -> Option<Duration> {
        self.typical
    }

    pub fn note(&mut self, gap: Duration, at: Stamp) {
        if gap < LEAST_STEP || at.since(self.last_sampled) < gap / 2 {
            return;
        }
        self.last_sampled = at;
        self.gaps.push_back(gap);
        self.gaps.drain(..self.gaps.len().saturating_sub(KEPT));
        self.samples_since_update += 1;
        if self.gaps.len() >= ENOUGH && self.samples_since_update * 16 >= self.gaps.len() {
            // Somewhat below the median, since on a busy engine many steps hold a prefill.
            let mut gaps = Vec::from(self.gaps.clone());
            self.typical = Some(*gaps.select_nth_unstable(self.gaps.len() * 2 / 5).1);
            self.samples_since_update = 0;
        }
    }
}
