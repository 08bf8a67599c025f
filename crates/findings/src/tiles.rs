//! The large figures at the top of a page.

use serde::Serialize;

use super::errors::main_tenant;
use super::headline::{has_unknown_culprits, slowdown, top_tenant, worst_time};
use super::link::{Link, Rank, YES};
use super::report::Report;
use super::spending::Spending;
use super::summary::Percentiles;
use super::text::{percent, printable, span, thousands};
use record::{Outcome, Part};

#[derive(Serialize)]
pub struct Tile {
    pub title: &'static str,
    pub value: String,
    pub note: String,
    pub is_bad: bool,
    pub link: Option<Link>,
}

impl Tile {
    pub const MAIN_CAUSE: &str = "Main cause of lost time";

    pub fn new(title: &'static str, value: impl Into<String>, note: impl Into<String>) -> Self {
        Self { title, value: value.into(), note: note.into(), is_bad: false, link: None }
    }

    pub fn linked(self, link: impl Into<Option<Link>>) -> Self {
        Self { link: link.into(), ..self }
    }
}

/// The throughput is over so many `seconds`. `cause` replaces the main cause, for what ended requests cannot show.
pub fn tiles(report: &Report, seconds: Option<f64>, cause: Option<Tile>) -> Vec<Tile> {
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
    let worst = if failed >= refused {
        Link::to("failed", YES)
    } else {
        Link::to("outcome", Outcome::Rejected.name())
    };
    let errors = errors.linked((failed + refused > 0).then_some(worst));
    let latency = |title, rank, found: Option<Percentiles>, more: String| {
        let few = if found.is_some_and(|it| it.count < 100) { ", few samples" } else { "" };
        let median = found.map_or("no samples".into(), |it| format!("p50 {}{few}", span(it.p50)));
        Tile::new(title, found.map_or("–".into(), |it| span(it.p99)), median + &more)
            .linked(found.map(|_| Link::most(rank)))
    };
    let gave_up = all.abandoned_wait_ms.map(|waits| format!("; {} gave up first", waits.count));
    let per_chunk = (all.tpots_per_chunk() > 0).then(|| "; some are per chunk".into());
    let fullness = match report.engine_saturation.or(report.engine_fullness) {
        Some(share) => Tile {
            is_bad: share > 0.8,
            ..Tile::new("Saturation", percent(share), "near 100%, more traffic queues")
                .linked(Link::most(Rank::Work))
        },
        None => Tile::new("Saturation", "–", "the engine's costs are not known"),
    };
    vec![
        Tile { is_bad: 20 * (failed + refused) > requests, ..errors },
        latency("TTFT, p99", Rank::Ttft, all.ttft_ms, gave_up.unwrap_or_default()),
        latency("TPOT, p99", Rank::Tpot, all.tpot_ms, per_chunk.unwrap_or_default()),
        throughput(report, seconds),
        cause.unwrap_or_else(|| main_cause(report)),
        most_affected(report),
        top_culprit(report),
        fullness,
    ]
}

fn throughput(report: &Report, seconds: Option<f64>) -> Tile {
    let rate =
        |count: u64| seconds.filter(|seconds| *seconds > 0.0).map(|seconds| count as f64 / seconds);
    let tokens = report.all.output_tokens.and_then(rate);
    let value =
        tokens.map_or("–".into(), |rate| format!("{} tokens/s", thousands(rate.round() as u64)));
    let successes = rate(report.all.outcomes.get(&Outcome::Ok).copied().unwrap_or(0));
    let note = successes.map(|rate| format!("of output; {rate:.2} successes/s"));
    Tile::new("Throughput", value, note.unwrap_or_default())
        .linked(tokens.map(|_| Link::most(Rank::Output)))
}

/// The tenant that had most failures. Otherwise the tenant, replica or model whose requests lost most time together.
fn most_affected(report: &Report) -> Tile {
    let (title, backdrop) = ("Most affected", &report.backdrop);
    let failures = &backdrop.failures;
    if let Some((name, share)) =
        main_tenant(failures, report).filter(|_| failures.is_notable(report.all.requests))
    {
        let note = format!("this tenant had {} of the failures", percent(share));
        return Tile::new(title, printable(name), note)
            .linked(Link::to("failed", YES).with("tenant", name));
    }
    if slowdown(&report.all.spending).is_none() && worst_time(report).is_none() {
        return Tile::new(
            title,
            if report.all.spending.time_ms.is_some() { "none" } else { "unavailable" },
            "",
        );
    }
    let tenants = backdrop.tenants.ranked(Spending::waited_ms);
    let [replicas, models] = [&backdrop.instances, &backdrop.models]
        .map(|it| it.0.iter().map(|(name, it)| (&**name, &it.spending)).collect::<Vec<_>>());
    let kinds = [
        ("tenant", "tenant", tenants),
        ("replica", "instance", replicas),
        ("model", "model", models),
    ];
    let worst = kinds.into_iter().filter(|(.., all)| all.len() > 1).find_map(|(kind, key, all)| {
        Some((
            kind,
            key,
            all.into_iter().max_by(|a, b| a.1.waited_ms().total_cmp(&b.1.waited_ms()))?,
        ))
    });
    let each = |it: &Spending| span(it.waited_ms() / it.requests as f64);
    match worst {
        Some((kind, key, (name, own))) => Tile::new(
            title,
            printable(name),
            format!("this {kind}'s requests lost {} each", each(own)),
        )
        .linked(Link::most(Rank::Lost).with(key, name)),
        None => Tile::new(
            title,
            "all requests",
            format!("they lost {} each", each(&report.all.spending)),
        )
        .linked(Link::most(Rank::Lost)),
    }
}

fn main_cause(report: &Report) -> Tile {
    let title = Tile::MAIN_CAUSE;
    let worst = worst_time(report).filter(|_| slowdown(&report.all.spending).is_none());
    let spending =
        &worst.as_ref().map_or_else(|| report.all.spending.clone(), |it| it.tenants.total());
    let Some(ledger) = spending.time_ms.filter(|ledger| ledger.total() > 0.0) else {
        return Tile::new(title, "unavailable", "no record has a ledger");
    };
    let is_notable = |(part, ms): &(Part, f64)| match part {
        Part::Unknown => *ms > 0.1 * ledger.total(),
        _ => slowdown(spending).is_some(),
    };
    match spending.main_cause().filter(is_notable) {
        Some((part, ms)) => {
            let when = if worst.is_some() { " in the worst period" } else { "" };
            let link = worst
                .iter()
                .fold(Link::most(Rank::Part(part)), |link, it| link.started(it.span.clone()));
            Tile::new(
                title,
                part.in_words(),
                format!("{} of all time{when}", percent(ms / ledger.total())),
            )
            .linked(link)
        }
        None => Tile::new(title, "none", "requests hardly waited"),
    }
}

/// Tenants are ranked by all their requests together. Without tenants, requests are.
fn top_culprit(report: &Report) -> Tile {
    let (title, all) = ("Top culprit", &report.all.spending);
    if has_unknown_culprits(report) && slowdown(all).is_some() {
        return Tile::new(title, "unknown", "most of the delay has no known culprit");
    }
    match (
        top_tenant(&report.backdrop.tenants).filter(|_| !report.is_partial),
        report.all.culprits.first(),
    ) {
        (Some((name, own, share)), _) => Tile::new(
            title,
            printable(name),
            format!("caused {} of delay, {} of all", span(own.caused_ms()), percent(share)),
        )
        .linked(Link::most(Rank::Caused).with("tenant", name)),
        (None, Some(culprit)) => {
            let ms = culprit.delay_caused_ms.unwrap_or(culprit.stalled_others_ms);
            Tile::new(
                title,
                culprit.request.name(),
                format!("{}: cost others {}", culprit.request.about(), span(ms)),
            )
            .linked(Link::request(&culprit.request))
        }
        (None, None) => Tile::new(
            title,
            if report.all.stalled_ms.is_some() { "none" } else { "unavailable" },
            "",
        ),
    }
}
