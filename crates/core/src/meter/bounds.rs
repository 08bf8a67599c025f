//! A figure as the range in which its truth lies, and whether that is narrow enough to publish.

use base::time::{Arrival, Span};
use record::millis;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub low: Span,
    pub high: Span,
}

impl Bounds {
    pub fn exactly(value: Span) -> Self {
        Self { low: value, high: value }
    }

    /// From one arrival to a later one.
    pub fn between(from: Arrival, to: Arrival) -> Self {
        Self { low: to.earliest.after(from.latest), high: to.latest.after(from.earliest) }
    }

    pub fn max(self, other: Self) -> Self {
        Self { low: self.low.max(other.low), high: self.high.max(other.high) }
    }

    pub fn at_most(self, most: Span) -> Self {
        Self { low: self.low.min(most), high: self.high.min(most) }
    }

    pub fn middle(self) -> Span {
        (self.low + self.high) / 2
    }

    pub fn as_millis(self) -> [f64; 2] {
        [millis(self.low), millis(self.high)]
    }
}

/// How wide a figure's bounds may be: a share of it, or a span if that is more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: Span,
    /// Publishes a figure by its stamps even after a late read. `bench` sets this, since leaving out the figures of its
    /// busiest moments would flatter the server.
    pub keeps_late_reads: bool,
}

impl Tolerance {
    /// Whether a figure with these bounds may be published.
    pub fn admits(self, Bounds { low, high }: Bounds) -> bool {
        let width = high - low;
        width <= self.absolute || width.as_secs_f64() <= high.as_secs_f64() * self.relative
    }

    pub fn admits_late(self, bounds: Bounds) -> bool {
        self.keeps_late_reads || self.admits(bounds)
    }

    /// The time from one arrival to a later one, by their stamps, unless that is too uncertain.
    pub fn span(self, from: Arrival, to: Arrival) -> Option<Span> {
        self.admits_late(Bounds::between(from, to)).then(|| to.latest.after(from.latest))
    }
}
