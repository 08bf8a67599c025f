//! Both ends of an HTTP/2 exchange, frame by frame.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::support::raw::{Server, connect, soon};

pub type Headers = &'static [(&'static str, &'static str)];

pub const GRPC: Headers = &[("content-type", "application/grpc"), ("te", "trailers")];
pub const GRPC_REPLY: Headers = &[("content-type", "application/grpc")];
pub const OK: Headers = &[("grpc-status", "0")];
pub const PPL: &str = "/ppl.llm.proto.LLMService/Generation";
/// A batch of one request with id 7, and a token for it.
pub const PPL_REQUEST: &[u8] = b"\0\0\0\0\x04\x0a\x02\x08\x07";
pub const PPL_TOKEN: &[u8] = b"\0\0\0\0\x08\x0a\x06\x10\x07\x1a\x02Hi";

pub fn map(headers: Headers) -> HeaderMap {
    headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

#[derive(Debug, PartialEq)]
pub enum Seen {
    Data(Bytes),
    Trailers(HeaderMap),
    End,
    Reset(Option<Reason>),
}

pub async fn next(body: &mut RecvStream) -> Seen {
    loop {
        return match soon(body.data()).await {
            Some(Ok(bytes)) if bytes.is_empty() => continue,
            Some(Ok(bytes)) => {
                _ = body.flow_control().release_capacity(bytes.len());
                Seen::Data(bytes)
            }
            Some(Err(error)) => Seen::Reset(error.reason()),
            None => match soon(body.trailers()).await {
                Ok(trailers) => trailers.map_or(Seen::End, Seen::Trailers),
                Err(error) => Seen::Reset(error.reason()),
            },
        };
    }
}

/// All the data of a body, and how it ended.
pub async fn drain(body: &mut RecvStream) -> (Vec<u8>, Seen) {
    let mut data = Vec::new();
    loop {
        match next(body).await {
            Seen::Data(bytes) => data.extend(bytes),
            ending => return (data, ending),
        }
    }
}

#[derive(Clone)]
pub struct Channel(SendRequest<Bytes>);

impl Channel {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::over(connect(address).await).await
    }

    pub async fn over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Self {
        let mut builder = h2::client::Builder::new();
        builder.initial_connection_window_size(1 << 30).max_concurrent_reset_streams(10_000);
        let (sender, connection) = builder.handshake(stream).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub async fn open(
        &self,
        path: &str,
        headers: Headers,
        ends: bool,
    ) -> (ResponseFuture, SendStream<Bytes>) {
        let mut request = Request::post(format!("http://public.example{path}")).body(()).unwrap();
        *request.headers_mut() = map(headers);
        soon(self.0.clone().ready()).await.unwrap().send_request(request, ends).unwrap()
    }

    /// A gRPC call with one message.
    pub fn is_going_away(&self) -> bool {
        let unheard = &mut std::task::Context::from_waker(std::task::Waker::noop());
        matches!(self.0.clone().poll_ready(unheard), std::task::Poll::Ready(Err(_)))
    }

    pub async fn call(&self, path: &str, message: impl Into<Bytes>) -> ResponseFuture {
        let (reply, mut upload) = self.open(path, GRPC, false).await;
        upload.send_data(message.into(), true).unwrap();
        reply
    }
}

pub struct Call {
    pub request: Request<RecvStream>,
    pub respond: SendResponse<Bytes>,
}

impl Call {
    pub fn reply(&mut self, headers: Headers, ends: bool) -> SendStream<Bytes> {
        let mut head = Response::new(());
        *head.headers_mut() = map(headers);
        self.respond.send_response(head, ends).unwrap()
    }

    pub fn succeed(&mut self, data: impl Into<Bytes>) {
        let mut stream = self.reply(GRPC_REPLY, false);
        stream.send_data(data.into(), false).unwrap();
        stream.send_trailers(map(OK)).unwrap();
    }
}

pub async fn body_of(reply: ResponseFuture) -> RecvStream {
    soon(reply).await.unwrap().into_body()
}

/// Asserts that a call ends well, and returns its data.
pub async fn success(reply: ResponseFuture) -> Vec<u8> {
    let (data, ending) = drain(&mut body_of(reply).await).await;
    assert_eq!(ending, Seen::Trailers(map(OK)));
    data
}

/// An HTTP/2 server whose calls the test answers. Dropping it cuts its connections.
pub struct Grpc {
    pub address: SocketAddr,
    pub connections: Arc<AtomicUsize>,
    calls: mpsc::UnboundedReceiver<Call>,
    go_away: watch::Sender<()>,
    _tasks: JoinSet<()>,
}

impl Grpc {
    pub async fn new() -> Self {
        Self::on(Server::new().await, u32::MAX)
    }

    pub fn on(server: Server, most_streams: u32) -> Self {
        let ((sender, calls), (go_away, _)) = (mpsc::unbounded_channel(), watch::channel(()));
        let (address, connections, mut tasks) =
            (server.address, Arc::<AtomicUsize>::default(), JoinSet::new());
        let (count, signal) = (Arc::clone(&connections), go_away.clone());
        tasks.spawn(async move {
            let mut served = JoinSet::new();
            while let Ok((stream, _)) = server.listener.accept().await {
                stream.set_nodelay(true).unwrap();
                count.fetch_add(1, SeqCst);
                served.spawn(serve(stream, most_streams, sender.clone(), signal.subscribe()));
            }
        });
        Self { address, connections, calls, go_away, _tasks: tasks }
    }

    pub async fn accept(&mut self) -> Call {
        soon(self.calls.recv()).await.unwrap()
    }

    /// Sends a graceful GOAWAY on every open connection.
    pub fn go_away(&self) {
        self.go_away.send_replace(());
    }
}

pub async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    most_streams: u32,
    calls: mpsc::UnboundedSender<Call>,
    mut go_away: watch::Receiver<()>,
) {
    let mut builder = h2::server::Builder::new();
    builder
        .max_concurrent_streams(most_streams)
        .initial_connection_window_size(1 << 30)
        .max_pending_accept_reset_streams(10_000);
    let Ok(mut connection) = builder.handshake(stream).await else { return };
    loop {
        tokio::select! {
            Ok(()) = go_away.changed() => connection.graceful_shutdown(),
            accepted = connection.accept() => match accepted {
                Some(Ok((request, respond))) => _ = calls.send(Call { request, respond }),
                _ => return,
            },
        }
    }
}

pub async fn reset_of(stream: &mut SendStream<Bytes>) -> Reason {
    soon(poll_fn(|cx| stream.poll_reset(cx))).await.unwrap()
}
