//! What a worker's connections have in common.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::drain::Drain;
use super::upstream::{Target, Upstream};
use crate::base::gauge::Load;
use crate::config::{Config, Timeouts};
use crate::observe::{Helper, Recorder, Settings};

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

    /// Whether each upstream accepts a connection, and the first answers its health path if one is set.
    pub async fn check_upstreams(&self) -> Result<(), String> {
        Upstream::new(&self.http).check(self.config.forwarding.health_path.as_deref()).await?;
        if !Arc::ptr_eq(&self.http, &self.grpc) {
            Upstream::new(&self.grpc).check(None).await?;
        }
        Ok(())
    }
}

/// One thread's proxy. Its connections, and its pools of upstream connections, never leave it.
pub struct Proxy {
    pub(super) shared: Arc<Shared>,
    pub(super) recorder: Arc<dyn Recorder>,
    http: Upstream,
    grpc: Upstream,
    pub(super) helper: Option<Arc<Helper>>,
    pub drain: Drain,
    /// After a reload, new requests go through this one, and open ones finish where they began.
    successor: RefCell<Option<Rc<Proxy>>>,
}

impl Proxy {
    pub fn new(
        shared: &Arc<Shared>,
        recorder: Arc<dyn Recorder>,
        helper: Option<Arc<Helper>>,
    ) -> Self {
        Self {
            shared: Arc::clone(shared),
            recorder,
            helper,
            http: Upstream::new(&shared.http),
            grpc: Upstream::new(&shared.grpc),
            drain: Drain::default(),
            successor: RefCell::default(),
        }
    }

    pub fn reload(&self, shared: &Arc<Shared>) {
        let successor = Self::new(shared, Arc::clone(&self.recorder), self.helper.clone());
        self.successor.replace(Some(Rc::new(successor)));
    }

    pub(super) fn successor(&self) -> Option<Rc<Self>> {
        self.successor.borrow().clone()
    }

    /// The latest, for waits between requests.
    pub(super) fn timeouts(&self) -> Timeouts {
        self.successor.borrow().as_deref().unwrap_or(self).shared.config.timeouts.clone()
    }

    pub(super) fn upstream(&self, is_grpc: bool) -> &Upstream {
        if is_grpc { &self.grpc } else { &self.http }
    }
}
