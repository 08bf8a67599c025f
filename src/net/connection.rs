//! A stamped connection, plain or under TLS.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_rustls::TlsStream;

use super::{Stamped, Wire};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

enum Transport {
    Plain(Stamped),
    Tls(Box<TlsStream<Stamped>>),
}

/// Calls one method on either transport.
macro_rules! on_transport {
    ($connection:ident.$method:ident($($argument:expr),*)) => {
        match &mut $connection.transport {
            Transport::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Tls(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

pub struct Connection {
    transport: Transport,
    /// Bytes that were read and put back.
    unread: Bytes,
}

impl Connection {
    pub fn plain(stream: Stamped) -> Self {
        Self { transport: Transport::Plain(stream), unread: Bytes::new() }
    }

    pub fn tls(stream: impl Into<TlsStream<Stamped>>) -> Self {
        Self { transport: Transport::Tls(Box::new(stream.into())), unread: Bytes::new() }
    }

    fn stamped(&self) -> &Stamped {
        match &self.transport {
            Transport::Plain(stream) => stream,
            Transport::Tls(stream) => stream.get_ref().0,
        }
    }

    pub fn wire(&self) -> Rc<Wire> {
        Rc::clone(self.stamped().wire())
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.transport, Transport::Plain(_))
    }

    pub fn negotiated_http2(&self) -> bool {
        matches!(&self.transport, Transport::Tls(tls) if tls.get_ref().1.alpn_protocol() == Some(b"h2"))
    }

    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// Reads far enough to tell whether the peer speaks HTTP/2, and puts that back.
    pub async fn starts_http2(&mut self) -> io::Result<bool> {
        // Room for a usual head: hyper doubles its buffer if it gets one in two parts.
        let mut start = Vec::with_capacity(4096);
        while start.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&start) {
            if self.read_buf(&mut start).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.unread = start.into();
        Ok(self.unread.starts_with(HTTP2_PREFACE))
    }

    /// Whether the peer has neither closed nor written. Asks the kernel, since the runtime may not
    /// have heard yet.
    pub fn is_quiet(&self) -> bool {
        let peeked = self.stamped().with_socket(|socket| socket.peek(&mut [MaybeUninit::uninit()]));
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Closes so that the peer gets all that we wrote. Closing with its bytes unread would reset
    /// the connection and could destroy our last ones.
    pub async fn close_gently(mut self, patience: Duration) {
        let close = async {
            self.shutdown().await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        };
        _ = tokio::time::timeout(patience, close).await;
    }

    /// Closes with a reset, the only sign of a break where a body ends with its connection.
    pub async fn reset(self) {
        // A reset discards what the kernel has not sent yet.
        tokio::time::sleep(Duration::from_millis(100)).await;
        _ = self.stamped().with_socket(|socket| socket.set_linger(Some(Duration::ZERO)));
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return on_transport!(self.poll_read(cx, out));
        }
        let count = self.unread.len().min(out.remaining());
        out.put_slice(&self.unread[..count]);
        self.unread =
            if count < self.unread.len() { self.unread.slice(count..) } else { Bytes::new() };
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        on_transport!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        on_transport!(self.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// HTTP libraries flush only once their own buffers are empty.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let result = ready!(on_transport!(self.poll_flush(cx)));
        self.stamped().wire().flushed();
        Poll::Ready(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        on_transport!(self.poll_shutdown(cx))
    }
}
