//! HTTP/2 connections to the upstream. When those that exist are at the server's stream limit, we
//! open another: requests never queue behind other requests.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use h2::Reason;
use h2::client::SendRequest;
use http::{Request, request};
use tokio::sync::{Mutex, SetOnce};

use super::link::{Continued, Link, SendError, Sent};
use super::target::{Offer, Target};
use crate::body::{Http2Body, Http2Sink, Sink, Tracked, reset_code};
use crate::failure::Failure;
use crate::http2_io::{self, Http2Io};
use crate::limits::{RESET_STREAMS, STREAM_WINDOW, http2_head};
use crate::net::Connection;
use crate::runtime::clock;
use crate::timer::Lull;

const LARGEST_WINDOW: u32 = (1 << 31) - 1;
/// Even if every one of them stalls, they cannot use up the connection's window.
const MOST_STREAMS: usize = (LARGEST_WINDOW / STREAM_WINDOW) as usize;

pub struct Pool {
    target: Arc<Target>,
    sessions: RefCell<Vec<Rc<Session>>>,
    /// The server's last announced limit, which a connection that is still opening should share.
    expected_limit: Cell<usize>,
}

type Opened = Result<(SendRequest<Tracked>, Connection), Failure>;

#[derive(Default)]
struct Session {
    opened: SetOnce<Opened>,
    /// Keeps requests in the order in which they came, while it opens.
    queue: Mutex<()>,
    /// Requests that wait for it or run on it, and those of them that run.
    reserved: Cell<usize>,
    running: Cell<usize>,
    is_retired: Cell<bool>,
    /// Woken when the last request leaves, to start the idle timer.
    task: OnceCell<Waker>,
}

impl Session {
    fn limit(&self) -> Option<usize> {
        let (sender, _) = self.opened.get()?.as_ref().ok()?;
        Some(sender.current_max_send_streams().min(MOST_STREAMS))
    }

    /// A server may send GOAWAY on many connections at once, and each must not cost an attempt.
    fn is_going_away(&self) -> bool {
        let unheard = &mut Context::from_waker(Waker::noop());
        let mut refuses = |sender: &SendRequest<Tracked>| {
            matches!(sender.clone().poll_ready(unheard), Poll::Ready(Err(_)))
        };
        self.is_retired.get()
            || matches!(self.opened.get(), Some(Ok((sender, _))) if refuses(sender))
    }
}

/// A request's place on a connection.
pub struct Slot {
    session: Rc<Session>,
    is_running: bool,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let session = &self.session;
        session.running.update(|count| count - usize::from(self.is_running));
        session.reserved.update(|count| count - 1);
        if let Some(task) = session.task.get().filter(|_| session.reserved.get() == 0) {
            task.wake_by_ref();
        }
    }
}

impl Pool {
    pub fn new(target: &Arc<Target>) -> Rc<Self> {
        let target = Arc::clone(target);
        let expected_limit = Cell::new(MOST_STREAMS);
        Rc::new(Self { target, sessions: RefCell::default(), expected_limit })
    }

    pub async fn slot(self: &Rc<Self>) -> Result<Slot, Failure> {
        loop {
            let has_room = |session: &&Rc<Session>| {
                let shared = session.limit().unwrap_or(self.expected_limit.get());
                let limit = if self.target.shares_http2() { shared } else { 1 };
                let is_too_old = matches!(session.opened.get(), Some(Ok((_, connection)))
                    if !self.target.may_reuse(connection.opened(), clock::now()));
                session.reserved.get() < limit && !is_too_old && !session.is_going_away()
            };
            let existing = self.sessions.borrow().iter().find(has_room).cloned();
            if let Some(slot) = Slot::claim(existing.unwrap_or_else(|| self.open(None))).await? {
                return Ok(slot);
            }
        }
    }

    /// Takes over a connection on which TLS chose HTTP/2.
    pub async fn adopt(self: &Rc<Self>, connection: Connection) -> Result<Slot, Failure> {
        match Slot::claim(self.open(Some(connection))).await? {
            Some(slot) => Ok(slot),
            None => self.slot().await,
        }
    }

    fn open(self: &Rc<Self>, connection: Option<Connection>) -> Rc<Session> {
        let session = Rc::new(Session::default());
        self.sessions.borrow_mut().push(Rc::clone(&session));
        let pool = Rc::downgrade(self);
        let target = Arc::clone(&self.target);
        let running = Rc::clone(&session);
        tokio::task::spawn_local(async move {
            let failure = run(&pool, &target, &running, connection).await.err();
            running.is_retired.set(true);
            _ = running.opened.set(Err(failure.unwrap_or(Failure::NO_REPLY)));
            if let Some(pool) = pool.upgrade() {
                pool.sessions.borrow_mut().retain(|other| !Rc::ptr_eq(other, &running));
            }
        });
        session
    }
}

/// Opens the connection and drives it until it closes or has been idle too long. It sends no
/// pings, since stock gRPC servers hang up on those.
async fn run(
    pool: &Weak<Pool>,
    target: &Target,
    session: &Session,
    connection: Option<Connection>,
) -> Result<(), Failure> {
    let connection = match connection {
        Some(connection) => connection,
        None => Box::pin(target.dial(Offer::Http2)).await?,
    };
    http2_io::drive(&connection, async |io| carry(pool, target, session, &connection, io).await)
        .await
}

async fn carry(
    pool: &Weak<Pool>,
    target: &Target,
    session: &Session,
    connection: &Connection,
    io: Http2Io,
) -> Result<(), Failure> {
    let config = &target.config;
    let handshake = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(LARGEST_WINDOW)
        // One small frame per token is the normal shape here, and the windows bound them already.
        .data_frame_budget(usize::MAX / 2)
        .max_header_list_size(http2_head(config))
        .max_concurrent_reset_streams(RESET_STREAMS)
        .max_local_error_reset_streams(None)
        .initial_max_send_streams(0)
        .enable_push(false)
        .handshake::<_, Tracked>(io);
    let (sender, driver) = handshake.await.map_err(|_| Failure::NO_HTTP2.reported(&target.url))?;
    let mut driver = pin!(driver);

    // Until the server's settings arrive, its stream limit is unknown.
    let settings = poll_fn(|cx| match driver.as_mut().poll(cx) {
        Poll::Ready(_) => Poll::Ready(Err(Failure::NO_HTTP2)),
        Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
        Poll::Pending => Poll::Pending,
    });
    let settled = tokio::time::timeout(config.timeouts.connect.0, settings).await;
    settled
        .unwrap_or(Err(Failure::CONNECT_TIMED_OUT))
        .map_err(|failure| failure.reported(&target.url))?;
    _ = session.opened.set(Ok((sender, connection.clone())));
    if let Some((pool, limit)) = pool.upgrade().zip(session.limit()) {
        pool.expected_limit.set(limit);
    }

    let mut idle = Lull::default();
    _ = session.task.set(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    poll_fn(|cx| {
        let is_closed = driver.as_mut().poll(cx).is_ready();
        let is_idle = session.reserved.get() == 0;
        let is_done = is_closed || idle.has_lasted(is_idle, config.timeouts.upstream_idle.0, cx);
        if is_done { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
}

impl Slot {
    /// Waits for the connection to open. `None` if it turns out to have no room.
    async fn claim(session: Rc<Session>) -> Result<Option<Self>, Failure> {
        session.reserved.update(|count| count + 1);
        let mut slot = Self { session, is_running: false };
        let turn = slot.session.queue.lock().await;
        slot.session.opened.wait().await.as_ref().map_err(|failure| *failure)?;
        drop(turn);
        slot.is_running = Some(slot.session.running.get()) < slot.session.limit();
        slot.session.running.update(|count| count + usize::from(slot.is_running));
        Ok(slot.is_running.then_some(slot))
    }

    pub fn keep_segments_apart(&self, keeps_segments_apart: bool) {
        if let Some(Ok((_, connection))) = self.session.opened.get() {
            connection.keep_segments_apart(keeps_segments_apart);
        }
    }

    pub fn send(
        self,
        head: request::Parts,
        has_body: bool,
        continued: Option<Continued>,
    ) -> Result<Sent, SendError> {
        let opened = self.session.opened.get().and_then(|opened| opened.as_ref().ok());
        let sent = opened.and_then(|(sender, connection)| {
            Some((
                sender.clone().send_request(Request::from_parts(head, ()), !has_body).ok()?,
                connection.clone(),
            ))
        });
        let Some(((mut reply, stream), connection)) = sent else {
            // Most often after a GOAWAY. The streams that run on it go on.
            self.session.is_retired.set(true);
            return Err(SendError { failure: Failure::NO_REPLY, is_unprocessed: true });
        };
        let reply = poll_fn(move |cx| {
            while let Some(continued) = &continued
                && let Poll::Ready(Some(Ok(interim))) = reply.poll_informational(cx)
            {
                continued.note(interim.status());
            }
            Pin::new(&mut reply).poll(cx)
        });
        let reply = reply.map(move |reply| match reply {
            Ok(reply) => Ok(reply.map(|body| Link::Http2 {
                body: Http2Body::new(body, &connection),
                _slot: Box::new(self),
            })),
            Err(error) => {
                // h2 gives a remote GOAWAY only to the streams that lie beyond its last id.
                let was_turned_away = error.is_go_away() && error.is_remote();
                self.session.is_retired.update(|is_retired| is_retired || was_turned_away);
                let reset = reset_code(&error);
                let is_unprocessed = was_turned_away || reset == Some(Reason::REFUSED_STREAM);
                Err(SendError { failure: Failure::broken(reset), is_unprocessed })
            }
        });
        Ok((Sink::Http2(Http2Sink::new(stream, !has_body, Reason::CANCEL)), reply.boxed_local()))
    }
}
