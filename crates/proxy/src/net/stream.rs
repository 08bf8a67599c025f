//! A connection as the byte stream that libraries expect.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Connection;

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        while out.filled().len() == before && out.remaining() > 0 {
            let copy = |bytes: &[u8]| {
                let count = bytes.len().min(out.remaining());
                out.put_slice(&bytes[..count]);
                count
            };
            if !ready!(Connection::poll_read(&self, cx, copy))? {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !self.has_room() {
            ready!(Connection::poll_flush(&self, cx))?;
        }
        self.stage(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Connection::poll_flush(&self, cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Connection::poll_shutdown(&self, cx)
    }
}
