//! Introduces a request in a table or a sentence.

use std::collections::BTreeMap;

use serde::Serialize;

use super::text::printable;
use record::{Record, Time};

#[derive(Clone, Default, Serialize)]
pub struct Brief {
    pub start: Option<String>,
    pub request_id: Option<String>,
    pub model: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub input_tokens: Option<u32>,
    pub request_bytes: Option<u64>,
}

impl Brief {
    pub fn of(record: &Record) -> Self {
        Self {
            start: Some(record.start.to_string()),
            request_id: record.request_id.clone(),
            model: record.model.clone(),
            labels: record.labels.clone(),
            input_tokens: record.input_tokens,
            request_bytes: record.request_bytes,
        }
    }

    /// Its labels, its model and its size.
    pub fn about(&self) -> String {
        let labels = self
            .labels
            .iter()
            .map(|(name, value)| format!("{} {}", printable(name), printable(value)));
        let input =
            Some(self.input()).filter(|size| size != "-").map(|size| format!("{size} of input"));
        labels
            .chain(self.model.as_deref().map(printable))
            .chain(input)
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn introduction(&self) -> String {
        match self.about() {
            about if about.is_empty() => self.name(),
            about => format!("{} ({about})", self.name()),
        }
    }

    pub fn name(&self) -> String {
        self.request_id.as_deref().map_or("-".into(), printable)
    }

    /// The values of its labels.
    pub fn tenant(&self) -> String {
        let values: Vec<_> = self.labels.values().map(|value| printable(value)).collect();
        if values.is_empty() { "-".into() } else { values.join(", ") }
    }

    pub fn input(&self) -> String {
        let bytes = self.request_bytes.map(|bytes| format!("{bytes} bytes"));
        self.input_tokens.map(|tokens| format!("{tokens} tokens")).or(bytes).unwrap_or("-".into())
    }

    /// In UTC, to the millisecond.
    pub fn started(&self) -> String {
        let start = self
            .start
            .as_deref()
            .and_then(|start| jiff::Timestamp::try_from(Time::parse(start)?.0).ok());
        start.map_or("-".into(), |start| format!("{start:.3}"))
    }
}
