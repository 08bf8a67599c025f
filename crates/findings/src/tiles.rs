//! The large figures at the top of a page.

use serde::Serialize;

use super::headline::{slowdown, top_tenant};
use super::report::Report;
use super::summary::Percentiles;
use super::text::{percent, printable, span};
use record::Part;

#[derive(Serialize)]
pub struct Tile {
    pub title: &'static str,
    pub value: String,
    pub note: String,
    pub is_bad: bool,
}

impl Tile {
    pub const MAIN_CAUSE: &str = "Main cause of waiting";

    pub fn new(title: &'static str, value: impl Into<String>, note: impl Into<String>) -> Self {
        Self { title, value: value.into(), note: note.into(), is_bad: false }
    }
}

/// `cause` replaces the main cause of waiting, for what the records of ended requests cannot show.
pub fn tiles(report: &Report, cause: Option<Tile>) -> Vec<Tile> {
    let all = &report.all;
    let failed = all.failures();
    let refused = all.refusals();
    let requests = all.requests;
    let share = if requests > 0 {
        percent((failed + refused) as f64 / requests as f64)
    } else {
        "–".into()
    };
    let errors =
        Tile::new("Errors", share, format!("{failed} failed and {refused} refused, of {requests}"));
    let latency = |title, found: Option<Percentiles>, more: String| {
        let few = if found.is_some_and(|it| it.count < 100) { ", few samples" } else { "" };
        let median = found.map_or("no samples".into(), |it| format!("p50 {}{few}", span(it.p50)));
        Tile::new(title, found.map_or("–".into(), |it| span(it.p99)), median + &more)
    };
    let gave_up = all.abandoned_wait_ms.map(|waits| format!("; {} gave up first", waits.count));
    let per_chunk = (all.tpots_per_chunk() > 0).then(|| "; some are per chunk".into());
    let fullness = match report.engine_saturation.or(report.engine_fullness) {
        Some(share) => Tile {
            is_bad: share > 0.8,
            ..Tile::new("Engine full", percent(share), "near 100%, more traffic queues")
        },
        None => Tile::new("Engine full", "–", "its costs are not known"),
    };
    vec![
        Tile { is_bad: 20 * (failed + refused) > requests, ..errors },
        latency("First token, p99", all.ttft_ms, gave_up.unwrap_or_default()),
        latency("Time per token, p99", all.tpot_ms, per_chunk.unwrap_or_default()),
        cause.unwrap_or_else(|| main_cause(report)),
        top_culprit(report),
        fullness,
    ]
}

fn main_cause(report: &Report) -> Tile {
    let title = Tile::MAIN_CAUSE;
    let spending = &report.all.spending;
    let Some(ledger) = spending.time_ms.filter(|ledger| ledger.total() > 0.0) else {
        return Tile::new(title, "unavailable", "no record has a ledger");
    };
    let unknown = ledger[Part::Unknown];
    let (name, ms) = match spending
        .main_wait()
        .filter(|(_, ms)| *ms > unknown && slowdown(spending).is_some())
    {
        Some((part, ms)) => (part.in_words(), ms),
        None if unknown > 0.1 * ledger.total() => ("unknown", unknown),
        None => return Tile::new(title, "none", "requests hardly waited"),
    };
    Tile::new(title, name, format!("{} of all time", percent(ms / ledger.total())))
}

/// Tenants are ranked by all their requests together. Without tenants, requests are.
fn top_culprit(report: &Report) -> Tile {
    let title = "Top culprit";
    match (
        top_tenant(&report.backdrop.tenants).filter(|_| !report.is_partial),
        report.all.culprits.first(),
    ) {
        (Some((name, own, share)), _) => Tile::new(
            title,
            printable(name),
            format!("caused {} of delay, {} of all", span(own.caused_ms()), percent(share)),
        ),
        (None, Some(culprit)) => {
            let ms = culprit.delay_caused_ms.unwrap_or(culprit.stalled_others_ms);
            Tile::new(
                title,
                culprit.request.name(),
                format!("{}: cost others {}", culprit.request.about(), span(ms)),
            )
        }
        (None, None) => Tile::new(
            title,
            if report.all.stalled_ms.is_some() { "none" } else { "unavailable" },
            "",
        ),
    }
}
