//! The tables that set tenants, models, replicas and other groups of requests side by side.

use std::collections::BTreeMap;

use super::breakdown::{Breakdown, Figures};
use super::link::{Link, Rank};
use super::report::Report;
use super::spending::{OTHER, Spending};
use super::summary::Summary;
use super::tables::Table;
use super::text::{number, percent, printable, span, thousands};

const MOST_ROWS: usize = 20;

pub fn groups(
    id: &'static str,
    key: &str,
    is_label: bool,
    groups: &BTreeMap<String, Summary>,
) -> Table {
    let headings = [
        key,
        "main cause",
        "requests",
        "failed",
        "refused",
        "gave up",
        "TTFT p50",
        "TTFT p99",
        "TPOT p50",
        "TPOT p99",
        "duration p50",
        "queue p99",
        "stalled, s",
        "stalled others, s",
        "lost, s",
        "delay caused, s",
        "met, %",
    ];
    let row = |(name, group): (&String, &Summary)| {
        let counts = [
            group.requests,
            group.failures(),
            group.refusals(),
            group.abandoned_wait_ms.map_or(0, |waits| waits.count),
        ];
        let [ttft, tpot] = [group.ttft_ms, group.tpot_ms]
            .map(|found| [found.map(|it| it.p50), found.map(|it| it.p99)]);
        let spending = &group.spending;
        let stalls = [group.stalled_ms.map(|stalled| stalled.total()), group.stalled_others_ms]
            .map(|ms| ms.filter(|_| spending.time_ms.is_none()));
        let seconds = stalls
            .into_iter()
            .chain([spending.known_wait_ms(), spending.delay_caused_ms])
            .map(|ms| Some(ms? / 1e3));
        let met = group.goodput.and_then(|goodput| Some(goodput.share? * 100.0));
        let others = [group.duration_ms.map(|it| it.p50), group.queue_ms.map(|it| it.p99)];
        let figures = ttft.into_iter().chain(tpot).chain(others).chain(seconds).chain([met]);
        [printable(name), main_cause(spending)]
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain(figures.map(number))
            .collect()
    };
    let rest = if groups.contains_key(OTHER) {
        "The row `other` holds all that have none of their own."
    } else {
        ""
    };
    let title = format!("By {}, with times in ms", printable(key));
    Table {
        note: rest.into(),
        links: groups
            .keys()
            .map(|value| (value != OTHER).then(|| Link::group(key, value, is_label)))
            .collect(),
        ..Table::new(id, &title, &headings, 2, groups.iter().map(row).collect())
    }
}

fn main_cause(spending: &Spending) -> String {
    spending.main_cause().map_or("-", |(part, _)| part.in_words()).into()
}

pub fn replicas(report: &Report) -> Table {
    let is_fleet = !report.replicas.is_empty();
    side_by_side("replicas", "Replica", "instance", &report.backdrop.instances, |name| {
        is_fleet && report.replicas.contains_key(name)
    })
}

/// Left out if the report has a fuller summary of each.
pub fn models(report: &Report) -> Table {
    let models = &report.backdrop.models;
    let is_wanted =
        models.0.len() > 1 && report.models.is_empty() && report.by.as_deref() != Some("model");
    side_by_side("models", "Model", "model", models, |_| is_wanted)
}

/// The slowest come first.
fn side_by_side(
    id: &'static str,
    heading: &str,
    key: &str,
    all: &Breakdown,
    is_shown: impl Fn(&str) -> bool,
) -> Table {
    let mut all: Vec<_> = all.0.iter().filter(|(name, _)| is_shown(name)).collect();
    let slowness = |it: &Figures| it.duration_ms.value().unwrap_or(f64::MAX);
    all.sort_by(|a, b| slowness(b.1).total_cmp(&slowness(a.1)));
    let rest = all.split_off(MOST_ROWS.min(all.len())).len();
    let row = |(name, it): &(&String, &Figures)| {
        let means = [it.ttft_ms, it.tpot_ms, it.duration_ms]
            .map(|mean| mean.value().map_or("-".into(), span));
        let counts = [it.spending.requests, it.failures].map(|count| count.to_string());
        [printable(name), main_cause(&it.spending)].into_iter().chain(counts).chain(means).collect()
    };
    let each =
        |it: &Spending| it.time_ms.map(|ledger| ledger.map(|ms| ms / it.requests as f64).rounded());
    let headings =
        [heading, "main cause", "requests", "failed", "mean TTFT", "mean TPOT", "mean duration"];
    Table {
        note: if rest > 0 {
            format!("{rest} more were faster. --by {key} lists them.")
        } else {
            String::new()
        },
        links: all
            .iter()
            .map(|(name, _)| Some(Link::most(Rank::Duration).with(key, name)))
            .collect(),
        bars: all.iter().map(|(_, it)| each(&it.spending)).collect(),
        ..Table::new(
            id,
            &format!("{heading}s side by side"),
            &headings,
            2,
            all.iter().map(row).collect(),
        )
    }
}

pub fn tenants(report: &Report) -> Table {
    let all = &report.all.spending;
    let share = |own: Option<f64>, all: Option<f64>| {
        // Requests that a filter left out may have run on the same engine.
        let all = all.filter(|ms| *ms > 0.0 && !report.is_partial);
        own.zip(all).map_or("-".into(), |(own, all)| percent(own / all))
    };
    let mut tenants: Vec<_> = report
        .tenants
        .iter()
        .filter(|_| report.tenants.len() > 1 && all.time_ms.is_some())
        .collect();
    tenants.sort_by(|a, b| b.1.caused_ms().total_cmp(&a.1.caused_ms()));
    let row = |(name, it): &(&String, &Spending)| {
        let name = if name.is_empty() { "(none)".into() } else { printable(name) };
        let shares =
            [share(it.delay_caused_ms, all.delay_caused_ms), share(it.engine_ms, all.engine_ms)];
        let times = [it.known_wait_ms(), it.delay_caused_ms].map(|ms| ms.map_or("-".into(), span));
        [name, main_cause(it), it.requests.to_string()]
            .into_iter()
            .chain(times)
            .chain(shares)
            .collect()
    };
    let headings = [
        "Tenant",
        "main cause",
        "requests",
        "lost",
        "delay caused",
        "of all delay",
        "of the engine's work",
    ];
    let rest = tenants
        .len()
        .checked_sub(MOST_ROWS)
        .filter(|rest| *rest > 0)
        .map(|rest| format!("{rest} more caused less. --by LABEL lists them."));
    tenants.truncate(MOST_ROWS);
    let link = |(name, it): &(&String, &Spending)| {
        let rank = if it.caused_ms() > it.waited_ms() { Rank::Caused } else { Rank::Lost };
        (*name != OTHER).then(|| Link::most(rank).with("tenant", name))
    };
    let rows = tenants.iter().map(row).collect();
    Table {
        links: tenants.iter().map(link).collect(),
        note: rest.unwrap_or_default(),
        ..Table::new("tenants", "Who lost time, and who caused it", &headings, 2, rows)
    }
}

pub fn misses(report: &Report) -> Table {
    let mut misses: Vec<_> = report
        .tenants
        .iter()
        .flat_map(|(name, it)| it.cache_misses.iter().map(move |miss| (name, miss)))
        .collect();
    misses.sort_by(|(_, (_, a)), (_, (_, b))| b.lost_ms.total_cmp(&a.lost_ms));
    let links = misses.iter().map(|(name, (reason, _))| {
        let link = Link::most(Rank::Missed).with("miss", reason.name());
        Some(if *name == OTHER { link } else { link.with("tenant", name) })
    });
    let links = links.collect();
    let rows = misses.into_iter().map(|(name, (reason, it))| {
        let name = if name.is_empty() { "-".into() } else { printable(name) };
        vec![
            reason.name().into(),
            name,
            it.turns.to_string(),
            thousands(it.tokens),
            span(it.lost_ms),
        ]
    });
    let headings = ["Cache misses", "tenant", "turns", "tokens", "extra prefill"];
    Table { links, ..Table::new("misses", "Prefix cache misses", &headings, 2, rows.collect()) }
}
