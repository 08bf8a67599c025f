//! AIPerf's `profile_export.jsonl`: one JSON object for each request, whose metrics each state their unit.

use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::{Timed, failure};
use base::caution;
use record::{Outcome, Usage, clip};

#[derive(Deserialize)]
struct Line {
    metadata: Metadata,
    #[serde(default)]
    metrics: BTreeMap<String, Metric>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Metadata {
    x_request_id: Option<String>,
    request_start_ns: u64,
    request_end_ns: Option<u64>,
    #[serde(default)]
    was_cancelled: bool,
    benchmark_phase: Option<String>,
}

#[derive(Deserialize)]
struct Metric {
    value: Value,
    unit: Option<String>,
}

pub fn read(input: impl BufRead, name: &str) -> Result<Vec<Timed>> {
    let mut requests = Vec::new();
    for (number, line) in
        (1..).zip(serde_json::Deserializer::from_reader(input).into_iter::<Line>())
    {
        match line {
            Err(error) if error.is_eof() && number > 1 => {
                caution!(
                    "warning: {name} is cut short in row {number}; what comes before that was read"
                );
                break;
            }
            line => requests.push(line?.request().with_context(|| format!("row {number}"))?),
        }
    }
    Ok(requests)
}

impl Line {
    /// A metric's value, or each of its values.
    fn millis(&self, tag: &str) -> Result<Vec<f64>> {
        let Some(Metric { value, unit }) = self.metrics.get(tag) else { return Ok(Vec::new()) };
        let each = match unit.as_deref() {
            Some("ns") => 1e-6,
            Some("us") => 1e-3,
            Some("ms") => 1.0,
            Some("s" | "sec") => 1e3,
            _ => bail!("its {tag} has no unit of time"),
        };
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let millis = |value: &Value| Some(each * value.as_f64()?);
        values
            .iter()
            .map(millis)
            .collect::<Option<_>>()
            .with_context(|| format!("its {tag} is not a number"))
    }

    fn count(&self, tags: &[&str]) -> Option<u32> {
        tags.iter().find_map(|tag| self.metrics.get(*tag)?.value.as_f64()).map(|count| count as u32)
    }

    fn request(&self) -> Result<Timed> {
        let Metadata { request_start_ns: start, request_end_ns: end, .. } = self.metadata;
        let first = self.millis("time_to_first_token")?.pop();
        let chunks = Timed::chunks(first, self.millis("inter_chunk_latency")?);
        let by_clock = end.map(|end| end.saturating_sub(start) as f64 / 1e6);
        let latency = self.millis("request_latency")?.pop().or(by_clock);
        let code = self.error.as_ref().and_then(|error| error["code"].as_u64());
        let status =
            code.filter(|code| (400..600).contains(code) && *code != 499).map(|code| code as u16);
        let outcome = match &self.error {
            _ if self.metadata.was_cancelled || code == Some(499) => Outcome::Cancelled,
            Some(error) => failure(status, &error.to_string(), !chunks.is_empty()),
            None => Outcome::Ok,
        };
        let timed = Timed {
            id: self.metadata.x_request_id.as_deref().filter(|id| !id.is_empty()).map(clip),
            model: None,
            start: (start / 1000) as f64 / 1e3,
            duration: latency.into_iter().chain(chunks.last().copied()).reduce(f64::max),
            usage: Usage {
                cached_tokens: self.count(&["usage_prompt_cache_read_tokens"]),
                ..Usage::of(
                    self.count(&["usage_prompt_tokens", "input_sequence_length", "error_isl"]),
                    self.count(&["usage_completion_tokens", "output_sequence_length"]),
                )
            },
            outcome,
            // AIPerf saves no times for a request that it cancelled or that broke off, however much of it had come.
            lacks_chunks: chunks.is_empty()
                && status.is_none()
                && !matches!(outcome, Outcome::Ok | Outcome::Unreachable),
            is_warm_up: self.metadata.benchmark_phase.as_deref() == Some("warmup"),
            status,
            chunks,
        };
        timed.check().map(|()| timed)
    }
}
