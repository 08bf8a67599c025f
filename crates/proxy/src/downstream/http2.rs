//! Serves a client that speaks HTTP/2. Each of its exchanges is a task of its own.

use std::cell::Cell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::{Request, Response, StatusCode, response};

use super::presence::{BRIEFLY, Presence};
use crate::body::{Http2Body, Http2Sink, Piece, Progress, Sink, Tracked};
use crate::drain::Stage;
use crate::exchange::{self, Incoming, ReplyBody, Responder};
use crate::http2_io::{self, Http2Io};
use crate::limits::{RESET_STREAMS, STREAM_WINDOW, http2_head};
use crate::net::Connection;
use crate::timer::Lull;
use crate::worker::Worker;

/// Room for a thousand stalled uploads before they hold up the client's other streams.
const CONNECTION_WINDOW: u32 = 1024 * STREAM_WINDOW;

pub async fn serve(worker: &Rc<Worker>, connection: Connection, is_over_limit: bool) {
    let accept = async |io| accept_streams(worker, &connection, io, is_over_limit).await;
    if http2_io::drive(&connection, accept).await {
        connection.close_gently(BRIEFLY / 2).await;
    }
}

/// The exchanges of one connection.
struct Streams {
    open: Cell<usize>,
    /// Those that a drain waits for.
    work: Cell<usize>,
    /// One of them has found the upstream gone.
    is_retired: Cell<bool>,
    connection_task: Waker,
}

/// Returns whether it is we who close.
async fn accept_streams(
    worker: &Rc<Worker>,
    connection: &Connection,
    io: Http2Io,
    is_over_limit: bool,
) -> bool {
    let config = &worker.proxy().shared.config;
    // No stream limit is announced: clients would queue behind it, where ours refuses at once.
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_header_list_size(http2_head(config))
        .max_concurrent_reset_streams(RESET_STREAMS)
        .max_pending_accept_reset_streams(RESET_STREAMS)
        .max_local_error_reset_streams(Some(RESET_STREAMS))
        .handshake::<_, Tracked>(io);
    let Ok(Ok(mut served)) = tokio::time::timeout(worker.timeouts().header_read.0, handshake).await
    else {
        return false;
    };
    let connection_task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let (open, work, is_retired) = Default::default();
    let streams = Rc::new(Streams { open, work, is_retired, connection_task });
    let outages = worker.drain.outages();
    let (mut idle, mut finished) = (Lull::default(), Lull::default());
    let (mut has_served, mut is_closing) = (false, false);
    poll_fn(|cx| {
        loop {
            match served.poll_accept(cx) {
                Poll::Ready(Some(Ok((request, respond)))) => {
                    has_served = true;
                    start(worker, connection, &streams, request, respond, is_over_limit);
                    continue;
                }
                Poll::Ready(_) => return Poll::Ready(is_closing),
                Poll::Pending => {}
            }
            let idle_limit = if is_over_limit { BRIEFLY } else { worker.timeouts().client_idle.0 };
            let should_close = worker.drain.stage() == Stage::Closing
                || streams.is_retired.get()
                || (has_served && worker.drain.outages() != outages)
                || (has_served && (is_over_limit || worker.drain.stage() != Stage::Serving))
                || idle.has_lasted(streams.open.get() == 0, idle_limit, cx);
            if should_close && !std::mem::replace(&mut is_closing, true) {
                served.graceful_shutdown();
                continue;
            }
            // An idle gRPC client can take seconds to acknowledge a GOAWAY, and one that has stopped
            // reading never takes our last bytes.
            let patience =
                if connection.is_flushed() { BRIEFLY / 2 } else { worker.timeouts().flush.0 };
            let is_finished =
                finished.has_lasted(is_closing && streams.work.get() == 0, patience, cx);
            return if is_finished { Poll::Ready(true) } else { Poll::Pending };
        }
    })
    .await
}

fn start(
    worker: &Rc<Worker>,
    connection: &Connection,
    streams: &Rc<Streams>,
    request: Request<RecvStream>,
    respond: SendResponse<Tracked>,
    is_over_limit: bool,
) {
    let (head, body) = request.into_parts();
    let body = Http2Body::new(body, connection);
    let (presence, refusal) = Presence::enter(worker, &head, is_over_limit);
    let request = Box::new(Incoming {
        head,
        arrival: connection.arrival(),
        has_body: !body.has_ended(),
        refusal,
    });
    streams.open.update(|count| count + 1);
    streams.work.update(|count| count + usize::from(presence.is_work()));
    let mut client =
        Http2Client { body, respond: Some(respond), streams: Rc::clone(streams), presence };
    let proxy = worker.proxy();
    tokio::task::spawn_local(async move { _ = exchange::run(&proxy, &mut client, request).await });
}

struct Http2Client {
    body: Http2Body,
    /// Until the reply's head is sent.
    respond: Option<SendResponse<Tracked>>,
    streams: Rc<Streams>,
    presence: Presence,
}

impl Drop for Http2Client {
    fn drop(&mut self) {
        self.streams.open.update(|count| count - 1);
        self.streams.work.update(|count| count - usize::from(self.presence.is_work()));
        if self.streams.work.get() == 0 {
            self.streams.connection_task.wake_by_ref();
        }
    }
}

impl Responder for Http2Client {
    fn poll_request(
        &mut self,
        cx: &mut Context,
        has_room: bool,
        take: impl FnMut(Piece),
    ) -> Poll<Progress> {
        self.body.poll_read(cx, has_room, take)
    }

    fn poll_left(&mut self, cx: &mut Context) -> Poll<()> {
        self.respond.as_mut().map_or(Poll::Pending, |respond| respond.poll_reset(cx).map(drop))
    }

    fn send_continue(&mut self) {
        let mut interim = Response::new(());
        *interim.status_mut() = StatusCode::CONTINUE;
        if let Some(respond) = &mut self.respond {
            _ = respond.send_informational(interim);
        }
    }

    fn retire_connection(&mut self) {
        self.streams.is_retired.set(true);
        self.streams.connection_task.wake_by_ref();
    }

    /// Without a body the head ends the stream, as a trailers-only gRPC reply must.
    fn send_head(&mut self, head: response::Parts, body: ReplyBody) -> Option<Sink> {
        let mut respond = self.respond.take()?;
        let has_ended = body == ReplyBody::None;
        let stream = respond.send_response(Response::from_parts(head, ()), has_ended);
        let stream = stream.inspect_err(|_| respond.send_reset(Reason::INTERNAL_ERROR)).ok()?;
        Some(Sink::Http2(Http2Sink::new(stream, has_ended, Reason::INTERNAL_ERROR)))
    }

    fn send_reset(&mut self, reason: Reason) -> bool {
        self.respond.take().map(|mut respond| respond.send_reset(reason)).is_some()
    }
}
