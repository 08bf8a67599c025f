//! Where a request's findings go: to the metrics as soon as it ends, and to the log and the live
//! page once it is explained.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::exporter::{Exporter, increment};
use super::store::labels::{Claim, UNKNOWN};
use super::store::open_requests::OpenRequest;
use super::store::series::{Filing, SeriesSet};
use crate::base::clock::Stamp;
use crate::base::threads::lock;
use crate::meter::Doubtful;
use crate::record::{Lane, Record, Sample, slo};

impl Exporter {
    pub(super) fn id_of<'a>(&self, request: &'a OpenRequest) -> &'a str {
        request.id.get_or_init(|| self.own_id(request))
    }

    /// Does not fix it, since the server may still give it one.
    pub(super) fn id_so_far(&self, request: &OpenRequest) -> String {
        request.id.get().cloned().unwrap_or_else(|| self.own_id(request))
    }

    fn own_id(&self, request: &OpenRequest) -> String {
        format!("tc-{:08x}-{}", self.run, request.key)
    }

    pub(super) fn set_of<'a>(&self, request: &'a OpenRequest, claim: Claim) -> &'a Arc<SeriesSet> {
        request.set.get_or_init(|| {
            let identity = lock(&request.identity).clone();
            let header = |label| request.labels.get(label).map_or("", String::as_str);
            let model = identity.model.as_deref().unwrap_or(UNKNOWN);
            let wanted: Vec<_> =
                [model].into_iter().chain(self.config.labels.headers.keys().map(header)).collect();
            lock(&self.sets).resolve(identity.dialect, &wanted, claim, Stamp::now())
        })
    }

    pub(super) fn count_doubtful(&self, doubtful: Doubtful) {
        let counts = [
            (Sample::FirstAnswer, doubtful.first_answers),
            (Sample::InterChunk, doubtful.chunk_gaps),
            (Sample::InterToken, doubtful.token_gaps),
        ];
        for (sample, count) in counts.into_iter().filter(|(_, count)| *count > 0) {
            self.read_late[sample as usize].fetch_add(count, Relaxed);
        }
    }

    pub(super) fn publish(
        &self,
        set: &SeriesSet,
        shard: usize,
        trace_id: Option<u128>,
        record: &Record,
    ) {
        let now = Stamp::now();
        set.touch(now);
        let config = self.current();
        set.update(shard, |series| {
            series.add_request(
                record,
                Filing { buckets: &self.config.buckets, size_class: 0, trace_id },
            );
            for slo in slo::applicable(&config, &set.labels.values) {
                if let Some(met) = slo::verdict(slo, record) {
                    series.add_verdict(&slo.name, met);
                }
            }
        });
        if let Some(reason) = record.unmeasured {
            increment(&self.unmeasured[reason as usize]);
        }
        for (figure, doubt) in record.sequences.iter().flat_map(|sequence| sequence.withheld.each())
        {
            if self.withheld[figure as usize][doubt as usize].fetch_add(1, Relaxed) == 0 {
                tracing::warn!("a {} figure was withheld: {}", figure.name(), doubt.remedy());
            }
        }
    }

    pub(super) fn complete(&self, request: &OpenRequest, mut record: Record) {
        record.request_id = Some(self.id_of(request).to_owned());
        record.instance = Some(self.instance.clone());
        if let Some(set) = request.set.get() {
            set.update(self.background_shard(), |series| {
                series.add_queue_wait(&record, &self.config.buckets)
            });
        }
        let (now, start) = (Stamp::now(), request.start.wall_time());
        let end = record.end.as_deref().and_then(|end| humantime::parse_rfc3339(end).ok());
        lock(&self.recent).add(Lane::of(&record, start, end.unwrap_or(start)), now);
        lock(&self.slowest).offer(&record, now);
        if let Some((otlp, span)) = self.otlp.get().zip(request.span.get()) {
            otlp.offer(request, span, &record, &self.current());
        }
        if let Some(log) = &self.log {
            log.write(record);
        }
    }
}
