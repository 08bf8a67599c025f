//! What `vllm bench serve --save-detailed` saves: one JSON object with a list for each figure, in seconds.

use std::io::BufRead;

use anyhow::{Context, Result, ensure};
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::Deserialize;

use super::{Timed, failure};
use record::{Outcome, Usage, clip};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Run {
    /// When the run ended.
    date: Option<String>,
    model_id: Option<String>,
    /// On a monotonic clock.
    start_times: Option<Vec<f64>>,
    ttfts: Option<Vec<f64>>,
    itls: Vec<Vec<f64>>,
    latencies: Vec<f64>,
    input_lens: Vec<u32>,
    output_lens: Vec<u32>,
    /// SGLang's benchmark adds these.
    cached_tokens: Vec<Option<u32>>,
    errors: Vec<Option<String>>,
}

/// `--append-result` puts several runs into one file.
pub fn read(mut input: impl BufRead) -> Result<Vec<Timed>> {
    let (mut json, mut requests) = (Vec::new(), Vec::new());
    input.read_to_end(&mut json)?;
    blank_non_finite(&mut json);
    for run in serde_json::Deserializer::from_slice(&json).into_iter::<Run>() {
        let after = requests.iter().map(end).fold(0.0, f64::max);
        requests.extend(run?.requests(after)?);
    }
    Ok(requests)
}

/// Python writes `NaN` and `Infinity`, as for a burst's `request_rate`, although JSON has neither. Each becomes an
/// empty list, which is passed over in a key that we do not read, and is an error in one that we do.
fn blank_non_finite(json: &mut [u8]) {
    let (mut at, mut is_in_string) = (0, false);
    while let Some(byte) = json.get(at).copied() {
        is_in_string ^= byte == b'"';
        let mut words = [&b"NaN"[..], b"Infinity", b"-Infinity"].into_iter();
        if let Some(word) = words.find(|word| !is_in_string && json[at..].starts_with(word)) {
            json[at..at + word.len()].fill(b' ');
            json[at..at + 2].copy_from_slice(b"[]");
        }
        at += 1 + usize::from(byte == b'\\');
    }
}

fn end(request: &Timed) -> f64 {
    request.start + request.duration.unwrap_or(0.0)
}

/// vLLM records a refusal by its reason phrase alone.
fn status_of(error: &str) -> Option<u16> {
    let is_named = |status: &http::StatusCode| status.canonical_reason() == Some(error.trim());
    (400..600)
        .filter_map(|code| http::StatusCode::from_u16(code).ok())
        .find(is_named)
        .map(Into::into)
}

impl Run {
    /// They begin no earlier than `after`.
    fn requests(&self, after: f64) -> Result<Vec<Timed>> {
        let ttfts = self
            .ttfts
            .as_ref()
            .context("it has no times for each request; run the benchmark with --save-detailed")?;
        let starts = self.start_times.as_ref().context(
            "it has no start_times, so nothing shows which requests ran together; a newer `vllm bench serve` saves them",
        )?;
        for (key, length) in [
            ("start_times", starts.len()),
            ("itls", self.itls.len()),
            ("input_lens", self.input_lens.len()),
            ("output_lens", self.output_lens.len()),
        ] {
            ensure!(length == ttfts.len(), "it has {length} {key} for {} ttfts", ttfts.len());
        }
        let has_failed = |row: usize| self.error(row).is_some() || ttfts[row] == 0.0;
        // A request that failed before it was sent has a start of zero.
        let sent = (0..starts.len()).filter(|row| starts[*row] != 0.0 || !has_failed(*row));
        let first = sent.map(|row| starts[row]).reduce(f64::min).unwrap_or(0.0);
        let request = |row: usize| {
            let ttft = (ttfts[row] != 0.0).then(|| 1e3 * ttfts[row]);
            let chunks = Timed::chunks(ttft, self.itls[row].iter().map(|gap| 1e3 * gap));
            let status = self.error(row).and_then(status_of);
            let latency = self.latencies.get(row).map(|it| 1e3 * it).filter(|ms| *ms > 0.0);
            let timed = Timed {
                id: None,
                model: self.model_id.as_deref().map(clip),
                start: 1e3 * (starts[row] - first).max(0.0),
                duration: latency.into_iter().chain(chunks.last().copied()).reduce(f64::max),
                usage: Usage {
                    cached_tokens: self.cached_tokens.get(row).copied().flatten(),
                    ..Usage::of(
                        Some(self.input_lens[row]),
                        (!has_failed(row)).then_some(self.output_lens[row]),
                    )
                },
                outcome: if has_failed(row) {
                    failure(status, self.error(row).unwrap_or_default(), !chunks.is_empty())
                } else {
                    Outcome::Ok
                },
                status,
                chunks,
                lacks_chunks: false,
                is_warm_up: false,
            };
            timed.check().with_context(|| format!("request {row}"))?;
            Ok(timed)
        };
        let mut requests = (0..ttfts.len()).map(request).collect::<Result<Vec<_>>>()?;
        let length = requests.iter().map(end).fold(0.0, f64::max);
        let began = self.ended_ms().map_or(after, |ended| (ended - length).round().max(after));
        requests.iter_mut().for_each(|request| request.start += began);
        Ok(requests)
    }

    fn error(&self, row: usize) -> Option<&str> {
        self.errors.get(row)?.as_deref().filter(|text| !text.is_empty())
    }

    /// The date has no zone, and is taken as UTC.
    fn ended_ms(&self) -> Option<f64> {
        let date = DateTime::strptime("%Y%m%d-%H%M%S", self.date.as_ref()?).ok()?;
        Some(Offset::UTC.to_timestamp(date).ok()?.as_millisecond() as f64)
    }
}
