//! Every metric's name, help and labels. These are public: add to them, and rename none.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::family::{Family, FamilyType, SeriesId, Value};
use super::process;
use crate::base::clock::Stamp;
use crate::base::threads::lock;
use crate::config::Config;
use crate::export::exporter::{DELAY_BUCKETS, Exporter};
use crate::export::otlp::{Fate, Signal};
use crate::export::store::histogram::Histogram;
use crate::export::store::labels::{OTHER, UNKNOWN};
use crate::export::store::open_requests::Phase;
use crate::export::store::series::{Series, SeriesSet, TOKENS_PER_CHUNK_BUCKETS};
use crate::record::Unmeasured;
use crate::record::slo;
use crate::record::{Cause, Doubt, Figure, Outcome, PartsSource, Sample, TokenSource};

const MODEL: &str = "gen_ai_request_model";

pub fn gather(exporter: &Exporter, now: Stamp) -> Vec<Family> {
    let config = exporter.current();
    let mut per_request = PerRequest::new(&config);
    let sets = lock(&exporter.sets).all();
    for set in sets {
        crate::base::threads::breathe();
        per_request.add(&config, &set);
    }
    let mut families = per_request.into_families();
    families.extend(in_flight(exporter, now));
    families.extend(process_wide(exporter));
    families.push(otlp(exporter));
    families.extend(process::families());
    families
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
    stalled: "tokenclock_stall_seconds_total", Counter, "Time that streams stood still, by cause.";
    stalled_others: "tokenclock_stall_caused_seconds_total", Counter,
        "Time that other streams stood still for the prefill of these requests.";
    slos: "tokenclock_slo_requests_total", Counter, "Requests that met or missed each SLO.";
    goals: "tokenclock_slo_goal_ratio", Gauge, "The share of requests that should meet each SLO.";
}

impl PerRequest {
    fn add(&mut self, config: &Config, set: &SeriesSet) {
        let (mut series, created) = (set.merged(), Some(set.created));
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
                match outcome {
                    Outcome::Ok => self.duration.add_if_used(base.clone(), durations),
                    _ => self
                        .duration
                        .add_if_used(base.with("error_type", outcome.name()), durations),
                }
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
        for (cause, time) in Cause::ALL.into_iter().zip(series.stalled) {
            self.stalled.add(base.with("cause", cause.name()), Value::Number(time.as_secs_f64()));
        }
        self.stalled_others.add(base.clone(), Value::Number(series.stalled_others.as_secs_f64()));
        self.first_answer.add(base.clone(), series.first_answer);
        self.abandoned_wait.add(base.clone(), series.abandoned_wait);
        self.chunk_gap.add(base.clone(), series.chunk_gap);
        self.output_sizes.add(base.clone(), series.output_sizes);
        self.tokens_per_chunk.add(base.clone(), series.tokens_per_chunk);
        self.chunks.add(base.clone(), series.chunks);
        self.reasoning_tokens.add(base.clone(), series.reasoning_tokens);
    }
}

#[derive(Default)]
struct ModelGauges {
    open: [u64; Phase::ALL.len()],
    stalled: [u64; Phase::ALL.len()],
    oldest_waiting: f64,
}

fn in_flight(exporter: &Exporter, now: Stamp) -> [Family; 3] {
    let (models, spare) = lock(&exporter.sets).models();
    let mut by_model: BTreeMap<_, _> =
        models.into_iter().map(|m| (m, ModelGauges::default())).collect();
    let most_models = by_model.len() + spare;
    for request in exporter.open.view(&exporter.current().stall, now) {
        let model = request.identity.model.as_deref().unwrap_or(UNKNOWN);
        let fits = by_model.len() < most_models && model.len() <= exporter.config.labels.max_length;
        let label =
            if fits || model == UNKNOWN || by_model.contains_key(model) { model } else { OTHER };
        let gauges = by_model.entry(label.to_owned()).or_default();
        gauges.open[request.phase as usize] += 1;
        gauges.stalled[request.phase as usize] += u64::from(request.is_stalled);
        if request.phase == Phase::Waiting {
            gauges.oldest_waiting = gauges.oldest_waiting.max(request.age.as_secs_f64());
        }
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
    for (model, gauges) in by_model {
        let base = SeriesId::default().with(MODEL, &model);
        for phase in Phase::ALL {
            open.add(base.with("phase", phase.name()), gauges.open[phase as usize]);
            stalled.add(base.with("phase", phase.name()), gauges.stalled[phase as usize]);
        }
        oldest.add(base, Value::Number(gauges.oldest_waiting));
    }
    [open, stalled, oldest]
}

fn withheld(exporter: &Exporter) -> Family {
    let help = "Samples with bounds wider than the tolerance. Histograms hold those of a late read as estimates.";
    let mut family = Family::new("tokenclock_withheld_samples_total", FamilyType::Counter, help);
    for (figure, counts) in Figure::ALL.into_iter().zip(&exporter.withheld) {
        let base = SeriesId::default().with("figure", figure.name());
        for (doubt, count) in Doubt::ALL.into_iter().zip(counts) {
            family.add(base.with("reason", doubt.name()), count.load(Relaxed));
        }
    }
    for (sample, count) in Sample::ALL.into_iter().zip(&exporter.read_late) {
        let id = SeriesId::default()
            .with("figure", sample.name())
            .with("reason", Doubt::LateRead.name());
        family.add(id, count.load(Relaxed));
    }
    family
}

fn otlp(exporter: &Exporter) -> Family {
    let help = "Spans and data points, by what became of them.";
    let mut family = Family::new("tokenclock_otlp_items_total", FamilyType::Counter, help);
    for (signal, counts) in exporter.otlp.get().into_iter().flat_map(|otlp| &otlp.counts) {
        let id = SeriesId::default().with("signal", Signal::name(*signal));
        for fate in Fate::ALL {
            family.add(id.with("result", fate.name()), counts[fate as usize].load(Relaxed));
        }
    }
    family
}

fn forwarded_routes(exporter: &Exporter) -> Family {
    let help = "POST requests that were forwarded and held no generation that we know, by route.";
    let mut family = Family::new("tokenclock_passthrough_posts_total", FamilyType::Counter, help);
    for (route, count) in lock(&exporter.forwarded_routes).counts() {
        family.add(SeriesId::default().with("route", route), *count);
    }
    family
}

fn process_wide(exporter: &Exporter) -> Vec<Family> {
    let single = |name, kind, help, value: Value| {
        let mut family = Family::new(name, kind, help);
        family.add(SeriesId::default(), value);
        family
    };
    let by_label = |name, help, label, counts: Vec<(&str, &AtomicU64)>| {
        let mut family = Family::new(name, FamilyType::Counter, help);
        for (value, count) in counts {
            family.add(SeriesId::default().with(label, value), count.load(Relaxed));
        }
        family
    };
    let info = |name, help, label, value| {
        let mut family = Family::new(name, FamilyType::Gauge, help);
        family.add(SeriesId::default().with(label, value), 1);
        family
    };
    let (mut forward_delay, mut request_delay) = (Histogram::default(), Histogram::default());
    for worker in &exporter.delays {
        forward_delay.merge(&lock(&worker.reply));
        request_delay.merge(&lock(&worker.request));
    }
    let load = &exporter.load;
    vec![
        single(
            "tokenclock_forward_delay_seconds",
            FamilyType::Histogram(DELAY_BUCKETS.into()),
            "From the arrival of reply bytes to their hand-over to the client's connection.",
            forward_delay.into(),
        ),
        single(
            "tokenclock_request_delay_seconds",
            FamilyType::Histogram(DELAY_BUCKETS.into()),
            "From the arrival of a request's head to its hand-over to a connection to the upstream.",
            request_delay.into(),
        ),
        by_label(
            "tokenclock_config_reloads_total",
            "Reloads of the settings and certificates.",
            "result",
            ["applied", "failed"].into_iter().zip(&exporter.reloads).collect(),
        ),
        single(
            "tokenclock_config_last_reload_successful",
            FamilyType::Gauge,
            "0 while older settings stay in force because the latest could not be loaded.",
            (1 - exporter.reloads[2].load(Relaxed)).into(),
        ),
        by_label(
            "tokenclock_unmeasured_total",
            "Requests with figures missing, by the first reason.",
            "reason",
            Unmeasured::ALL.map(Unmeasured::name).into_iter().zip(&exporter.unmeasured).collect(),
        ),
        withheld(exporter),
        forwarded_routes(exporter),
        by_label(
            "tokenclock_passthrough_requests_total",
            "Forwarded exchanges that held no generation.",
            "outcome",
            Outcome::ALL.map(Outcome::name).into_iter().zip(&exporter.other_traffic).collect(),
        ),
        by_label(
            "tokenclock_refused_total",
            "Connections and streams that were turned away at a serving limit.",
            "limit",
            vec![("connections", &load.refused_connections), ("streams", &load.refused_streams)],
        ),
        single(
            "tokenclock_requests_started_total",
            FamilyType::Counter,
            "Requests that have started.",
            exporter.started.load(Relaxed).into(),
        ),
        single(
            "tokenclock_log_records_lost_total",
            FamilyType::Counter,
            "Records that the request log could not take.",
            exporter.log.as_ref().map_or(0, |log| log.lost()).into(),
        ),
        single(
            "tokenclock_unexplained_total",
            FamilyType::Counter,
            "Requests whose waits were not explained, because that work fell behind or failed.",
            exporter.unexplained.load(Relaxed).into(),
        ),
        single(
            "tokenclock_diagnostics_dropped_total",
            FamilyType::Counter,
            "Messages for the operator that standard error did not take.",
            crate::base::diagnostics::dropped().into(),
        ),
        single(
            "tokenclock_tokenizer_skipped_total",
            FamilyType::Counter,
            "Texts that the tokenizer had no room or time for.",
            exporter.tokenizers.as_ref().map_or(0, |queues| queues.skipped()).into(),
        ),
        single(
            "tokenclock_client_connections",
            FamilyType::Gauge,
            "Open connections on the traffic listener.",
            (load.connections.get() as u64).into(),
        ),
        single(
            "tokenclock_held_back_streams",
            FamilyType::Gauge,
            "Replies that are not being read, because their clients are too far behind.",
            (load.held_back.get() as u64).into(),
        ),
        single(
            "tokenclock_held_bytes",
            FamilyType::Gauge,
            "Bytes that are charged to the memory budget.",
            (exporter.budget.held() as u64).into(),
        ),
        info("tokenclock_build_info", "The running release.", "version", env!("CARGO_PKG_VERSION")),
        info(
            "tokenclock_clock_info",
            "Where arrival times come from.",
            "clock",
            crate::net::clock_name(),
        ),
    ]
}
