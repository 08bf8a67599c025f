//! The `report` command.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, ensure};

use super::compare::Comparison;
use super::incident::{Incident, Page};
use super::presentation::Presentation;
use super::selection::{Filters, Selection};
use super::session::Session;
use super::story::Story;
use crate::tools::moment::{Moment, utc};
use crate::tools::output::{Kind, Output};
use crate::tools::{flags, input, log};
use base::tell;
use findings::text::{listed, printable};
use findings::{Link, Report, Tally, tables};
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
        let story = find_request(id, files, options)?;
        return options.presentation.print(&story, || story.tell());
    }
    if let Some(id) = &options.session {
        let session = find_session(id, files, options)?;
        return options.presentation.print(&session, || session.tell());
    }
    let output = |path| {
        Output::new(path, Kind::Page, files.iter().chain(&options.compare).map(PathBuf::as_path))
    };
    let output = options.html.as_deref().map(output).transpose()?;
    let read = |files| summarise(files, options);
    let Summarised { report, halves, page } = read(files)?;
    let other =
        options.compare.as_ref().map(|other| read(std::slice::from_ref(other))).transpose()?;
    let (page, base_page) = if other.is_some() { (None, page) } else { (page, None) };
    let (other, page) = other.map_or((None, page), |other| {
        (Some(other.report), other.page.zip(base_page).map(|(own, base)| own.with_base(base)))
    });
    let named = |files: &[PathBuf]| listed(files.iter().map(|file| printable(&input::name(file))));
    let comparison = match (&halves, other.as_ref().zip(options.compare.clone())) {
        (Some((split, [before, after])), _) => Some(Comparison {
            names: ["before", "after"],
            reports: [before, after],
            about: format!(
                "The two sides are the requests that started before and after {} (UTC).",
                utc(*split)
            ),
            shown: [
                Link::default().with("until", &unix_millis(*split).to_string()),
                Link::default().with("since", &unix_millis(*split).to_string()),
            ]
            .map(Some),
        }),
        (None, other) => other.map(|(other, file)| Comparison {
            names: ["base", "other"],
            reports: [&report, other],
            about: format!("The base is {}, and the other is {}.", named(files), named(&[file])),
            shown: [Some(Link::default().with("side", "base")), Some(Link::default())],
        }),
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

fn find_request(id: &str, files: &[PathBuf], options: &Options) -> Result<Story> {
    let mut story = Story::of(id);
    let mut selection = Selection::new(&options.filters);
    log::read(files, |record| {
        // The filters choose among requests of one name. Its culprits and victims may be anyone's.
        if selection.admits(&record) || record.request_id.as_deref() != Some(id) {
            story.add(record);
        }
    })?;
    story.finish()
}

fn find_session(id: &str, files: &[PathBuf], options: &Options) -> Result<Session> {
    let mut session = Session::of(id);
    let mut selection = Selection::new(&options.filters);
    log::read(files, |record| {
        if selection.admits(&record) {
            session.add(record);
        }
    })?;
    session.finish()
}

struct Summarised {
    report: Report,
    /// The time of a split, and its two sides.
    halves: Option<(SystemTime, [Report; 2])>,
    page: Option<Page>,
}

fn summarise(files: &[PathBuf], options: &Options) -> Result<Summarised> {
    let mut selection = Selection::new(&options.filters);
    let tally = || {
        let mut tally = Tally::new(options.presentation.targets())
            .grouped(options.by_model, options.by.as_deref());
        tally.is_partial = selection.has_conditions();
        tally
    };
    let mut whole = tally();
    let mut halves = options.split.map(|split| (split, [tally(), tally()]));
    let mut incident = options.html.as_ref().map(|_| Incident::default());
    let skipped = log::read(files, |record| {
        let record = options.presentation.token_source.filter(record);
        whole.suspects.note(&record);
        if !selection.admits(&record) {
            whole.filtered_out += 1;
            return;
        }
        if let Some((split, sides)) = &mut halves {
            let side = usize::from(record.start.0 >= selection.time_of(*split));
            sides.iter_mut().for_each(|side| side.suspects.note(&record));
            sides[1 - side].filtered_out += 1;
            sides[side].add(&record);
        }
        whole.add(&record);
        if let Some(incident) = &mut incident {
            incident.add(Arc::new(record));
        }
    })?;
    whole.skipped_lines = skipped;
    selection.warn_of_unknown_keys(options.by.as_deref());
    let halves = halves.map(|(split, sides)| {
        (selection.time_of(split), sides.map(|side| side.into_report(selection.describe())))
    });
    let Some(incident) = incident else {
        return Ok(Summarised {
            report: whole.into_report(selection.describe()),
            halves,
            page: None,
        });
    };
    let names: Vec<_> = files
        .iter()
        .map(|file| input::name(Path::new(file.file_name().unwrap_or_default())))
        .collect();
    let (report, page) = incident.conclude(
        &names.join(", "),
        Some(flags::report_command(files.iter().map(PathBuf::as_path))),
        whole,
        selection.describe(),
    );
    Ok(Summarised { report, halves, page: Some(page) })
}
