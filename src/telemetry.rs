//! Puts the pipeline, the metrics and the sinks of `serve` or `watch` together, and reads them for the admin routes.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;

use crate::driver::{Clock, Driver};
use crate::metrics::prometheus::{self, Family, Health};
use crate::sinks::live::{History, Overview, Present, RequestsNow, Timeline};
use crate::sinks::otlp::Otlp;
use crate::sinks::{RequestLog, Sinks};
use crate::source::Source;
use crate::tokenizer::TokenizerQueues;
use base::lock;
use std::sync::atomic::Ordering::Relaxed;
use tokenclock_core::pipeline::{EngineSilence, Identity, Pipeline};

/// At exit, the last explanations may take this long, and the log and the OTLP receiver may take nothing for as long.
const PATIENCE: Duration = Duration::from_secs(2);
/// The same after a second signal.
const HASTE: Duration = Duration::from_millis(250);

pub struct Telemetry {
    pub source: Source,
    pub driver: Arc<Driver<Sinks>>,
    log: Option<Arc<RequestLog>>,
    otlp: Otlp,
    history: Mutex<History>,
}

impl Telemetry {
    /// Loads the tokenizers, opens the log, and starts the threads.
    pub fn start(source: Source, workers: usize, time: Clock) -> Result<Arc<Self>> {
        let (config, budget) = (&source.config(), &source.budget());
        let tokenizers = TokenizerQueues::for_config(config, budget)?;
        if let Some(key) = crate::session_key::load(config)? {
            key.adopt();
        }
        let open_log = |path| RequestLog::open(path, config.limits.log_queue).map(Arc::new);
        let log = config.request_log.as_deref().map(open_log).transpose()?;
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let instance = config.instance.clone().unwrap_or_else(host);
        let otlp = Otlp::new(config, &instance);
        let sinks = Sinks::new(config, &otlp, log.clone())?;
        let admin_port = config.instance.is_none().then_some(config.admin_listen.0.port());
        let identity = Identity {
            instance: Some(instance),
            admin_port,
            run: RandomState::new().hash_one(0) as u32,
        };
        let pipeline = Pipeline::new(Arc::clone(config), identity, sinks);
        let latest = source.clone();
        let driver = Driver::start(pipeline, workers, time, tokenizers, move || latest.config())?;
        let telemetry = Arc::new(Self { source, driver, log, otlp, history: Mutex::default() });
        let weak = Arc::downgrade(&telemetry);
        telemetry.otlp.start_metrics(move || Some(weak.upgrade()?.scrape()))?;
        Ok(telemetry)
    }

    pub fn scrape(&self) -> Vec<Family> {
        let (snapshot, open, engines, unexplained, forgotten_turns) = self.driver.look(|it| {
            let snapshot = it.sink.metrics.snapshot();
            (snapshot, it.in_flight_by_model(), it.engines(), it.unexplained, it.forgotten_turns())
        });
        let proxy = self.source.proxy();
        let health = Health {
            load: &proxy.map(|it| Arc::clone(&it.get().load)).unwrap_or_default(),
            intake: &self.driver.intake,
            reloads: proxy.map(|it| it.reloads()).unwrap_or_default(),
            held_bytes: self.source.budget().held(),
            dropped_packets: self.source.watching().map(|it| it.dropped_packets.load(Relaxed)),
            lost_records: self.log.as_ref().map_or(0, |log| log.lost()),
            skipped_texts: self.driver.tokenizers.as_ref().map_or(0, TokenizerQueues::skipped),
            otlp_items: self.otlp.items(),
            clock: proxy::net::clock_name(),
            unexplained,
            forgotten_turns,
        };
        prometheus::gather(&snapshot, &open, &engines, &health)
    }

    pub fn engine_silence(&self) -> Option<EngineSilence> {
        self.driver.look(|pipeline| pipeline.engine_silence())
    }

    /// Adds a point to the live page's plots. Call this every `History::TICK`.
    pub fn add_point(&self) {
        let (snapshot, in_flight) =
            self.driver.look(|it| (it.sink.metrics.snapshot(), it.in_flight()));
        lock(&self.history).tick(&snapshot, in_flight, self.driver.moment());
    }

    pub fn overview(&self) -> Overview {
        let snapshot = self.driver.look(|it| it.sink.metrics.snapshot());
        lock(&self.history).overview(snapshot, self.driver.moment())
    }

    pub fn present(&self) -> Present {
        let moment = self.driver.moment();
        let copy = |it: &mut Pipeline<Sinks>| {
            RequestsNow::new(&it.sink.recent, it.open_requests(), it.engine_silence(), moment)
        };
        self.driver.look(copy).into_present()
    }

    pub fn timeline(&self, seen: u64) -> Timeline {
        let (timeline, mut open, interim) = self
            .driver
            .look(|it| (Timeline::after(seen, &it.sink.recent), it.open_requests(), it.interim()));
        let explained = interim.lock();
        open.iter_mut().for_each(|request| request.add_from(&explained));
        timeline.with_open(open, self.driver.moment())
    }

    pub fn reopen_log(&self) {
        if let Some(log) = &self.log {
            log.reopen();
        }
    }

    /// Waits until every request that has ended is in the log, or is counted as lost.
    pub fn flush(&self) {
        self.flush_within(PATIENCE);
    }

    /// For an exit that does not wait for open requests. Those that have ended still get their records.
    pub fn flush_in_haste(&self) {
        self.flush_within(HASTE);
        if let open @ 1.. =
            self.driver.look(|pipeline| pipeline.in_flight().open.iter().sum::<u64>())
        {
            tracing::warn!("exiting at once; open requests that are cut and get no record: {open}");
        }
    }

    fn flush_within(&self, patience: Duration) {
        self.driver.flush(patience);
        if let Some(lost @ 1..) = self.log.as_ref().map(|log| log.finish(patience)) {
            tracing::warn!("the request log lost {lost} records since the start");
        }
        if !self.otlp.flush(patience) {
            tracing::warn!("the OTLP receiver did not take the last data in time");
        }
    }
}
