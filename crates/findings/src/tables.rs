//! A report as tables, which the terminal prints and the pages show.

use serde::Serialize;

pub use super::breakdown_tables::groups;
use super::breakdown_tables::{misses, models, replicas, tenants};
use super::brief::Brief;
use super::facts::facts;
use super::link::{Link, Rank};
use super::report::Report;
use super::spending::Spending;
use super::summary::{Percentiles, Slow, Summary};
use super::text::{columns, number, percent, printable, span, wrapped};
use record::{Ledger, Part};

/// With fewer samples, a p99 is just the largest.
const ENOUGH_FOR_P99: u64 = 100;

#[derive(Default, Serialize)]
pub struct Table {
    /// Its section of a page.
    pub id: &'static str,
    pub title: String,
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// So many of the first columns hold names, and the rest numbers.
    pub names: usize,
    /// For each row, the requests behind it, and the mean ledger that a page draws beside it.
    pub links: Vec<Option<Link>>,
    pub bars: Vec<Option<Ledger>>,
    pub note: String,
}

impl Table {
    /// Leaves out the columns that say nothing in any row.
    pub fn new(
        id: &'static str,
        title: &str,
        headings: &[&str],
        names: usize,
        rows: Vec<Vec<String>>,
    ) -> Self {
        let tells: Vec<_> = (0..headings.len())
            .map(|column| column == 0 || rows.iter().any(|row| row[column] != "-"))
            .collect();
        let kept = |row: Vec<String>| {
            row.into_iter().zip(&tells).filter(|(_, tells)| **tells).map(|(cell, _)| cell).collect()
        };
        Self {
            id,
            title: title.into(),
            headings: kept(headings.iter().map(|heading| printable(heading)).collect()),
            names: tells[..names].iter().filter(|tells| **tells).count(),
            rows: rows.into_iter().map(kept).collect(),
            ..Self::default()
        }
    }

    pub fn about<'a>(self, requests: impl Iterator<Item = &'a Brief>) -> Self {
        Self { links: requests.map(Link::request).collect(), ..self }
    }

    pub fn text(&self) -> String {
        let headings =
            Some(&self.headings).filter(|headings| !headings.is_empty() && !self.rows.is_empty());
        let rows: Vec<_> = headings.into_iter().chain(&self.rows).collect();
        (columns(&rows, self.names) + &self.note).trim_end().into()
    }
}

/// Tables with a line between them.
pub fn joined(tables: &[Table]) -> String {
    tables
        .iter()
        .map(Table::text)
        .filter(|text| !text.is_empty())
        .map(|text| text + "\n\n")
        .collect()
}

pub fn render(report: &Report, shows_intervals: bool) -> String {
    let opening: String = report.findings.iter().map(|finding| wrapped(&finding.text)).collect();
    if report.all.requests == 0 {
        return if opening.is_empty() { emptiness(report) } else { opening };
    }
    let mut text =
        format!("{}{opening}\n{}", selection(report), joined(&tables(report, shows_intervals)));
    for (model, own) in &report.models {
        text +=
            &format!("Model {}\n\n{}", printable(model), joined(&summary(own, shows_intervals)));
    }
    text.trim_start().into()
}

pub fn tables(report: &Report, shows_intervals: bool) -> Vec<Table> {
    let all = &report.all;
    let mut tables = Vec::from(summary(all, shows_intervals));
    let skipped = (report.skipped_lines > 0)
        .then(|| format!("Damaged lines skipped: {}", report.skipped_lines));
    tables[0].note = skipped.unwrap_or_default();
    tables.extend(
        report.by.as_deref().map(|key| groups("groups", key, report.is_by_label, &report.groups)),
    );
    tables.extend([
        replicas(report),
        models(report),
        tenants(report),
        misses(report),
        culprits(all),
        slow("longest", "Slowest", &all.slowest),
    ]);
    let is_listed =
        |wait: &Slow| all.slowest.iter().any(|slow| slow.request.start == wait.request.start);
    if !all.longest_waits.iter().all(is_listed) {
        tables.push(slow("slowest", "Longest waits", &all.longest_waits));
    }
    tables.retain(|table| !table.rows.is_empty() || !table.note.is_empty());
    tables
}

pub fn selection(report: &Report) -> String {
    if report.selection.is_empty() {
        String::new()
    } else {
        format!("Only {}\n\n", report.selection)
    }
}

pub fn emptiness(report: &Report) -> String {
    match report {
        Report { filtered_out: 1.., selection, .. } if selection.contains('=') => {
            format!("No request matches {selection}.")
        }
        Report { filtered_out: 1.., .. } => "No request started in that time range.".into(),
        Report { skipped_lines: 1.., .. } => "The log holds no whole record.".into(),
        _ => "The log is empty.".into(),
    }
}

fn summary(summary: &Summary, shows_intervals: bool) -> [Table; 3] {
    let (rows, links) = facts(summary)
        .into_iter()
        .map(|it| (vec![it.name.into(), it.value], Some(it.link)))
        .unzip();
    let facts =
        Table { id: "facts", title: "Summary".into(), rows, links, names: 2, ..Table::default() };
    [facts, latencies(summary, shows_intervals), ledger(&summary.spending)]
}

fn latencies(summary: &Summary, shows_intervals: bool) -> Table {
    let (mut rows, mut links) = (Vec::new(), Vec::new());
    for (name, found, link) in summary.latencies() {
        let Some(found) = found else { continue };
        rows.extend(latency(name, found, shows_intervals));
        links.push(link);
        links.resize(rows.len(), None);
    }
    let is_thin = rows.iter().flatten().any(|cell| cell.starts_with('*'));
    let thin_note =
        if is_thin { "* Fewer than 100 samples: this p99 is only the largest.\n" } else { "" };
    let headings = ["Latency, ms", "count", "mean", "p50", "p90", "p95", "p99", "max"]
        .map(String::from)
        .into();
    let note = format!("{thin_note}{}", chunk_note(summary));
    Table {
        id: "latencies",
        title: "Latency. The first four rows are of successes".into(),
        headings,
        links,
        rows,
        names: 1,
        note,
        ..Table::default()
    }
}

fn latency(name: &str, found: Percentiles, shows_intervals: bool) -> Vec<Vec<String>> {
    let cell = |(column, value)| {
        format!(
            "{}{}",
            if column == "p99" && found.count < ENOUGH_FOR_P99 { "*" } else { "" },
            number(Some(value))
        )
    };
    let mut rows = vec![
        [name.into(), found.count.to_string()]
            .into_iter()
            .chain(found.columns().map(cell))
            .collect(),
    ];
    if shows_intervals {
        let end = |end: Option<f64>| {
            end.map_or("?".into(), |ms| format!("{ms:.*}", usize::from(ms < 100.0)))
        };
        let intervals = found
            .intervals
            .columns()
            .into_iter()
            .take(5)
            .map(|[low, high]| format!("{}..{}", end(low), end(high)));
        rows.push(["  95% interval".into(), String::new()].into_iter().chain(intervals).collect());
    }
    rows
}

/// Says so where a TPOT is the time of a chunk.
fn chunk_note(summary: &Summary) -> String {
    match (summary.tpots_per_chunk(), summary.tpot_ms) {
        (per_chunk @ 1.., Some(all)) => format!(
            "TPOT is per chunk for {per_chunk} of {} sequences, whose tokens per chunk are unknown.\n",
            all.count
        ),
        _ => String::new(),
    }
}

fn ledger(spending: &Spending) -> Table {
    let ledger = spending.time_ms.unwrap_or_default();
    let mut parts: Vec<_> = ledger.each().filter(|(_, ms)| *ms > 0.0).collect();
    parts.sort_by(|a, b| b.1.total_cmp(&a.1));
    let row = |name: String, ms: f64| {
        vec![name, span(ms), span(ms / spending.requests as f64), percent(ms / ledger.total())]
    };
    let (mut rows, mut links) = (Vec::new(), Vec::new());
    for (part, ms) in parts {
        let link = Link::most(Rank::Part(part));
        rows.push(row(part.in_words().into(), ms));
        links.push(Some(link.clone()));
        for (reason, ms) in spending.queue_ms_for.iter().filter(|_| part == Part::Queue) {
            rows.push(row(format!("  of which {}", reason.in_words()), *ms));
            links.push(Some(link.clone().with("queue_for", reason.name())));
        }
    }
    let note = if spending.time_ms.is_none() {
        "Where the time went is unavailable in these records."
    } else {
        ""
    };
    Table {
        note: note.into(),
        links,
        ..Table::new(
            "causes",
            "Where the time went",
            &["Time went to", "in all", "each", "share"],
            1,
            rows,
        )
    }
}

pub fn culprits(summary: &Summary) -> Table {
    let rows = summary.culprits.iter().map(|culprit| {
        let request = &culprit.request;
        let caused = culprit.delay_caused_ms.map_or("-".into(), span);
        vec![
            request.name(),
            request.started(),
            request.tenant(),
            request.input(),
            caused,
            span(culprit.stalled_others_ms),
        ]
    });
    let headings = ["Culprits", "start", "tenant", "input", "delay caused", "stalled others"];
    Table::new("culprits", "The requests that cost others most", &headings, 3, rows.collect())
        .about(summary.culprits.iter().map(|it| &it.request))
}

pub fn slow(id: &'static str, title: &str, list: &[Slow]) -> Table {
    let row = |slow: &Slow| {
        let Slow { request, outcome, cause, .. } = slow;
        let model = request.model.as_deref().map_or("-".into(), printable);
        let names = [
            request.name(),
            request.started(),
            request.tenant(),
            model,
            outcome.name().into(),
            cause.unwrap_or("-").into(),
            request.input(),
        ];
        let tokens = slow.output_tokens.map_or("-".into(), |count| count.to_string());
        names
            .into_iter()
            .chain([Some(slow.duration_ms), slow.ttft_ms, Some(slow.lost_ms)].map(number))
            .chain([tokens])
            .collect()
    };
    let headings = [
        title, "start", "tenant", "model", "outcome", "cause", "input", "duration", "TTFT",
        "waited", "tokens",
    ];
    Table::new(
        id,
        &format!("{title}, with times in ms"),
        &headings,
        6,
        list.iter().map(row).collect(),
    )
    .about(list.iter().map(|it| &it.request))
}
