//! A model server with known timing. It speaks OpenAI HTTP and ppl gRPC on one port.

mod batch;
mod behaviour;
mod engine;
mod openai;
mod ppl;
mod wording;

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;

use http::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tower::ServiceExt;

pub use behaviour::Behaviour;
pub use engine::{Engine, FORCE_HEADER};

use crate::tools::ppl::llm_service_server::LlmServiceServer;
use base::media::is_grpc;
use proxy::net;

/// Serves until its runtime ends.
pub fn serve(listener: TcpListener, engine: Engine) -> std::io::Result<impl Future<Output = ()>> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let engine = Arc::new(engine);
    Ok(async move {
        loop {
            tokio::spawn(serve_connection(net::accept(&listener).await, Arc::clone(&engine)));
        }
    })
}

async fn serve_connection(stream: tokio::net::TcpStream, engine: Arc<Engine>) {
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let engine = Arc::clone(&engine);
        async move {
            if is_grpc(request.headers()) {
                let service = LlmServiceServer::new(ppl::Service(engine));
                service.max_decoding_message_size(openai::LARGEST_BODY).oneshot(request).await
            } else {
                Ok::<_, Infallible>(openai::answer(&engine, request).await)
            }
        }
    });
    let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    builder
        .http2()
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(16_384)
        .initial_connection_window_size(64 << 20);
    _ = builder.serve_connection(TokioIo::new(stream), service).await;
}
