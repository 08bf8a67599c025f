//! Where the measured traffic comes from, as far as the metrics and the admin port need to know.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use base::budget::Budget;
use base::config::{Config, InForce};
use proxy::Shared;

#[derive(Clone)]
pub enum Source {
    /// `serve` and `demo`, whose settings can be reloaded.
    Proxy(InForce<Shared>),
    /// `watch`.
    Packets(Arc<Watching>),
}

pub struct Watching {
    pub config: Arc<Config>,
    pub budget: Arc<Budget>,
    /// Such as "port 8000".
    pub ports: String,
    pub dropped_packets: AtomicU64,
    /// Why nothing can be measured, while that is so.
    pub obstacle: Mutex<Option<String>>,
}

impl Source {
    pub fn config(&self) -> Arc<Config> {
        match self {
            Self::Proxy(in_force) => Arc::clone(&in_force.get().config),
            Self::Packets(watching) => Arc::clone(&watching.config),
        }
    }

    pub fn budget(&self) -> Arc<Budget> {
        match self {
            Self::Proxy(in_force) => Arc::clone(&in_force.get().budget),
            Self::Packets(watching) => Arc::clone(&watching.budget),
        }
    }

    pub fn proxy(&self) -> Option<&InForce<Shared>> {
        if let Self::Proxy(in_force) = self { Some(in_force) } else { None }
    }

    pub fn watching(&self) -> Option<&Watching> {
        if let Self::Packets(watching) = self { Some(watching) } else { None }
    }
}
