//! The opening sentences on requests that failed, were refused or gave up: how many, when, and whose they were.

use std::collections::BTreeMap;

use super::breakdown::{Breakdown, Mishaps};
use super::link::{Link, YES};
use super::remedies;
use super::report::{Finding, Report, Topic};
use super::text::{counted, moment, percent, printable, span};
use record::Outcome;

/// The findings, and then their remedies.
pub fn errors(report: &Report) -> (Vec<Finding>, Vec<Finding>) {
    let (all, backdrop) = (&report.all, &report.backdrop);
    let commonest = |is_meant: fn(Outcome) -> bool| {
        backdrop
            .commonest_error(is_meant)
            .map(|words| format!(" The commonest error: {}.", printable(words)))
    };
    let after = all.abandoned_wait_ms.map(|waits| span(waits.p50)).unwrap_or_default();
    let gave_up = format!("gave up before a first token, after {after} at the median");
    let kinds = [
        (
            &backdrop.failures,
            "failed",
            commonest(Outcome::is_failure),
            Link::to("failed", YES),
            Some(remedies::FAILURES),
        ),
        (
            &backdrop.refusals,
            "were refused",
            commonest(|outcome| outcome == Outcome::Rejected),
            Link::to("outcome", Outcome::Rejected.name()),
            Some(remedies::REFUSALS),
        ),
        (&backdrop.abandoned, &gave_up, None, Link::to("gave_up", YES), None),
    ];
    let (mut said, mut remedies) = (Vec::new(), Vec::new());
    for (mishaps, what, error, link, remedy) in kinds {
        let count = mishaps.count;
        if !mishaps.is_notable(all.requests) {
            continue;
        }
        let (error, requests) = (error.unwrap_or_default(), all.requests);
        let text = format!(
            "{count} of {requests} requests {what}.{error}{}{}",
            when(mishaps, all.seconds.unwrap_or(0.0)),
            whose(mishaps, report)
        );
        said.push(Finding::new(Topic::Errors, text).linked(link.clone()));
        let remedy = remedy.filter(|_| 20 * count > requests);
        remedies.extend(remedy.map(|it| Finding::new(Topic::Remedy, it.to_string()).linked(link)));
    }
    (said, remedies)
}

fn when(mishaps: &Mishaps, all_seconds: f64) -> String {
    let Some(spell) = mishaps.spell() else { return String::new() };
    let seconds = (spell.to_ms - spell.from_ms) / 1000;
    if seconds > 10 && seconds as f64 > 0.8 * all_seconds {
        return " They were spread over the whole time.".into();
    }
    let who = match spell.count {
        _ if mishaps.count == 1 => "It".into(),
        count if count == mishaps.count => "They".into(),
        count => format!("{count} of them"),
    };
    let seconds = counted(seconds, "second");
    format!(" {who} ended within {seconds} from {}.", moment(spell.from_ms as f64))
}

/// The name that had over half of them, with its share, if that is far more than its share of all requests.
fn main_owner<'a>(
    mishaps: &Mishaps,
    counts: &'a BTreeMap<String, u64>,
    share_of_requests: impl Fn(&str) -> f64,
) -> Option<(&'a str, f64)> {
    let (name, count) = counts.iter().find(|(_, count)| 2 * **count > mishaps.count)?;
    let share = *count as f64 / mishaps.count as f64;
    (share > 2.0 * share_of_requests(name)).then_some((name, share))
}

/// Whom to tell matters however large the tenant is, so one that had nearly all of them is always named.
pub fn main_tenant<'a>(mishaps: &'a Mishaps, report: &Report) -> Option<(&'a str, f64)> {
    let requests = |name: &str| report.tenants.get(name).map_or(0, |it| it.requests);
    main_owner(mishaps, &mishaps.tenants, |name| {
        (requests(name) as f64 / report.all.requests as f64).min(0.4)
    })
}

fn whose(mishaps: &Mishaps, report: &Report) -> String {
    let among = |counts, all: &Breakdown| {
        let requests = |name: &str| all.0.get(name).map_or(0, |it| it.spending.requests);
        // Where there are only two, each has about half of the requests.
        main_owner(mishaps, counts, |name| {
            0.75 * requests(name) as f64 / report.all.requests as f64
        })
    };
    let owners = [
        ("Tenant", main_tenant(mishaps, report)),
        ("Model", among(&mishaps.models, &report.backdrop.models)),
        ("Replica", among(&mishaps.instances, &report.backdrop.instances)),
    ];
    let sentence = |(kind, owner): (&str, Option<(&str, f64)>)| {
        owner.map(|(name, share)| {
            format!(" {kind} {} had {} of them.", printable(name), percent(share))
        })
    };
    owners.into_iter().filter_map(sentence).collect()
}
