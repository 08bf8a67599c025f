//! Cuts an engine's time into rounds: the spans in which each running stream gets one chunk.
//!
//! A round is one step, unless the server sends only every so many tokens.

use std::collections::VecDeque;

/// Chunks closer than this left the server together.
pub const TOGETHER_MS: f64 = 0.7;

#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub number: u64,
    pub from: f64,
    /// When the first chunk came of those that end it, and when the last.
    pub to: f64,
    pub burst_end: f64,
    /// More than one if a stream then got several rounds' output at once.
    pub laps: f64,
    /// No stream ran through all of it.
    pub is_partial: bool,
    /// We read too late to know when it ended.
    pub is_late: bool,
}

impl Round {
    pub fn length(&self) -> f64 {
        self.to - self.from
    }
}

/// A round's usual length: it follows the shorter ones quickly, and the longer ones slowly.
#[derive(Clone, Copy, Default)]
pub struct UsualLength(pub Option<f64>);

impl UsualLength {
    pub fn note(&mut self, length: f64) {
        let pace = self.0.unwrap_or(length);
        self.0 =
            Some(length.clamp(pace * if length * 8.0 < pace { 0.5 } else { 0.9 }, pace * 1.04));
    }

    /// How long a pause may be inside one burst of chunks.
    pub fn slack(self) -> f64 {
        self.0.map_or(2.0, |pace| (pace / 7.0).clamp(1.0, 6.0))
    }
}

#[derive(Default)]
pub struct Rounds {
    /// Those that the accountant has yet to book.
    pub closed: VecDeque<Round>,
    pub count: u64,
    pub pace: UsualLength,
    /// When the open round began, and the end of the burst of chunks that began it.
    start: f64,
    burst_end: f64,
}

impl Rounds {
    /// The first round begins no earlier than this.
    pub fn begin_by(&mut self, at: f64) {
        if self.count == 0 {
            (self.start, self.burst_end) = (at, at);
        }
    }

    /// `previous` is when its stream had a chunk before. `laps` is its size over a usual chunk's.
    pub fn chunk(&mut self, at: f64, previous: Option<f64>, laps: f64, doubt: f64) {
        match previous.filter(|previous| *previous >= self.start) {
            Some(previous) if at - previous < TOGETHER_MS => {
                if let Some(last) = self
                    .closed
                    .back_mut()
                    .filter(|last| last.to == previous || at - last.to < TOGETHER_MS)
                {
                    last.laps += 1.0;
                }
            }
            Some(previous) => {
                self.close_partial(previous);
                self.pace.note((at - self.start) / laps);
                let is_late = doubt > self.pace.0.unwrap_or(0.0) / 2.0;
                self.close(at, laps, false, is_late);
            }
            None if at - self.burst_end < self.pace.slack() => {
                self.burst_end = at;
                if let Some(last) = self.closed.back_mut() {
                    last.burst_end = at;
                }
            }
            None => {}
        }
    }

    /// A stream had a chunk at this instant, outside the burst that began the open round.
    pub fn close_partial(&mut self, at: f64) {
        if at > self.burst_end + self.pace.0.map_or(0.0, |pace| (pace / 2.0).min(20.0)) {
            self.close(at, 1.0, true, false);
        }
    }

    fn close(&mut self, to: f64, laps: f64, is_partial: bool, is_late: bool) {
        self.count += 1;
        let number = self.count;
        let from = self.start;
        self.closed.push_back(Round { number, from, to, burst_end: to, laps, is_partial, is_late });
        (self.start, self.burst_end) = (to, to);
    }
}
