//! The `report` command.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};

use super::compare::Comparison;
use super::incident::Page;
use super::presentation::Presentation;
use super::selection::{Filters, Selection};
use super::session::Session;
use super::story::Story;
use super::summariser::Summariser;
use crate::tools::moment::{Moment, utc};
use crate::tools::output::{Kind, Output};
use crate::tools::{flags, input, log};
use base::tell;
use findings::text::{listed, printable};
use findings::{Link, Report, tables};
use record::unix_millis;

#[derive(clap::Args)]
pub struct Options {
    /// Request logs, also as kubectl, Docker, journald, Loki or a database gives them, or what `import` takes; plain or gzipped [default: standard input]
    files: Vec<PathBuf>,
    /// Tells the story of the request with this id
    #[arg(long, value_name = "ID", conflicts_with_all = ["compare", "split", "by", "by_model", "html"])]
    request: Option<String>,
    /// Lists the turns of the session with this id, and says why any missed the prefix cache
    #[arg(long, value_name = "ID", conflicts_with_all = ["request", "compare", "split", "by", "by_model", "html"])]
    session: Option<String>,
    /// Puts this log beside the others, with the change in each figure
    #[arg(long, value_name = "OTHER")]
    compare: Option<PathBuf>,
    /// Compares the requests that started before this time with the rest
    #[arg(long, value_name = "TIME", conflicts_with = "compare")]
    split: Option<Moment>,
    /// Adds a row for each value of a label, or of model, outcome, protocol, instance or engine
    #[arg(long, value_name = "KEY")]
    by: Option<String>,
    /// Adds a whole summary for each model
    #[arg(long)]
    by_model: bool,
    /// Also writes one self-contained page, with plots and a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    presentation: Presentation,
}

pub fn run(options: &Options) -> Result<()> {
    let standard_input = [PathBuf::from("-")];
    ensure!(
        !options.files.is_empty() || !std::io::stdin().is_terminal(),
        "name a request log, or pipe one to standard input"
    );
    let files = if options.files.is_empty() { &standard_input[..] } else { &options.files };

    if let Some(id) = &options.request {
        let story = Story::find(id, files, &options.filters)?;
        return options.presentation.print(&story, || story.tell());
    }
    if let Some(id) = &options.session {
        let session = Session::find(id, files, &options.filters)?;
        return options.presentation.print(&session, || session.tell());
    }
    let output = |path| {
        Output::new(path, Kind::Page, files.iter().chain(&options.compare).map(PathBuf::as_path))
    };
    let output = options.html.as_deref().map(output).transpose()?;
    let Summarised { report, halves, mut page } = summarise(files, options)?;
    let other_report;
    let comparison = if let Some((split, [before, after])) = &halves {
        let link = |end| Some(Link::default().with(end, &unix_millis(*split).to_string()));
        Some(Comparison {
            names: ["before", "after"],
            reports: [before, after],
            about: format!(
                "The two sides are the requests that started before and after {} (UTC).",
                utc(*split)
            ),
            shown: [link("until"), link("since")],
        })
    } else if let Some(others) = options.compare.as_ref().map(std::slice::from_ref) {
        let other = summarise(others, options)?;
        other_report = other.report;
        page = other.page.zip(page).map(|(own, base)| own.with_base(base));
        let named = |files: &[PathBuf]| listed(files.iter().map(|it| printable(&input::name(it))));
        Some(Comparison {
            names: ["base", "other"],
            reports: [&report, &other_report],
            about: format!("The base is {}, and the other is {}.", named(files), named(others)),
            shown: [Some(Link::default().with("side", "base")), Some(Link::default())],
        })
    } else {
        None
    };
    if let Some((page, output)) = page.zip(output) {
        page.write(&output, comparison.as_ref())?;
    }
    if let Some(comparison) = comparison {
        return options.presentation.print(&comparison.json()?, || comparison.text());
    }
    if report.all.requests == 0 && report.filtered_out > 0 {
        tell!("note: only {}", report.selection);
    }
    options.presentation.print(&report, || tables::render(&report, false))
}

struct Summarised {
    report: Report,
    /// The time of a split, and its two sides.
    halves: Option<(SystemTime, [Report; 2])>,
    page: Option<Page>,
}

fn summarise(files: &[PathBuf], options: &Options) -> Result<Summarised> {
    let mut selection = Selection::new(&options.filters);
    let summariser = |wants_page: bool| {
        let mut summariser = Summariser::new(&options.presentation, wants_page);
        summariser.tally.group(options.by_model, options.by.as_deref());
        summariser.tally.is_partial = selection.has_conditions();
        summariser
    };
    let mut whole = summariser(options.html.is_some());
    let mut halves = options.split.map(|split| (split, [summariser(false), summariser(false)]));
    whole.tally.skipped_lines = log::read(files, |record| {
        if !selection.admits(&record) {
            return whole.tally.leave_out(&record);
        }
        let record = whole.add(record);
        if let Some((split, sides)) = &mut halves {
            let side = usize::from(record.start.0 >= selection.time_of(*split));
            sides[1 - side].tally.leave_out(&record);
            sides[side].tally.add(&record);
        }
    })?;
    selection.warn_of_unknown_keys(options.by.as_deref());
    let chosen = selection.describe();
    let halves = halves.map(|(split, sides)| {
        (selection.time_of(split), sides.map(|side| side.tally.into_report(chosen.clone())))
    });
    let name = |file: &PathBuf| input::name(Path::new(file.file_name().unwrap_or_default()));
    let title = files.iter().map(name).collect::<Vec<_>>().join(", ");
    let command = flags::report_command(files.iter().map(PathBuf::as_path));
    let (report, page) = whole.finish(&title, Some(command), chosen);
    Ok(Summarised { report, halves, page })
}
