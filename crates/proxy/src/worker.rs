//! What a worker's connections have in common.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use rustls::ServerConfig;
use tokio::sync::watch;

use super::drain::Drain;
use super::upstream::{Target, Upstream};
use crate::load::Load;
use crate::tap::Tap;
use base::budget::Budget;
use base::config::{Config, InForce, ReadyWhen, Timeouts};

/// A configuration, and all that is built from it for the workers to share.
pub struct Shared {
    pub config: Arc<Config>,
    pub budget: Arc<Budget>,
    pub load: Arc<Load>,
    /// Signalled each time that a model server on this machine refuses a connection.
    pub outages: watch::Sender<()>,
    pub(super) listener_tls: Option<Arc<ServerConfig>>,
    http: Arc<Target>,
    grpc: Arc<Target>,
}

impl Shared {
    pub fn new(config: Config) -> Result<Self> {
        let budget = Budget::new(config.limits.memory.bytes());
        Self::build(config, budget, Arc::default(), watch::Sender::default())
    }

    /// The same process under another configuration.
    pub fn reloaded(&self, config: Config) -> Result<Self> {
        Self::build(config, Arc::clone(&self.budget), Arc::clone(&self.load), self.outages.clone())
    }

    fn build(
        config: Config,
        budget: Arc<Budget>,
        load: Arc<Load>,
        outages: watch::Sender<()>,
    ) -> Result<Self> {
        let config = Arc::new(config);
        let url = config.http_upstream()?;
        // A remote address may stand for many replicas, of which the others are fine.
        let http = Arc::new(Target::new(url, &config, url.is_loopback().then(|| outages.clone()))?);
        let grpc = match &config.grpc_upstream {
            Some(url) => Arc::new(Target::new(url, &config, None)?),
            None => Arc::clone(&http),
        };
        let listener_tls = crate::net::tls::for_listener(&config.tls)?;
        Ok(Self { config, budget, load, outages, listener_tls, http, grpc })
    }

    /// Whether the HTTP upstream is ready as `forwarding` defines that, and the gRPC one accepts a connection.
    pub async fn check_upstreams(&self) -> Result<(), String> {
        let (forwarding, http) = (&self.config.forwarding, Upstream::new(&self.http));
        match (&forwarding.health_path, forwarding.ready_when) {
            (Some(path), _) => http.check_health(path).await?,
            (None, ReadyWhen::Replies) => http.check_replies().await?,
            (None, ReadyWhen::Connects) => http.check_connects().await?,
        }
        if !Arc::ptr_eq(&self.http, &self.grpc) {
            Upstream::new(&self.grpc).check_connects().await?;
        }
        Ok(())
    }
}

/// One thread's proxy under one configuration. Its pools of upstream connections never leave the thread.
pub struct Proxy {
    pub(super) shared: Arc<Shared>,
    pub(super) tap: Rc<dyn Tap>,
    http: Upstream,
    grpc: Upstream,
}

impl Proxy {
    pub fn new(shared: Arc<Shared>, tap: Rc<dyn Tap>) -> Rc<Self> {
        let (http, grpc) = (Upstream::new(&shared.http), Upstream::new(&shared.grpc));
        Rc::new(Self { shared, tap, http, grpc })
    }

    pub(super) fn upstream(&self, is_grpc: bool) -> &Upstream {
        if is_grpc { &self.grpc } else { &self.http }
    }
}

/// A thread that serves clients' connections, which outlast reloads.
pub struct Worker {
    pub drain: Drain,
    pub(super) load: Arc<Load>,
    in_force: InForce<Shared>,
    latest: RefCell<Rc<Proxy>>,
}

impl Worker {
    pub fn new(in_force: &InForce<Shared>, tap: Rc<dyn Tap>) -> Rc<Self> {
        let load = Arc::clone(&in_force.get().load);
        let latest = Proxy::new(in_force.get(), tap);
        Rc::new(Self {
            drain: Drain::default(),
            load,
            in_force: in_force.clone(),
            latest: latest.into(),
        })
    }

    /// The proxy for a new request.
    pub(super) fn proxy(&self) -> Rc<Proxy> {
        let shared = self.in_force.get();
        let mut latest = self.latest.borrow_mut();
        if !Arc::ptr_eq(&shared, &latest.shared) {
            *latest = Proxy::new(shared, Rc::clone(&latest.tap));
        }
        Rc::clone(&latest)
    }

    /// For waits between requests.
    pub(super) fn timeouts(&self) -> Timeouts {
        self.latest.borrow().shared.config.timeouts.clone()
    }
}
