//! Instants on the monotonic clock. Nothing here reads that clock: whoever has one passes the time in.

use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

pub use super::span::Span;

/// An instant, in nanoseconds since this process first read the clock.
/// It holds one more than that, so that the many optional ones of each stream take no extra room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(NonZeroU64);

impl Default for Stamp {
    fn default() -> Self {
        Self::from_nanos(0)
    }
}

impl std::fmt::Debug for Stamp {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Stamp({})", self.as_nanos())
    }
}

impl Stamp {
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(nanos))
    }

    pub const fn as_nanos(self) -> u64 {
        self.0.get() - 1
    }

    pub fn as_millis(self) -> f64 {
        self.as_nanos().cast_signed() as f64 / 1e6
    }

    /// The time from `earlier` to this instant, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.after(earlier).as_nanos())
    }

    /// The same, for the arithmetic that each chunk goes through.
    pub fn after(self, earlier: Self) -> Span {
        Span::from_nanos(self.0.get().saturating_sub(earlier.0.get()))
    }
}

impl<T: Into<Span>> Add<T> for Stamp {
    type Output = Self;

    fn add(self, span: T) -> Self {
        Self(self.0.saturating_add(span.into().as_nanos()))
    }
}

impl<T: Into<Span>> Sub<T> for Stamp {
    type Output = Self;

    fn sub(self, span: T) -> Self {
        Self::from_nanos(self.as_nanos().saturating_sub(span.into().as_nanos()))
    }
}

/// The window in which some bytes arrived. It is a point unless they waited unread behind others.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Arrival {
    pub earliest: Stamp,
    pub latest: Stamp,
}

impl Arrival {
    pub fn width(self) -> Span {
        self.latest.after(self.earliest)
    }
}

impl From<Stamp> for Arrival {
    fn from(at: Stamp) -> Self {
        Self { earliest: at, latest: at }
    }
}

/// The present, on the clock of the stamps and on the wall clock. For a capture file, both are the file's.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub now: Stamp,
    pub wall: SystemTime,
}

impl Moment {
    /// Where an instant lies on the wall clock.
    pub fn wall_time(self, at: Stamp) -> SystemTime {
        self.wall + at.since(self.now) - self.now.since(at)
    }

    pub fn moved_to(self, now: Stamp) -> Self {
        Self { now, wall: self.wall_time(now) }
    }
}
