//! Writes the chunks of an HTTP/1.1 reply straight to the client's socket, while hyper waits for
//! more with nothing in its buffer.
//!
//! The bytes are those that hyper would have written. Going through it means waking the
//! connection's task and touching its cold state, which for one token costs more than measuring it.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{Version, response};

use super::channel::Channel;
use crate::base::clock::Stamp;
use crate::net::Wire;

/// The most that one write holds, and so the most that can be left over from one.
const BATCH_BYTES: usize = 16 * 1024;
/// A size line for that much, and the line end after the data.
const FRAMING_BYTES: usize = "4000\r\n\r\n".len();

pub struct Shortcut {
    wire: Rc<Wire>,
    /// Held only from the first piece of a turn to its end.
    batch: Option<Box<Batch>>,
}

/// Pieces in chunked coding.
#[derive(Default)]
struct Batch {
    coded: Vec<u8>,
    pieces: Vec<(Range<usize>, Stamp)>,
}

// One batch serves all the streams of a thread, and so stays in the cache.
thread_local!(static SPARE: Cell<Option<Box<Batch>>> = const { Cell::new(None) });

impl Shortcut {
    /// Only for a reply that hyper is sure to send in chunks, on a connection without TLS.
    pub fn for_reply(head: &response::Parts, plain_wire: &Rc<Wire>) -> Option<Self> {
        let mut codings = head.headers.get_all(TRANSFER_ENCODING).into_iter();
        let is_chunked = head.version == Version::HTTP_11
            && !head.headers.contains_key(CONTENT_LENGTH)
            && codings.all(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
        is_chunked.then(|| Self { wire: Rc::clone(plain_wire), batch: None })
    }

    /// Keeps a piece for `write`, or else queues it for hyper, behind those that were kept.
    pub fn push(&mut self, bytes: Bytes, arrival: Stamp, queue: &Channel) {
        if self.batch.is_none() && queue.is_awaited() && self.wire.is_flushed() {
            self.batch = Some(SPARE.take().unwrap_or_default());
        }
        if !self.batch.as_mut().is_some_and(|batch| batch.add(&bytes, arrival)) {
            self.hand_back(queue);
            queue.push(bytes, arrival);
        }
    }

    /// Call before the task yields, since hyper may have its turn then.
    pub fn write(&mut self, queue: &Channel) {
        let Some(batch) = self.batch.take() else { return };
        for same_arrival in batch.pieces.chunk_by(|(_, one), (_, next)| one == next) {
            queue.report_passed(same_arrival[0].1, same_arrival.len() as u64);
        }
        if !batch.coded.is_empty() {
            self.wire.write_now(&batch.coded);
        }
        if !self.wire.is_flushed() {
            queue.wake_reader();
        }
        batch.recycle();
    }

    /// Leaves the kept pieces to hyper, so that they share a write with what follows them.
    pub fn hand_back(&mut self, queue: &Channel) {
        let Some(batch) = self.batch.take() else { return };
        for (range, arrival) in &batch.pieces {
            queue.push(Bytes::copy_from_slice(&batch.coded[range.clone()]), *arrival);
        }
        batch.recycle();
    }
}

impl Batch {
    /// Returns false if the piece does not fit.
    fn add(&mut self, bytes: &[u8], arrival: Stamp) -> bool {
        if self.coded.len() + bytes.len() + FRAMING_BYTES > BATCH_BYTES {
            return false;
        }
        // An empty chunk would end the body.
        let Some(top_digit) = bytes.len().checked_ilog2().map(|bit| bit / 4) else { return true };
        let digit = |place: u32| b"0123456789ABCDEF"[bytes.len() >> (4 * place) & 0xF];
        self.coded.extend((0..=top_digit).rev().map(digit));
        self.coded.extend_from_slice(b"\r\n");
        let start = self.coded.len();
        self.coded.extend_from_slice(bytes);
        self.pieces.push((start..self.coded.len(), arrival));
        self.coded.extend_from_slice(b"\r\n");
        true
    }

    fn recycle(mut self: Box<Self>) {
        self.coded.clear();
        self.pieces.clear();
        SPARE.set(Some(self));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::task::{Context, Wake, Waker};

    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::base::budget::Budget;
    use crate::net::Stamped;

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }

    /// Otherwise the rest of a token would wait for the next one.
    #[tokio::test]
    async fn hyper_is_woken_just_when_a_write_leaves_something_over() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let unread =
            Stamped::new(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        let (head, ()) = http::Response::new(()).into_parts();
        let mut shortcut = Shortcut::for_reply(&head, unread.wire()).unwrap();
        let (queue, woken) = (Channel::new(1, &Budget::new(0), None), Arc::new(Woken::default()));
        let waker = Waker::from(Arc::clone(&woken));
        assert!(queue.poll_take(&Context::from_waker(&waker)).is_pending());
        while unread.wire().is_flushed() {
            assert!(!woken.0.load(Relaxed));
            shortcut.push(Bytes::from_static(&[0; 10_000]), Stamp::default(), &queue);
            shortcut.write(&queue);
            assert_eq!(queue.next_length(), None);
        }
        assert!(woken.0.load(Relaxed));
    }

    #[test]
    fn a_piece_of_any_size_that_fits_is_one_chunk() {
        for length in 1..=BATCH_BYTES - FRAMING_BYTES {
            let (mut batch, piece) = (Batch::default(), "x".repeat(length));
            assert!(batch.add(piece.as_bytes(), Stamp::default()));
            assert!(batch.coded == format!("{length:X}\r\n{piece}\r\n").as_bytes(), "{length}");
        }
    }

    #[test]
    fn neither_an_empty_piece_nor_one_too_many_is_coded() {
        let mut batch = Batch::default();
        assert!(batch.add(b"", Stamp::default()));
        assert!(batch.add(b"ab", Stamp::default()));
        assert!(!batch.add(&[0; BATCH_BYTES - FRAMING_BYTES], Stamp::default()));
        assert_eq!((&batch.coded[..], batch.pieces.len()), (&b"2\r\nab\r\n"[..], 1));
    }
}
