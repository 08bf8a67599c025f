//! A stamped connection, plain or under TLS. It owns no buffer while it has nothing to hold.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::arrivals::Timing;
use super::outbox::Outbox;
use super::socket::Socket;
use super::tls::{HTTP2, decrypt};
use crate::runtime::clock;
use base::time::{Arrival, Stamp};

/// The most that one read takes, and so about the most that is parsed before others get a turn.
pub const READ_BYTES: usize = 32 * 1024;

/// A handle. The socket closes with the last one.
#[derive(Clone)]
pub struct Connection(Rc<RefCell<State>>);

struct State {
    socket: Socket,
    opened: Stamp,
    tls: Option<Box<rustls::Connection>>,
    outbox: Outbox,
    /// Bytes that were read and not taken, oldest first. It is seldom more than one read's.
    unread: Vec<(Bytes, Timing)>,
    /// If the bytes that `poll_read` gave last came from `unread`, this is their timing. Otherwise the socket has it.
    earlier_timing: Option<Timing>,
    /// How the connection ended, if it has. That is reported once all of `unread` has been taken.
    ending: Option<Result<(), io::ErrorKind>>,
}

// One pair of buffers serves all the connections of a thread, and so stays in the cache.
thread_local!(static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) });

struct Scratch {
    received: [u8; READ_BYTES],
    decrypted: Vec<u8>,
}

impl Connection {
    pub fn new(stream: TcpStream) -> Self {
        Self(Rc::new(RefCell::new(State {
            socket: Socket::new(stream),
            opened: clock::now(),
            tls: None,
            outbox: Outbox::default(),
            unread: Vec::new(),
            earlier_timing: None,
            ending: None,
        })))
    }

    pub fn opened(&self) -> Stamp {
        self.0.borrow().opened
    }

    pub async fn secure(&self, tls: impl Into<rustls::Connection>) -> io::Result<()> {
        // The outbox bounds what TLS is given, so that needs no limit of its own.
        self.0.borrow_mut().tls.insert(Box::new(tls.into())).set_buffer_limit(None);
        loop {
            poll_fn(|cx| self.poll_flush(cx)).await?;
            if !self.0.borrow().tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
                return Ok(());
            }
            if !poll_fn(|cx| self.poll_fill(cx)).await.unwrap_or(false) {
                // Tells the peer why, if that can be done at once.
                _ = poll_fn(|cx| self.poll_flush(cx)).now_or_never();
                let tls = &mut self.0.borrow_mut().tls;
                let reason = tls.as_mut().and_then(|tls| tls.process_new_packets().err());
                return Err(reason.map_or(io::ErrorKind::UnexpectedEof.into(), io::Error::other));
            }
        }
    }

    pub fn prefetch(&self) {
        base::prefetch(&*self.0);
    }

    pub fn negotiated_http2(&self) -> bool {
        self.0.borrow().tls.as_ref().is_some_and(|tls| tls.alpn_protocol() == Some(HTTP2))
    }

    /// Lends what one read brings to `take`, which returns how much it took. The rest is lent again
    /// next time. False means that the peer has closed.
    pub fn poll_read(
        &self,
        cx: &mut Context,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Poll<io::Result<bool>> {
        let Some((mut bytes, timing)) = self.0.borrow_mut().next_unread() else {
            return self.poll_receive(cx, take);
        };
        bytes.advance(take(&bytes));
        if !bytes.is_empty() {
            self.0.borrow_mut().unread.insert(0, (bytes, timing));
        }
        Poll::Ready(Ok(true))
    }

    /// Reads once more, and keeps that for `poll_read`.
    pub fn poll_fill(&self, cx: &mut Context) -> Poll<io::Result<bool>> {
        self.poll_receive(cx, |_| 0)
    }

    fn poll_receive(
        &self,
        cx: &mut Context,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Poll<io::Result<bool>> {
        let mut state = self.0.borrow_mut();
        if let Some(ending) = state.ending {
            return Poll::Ready(ending.map(|()| false).map_err(Into::into));
        }
        let fresh = || Box::new(Scratch { received: [0; READ_BYTES], decrypted: Vec::new() });
        let mut scratch = SCRATCH.take().unwrap_or_else(fresh);
        let received = state.poll_receive(cx, &mut scratch);
        drop(state);
        let progress = received.map(|bytes| {
            let taken = if bytes.is_empty() { 0 } else { take(bytes) };
            if taken < bytes.len() {
                let state = &mut *self.0.borrow_mut();
                let timing = state.earlier_timing.unwrap_or_else(|| state.socket.timing());
                state.unread.push((Bytes::copy_from_slice(&bytes[taken..]), timing));
            }
            Ok(true)
        });
        SCRATCH.set(Some(scratch));
        progress
    }

    /// Up to `most` of the bytes that wait for `poll_read`.
    pub fn peek(&self, most: usize) -> Vec<u8> {
        self.0.borrow().unread.iter().flat_map(|(bytes, _)| bytes).copied().take(most).collect()
    }

    pub fn has_unread(&self) -> bool {
        !self.0.borrow().unread.is_empty()
    }

    /// Ready if `poll_read` might be.
    pub fn poll_readable(&self, cx: &mut Context) -> Poll<()> {
        let state = self.0.borrow();
        if !state.unread.is_empty() || state.ending.is_some() {
            return Poll::Ready(());
        }
        state.socket.stream.poll_read_ready(cx).map(drop)
    }

    /// When the bytes that were lent last arrived.
    pub fn arrival(&self) -> Arrival {
        let state = &mut *self.0.borrow_mut();
        state.earlier_timing.unwrap_or_else(|| state.socket.timing()).all
    }

    /// When the last byte of those arrived. The kernel stamps that byte, so this needs no system call and is more often exact.
    pub fn end_arrival(&self) -> Arrival {
        let state = self.0.borrow();
        let timing = state.earlier_timing.unwrap_or(state.socket.rough_timing());
        if timing.end_is_exact { timing.all.latest.into() } else { timing.all }
    }

    /// The caller knows that the peer sent the latest bytes in one write, so they all get the last one's arrival.
    pub fn take_as_one_write(&self) {
        let all = self.end_arrival();
        self.0.borrow_mut().earlier_timing = Some(Timing { all, end_is_exact: false });
    }

    /// See `Socket::keep_segments_apart`.
    pub fn keep_segments_apart(&self, keeps_segments_apart: bool) {
        self.0.borrow_mut().socket.keep_segments_apart(keeps_segments_apart);
    }

    /// Ready once the peer has closed, even behind bytes that nobody has asked for yet.
    pub fn poll_closed(&self, cx: &mut Context) -> Poll<()> {
        let state = self.0.borrow();
        if state.ending.is_some() {
            return Poll::Ready(());
        }
        let stream = &state.socket.stream;
        _ = ready!(stream.poll_read_ready(cx));
        let readiness = stream.ready(Interest::READABLE).now_or_never();
        if readiness.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed())) {
            return Poll::Ready(());
        }
        // Under TLS a close is a message, so some reading ahead is needed to see it.
        if state.unread.len() < 2 {
            drop(state);
            _ = ready!(self.poll_fill(cx));
        } else {
            drop(state);
            self.0.borrow_mut().socket.await_news();
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Whether the peer has neither closed nor written. This asks the kernel, since tokio learns of that only between tasks.
    pub fn is_quiet(&self) -> bool {
        let state = self.0.borrow();
        let peeked = SockRef::from(&state.socket.stream).peek(&mut [MaybeUninit::uninit()]);
        let is_empty = peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        is_empty && state.unread.is_empty() && state.ending.is_none()
    }

    /// Keeps bytes for the next flush, so that those of one turn share a write.
    pub fn stage(&self, bytes: &[u8]) {
        self.0.borrow_mut().outbox.stage(bytes);
    }

    /// Like `stage`, but some of the bytes may be written at once.
    pub fn put(&self, bytes: &[u8]) {
        let State { socket, tls, outbox, .. } = &mut *self.0.borrow_mut();
        let rest = if tls.is_none() { outbox.write_if_large(&socket.stream, bytes) } else { bytes };
        outbox.stage(rest);
    }

    /// Whether the socket took all that it was offered, and not much has been staged since.
    pub fn has_room(&self) -> bool {
        self.0.borrow().outbox.has_room()
    }

    pub fn is_flushed(&self) -> bool {
        self.0.borrow().outbox.is_flushed()
    }

    pub fn bytes_written(&self) -> u64 {
        self.0.borrow().outbox.written
    }

    /// After an error, whatever is staged is discarded, and reading goes on.
    pub fn poll_flush(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        let State { socket, tls, outbox, .. } = &mut *self.0.borrow_mut();
        outbox.poll_flush(cx, &socket.stream, tls.as_deref_mut())
    }

    pub fn poll_shutdown(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        if let Some(tls) = &mut self.0.borrow_mut().tls {
            tls.send_close_notify();
        }
        ready!(self.poll_flush(cx))?;
        Poll::Ready(
            SockRef::from(&self.0.borrow().socket.stream).shutdown(std::net::Shutdown::Write),
        )
    }

    /// Closes so that the peer gets all that we wrote. Closing with its bytes unread would reset
    /// the connection and could destroy our last ones.
    pub async fn close_gently(self, patience: Duration) {
        let close = async {
            poll_fn(|cx| self.poll_shutdown(cx)).await?;
            while poll_fn(|cx| self.poll_read(cx, <[u8]>::len)).await? {}
            io::Result::Ok(())
        };
        _ = tokio::time::timeout(patience, close).await;
    }

    /// Closes with a reset, the only sign of a break where a body ends with its connection.
    pub async fn reset(self) {
        // A reset discards what the kernel has not sent yet.
        tokio::time::sleep(Duration::from_millis(100)).await;
        _ = SockRef::from(&self.0.borrow().socket.stream).set_linger(Some(Duration::ZERO));
    }
}

impl State {
    fn next_unread(&mut self) -> Option<(Bytes, Timing)> {
        let (bytes, timing) = (!self.unread.is_empty()).then(|| self.unread.remove(0))?;
        if self.unread.is_empty() {
            self.unread.shrink_to_fit();
        }
        self.earlier_timing = Some(timing);
        Some((bytes, timing))
    }

    /// No bytes may come of a read: it may have found the end, or only part of a TLS record.
    fn poll_receive<'a>(&mut self, cx: &mut Context, scratch: &'a mut Scratch) -> Poll<&'a [u8]> {
        let received = ready!(self.socket.poll_receive(cx, &mut scratch.received));
        self.earlier_timing = None;
        let ending = match (received, &mut self.tls) {
            (Err(error), _) => Err(error.kind()),
            // Many servers close TLS without `close_notify`, and their clients take that for an end.
            // A failed write has consumed the error that this read would have found.
            (Ok(0), _) => self.outbox.failure.map_or(Ok(()), Err),
            (Ok(count), None) => return Poll::Ready(&scratch.received[..count]),
            (Ok(count), Some(tls)) => {
                scratch.decrypted.clear();
                self.ending = decrypt(tls, &scratch.received[..count], &mut scratch.decrypted);
                return Poll::Ready(&scratch.decrypted);
            }
        };
        self.ending = Some(ending);
        Poll::Ready(&[])
    }
}
