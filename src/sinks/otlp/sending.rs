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

/// Takes requests to the thread that sends spans.
pub struct SpanQueue {
    queue: mpsc::Sender<Ended>,
    settings: config::Otlp,
    counts: Arc<Counts>,
    ids: Ids,
}

impl SpanQueue {
    pub fn is_behind(&self) -> bool {
        2 * self.queue.capacity() < self.queue.max_capacity()
    }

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
        let Ok(place) = self.queue.try_reserve() else {
            self.counts[Fate::Dropped as usize].fetch_add(1, Relaxed);
            return;
        };
        let culprits = completed.culprits.iter().map(|culprit| self.ids.of(*culprit));
        place.send(Ended {
            outline: context.outline(completed.record.start.0, culprits),
            record: completed.record.clone(),
            operation: dialect.operation.name(),
            is_grpc: matches!(dialect.format, RequestFormat::Grpc),
            missed_slos,
        });
    }
}

/// Takes records to the thread that sends logs. None is sampled away, since reports add them up.
pub struct LogQueue {
    queue: mpsc::Sender<Arc<Record>>,
    counts: Arc<Counts>,
}

impl LogQueue {
    pub fn is_behind(&self) -> bool {
        2 * self.queue.capacity() < self.queue.max_capacity()
    }

    /// Never waits.
    pub fn offer(&self, record: &Arc<Record>) {
        if self.queue.try_send(Arc::clone(record)).is_err() {
            self.counts[Fate::Dropped as usize].fetch_add(1, Relaxed);
        }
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
        let ((queue, spans), own) =
            (mpsc::channel(settings.otlp.queue_size), settings.otlp.clone());
        let config = Arc::clone(&self.config);
        let send = async move |courier, settings, resource| {
            send_spans(&courier, &settings, resource, &config, spans).await;
        };
        let counts = self.start(Signal::Traces, settings, send)?;
        Ok(counts.map(|counts| SpanQueue { queue, settings: own, counts, ids: Ids::default() }))
    }

    /// `None` if logs are off.
    pub fn start_logs(&self) -> Result<Option<LogQueue>> {
        let Some(settings) = resolve(&self.config.otlp, Signal::Logs) else { return Ok(None) };
        let (queue, mut records) = mpsc::channel::<Arc<Record>>(settings.otlp.queue_size);
        let send = async move |courier, settings, resource: Resource| {
            while let Some(batch) = next_batch(&courier, &settings, &mut records).await {
                let each =
                    batch.iter().inspect(|_| threads::breathe()).map(|it| logs::log_record(it));
                courier.deliver(logs::export(resource.clone(), each.collect()), batch.len()).await;
            }
        };
        Ok(self.start(Signal::Logs, settings, send)?.map(|counts| LogQueue { queue, counts }))
    }

    /// `scrape` gives the metrics, for as long as there are any.
    pub fn start_metrics(
        &self,
        scrape: impl Fn() -> Option<Vec<Family>> + Send + 'static,
    ) -> Result<()> {
        let Some(settings) = resolve(&self.config.otlp, Signal::Metrics) else { return Ok(()) };
        let send = async move |courier, settings, resource| {
            send_metrics(&courier, &settings, resource, scrape).await;
        };
        self.start(Signal::Metrics, settings, send).map(drop)
    }

    /// Fails where starting would, and sends nothing.
    pub fn check(file: &config::Otlp) -> Result<()> {
        for signal in Signal::ALL {
            let settings = resolve(file, signal);
            if let Some(settings) = settings.filter(|settings| !settings.is_from_variable) {
                Transport::new(signal, &settings).context("[otlp]")?;
            }
        }
        Ok(())
    }

    /// Returns the signal's counts, unless it is off because a variable cannot be used.
    fn start(
        &self,
        signal: Signal,
        settings: Settings,
        send: impl AsyncFnOnce(Courier, config::Otlp, Resource) + Send + 'static,
    ) -> Result<Option<Arc<Counts>>> {
        let counts = Arc::new(Counts::default());
        let stopping = self.stopping.subscribe();
        let own_counts = Arc::clone(&counts);
        let is_from_variable = settings.is_from_variable;
        let resource = resource(&settings.otlp, &self.instance);
        let started = threads::spawn(&format!("otlp-{}", signal.name()), move || {
            threads::yield_to_traffic();
            let transport = Transport::new(signal, &settings)
                .map_err(|error| std::io::Error::other(format!("{error:#}")))?;
            Ok(send(Courier { transport, counts, stopping }, settings.otlp, resource))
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
        let started = Signal::ALL
            .into_iter()
            .zip(&self.counts)
            .filter_map(|(signal, counts)| Some((signal, counts.get()?)));
        started
            .flat_map(|(signal, counts)| {
                Fate::ALL
                    .map(|fate| ([signal.name(), fate.name()], counts[fate as usize].load(Relaxed)))
            })
            .collect()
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
async fn next_batch<T>(
    courier: &Courier,
    settings: &config::Otlp,
    queue: &mut mpsc::Receiver<T>,
) -> Option<Vec<T>> {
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

async fn send_spans(
    courier: &Courier,
    settings: &config::Otlp,
    resource: Resource,
    config: &Config,
    mut queue: mpsc::Receiver<Ended>,
) {
    while let Some(batch) = next_batch(courier, settings, &mut queue).await {
        let count = batch.len();
        let spans = batch
            .into_iter()
            .inspect(|_| threads::breathe())
            .map(|ended| ended.into_span(config))
            .collect();
        let scope_spans = vec![ScopeSpans { scope: Some(scope()), spans, ..ScopeSpans::default() }];
        let ours = ResourceSpans {
            resource: Some(resource.clone()),
            scope_spans,
            ..ResourceSpans::default()
        };
        courier.deliver(ExportTraceServiceRequest { resource_spans: vec![ours] }, count).await;
    }
}

async fn send_metrics(
    courier: &Courier,
    settings: &config::Otlp,
    resource: Resource,
    scrape: impl Fn() -> Option<Vec<Family>>,
) -> Option<()> {
    loop {
        let is_last = timeout(settings.metrics_interval.0, courier.until_stopping()).await.is_ok();
        let mut families = scrape()?;
        // Those follow Prometheus's conventions, which differ from OpenTelemetry's.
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
                resource: Some(resource.clone()),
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
