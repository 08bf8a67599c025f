//! A figure as the range in which its truth lies, and whether that is narrow enough to publish.

use std::time::Duration;

use crate::record::millis;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub low: Duration,
    pub high: Duration,
}

impl Bounds {
    pub fn exactly(value: Duration) -> Self {
        Self { low: value, high: value }
    }

    pub fn as_millis(self) -> [f64; 2] {
        [millis(self.low), millis(self.high)]
    }
}

/// How wide a figure's bounds may be: a share of it, or a span if that is more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: Duration,
}

impl Tolerance {
    /// The figure to publish, unless it has to be withheld. It is the end that flatters nobody.
    pub fn admit(self, Bounds { low, high }: Bounds) -> Option<Duration> {
        let width = high.saturating_sub(low);
        let is_narrow =
            width <= self.absolute || width.as_secs_f64() <= high.as_secs_f64() * self.relative;
        is_narrow.then_some(high)
    }
}
