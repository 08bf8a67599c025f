//! A TCP stream that knows when the bytes that it reads arrived.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::Wire;
use crate::base::clock::Stamp;

/// The most that one read takes, and so the most that one stream parses before others get a turn.
const READ_BYTES: usize = 64 * 1024;

static HAS_KERNEL_STAMPS: AtomicBool = AtomicBool::new(cfg!(target_os = "linux"));

/// `kernel` for receive timestamps, or `read` for the time of each read.
pub fn clock_name() -> &'static str {
    if HAS_KERNEL_STAMPS.load(Relaxed) { "kernel" } else { "read" }
}

/// Sets a socket up for token streams. It still carries traffic if it refuses any of this.
pub fn prepare(socket: &impl AsFd, peer_may_vanish: bool) {
    enable_stamps(socket);
    _ = SockRef::from(socket).set_tcp_nodelay(true);
    if peer_may_vanish {
        // With no deadline on silence, only the kernel can notice that.
        let probes = TcpKeepalive::new().with_time(Duration::from_secs(60));
        _ = SockRef::from(socket).set_tcp_keepalive(&probes);
    }
}

pub struct Stamped {
    wire: Rc<Wire>,
    reads_past_write_errors: bool,
    write_error: Option<io::ErrorKind>,
}

impl Stamped {
    pub fn new(stream: TcpStream) -> Self {
        Self { wire: Rc::new(Wire::new(stream)), reads_past_write_errors: false, write_error: None }
    }

    /// A server may answer and close in the middle of an upload. Hiding the failed write until the
    /// reading side ends lets that answer through.
    pub fn read_past_write_errors(mut self) -> Self {
        self.reads_past_write_errors = true;
        self
    }

    pub fn wire(&self) -> &Rc<Wire> {
        &self.wire
    }

    pub fn with_socket<T>(&self, call: impl FnOnce(SockRef) -> io::Result<T>) -> io::Result<T> {
        call(SockRef::from(&*self.wire.socket()?))
    }

    fn write_with(
        &mut self,
        cx: &mut Context,
        offered: usize,
        write: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.wire.poll_write_owed(cx))?;
        Poll::Ready(match ready!(self.wire.poll_write_with(cx, write)) {
            Err(error) if self.reads_past_write_errors => {
                self.write_error.get_or_insert(error.kind());
                Ok(offered)
            }
            result => result,
        })
    }

    /// Reads through one buffer per thread, so that a stream's own buffer is touched only as far
    /// as its data goes.
    fn read_now(&self, socket: &TcpStream, out: &mut ReadBuf) -> io::Result<usize> {
        thread_local!(static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into()));
        SCRATCH.with_borrow_mut(|scratch| {
            let room = out.remaining().min(READ_BYTES);
            let (count, stamp) = receive(socket, &mut scratch[..room])?;
            if count > 0 {
                out.put_slice(&scratch[..count]);
                self.wire.note_read(count, stamp.unwrap_or_else(Stamp::now));
            }
            Ok(count)
        })
    }
}

impl AsyncRead for Stamped {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let room = out.remaining().min(READ_BYTES);
        loop {
            ready!(self.wire.poll_readable(cx))?;
            let (socket, mut read) = (self.wire.socket()?, None);
            let result = socket.try_io(Interest::READABLE, || {
                let count = *read.insert(self.read_now(&socket, out)?);
                // A short read emptied the socket. Saying so saves a second read for each chunk.
                if count > 0 && count < room {
                    Err(io::ErrorKind::WouldBlock.into())
                } else {
                    Ok(())
                }
            });
            return Poll::Ready(match (read, result) {
                (Some(0), _) => self.write_error.map_or(Ok(()), |kind| Err(kind.into())),
                (Some(_), _) => Ok(()),
                (None, Err(error)) if error.kind() == io::ErrorKind::WouldBlock => continue,
                (None, failure) => failure,
            });
        }
    }
}

impl AsyncWrite for Stamped {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write_with(cx, bytes.len(), |stream| stream.try_write(bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let offered = slices.iter().map(|slice| slice.len()).sum();
        self.write_with(cx, offered, |stream| stream.try_write_vectored(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.wire.poll_write_owed(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.with_socket(|socket| socket.shutdown(std::net::Shutdown::Write)))
    }
}

impl Drop for Stamped {
    fn drop(&mut self) {
        self.wire.close();
    }
}

#[cfg(target_os = "linux")]
fn enable_stamps(socket: &impl AsFd) {
    use nix::sys::socket::{setsockopt, sockopt::ReceiveTimestampns};
    // Fixes the start of our own clock, so that no stamp can lie before it.
    Stamp::now();
    if setsockopt(socket, ReceiveTimestampns, &true).is_err() {
        HAS_KERNEL_STAMPS.store(false, Relaxed);
    }
}

#[cfg(target_os = "linux")]
fn receive(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<(usize, Option<Stamp>)> {
    use std::os::fd::AsRawFd;

    use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
    use nix::sys::time::TimeValLike;

    #[repr(align(8))]
    struct Control([u8; 64]);

    let (mut control, mut slices) = (Control([0; 64]), [io::IoSliceMut::new(buffer)]);
    let message =
        recvmsg::<()>(stream.as_raw_fd(), &mut slices, Some(&mut control.0), MsgFlags::empty())?;
    let stamp = match message.cmsgs().ok().and_then(|mut controls| controls.next()) {
        Some(ControlMessageOwned::ScmTimestampns(time)) => {
            Some(crate::base::clock::from_kernel(time.num_nanoseconds()))
        }
        _ => None,
    };
    // Some sandboxes accept the option and never stamp, so the metric follows what reads bring.
    if message.bytes > 0 && HAS_KERNEL_STAMPS.load(Relaxed) != stamp.is_some() {
        HAS_KERNEL_STAMPS.store(stamp.is_some(), Relaxed);
    }
    Ok((message.bytes, stamp))
}

#[cfg(not(target_os = "linux"))]
fn enable_stamps(_: &impl AsFd) {}

#[cfg(not(target_os = "linux"))]
fn receive(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<(usize, Option<Stamp>)> {
    Ok((io::Read::read(&mut &*SockRef::from(stream), buffer)?, None))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::Write;

    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn bytes_are_stamped_when_they_arrive_and_not_when_they_are_read() {
        let listener = crate::net::listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        // The kernel turns stamping on a moment after the first socket asks for it.
        for _ in 0..100 {
            let mut client = std::net::TcpStream::connect(address).unwrap();
            let before_write = Stamp::now();
            client.write_all(b"x").unwrap();
            std::thread::sleep(Duration::from_millis(20));
            let before_accept = Stamp::now();
            let mut stream = Stamped::new(crate::net::accept(&listener).await);
            stream.read_u8().await.unwrap();
            if (before_write..before_accept).contains(&stream.wire().arrival()) {
                return;
            }
        }
        panic!("no byte was stamped while it waited in the accept queue");
    }
}
