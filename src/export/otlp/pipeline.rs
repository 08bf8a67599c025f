//! The bounded queue of spans, and the thread that batches and sends each signal.

use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::attributes::{nanos, resource, scope};
use super::delivery::{Counts, Courier, Fate};
use super::metrics::{self, MOST_POINTS};
use super::settings::{self, Settings, Signal};
use super::span::{Ended, SpanContext};
use super::transport::Transport;
use crate::base::clock::Stamp;
use crate::base::threads;
use crate::config::{self, Config};
use crate::export::exporter::increment;
use crate::export::store::open_requests::OpenRequest;
use crate::export::{Exporter, gather};
use crate::record::{Record, slo};

#[derive(Default)]
pub struct Otlp {
    spans: Option<(mpsc::Sender<Ended>, config::Otlp)>,
    /// Of the signals that are on.
    pub counts: Vec<(Signal, Arc<Counts>)>,
    /// Each thread holds a receiver until it has sent its last.
    stopping: watch::Sender<bool>,
}

impl Otlp {
    pub fn start(exporter: &Arc<Exporter>) -> Result<Self> {
        let mut otlp = Self::default();
        for signal in Signal::ALL {
            let variables = |name: &str| std::env::var(name).ok();
            let Some(settings) = settings::resolve(&exporter.config.otlp, signal, &variables)
            else {
                continue;
            };
            let is_from_variable = settings.is_from_variable;
            match otlp.start_signal(signal, settings, Arc::downgrade(exporter)) {
                Ok(()) => tracing::info!("exporting {} over OTLP", signal.name()),
                Err(error) if is_from_variable => {
                    tracing::warn!("OTLP {} are off: {error:#}", signal.name())
                }
                Err(error) => return Err(error.context("[otlp]")),
            }
        }
        Ok(otlp)
    }

    /// Fails where `start` would, and sends nothing.
    pub fn check(file: &config::Otlp) -> Result<()> {
        for signal in Signal::ALL {
            let settings = settings::resolve(file, signal, &|name| std::env::var(name).ok());
            if let Some(settings) = settings.filter(|settings| !settings.is_from_variable) {
                Transport::new(signal, &settings).context("[otlp]")?;
            }
        }
        Ok(())
    }

    fn start_signal(
        &mut self,
        signal: Signal,
        settings: Settings,
        exporter: Weak<Exporter>,
    ) -> Result<()> {
        let (counts, stopping) = (Arc::new(Counts::default()), self.stopping.subscribe());
        let (queue, spans) = mpsc::channel(settings.otlp.queue_size);
        let (own_counts, own_settings) = (Arc::clone(&counts), settings.otlp.clone());
        threads::spawn(&format!("otlp-{}", signal.name()), move || {
            threads::yield_to_traffic();
            let transport = Transport::new(signal, &settings)
                .map_err(|error| std::io::Error::other(format!("{error:#}")))?;
            let courier = Courier { transport, counts, stopping };
            Ok(async move {
                match signal {
                    Signal::Traces => send_spans(&courier, &settings.otlp, &exporter, spans).await,
                    Signal::Metrics => send_metrics(&courier, &settings.otlp, &exporter).await,
                };
            })
        })?;
        self.counts.push((signal, own_counts));
        if signal == Signal::Traces {
            self.spans = Some((queue, own_settings));
        }
        Ok(())
    }

    pub fn wants_spans(&self) -> bool {
        self.spans.is_some()
    }

    /// Never waits.
    pub fn offer(
        &self,
        request: &OpenRequest,
        context: &SpanContext,
        record: &Record,
        config: &Config,
    ) {
        let Some(((queue, settings), (_, counts))) = self.spans.as_ref().zip(self.counts.first())
        else {
            return;
        };
        let slos = request
            .set
            .get()
            .into_iter()
            .flat_map(|set| slo::applicable(config, &set.labels.values));
        let missed_slos: Vec<_> = slos
            .filter(|slo| slo::verdict(slo, record) == Some(false))
            .map(|slo| slo.name.clone())
            .collect();
        if !(context.is_sampled(settings) || settings.keep_slo_misses && !missed_slos.is_empty()) {
            return;
        }
        let Ok(place) = queue.try_reserve() else {
            return increment(&counts[Fate::Dropped as usize]);
        };
        let dialect = threads::lock(&request.identity).dialect;
        place.send(Ended {
            outline: context.outline(request.start.wall_time()),
            record: record.clone(),
            operation: dialect.operation.name(),
            is_grpc: matches!(dialect.format, crate::dialect::RequestFormat::Grpc),
            missed_slos,
        });
    }

    /// Returns whether everything had its last attempt in time.
    pub fn flush(&self, patience: Duration) -> bool {
        self.stopping.send_replace(true);
        let deadline = Stamp::now() + patience;
        while !self.stopping.is_closed() && Stamp::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.stopping.is_closed()
    }
}

async fn send_spans(
    courier: &Courier,
    settings: &config::Otlp,
    exporter: &Weak<Exporter>,
    mut queue: mpsc::Receiver<Ended>,
) -> Option<()> {
    loop {
        let (mut batch, due) = (Vec::new(), Instant::now() + settings.batch_delay.0);
        let most = settings.batch_size.min(settings.queue_size);
        while batch.len() < most {
            let room = most - batch.len();
            tokio::select! {
                biased;
                Ok(1..) = timeout_at(due, queue.recv_many(&mut batch, room)) => {}
                _ = timeout_at(due, courier.until_stopping()) => break,
            }
        }
        if batch.is_empty() {
            // The sender goes only with the exporter.
            (!*courier.stopping.borrow() && !queue.is_closed()).then_some(())?;
            continue;
        }
        let (exporter, count) = (exporter.upgrade()?, batch.len());
        let spans = batch
            .into_iter()
            .inspect(|_| threads::breathe())
            .map(|ended| ended.into_span(&exporter.config))
            .collect();
        let scope_spans = vec![ScopeSpans { scope: Some(scope()), spans, ..ScopeSpans::default() }];
        let ours = ResourceSpans {
            resource: Some(resource(settings, &exporter.instance)),
            scope_spans,
            ..ResourceSpans::default()
        };
        courier.deliver(ExportTraceServiceRequest { resource_spans: vec![ours] }, count).await;
    }
}

async fn send_metrics(
    courier: &Courier,
    settings: &config::Otlp,
    exporter: &Weak<Exporter>,
) -> Option<()> {
    loop {
        let is_last = timeout(settings.metrics_interval.0, courier.until_stopping()).await.is_ok();
        let exporter = exporter.upgrade()?;
        let mut families = gather(&exporter, Stamp::now());
        // Those follow Prometheus's conventions, which differ from OpenTelemetry's.
        families.retain(|family| !family.name.starts_with("process_"));
        let (started, now) = (nanos(exporter.since.wall_time()), nanos(SystemTime::now()));
        let mut converted =
            families.iter().flat_map(|family| metrics::convert(family, started, now)).peekable();
        while converted.peek().is_some() {
            let (mut metrics, mut points) = (Vec::new(), 0);
            while let Some((metric, count)) =
                converted.next_if(|(_, count)| points + count <= MOST_POINTS)
            {
                metrics.push(metric);
                points += count;
            }
            let scope_metrics =
                vec![ScopeMetrics { scope: Some(scope()), metrics, ..ScopeMetrics::default() }];
            let ours = ResourceMetrics {
                resource: Some(resource(settings, &exporter.instance)),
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
