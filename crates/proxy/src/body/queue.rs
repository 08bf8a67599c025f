//! Pieces that wait for a peer, packed into blocks so that their cost is what the budget is told.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use base::budget::{Budget, Lease};
use base::time::Stamp;

const BLOCK_BYTES: usize = 16 * 1024;
/// Each piece's length and arrival stand before it.
const HEADER_BYTES: usize = size_of::<u16>() + size_of::<u64>();

pub struct Queue {
    blocks: VecDeque<Vec<u8>>,
    /// Where the oldest piece starts in the first block, and the newest in the last.
    oldest: usize,
    newest: usize,
    limit: usize,
    lease: Lease,
    is_over_budget: bool,
}

impl Queue {
    pub fn new(limit: usize, budget: &Arc<Budget>) -> Self {
        let lease = Lease::new(budget);
        Self { blocks: VecDeque::new(), oldest: 0, newest: 0, limit, lease, is_over_budget: false }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn is_full(&self) -> bool {
        !self.is_empty() && (self.size() >= self.limit || self.is_over_budget)
    }

    fn size(&self) -> usize {
        self.blocks.back().map_or(0, |last| (self.blocks.len() - 1) * BLOCK_BYTES + last.len())
    }

    /// Pieces keep their boundaries, since some peers take one read for one event. But those that
    /// come while the queue is full are joined, so that tiny ones cost no more than their bytes.
    pub fn push(&mut self, mut bytes: &[u8], arrival: Stamp) {
        if self.is_full()
            && let Some(last) =
                self.blocks.back_mut().filter(|last| last.len() + bytes.len() <= BLOCK_BYTES)
        {
            last.extend_from_slice(bytes);
            let length = (last.len() - self.newest - HEADER_BYTES) as u16;
            return (&mut last[self.newest..]).put_u16(length);
        }
        while !bytes.is_empty() {
            let room = self
                .blocks
                .back()
                .map_or(0, |last| BLOCK_BYTES.saturating_sub(last.len() + HEADER_BYTES));
            // An event is not cut to fill a block, but bulk is.
            if room < bytes.len().min(BLOCK_BYTES / 4) {
                let capacity = if self.is_empty() { 0 } else { BLOCK_BYTES };
                self.blocks.push_back(Vec::with_capacity(capacity));
            }
            let Some(last) = self.blocks.back_mut() else { break };
            let (piece, rest) =
                bytes.split_at(bytes.len().min(BLOCK_BYTES - HEADER_BYTES - last.len()));
            self.newest = last.len();
            last.put_u16(piece.len() as u16);
            last.put_u64(arrival.as_nanos());
            last.put_slice(piece);
            bytes = rest;
        }
        self.charge();
    }

    /// Lends the oldest piece, its arrival, and whether it is the only one.
    pub fn pop(&mut self, take: impl FnOnce(&[u8], Stamp, bool)) {
        let Some(first) = self.blocks.front() else { return };
        let mut rest = &first[self.oldest..];
        let (length, arrival) = (usize::from(rest.get_u16()), Stamp::from_nanos(rest.get_u64()));
        let ends_block = length == rest.len();
        take(&rest[..length], arrival, ends_block && self.blocks.len() == 1);
        self.oldest += HEADER_BYTES + length;
        if ends_block {
            self.blocks.pop_front();
            self.oldest = 0;
            self.charge();
        }
    }

    /// Moves all of `later` behind what is here.
    pub fn append(&mut self, later: &mut Self) {
        self.limit = usize::MAX;
        while !later.is_empty() {
            later.pop(|bytes, arrival, _| self.push(bytes, arrival));
        }
        self.limit = later.limit;
    }

    fn charge(&mut self) {
        self.is_over_budget = !self.lease.cover(self.size());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(queue: &mut Queue) -> Vec<Vec<u8>> {
        let mut pieces = Vec::new();
        while !queue.is_empty() {
            queue.pop(|bytes, _, _| pieces.push(bytes.to_vec()));
        }
        pieces
    }

    #[test]
    fn events_stay_apart_and_bulk_stays_in_order() {
        let budget = Budget::new(usize::MAX);
        let mut queue = Queue::new(usize::MAX, &budget);
        let events: Vec<_> = (1..600).map(|size| vec![size as u8; size * 6]).collect();
        events.iter().for_each(|event| queue.push(event, Stamp::default()));
        assert!(budget.held() >= events.concat().len());
        assert!(drain(&mut queue) == events);
        assert_eq!(budget.held(), 0);
        queue.push(&events.concat(), Stamp::default());
        assert!(drain(&mut queue).concat() == events.concat());
    }

    #[test]
    fn past_the_limit_tiny_pieces_cost_only_their_bytes() {
        let mut queue = Queue::new(1000, &Budget::new(usize::MAX));
        (0..100_000).for_each(|number| queue.push(&[number as u8], Stamp::default()));
        assert!(queue.is_full() && queue.size() < 101_100, "{}", queue.size());
        assert!(drain(&mut queue).concat().into_iter().eq((0..100_000).map(|number| number as u8)));
    }
}
