//! Serves a client that speaks HTTP/1.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use http::{Request, Response, Version};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;

use super::client::{BRIEFLY, Lull, Peer};
use super::exchange::{Client, Exchange};
use super::inbound::Inbound;
use super::outbound::{Broken, Http1Body};
use super::{Proxy, Stage};
use crate::config::Config;
use crate::net::Connection;

/// Within the limit on a head's size, its number of fields is limited only loosely.
pub const MOST_HEADERS: usize = 256;

const CLOSE_CHECK: Duration = Duration::from_millis(100);

/// The most that hyper buffers in each direction. It must hold a whole head.
pub fn buffer_size(config: &Config) -> usize {
    config.limits.header_size.bytes().max(64 * 1024)
}

pub async fn serve(proxy: &Rc<Proxy>, peer: &Rc<Peer>, connection: Connection) {
    let config = &proxy.shared.config;
    let ends_bodies_by_closing = Cell::new(false);
    let requests = Cell::new(0u64);
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        ends_bodies_by_closing.set(request.version() == Version::HTTP_10);
        requests.update(|count| count + 1);
        Box::pin(start(proxy, peer, request))
    });
    let mut served = hyper::server::conn::http1::Builder::new()
        .auto_date_header(false)
        .preserve_header_case(true)
        .keep_alive(peer.refusal.is_none())
        .header_read_timeout(None)
        .max_headers(MOST_HEADERS)
        .max_header_size(config.limits.header_size.bytes())
        .max_buf_size(buffer_size(config))
        // One small copy is cheaper than a vectored write, and lets many chunks share a write.
        .writev(false)
        .serve_connection(TokioIo::new(connection), service);

    let [mut idle, mut slow_head, mut unwanted, mut unwatched]: [Lull; 4] = Default::default();
    let (mut read_while_busy, mut requests_seen, mut is_closing) = (0, 0, false);
    let result = poll_fn(|cx| {
        loop {
            if let Poll::Ready(result) = served.poll_without_shutdown(cx) {
                return Poll::Ready(Some(result));
            }
            if peer.is_aborted.get() {
                return Poll::Ready(None);
            }
            if std::mem::replace(&mut requests_seen, requests.get()) != requests.get() {
                (idle, slow_head, read_while_busy) =
                    (Lull::default(), Lull::default(), peer.wire.bytes_read());
            }
            let is_busy = peer.is_busy();
            if is_busy {
                read_while_busy = peer.wire.bytes_read();
            }
            let is_reading_head = !is_busy && peer.wire.bytes_read() > read_while_busy;
            let stage = proxy.drain.stage();
            let should_close = match stage {
                Stage::Serving => false,
                Stage::Leaving => is_busy,
                Stage::Closing => !is_reading_head,
            };
            if should_close && !std::mem::replace(&mut is_closing, true) {
                Pin::new(&mut served).graceful_shutdown();
                continue;
            }
            // hyper stops reading while it holds bytes beyond the request, and so misses a close.
            if unwatched.has_lasted(is_busy && !peer.wire.awaits_bytes(), CLOSE_CHECK, cx) {
                if peer.wire.peer_has_closed() {
                    return Poll::Ready(None);
                }
                unwatched = Lull::default();
                continue;
            }
            let is_unwanted = peer.refusal.is_some() || stage == Stage::Closing;
            let has_waited_enough = idle.has_lasted(!is_busy, config.timeouts.client_idle.0, cx)
                || slow_head.has_lasted(is_reading_head, config.timeouts.header_read.0, cx)
                || unwanted.has_lasted(is_reading_head && is_unwanted, BRIEFLY, cx);
            return if has_waited_enough { Poll::Ready(None) } else { Poll::Pending };
        }
    })
    .await;

    let parts = served.into_parts();
    let mut connection = parts.io.into_inner();
    connection.put_back(&parts.read_buf);
    let is_broken = peer.is_aborted.get() || matches!(&result, Some(Err(error)) if error.is_user());
    let was_invalid = matches!(&result, Some(Err(error)) if error.is_parse());
    if let Some(tunnel) = peer.tunnel.take() {
        let (mut upstream, _presence) = *tunnel;
        _ = Box::pin(tokio::io::copy_bidirectional(&mut connection, &mut upstream)).await;
    } else if is_broken && ends_bodies_by_closing.get() {
        connection.reset().await;
    } else if is_broken || was_invalid || matches!(result, Some(Ok(()))) {
        let may_be_sending = was_invalid || peer.upload_is_unread.get();
        let patience = if may_be_sending { config.timeouts.flush.0 } else { Duration::ZERO };
        Box::pin(connection.close_gently(patience)).await;
    }
}

/// The exchange gets a task of its own, so that it reads the upstream whatever the client does.
fn start(
    proxy: &Rc<Proxy>,
    peer: &Rc<Peer>,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<Http1Body>, Broken>> + use<> {
    let (send_head, head) = oneshot::channel();
    let client = Client::http1(proxy, peer, request.uri().path(), send_head);
    // hyper drops this, with the future or the response, when the client leaves.
    let body = client.http1_body(&peer.wire);
    let exchange =
        Exchange::run(Rc::clone(proxy), request.map(Inbound::Http1), client, peer.wire.arrival());
    tokio::task::spawn_local(exchange);
    async move {
        let head = *head.await.map_err(|_| Broken)?;
        let body = body.after_head(&head.headers);
        Ok(Response::from_parts(head, body))
    }
}
