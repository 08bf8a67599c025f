//! The `plan` command.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};

use super::answer::{Answer, Headroom, Knob, Prediction, Setting, Settings};
use super::census::Census;
use super::fitted::{Fitted, fit, is_for};
use super::forecast::{Forecaster, MOST_LOAD, Scenario};
use super::inference::{Inferred, Source};
use super::rivals::Given;
use super::routing::Routing;
use super::sample::Sampler;
use super::segment::Traffic;
use crate::tools::log;
use crate::tools::output::{Kind, Output};
use crate::tools::report::{Condition, Filters, Presentation, Selection};
use crate::tools::traffic::{self, Row, Unit};
use crate::tools::{flags, input};
use findings::page::Document;
use findings::text::{counted, thousands};
use record::Record;
use tokenclock_core::scheduler::Order;

#[derive(clap::Args)]
pub struct Options {
    /// Request logs from `serve`, plain or gzipped, of one replica or of a fleet; or what `import` takes
    #[arg(required = true, value_name = "LOG")]
    files: Vec<PathBuf>,
    /// What if there were X times as many users like these?
    #[arg(long, default_value = "1", value_parser = load, value_name = "X")]
    load: f64,
    /// What if the traffic were that of this file? It takes whatever `bench --replay` does
    #[arg(long, value_name = "FILE")]
    traffic: Option<PathBuf>,
    /// The unit of that file's timestamps, where its rows do not show it
    #[arg(long, requires = "traffic", value_name = "UNIT")]
    timestamps: Option<Unit>,
    /// What if these requests went elsewhere? May be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    without: Vec<Condition>,
    /// What if there were so many engines? Each data-parallel rank is one
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    replicas: Option<u32>,
    /// What if the router followed this policy?
    #[arg(long, default_value = "recorded")]
    routing: Routing,
    /// What if each engine ran at most so many requests at once?
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    slots: Option<u32>,
    /// What if a step took at most so many prompt tokens?
    #[arg(long, value_parser = value_parser!(u32).range(16..), value_name = "N")]
    batch_tokens: Option<u32>,
    /// What if the KV cache held so many tokens?
    #[arg(long, value_parser = value_parser!(u64).range(1..), value_name = "N")]
    kv_tokens: Option<u64>,
    /// What if the engine followed this order of work?
    #[arg(long, value_parser = flags::order())]
    order: Option<Order>,
    /// The share of requests that must meet the --slo-* targets
    #[arg(long, default_value = "99%", value_parser = flags::goal, value_name = "SHARE")]
    goal: f64,
    /// Also writes one self-contained page, with latency and goodput against load
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    presentation: Presentation,
}

fn load(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|load| (0.01..=100.0).contains(load))
        .ok_or("write a number from 0.01 to 100")
}

pub fn run(options: &Options) -> Result<()> {
    let output = |path| {
        Output::new(
            path,
            Kind::Page,
            options.files.iter().chain(&options.traffic).map(PathBuf::as_path),
        )
    };
    let output = options.html.as_deref().map(output).transpose()?;
    let answer = answer(options)?;
    if let Some(output) = output {
        output.write_page(Document::Plan, answer.page(options.load))?;
    }
    options.presentation.print(&answer, || answer.text())
}

pub fn answer(options: &Options) -> Result<Answer> {
    // It hides itself where standard error is no terminal.
    let bar = ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("{spinner} {human_pos} {msg}, {elapsed}")?);
    let answer = work_out(options, &bar);
    bar.finish_and_clear();
    answer
}

fn read_logs(options: &Options) -> Result<(Sampler, Census)> {
    if let Some(condition) = options.filters.splitting_an_engine() {
        bail!(
            "--where {condition} would hide part of an engine's traffic, and the rest cannot be explained without it; use --without to ask what happens if requests go elsewhere"
        );
    }
    let (mut log, mut census) = (Sampler::default(), Census::default());
    let mut selection = Selection::new(&options.filters);
    log::read(&options.files, |record| {
        if selection.admits(&record) {
            census.add(&record);
            log.add(Row::logged(options.presentation.token_source.filter(record)));
        }
    })?;
    selection.warn_of_unknown_keys(None);
    ensure!(
        log.offered > 0 || selection.describe().is_empty(),
        "no request in the log matches {}",
        selection.describe()
    );
    Ok((log, census))
}

/// The traffic that the question is about, from the log itself or from the file of `--traffic`.
fn traffic_in_question(
    options: &Options,
    source: &Sampler,
    model: &str,
    routing: Routing,
) -> Result<Traffic> {
    let is_wanted =
        |record: &Record| !options.without.iter().any(|condition| condition.holds(record));
    ensure!(
        options.without.is_empty() || !source.records().all(is_wanted),
        "no request matches --without"
    );
    let is_ours = |record: &Record| options.traffic.is_some() || is_for(model, record);
    let traffic = source.traffic(|record| is_ours(record) && is_wanted(record), routing)?;
    ensure!(!traffic.segments.is_empty(), "no request is left to plan for");
    let largest = traffic.requests().map(|request| request.tokens()).max().unwrap_or(0);
    ensure!(
        options.kv_tokens.is_none_or(|tokens| tokens >= largest),
        "--kv-tokens is too small for the largest prompt, of {largest} tokens"
    );
    Ok(traffic)
}

fn work_out(options: &Options, bar: &ProgressBar) -> Result<Answer> {
    let (log, census) = read_logs(options)?;
    bar.set_message("simulations");
    bar.set_position(0);
    let progress = || bar.inc(1);
    let Options { slots, batch_tokens, kv_tokens, order, .. } = *options;
    let given = Given { slots, batch_tokens, kv_tokens, order };
    let Fitted { model, costs, sampled, inferred, seen, check, slow_replica, mut notes } =
        fit(&log, given, &progress)?;
    let replicas = census.engines(&model);
    let other = options
        .traffic
        .as_deref()
        .map(|path| other_traffic(path, options.timestamps))
        .transpose()?;
    let (source, engines) = other
        .as_ref()
        .map_or((&log, replicas), |(sampler, census)| (sampler, census.engines(&model)));
    ensure!(
        options.routing == Routing::Recorded || options.replicas.unwrap_or(replicas) > 1,
        "--routing needs several replicas: give their logs, or --replicas"
    );
    let untraceable = source.records().filter(|record| record.is_untraceable()).count();
    ensure!(
        options.routing == Routing::Recorded || 20 * untraceable < source.records().count(),
        "another routing cannot be predicted: {untraceable} turns have no session id that other replicas would know. Have clients send one, give the sidecars one `sessions.key_file`, or add the log of an instance in front of the router"
    );
    let routed = |routing| traffic_in_question(options, source, &model, routing);
    let traffic = routed(options.routing)?;
    let slo = options.presentation.targets();
    let limits = given.over(inferred.engine.limits);
    let scenario =
        Scenario { limits, replicas: options.replicas.unwrap_or(replicas), load: options.load };
    let are_slots_assumed = options.slots.is_none() && inferred.slots == Source::Assumed;
    let forecaster = Forecaster {
        engine: inferred.engine.clone(),
        rivals: &inferred.rivals,
        given,
        seen: &seen,
        small_prompt_step: seen.small_prompt_step(),
        check,
        traffic: &traffic,
        engines,
        slo: slo.clone(),
        goal: options.goal,
        progress: &progress,
        is_brief: false,
    };
    let predicted = forecaster.predict(scenario);
    let headroom = slo.as_ref().map(|slo| forecaster.headroom(scenario, slo));
    let fleet =
        super::fleet::questions(&forecaster, scenario, (options.routing, &predicted), routed)?;
    let mut advice = slo.as_ref().zip(headroom).map_or(Vec::new(), |(slo, headroom)| {
        super::advice::advise(&forecaster, scenario, slo, &predicted, headroom, !are_slots_assumed)
    });
    // The number of replicas that is needed follows from the headroom, which a better routing changes.
    if fleet.as_ref().is_some_and(|fleet| fleet.better_routing.is_some()) {
        advice.retain(|advice| advice.setting != Knob::Replicas);
    }
    let top = 1.5 * headroom.map_or(1.5, |it| it.cautious_load().min(MOST_LOAD)).max(options.load);
    let loads =
        (1..=12).map(|step| top * f64::from(step) / 12.0).filter(|_| options.html.is_some());
    notes.extend(assumptions(&forecaster, scenario, &predicted, headroom));
    Ok(Answer {
        v: 1,
        requests: log.offered,
        engine_costs: costs,
        settings: settings(&inferred, replicas),
        question: options.question(),
        advice,
        fleet,
        goal: slo.as_ref().map(|_| options.goal),
        proof: options.proof(),
        assumed_slots: are_slots_assumed.then_some(limits.slots),
        targets: options.presentation.target_flags(),
        curve: loads
            .map(|load| (load, forecaster.predict(Scenario { load, ..scenario })))
            .collect(),
        model,
        sampled,
        check,
        slow_replica,
        predicted,
        headroom,
        notes,
    })
}

fn assumptions(
    forecaster: &Forecaster,
    scenario: Scenario,
    predicted: &Prediction,
    headroom: Option<Headroom>,
) -> Vec<String> {
    let (limits, mut notes) = (scenario.limits, Vec::new());
    notes.extend(
        predicted
            .refusal
            .iter()
            .map(|why| format!("The log cannot tell more than these ranges: {why}.")),
    );
    notes.extend(predicted.queue_grows.then(|| {
        "At this load the queue grows without end, so longer traffic would wait longer still."
            .into()
    }));
    notes.extend(forecaster.traffic.has_closed_loop().then(|| {
        "The traffic is a closed loop, in which each client sends its next request when its last has ended. The load therefore multiplies the number of clients, and a faster engine gets more requests. A replay keeps the recorded times, so prove a change with the benchmark itself.".into()
    }));
    notes.extend(forecaster.rivals.notes(forecaster.engine.limits));
    let is_cache_in_doubt = forecaster.rivals.other_room.is_some();
    notes.extend((limits.kv_tokens.is_none() && !is_cache_in_doubt).then(|| {
        let [needed, seen] = [predicted.kv_tokens_needed, forecaster.seen.most_tokens].map(thousands);
        let later = headroom.filter(|it| it.cautious_load() > scenario.load).map(|it| {
            format!(" at this load and {} at the headroom", thousands(forecaster.kv_tokens_for(scenario, it)))
        });
        let later = later.unwrap_or_default();
        format!("The KV cache is assumed to be large enough. It must hold {needed} tokens{later}, and the log shows that it holds at least {seen}; give its size with --kv-tokens.")
    }));
    let is_scaled = forecaster.traffic.segments.iter().any(|it| it.routing == Routing::Recorded);
    notes.extend((is_scaled && scenario.replicas != forecaster.engines).then(|| "Each replica's share of the users is assumed to grow or shrink alike, and no session to move.".into()));
    notes
}

fn other_traffic(path: &Path, unit: Option<Unit>) -> Result<(Sampler, Census)> {
    let (mut sampler, mut census) = (Sampler::default(), Census::default());
    for row in traffic::rows(input::open(path)?, unit).with_context(|| input::name(path))? {
        let row = row.with_context(|| input::name(path))?;
        census.add(&row.record);
        sampler.add(row);
    }
    Ok((sampler, census))
}

fn settings(inferred: &Inferred, replicas: u32) -> Settings {
    let limits = inferred.engine.limits;
    Settings {
        replicas: Setting { value: replicas, source: Source::Inferred },
        slots: Setting { value: limits.slots, source: inferred.slots },
        batch_tokens: Setting { value: limits.batch_tokens, source: inferred.batch_tokens },
        kv_tokens: Setting { value: limits.kv_tokens, source: inferred.kv_tokens },
        order: Setting { value: limits.order, source: inferred.order },
    }
}

impl Options {
    fn question(&self) -> Vec<String> {
        let what_ifs = [
            self.traffic.as_deref().map(|path| format!("the traffic of {}", input::name(path))),
            (self.load != 1.0).then(|| format!("{} times the traffic", self.load)),
            self.replicas.map(|count| counted(count.into(), "replica")),
            (self.routing != Routing::Recorded).then(|| format!("{} routing", self.routing.name())),
            self.slots.map(|count| counted(count.into(), "slot")),
            self.batch_tokens.map(|count| format!("a token budget of {count}")),
            self.kv_tokens.map(|count| format!("a KV cache of {count} tokens")),
            self.order.map(|order| format!("the {} order of work", order.name())),
        ];
        what_ifs
            .into_iter()
            .flatten()
            .chain(self.without.iter().map(|condition| format!("no requests of {condition}")))
            .collect()
    }

    fn proof(&self) -> String {
        let files = self.traffic.as_ref().map_or(&self.files[..], std::slice::from_ref);
        let files: Vec<_> =
            files.iter().map(|path| flags::quoted(&path.display().to_string())).collect();
        let (merging, file) = match &files[..] {
            [only] => (String::new(), only.clone()),
            several => (
                format!("tokenclock import {} > merged.jsonl && ", several.join(" ")),
                "merged.jsonl".into(),
            ),
        };
        let mut words = vec![format!("{merging}tokenclock bench --target URL --replay {file}")];
        let without = self.without.iter().map(|condition| {
            format!("--where {}", flags::quoted(&condition.negated().to_string()))
        });
        words.extend(
            self.filters.as_flags().into_iter().filter(|_| self.traffic.is_none()).chain(without),
        );
        let targets = self.presentation.target_flags();
        match targets.is_empty() {
            true => words.push(format!("--speed {}", self.load)),
            false => words.extend(
                [format!("--find-capacity --goal {}", self.goal)].into_iter().chain(targets),
            ),
        }
        words.join(" ")
    }
}
