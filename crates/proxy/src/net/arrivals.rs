//! Works out when the bytes of each read arrived, or between which two instants. It makes no system
//! call and reads no clock: `socket` tells it what the kernel said.
//!
//! The kernel stamps a read with the arrival of its last segment. So the last byte of a read is
//! exact, and so are all of them if they came in one segment. Otherwise the earlier ones lie between
//! that stamp and the last moment at which the socket is known to have been empty.

use crate::runtime::wakeups::UNNOTICED_FREEZE;
use base::time::{Arrival, Span, Stamp};

/// If a read's arrival is already known to within this time, a system call to know it better is not worth its cost.
const NARROW: Span = Span::from_micros(200);
/// Shorter gaps lie inside a burst, and say nothing of a peer's pace.
const LEAST_GAP: Span = Span::from_micros(500);
/// Some servers send a chunk only after we have read the previous one. A server is taken to be one of those if its writes
/// keep coming just after reads of ours that were this late.
const LATE: Span = Span::from_millis(4);
/// Bytes that arrive this soon after our read may have been held by the sender's kernel, until that read acknowledged
/// the ones before them.
const RELEASE: Span = Span::from_micros(1500);
/// The fewest segments to which a congestion window shrinks, under BBR.
const SMALLEST_WINDOW: u32 = 4;
/// Linux's delayed-ACK timer: a segment that nobody reads is acknowledged no sooner than this after its arrival.
const ACKNOWLEDGEMENT_TIMER: Span = Span::from_millis(36);

/// When the bytes of one read arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timing {
    pub all: Arrival,
    /// The read ended with a segment, whose stamp is then that of its last byte.
    pub end_is_exact: bool,
}

/// All that a connection has received since it opened, read or not.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub segments: u32,
    pub bytes: u64,
    /// The peer has closed its side.
    pub is_closed: bool,
}

/// Where a read stopped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extent {
    /// It took all that waited.
    All,
    /// It filled the buffer, perhaps in the middle of a segment.
    Buffer,
    /// It took exactly one segment, whose length `backlog` had found.
    Segment,
    /// Likewise, but the kernel may have merged several into that one.
    MergedSegments,
}

#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub count: usize,
    pub extent: Extent,
    /// The kernel's receive time. Without one, even the last byte is only known to have come before the read.
    pub stamp: Option<Stamp>,
    pub read_at: Stamp,
    /// Until then, the thread knows all its sockets to have been empty.
    pub quiet_until: Stamp,
}

/// Follows the reads of one socket.
pub struct Arrivals {
    latest: Timing,
    /// The last stamp that differed from the latest read's. Two reads share a stamp if the first stopped inside a segment.
    earlier_stamp: Stamp,
    /// The kernel's count of segments before the latest read. If it has since risen by only one, that read was a single
    /// segment, and all its bytes have an exact arrival. `None` once that has been checked.
    segments_before_latest: Option<u32>,
    /// How many segments we have read. It can be too low, since a read that we did not check counts as one.
    segments_read: u32,
    bytes_read: u64,
    /// When the latest read found the socket empty, if it did.
    emptied_at: Option<Stamp>,
    latest_read_at: Stamp,
    usual_gap: Span,
    /// How many reads in a row found bytes that arrived just after our previous read, as if they had waited for its ACK.
    released_reads: u8,
    /// The latest read held so many segments that the peer's congestion window may have been full.
    was_crowded: bool,
}

impl Default for Arrivals {
    fn default() -> Self {
        Self {
            latest: Timing::default(),
            earlier_stamp: Stamp::default(),
            segments_before_latest: None,
            segments_read: 0,
            bytes_read: 0,
            emptied_at: Some(Stamp::default()),
            latest_read_at: Stamp::default(),
            usual_gap: Span::ZERO,
            released_reads: 0,
            was_crowded: false,
        }
    }
}

impl Arrivals {
    /// Of the latest read, as far as it is known without asking the kernel.
    pub fn rough_timing(&self) -> Timing {
        self.latest
    }

    /// When the bytes of the latest read arrived. `totals` is a system call, and is made only if it could narrow that.
    pub fn timing(&mut self, totals: impl FnOnce() -> Option<Totals>) -> Timing {
        if let Some(before) = self.segments_before_latest.take()
            && self.latest.all.width() > NARROW
            && let Some(totals) = totals()
        {
            self.was_crowded = totals.segments.wrapping_sub(before) >= SMALLEST_WINDOW;
            if totals.segments.wrapping_sub(before) == 1 {
                self.latest.all = self.latest.all.latest.into();
            }
            if self.has_read(totals) {
                self.segments_read = totals.segments;
            }
        }
        self.latest
    }

    pub fn has_read(&self, totals: Totals) -> bool {
        totals.bytes == self.bytes_read
    }

    /// The most segments that can be waiting.
    pub fn unread_segments(&self, totals: Totals) -> usize {
        totals.segments.wrapping_sub(self.segments_read) as usize
    }

    /// Whether several segments may be waiting unread. If the server sends a chunk only once the last is acknowledged,
    /// nothing piles up in the socket until the delayed-ACK timer fires, so we skip the two system calls that measure a backlog.
    pub fn may_have_backlog(&self, now: Stamp) -> bool {
        let has_sent_one =
            self.waits_for_us() && now.after(self.latest_read_at) < ACKNOWLEDGEMENT_TIMER;
        !has_sent_one && self.is_overdue(now)
    }

    /// Whether a write at the peer's usual pace would have fallen into a freeze that was too short to notice.
    /// If the kernel has merged it with a later one, only that one's fresh stamp is left, and the read looks prompt.
    pub fn may_hide_a_write(&self, now: Stamp) -> bool {
        let since = now.after(self.latest.all.latest);
        !self.usual_gap.is_zero()
            && self.is_overdue(now)
            && since < self.usual_gap + UNNOTICED_FREEZE
    }

    /// Whether our reads keep being late, and the peer writes only after each. One such read may be chance.
    fn waits_for_us(&self) -> bool {
        self.released_reads >= 2
    }

    /// Whether more time has passed since the latest arrival than the peer's pace explains.
    fn is_overdue(&self, now: Stamp) -> bool {
        let is_bulk = !self.latest.end_is_exact && self.emptied_at.is_none();
        !is_bulk && now.after(self.latest.all.latest) > self.usual_gap.max(LEAST_GAP * 2) * 3 / 2
    }

    /// Notes a read. It `shows_pace` if the gap before it is one between tokens, and not a wait such as that for the first.
    ///
    /// Returns whether to send an ACK now, since the peer may be holding more bytes until it gets one. A read nearly always
    /// sends one by itself. So while every read is late, which means that CPU is short, we save that system call.
    pub fn note(
        &mut self,
        Read { count, extent, stamp, read_at, quiet_until }: Read,
        shows_pace: bool,
        totals: impl FnOnce() -> Option<Totals>,
    ) -> bool {
        let previous = self.latest;
        let is_emptied = extent == Extent::All;
        let is_stamped = stamp.is_some();
        let stamp = stamp.unwrap_or(read_at).max(previous.all.latest);
        let is_overdue = self.usual_gap > Span::ZERO && self.is_overdue(stamp);
        let waited_unread = if is_stamped { self.wait_before_release(stamp) } else { Span::ZERO };
        let is_released = waited_unread > LATE;
        self.was_crowded &= waited_unread > NARROW;
        let may_have_been_held = is_released
            || self.was_crowded
            || (is_stamped && self.may_have_been_held(stamp, quiet_until, is_emptied, totals));
        self.released_reads = if is_released { self.released_reads.saturating_add(1) } else { 0 };
        self.latest_read_at = read_at;
        let earliest = match self.emptied_at {
            Some(_) if !may_have_been_held => quiet_until.clamp(previous.all.latest, stamp),
            None if !previous.end_is_exact => previous.all.earliest.max(self.earlier_stamp),
            _ => previous.all.latest,
        };
        let end_is_exact = is_stamped && extent != Extent::Buffer && !may_have_been_held;
        let is_point = end_is_exact && extent == Extent::Segment;
        let all = Arrival { earliest: if is_point { stamp } else { earliest }, latest: stamp };
        self.latest = Timing { all, end_is_exact };
        if stamp > previous.all.latest {
            self.earlier_stamp = previous.all.latest;
        }
        self.segments_before_latest = (end_is_exact && is_emptied).then_some(self.segments_read);
        self.segments_read = self.segments_read.wrapping_add(u32::from(extent != Extent::Buffer));
        self.bytes_read += count as u64;
        self.emptied_at = is_emptied.then_some(read_at);
        let is_stale = is_overdue && read_at.after(stamp) > LEAST_GAP;
        if shows_pace && previous.all.latest > Stamp::default() && !is_stale {
            self.learn_pace(stamp.after(previous.all.latest), is_overdue);
        }
        is_emptied
            && !self.waits_for_us()
            && (may_have_been_held || read_at.after(stamp) > self.usual_gap.max(LEAST_GAP * 2))
    }

    /// All that has been read was acknowledged at this instant.
    pub fn acknowledged(&mut self, at: Stamp) {
        self.emptied_at = Some(at);
    }

    /// A peer's kernel holds writes back until earlier ones are acknowledged: with Nagle's algorithm on, or when a
    /// burst of small writes on a shared connection has filled its congestion window. Their stamp is then not their
    /// own. If our last read may have let such writes go, this is how long the bytes before them had waited for it.
    fn wait_before_release(&self, stamp: Stamp) -> Span {
        let read = self.emptied_at.filter(|at| stamp <= *at + RELEASE);
        read.map_or(Span::ZERO, |at| at.after(self.latest.all.latest))
    }

    /// Whether the peer's kernel may have held these bytes, and sent them on our delayed-ACK timer or when the peer closed.
    fn may_have_been_held(
        &self,
        stamp: Stamp,
        quiet_until: Stamp,
        is_last: bool,
        totals: impl FnOnce() -> Option<Totals>,
    ) -> bool {
        let previous = self.latest.all.latest;

        if self.waits_for_us() && stamp.after(previous) >= ACKNOWLEDGEMENT_TIMER {
            // We relied on our last read to send an ACK, and it may not have.
            return true;
        }
        let window = stamp.after(previous.max(quiet_until));
        let came_behind_unread = stamp < self.latest_read_at && window > LEAST_GAP;
        let is_possible = is_last && (came_behind_unread || window >= ACKNOWLEDGEMENT_TIMER);
        let Some(totals) = is_possible.then(totals).flatten() else { return false };
        // Once the timer has acknowledged a segment, the kernel merges the next into it, and the first one's stamp is lost.
        let is_merged = self.unread_segments(totals) > 1;
        (came_behind_unread && totals.is_closed) || (is_merged && window >= ACKNOWLEDGEMENT_TIMER)
    }

    /// Follows the peer's usual gap. One long gap raises that only a little, or the next late read would look on time.
    fn learn_pace(&mut self, gap: Span, is_overdue: bool) {
        self.usual_gap = match self.usual_gap {
            usual if gap < LEAST_GAP => usual,
            usual if is_overdue => usual.max(LEAST_GAP) * 5 / 4,
            Span::ZERO => gap,
            usual => (usual + gap) / 2,
        };
    }
}

#[cfg(test)]
mod tests;
