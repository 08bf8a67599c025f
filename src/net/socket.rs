//! A TCP stream that knows when the bytes that it reads arrived, or between which two instants.
//!
//! The kernel stamps a read with the arrival of its last segment. So the last byte of a read is
//! exact, and so are all of them if they came in one segment. Otherwise the earlier ones lie between
//! that stamp and the last moment at which the socket is known to have been empty. A reader that is
//! behind first maps the segments that wait, and takes them one by one.

use std::io;
use std::ops::Range;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::TcpStream;

use super::backlog::{self, Backlog};
use super::kernel::{self, Received};
use crate::base::clock::{Arrival, Stamp};
use crate::base::wakeups;

/// Narrowing a window that is no wider than this is not worth a system call.
const NARROW: Duration = Duration::from_micros(200);
/// Shorter gaps lie inside a burst, and say nothing of a peer's pace.
const LEAST_GAP: Duration = Duration::from_micros(500);
/// A segment that arrives this soon after a read may have been waiting for its acknowledgement.
const RELEASE: Duration = Duration::from_micros(25);
/// The same after a read that was this late. Every such peer is then released at once, and they queue.
const LATE: Duration = Duration::from_millis(4);
const SLOW_RELEASE: Duration = Duration::from_micros(1500);
/// When Linux acknowledges a segment that nobody reads, counted from its arrival.
const ACKNOWLEDGEMENT_TIMER: Range<Duration> = Duration::from_millis(36)..Duration::from_millis(50);
/// Vigilance costs system calls, so it lapses if what it waits for does not come.
const VIGILANT_READS: u8 = 32;

/// When the bytes of one read arrived.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub all: Arrival,
    /// The read ended with a segment, whose stamp is then that of its last byte.
    pub end_is_exact: bool,
}

pub struct Socket {
    pub(super) stream: TcpStream,
    latest: Timing,
    /// The last stamp before that of `latest`. A read that stops inside a segment has that segment's.
    earlier_stamp: Stamp,
    /// Set while the count of segments may yet show `latest` to be a point.
    segments_before_latest: Option<u32>,
    /// No more than the segments that have been read, and most often just those.
    segments_read: u32,
    bytes_read: u64,
    /// When the latest read found the socket empty, if it did.
    emptied_at: Option<Stamp>,
    latest_read_at: Stamp,
    usual_gap: Duration,
    vigilant_reads: u8,
    catching_up: Option<Box<CatchUp>>,
    /// Bytes wait, although the runtime has been told that none do.
    is_readiness_hidden: bool,
}

struct CatchUp {
    backlog: Backlog,
    /// The kernel has merged no segments, so each has its own stamp.
    is_unmerged: bool,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self {
            stream,
            latest: Timing::default(),
            earlier_stamp: Stamp::default(),
            segments_before_latest: None,
            segments_read: 0,
            bytes_read: 0,
            emptied_at: Some(Stamp::default()),
            latest_read_at: Stamp::default(),
            usual_gap: Duration::ZERO,
            vigilant_reads: 0,
            catching_up: None,
            is_readiness_hidden: false,
        }
    }

    /// A segment keeps its own stamp only until it is acknowledged. While vigilant, we acknowledge
    /// when we read and not before, and read each segment by itself.
    pub fn set_vigilant(&mut self, is_vigilant: bool) {
        if is_vigilant != (self.vigilant_reads > 0) {
            kernel::delay_acknowledgements(&self.stream, is_vigilant);
        }
        self.vigilant_reads = if is_vigilant { VIGILANT_READS } else { 0 };
    }

    pub fn is_vigilant(&self) -> bool {
        self.vigilant_reads > 0
    }

    /// Of the latest read, as far as it is known without asking the kernel.
    pub fn rough_timing(&self) -> Timing {
        self.latest
    }

    /// Of the latest read.
    pub fn timing(&mut self) -> Timing {
        if let Some(before) = self.segments_before_latest.take()
            && self.latest.all.width() > NARROW
            && let Some(totals) = kernel::totals(&self.stream)
        {
            if totals.segments.wrapping_sub(before) == 1 {
                self.latest.all = self.latest.all.latest.into();
            }
            if totals.bytes == self.bytes_read {
                self.segments_read = totals.segments;
            }
        }
        self.latest
    }

    /// Leaves what waits unread, so that the next readiness means that something has changed.
    pub fn await_news(&mut self) {
        self.clear_readiness();
        self.is_readiness_hidden = true;
    }

    fn clear_readiness(&self) {
        _ = self
            .stream
            .try_io(Interest::READABLE, || io::Result::<()>::Err(io::ErrorKind::WouldBlock.into()));
    }

    /// Reads once. Zero means that the peer has closed.
    pub fn poll_receive(&mut self, cx: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        loop {
            if !self.is_readiness_hidden {
                ready!(self.stream.poll_read_ready(cx))?;
            }
            if self.catching_up.is_none()
                && (self.is_vigilant() || self.is_overdue(wakeups::recently()))
            {
                self.catching_up = self.survey(buffer);
            }
            let segment =
                self.catching_up.as_ref().and_then(|plan| plan.backlog.lengths.front().copied());
            let room = segment.unwrap_or(buffer.len());
            let result = kernel::receive(&self.stream, &mut buffer[..room]);
            let is_emptied = match &result {
                // Taking a short read as proof saves a second read for each chunk.
                Ok(received) => (1..room).contains(&received.count),
                Err(error) => error.kind() == io::ErrorKind::WouldBlock,
            };
            if is_emptied {
                // The runtime hears of sockets only between tasks, so no news can be lost here.
                self.clear_readiness();
                self.is_readiness_hidden = false;
            }
            match result {
                Ok(received) if received.count > 0 => {
                    self.note(received, is_emptied);
                    return Poll::Ready(Ok(received.count));
                }
                Err(_) if is_emptied => self.catching_up = None,
                ended => return Poll::Ready(ended.map(|_| 0)),
            }
        }
    }

    /// Whether more time has passed since the latest arrival than the peer's pace explains.
    fn is_overdue(&self, now: Stamp) -> bool {
        let is_bulk = !self.latest.end_is_exact && self.emptied_at.is_none();
        !is_bulk && now.since(self.latest.all.latest) > self.usual_gap.max(2 * LEAST_GAP) * 3 / 2
    }

    fn survey(&self, buffer: &mut [u8]) -> Option<Box<CatchUp>> {
        let unread = || {
            Some(kernel::totals(&self.stream)?.segments.wrapping_sub(self.segments_read) as usize)
        };
        let segments = unread().filter(|segments| *segments > 1)?;
        let all = kernel::peek(&self.stream, buffer).ok().filter(|all| all.count > 0)?;
        let stamp_at = |byte| Some(kernel::peek(&self.stream, &mut buffer[..byte]).ok()?.stamp);
        let backlog = backlog::survey(all.count, all.stamp, segments, stamp_at)?;
        let is_unmerged = backlog.reaches_last && unread()? == backlog.lengths.len() + 1;
        Some(Box::new(CatchUp { backlog, is_unmerged }))
    }

    /// With Nagle's algorithm, a peer holds small writes until the one before is acknowledged, by
    /// our read or by the kernel's timer, or until it closes. Their stamp is then not their own.
    fn may_have_been_held(&self, stamp: Stamp, is_last: bool) -> bool {
        let previous = self.latest.all.latest;
        let follows_our_read = self.emptied_at.is_some_and(|emptied| {
            let unacknowledged = emptied.since(previous);
            let release = if unacknowledged > LATE { SLOW_RELEASE } else { RELEASE };
            stamp <= emptied + release && unacknowledged > LEAST_GAP
        });
        let gap = stamp.since(previous);
        let came_behind_unread = stamp < self.latest_read_at && gap > LEAST_GAP;
        let has_closed = || kernel::totals(&self.stream).is_some_and(|totals| totals.is_closed);
        follows_our_read
            || (came_behind_unread
                && (ACKNOWLEDGEMENT_TIMER.contains(&gap) || (is_last && has_closed())))
    }

    fn note(&mut self, Received { count, stamp, read_at }: Received, is_emptied: bool) {
        let previous = self.latest;
        let stamp = stamp.max(previous.all.latest);
        let is_overdue = self.usual_gap > Duration::ZERO && self.is_overdue(stamp);
        let quiet = wakeups::quiet_until(stamp, read_at);
        let may_have_been_held = self.may_have_been_held(stamp, is_emptied);
        self.latest_read_at = read_at;
        let earliest = match self.emptied_at {
            Some(_) if !may_have_been_held => quiet.clamp(previous.all.latest, stamp),
            None if !previous.end_is_exact => previous.all.earliest.max(self.earlier_stamp),
            _ => previous.all.latest,
        };
        let segment = self.next_segment();
        let end_is_exact = (is_emptied || segment.is_some()) && !may_have_been_held;
        let is_point = end_is_exact && segment == Some(Segment::Single);
        let all = Arrival { earliest: if is_point { stamp } else { earliest }, latest: stamp };
        self.latest = Timing { all, end_is_exact };
        if stamp > previous.all.latest {
            self.earlier_stamp = previous.all.latest;
        }
        self.segments_before_latest =
            (end_is_exact && segment.is_none()).then_some(self.segments_read);
        self.segments_read =
            self.segments_read.wrapping_add(u32::from(is_emptied || segment.is_some()));
        self.bytes_read += count as u64;
        self.emptied_at = is_emptied.then_some(read_at);
        let is_stale = is_overdue && read_at.since(stamp) > LEAST_GAP;
        if previous.all.latest > Stamp::default() && !is_stale {
            self.learn_pace(stamp.since(previous.all.latest), is_overdue);
        }
        if is_emptied && self.is_vigilant() {
            self.acknowledge();
        } else if is_emptied
            && (may_have_been_held || read_at.since(stamp) > self.usual_gap.max(2 * LEAST_GAP))
        {
            // A read does not always send an acknowledgement, and the peer may be holding more.
            kernel::delay_acknowledgements(&self.stream, false);
            self.emptied_at = Some(Stamp::now());
        }
    }

    /// Takes the segment that was just read off the plan, if it was on it.
    fn next_segment(&mut self) -> Option<Segment> {
        let plan = self.catching_up.as_mut()?;
        let segment = if plan.is_unmerged { Segment::Single } else { Segment::PerhapsMerged };
        let was_planned = plan.backlog.lengths.pop_front().is_some();
        if !was_planned || (plan.backlog.lengths.is_empty() && !plan.backlog.reaches_last) {
            self.catching_up = None;
        }
        was_planned.then_some(segment)
    }

    /// One long gap, be it the peer's or our own, must not hide the next late read.
    fn learn_pace(&mut self, gap: Duration, is_overdue: bool) {
        self.usual_gap = match self.usual_gap {
            usual if gap < LEAST_GAP || self.is_vigilant() => usual,
            usual if is_overdue => usual.max(LEAST_GAP) * 5 / 4,
            Duration::ZERO => gap,
            usual => (usual + gap) / 2,
        };
    }

    /// At once, so that a peer with Nagle's algorithm never waits on us.
    fn acknowledge(&mut self) {
        // Also brings the count of segments up to date, which the next survey rests on.
        self.timing();
        kernel::delay_acknowledgements(&self.stream, false);
        self.emptied_at = Some(Stamp::now());
        self.vigilant_reads -= 1;
        if self.is_vigilant() {
            kernel::delay_acknowledgements(&self.stream, true);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Segment {
    Single,
    PerhapsMerged,
}
