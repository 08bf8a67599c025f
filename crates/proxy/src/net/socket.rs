//! Reads a TCP stream, and makes the system calls from which `arrivals` learns when its bytes came.
//! A reader that is behind first maps the segments that wait, and takes them one by one.

use std::io;

use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::net::TcpStream;

use super::arrivals::{Arrivals, Extent, Read, Timing, Totals};
use super::backlog::{self, Backlog};
use super::kernel::{self, Received};
use crate::runtime::clock;
use crate::runtime::wakeups;

/// Keeping segments apart costs system calls. It is meant for a first token, so it ends after this many reads without one.
const CAREFUL_READS: u8 = 32;

pub struct Socket {
    pub(super) stream: TcpStream,
    arrivals: Arrivals,
    careful_reads: u8,
    catching_up: Option<Box<CatchUp>>,
    /// `await_news` has cleared tokio's readiness although bytes are unread, so the next read must not wait for it.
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
            arrivals: Arrivals::default(),
            careful_reads: 0,
            catching_up: None,
            is_readiness_hidden: false,
        }
    }

    /// A segment keeps its own stamp only until it is acknowledged. While this is on, we acknowledge
    /// when we read and not before, and read each segment by itself.
    pub fn keep_segments_apart(&mut self, keeps_segments_apart: bool) {
        if keeps_segments_apart != (self.careful_reads > 0) {
            kernel::delay_acknowledgements(&self.stream, keeps_segments_apart);
        }
        self.careful_reads = if keeps_segments_apart { CAREFUL_READS } else { 0 };
    }

    pub fn keeps_segments_apart(&self) -> bool {
        self.careful_reads > 0
    }

    /// Of the latest read, as far as it is known without asking the kernel.
    pub fn rough_timing(&self) -> Timing {
        self.arrivals.rough_timing()
    }

    /// Of the latest read.
    pub fn timing(&mut self) -> Timing {
        self.arrivals.timing(|| kernel::totals(&self.stream))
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
            let is_behind = self.catching_up.is_none()
                && (self.keeps_segments_apart()
                    || self.arrivals.may_have_backlog(wakeups::recently()));
            let before = is_behind.then(|| kernel::totals(&self.stream)).flatten();
            if let Some(totals) = before {
                self.catching_up = self.survey(totals, buffer);
                let is_merged = self.catching_up.as_ref().is_some_and(|plan| !plan.is_unmerged);
                if is_merged && self.arrivals.may_hide_a_write(wakeups::recently()) {
                    wakeups::doubt_waking();
                }
            }
            let segment =
                self.catching_up.as_ref().and_then(|plan| plan.backlog.lengths.front().copied());
            let room = segment.unwrap_or(buffer.len());
            let result = kernel::receive(&self.stream, &mut buffer[..room]);
            let is_emptied = match &result {
                // A read that did not fill the buffer has emptied the socket. Relying on that saves a second read for each chunk.
                Ok(received) => (1..room).contains(&received.count),
                Err(error) => error.kind() == io::ErrorKind::WouldBlock,
            };
            if is_emptied {
                // tokio polls the sockets only between tasks, so clearing the readiness here cannot lose an event.
                self.clear_readiness();
                self.is_readiness_hidden = false;
            }
            match result {
                Ok(received) if received.count > 0 => {
                    self.note(received, is_emptied, before);
                    return Poll::Ready(Ok(received.count));
                }
                Err(_) if is_emptied => self.catching_up = None,
                ended => return Poll::Ready(ended.map(|_| 0)),
            }
        }
    }

    fn survey(&self, totals: Totals, buffer: &mut [u8]) -> Option<Box<CatchUp>> {
        let unread = || Some(self.arrivals.unread_segments(kernel::totals(&self.stream)?));
        let segments =
            Some(self.arrivals.unread_segments(totals)).filter(|segments| *segments > 1)?;
        let all = kernel::peek(&self.stream, buffer).ok().filter(|all| all.count > 0)?;
        let stamp_at = |byte| kernel::peek(&self.stream, &mut buffer[..byte]).ok()?.stamp;
        let backlog = backlog::survey(all.count, all.stamp?, segments, stamp_at)?;
        let is_unmerged = backlog.reaches_last && unread()? == backlog.lengths.len() + 1;
        Some(Box::new(CatchUp { backlog, is_unmerged }))
    }

    /// `before` is what the kernel said just before this read, if it was asked.
    fn note(
        &mut self,
        Received { count, stamp, read_at }: Received,
        is_emptied: bool,
        before: Option<Totals>,
    ) {
        let unplanned = if is_emptied { Extent::All } else { Extent::Buffer };
        let extent = self.next_segment().unwrap_or(unplanned);
        let quiet_until = wakeups::quiet_until(stamp.unwrap_or(read_at), read_at);
        let read = Read { count, extent, stamp, read_at, quiet_until };
        let may_hold_more =
            self.arrivals.note(read, !self.keeps_segments_apart(), || kernel::totals(&self.stream));
        // If no byte came between that answer and the read, asking again would tell nothing new.
        if let Some(totals) = before.filter(|totals| self.arrivals.has_read(*totals)) {
            self.arrivals.timing(|| Some(totals));
        }
        if is_emptied && self.keeps_segments_apart() {
            // Also brings the count of segments up to date, which the next survey rests on.
            self.timing();
            self.acknowledge();
            self.careful_reads -= 1;
            if self.keeps_segments_apart() {
                kernel::delay_acknowledgements(&self.stream, true);
            }
        } else if may_hold_more {
            self.acknowledge();
        }
    }

    /// If the read took one of the segments that `backlog` mapped, removes that from the list, and says what kind it was.
    fn next_segment(&mut self) -> Option<Extent> {
        let plan = self.catching_up.as_mut()?;
        let extent = if plan.is_unmerged { Extent::Segment } else { Extent::MergedSegments };
        let was_planned = plan.backlog.lengths.pop_front().is_some();
        if !was_planned || (plan.backlog.lengths.is_empty() && !plan.backlog.reaches_last) {
            self.catching_up = None;
        }
        was_planned.then_some(extent)
    }

    /// A read does not always send an acknowledgement, and a peer with Nagle's algorithm waits for one.
    fn acknowledge(&mut self) {
        kernel::delay_acknowledgements(&self.stream, false);
        self.arrivals.acknowledged(clock::now());
    }
}
