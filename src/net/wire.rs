//! What a connection's owner can still see and do once an HTTP library has taken the connection.

use std::cell::{Cell, Ref, RefCell};
use std::io;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::base::clock::Stamp;

#[derive(Default)]
pub struct Wire {
    /// `None` once the connection has been dropped, which must close it whoever still looks on.
    socket: RefCell<Option<TcpStream>>,
    arrival: Cell<Stamp>,
    bytes_read: Cell<u64>,
    bytes_written: Cell<u64>,
    awaits_bytes: Cell<bool>,
    unflushed: Cell<bool>,
    /// Several exchanges can be winding up on one connection.
    awaits_flush: RefCell<Vec<Waker>>,
    /// What `write_now` could not write. It goes before anything else.
    owed: RefCell<Bytes>,
}

impl Wire {
    pub(super) fn new(socket: TcpStream) -> Self {
        Self { socket: RefCell::new(Some(socket)), ..Self::default() }
    }

    pub(super) fn socket(&self) -> io::Result<Ref<'_, TcpStream>> {
        Ref::filter_map(self.socket.borrow(), Option::as_ref)
            .map_err(|_| io::ErrorKind::NotConnected.into())
    }

    pub(super) fn close(&self) {
        self.socket.take();
        self.owed.take();
        self.flushed();
    }

    /// When the bytes of the latest read arrived.
    pub fn arrival(&self) -> Stamp {
        self.arrival.get()
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    pub fn bytes_written(&self) -> u64 {
        self.bytes_written.get()
    }

    pub(super) fn note_read(&self, count: usize, arrival: Stamp) {
        self.bytes_read.update(|sum| sum + count as u64);
        self.arrival.update(|last| last.max(arrival));
    }

    /// Whether the reader is waiting for more, and so would notice if the peer closed.
    pub fn awaits_bytes(&self) -> bool {
        self.awaits_bytes.get()
    }

    pub fn poll_readable(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        let readiness = self.socket()?.poll_read_ready(cx);
        self.awaits_bytes.set(readiness.is_pending());
        readiness
    }

    /// Whether the peer has closed, even behind bytes that we have not read.
    pub fn peer_has_closed(&self) -> bool {
        let readiness = || self.socket().ok()?.ready(Interest::READABLE).now_or_never()?.ok();
        readiness().is_some_and(|ready| ready.is_read_closed())
    }

    /// Writes past the library, which must have nothing in its own buffers. What the socket does
    /// not take goes out with the library's next write or flush, and so does any error.
    pub fn write_now(&self, bytes: &[u8]) {
        let sent = self.socket().and_then(|socket| SockRef::from(&*socket).send(bytes));
        let count = sent.unwrap_or(0);
        self.bytes_written.update(|sum| sum + count as u64);
        if count < bytes.len() {
            self.owed.replace(Bytes::copy_from_slice(&bytes[count..]));
            self.expect_flush();
        }
    }

    pub(super) fn poll_write_with(
        &self,
        cx: &mut Context,
        write: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let socket = self.socket()?;
        loop {
            if socket.poll_write_ready(cx)?.is_pending() {
                self.expect_flush();
                return Poll::Pending;
            }
            match write(&socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
                Ok(count) => {
                    self.bytes_written.update(|sum| sum + count as u64);
                    return Poll::Ready(Ok(count));
                }
            }
        }
    }

    pub(super) fn poll_write_owed(&self, cx: &mut Context) -> Poll<io::Result<()>> {
        let owed = &mut *self.owed.borrow_mut();
        while !owed.is_empty() {
            match ready!(self.poll_write_with(cx, |socket| socket.try_write(owed)))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count if count < owed.len() => owed.advance(count),
                _ => *owed = Bytes::new(),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Notes that output is on its way to the socket, through buffers that we cannot see.
    pub fn expect_flush(&self) {
        self.unflushed.set(true);
    }

    pub fn is_flushed(&self) -> bool {
        !self.unflushed.get()
    }

    pub fn poll_flushed(&self, cx: &Context) -> Poll<()> {
        if self.is_flushed() {
            return Poll::Ready(());
        }
        let mut waiting = self.awaits_flush.borrow_mut();
        if !waiting.iter().any(|waker| waker.will_wake(cx.waker())) {
            waiting.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Everything was written, or never will be.
    pub(super) fn flushed(&self) {
        if self.unflushed.replace(false) {
            self.awaits_flush.take().into_iter().for_each(Waker::wake);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::net::{Connection, Stamped};

    #[tokio::test(flavor = "local", start_paused = true)]
    async fn a_flush_wakes_every_task_that_waits_for_it() {
        let wire = std::rc::Rc::new(Wire::default());
        wire.expect_flush();
        let wait = |wire: std::rc::Rc<Wire>| std::future::poll_fn(move |cx| wire.poll_flushed(cx));
        let tasks = [wire.clone(), wire.clone()].map(|wire| tokio::task::spawn_local(wait(wire)));
        let second = std::time::Duration::from_secs(1);
        tokio::time::sleep(second).await;
        wire.flushed();
        tokio::time::sleep(second).await;
        assert!(tasks.iter().all(|task| task.is_finished()));
    }

    #[tokio::test]
    async fn what_a_full_socket_did_not_take_goes_out_first() {
        for later in [&b""[..], b"later"] {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let mut reader = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            let (socket, _) = listener.accept().await.unwrap();
            SockRef::from(&socket).set_send_buffer_size(4096).unwrap();
            let mut writer = Connection::plain(Stamped::new(socket));
            let wire = writer.wire();
            let first: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
            wire.write_now(&first);
            assert!(!wire.is_flushed());

            let write = async move {
                writer.write_all(later).await.unwrap();
                writer.flush().await.unwrap();
            };
            // The read ends only if dropping the writer closes the socket, although `wire` lives.
            let mut read = Vec::new();
            tokio::join!(write, reader.read_to_end(&mut read)).1.unwrap();
            assert!(read == [&first, later].concat());
            assert_eq!(wire.bytes_written(), read.len() as u64);
        }
    }
}
