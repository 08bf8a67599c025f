//! A new connection: TLS, and which HTTP version it speaks.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use http::Version;
use rustls::{ServerConfig, ServerConnection};

use super::presence::BRIEFLY;
use super::{http1, http2};
use crate::drain::Stage;
use crate::net::Connection;
use crate::timer::Lull;
use crate::worker::Worker;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// Serves one accepted connection. If it is over the limit, its requests are refused.
pub async fn serve(worker: Rc<Worker>, connection: Connection, is_over_limit: bool) {
    let _watch = worker.drain.watch().await;
    let tls = worker.proxy().shared.listener_tls.clone();
    // Boxed, so that neither kind of connection pays for the other's state.
    match Box::pin(in_time(&worker, is_over_limit, version(&connection, tls))).await {
        Some(Version::HTTP_2) => Box::pin(http2::serve(&worker, connection, is_over_limit)).await,
        Some(_) => http1::serve(&worker, connection, is_over_limit).await,
        None => {}
    }
}

/// Waits for what a client sends first, such as a request's head. `None` if that takes too long.
pub(super) async fn in_time<T>(
    worker: &Worker,
    is_over_limit: bool,
    reading: impl Future<Output = Option<T>>,
) -> Option<T> {
    let mut reading = pin!(reading);
    let (mut slow, mut unwanted) = (Lull::default(), Lull::default());
    poll_fn(|cx| {
        let read = reading.as_mut().poll(cx);
        let is_unwanted = is_over_limit || worker.drain.stage() == Stage::Closing;
        let has_waited_enough = read.is_pending()
            && (slow.has_lasted(true, worker.timeouts().header_read.0, cx)
                || unwanted.has_lasted(is_unwanted, BRIEFLY, cx));
        if has_waited_enough { Poll::Ready(None) } else { read }
    })
    .await
}

async fn version(connection: &Connection, tls: Option<Arc<ServerConfig>>) -> Option<Version> {
    connection.keep_segments_apart(true);
    if let Some(tls) = tls {
        connection.secure(ServerConnection::new(tls).ok()?).await.ok()?;
    }
    loop {
        let start = connection.peek(HTTP2_PREFACE.len());
        if start == HTTP2_PREFACE {
            connection.keep_segments_apart(false);
            return Some(Version::HTTP_2);
        }
        if !HTTP2_PREFACE.starts_with(&start) {
            return Some(Version::HTTP_11);
        }
        poll_fn(|cx| connection.poll_fill(cx)).await.ok()?.then_some(())?;
    }
}
