//! The bytes that a connection has yet to write.

use std::cell::Cell;
use std::io::{self, Write};
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::net::TcpStream;

/// About the most that one write holds, and so the most that can be left over from one.
const BATCH_BYTES: usize = 32 * 1024;
const MOST_SPARE_BYTES: usize = 8 * 1024;

// The buffer that was written last, for whichever connection of this thread writes next.
thread_local!(static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

#[derive(Default)]
pub struct Outbox {
    /// It goes to `SPARE` once it is written, so that all streams go through the same warm memory.
    staged: Vec<u8>,
    is_blocked: bool,
    pub written: u64,
    pub failure: Option<io::ErrorKind>,
}

impl Outbox {
    pub fn stage(&mut self, bytes: &[u8]) {
        if self.staged.capacity() == 0 {
            self.staged = SPARE.take();
        }
        self.staged.extend_from_slice(bytes);
    }

    /// Writes what the socket takes of a piece that is too large to share a write, and returns the
    /// rest. That spares bulk a copy.
    pub fn write_if_large<'a>(&mut self, stream: &TcpStream, bytes: &'a [u8]) -> &'a [u8] {
        if bytes.len() <= MOST_SPARE_BYTES || !self.is_flushed() || self.failure.is_some() {
            return bytes;
        }
        let count = send(stream, bytes).unwrap_or_else(|error| {
            self.failure = Some(error.kind()).filter(|kind| *kind != io::ErrorKind::WouldBlock);
            0
        });
        self.written += count as u64;
        &bytes[count..]
    }

    pub fn has_room(&self) -> bool {
        !self.is_blocked && self.staged.len() < BATCH_BYTES
    }

    pub fn is_flushed(&self) -> bool {
        !self.is_blocked && self.staged.is_empty()
    }

    pub fn poll_flush(
        &mut self,
        cx: &mut Context,
        stream: &TcpStream,
        mut tls: Option<&mut rustls::Connection>,
    ) -> Poll<io::Result<()>> {
        while self.failure.is_none()
            && (!self.staged.is_empty() || tls.as_ref().is_some_and(|tls| tls.wants_write()))
        {
            if self.is_blocked {
                _ = ready!(stream.poll_write_ready(cx));
            }
            let mut socket = Writer { stream, was_blocked: self.is_blocked };
            let written = match &mut tls {
                Some(tls) => {
                    let plain = std::mem::take(&mut self.staged);
                    tls.writer().write_all(&plain).and_then(|()| tls.write_tls(&mut socket))
                }
                None => socket.write(&self.staged).inspect(|count| _ = self.staged.drain(..*count)),
            };
            self.is_blocked =
                matches!(&written, Err(error) if error.kind() == io::ErrorKind::WouldBlock);
            match written {
                Ok(count) => self.written += count as u64,
                Err(_) if self.is_blocked => {}
                Err(error) => self.failure = Some(error.kind()),
            }
        }
        let mut emptied = std::mem::take(&mut self.staged);
        // A blocked connection keeps its buffer, so a large one is not passed on.
        if (1..=MOST_SPARE_BYTES).contains(&emptied.capacity()) {
            emptied.clear();
            SPARE.set(emptied);
        }
        Poll::Ready(self.failure.map_or(Ok(()), |kind| Err(kind.into())))
    }
}

/// Bypasses the C library, whose `send` prepares for the thread's cancellation each time.
fn send(stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(stream, bytes, rustix::net::SendFlags::empty())?)
}

/// Goes through the runtime only once the socket has been full, which it hardly ever is.
struct Writer<'a> {
    stream: &'a TcpStream,
    was_blocked: bool,
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.was_blocked { self.stream.try_write(bytes) } else { send(self.stream, bytes) }
    }

    fn write_vectored(&mut self, slices: &[io::IoSlice]) -> io::Result<usize> {
        match slices {
            [only] => self.write(only),
            _ if self.was_blocked => self.stream.try_write_vectored(slices),
            _ => SockRef::from(self.stream).send_vectored(slices),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
