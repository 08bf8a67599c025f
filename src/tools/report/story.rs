//! One request's story: what it waited for, and whom it made wait.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::summary::Brief;
use super::text::{printable, span};
use crate::record::{Cause, Outcome, PartsSource, Record, Stall};

/// A culprit's record lies near its victim's, so this many before it are enough.
const MOST_SUSPECTS: usize = 20_000;
const MOST_VICTIMS: usize = 10;
/// Clients may send one id again, as they do when they retry.
const MOST_NAMESAKES: usize = 5;

#[derive(Default, Serialize)]
pub struct Story {
    #[serde(skip)]
    id: String,
    requests: Vec<Record>,
    culprits: VecDeque<Brief>,
    /// Those that it stalled longest.
    victims: Vec<Victim>,
    victim_count: u64,
}

#[derive(Serialize)]
struct Victim {
    #[serde(flatten)]
    request: Brief,
    stalled_ms: f64,
}

impl Story {
    pub fn of(id: &str) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    fn blames(&self, id: &Option<String>) -> bool {
        id.is_some()
            && self.requests.iter().flat_map(|request| &request.stalls).any(|stall| stall.by == *id)
    }

    pub fn add(&mut self, record: Record) {
        let may_be_blamed = self.requests.is_empty() && record.stalled_others_ms > Some(0.0);
        if may_be_blamed || self.blames(&record.request_id) {
            self.culprits.push_back(Brief::of(&record));
            self.culprits.drain(..self.culprits.len().saturating_sub(MOST_SUSPECTS));
        }
        let is_named = |id: &Option<String>| id.as_ref() == Some(&self.id);
        let stalled_ms: f64 =
            record.stalls.iter().filter(|stall| is_named(&stall.by)).map(|stall| stall.ms).sum();
        if stalled_ms > 0.0 {
            self.victim_count += 1;
            let rank = self.victims.partition_point(|victim| victim.stalled_ms >= stalled_ms);
            self.victims.insert(rank, Victim { request: Brief::of(&record), stalled_ms });
            self.victims.truncate(MOST_VICTIMS);
        }
        if (is_named(&record.request_id) || is_named(&record.response_id))
            && self.requests.len() < MOST_NAMESAKES
        {
            self.requests.push(record);
        }
    }

    pub fn finish(mut self) -> Result<Self> {
        ensure!(!self.requests.is_empty(), "no record has the request id {:?}", self.id);
        let suspects = std::mem::take(&mut self.culprits);
        self.culprits =
            suspects.into_iter().filter(|suspect| self.blames(&suspect.request_id)).collect();
        Ok(self)
    }

    pub fn tell(&self) -> String {
        let mut lines = Vec::new();
        for record in &self.requests {
            let (request, instance) =
                (Brief::of(record), record.instance.as_deref().map(printable));
            let place = instance.map(|name| format!(" on {name}")).unwrap_or_default();
            lines.push(format!("{} began at {}{place}.", introduce(&request), request.started()));
            lines.extend(first_wait(record));
            lines.extend(record.stalls.iter().map(|stall| self.stall(stall)));
            lines.extend(other_stalls(record));
            lines.push(ending(record));
            if let Some(ms) = record.stalled_others_ms.filter(|ms| *ms > 0.0) {
                lines.push(format!("Its prefill stalled other streams for {} in all.", span(ms)));
            }
            lines.push(String::new());
        }
        if self.victim_count > 0 {
            lines.push(format!(
                "It stalled {} of the requests in this log, the longest of them:",
                self.victim_count
            ));
            lines.extend(self.victims.iter().map(|victim| {
                format!("  {} for {}", introduce(&victim.request), span(victim.stalled_ms))
            }));
        }
        lines.join("\n")
    }

    fn stall(&self, stall: &Stall) -> String {
        let reason = match (stall.cause, &stall.by) {
            (_, Some(id)) => {
                let known =
                    self.culprits.iter().rfind(|culprit| culprit.request_id.as_ref() == Some(id));
                format!(
                    "while the prompt of {} was in prefill",
                    known.map_or_else(|| format!("{} (not in this log)", printable(id)), introduce)
                )
            }
            (Cause::Prefill, None) => "during another request's prefill".into(),
            (Cause::Pause, None) => "while the whole engine paused".into(),
            (Cause::Alone, None) => {
                "while other streams flowed: it was preempted, or its output was held back".into()
            }
            (Cause::Unknown, None) => "for a reason that the wire does not show".into(),
        };
        format!("After {}, it stood still for {} {reason}.", span(stall.at_ms), span(stall.ms))
    }
}

fn introduce(request: &Brief) -> String {
    let labels = request
        .labels
        .iter()
        .map(|(name, value)| format!("{} {}", printable(name), printable(value)));
    let input =
        Some(request.input()).filter(|size| size != "-").map(|size| format!("{size} of input"));
    let facts: Vec<_> =
        labels.chain(request.model.as_deref().map(printable)).chain(input).collect();
    if facts.is_empty() {
        request.name()
    } else {
        format!("{} ({})", request.name(), facts.join(", "))
    }
}

fn first_wait(record: &Record) -> Option<String> {
    if !record.stream {
        let queue = record.server_timing.and_then(|stated| stated.queue_ms);
        return Some(format!(
            "It was not streamed{}.",
            queue
                .map(|ms| format!(", and the engine says that it queued for {}", span(ms)))
                .unwrap_or_default()
        ));
    }
    let Some(wait) = record.first_wait_ms().map(span) else {
        let [low, high] = record.sequences.first()?.bounds_ms.ttft?.map(span);
        return Some(format!(
            "Its first token came after {low} to {high}; tokenclock read too late to tell more exactly."
        ));
    };
    let opening = if record.ttft_ms.is_some() {
        format!("It waited {wait} for its first token")
    } else {
        format!("It gave up after {wait} without a token")
    };
    let split = record.ttft_parts.and_then(|parts| {
        let source =
            if parts.source == PartsSource::Server { "as the engine states" } else { "inferred" };
        let proxy = span(parts.proxy_ms.unwrap_or(0.0));
        Some(format!(
            "{} in the queue ({source}), {} in its own prefill, and {proxy} in tokenclock",
            span(parts.queue_ms?),
            span(parts.prefill_ms?)
        ))
    });
    Some(format!(
        "{opening}: {}.",
        split.as_deref().unwrap_or("how much of that was the queue is unavailable")
    ))
}

fn other_stalls(record: &Record) -> Option<String> {
    let Some(stalled) = record.stalled_ms else {
        let gap =
            record.sequences.iter().filter_map(|sequence| sequence.max_gap_ms).reduce(f64::max)?;
        return Some(format!(
            "Its longest gap was {}. The causes of stalls are unavailable in this record.",
            span(gap)
        ));
    };
    match stalled.total() - record.stalls.iter().map(|stall| stall.ms).sum::<f64>() {
        rest if rest >= 1.0 => Some(format!("Shorter stalls add {}.", span(rest))),
        _ => (record.stalls.is_empty() && record.stream && record.has_output())
            .then(|| "It never stalled.".into()),
    }
}

fn ending(record: &Record) -> String {
    let time = record.duration_ms.map(|ms| format!(" after {}", span(ms))).unwrap_or_default();
    let tokens = record
        .total_output_tokens()
        .map(|count| format!(", with {count} output tokens"))
        .unwrap_or_default();
    let cause = record
        .error
        .as_deref()
        .filter(|_| record.outcome != Outcome::Ok)
        .map(|cause| format!(": {}", printable(cause)))
        .unwrap_or_default();
    format!("It ended as {}{time}{tokens}{cause}.", record.outcome.name())
}
