//! Puts one direction of a connection in order.

use std::collections::VecDeque;

use crate::segment::{Segment, distance};
use crate::shared::Shared;
use base::time::{Span, Stamp};

/// Packets that the network only reorders arrive within this of each other. A longer wait is a retransmission.
const REORDERING: Span = Span::from_millis(1);
/// A hole that the receiver has acknowledged will never be sent again. Its packet gets this long to turn up anyway.
const ACKNOWLEDGED_PATIENCE: Span = Span::from_millis(50);
/// Any other hole is given up after this long.
const PATIENCE: Span = Span::from_millis(5000);
/// Keeps the search for a segment's place short.
const MOST_EARLY: usize = 4096;

/// What comes next in a stream.
pub enum Piece {
    /// It begins where the last one ended.
    Next(Segment),
    /// The same, but it was sent again, and its first sending was not captured.
    Resent(Segment),
    /// Some bytes will never be seen.
    Hole,
}

#[derive(Default)]
pub struct Stream {
    /// The sequence number that is due.
    next: Option<u32>,
    /// The segments behind a hole, by their sequence numbers.
    early: VecDeque<Segment>,
    /// What the receiver has acknowledged, while that is more than we have, and since when.
    acknowledged: Option<(u32, Stamp)>,
    /// Bytes up to here are no longer waited for.
    given_up_to: Option<u32>,
    latest: Stamp,
}

fn size(segment: &Segment) -> usize {
    size_of::<Segment>() + segment.payload.len()
}

impl Stream {
    pub fn begin_at(&mut self, seq: u32) {
        self.next.get_or_insert(seq);
    }

    /// Returns the segment if it is next. Call `pop` afterwards, for those that were waiting for it.
    pub fn push(&mut self, segment: Segment, shared: &mut Shared) -> Option<Piece> {
        if distance(*self.next.get_or_insert(segment.seq), segment.seq) <= 0 {
            return self.deliver(segment);
        }
        if self.early.len() < MOST_EARLY && shared.take_bytes(size(&segment)) {
            let place = self.early.partition_point(|it| distance(it.seq, segment.seq) >= 0);
            self.early.insert(place, segment);
        } else {
            self.give_up_to(segment.end());
        }
        None
    }

    pub fn pop(&mut self, shared: &mut Shared) -> Option<Piece> {
        let next = self.next?;
        while let Some(segment) = self.early.pop_front_if(|it| distance(next, it.seq) <= 0) {
            shared.free_bytes += size(&segment);
            if self.early.is_empty() {
                self.early.shrink_to_fit();
            }
            if let Some(piece) = self.deliver(segment) {
                return Some(piece);
            }
        }
        self.acknowledged.take_if(|(acknowledged, _)| distance(next, *acknowledged) <= 0);
        self.given_up_to.take_if(|until| distance(next, *until) <= 0);
        let until = self.given_up_to?;
        let resumes = self.early.front().map(|it| it.seq).filter(|seq| distance(*seq, until) > 0);
        self.next = resumes.or(Some(until));
        Some(Piece::Hole)
    }

    fn deliver(&mut self, mut segment: Segment) -> Option<Piece> {
        let repeated = u32::try_from(distance(segment.seq, self.next?)).ok()?;
        if repeated > segment.length() || (repeated == segment.length() && !segment.fin) {
            return None;
        }
        self.next = Some(segment.end().wrapping_add(segment.fin.into()));
        let captured = segment.payload.len().min(repeated as usize);
        segment.payload.drain(..captured);
        segment.cut -= repeated - captured as u32;
        // Bytes are sent in order, so these left no later than those behind them.
        let first_sent = self.early.front().map_or(segment.at, |behind| behind.at.min(segment.at));
        let is_resent = segment.at.after(first_sent) > REORDERING;
        self.latest = self.latest.max(if is_resent { segment.at } else { first_sent });
        segment.at = self.latest;
        Some(if is_resent { Piece::Resent(segment) } else { Piece::Next(segment) })
    }

    pub fn acknowledge(&mut self, ack: u32, at: Stamp) {
        if self.next.is_some_and(|next| distance(next, ack) > 0) {
            self.acknowledged.get_or_insert((ack, at)).0 = ack;
        }
    }

    pub fn give_up_to(&mut self, seq: u32) {
        if self.given_up_to.is_none_or(|until| distance(until, seq) > 0) {
            self.given_up_to = Some(seq);
        }
    }

    /// Gives up the holes that have been open too long. Call `pop` afterwards.
    pub fn expire(&mut self, now: Stamp) {
        if let Some((acknowledged, since)) = self.acknowledged
            && now.after(since) > ACKNOWLEDGED_PATIENCE
        {
            self.give_up_to(acknowledged);
        }
        if let Some(first) = self.early.front().filter(|it| now.after(it.at) > PATIENCE) {
            self.give_up_to(first.seq);
        }
    }

    pub fn release(&mut self, shared: &mut Shared) {
        shared.free_bytes += std::mem::take(&mut self.early).iter().map(size).sum::<usize>();
    }
}
