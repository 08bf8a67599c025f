//! A request as the pages draw and tell it.

use std::sync::Arc;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::brief::Brief;
use super::story;
use record::{Figure, Record, millis, unix_millis};

#[derive(Clone)]
pub struct Lane {
    /// For an open request, what is known so far.
    pub record: Arc<Record>,
    /// For how long an open request has sent nothing. `None` once it has ended.
    pub silent_ms: Option<f64>,
}

impl Lane {
    pub fn ended(record: Arc<Record>) -> Self {
        Self { record, silent_ms: None }
    }

    /// What the plots show of a request, by name. A choice on one leads to the request that has most of it.
    pub fn measures(record: &Record) -> [(&'static str, f64); 5] {
        let tpot = record.sequences.iter().filter_map(|sequence| sequence.sample(Figure::Tpot));
        [
            ("ttft", first_token_ms(record).or(record.first_wait_ms()).unwrap_or(0.0)),
            ("tpot", tpot.fold(0.0, f64::max)),
            ("lost", record.wait_ms()),
            (
                "work",
                record
                    .delay_caused_ms
                    .or(record.stalled_others_ms)
                    .unwrap_or(0.0)
                    .max(record.engine_ms.map_or(0.0, |work| work.total())),
            ),
            ("duration", record.duration_ms.unwrap_or(0.0)),
        ]
    }
}

/// About when it came, even if that figure is withheld.
fn first_token_ms(record: &Record) -> Option<f64> {
    let latest =
        record.sequences.iter().filter_map(|sequence| Some(sequence.bounds(Figure::Ttft)?[1]));
    record.ttft_ms.or(latest.reduce(f64::min))
}

impl Serialize for Lane {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let record = &*self.record;
        let measures: std::collections::BTreeMap<_, _> =
            Self::measures(record).into_iter().collect();
        let engine: Vec<_> =
            record.instance.iter().chain(&record.engine).map(String::as_str).collect();
        json!({
            "id": record.request_id,
            "about": Brief::of(record).about(),
            "tenant": record.tenant(),
            "engine": engine.join(" "),
            "session": record.session,
            "start": unix_millis(record.start.0),
            "duration_ms": millis(record.ended().duration_since(record.start.0).unwrap_or_default()),
            "outcome": self.silent_ms.is_none().then_some(record.outcome),
            "silent_ms": self.silent_ms,
            "stream": record.stream,
            "first_token_ms": first_token_ms(record),
            "queue_ms": record.ttft_parts.and_then(|parts| parts.queue_ms),
            "prefill_ms": record.ttft_parts.and_then(|parts| parts.prefill_ms),
            "stalls": record.stalls,
            "time_ms": record.time_ms,
            "measures": measures,
            "story": story::tell(record, self.silent_ms),
        })
        .serialize(serializer)
    }
}
