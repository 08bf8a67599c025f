//! Forwarding, read-ahead, pooling, errors and drain. Knows nothing of dialects.
//!
//! HTTP/1 goes through hyper. HTTP/2 goes through h2 directly, which leaves us in charge of resets
//! and flow control, and gRPC is forwarded as those frames.

mod channel;
mod client;
mod drain;
mod exchange;
mod failure;
mod headers;
mod http1;
mod http2;
mod inbound;
mod outbound;
mod shortcut;
mod timer;
mod upstream;

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use anyhow::Result;
use bytes::Bytes;
use http::Request;

pub use client::serve;
pub use drain::{Drain, Stage};
pub use upstream::Target;

use self::exchange::{Client, Exchange};
use self::inbound::Inbound;
use self::upstream::Upstream;
use crate::base::clock::Stamp;
use crate::base::gauge::Load;
use crate::config::Config;
use crate::observe::{Recorder, Settings};

/// What the workers of one process share.
pub struct Shared {
    pub config: Arc<Config>,
    pub settings: Arc<Settings>,
    pub load: Arc<Load>,
    http: Arc<Target>,
    grpc: Arc<Target>,
}

impl Shared {
    pub fn new(config: &Arc<Config>, settings: Settings, load: &Arc<Load>) -> Result<Arc<Self>> {
        let http = Arc::new(Target::new(config.http_upstream()?, config)?);
        let grpc = match &config.grpc_upstream {
            Some(url) => Arc::new(Target::new(url, config)?),
            None => Arc::clone(&http),
        };
        let (config, load) = (Arc::clone(config), Arc::clone(load));
        Ok(Arc::new(Self { config, settings: Arc::new(settings), load, http, grpc }))
    }
}

/// One thread's proxy. Its connections, and its pools of upstream connections, never leave it.
pub struct Proxy {
    shared: Arc<Shared>,
    recorder: Rc<dyn Recorder>,
    http: Rc<Upstream>,
    grpc: Rc<Upstream>,
    pub drain: Drain,
}

impl Proxy {
    pub fn new(shared: &Arc<Shared>, recorder: Rc<dyn Recorder>) -> Rc<Self> {
        let (http, grpc) = (Upstream::new(&shared.http), Upstream::new(&shared.grpc));
        Rc::new(Self { shared: Arc::clone(shared), recorder, http, grpc, drain: Drain::default() })
    }

    /// Sends a request of our own and measures the reply, just as if a client had sent it.
    pub async fn originate(self: Rc<Self>, request: Request<Bytes>) {
        let request = request.map(|body| Inbound::Whole(Some(body)));
        Exchange::run(self, request, Client::nobody(), Stamp::now()).await;
    }
}

/// Whether each upstream accepts a connection, and the first answers its health path if one is set.
pub async fn check_upstreams(shared: &Shared) -> Result<(), String> {
    let path = shared.config.forwarding.health_path.as_deref();
    Upstream::new(&shared.http).check(path, &shared.settings.budget).await?;
    if !Arc::ptr_eq(&shared.http, &shared.grpc) {
        Upstream::new(&shared.grpc).check(None, &shared.settings.budget).await?;
    }
    Ok(())
}

/// Runs one step of polling, without waiting.
async fn poll_once<T>(mut step: impl FnMut(&mut Context) -> T) -> T {
    std::future::poll_fn(|cx| Poll::Ready(step(cx))).await
}

async fn this_task() -> Waker {
    poll_once(|cx| cx.waker().clone()).await
}
