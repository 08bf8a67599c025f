//! What `bench` does: one run, a sweep or a search, and its output.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;

use super::Options;
use super::level::{Level, Runner};
use super::results::cache_warning;
use super::search::Search;
use super::sweep::{Point, Sweep};
use crate::tokenizer::Tokenizer;
use crate::tools::flags;
use crate::tools::output::{Kind, Output};
use crate::tools::report::Summariser;
use crate::tools::report::compare::Comparison;
use base::{caution, tell};
use findings::page::Document;
use findings::{Link, tables};

/// The shell's convention for a process that was interrupted.
const INTERRUPTED: u8 = 130;

pub fn run(options: &Options) -> Result<ExitCode> {
    options.check()?;
    let inputs = [
        options.dataset.as_deref(),
        options.replay.as_deref(),
        options.tokenizer.as_deref().map(Path::new),
    ];
    let inputs = || inputs.into_iter().flatten();
    let page = |path| Output::new(path, Kind::Page, inputs().chain(options.request_log.as_deref()));
    let page = options.html.as_deref().map(page).transpose()?;
    let mut log: BufWriter<Box<dyn Write + Send>> = BufWriter::new(match &options.request_log {
        Some(path) if path == "-" => Box::new(std::io::stdout()),
        Some(path) => Box::new(Output::new(path, Kind::BenchLog, inputs())?),
        None => Box::new(std::io::sink()),
    });
    let tokenizer = options.tokenizer.as_deref().map(Tokenizer::load).transpose()?.map(Arc::new);
    let mut runner = Runner::new(options, tokenizer.as_ref())?;
    proxy::net::descriptors::raise_limit()?;

    let first = options
        .loads()
        .first()
        .copied()
        .filter(|load| load.is_finite() || !options.find_capacity)
        .unwrap_or(1.0);
    if options.warmup > 0 && runner.warm_up(first)? {
        tell!("interrupted during the warm-up");
        return Ok(INTERRUPTED.into());
    }
    let status = match options.has_levels() {
        true => sweep(options, &mut runner, first, &mut log, page),
        false => conclude(options, runner.run(first, &mut log)?, page),
    };
    log.flush().context("cannot write the request log")?;
    status.map(ExitCode::from)
}

/// Prints the `[RESULT]` lines and the summary of a single run. Returns the exit status.
fn conclude(options: &Options, level: Level, page: Option<Output>) -> Result<u8> {
    let status = warn(&level, true, None);
    let Level { mut results, sending, replay, fault, .. } = level;
    results.legacy.elapsed = sending.elapsed;
    let (report, content) =
        results.summariser.finish(&title(options), command(options), String::new());
    let content = content.map(|page| page.with_table(options.in_words()));
    if let Some(warning) = cache_warning(&report.all, options) {
        caution!("{warning}");
    }
    _ = write!(std::io::stderr(), "{}", results.legacy);
    let mut json = serde_json::to_value(&report)?;
    let mut text = tables::render(&report, true);
    let original = replay.map(|replay| replay.original.into_report(String::new()));
    let comparison = original.as_ref().map(|original| Comparison {
        names: ["original", "replay"],
        reports: [original, &report],
        about: "The original is the log that was replayed.".into(),
        shown: [None, Some(Link::default())],
    });
    if let Some(comparison) = &comparison {
        let mut compared = comparison.json()?;
        (json["original"], json["change"], json["speed"]) =
            (compared["base"].take(), compared["change"].take(), compared["speed"].take());
        text = format!("{}\n\n{}", text.trim_end(), comparison.text());
    }
    // The summary outlives a failure to write the page.
    let written = content
        .zip(page)
        .map_or(Ok(()), |(content, page)| content.write(&page, comparison.as_ref()));
    options.presentation.print_beside(options.request_log.as_deref(), &json, || text)?;
    written.and(fault.map_or(Ok(status), Err))
}

fn sweep(
    options: &Options,
    runner: &mut Runner,
    first: f64,
    log: &mut (dyn Write + Send),
    page: Option<Output>,
) -> Result<u8> {
    let mut sweep = Sweep::new(options);
    let mut search = Search::new(first);
    let mut listed = options.loads().iter().copied();
    let (mut status, mut fault, mut lanes) = (0, None, Vec::new());
    while let Some(load) = if options.find_capacity { search.next_load() } else { listed.next() } {
        let level = runner.run(load, log)?;
        let name = format!("{load:.2} {}", sweep.unit);
        status = status.max(warn(&level, sweep.levels.is_empty(), Some(&name)));
        fault = level.fault;
        if status == INTERRUPTED || fault.is_some() {
            break;
        }
        let verdict = level.verdict;
        let Summariser { tally, incident, .. } = level.results.summariser;
        lanes.extend(incident.iter().flat_map(|incident| incident.lanes(false)));
        let summary = tally.into_report(String::new()).all;
        // A lower rate will not mend a wrong address or model.
        let is_hopeless = search.passed.is_none() && level.results.failures == summary.requests;
        if let Some(warning) = cache_warning(&summary, options) {
            caution_at(Some(&name), &warning);
        }
        search.note(load, verdict.is_some_and(|verdict| verdict.passes));
        let request_rate =
            if options.replay.is_some() { summary.arrivals_per_second } else { Some(load) };
        sweep.levels.push(Point { load, request_rate, verdict, summary });
        if let Some(line) = sweep.progress() {
            tell!("{line}");
        }
        if is_hopeless && options.find_capacity {
            break;
        }
    }
    if options.find_capacity {
        sweep.conclude(options, search.passed, search.failed);
        // Failures above the capacity are what a search looks for.
        status = if status == INTERRUPTED { status } else { search.passed.is_none().into() };
    }
    let mut json = serde_json::to_value(&sweep)?;
    options.presentation.print_beside(options.request_log.as_deref(), &json, || sweep.text())?;
    if let Some(output) = page {
        (json["title"], json["verdict"]) = (title(options).into(), json!(sweep.answer()));
        for (number, level) in sweep.levels.iter().enumerate() {
            json["levels"][number]["link"] = json!(level.link());
        }
        json["tables"] = json!([sweep.table(), options.in_words()]);
        (json["lanes"], json["command"]) = (json!(lanes), json!(command(options)));
        output.write_page(Document::LoadTest, json)?;
    }
    fault.map_or(Ok(status), Err)
}

/// Returns the exit status that the level calls for.
fn warn(level: &Level, is_first: bool, load: Option<&str>) -> u8 {
    let Level { sending, results, planned, replay, .. } = level;
    let notes = replay.iter().filter(|_| is_first).flat_map(|replay| &replay.notes);
    notes.for_each(|note| caution!("{note}"));
    results.warnings(sending).iter().for_each(|warning| caution_at(load, warning));
    if !sending.was_interrupted {
        return (results.failures > 0).into();
    }
    let planned = planned.unwrap_or(sending.sent);
    caution!(
        "interrupted: {} of {planned} requests did not finish, and are left out",
        planned.saturating_sub(results.finished)
    );
    INTERRUPTED
}

/// In a sweep, names the level's load after the `warning:` or `note:`.
fn caution_at(load: Option<&str>, warning: &str) {
    match load.zip(warning.split_once(": ")) {
        Some((load, (kind, text))) => caution!("{kind}: at {load}, {text}"),
        None => caution!("{warning}"),
    }
}

fn command(options: &Options) -> Option<String> {
    options.request_log.as_deref().map(|log| flags::report_command([log]))
}

/// Without the target, whose URL may hold a password.
fn title(options: &Options) -> String {
    let source =
        options.replay.as_ref().or(options.dataset.as_ref()).and_then(|path| path.file_name());
    source.map_or("Load test".into(), |name| format!("Load test with {}", name.display()))
}
