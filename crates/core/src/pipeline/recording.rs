//! Makes a request's record.

use std::time::SystemTime;

use super::completed::Completed;
use super::event::End;
use super::request::Request;
use super::requests::Identity;
use base::config::Config;
use base::time::Stamp;
use record::{Figure, LOG_VERSION, Record, SequenceRecord, Time, millis, slo};

impl<Notes> Request<Notes> {
    /// Adds all but the explanation to the meter's `figures`. `wall_zero` is where our clock's zero lies on the wall clock.
    pub(super) fn measured(
        &self,
        figures: Record,
        end: End,
        identity: &Identity,
        wall_zero: SystemTime,
        config: &Config,
    ) -> Completed {
        let time = |at: Stamp| Time::to_the_microsecond(wall_zero + at.since(Stamp::default()));
        let record = Record {
            v: LOG_VERSION,
            start: time(self.start),
            end: Some(time(end.at.max(self.start))),
            instance: identity.instance.clone(),
            admin_port: identity.admin_port,
            request_id: Some(self.name.settled()),
            trace_id: self.name.link.trace_id.map(|id| format!("{id:032x}")),
            path: self.origin.path.clone(),
            labels: self.origin.labels.clone(),
            protocol: self.description.dialect.name.into(),
            model: self.description.model.clone(),
            request_bytes: Some(self.description.request_bytes as u64).filter(|bytes| *bytes > 0),
            max_tokens: self.description.max_tokens,
            in_flight_at_start: self.others_in_flight,
            status: end.status,
            grpc_status: end.grpc_status,
            upstream_wait_ms: end.sent.map(|sent| millis(sent.since(self.start))),
            ttft_ms: earliest_ttft(&figures.sequences),
            ..figures
        };

        let values = self.label_values(config);
        let verdicts = slo::applicable(config, &values)
            .filter_map(|slo| Some((slo.name.clone(), slo::verdict(slo, &record)?)))
            .collect();
        let own = self.name.link;
        let is_generation = end.is_generation;
        Completed { record, is_generation, verdicts, own, culprits: Vec::new() }
    }
}

/// Null if that of the sequence which may have been first is withheld.
fn earliest_ttft(sequences: &[SequenceRecord]) -> Option<f64> {
    let soonest =
        |sequence: &SequenceRecord| sequence.bounds(Figure::Ttft).map_or(f64::MAX, |[low, _]| low);
    sequences.iter().min_by(|a, b| soonest(a).total_cmp(&soonest(b)))?.ttft_ms
}
