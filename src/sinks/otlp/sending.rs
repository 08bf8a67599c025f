//! The bounded queues of spans and of log records, and the thread that batches and sends each signal.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::attributes::{nanos, resource, scope};
use super::delivery::{Counts, Courier, Fate};
use super::logs;
use super::metrics::{self, MOST_POINTS};
use super::settings::{self, Settings, Signal};
use super::span::{Ended, Ids, SpanContext};
use super::transport::Transport;
use crate::metrics::prometheus::Family;
use base::config::{self, Config};
use base::time::Stamp;
use proxy::runtime::clock;
use proxy::runtime::threads;
use record::Record;
use tokenclock_core::dialect::{Dialect, RequestFormat};
use tokenclock_core::pipeline::{Completed, TraceParent};

pub struct Otlp {
    config: Arc<Config>,
    instance: String,
    /// By signal, for those that are on.
    counts: [OnceLock<Arc<Counts>>; Signal::ALL.len()],
    /// Each thread holds a receiver until it has sent its last.
    stopping: watch::Sender<bool>,
}

/// Takes items to the thread that sends their signal.
pub struct Queue<T> {
    sender: mpsc::Sender<T>,
    counts: Arc<Counts>,
}

impl<T> Queue<T> {
    pub fn is_behind(&self) -> bool {
        2 * self.sender.capacity() < self.sender.max_capacity()
    }

    /// Never waits. The item is made only if there is room for it.
    pub fn offer(&self, item: impl FnOnce() -> T) {
        match self.sender.try_reserve() {
            Ok(place) => place.send(item()),
            Err(_) => _ = self.counts[Fate::Dropped as usize].fetch_add(1, Relaxed),
        }
    }
}

/// Queues a span for each request that is sampled.
pub struct SpanQueue {
    pub queue: Queue<Ended>,
    settings: config::Otlp,
    ids: Ids,
}

impl SpanQueue {
    /// Never waits.
    pub fn offer(&self, completed: &Completed, parent: Option<&TraceParent>, dialect: &Dialect) {
        let missed = completed.verdicts.iter().filter(|(_, is_met)| !is_met);
        let missed_slos: Vec<_> = missed.map(|(name, _)| name.clone()).collect();
        let (trace_id, span_id) = self.ids.of(completed.own);
        let context = SpanContext { trace_id, span_id, parent };
        if !(context.is_sampled(&self.settings)
            || self.settings.keep_slo_misses && !missed_slos.is_empty())
        {
            return;
        }
        let culprits = completed.culprits.iter().map(|culprit| self.ids.of(*culprit));
        self.queue.offer(|| Ended {
            outline: context.outline(completed.record.start.0, culprits),
            record: completed.record.clone(),
            operation: dialect.operation.name(),
            is_grpc: matches!(dialect.format, RequestFormat::Grpc),
            missed_slos,
        });
    }
}

impl Otlp {
    /// No signal is on until it is started.
    pub fn new(config: &Arc<Config>, instance: &str) -> Self {
        let (counts, stopping) = Default::default();
        Self { config: Arc::clone(config), instance: instance.into(), counts, stopping }
    }

    /// `None` if traces are off.
    pub fn start_traces(&self) -> Result<Option<SpanQueue>> {
        let Some(settings) = resolve(&self.config.otlp, Signal::Traces) else { return Ok(None) };
        let (config, sampling) = (Arc::clone(&self.config), settings.otlp.clone());
        let export = move |resource, batch| export_spans(resource, batch, &config);
        let queue = self.start_queue(settings, export)?;
        Ok(queue.map(|queue| SpanQueue { queue, settings: sampling, ids: Ids::default() }))
    }

    /// `None` if logs are off. No record is sampled away, since reports add them up.
    pub fn start_logs(&self) -> Result<Option<Queue<Arc<Record>>>> {
        let Some(settings) = resolve(&self.config.otlp, Signal::Logs) else { return Ok(None) };
        self.start_queue(settings, logs::export)
    }

    /// `export` turns each batch into a request.
    fn start_queue<T: Send + 'static, M: prost::Message + Clone + 'static>(
        &self,
        settings: Settings,
        export: impl Fn(Resource, Vec<T>) -> M + Send + 'static,
    ) -> Result<Option<Queue<T>>> {
        let (sender, mut items) = mpsc::channel(settings.otlp.queue_size);
        let send = async move |courier: Courier| {
            while let Some(batch) = next_batch(&courier, &mut items).await {
                let count = batch.len();
                courier.deliver(export(courier.resource.clone(), batch), count).await;
            }
        };
        Ok(self.start(settings, send)?.map(|counts| Queue { sender, counts }))
    }

    /// `scrape` gives the metrics, for as long as there are any.
    pub fn start_metrics(
        &self,
        scrape: impl Fn() -> Option<Vec<Family>> + Send + 'static,
    ) -> Result<()> {
        let Some(settings) = resolve(&self.config.otlp, Signal::Metrics) else { return Ok(()) };
        self.start(settings, async move |courier| _ = send_metrics(&courier, scrape).await)
            .map(drop)
    }

    /// Fails where starting would, and sends nothing.
    pub fn check(file: &config::Otlp) -> Result<()> {
        for signal in Signal::ALL {
            let settings = resolve(file, signal);
            if let Some(settings) = settings.filter(|settings| !settings.is_from_variable) {
                Transport::new(&settings).context("[otlp]")?;
            }
        }
        Ok(())
    }

    /// Returns the signal's counts, unless it is off because a variable cannot be used.
    fn start(
        &self,
        settings: Settings,
        send: impl AsyncFnOnce(Courier) + Send + 'static,
    ) -> Result<Option<Arc<Counts>>> {
        let counts = Arc::new(Counts::default());
        let stopping = self.stopping.subscribe();
        let own_counts = Arc::clone(&counts);
        let Settings { signal, is_from_variable, .. } = settings;
        let resource = resource(&settings.otlp, &self.instance);
        let started = threads::spawn(&format!("otlp-{}", signal.name()), move || {
            threads::yield_to_traffic();
            let transport = Transport::new(&settings)
                .map_err(|error| std::io::Error::other(format!("{error:#}")))?;
            Ok(send(Courier { settings: settings.otlp, resource, transport, counts, stopping }))
        });
        match started {
            Ok(_) => tracing::info!("exporting {} over OTLP", signal.name()),
            Err(error) if is_from_variable => {
                tracing::warn!("OTLP {} are off: {error:#}", signal.name());
                return Ok(None);
            }
            Err(error) => return Err(error).context("[otlp]"),
        }
        Ok(Some(Arc::clone(self.counts[signal as usize].get_or_init(|| own_counts))))
    }

    /// By signal and result.
    pub fn items(&self) -> Vec<([&'static str; 2], u64)> {
        let mut items = Vec::new();
        for signal in Signal::ALL {
            let Some(counts) = self.counts[signal as usize].get() else { continue };
            for fate in Fate::ALL {
                items.push(([signal.name(), fate.name()], counts[fate as usize].load(Relaxed)));
            }
        }
        items
    }

    /// Returns whether everything had its last attempt in time.
    pub fn flush(&self, patience: Duration) -> bool {
        self.stopping.send_replace(true);
        let deadline = clock::now() + patience;
        while !self.stopping.is_closed() && clock::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.stopping.is_closed()
    }
}

fn resolve(file: &config::Otlp, signal: Signal) -> Option<Settings> {
    settings::resolve(file, signal, &|name| std::env::var(name).ok())
}

/// Waits until a batch is full or due. `None` when the queue is empty and no more will come.
async fn next_batch<T>(courier: &Courier, queue: &mut mpsc::Receiver<T>) -> Option<Vec<T>> {
    let settings = &courier.settings;
    loop {
        let mut batch = Vec::new();
        let due = Instant::now() + settings.batch_delay.0;
        let most = settings.batch_size.min(settings.queue_size);
        while batch.len() < most {
            let room = most - batch.len();
            tokio::select! {
                biased;
                Ok(1..) = timeout_at(due, queue.recv_many(&mut batch, room)) => {}
                _ = timeout_at(due, courier.until_stopping()) => break,
            }
        }
        if !batch.is_empty() {
            return Some(batch);
        }
        // The sender goes only with the pipeline.
        (!*courier.stopping.borrow() && !queue.is_closed()).then_some(())?;
    }
}

fn export_spans(
    resource: Resource,
    batch: Vec<Ended>,
    config: &Config,
) -> ExportTraceServiceRequest {
    let spans =
        batch.into_iter().inspect(|_| threads::breathe()).map(|it| it.into_span(config)).collect();
    let scope_spans = vec![ScopeSpans { scope: Some(scope()), spans, ..ScopeSpans::default() }];
    let ours = ResourceSpans { resource: Some(resource), scope_spans, ..ResourceSpans::default() };
    ExportTraceServiceRequest { resource_spans: vec![ours] }
}

async fn send_metrics(courier: &Courier, scrape: impl Fn() -> Option<Vec<Family>>) -> Option<()> {
    let interval = courier.settings.metrics_interval.0;
    loop {
        let is_last = timeout(interval, courier.until_stopping()).await.is_ok();
        let mut families = scrape()?;
        // The process metrics follow Prometheus's conventions, which differ from OpenTelemetry's.
        families.retain(|family| !family.name.starts_with("process_"));
        let started = nanos(clock::wall_time(Stamp::default()));
        let now = nanos(SystemTime::now());
        let mut converted =
            families.iter().flat_map(|family| metrics::convert(family, started, now)).peekable();
        while converted.peek().is_some() {
            let mut metrics = Vec::new();
            let mut points = 0;
            while let Some((metric, count)) =
                converted.next_if(|(_, count)| points + count <= MOST_POINTS)
            {
                metrics.push(metric);
                points += count;
            }
            let scope_metrics =
                vec![ScopeMetrics { scope: Some(scope()), metrics, ..ScopeMetrics::default() }];
            let ours = ResourceMetrics {
                resource: Some(courier.resource.clone()),
                scope_metrics,
                ..ResourceMetrics::default()
            };
            courier
                .deliver(ExportMetricsServiceRequest { resource_metrics: vec![ours] }, points)
                .await;
        }
        (!is_last).then_some(())?;
    }
}
