//! The forwarding threads. The first also accepts, and gives each connection to the least busy.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use tokio::sync::{mpsc, watch};

use crate::tap::Tap;
use base::config::{Config, InForce};
use base::gauge::{Entered, Gauge};
use proxy::net;
use proxy::net::descriptors::{self, Scarcity};
use proxy::runtime::diagnostics::warn_rarely;
use proxy::runtime::threads;
use proxy::runtime::{memory, wakeups};
use proxy::{self, Shared, Stage, Worker};
use tokenclock_core::observe::{Helper, Settings};
use tokenclock_core::pipeline::Feed;

/// Connections past the limit that are kept long enough to be told so. Any more are closed unread.
const MOST_REFUSALS: usize = 64;

#[derive(Clone)]
pub struct Setup {
    pub in_force: InForce<Shared>,
    /// The observers' first settings, and the configuration that they were made from.
    pub settings: Arc<Settings>,
    pub config: Arc<Config>,
    pub helper: Arc<Helper>,
    pub most_connections: usize,
}

enum Stream {
    /// Belongs to the runtime of the first worker, which accepted it.
    Registered(tokio::net::TcpStream),
    Loose(TcpStream),
}

impl Stream {
    fn for_worker(self, index: usize) -> io::Result<Self> {
        match self {
            Self::Registered(stream) if index > 0 => stream.into_std().map(Self::Loose),
            stays => Ok(stays),
        }
    }

    fn register(self) -> io::Result<tokio::net::TcpStream> {
        match self {
            Self::Registered(stream) => Ok(stream),
            Self::Loose(stream) => tokio::net::TcpStream::from_std(stream),
        }
    }
}

struct Accepted {
    stream: Stream,
    is_over_limit: bool,
    /// Its place in the counts of its worker, and of the served or the refused.
    counted: [Entered; 2],
}

struct Inbox {
    sender: mpsc::UnboundedSender<Accepted>,
    connections: Gauge,
}

pub fn start(
    feeds: Vec<Arc<Feed>>,
    listener: TcpListener,
    setup: &Setup,
    stage: &watch::Sender<Stage>,
) -> Result<Vec<JoinHandle<()>>> {
    let (inboxes, receivers): (Vec<_>, Vec<_>) = (0..feeds.len())
        .map(|_| {
            let ((sender, receiver), connections) = (mpsc::unbounded_channel(), Gauge::default());
            (Inbox { sender, connections: connections.clone() }, (receiver, connections))
        })
        .unzip();
    let mut acceptor = Some(Acceptor { inboxes, setup: setup.clone(), refused: Gauge::default() })
        .zip(Some(listener));
    let mut handles = Vec::new();
    for (index, ((receiver, connections), feed)) in receivers.into_iter().zip(feeds).enumerate() {
        let setup = setup.clone();
        let stage = stage.subscribe();
        let acceptor = acceptor.take();
        handles.push(threads::spawn(&format!("worker-{index}"), move || {
            if let Some((acceptor, listener)) = acceptor {
                let listener = tokio::net::TcpListener::from_std(listener)?;
                tokio::task::spawn_local(acceptor.run(listener, stage.clone()));
            }
            Ok(work(setup, feed, receiver, connections, stage))
        })?);
    }
    Ok(handles)
}

async fn work(
    setup: Setup,
    feed: Arc<Feed>,
    mut inbox: mpsc::UnboundedReceiver<Accepted>,
    connections: Gauge,
    mut stage: watch::Receiver<Stage>,
) {
    let worker = Worker::new(
        &setup.in_force,
        Tap::new(setup.settings, setup.config, feed, Some(setup.helper)),
    );
    let mut heartbeat: Option<tokio::task::JoinHandle<()>> = None;
    let mut outages = setup.in_force.get().outages.subscribe();
    let mut tidying = tokio::time::interval(memory::TIDY_EVERY);
    loop {
        tokio::select! {
            Ok(()) = stage.changed() => worker.drain.advance(*stage.borrow()),
            Ok(()) = outages.changed() => worker.drain.note_outage(),
            _ = tidying.tick() => memory::tidy_thread(),
            accepted = inbox.recv() => match accepted {
                Some(accepted) => {
                    serve(&worker, accepted);
                    if heartbeat.as_ref().is_none_or(|task| task.is_finished()) {
                        let connections = connections.clone();
                        let beat = wakeups::beat_while(move || connections.get() > 0, net::has_stamps);
                        heartbeat = Some(tokio::task::spawn_local(beat));
                    }
                }
                // The acceptor has stopped.
                None => break,
            },
        }
    }
    worker.drain.advance(Stage::Closing);
    let all_closed = async {
        while connections.get() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // Lets the exchanges of connections that have just closed see that and record it.
        tokio::time::sleep(Duration::from_millis(10)).await;
    };
    if tokio::time::timeout(setup.in_force.get().config.shutdown.grace.0, all_closed).await.is_err()
    {
        tracing::warn!("the grace period is over; cutting {} connections", connections.get());
    }
}

fn serve(worker: &Rc<Worker>, accepted: Accepted) {
    let Accepted { stream, is_over_limit, counted } = accepted;
    if let Ok(stream) = stream.register() {
        let serving = proxy::serve(Rc::clone(worker), net::Connection::new(stream), is_over_limit);
        tokio::task::spawn_local(memory::Prefetched { task: serving.map(|()| drop(counted)) });
    }
}

struct Acceptor {
    inboxes: Vec<Inbox>,
    setup: Setup,
    refused: Gauge,
}

impl Acceptor {
    async fn run(self, listener: tokio::net::TcpListener, mut stage: watch::Receiver<Stage>) {
        let mut closing = std::pin::pin!(stage.wait_for(|stage| *stage == Stage::Closing));
        loop {
            tokio::select! {
                stream = net::accept(&listener) => self.dispatch(Stream::Registered(stream)),
                _ = &mut closing => break,
            }
        }
        // Clients in the accept queue believe that they are connected, so they are served too.
        let Ok(listener) = listener.into_std() else { return };
        for stream in listener.incoming().map_while(Result::ok).take(self.setup.most_connections) {
            if stream.set_nonblocking(true).is_ok() {
                self.dispatch(Stream::Loose(stream));
            }
        }
    }

    fn dispatch(&self, stream: Stream) {
        let load = &self.setup.in_force.get().load;
        let scarcity = match &stream {
            Stream::Registered(stream) => descriptors::scarcity(stream),
            Stream::Loose(stream) => descriptors::scarcity(stream),
        };
        let is_over_limit =
            load.connections.get() >= self.setup.most_connections || scarcity > Scarcity::None;
        if is_over_limit {
            load.refused_connections.fetch_add(1, Relaxed);
        }
        if scarcity == Scarcity::Spent {
            return warn_rarely(
                "cannot accept connections",
                &"the limit on open files is nearly reached",
            );
        }
        let place = if is_over_limit { &self.refused } else { &load.connections }.enter();
        let least_busy =
            self.inboxes.iter().enumerate().min_by_key(|(_, inbox)| inbox.connections.get());
        if let Some((index, inbox)) = least_busy
            && let Ok(stream) = stream.for_worker(index)
            && !(is_over_limit && place.others >= MOST_REFUSALS)
        {
            let counted = [inbox.connections.enter(), place];
            _ = inbox.sender.send(Accepted { stream, is_over_limit, counted });
        }
    }
}
