//! Builds the exporter, and starts its threads.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::exporter::{Exporter, OwnDelays};
use super::feed::Feed;
use super::request_log::RequestLog;
use super::store::labels::LabelSets;
use super::store::open_requests::OpenRequests;
use crate::base::budget::Budget;
use crate::base::clock::Stamp;
use crate::base::gauge::Load;
use crate::config::Config;
use crate::tokenizer::TokenizerQueues;

impl Exporter {
    /// Loads the tokenizers and opens the log.
    pub fn new(
        config: &Arc<Config>,
        workers: usize,
        load: &Arc<Load>,
        budget: &Arc<Budget>,
    ) -> Result<Arc<Self>> {
        let tokenizers = TokenizerQueues::for_config(config, budget)?;
        let open_log = |path| RequestLog::open(path, config.limits.log_queue);
        let explained = if config.measure && config.explain.enabled { workers } else { 0 };
        let (feeds, receivers): (Vec<_>, Vec<_>) = (0..explained).map(|_| Feed::new()).unzip();
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let exporter = Arc::new(Self {
            feeds: feeds.into(),
            instance: config.instance.clone().unwrap_or_else(host),
            run: RandomState::new().hash_one(0) as u32,
            since: Stamp::now(),
            forwarded_routes: Mutex::default(),
            recent: Mutex::default(),
            config: Arc::clone(config),
            reloaded: Mutex::new(Arc::clone(config)),
            reloads: Default::default(),
            load: Arc::clone(load),
            budget: Arc::clone(budget),
            sets: Mutex::new(LabelSets::new(config, workers + 1)),
            open: OpenRequests::new(workers),
            slowest: Mutex::default(),
            delays: (0..workers).map(|_| OwnDelays::default()).collect(),
            expiries: AtomicU64::default(),
            unexplained: AtomicU64::default(),
            started: AtomicU64::default(),
            unmeasured: Default::default(),
            withheld: Default::default(),
            read_late: Default::default(),
            other_traffic: Default::default(),
            tokenizers,
            otlp: Default::default(),
            log: config.request_log.as_deref().map(open_log).transpose()?,
        });
        _ = exporter.otlp.set(super::otlp::Otlp::start(&exporter)?);
        if !receivers.is_empty() {
            let exporter = Arc::downgrade(&exporter);
            std::thread::Builder::new()
                .name("explain".into())
                .spawn(move || super::explaining::run(&exporter, &receivers))?;
        }
        Ok(exporter)
    }
}
