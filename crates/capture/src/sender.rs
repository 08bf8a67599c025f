//! Tells whether a segment left as soon as the server wrote it, or may have waited in the server's kernel for the client.
//!
//! TCP holds data back for three reasons: the client's receive window is full, too many segments are unacknowledged, or
//! Nagle's algorithm allows only one small one. In each case an acknowledgement releases the data at once. So a segment
//! that follows an acknowledgement within microseconds, when one of those limits stood in its way, has waited.

use crate::segment::{Segment, distance};
use base::time::{Span, Stamp};

/// The kernel sends what an acknowledgement releases while it handles that acknowledgement.
const RELEASE: Span = Span::from_micros(200);
/// A shorter wait bends no figure by more than the default `tolerance.absolute`.
const HARMLESS: Span = Span::from_millis(1);
/// Segments. Linux's congestion window starts at this, and only a loss makes it smaller.
const INITIAL_WINDOW: u32 = 10;
/// A segment that is smaller than this is not full-sized on any usual path, so Nagle's algorithm applies to it.
const SMALL_BYTES: u32 = 1200;
/// Linux's shortest retransmission timeout. The last segment, if it is sent again sooner, is a tail loss probe.
const LEAST_TIMEOUT: Span = Span::from_millis(200);
/// A client that has let a segment go unacknowledged for this long is not receiving.
const UNREACHABLE: Span = Span::from_millis(1000);

/// The server's side of a connection, as far as the client's acknowledgements show it.
#[derive(Default)]
pub struct Sender {
    /// The client's latest acknowledgement, and the window that came with it.
    acknowledged: Option<(u32, u16)>,
    widest_window: u16,
    /// If the handshake was not captured, this is the least that fits the segments so far.
    window_scale: u8,
    is_scale_known: bool,
    /// The end of what has been sent, and when the latest of that left.
    sent: Option<(u32, Stamp)>,
    /// Since the client last acknowledged everything: the segments, and whether the latest was small.
    segments_in_flight: u32,
    was_small: bool,
    congestion: Congestion,
    /// As it stood before a tail loss probe. A client that delays its acknowledgements draws such probes without any
    /// loss, and then reports the duplicate.
    before_probe: Option<Congestion>,
    latest_release: Option<Release>,
    /// The wait so far in a row of segments that were each released by an acknowledgement.
    waited: Span,
}

/// What is known of the congestion window.
#[derive(Clone, Copy, Default)]
struct Congestion {
    has_had_loss: bool,
    /// The most segments in flight since any loss, which the window must allow.
    most_in_flight: u32,
    /// Until this is acknowledged, what is in flight was sent under the window as it stood before the loss.
    recovers_at: Option<u32>,
}

impl Congestion {
    fn least_window(self) -> u32 {
        self.most_in_flight.max(if self.has_had_loss { 1 } else { INITIAL_WINDOW })
    }
}

/// An acknowledgement that made room, and the limits as they stood before it.
#[derive(Clone, Copy)]
struct Release {
    at: Stamp,
    window_end: Option<u32>,
    was_congested: bool,
    ends_nagle_wait: bool,
}

impl Sender {
    /// With the client's offer from its SYN, if the server accepted that.
    pub fn set_window_scale(&mut self, scale: u8) {
        (self.window_scale, self.is_scale_known) = (scale, true);
    }

    fn window_end(&self) -> Option<u32> {
        let (ack, window) = self.acknowledged?;
        Some(ack.wrapping_add(u32::from(window) << self.window_scale))
    }

    /// Without its scale the window may be thousands of times as wide as it looks, so it counts only once it has shrunk.
    fn may_be_window_limited(&self) -> bool {
        self.is_scale_known
            || self.acknowledged.is_some_and(|(_, window)| window <= self.widest_window / 2)
    }

    /// A segment from the client. Returns whether its window is shut.
    pub fn client_segment(&mut self, segment: &Segment) -> bool {
        let Some(ack) = segment.ack.filter(|_| !segment.syn && !segment.rst) else { return false };
        if let Some(before) = self.before_probe.take_if(|_| segment.reports_duplicate) {
            self.congestion = before;
        }
        let (earlier, window_end) =
            (self.acknowledged, self.window_end().filter(|_| self.may_be_window_limited()));
        let advance = earlier.map_or(0, |(earlier, _)| distance(earlier, ack));
        if advance < 0 || earlier == Some((ack, segment.window)) {
            return false;
        }
        self.acknowledged = Some((ack, segment.window));
        self.congestion.recovers_at.take_if(|until| distance(*until, ack) >= 0);
        self.widest_window = self.widest_window.max(segment.window);
        let left = self.sent.map_or(0, |(sent, _)| distance(ack, sent).max(0));
        // Of several acknowledgements in a quick row, the first shows what stood in the way.
        let first = self.latest_release.filter(|it| segment.at.after(it.at) <= RELEASE);
        self.latest_release = Some(Release {
            at: segment.at,
            window_end: first.map_or(window_end, |it| it.window_end),
            was_congested: first.is_some_and(|it| it.was_congested)
                || advance > 0 && self.segments_in_flight >= self.congestion.least_window(),
            ends_nagle_wait: advance > 0 && left == 0 && self.was_small,
        });
        // The segments in flight are taken to be of one size.
        let in_flight = u64::from(self.segments_in_flight) * left.cast_unsigned();
        self.segments_in_flight =
            in_flight.div_ceil((left + advance).max(1).cast_unsigned()) as u32;
        segment.window == 0
    }

    pub fn has_sent(&self, segment: &Segment) -> bool {
        self.sent.is_some_and(|(sent, _)| distance(sent, segment.end()) <= 0)
    }

    /// A segment from the server whose bytes had been sent before. Returns whether the client has stopped receiving.
    pub fn repeat(&mut self, segment: &Segment) -> bool {
        let waited = self.sent.map_or(Span::ZERO, |(_, sent_at)| segment.at.after(sent_at));
        // A keep-alive repeats an acknowledged byte, and a packet that passes two interfaces is seen twice at once.
        let is_unacknowledged =
            self.acknowledged.is_some_and(|(ack, _)| distance(ack, segment.end()) > 0);
        let sent = self.sent.map(|(sent, _)| sent);
        let is_last = sent == Some(segment.end());
        if is_unacknowledged && !(is_last && waited <= HARMLESS) {
            self.before_probe = (is_last && waited < LEAST_TIMEOUT).then_some(self.congestion);
            self.congestion =
                Congestion { has_had_loss: true, most_in_flight: 0, recovers_at: sent };
        }
        is_unacknowledged && waited > UNREACHABLE
    }

    /// Whether sending this shows that the server has turned Nagle's algorithm off.
    pub fn defies_nagle(&self, segment: &Segment) -> bool {
        self.was_small
            && self.segments_in_flight > 0
            && segment.length() < SMALL_BYTES
            && !segment.fin
    }

    /// A segment from the server with new bytes. Returns whether they may have waited for the client.
    pub fn new_data(&mut self, segment: &Segment, may_have_nagle: bool) -> bool {
        let (end, window) = (segment.end(), self.acknowledged.map_or(0, |(_, window)| window));
        let room =
            |sender: &Self| sender.window_end().map_or(1, |window_end| distance(end, window_end));
        while !self.is_scale_known && window > 0 && self.window_scale < 14 && room(self) < 0 {
            self.window_scale += 1;
        }
        // When the window is too small for a write, the kernel waits for a timer and then sends just what fits.
        let fills_window = self.may_be_window_limited() && room(self) == 0;

        let previous = self.sent.replace((end, segment.at)).map_or(segment.at, |(_, at)| at);
        let release = self.latest_release.filter(|it| segment.at.after(it.at) <= RELEASE);
        let since_previous = segment.at.after(previous);
        self.waited = match release {
            _ if fills_window => self.waited + since_previous,
            Some(it)
                if it.was_congested
                    || it.window_end.is_some_and(|limit| distance(limit, end) > 0) =>
            {
                self.waited + since_previous
            }
            // All that Nagle's algorithm held leaves together, so these waits do not add up.
            Some(it) if it.ends_nagle_wait && may_have_nagle => since_previous,
            _ => Span::ZERO,
        };
        // An offloaded segment is many on the wire.
        self.segments_in_flight =
            self.segments_in_flight.saturating_add(segment.length().div_ceil(1448));
        if let Congestion { most_in_flight, recovers_at: None, .. } = &mut self.congestion {
            *most_in_flight = self.segments_in_flight.max(*most_in_flight);
        }
        self.was_small = segment.length() < SMALL_BYTES;
        self.waited > HARMLESS
    }
}
