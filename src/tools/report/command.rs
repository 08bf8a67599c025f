//! The `report` command.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::incident::Incident;
use super::moment::{Moment, utc};
use super::presentation::Presentation;
use super::reader;
use super::selection::{Filters, Selection};
use super::story::Story;
use super::summary::Report;
use super::tally::Tally;
use super::{compare, table};
use crate::base::diagnostics::tell;
use crate::tools::input;
use crate::tools::output::{Kind, Output};

#[derive(clap::Args)]
pub struct Options {
    /// Request logs from `serve` or `bench`, plain or gzipped [default: standard input]
    files: Vec<PathBuf>,
    /// Tells the story of the request with this id
    #[arg(long, value_name = "ID", conflicts_with_all = ["compare", "split", "by", "by_model", "html"])]
    request: Option<String>,
    /// Puts this log beside the others, with the change in each figure
    #[arg(long, value_name = "OTHER")]
    compare: Option<PathBuf>,
    /// Compares the requests that started before this time with the rest
    #[arg(long, value_name = "TIME", conflicts_with = "compare")]
    split: Option<Moment>,
    /// Adds a row for each value of a label, or of model, outcome, protocol or instance
    #[arg(long, value_name = "KEY")]
    by: Option<String>,
    /// Adds a whole summary for each model
    #[arg(long)]
    by_model: bool,
    /// Also writes one self-contained page, with plots and a timeline
    #[arg(long, value_name = "FILE", conflicts_with = "compare")]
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
        return tell_story(id, files, options);
    }
    let (report, halves) = summarise(files, options)?;
    let (names, [base, other]) = match (halves, &options.compare) {
        (Some(halves), _) => (["before", "after"], halves),
        (None, Some(other)) => {
            (["base", "other"], [report, summarise(std::slice::from_ref(other), options)?.0])
        }
        (None, None) => {
            if report.all.requests == 0 && report.filtered_out > 0 {
                tell!("note: only {}", report.selection);
            }
            return options.presentation.print(&report, || table::render(&report, false));
        }
    };
    options
        .presentation
        .print(&compare::json(&base, &other)?, || compare::table(names, &base, &other))
}

fn tell_story(id: &str, files: &[PathBuf], options: &Options) -> Result<()> {
    let (mut story, mut selection) = (Story::of(id), Selection::new(&options.filters));
    for file in files {
        reader::read(file, |record| {
            // The filters choose among requests of one name. Its culprits and victims may be anyone's.
            if selection.admits(&record) || record.request_id.as_deref() != Some(id) {
                story.add(record);
            }
            Ok(())
        })?;
    }
    let story = story.finish()?;
    options.presentation.print(&story, || story.tell())
}

/// The whole, and its two sides of a split.
fn summarise(files: &[PathBuf], options: &Options) -> Result<(Report, Option<[Report; 2]>)> {
    let tally = || {
        Tally::new(options.presentation.targets()).grouped(options.by_model, options.by.as_deref())
    };
    let (mut whole, mut selection) = (tally(), Selection::new(&options.filters));
    let mut halves = options.split.map(|split| (split, [tally(), tally()]));
    let page = |path| Output::new(path, Kind::Page, files.iter().map(PathBuf::as_path));
    let page = options.html.as_deref().map(page).transpose()?;
    let mut incident = page.map(|page| (page, Incident::default()));
    for file in files {
        whole.skipped_lines += reader::read(file, |record| {
            let record = options.presentation.token_source.filter(record);
            whole.suspects.note(&record);
            if !selection.admits(&record) {
                whole.filtered_out += 1;
                return Ok(());
            }
            if let Some((split, sides)) = &mut halves {
                let side = usize::from(record.start.0 >= selection.time_of(*split));
                sides.iter_mut().for_each(|side| side.suspects.note(&record));
                sides[1 - side].filtered_out += 1;
                sides[side].add(&record)?;
            }
            incident.as_mut().map(|(_, incident)| incident.add(&record)).transpose()?;
            whole.add(&record)
        })?;
    }
    selection.warn_of_unknown_keys(options.by.as_deref());
    let halves = halves.map(|(split, sides)| {
        let words = [
            selection.describe(),
            format!("either side of {} (UTC)", utc(selection.time_of(split))),
        ];
        sides.map(|side| side.into_report(words.join(", ").trim_start_matches(", ").into()))
    });
    let name = |file: &PathBuf| input::name(Path::new(file.file_name().unwrap_or_default()));
    let report = match incident {
        Some((page, incident)) => {
            let title = files.iter().map(name).collect::<Vec<_>>().join(", ");
            let (report, written) = incident.write(&page, &title, whole, selection.describe());
            written.map(|()| report)?
        }
        None => whole.into_report(selection.describe()),
    };
    Ok((report, halves))
}
