//! Reads the monotonic clock, and converts the kernel's receive times to it.

use std::cell::RefCell;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use base::time::{Moment, Stamp};

/// Our zero on the monotonic clock: in nanoseconds, and as an `Instant` for the runtime's timers. The `Instant` is read
/// second, so no timer fires early.
static EPOCH: LazyLock<(i64, Instant)> = LazyLock::new(|| (nanos_on(MONOTONIC), Instant::now()));
const MONOTONIC: ClockId = ClockId::Monotonic;

/// Each chunk reads both clocks, and this takes a quarter of what the standard library's arithmetic does.
#[inline]
fn nanos_on(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec)
}

#[inline]
pub fn now() -> Stamp {
    let epoch = EPOCH.0;
    Stamp::from_nanos((nanos_on(MONOTONIC) - epoch).cast_unsigned())
}

/// Where an instant lies on the wall clock as that clock now stands.
pub fn wall_time(at: Stamp) -> SystemTime {
    UNIX_EPOCH + Duration::from_nanos(at.as_nanos().saturating_add_signed(sample_offset()))
}

pub fn moment() -> Moment {
    let now = now();
    Moment { now, wall: wall_time(now) }
}

/// The same instant, for the runtime's timers.
pub fn deadline(at: Stamp) -> tokio::time::Instant {
    (EPOCH.1 + Duration::from_nanos(at.as_nanos())).into()
}

/// Converts a kernel receive time (wall-clock nanoseconds) that was read just `now`.
pub fn from_kernel(received: i64, now: Stamp) -> Stamp {
    thread_local!(static OFFSETS: RefCell<Offsets> = RefCell::new(Offsets::new(sample_offset())));
    OFFSETS.with_borrow_mut(|offsets| {
        if offsets.differs_from(wall_nanos() - now.as_nanos().cast_signed()) {
            // Most often the thread was preempted between the two readings, so measure with care.
            offsets.update(sample_offset(), now);
        }
        offsets.convert(received, now)
    })
}

fn wall_nanos() -> i64 {
    nanos_on(ClockId::Realtime)
}

/// Wall clock minus monotonic clock, from the tightest of three bracketed readings.
fn sample_offset() -> i64 {
    let readings = [(); 3].map(|()| {
        let (before, wall, after) = (now().as_nanos(), wall_nanos(), now().as_nanos());
        (after - before, wall - before.midpoint(after).cast_signed())
    });
    readings.into_iter().min().map_or(0, |(_, offset)| offset)
}

/// The distance between the two clocks. NTP slews both alike, so only a step changes it. It is
/// kept rather than measured for each read, so that equal kernel times stay equal.
struct Offsets {
    current: i64,
    /// The offset before the latest step, and when we noticed that step.
    before_step: Option<(i64, Stamp)>,
}

impl Offsets {
    const STEP_NANOS: u64 = 20_000;

    fn new(current: i64) -> Self {
        Self { current, before_step: None }
    }

    fn differs_from(&self, offset: i64) -> bool {
        self.current.abs_diff(offset) > Self::STEP_NANOS
    }

    fn update(&mut self, offset: i64, now: Stamp) {
        if self.differs_from(offset) {
            self.before_step = Some((self.current, now));
            self.current = offset;
        }
    }

    /// A packet may date from either side of a step. Of the readings that are possible we take
    /// the later, and the time of the read if none is, so an arrival is never early.
    fn convert(&self, received: i64, now: Stamp) -> Stamp {
        let reading = |offset: i64, latest: Stamp| {
            let nanos = u64::try_from(received.checked_sub(offset)?).ok()?;
            Some(Stamp::from_nanos(nanos)).filter(|stamp| *stamp <= latest)
        };
        let before_step = self.before_step.and_then(|(offset, noticed)| reading(offset, noticed));
        reading(self.current, now).max(before_step).unwrap_or(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: i64 = 1_000_000_000;
    const OFFSET: i64 = 1_700_000_000 * SECOND;

    fn at(seconds: i64) -> Stamp {
        Stamp::from_nanos((seconds * SECOND).cast_unsigned())
    }

    #[test]
    fn a_step_of_the_wall_clock_moves_no_arrival() {
        for step in [3600 * SECOND, -3600 * SECOND, 5 * SECOND, -5 * SECOND] {
            let mut offsets = Offsets::new(OFFSET);
            offsets.update(OFFSET + step, at(10_000));
            assert_eq!(offsets.convert(OFFSET + 9_999 * SECOND, at(10_000)), at(9_999));
            assert_eq!(offsets.convert(OFFSET + step + 9_999 * SECOND, at(10_000)), at(9_999));
            assert_eq!(offsets.convert(OFFSET + step + 10_001 * SECOND, at(10_002)), at(10_001));
        }
    }

    #[test]
    fn an_impossible_kernel_time_gives_the_time_of_the_read() {
        let offsets = Offsets::new(OFFSET);
        assert_eq!(offsets.convert(OFFSET + 20 * SECOND, at(10)), at(10));
        assert_eq!(offsets.convert(0, at(10)), at(10));
    }

    #[test]
    fn jitter_in_reading_the_clocks_is_no_step() {
        let mut offsets = Offsets::new(OFFSET);
        offsets.update(OFFSET + 900, at(5));
        assert_eq!(offsets.convert(OFFSET + 4 * SECOND, at(5)), at(4));
    }
}
