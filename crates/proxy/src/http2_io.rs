//! A connection as h2 sees it.
//!
//! h2 keeps no stamp with a frame. So it gets one read in each turn of its task, and the streams
//! that it wakes take their frames, and ask when they came, before the next.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Connection;

const FRAME_HEADER: usize = 9;

pub struct Http2Io {
    connection: Connection,
    /// h2 has taken all of one read in this turn of its task.
    has_read: Rc<Cell<bool>>,
}

/// Runs all that `drive` does with the connection, and tells the connection when a turn begins.
pub async fn drive<T>(connection: &Connection, drive: impl AsyncFnOnce(Http2Io) -> T) -> T {
    let has_read = Rc::new(Cell::new(false));
    let mut driving =
        pin!(drive(Http2Io { connection: connection.clone(), has_read: Rc::clone(&has_read) }));
    poll_fn(|cx| {
        has_read.set(false);
        driving.as_mut().poll(cx)
    })
    .await
}

impl AsyncRead for Http2Io {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.has_read.get() {
            ready!(self.connection.poll_readable(cx));
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let mut count = 0;
        while count == 0 {
            let copy = |bytes: &[u8]| {
                if is_one_frame(bytes) {
                    self.connection.take_as_one_write();
                }
                count = bytes.len().min(out.remaining());
                out.put_slice(&bytes[..count]);
                self.has_read.set(count == bytes.len());
                count
            };
            if !ready!(self.connection.poll_read(cx, copy))? {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

fn is_one_frame(bytes: &[u8]) -> bool {
    matches!(*bytes, [a, b, c, ..] if u32::from_be_bytes([0, a, b, c]) as usize + FRAME_HEADER == bytes.len())
}

/// A server may answer and close in the middle of an upload. Hiding a failed write until the
/// reading side ends lets that answer through.
impl AsyncWrite for Http2Io {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection)
            .poll_write(cx, bytes)
            .map(|written| written.or(Ok(bytes.len())))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.connection.poll_flush(cx).map(|_| Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.connection.poll_shutdown(cx)
    }
}
