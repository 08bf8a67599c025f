//! Two runs side by side.

use anyhow::Result;
use serde_json::{Map, Value, json};

use findings::tables::{Table, emptiness, joined, selection};
use findings::text::{number, printable, wrapped};
use findings::{Finding, Interval, Link, Report, Summary};
use record::Outcome;

pub struct Comparison<'a> {
    /// They head the two columns.
    pub names: [&'static str; 2],
    pub reports: [&'a Report; 2],
    /// A sentence that says what the two are.
    pub about: String,
    /// For each side whose requests the page holds, the link that chooses them.
    pub shown: [Option<Link>; 2],
}

impl Comparison<'_> {
    /// Both reports, and a tree of the same shape with the change in every number that both have.
    pub fn json(&self) -> Result<Value> {
        let [base, other] = self.reports;
        let speed = base.speed_changes(other);
        let (base, other) = (serde_json::to_value(base)?, serde_json::to_value(other)?);
        Ok(
            json!({"v": base["v"], "change": changes(&base, &other), "speed": speed, "base": base, "other": other}),
        )
    }

    pub fn text(&self) -> String {
        let opening: String = self.sentences().iter().map(|sentence| wrapped(sentence)).collect();
        format!("{}{opening}\n{}", selection(self.reports[0]), joined(&self.tables()))
    }

    pub fn for_page(&self) -> Value {
        let side = |side: usize| {
            let report = self.reports[side];
            let on_side = |finding: &Finding| {
                let link = finding.link.clone().zip(self.shown[side].as_ref());
                finding.clone().linked(link.map(|(link, side)| side.clone().within(&link)))
            };
            let findings =
                Finding::for_page(&report.findings.iter().map(on_side).collect::<Vec<_>>());
            json!({"name": self.names[side], "findings": findings, "time_ms": report.all.spending.time_ms, "requests": report.all.requests})
        };
        json!({"sentences": self.sentences(), "sides": [side(0), side(1)], "tables": self.tables()})
    }

    /// How much of the change is the engine's speed, and how much the traffic.
    fn sentences(&self) -> Vec<String> {
        let empty =
            self.names.iter().zip(self.reports).filter(|(_, report)| report.all.requests == 0);
        let empty = empty.map(|(name, report)| format!("{name}: {}", emptiness(report)));
        let changes = self.reports[0].speed_changes(self.reports[1]);
        let unknown = "Whether the engine's speed changed is unavailable: that needs its costs on both sides.";
        let speeds = changes.iter().map(|(model, change)| change.in_words(model));
        [self.about.clone()]
            .into_iter()
            .chain(empty)
            .chain(speeds)
            .chain(changes.is_empty().then(|| unknown.into()))
            .collect()
    }

    fn tables(&self) -> Vec<Table> {
        let [base, other] = self.reports;
        // A row leads to the requests of the second side, which a page always holds.
        let whole = side_by_side("", self.names, [&base.all, &other.all], self.shown[1].as_ref());
        let mut tables = vec![whole];
        let key = base.by.as_deref().unwrap_or_default();
        let none = Summary::default();
        for (title, base, other) in
            [("Model", &base.models, &other.models), (key, &base.groups, &other.groups)]
        {
            for value in base.keys().chain(other.keys()).collect::<std::collections::BTreeSet<_>>()
            {
                let both = [base, other].map(|groups| groups.get(value).unwrap_or(&none));
                let title = format!("{title} {}", printable(value));
                tables.push(side_by_side(&title, self.names, both, None));
            }
        }
        tables
    }
}

fn changes(base: &Value, other: &Value) -> Option<Value> {
    if let (Some(base), Some(other)) = (base.as_f64(), other.as_f64()) {
        return Some(json!({"absolute": other - base, "relative": relative(base, other)}));
    }
    let members = base.as_object()?.iter().filter(|(key, _)| *key != "v");
    let change = |(key, value): (&String, &Value)| {
        let mut change = changes(value, &other[key]).filter(|_| key != "intervals")?;
        let interval =
            |figures: &Value| serde_json::from_value(figures["intervals"][key].clone()).ok();
        let [base, other] =
            [base, other].map(|figures| figures[key].as_f64().zip(interval(figures)));
        if let Some((base, other)) = base.zip(other) {
            change["within_noise"] = is_noise(base, other).into();
        }
        Some((key.clone(), change))
    };
    let changed: Map<_, _> = members.filter_map(change).collect();
    Some(changed.into())
}

/// For two figures with their intervals. `None` if that rests on an end that too few samples leave open.
fn is_noise(base: (f64, Interval), other: (f64, Interval)) -> Option<bool> {
    let at_least = |(value, ends): (f64, Interval)| ends.map(|end| end.or(Some(value)));
    let surely = overlap(at_least(base), at_least(other));
    (surely == overlap(base.1, other.1)).then_some(surely)
}

/// An end that cannot be told might be anywhere.
fn overlap(base: Interval, other: Interval) -> bool {
    let is_below = |[_, high]: Interval, [low, _]: Interval| {
        high.zip(low).is_some_and(|(high, low)| high < low)
    };
    !is_below(base, other) && !is_below(other, base)
}

fn relative(base: f64, other: f64) -> Option<f64> {
    (base != 0.0).then(|| other / base - 1.0)
}

struct Figure {
    name: String,
    is_count: bool,
    value: Option<f64>,
    interval: Option<Interval>,
    link: Option<Link>,
}

/// Its rows lead to requests only `within` a link.
fn side_by_side(
    title: &str,
    names: [&str; 2],
    [base, other]: [&Summary; 2],
    within: Option<&Link>,
) -> Table {
    let (mut rows, mut links) = (Vec::new(), Vec::new());
    for (Figure { name, is_count, value: base, interval, link }, other) in
        figures(base).into_iter().zip(figures(other))
    {
        let both = base.zip(interval).zip(other.value.zip(other.interval));
        let remark = match both.map(|(base, other)| is_noise(base, other)) {
            Some(Some(true)) => "within noise",
            Some(None) => "too few samples",
            _ => "",
        };
        let other = other.value;
        if base.or(other).is_none() || (is_count && (base, other) == (Some(0.0), Some(0.0))) {
            continue;
        }
        let digits = if is_count { 0 } else { 2 };
        let show =
            |value: Option<f64>| value.map_or(number(None), |value| format!("{value:.digits$}"));
        let both = base.zip(other);
        let change = both.map(|(base, other)| format!("{:+.digits$}", other - base));
        let percent = both
            .and_then(|(base, other)| relative(base, other))
            .map(|share| format!("{:+.1}%", share * 100.0));
        rows.push(vec![
            name,
            show(base),
            show(other),
            change.unwrap_or_default(),
            percent.unwrap_or_default(),
            remark.into(),
        ]);
        links.push(link.zip(within).map(|(link, side)| link.within(side)));
    }
    let headings = [title, names[0], names[1], "change", "", ""];
    let title = if title.is_empty() { "Side by side" } else { title };
    Table { links, ..Table::new("both", title, &headings, 1, rows) }
}

/// Every summary gives the same list.
fn figures(summary: &Summary) -> Vec<Figure> {
    let measure = |name: &str, value| Figure {
        name: name.into(),
        is_count: false,
        value,
        interval: None,
        link: None,
    };
    let count = |name: &str, count: Option<u64>| Figure {
        is_count: true,
        ..measure(name, count.map(|count| count as f64))
    };
    let mut figures = vec![count("Requests", Some(summary.requests))];
    for outcome in Outcome::ALL {
        let requests = *summary.outcomes.get(&outcome).unwrap_or(&0);
        figures.push(count(&format!("  {}", outcome.name()), Some(requests)));
    }
    figures.extend([
        count("Unmeasured", Some(summary.unmeasured.values().sum())),
        count("Withheld", Some(summary.withheld.values().flat_map(|doubts| doubts.values()).sum())),
        count("TPOTs that are per chunk", Some(summary.tpots_per_chunk())),
        measure("Tokens per chunk", summary.tokens_per_chunk),
        count("Input tokens", summary.input_tokens),
        count("Prompts not counted", Some(summary.uncounted_inputs)),
        count("Output tokens", summary.output_tokens),
        measure("Time, s", summary.seconds),
        measure("Arrivals/s", summary.arrivals_per_second),
        measure("Successes/s", summary.successes_per_second),
        measure("Input tokens/s", summary.input_tokens_per_second),
        measure("Output tokens/s", summary.output_tokens_per_second),
        measure("Goodput/s", summary.goodput.and_then(|goodput| goodput.per_second)),
        measure("Targets met, %", summary.goodput.and_then(|goodput| Some(goodput.share? * 100.0))),
        measure("Cached input, %", summary.cached_input_share.map(|share| share * 100.0)),
        count("Gave up waiting", Some(summary.abandoned_wait_ms.map_or(0, |waits| waits.count))),
    ]);
    for (cause, ms) in summary.stalled_ms.unwrap_or_default().each() {
        figures.push(count(
            &format!("Stalled: {}, ms", cause.as_wait()),
            summary.stalled_ms.map(|_| ms as u64),
        ));
    }
    for (part, ms) in summary.spending.time_ms.unwrap_or_default().each() {
        let mean = summary.spending.time_ms.map(|_| ms / summary.requests as f64);
        figures.push(count(
            &format!("Mean {}, ms", part.in_words()),
            mean.map(|ms| ms.round() as u64),
        ));
    }
    figures.push(count(
        "Extra prefill of cache misses, ms",
        Some(summary.spending.missed_ms() as u64),
    ));
    for (name, found, link) in summary.latencies() {
        let known = found.unwrap_or_default();
        for ((column, value), interval) in
            known.columns().into_iter().zip(known.intervals.columns())
        {
            let interval = found.filter(|_| column != "max").map(|_| interval);
            figures.push(Figure {
                interval,
                link: link.clone(),
                ..measure(&format!("{name} {column}, ms"), found.map(|_| value))
            });
        }
    }
    figures
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_interval_does_not_dismiss_a_large_change() {
        let open = (1131.0, [Some(954.0), None]);
        assert_eq!(is_noise(open, (3077.0, [Some(2500.0), None])), None);
        assert_eq!(is_noise(open, (1200.0, [Some(1000.0), None])), Some(true));
        assert_eq!(is_noise(open, (500.0, [Some(400.0), Some(600.0)])), Some(false));
    }
}
