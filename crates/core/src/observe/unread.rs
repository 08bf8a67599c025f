//! Bytes that are on their way to the other side, and that we read only once they have left.

use std::cell::Cell;

use super::exchange::Direction;
use base::time::Arrival;

thread_local! {
    /// An exchange holds one only for a moment, so a thread needs about one.
    static SPARE: Cell<Option<Box<Unread>>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Unread {
    bytes: Vec<u8>,
    /// Each with where it ends in `bytes`.
    pieces: Vec<(Direction, Arrival, usize)>,
    /// The request's body ended after these pieces.
    pub ends_request: bool,
}

impl Unread {
    pub fn empty() -> Box<Self> {
        SPARE.take().unwrap_or_default()
    }

    pub fn size(&self) -> usize {
        self.bytes.len() + self.pieces.len() * size_of::<(Direction, Arrival, usize)>()
    }

    pub fn push(&mut self, direction: Direction, bytes: &[u8], at: Arrival) {
        self.bytes.extend_from_slice(bytes);
        match self.pieces.last_mut() {
            Some((earlier, then, end)) if (*earlier, *then) == (direction, at) => {
                *end = self.bytes.len()
            }
            _ => self.pieces.push((direction, at, self.bytes.len())),
        }
    }

    pub fn read(mut self: Box<Self>, mut read: impl FnMut(Direction, &[u8], Arrival)) {
        let mut start = 0;
        for (direction, at, end) in self.pieces.drain(..) {
            read(direction, &self.bytes[start..end], at);
            start = end;
        }
        self.bytes.clear();
        self.ends_request = false;
        SPARE.set(Some(self));
    }
}
