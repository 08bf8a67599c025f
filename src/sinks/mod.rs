//! Where `serve` and `watch` put what the pipeline finds: the metrics, the live page, OTLP and the log.

pub mod live;
mod log;
pub mod otlp;

use std::sync::Arc;

use anyhow::Result;

use self::live::Recent;
pub use self::log::RequestLog;
use self::otlp::{Otlp, Queue, SpanQueue};
use crate::metrics::store::{Filed, Store};
use crate::watch::Summary;
use base::config::Config;
use base::time::Stamp;
use record::{Outcome, Record};
use tokenclock_core::meter::Sample;
use tokenclock_core::pipeline::{Completed, Event, Request, Sink};

pub struct Sinks {
    pub metrics: Store,
    pub recent: Recent,
    /// Only `watch` ends with one.
    pub summary: Option<Box<Summary>>,
    spans: Option<SpanQueue>,
    otlp_logs: Option<Queue<Arc<Record>>>,
    log: Option<Arc<RequestLog>>,
    now: Stamp,
}

impl Sinks {
    /// Starts the export of spans and logs.
    pub fn new(config: &Arc<Config>, otlp: &Otlp, log: Option<Arc<RequestLog>>) -> Result<Self> {
        let (spans, otlp_logs) = (otlp.start_traces()?, otlp.start_logs()?);
        let (recent, now) = Default::default();
        Ok(Self { metrics: Store::new(config), recent, summary: None, spans, otlp_logs, log, now })
    }

    /// Whether the log's queue is half full, so that a source which can wait should do so.
    pub fn is_log_behind(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.is_behind())
    }

    pub fn is_otlp_behind(&self) -> bool {
        self.spans.as_ref().is_some_and(|spans| spans.queue.is_behind())
            || self.otlp_logs.as_ref().is_some_and(Queue::is_behind)
    }
}

impl Sink for Sinks {
    type Notes = Filed;

    fn samples(&mut self, request: &mut Request<Filed>, samples: &[Sample], chunks: u64) {
        self.metrics.add_samples(request, samples, chunks);
    }

    fn measured(&mut self, request: &mut Request<Filed>, so_far: &Completed) {
        match so_far.is_generation {
            true => self.metrics.add_request(request, so_far),
            false => self.metrics.add_traffic(Event::OtherTraffic(Outcome::Ok, None)),
        }
    }

    fn completed(&mut self, request: &mut Request<Filed>, completed: Completed) {
        if !completed.is_generation {
            return;
        }
        self.metrics.add_explanation(request, &completed.record);

        if let Some(spans) = &self.spans {
            spans.offer(&completed, request.origin.parent.as_deref(), request.description.dialect);
        }
        let record = Arc::new(completed.record);
        self.recent.add(&record, self.now);
        if let Some(summary) = &mut self.summary {
            summary.add(&record);
        }
        if let Some(logs) = &self.otlp_logs {
            logs.offer(|| Arc::clone(&record));
        }
        if let Some(log) = &self.log {
            log.write(record);
        }
    }

    fn traffic(&mut self, event: Event) {
        self.metrics.add_traffic(event);
    }

    fn advance(&mut self, now: Stamp, config: &Arc<Config>) {
        self.now = now;
        self.metrics.advance(now, config);
    }
}
