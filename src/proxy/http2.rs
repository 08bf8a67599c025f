//! Serves a client that speaks HTTP/2.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use super::client::{BRIEFLY, Lull, Peer};
use super::exchange::{Client, Exchange};
use super::inbound::Inbound;
use super::outbound::Tracked;
use super::{Proxy, Stage};
use crate::net::Connection;

/// What one stream may send ahead of our reading.
pub const STREAM_WINDOW: u32 = 256 * 1024;
/// Streams that we have reset and still expect frames on. A mass cancel must not end a connection.
pub const RESET_STREAMS: usize = 16_384;
/// Room for a thousand stalled uploads before they hold up the client's other streams.
const CONNECTION_WINDOW: u32 = 1024 * STREAM_WINDOW;

pub async fn serve(proxy: &Rc<Proxy>, peer: &Rc<Peer>, mut connection: Connection) {
    let config = &proxy.shared.config;
    // No stream limit is announced: clients would queue behind it, where ours refuses at once.
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(config.limits.header_size.bytes().try_into().unwrap_or(u32::MAX))
        .max_concurrent_reset_streams(RESET_STREAMS)
        .max_pending_accept_reset_streams(RESET_STREAMS)
        .max_local_error_reset_streams(Some(RESET_STREAMS))
        .handshake::<_, Tracked>(&mut connection);
    let Ok(Ok(mut served)) = tokio::time::timeout(config.timeouts.header_read.0, handshake).await
    else {
        return;
    };

    let (mut idle, mut finished) = (Lull::default(), Lull::default());
    let mut is_closing = false;
    poll_fn(|cx| {
        loop {
            match served.poll_accept(cx) {
                Poll::Ready(Some(Ok((request, respond)))) => {
                    let client = Client::http2(proxy, peer, request.uri().path(), respond);
                    let (request, start) = (request.map(Inbound::Http2), peer.wire.arrival());
                    tokio::task::spawn_local(Exchange::run(
                        Rc::clone(proxy),
                        request,
                        client,
                        start,
                    ));
                    continue;
                }
                Poll::Ready(_) => return Poll::Ready(()),
                Poll::Pending => {}
            }
            let is_refused = peer.refusal.is_some();
            let idle_limit = if is_refused { BRIEFLY } else { config.timeouts.client_idle.0 };
            let should_close = proxy.drain.stage() == Stage::Closing
                || (is_refused && peer.has_served())
                || idle.has_lasted(!peer.is_busy(), idle_limit, cx);
            if should_close && !std::mem::replace(&mut is_closing, true) {
                served.graceful_shutdown();
                continue;
            }
            // An idle gRPC client can take seconds to acknowledge a GOAWAY.
            let is_finished = finished.has_lasted(is_closing && !peer.has_work(), BRIEFLY / 2, cx);
            return if is_finished { Poll::Ready(()) } else { Poll::Pending };
        }
    })
    .await;
    drop(served);
    if is_closing {
        connection.close_gently(BRIEFLY / 2).await;
    }
}
