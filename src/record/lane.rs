//! A request as the timeline draws it, on the live page and in the HTML report.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;

use super::explanation::{Stall, TtftParts};
use super::figures::Figure;
use super::outcome::Outcome;
use super::request::Record;

#[derive(Clone, Default, Serialize)]
pub struct Lane {
    pub id: Option<String>,
    pub model: Option<String>,
    pub labels: BTreeMap<String, String>,
    /// Milliseconds since 1970.
    pub start: f64,
    /// So far, if it is open.
    pub duration_ms: f64,
    /// `None` while it is open.
    pub outcome: Option<Outcome>,
    pub stream: bool,
    /// About when its first token came, even if that figure is withheld.
    pub first_token_ms: Option<f64>,
    pub ttft_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub parts: Option<TtftParts>,
    pub stalls: Vec<Stall>,
    pub stalled_others_ms: f64,
    pub input_tokens: Option<u32>,
    pub request_bytes: Option<u64>,
}

pub fn unix_millis(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / 1e3
}

impl Lane {
    pub fn of(record: &Record) -> Self {
        let (start, end) = (record.start.0, record.ended());
        let first_tokens =
            record.sequences.iter().filter_map(|sequence| Some(sequence.bounds(Figure::Ttft)?[1]));
        Self {
            id: record.request_id.clone(),
            model: record.model.clone(),
            labels: record.labels.clone(),
            start: unix_millis(start),
            duration_ms: super::figures::millis(end.duration_since(start).unwrap_or_default()),
            outcome: Some(record.outcome),
            stream: record.stream,
            first_token_ms: record.ttft_ms.or(first_tokens.reduce(f64::min)),
            ttft_ms: record.ttft_ms,
            tpot_ms: record
                .sequences
                .iter()
                .filter_map(|sequence| sequence.tpot_ms)
                .reduce(f64::max),
            parts: record.ttft_parts,
            stalls: record.stalls.clone(),
            stalled_others_ms: record.stalled_others_ms.unwrap_or(0.0),
            input_tokens: record.input_tokens,
            request_bytes: record.request_bytes,
        }
    }
}
