//! The metrics of requests. Their names and labels are public: add to them, and rename none.

use std::collections::BTreeMap;

use super::family::{Family, FamilyType, SeriesId, Value};
use super::own::{self, Health};
use super::process;
use crate::metrics::store::Snapshot;
use crate::metrics::store::histogram::Histogram;
use crate::metrics::store::labels::OTHER;
use crate::metrics::store::series::{Series, SeriesSet, TOKENS_PER_CHUNK_BUCKETS};
use base::config::Config;
use record::{Miss, Outcome, PartsSource, TokenSource, slo};
use tokenclock_core::engine::EngineState;
use tokenclock_core::pipeline::{InFlight, Phase, UNKNOWN_MODEL};

const MODEL: &str = "gen_ai_request_model";

pub fn gather(
    snapshot: &Snapshot,
    open: &BTreeMap<String, InFlight>,
    engines: &[EngineState],
    health: &Health,
) -> Vec<Family> {
    let mut per_request = PerRequest::new(&snapshot.config);
    for set in &snapshot.sets {
        proxy::runtime::threads::breathe();
        per_request.add(&snapshot.config, set);
    }
    let mut families = per_request.into_families();
    families.extend(in_flight(snapshot, open));
    families.extend([engine_costs(engines), engine_saturation(engines)]);
    families.extend(own::families(snapshot, health));
    families.extend(process::families());
    families
}

fn seconds(ms: f64) -> Value {
    Value::Number(ms / 1e3)
}

fn engine_saturation(engines: &[EngineState]) -> Family {
    let help = "Near 1 when more traffic would mostly queue, whether for work, slots or memory.";
    let series = engines.iter().map(|engine| ([&*engine.name], Value::Number(engine.saturation)));
    Family::new("tokenclock_engine_saturation_ratio", FamilyType::Gauge, help)
        .with_series(["engine"], series)
}

fn engine_costs(engines: &[EngineState]) -> Family {
    let help =
        "What a step, a prompt token and a token of context cost each engine, whatever its load.";
    let mut family = Family::new("tokenclock_engine_cost_seconds", FamilyType::Gauge, help);
    for EngineState { name, costs, .. } in engines {
        let prompt_ms = costs.prompt_token_us.map(|micros| micros / 1e3);
        for (per, ms) in [
            ("step", Some(costs.step_ms)),
            ("prompt_token", prompt_ms),
            ("context_token", Some(costs.context_token_ns / 1e6)),
        ] {
            if let Some(ms) = ms {
                family.add(SeriesId::default().with("engine", name).with("per", per), seconds(ms));
            }
        }
    }
    family
}

/// Declares the families that every label set has.
macro_rules! per_request {
    (|$config:ident| $($field:ident: $name:literal, $kind:ident $(($buckets:expr))?, $help:literal;)+) => {
        struct PerRequest {
            $($field: Family,)+
        }

        impl PerRequest {
            fn new($config: &Config) -> Self {
                Self { $($field: Family::new($name, FamilyType::$kind $(($buckets.to_vec()))?, $help),)+ }
            }

            fn into_families(self) -> Vec<Family> {
                vec![$(self.$field),+]
            }
        }
    };
}

per_request! {
    |config|
    first_token: "gen_ai_server_time_to_first_token_seconds", Histogram(config.buckets.first_token),
        "From a streamed request's arrival to each sequence's first chunk.";
    per_output_token: "gen_ai_server_time_per_output_token_seconds", Histogram(config.buckets.token_gap),
        "A span of a successful sequence, over the tokens that lie in it.";
    duration: "gen_ai_server_request_duration_seconds", Histogram(config.buckets.duration),
        "From a request's arrival to its end.";
    token_gap: "tokenclock_inter_token_latency_seconds", Histogram(config.buckets.token_gap),
        "The gap before each arrival, shared among its tokens, or its chunks if that is the token_source.";
    chunk_gap: "tokenclock_inter_chunk_latency_seconds", Histogram(config.buckets.token_gap),
        "The gap between consecutive chunks of a sequence.";
    first_answer: "tokenclock_time_to_first_answer_token_seconds", Histogram(config.buckets.first_token),
        "From a streamed request's arrival to each sequence's first chunk that is not reasoning.";
    abandoned_wait: "tokenclock_abandoned_wait_seconds", Histogram(config.buckets.first_token),
        "The wait of streamed requests that were cancelled or timed out before any chunk.";
    input_sizes: "tokenclock_request_input_tokens", Histogram(config.buckets.tokens), "Input tokens per request.";
    output_sizes: "tokenclock_request_output_tokens", Histogram(config.buckets.tokens), "Output tokens per request.";
    tokens_per_chunk: "tokenclock_tokens_per_chunk", Histogram(TOKENS_PER_CHUNK_BUCKETS),
        "The mean size of the chunks of each successful sequence whose tokens were counted.";
    requests: "tokenclock_requests_total", Counter, "Requests that have ended.";
    chunks: "tokenclock_output_chunks_total", Counter, "Streamed chunks, counted as they arrive.";
    input_tokens: "tokenclock_input_tokens_total", Counter,
        "Input tokens, cached ones included, counted when a request ends.";
    output_tokens: "tokenclock_output_tokens_total", Counter,
        "Output tokens, reasoning included, counted when a request ends.";
    cached_tokens: "tokenclock_cached_input_tokens_total", Counter,
        "Input tokens that the server took from its cache.";
    reasoning_tokens: "tokenclock_reasoning_tokens_total", Counter,
        "Output tokens that the server states were reasoning.";
    queue_wait: "tokenclock_queue_wait_seconds", Histogram(config.buckets.first_token),
        "The part of a request's wait for its first token in which the engine had not begun on it.";
    stalled: "tokenclock_stall_seconds_total", Counter, "Time that streams lost in stalls, by cause.";
    stalled_others: "tokenclock_stall_caused_seconds_total", Counter,
        "Time that other streams lost in stalls to the prefill of these requests.";
    time: "tokenclock_request_time_seconds_total", Counter, "The time of the requests that have ended, by where it went.";
    delay_caused: "tokenclock_delay_caused_seconds_total", Counter, "Time that these requests cost all others.";
    engine_work: "tokenclock_engine_work_seconds_total", Counter,
        "What these requests added to their engine's steps, beyond the fixed cost of a step.";
    missed_tokens: "tokenclock_cache_missed_tokens_total", Counter,
        "Tokens of a session's last turn that the next did not get from the prefix cache.";
    missed_time: "tokenclock_cache_lost_seconds_total", Counter, "The prefill that those tokens took.";
    slos: "tokenclock_slo_requests_total", Counter, "Requests that met or missed each SLO.";
    goals: "tokenclock_slo_goal_ratio", Gauge, "The share of requests that should meet each SLO.";
}

impl PerRequest {
    fn add(&mut self, config: &Config, set: &SeriesSet) {
        let mut series = set.series().clone();
        let created = Some(set.created);
        let set = &set.labels;
        let mut base = SeriesId { created, ..SeriesId::default() }
            .with("gen_ai_operation_name", set.operation.name())
            .with("gen_ai_provider_name", &config.provider)
            .with(MODEL, set.model())
            .with("protocol", set.protocol);
        for (label, value) in config.labels.headers.keys().zip(set.values.iter().skip(1)) {
            base = base.with(label, value);
        }
        self.add_outcomes(&base, &mut series);
        for slo in slo::applicable(config, &set.values) {
            self.goals.add(base.with("slo", &slo.name), Value::Number(slo.goal));
            let counts = series.slos.get(&slo.name).unwrap_or(&[0; 2]);
            for (result, count) in ["met", "missed"].into_iter().zip(counts) {
                self.slos.add(base.with("slo", &slo.name).with("result", result), *count);
            }
        }
        self.input_sizes.add(base.clone(), std::mem::take(&mut series.input_sizes));
        self.cached_tokens.add(base.clone(), series.cached_tokens);
        for source in [TokenSource::Server, TokenSource::Tokenizer] {
            let tokens = series.input_tokens[source as usize];
            self.input_tokens.add(base.with("token_source", source.name()), tokens);
        }
        for (part, ms) in series.time_ms.each() {
            self.time.add(base.with("part", part.name()), seconds(ms));
        }
        self.delay_caused.add(base.clone(), seconds(series.delay_caused_ms));
        for (work, ms) in [("prefill", series.prefill_work_ms), ("decode", series.decode_work_ms)] {
            self.engine_work.add(base.with("work", work), seconds(ms));
        }
        if set.operation.has_output() {
            self.add_output(config, &base, series);
        }
    }

    fn add_outcomes(&mut self, base: &SeriesId, series: &mut Series) {
        for (stream, name) in ["false", "true"].into_iter().enumerate() {
            let base = base.with("stream", name);
            for outcome in Outcome::ALL {
                let count = series.requests[stream][outcome as usize];
                self.requests.add(base.with("outcome", outcome.name()), count);
                let durations = std::mem::take(&mut series.duration[stream][outcome as usize]);
                let labels = match outcome {
                    Outcome::Ok => base.clone(),
                    _ => base.with("error_type", outcome.name()),
                };
                self.duration.add_if_used(labels, durations);
            }
        }
    }

    fn add_output(&mut self, config: &Config, base: &SeriesId, mut series: Series) {
        let sizes = &config.labels.prompt_sizes;
        series.first_token.resize(sizes.len() + 1, Histogram::default());
        for (class, histogram) in series.first_token.into_iter().enumerate() {
            let labels = match (sizes.get(class), sizes.last()) {
                (Some(most), _) => base.with("prompt_size", &format!("up_to_{most}")),
                (None, Some(largest)) => base.with("prompt_size", &format!("over_{largest}")),
                (None, None) => base.clone(),
            };
            self.first_token.add(labels, histogram);
        }
        let by_source = series.token_gap.into_iter().zip(series.per_output_token);
        for (source, (token_gap, per_output_token)) in TokenSource::ALL.into_iter().zip(by_source) {
            let labels = base.with("token_source", source.name());
            self.token_gap.add_if_used(labels.clone(), token_gap);
            self.per_output_token.add_if_used(labels.clone(), per_output_token);
            self.output_tokens.add(labels, series.output_tokens[source as usize]);
        }
        for (source, waits) in PartsSource::ALL.into_iter().zip(series.queue_wait) {
            self.queue_wait.add_if_used(base.with("source", source.name()), waits);
        }
        for (cause, ms) in series.stalled_ms.each() {
            self.stalled.add(base.with("cause", cause.name()), seconds(ms));
        }
        self.stalled_others.add(base.clone(), seconds(series.stalled_others_ms));
        for miss in Miss::ALL {
            let labels = base.with("reason", miss.name());
            self.missed_tokens.add(labels.clone(), series.missed_tokens[miss as usize]);
            self.missed_time.add(labels, seconds(series.missed_ms[miss as usize]));
        }
        self.first_answer.add(base.clone(), series.first_answer);
        self.abandoned_wait.add(base.clone(), series.abandoned_wait);
        self.chunk_gap.add(base.clone(), series.chunk_gap);
        self.output_sizes.add(base.clone(), series.output_sizes);
        self.tokens_per_chunk.add(base.clone(), series.tokens_per_chunk);
        self.chunks.add(base.clone(), series.chunks);
        self.reasoning_tokens.add(base.clone(), series.reasoning_tokens);
    }
}

fn in_flight(snapshot: &Snapshot, open: &BTreeMap<String, InFlight>) -> [Family; 3] {
    let (models, spare) = &snapshot.models;
    let mut by_label: BTreeMap<_, _> =
        models.iter().map(|model| (model.as_str(), InFlight::default())).collect();
    let most_models = by_label.len() + spare;
    for (model, counts) in open {
        let fits = by_label.len() < most_models && model.len() <= snapshot.config.labels.max_length;
        let has_label = fits || model == UNKNOWN_MODEL || by_label.contains_key(model.as_str());
        let sum = by_label.entry(if has_label { model } else { OTHER }).or_default();
        *sum = sum.plus(*counts);
    }
    let [mut open, mut stalled, mut oldest] = [
        ("tokenclock_requests_in_flight", "Requests that have started and not ended."),
        (
            "tokenclock_stalled_streams",
            "Open requests that have been silent longer than their phase allows.",
        ),
        (
            "tokenclock_oldest_waiting_seconds",
            "The age of the oldest stream that has had no chunk.",
        ),
    ]
    .map(|(name, help)| Family::new(name, FamilyType::Gauge, help));
    for (model, gauges) in by_label {
        let base = SeriesId::default().with(MODEL, model);
        for phase in Phase::ALL {
            open.add(base.with("phase", phase.name()), gauges.open[phase as usize]);
            stalled.add(base.with("phase", phase.name()), gauges.hung[phase as usize]);
        }
        oldest.add(base, Value::Number(gauges.oldest_waiting.as_secs_f64()));
    }
    [open, stalled, oldest]
}
