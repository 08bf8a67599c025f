//! One line of the request log. This is a stored format: add keys with defaults, and change none.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::costs::EngineCosts;
use super::explanation::{ByCause, ServerTiming, Stall, TtftParts};
use super::figures::{ByFigure, Doubt, Figure, from_millis};
use super::hop::Hop;
use super::ledger::{Delay, EngineWork, Ledger, Part, QueueFor, Unexplained};
use super::time::Time;
use super::unmeasured::Unmeasured;
use super::usage::Usage;
use base::Outcome;
use base::named_enum;

pub const LOG_VERSION: u32 = 1;
/// How a session id begins that one process made up, and that no other replica would give the same conversation.
pub const LOCAL_SESSION: &str = "s-";

named_enum! {
    /// Where a token count comes from, best first.
    pub enum TokenSource {
        Server = "server",
        Tokenizer = "tokenizer",
        Chunks = "chunks",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub v: u32,
    pub start: Time,
    /// When we saw it end. Unlike the duration, this is known for every request.
    pub end: Option<Time>,
    pub protocol: Cow<'static, str>,
    pub model: Option<String>,
    pub stream: bool,
    pub status: Option<u16>,
    pub path: String,
    pub request_id: Option<String>,
    pub grpc_status: Option<u32>,
    pub outcome: Outcome,
    pub error: Option<Cow<'static, str>>,
    pub duration_ms: Option<f64>,
    pub duration_bounds_ms: Option<[f64; 2]>,
    pub upstream_wait_ms: Option<f64>,
    pub ttft_ms: Option<f64>,
    pub in_flight_at_start: u64,
    pub unmeasured: Option<Unmeasured>,
    pub usage: Option<Usage>,
    #[serde(default)]
    pub usage_partial: bool,
    pub input_tokens: Option<u32>,
    pub input_token_source: Option<TokenSource>,
    pub trace_id: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    #[serde(default)]
    pub sequences_requested: u32,
    pub sequences: Vec<SequenceRecord>,
    pub instance: Option<String>,
    /// Only where `instance` is the host's name, which several processes can have.
    pub admin_port: Option<u16>,
    pub request_bytes: Option<u64>,
    pub max_tokens: Option<u32>,
    pub response_id: Option<String>,
    pub ttft_parts: Option<TtftParts>,
    #[serde(default)]
    pub stalls: Vec<Stall>,
    /// `None` where nothing looked for stalls.
    pub stalled_ms: Option<ByCause>,
    pub stalled_others_ms: Option<f64>,
    pub server_timing: Option<ServerTiming>,
    pub engine: Option<String>,
    /// `None` where nothing kept a ledger.
    pub time_ms: Option<Ledger>,
    pub unexplained: Option<Unexplained>,
    pub queue_for: Option<QueueFor>,
    /// Those who cost it most, first.
    #[serde(default)]
    pub delayed_by: Vec<Delay>,
    /// What it cost all others together.
    pub delay_caused_ms: Option<f64>,
    pub engine_ms: Option<EngineWork>,
    pub engine_costs: Option<EngineCosts>,
    /// Near one if more traffic would mostly have queued, whether for work, slots or memory.
    pub engine_saturation: Option<f64>,
    pub session: Option<String>,
    /// From one.
    pub turn: Option<u32>,
    pub cache: Option<Cache>,
    /// If it was joined from the records of several instances: what each saw, and the time between them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hops: Vec<Hop>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub between_hops_ms: Option<f64>,
    /// How long after it was due the load generator sent it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schedule_delay_ms: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SequenceRecord {
    pub index: u32,
    pub ttft_ms: Option<f64>,
    pub first_answer_ms: Option<f64>,
    pub tpot_ms: Option<f64>,
    pub max_gap_ms: Option<f64>,
    /// The lowest and the highest that each figure can be.
    #[serde(default)]
    pub bounds_ms: ByFigure<[f64; 2]>,
    /// Why a figure that has bounds is null.
    #[serde(default)]
    pub withheld: ByFigure<Doubt>,
    pub chunks: u64,
    pub tokens_per_chunk: Option<f64>,
    pub output_tokens: Option<u64>,
    pub token_source: Option<TokenSource>,
    pub tokenizer_tokens: Option<u64>,
    pub finish_reason: Option<String>,
}

impl SequenceRecord {
    fn published(&self, figure: Figure) -> Option<f64> {
        match figure {
            Figure::Ttft => self.ttft_ms,
            Figure::Tpot => self.tpot_ms,
            Figure::MaxGap => self.max_gap_ms,
        }
    }

    /// In logs from before there were bounds, a figure is its own.
    pub fn bounds(&self, figure: Figure) -> Option<[f64; 2]> {
        self.bounds_ms.get(figure).or(self.published(figure).map(|ms| [ms; 2]))
    }

    /// What the figure adds to a distribution. A late read withholds short figures more often than
    /// long ones, so those count at the middle of their bounds and are not left out. The longest gap
    /// counts at its lower bound, since the upper one is the length of our own freeze.
    pub fn sample(&self, figure: Figure) -> Option<f64> {
        let is_late = self.withheld.get(figure) == Some(Doubt::LateRead);
        let estimate =
            |[low, high]: [f64; 2]| if figure == Figure::MaxGap { low } else { low.midpoint(high) };
        self.published(figure).or(self.bounds(figure).filter(|_| is_late).map(estimate))
    }
}

impl Record {
    /// Whether this turn's past may lie on another replica, while only its own sidecar knows its session by that id.
    pub fn is_untraceable(&self) -> bool {
        let has_own_id = self.session.as_ref().is_some_and(|id| id.starts_with(LOCAL_SESSION));
        // A turn has a number only if this sidecar saw all turns before it. The first release, whose records have no
        // saturation, numbered the turns that it saw, so its numbers prove nothing.
        let is_whole_here =
            self.turn.is_some_and(|turn| turn == 1 || self.engine_saturation.is_some());
        has_own_id && self.hops.is_empty() && !is_whole_here
    }

    /// What the request produced, by source. A total counts once, and never beside its parts.
    pub fn output_tokens(&self) -> Vec<(TokenSource, u64)> {
        let counted = |sequence: &SequenceRecord| sequence.token_source.zip(sequence.output_tokens);
        let parts: Vec<_> = self.sequences.iter().filter_map(counted).collect();
        let sum: u64 = parts.iter().map(|(_, tokens)| tokens).fold(0, |a, b| a.saturating_add(*b));
        match self.usage.and_then(|usage| usage.output_tokens).map(u64::from) {
            Some(total) if !self.usage_partial || total >= sum => {
                vec![(TokenSource::Server, total)]
            }
            _ => parts,
        }
    }

    /// A label of the operator's own comes before a built-in key of that name.
    pub fn value_of(&self, key: &str) -> &str {
        let built_in = || match key {
            "model" => self.model.as_deref(),
            "outcome" => Some(self.outcome.name()),
            "protocol" => Some(&*self.protocol),
            "instance" => self.instance.as_deref(),
            "engine" => self.engine.as_deref(),
            _ => None,
        };
        self.labels.get(key).map(String::as_str).or_else(built_in).unwrap_or("unknown")
    }

    /// The values of its labels. Empty if it has none.
    pub fn tenant(&self) -> String {
        self.labels.values().map(String::as_str).collect::<Vec<_>>().join(", ")
    }

    /// Its engine's name, without what tells one rank from another.
    pub fn engine_family(&self) -> Option<&str> {
        self.engine.as_deref().map(|name| name.split_once('#').map_or(name, |(model, _)| model))
    }

    pub fn error_in_words(&self) -> Option<String> {
        let http = self.status.filter(|code| *code != 200).map(|code| format!("HTTP {code}"));
        let status = self
            .grpc_status
            .filter(|code| *code != 0)
            .map(|code| format!("gRPC status {code}"))
            .or(http);
        match (self.error.as_deref(), status) {
            (Some(error), Some(status)) => Some(format!("{error} ({status})")),
            (error, status) => error.map(String::from).or(status),
        }
    }

    /// As counted, or else in the measure of `engine_costs`.
    pub fn prompt_tokens(&self) -> Option<u64> {
        let measured =
            self.cache.as_ref().map(|cache| cache.prompt_tokens).filter(|tokens| *tokens > 0);
        self.input_tokens.or(measured).map(u64::from).or(self.request_bytes.map(|bytes| bytes / 4))
    }

    /// Our best guess of how much of its prompt the engine had cached.
    pub fn cached_tokens(&self) -> u64 {
        let inferred =
            self.cache.as_ref().map(|cache| cache.cached_tokens.unwrap_or(cache.shared_tokens));
        self.usage.and_then(|usage| usage.cached_tokens).or(inferred).unwrap_or(0).into()
    }

    /// Where it ends on a timeline.
    pub fn ended(&self) -> SystemTime {
        let by_duration = self.duration_ms.map(|ms| self.start.0 + from_millis(ms));
        by_duration.or(self.end.map(|end| end.0)).unwrap_or(self.start.0)
    }

    pub fn duration_bounds(&self) -> Option<[f64; 2]> {
        self.duration_bounds_ms.or(self.duration_ms.map(|ms| [ms; 2]))
    }

    pub fn has_output(&self) -> bool {
        self.sequences.iter().any(|sequence| sequence.chunks > 0)
    }

    /// The prompt's size, unless there is no sign that the server worked on it.
    pub fn processed_input_tokens(&self) -> Option<(TokenSource, u64)> {
        let was_processed =
            self.outcome == Outcome::Ok || self.usage.is_some() || self.has_output();
        self.input_token_source.zip(self.input_tokens.map(u64::from)).filter(|_| was_processed)
    }

    /// A stream that was given up before its first chunk. Its duration is how long it waited.
    pub fn is_abandoned_wait(&self) -> bool {
        let gave_up = matches!(self.outcome, Outcome::Cancelled | Outcome::Timeout);
        self.stream && gave_up && self.unmeasured.is_none() && !self.has_output()
    }

    /// The wait for a first token, whether or not one came.
    pub fn first_wait_ms(&self) -> Option<f64> {
        self.ttft_ms.or(self.duration_ms.filter(|_| self.is_abandoned_wait()))
    }

    /// Of any of its sequences.
    pub fn longest_gap_ms(&self) -> Option<f64> {
        self.sequences.iter().filter_map(|sequence| sequence.max_gap_ms).reduce(f64::max)
    }

    /// All its time but its own decoding. Without a ledger, that is its wait for a first token and its stalls,
    /// for which its longest gap stands in if there are none either.
    pub fn wait_ms(&self) -> f64 {
        if let Some(ledger) = self.time_ms.filter(|_| self.unexplained.is_none()) {
            // Without a stream, time that is unknown may well have been its own decoding.
            let unseen = if self.stream { 0.0 } else { ledger[Part::Unknown] };
            return super::to_the_microsecond(ledger.total() - ledger[Part::OwnDecode] - unseen);
        }
        let longest_gap = || self.longest_gap_ms().unwrap_or(0.0);
        let lost = self.first_wait_ms().unwrap_or(0.0)
            + self.stalled_ms.map_or_else(longest_gap, ByCause::total);
        (lost * 1e3).round() / 1e3
    }

    /// What it lost most time to, unless that is unknown.
    pub fn main_cause(&self) -> Option<&'static str> {
        if let Some(ledger) = self.time_ms {
            let losses = ledger.each().filter(|(part, _)| *part != Part::OwnDecode);
            let (part, ms) = losses.max_by(|a, b| a.1.total_cmp(&b.1))?;
            return (part != Part::Unknown && ms > 0.0).then_some(part.in_words());
        }
        let parts = self.ttft_parts.iter().flat_map(|parts| {
            [
                ("proxy", parts.proxy_ms),
                ("queue", parts.queue_ms),
                ("own prefill", parts.prefill_ms),
            ]
        });
        let stalls = self
            .stalled_ms
            .iter()
            .flat_map(|stalled| stalled.each())
            .map(|(cause, ms)| (cause.as_wait(), Some(ms)));
        let (cause, ms) = parts
            .chain(stalls)
            .filter_map(|(cause, ms)| Some((cause, ms?)))
            .max_by(|a, b| a.1.total_cmp(&b.1))?;
        // A small part that is known is not the cause of a long wait that is not.
        (ms > 0.0 && ms * 4.0 >= self.first_wait_ms().unwrap_or(0.0)).then_some(cause)
    }

    /// The sum of `output_tokens`, unless nothing is known.
    pub fn total_output_tokens(&self) -> Option<u64> {
        self.output_tokens().into_iter().map(|(_, tokens)| tokens).reduce(u64::saturating_add)
    }
}

/// Cuts text that comes from traffic, so that a record has a bounded size.
pub fn clip(text: &str) -> String {
    text[..text.floor_char_boundary(512)].to_owned()
}
