//! The bounded queue between a body that arrives and the connection that sends it on.
//!
//! Pieces keep their boundaries, since some peers take one read for one event.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};

use super::inbound::{Piece, Tail};
use crate::base::budget::{Budget, Lease};
use crate::base::clock::Stamp;
use crate::observe::Recorder;

/// Smaller pieces are copied. Otherwise each would pin the whole buffer that it was read into.
const COPY_BELOW: usize = 4096;
/// What a queued piece costs beside its bytes.
const PIECE_OVERHEAD: usize = size_of::<(Bytes, Stamp)>();

#[derive(Clone)]
pub struct Channel(Rc<RefCell<State>>);

struct State {
    pieces: VecDeque<(Bytes, Stamp)>,
    tail: Option<Tail>,
    /// The cost of `pieces`, and of the copy that is kept for a replay.
    queued: usize,
    copied: usize,
    limit: usize,
    lease: Lease,
    is_over_budget: bool,
    arena: BytesMut,
    replay: Option<Replay>,
    /// Is told how long each piece waited.
    recorder: Option<Rc<dyn Recorder>>,
    unreported: u64,
    is_abandoned: bool,
    /// Set while a reader on another task has taken everything, and waits for more.
    reader: Option<Waker>,
    writer: Option<Waker>,
    writer_needs_room: bool,
}

struct Replay {
    taken: Vec<(Bytes, Stamp)>,
    limit: usize,
}

impl Channel {
    pub fn new(limit: usize, budget: &Arc<Budget>, recorder: Option<Rc<dyn Recorder>>) -> Self {
        Self(Rc::new(RefCell::new(State {
            pieces: VecDeque::new(),
            tail: None,
            queued: 0,
            copied: 0,
            limit,
            lease: Lease::new(budget),
            is_over_budget: false,
            arena: BytesMut::new(),
            replay: None,
            recorder,
            unreported: 0,
            is_abandoned: false,
            reader: None,
            writer: None,
            writer_needs_room: false,
        })))
    }

    pub fn push(&self, bytes: Bytes, arrival: Stamp) {
        let state = &mut *self.0.borrow_mut();
        if bytes.is_empty() || state.tail.is_some() {
            return;
        }
        let bytes = if bytes.len() < COPY_BELOW { state.copy(&bytes) } else { bytes };
        state.queued += bytes.len() + PIECE_OVERHEAD;
        state.pieces.push_back((bytes, arrival));
        state.charge();
        wake(&mut state.reader);
    }

    /// Only the first tail counts.
    pub fn close(&self, tail: Tail) {
        let state = &mut *self.0.borrow_mut();
        state.tail.get_or_insert(tail);
        state.arena = BytesMut::new();
        wake(&mut state.reader);
    }

    /// Whether the reader has taken everything, and has asked for more.
    pub fn is_awaited(&self) -> bool {
        self.0.borrow().reader.is_some()
    }

    pub fn wake_reader(&self) {
        wake(&mut self.0.borrow_mut().reader);
    }

    /// Reports the wait of pieces that went to the reader's connection without being queued.
    pub fn report_passed(&self, arrival: Stamp, pieces: u64) {
        if let Some(recorder) = &self.0.borrow().recorder {
            recorder.forwarded(Stamp::now().since(arrival), pieces);
        }
    }

    /// If there is none, the task is woken when there is.
    pub fn has_room(&self, cx: &Context) -> bool {
        let state = &mut *self.0.borrow_mut();
        state.writer_needs_room = state.is_full();
        if state.writer_needs_room {
            register(&mut state.writer, cx);
        }
        !state.writer_needs_room
    }

    /// Ready once the reader has gone, whether or not it took everything.
    pub fn poll_abandoned(&self, cx: &Context) -> Poll<()> {
        let state = &mut *self.0.borrow_mut();
        if state.is_abandoned {
            return Poll::Ready(());
        }
        register(&mut state.writer, cx);
        Poll::Pending
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.borrow().is_abandoned
    }

    pub fn abandon(&self) {
        let state = &mut *self.0.borrow_mut();
        (state.is_abandoned, state.reader) = (true, None);
        wake(&mut state.writer);
    }

    /// Whether nothing is left but a plain end, which can then ride on the previous frame.
    pub fn is_at_plain_end(&self) -> bool {
        let state = self.0.borrow();
        state.pieces.is_empty() && matches!(state.tail, Some(Tail::End(None)))
    }

    pub fn next_length(&self) -> Option<usize> {
        self.0.borrow().pieces.front().map(|(bytes, _)| bytes.len())
    }

    /// Takes the next piece, or its first `most` bytes. The tail can be taken again and again.
    pub fn take(&self, most: usize) -> Option<Piece> {
        let state = &mut *self.0.borrow_mut();
        let (bytes, arrival) = match state.pieces.front_mut() {
            None => return state.tail.clone().map(Piece::Tail),
            Some((bytes, arrival)) if bytes.len() > most => (bytes.split_to(most), *arrival),
            Some(_) => {
                state.queued -= PIECE_OVERHEAD;
                state.pieces.pop_front()?
            }
        };
        state.queued -= bytes.len();
        state.report_wait(arrival);
        state.copy_for_replay(&bytes, arrival);
        state.charge();
        if state.writer_needs_room && !state.is_full() {
            wake(&mut state.writer);
        }
        Some(Piece::Data(bytes))
    }

    /// Like `take`, for a reader that the writer's task does not poll after each change.
    pub fn poll_take(&self, cx: &Context) -> Poll<Piece> {
        self.take(usize::MAX).map(Poll::Ready).unwrap_or_else(|| {
            register(&mut self.0.borrow_mut().reader, cx);
            Poll::Pending
        })
    }

    /// From now on, keeps up to `limit` bytes of what is taken, so that it can be sent again.
    pub fn keep_for_replay(&self, limit: usize) {
        self.0.borrow_mut().replay = Some(Replay { taken: Vec::new(), limit });
    }

    pub fn forget_replay(&self) {
        let state = &mut *self.0.borrow_mut();
        (state.replay, state.copied) = (None, 0);
        state.charge();
    }

    /// Puts back all that was taken. Returns false if that is not possible.
    pub fn rewind(&self) -> bool {
        let state = &mut *self.0.borrow_mut();
        let Some(replay) = state.replay.take() else { return false };
        replay.taken.into_iter().rev().for_each(|piece| state.pieces.push_front(piece));
        state.queued += std::mem::take(&mut state.copied);
        state.is_abandoned = false;
        !matches!(state.tail, Some(Tail::Broken(_)))
    }
}

impl State {
    fn copy(&mut self, bytes: &[u8]) -> Bytes {
        // While the reader keeps up, the one allocation is reclaimed each time.
        if !self.arena.try_reclaim(bytes.len()) {
            let room = (bytes.len() + bytes.len() / 4).max(self.queued.min(4 * COPY_BELOW));
            self.arena = BytesMut::with_capacity(room);
        }
        self.arena.extend_from_slice(bytes);
        self.arena.split().freeze()
    }

    /// The pieces of one arrival are reported together, when the last of them is taken.
    fn report_wait(&mut self, arrival: Stamp) {
        let Some(recorder) = &self.recorder else { return };
        self.unreported += 1;
        if self.pieces.front().is_none_or(|(_, next)| *next != arrival) {
            recorder.forwarded(Stamp::now().since(arrival), std::mem::take(&mut self.unreported));
        }
    }

    fn copy_for_replay(&mut self, bytes: &Bytes, arrival: Stamp) {
        let Some(replay) = &mut self.replay else { return };
        self.copied += bytes.len() + PIECE_OVERHEAD;
        replay.taken.push((bytes.clone(), arrival));
        if self.copied > replay.limit || self.is_over_budget {
            (self.replay, self.copied) = (None, 0);
        }
    }

    fn charge(&mut self) {
        self.is_over_budget = !self.lease.cover(self.queued + self.copied);
    }

    fn is_full(&self) -> bool {
        self.queued > 0 && (self.queued >= self.limit || self.is_over_budget)
    }
}

fn register(slot: &mut Option<Waker>, cx: &Context) {
    if !slot.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
        *slot = Some(cx.waker().clone());
    }
}

fn wake(slot: &mut Option<Waker>) {
    if let Some(waker) = slot.take() {
        waker.wake();
    }
}
