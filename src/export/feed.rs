//! The queue from one worker to the explaining thread. Sending takes no lock.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use super::store::open_requests::OpenRequest;
use crate::explain::{Event, Key};
use crate::record::Record;

/// Seconds of a saturated worker. Past it, requests go unexplained.
const MOST_QUEUED: usize = 1 << 19;

pub enum Message {
    Opened(Arc<OpenRequest>),
    Event(Key, Event),
    /// Without a record if it turned out to be no generation.
    Closed(Key, Option<Box<Record>>),
    /// Answered once all that has ended is published.
    Flush(mpsc::Sender<()>),
}

#[repr(align(128))]
pub struct Feed {
    sender: mpsc::Sender<Message>,
    queued: AtomicUsize,
}

impl Feed {
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (sender, receiver) = mpsc::channel();
        (Self { sender, queued: AtomicUsize::new(0) }, receiver)
    }

    pub fn is_full(&self) -> bool {
        self.queued.load(Relaxed) >= MOST_QUEUED
    }

    pub fn send(&self, message: Message) {
        self.queued.fetch_add(1, Relaxed);
        _ = self.sender.send(message);
    }

    pub fn note_taken(&self, count: usize) {
        self.queued.fetch_sub(count, Relaxed);
    }
}
