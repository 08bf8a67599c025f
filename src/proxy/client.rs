//! A client's connection, from its first byte to its close.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::failure::Failure;
use super::timer::Timer;
use super::{Proxy, Stage, http1, http2};
use crate::base::clock::Stamp;
use crate::base::gauge::Entered;
use crate::net::{Connection, Stamped, Wire};

/// How long a connection that is over the limit, or new during a drain, has to send its request.
pub const BRIEFLY: Duration = Duration::from_secs(1);

/// What a client's connection and its exchanges share.
pub struct Peer {
    pub wire: Rc<Wire>,
    /// There is no TLS between us and the wire.
    pub is_plain: bool,
    /// Set if the connection is over the limit, so that its requests are refused.
    pub refusal: Option<Failure>,
    exchanges: Cell<usize>,
    /// Those of the exchanges that a drain waits for.
    work: Cell<usize>,
    has_served: Cell<bool>,
    pub upload_is_unread: Cell<bool>,
    pub is_aborted: Cell<bool>,
    /// After a 101, the upstream's connection and the exchange's place among those in flight.
    pub tunnel: RefCell<Option<Box<(Connection, Presence)>>>,
    task: Waker,
}

impl Peer {
    pub fn is_busy(&self) -> bool {
        self.exchanges.get() > 0
    }

    pub fn has_work(&self) -> bool {
        self.work.get() > 0 || !self.wire.is_flushed()
    }

    pub fn has_served(&self) -> bool {
        self.has_served.get()
    }

    /// Makes an HTTP/1 connection close, whatever it has not written.
    pub fn abort(&self) {
        self.is_aborted.set(true);
        self.task.wake_by_ref();
    }
}

/// Counts an exchange as open, on its connection and in the process.
pub struct Presence {
    peer: Rc<Peer>,
    pub stream: Entered,
    work: Option<Entered>,
}

impl Presence {
    pub fn new(proxy: &Proxy, peer: &Rc<Peer>, path: &str) -> Self {
        // That call never ends by itself, so a drain must not wait for it.
        let is_work = path != "/grpc.health.v1.Health/Watch";
        peer.has_served.set(true);
        peer.exchanges.update(|count| count + 1);
        peer.work.update(|count| count + usize::from(is_work));
        let load = &proxy.shared.load;
        Self {
            peer: Rc::clone(peer),
            stream: load.streams.enter(),
            work: is_work.then(|| load.work.enter()),
        }
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.peer.exchanges.update(|count| count - 1);
        self.peer.work.update(|count| count - usize::from(self.work.is_some()));
        if self.peer.work.get() == 0 {
            self.peer.task.wake_by_ref();
        }
    }
}

/// Times how long a condition has held without a break.
#[derive(Default)]
pub struct Lull {
    since: Option<Stamp>,
    timer: Timer,
}

impl Lull {
    pub fn has_lasted(&mut self, holds: bool, span: Duration, cx: &mut Context) -> bool {
        self.since = holds.then(|| self.since.unwrap_or_else(Stamp::now));
        self.since.is_some_and(|since| self.timer.poll_until(since + span, cx).is_ready())
    }
}

/// Serves one accepted connection, in whichever HTTP version it speaks.
pub async fn serve(
    proxy: Rc<Proxy>,
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    is_over_limit: bool,
) {
    let _watch = proxy.drain.watch().await;
    let Some((connection, is_http2)) = Box::pin(greet(&proxy, stream, tls, is_over_limit)).await
    else {
        return;
    };
    let peer = Rc::new(Peer {
        wire: connection.wire(),
        is_plain: connection.is_plain(),
        refusal: is_over_limit.then_some(Failure::TOO_MANY_CONNECTIONS),
        exchanges: Cell::new(0),
        work: Cell::new(0),
        has_served: Cell::new(false),
        upload_is_unread: Cell::new(false),
        is_aborted: Cell::new(false),
        tunnel: RefCell::new(None),
        task: super::this_task().await,
    });
    // Boxed, so that neither kind of connection pays for the other's state.
    if is_http2 {
        Box::pin(http2::serve(&proxy, &peer, connection)).await;
    } else {
        Box::pin(http1::serve(&proxy, &peer, connection)).await;
    }
    // The tunnel's presence refers back to the peer.
    peer.tunnel.take();
}

async fn greet(
    proxy: &Proxy,
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    is_over_limit: bool,
) -> Option<(Connection, bool)> {
    let mut greeting = pin!(async {
        let stream = Stamped::new(stream);
        let mut connection = match tls {
            Some(tls) => Connection::tls(Box::pin(tls.accept(stream)).await.ok()?),
            None => Connection::plain(stream),
        };
        let is_http2 = connection.starts_http2().await.ok()?;
        Some((connection, is_http2))
    });
    let (mut silent, mut unwanted) = (Lull::default(), Lull::default());
    poll_fn(|cx| {
        let greeted = greeting.as_mut().poll(cx);
        let is_unwanted = is_over_limit || proxy.drain.stage() == Stage::Closing;
        let has_waited_enough = greeted.is_pending()
            && (silent.has_lasted(true, proxy.shared.config.timeouts.header_read.0, cx)
                || unwanted.has_lasted(is_unwanted, BRIEFLY, cx));
        if has_waited_enough { Poll::Ready(None) } else { greeted }
    })
    .await
}
