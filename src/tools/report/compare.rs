//! Two runs side by side.

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::summary::{Report, Summary};
use super::table::{columns, emptiness, number, printable};
use crate::record::Outcome;

/// Both reports, and a tree of the same shape with the change in every number that both have.
pub fn json(base: &Report, other: &Report) -> Result<Value> {
    let (base, other) = (serde_json::to_value(base)?, serde_json::to_value(other)?);
    Ok(json!({"v": base["v"], "change": changes(&base, &other), "base": base, "other": other}))
}

fn changes(base: &Value, other: &Value) -> Option<Value> {
    if let (Some(base), Some(other)) = (base.as_f64(), other.as_f64()) {
        return Some(json!({"absolute": other - base, "relative": relative(base, other)}));
    }
    let members = base.as_object()?.iter().filter(|(key, _)| *key != "v");
    let changed: Map<_, _> = members
        .filter_map(|(key, value)| Some((key.clone(), changes(value, &other[key])?)))
        .collect();
    Some(changed.into())
}

fn relative(base: f64, other: f64) -> Option<f64> {
    (base != 0.0).then(|| other / base - 1.0)
}

pub fn table(base: &Report, other: &Report) -> String {
    let mut text = String::new();
    for (name, report) in
        [("base", base), ("other", other)].iter().filter(|(_, r)| r.all.requests == 0)
    {
        text += &format!("{name}: {}\n", emptiness(report));
    }
    text += &side_by_side(&base.all, &other.all);
    let (models, none) = (base.models.keys().chain(other.models.keys()), Summary::default());
    for model in models.collect::<std::collections::BTreeSet<_>>() {
        let [base, other] = [base, other].map(|report| report.models.get(model).unwrap_or(&none));
        text += &format!("\nModel {}\n\n{}", printable(model), side_by_side(base, other));
    }
    text
}

fn side_by_side(base: &Summary, other: &Summary) -> String {
    let mut rows = vec![["", "base", "other", "change", ""].map(String::from)];
    for ((name, is_count, base), (_, _, other)) in figures(base).into_iter().zip(figures(other)) {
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
        rows.push([
            name,
            show(base),
            show(other),
            change.unwrap_or_default(),
            percent.unwrap_or_default(),
        ]);
    }
    columns(&rows, 1)
}

/// Each figure's name, whether it is a count, and its value. Every summary gives the same list.
fn figures(summary: &Summary) -> Vec<(String, bool, Option<f64>)> {
    let count =
        |name: &str, count: Option<u64>| (name.to_owned(), true, count.map(|count| count as f64));
    let measure = |name: &str, value| (name.to_owned(), false, value);
    let mut figures = vec![count("Requests", Some(summary.requests))];
    for outcome in Outcome::ALL {
        figures.push(count(
            &format!("  {}", outcome.name()),
            Some(*summary.outcomes.get(&outcome).unwrap_or(&0)),
        ));
    }
    figures.extend([
        count("Unmeasured", Some(summary.unmeasured.values().sum())),
        count("Withheld", Some(summary.withheld.values().flat_map(|doubts| doubts.values()).sum())),
        count("TPOTs that are per chunk", Some(summary.tpots_per_chunk())),
        measure("Tokens per chunk", summary.tokens_per_chunk),
        count("Input tokens", summary.input_tokens),
        count("Output tokens", summary.output_tokens),
        measure("Time, s", summary.seconds),
        measure("Arrivals/s", summary.arrivals_per_second),
        measure("Successes/s", summary.successes_per_second),
        measure("Input tokens/s", summary.input_tokens_per_second),
        measure("Output tokens/s", summary.output_tokens_per_second),
        measure("Goodput/s", summary.goodput.and_then(|goodput| goodput.per_second)),
        measure("Targets met, %", summary.goodput.and_then(|goodput| Some(goodput.share? * 100.0))),
    ]);
    for (name, found) in summary.latencies() {
        for (column, value) in found.unwrap_or_default().columns() {
            figures.push(measure(&format!("{name} {column}, ms"), found.map(|_| value)));
        }
    }
    figures
}
