//! The requests that waited longest in the last few minutes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use crate::base::clock::Stamp;
use crate::record::{Outcome, Record};

/// How far back the live page looks, and how many requests each of its tables lists.
pub const KEPT: Duration = Duration::from_secs(300);
pub const ROWS: usize = 8;

#[derive(Clone, Serialize)]
pub struct SlowRow {
    model: Option<String>,
    request_id: Option<String>,
    outcome: Outcome,
    /// The longest that the client heard nothing: before a first chunk, or between two.
    longest_wait_ms: f64,
    ttft_ms: Option<f64>,
    duration_ms: Option<f64>,
    labels: BTreeMap<String, String>,
    stream: bool,
    cause: Option<&'static str>,
}

/// The slowest requests of each ten seconds. Streams go first, since a whole reply is one long wait by nature.
#[derive(Default)]
pub struct Slowest(VecDeque<(Stamp, Vec<SlowRow>)>);

impl Slowest {
    pub fn offer(&mut self, record: &Record, now: Stamp) {
        let Some(longest_wait_ms) = record.longest_wait_ms() else { return };
        if self.0.back().is_none_or(|(opened, _)| now.since(*opened).as_secs() >= 10) {
            self.0.retain(|(opened, _)| now.since(*opened) < KEPT);
            self.0.push_back((now, Vec::new()));
        }
        let Some((_, rows)) = self.0.back_mut() else { return };
        let rank = rows.partition_point(|row| {
            (row.stream, row.longest_wait_ms) >= (record.stream, longest_wait_ms)
        });
        if rank < ROWS {
            let (model, request_id) = (record.model.clone(), record.request_id.clone());
            let Record { outcome, ttft_ms, duration_ms, .. } = *record;
            rows.insert(
                rank,
                SlowRow {
                    model,
                    request_id,
                    outcome,
                    longest_wait_ms,
                    ttft_ms,
                    duration_ms,
                    labels: record.labels.clone(),
                    stream: record.stream,
                    cause: record.main_cause(),
                },
            );
            rows.truncate(ROWS);
        }
    }

    pub fn rows(&self, now: Stamp) -> Vec<SlowRow> {
        let recent = self.0.iter().filter(|(opened, _)| now.since(*opened) < KEPT);
        let mut rows: Vec<_> = recent.flat_map(|(_, rows)| rows).cloned().collect();
        rows.sort_by(|a, b| {
            b.stream.cmp(&a.stream).then(b.longest_wait_ms.total_cmp(&a.longest_wait_ms))
        });
        rows.truncate(ROWS);
        rows
    }
}
