//! One span for each request, made from its record once that is complete.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use opentelemetry_proto::tonic::trace::v1::{Span, Status, span, status::StatusCode};
use serde_json::{Value, json};

use super::attributes::{attributes, nanos};
use base::config::{Config, Otlp, Sampler};
use record::{Figure, Ledger, Outcome, Record};
use tokenclock_core::pipeline::{TraceLink, TraceParent};

const SAMPLED: u32 = 1;
const REMOTENESS_KNOWN: u32 = 0x100;
const REMOTE_PARENT: u32 = 0x200;

/// A request's ids follow from its number, so that its victims can link to it before it ends.
#[derive(Default)]
pub struct Ids(RandomState);

impl Ids {
    /// The trace's and the span's.
    pub fn of(&self, link: TraceLink) -> (u128, u64) {
        let [high, low, span_id] = [0, 1, 2].map(|part| self.0.hash_one((link.key, part)).max(1));
        (link.trace_id.unwrap_or(u128::from(high) << 64 | u128::from(low)), span_id)
    }
}

pub struct SpanContext<'a> {
    pub trace_id: u128,
    pub span_id: u64,
    pub parent: Option<&'a TraceParent>,
}

impl SpanContext<'_> {
    pub fn is_sampled(&self, settings: &Otlp) -> bool {
        use Sampler::*;
        // The standard's rule for probability sampling, by the id's last seven bytes.
        let randomness = (self.trace_id as u64 & ((1 << 56) - 1)) as f64 / (1u64 << 56) as f64;
        match (settings.sampler, &self.parent) {
            (ParentBasedAlwaysOn | ParentBasedAlwaysOff | ParentBasedRatio, Some(parent)) => {
                u32::from(parent.flags) & SAMPLED != 0
            }
            (AlwaysOn | ParentBasedAlwaysOn, _) => true,
            (AlwaysOff | ParentBasedAlwaysOff, _) => false,
            (Ratio | ParentBasedRatio, _) => {
                settings.sampler_ratio > 0.0 && randomness >= 1.0 - settings.sampler_ratio
            }
        }
    }

    /// All of the span that is not in the record.
    pub fn outline(&self, start: SystemTime, culprits: impl Iterator<Item = (u128, u64)>) -> Span {
        let link = |(trace_id, span_id): (u128, u64)| span::Link {
            trace_id: trace_id.to_be_bytes().into(),
            span_id: span_id.to_be_bytes().into(),
            attributes: attributes([("tokenclock.link", "culprit".into())]),
            ..span::Link::default()
        };
        let parent = self.parent;
        Span {
            trace_id: self.trace_id.to_be_bytes().into(),
            span_id: self.span_id.to_be_bytes().into(),
            parent_span_id: parent
                .map(|parent| parent.span_id.to_be_bytes().into())
                .unwrap_or_default(),
            trace_state: parent.map(|parent| parent.state.clone()).unwrap_or_default(),
            flags: parent.map_or(0, |parent| u32::from(parent.flags) | REMOTE_PARENT)
                | REMOTENESS_KNOWN
                | SAMPLED,
            kind: span::SpanKind::Client.into(),
            start_time_unix_nano: nanos(start),
            links: culprits.map(link).collect(),
            ..Span::default()
        }
    }
}

pub struct Ended {
    pub outline: Span,
    pub record: Record,
    pub operation: &'static str,
    pub is_grpc: bool,
    pub missed_slos: Vec<String>,
}

impl Ended {
    pub fn into_span(self, config: &Config) -> Span {
        let record = &self.record;
        let start = self.outline.start_time_unix_nano;
        let after = |ms: f64| {
            start + Duration::try_from_secs_f64(ms / 1e3).unwrap_or_default().as_nanos() as u64
        };

        let stalls = record.stalls.iter().map(|stall| span::Event {
            time_unix_nano: after(stall.at_ms),
            name: "tokenclock.stall".into(),
            attributes: attributes([
                ("tokenclock.stall.duration", seconds(Some(stall.ms))),
                ("tokenclock.stall.cause", stall.cause.name().into()),
                ("tokenclock.stall.by", json!(stall.by)),
            ]),
            ..span::Event::default()
        });
        let status = Status {
            code: StatusCode::Error.into(),
            message: record.error.as_deref().unwrap_or_default().into(),
        };
        Span {
            name: format!("{} {}", self.operation, record.model.as_deref().unwrap_or_default())
                .trim_end()
                .into(),
            end_time_unix_nano: nanos(record.ended()),
            attributes: [attributes(self.standard(config)), attributes(self.ours())].concat(),
            events: stalls.collect(),
            // A client that leaves has made a choice, and nothing has failed.
            status: (record.outcome.is_error() && record.outcome != Outcome::Cancelled)
                .then_some(status),
            ..self.outline
        }
    }

    fn standard(&self, config: &Config) -> Vec<(&'static str, Value)> {
        let record = &self.record;
        let usage = self.record.usage.unwrap_or_default();
        let upstream =
            config.grpc_upstream.as_ref().filter(|_| self.is_grpc).or(config.http_upstream().ok());
        let unstated = if record.outcome.is_error() { "error" } else { "unknown" };
        let reasons =
            record.sequences.iter().map(|it| it.finish_reason.as_deref().unwrap_or(unstated));
        let reasons = Some(reasons.collect::<Vec<_>>()).filter(|reasons| !reasons.is_empty());
        let above = |least, count: Option<u32>| json!(count.filter(|count| *count > least));
        vec![
            ("gen_ai.operation.name", self.operation.into()),
            ("gen_ai.provider.name", json!(config.provider)),
            ("gen_ai.request.model", json!(record.model)),
            ("gen_ai.request.stream", record.stream.into()),
            ("gen_ai.request.max_tokens", json!(record.max_tokens)),
            ("gen_ai.request.choice.count", above(1, Some(record.sequences_requested))),
            ("gen_ai.response.id", json!(record.response_id)),
            ("gen_ai.response.finish_reasons", json!(reasons)),
            ("gen_ai.response.time_to_first_chunk", seconds(record.ttft_ms)),
            ("gen_ai.usage.input_tokens", json!(usage.input_tokens)),
            ("gen_ai.usage.output_tokens", json!(usage.output_tokens)),
            ("gen_ai.usage.cache_read.input_tokens", above(0, usage.cached_tokens)),
            ("gen_ai.usage.reasoning.output_tokens", above(0, usage.reasoning_tokens)),
            ("server.address", json!(upstream.map(|url| url.host()))),
            ("server.port", json!(upstream.map(|url| url.port))),
            ("http.response.status_code", json!(record.status)),
            ("error.type", json!(record.outcome.is_error().then(|| record.outcome.name()))),
        ]
    }

    /// Figures are those of the first sequence.
    fn ours(&self) -> Vec<(String, Value)> {
        let record = &self.record;
        let first = self.record.sequences.first();
        let cache = record.cache.as_ref();
        let plain = [
            ("request.id", json!(record.request_id)),
            ("protocol", json!(record.protocol)),
            ("outcome", record.outcome.name().into()),
            ("unmeasured", json!(record.unmeasured)),
            ("slo.missed", json!(Some(&self.missed_slos).filter(|names| !names.is_empty()))),
            ("output_tokens", json!(record.total_output_tokens())),
            ("token_source", json!(first.and_then(|first| first.token_source))),
            ("tpot", seconds(first.and_then(|first| first.tpot_ms))),
            ("max_gap", seconds(first.and_then(|first| first.max_gap_ms))),
            ("first_answer", seconds(first.and_then(|first| first.first_answer_ms))),
            ("ttft.proxy", seconds(record.ttft_parts.and_then(|parts| parts.proxy_ms))),
            ("ttft.queue", seconds(record.ttft_parts.and_then(|parts| parts.queue_ms))),
            ("ttft.prefill", seconds(record.ttft_parts.and_then(|parts| parts.prefill_ms))),
            ("stalled", seconds(record.stalled_ms.map(|stalled| stalled.total()))),
            ("stalled_others", seconds(record.stalled_others_ms)),
            ("ttft.other", seconds(record.ttft_parts.and_then(|parts| parts.other_ms))),
            ("engine", json!(record.engine)),
            ("unexplained", json!(record.unexplained)),
            ("queue_for", json!(record.queue_for)),
            ("delayed_by", json!(record.delayed_by.first().map(|delay| &delay.request_id))),
            ("delay_caused", seconds(record.delay_caused_ms)),
            ("engine_work.prefill", seconds(record.engine_ms.map(|work| work.prefill))),
            ("engine_work.decode", seconds(record.engine_ms.and_then(|work| work.decode))),
            ("engine_cost.step", seconds(record.engine_costs.as_ref().map(|costs| costs.step_ms))),
            ("session", json!(record.session)),
            ("turn", json!(record.turn)),
            ("cache.miss", json!(cache.and_then(|cache| cache.miss))),
            ("cache.changed_at", json!(cache.and_then(|cache| cache.changed_at.as_ref()))),
            ("cache.lost", seconds(cache.and_then(|cache| cache.lost_ms))),
        ];
        let mut all = Vec::from(plain.map(|(name, value)| (name.to_owned(), value)));
        let parts = record.time_ms.into_iter().flat_map(Ledger::each).filter(|(_, ms)| *ms > 0.0);
        all.extend(parts.map(|(part, ms)| (format!("time.{}", part.name()), seconds(Some(ms)))));
        if let Some(first) = first {
            for figure in Figure::ALL {
                let bounds = first.bounds(figure).map(|ends| ends.map(|ms| ms / 1e3));
                all.push((format!("{}.bounds", figure.name()), json!(bounds)));
            }
            for (figure, doubt) in first.withheld.each() {
                all.push((format!("{}.withheld", figure.name()), doubt.name().into()));
            }
        }
        all.extend(record.labels.iter().map(|(name, it)| (format!("label.{name}"), json!(it))));
        all.into_iter().map(|(name, value)| (format!("tokenclock.{name}"), value)).collect()
    }
}

fn seconds(ms: Option<f64>) -> Value {
    json!(ms.map(|ms| ms / 1e3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samplers_follow_the_parent_or_the_ratio() {
        let kept = |sampler, flags: Option<u8>| {
            let settings = Otlp { sampler, sampler_ratio: 0.25, ..Otlp::default() };
            let parent = flags.map(|flags| TraceParent {
                trace_id: 1,
                span_id: 1,
                flags,
                state: String::new(),
            });
            let context = |number: u128| SpanContext {
                trace_id: number << 52,
                span_id: 1,
                parent: parent.as_ref(),
            };
            (0..16).filter(|number| context(*number).is_sampled(&settings)).count()
        };
        let cases = [Some(0), Some(1), None];
        assert_eq!(cases.map(|flags| kept(Sampler::ParentBasedRatio, flags)), [0, 16, 4]);
        assert_eq!(cases.map(|flags| kept(Sampler::Ratio, flags)), [4; 3]);
        assert_eq!(cases.map(|flags| kept(Sampler::ParentBasedAlwaysOff, flags)), [0, 16, 0]);
        assert_eq!(cases.map(|flags| kept(Sampler::AlwaysOn, flags)), [16; 3]);
    }
}
