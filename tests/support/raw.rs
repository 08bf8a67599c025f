//! Both ends of an HTTP/1 exchange, byte by byte.

use std::io;
use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::{ANY_PORT, PATIENCE, text};

pub const SSE_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
pub const EMPTY_OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";
pub const GET: &str = "GET /x HTTP/1.1\r\nhost: h\r\n\r\n";
pub const TOKEN: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{\"content\":\"a\"}}]}\n\n";
pub const DONE: &str = "data: [DONE]\n\n";
pub const LAST_CHUNK: &str = "0\r\n\r\n";

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("the other end never acted")
}

pub fn chunk(data: &str) -> String {
    format!("{:X}\r\n{data}\r\n", data.len())
}

/// An uncompressed gRPC message with its prefix.
pub fn framed(message: &impl prost::Message) -> Vec<u8> {
    [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat()
}

pub fn post(path: &str, headers: &str, body: &str) -> String {
    format!(
        "POST {path} HTTP/1.1\r\nhost: h\r\n{headers}content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// A request for a stream from this model.
pub fn chat(model: &str) -> String {
    post(
        "/v1/chat/completions",
        "",
        &serde_json::json!({"model": model, "stream": true}).to_string(),
    )
}

pub struct Server {
    pub listener: TcpListener,
    pub address: SocketAddr,
}

impl Server {
    pub async fn new() -> Self {
        Self::at(ANY_PORT.parse().unwrap()).unwrap()
    }

    pub fn at(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::from_std(proxy::net::listen(address)?)?;
        Ok(Self { address: listener.local_addr()?, listener })
    }

    pub async fn accept_stream(&self) -> TcpStream {
        let (stream, _) = soon(self.listener.accept()).await.unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    /// The next connection that brings a request. After a stream breaks, the proxy also dials to see whether the
    /// server is still there, and sends nothing.
    pub async fn accept(&self) -> End {
        loop {
            let stream = self.accept_stream().await;
            if soon(stream.peek(&mut [0])).await.is_ok_and(|bytes| bytes > 0) {
                return End::new(stream);
            }
        }
    }

    /// Sends `request` to `address`, and returns both ends once this server has read it.
    pub async fn exchange(&self, address: SocketAddr, request: &str) -> (End, End) {
        let mut client = End::connect(address).await;
        let (_, upstream) = tokio::join!(client.send(request), async {
            let mut upstream = self.accept().await;
            upstream.message().await;
            upstream
        });
        (client, upstream)
    }

    /// Likewise, with a chat stream whose first token the client has read.
    pub async fn streaming(&self, address: SocketAddr) -> (End, End) {
        let (mut client, mut upstream) = self.exchange(address, &chat("m")).await;
        upstream.pass(&mut client, &format!("{SSE_HEAD}{}", chunk(TOKEN))).await;
        (client, upstream)
    }
}

/// An address that refuses connections, and stays reserved while the socket lives.
pub fn closed_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(ANY_PORT.parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

pub async fn connect(address: SocketAddr) -> TcpStream {
    let stream = soon(TcpStream::connect(address)).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub struct End<S = TcpStream>(pub BufReader<S>);

impl End {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::new(connect(address).await)
    }

    pub fn reset(self) {
        socket2::SockRef::from(self.0.get_ref())
            .set_linger(Some(std::time::Duration::ZERO))
            .unwrap();
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> End<S> {
    pub fn new(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon(self.0.write_all(bytes.as_ref())).await.unwrap();
        soon(self.0.flush()).await.unwrap();
    }

    pub async fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        soon(self.0.read_exact(&mut bytes)).await.unwrap();
        bytes
    }

    /// Sends bytes, and checks that the other end reads just those.
    pub async fn pass<T: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        other: &mut End<T>,
        bytes: &str,
    ) {
        let ((), read) = tokio::join!(self.send(bytes), other.take(bytes.len()));
        assert!(read == bytes.as_bytes(), "sent {bytes:.300}\nread {:.300}", text(&read));
    }

    pub async fn head(&mut self) -> String {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            assert_ne!(
                soon(self.0.read_until(b'\n', &mut head)).await.unwrap(),
                0,
                "closed after {head:?}"
            );
        }
        text(&head)
    }

    /// A head, and the body if the head gives its length.
    pub async fn message(&mut self) -> (String, String) {
        let head = self.head().await;
        let length = head
            .to_lowercase()
            .lines()
            .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let body = self.take(length.unwrap_or(0)).await;
        (head, text(&body))
    }

    /// All that comes until the connection ends, and whether it ended without a reset.
    pub async fn rest(&mut self) -> (String, bool) {
        let mut bytes = Vec::new();
        let result = soon(self.0.read_to_end(&mut bytes)).await;
        (text(&bytes), result.is_ok())
    }
}
