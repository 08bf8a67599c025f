//! A summary as text, for a terminal or for pasting.

use super::summary::{Percentiles, Report, Slow, Summary, TokenComparison};
use super::text::{columns, number, printable, span};

/// With fewer samples, a p99 is just the largest.
const ENOUGH_FOR_P99: u64 = 100;

pub fn render(report: &Report, shows_intervals: bool) -> String {
    if report.all.requests == 0 {
        return emptiness(report);
    }
    let summary = |summary| self::summary(summary, shows_intervals);
    let mut text =
        selection(report) + &summary(&report.all) + &groups(report) + &culprits(&report.all);
    text += &slow("Slowest", &report.all.slowest);
    let is_listed = |wait: &Slow| {
        report.all.slowest.iter().any(|slow| slow.request.start == wait.request.start)
    };
    if !report.all.longest_waits.iter().all(is_listed) {
        text += &slow("Longest waits", &report.all.longest_waits);
    }
    for (model, own) in &report.models {
        text += &format!("\nModel {}\n\n{}", printable(model), summary(own));
    }
    if report.skipped_lines > 0 {
        text += &format!("\nDamaged lines skipped: {}\n", report.skipped_lines);
    }
    text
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

fn summary(summary: &Summary, shows_intervals: bool) -> String {
    let rate =
        |value: Option<f64>| value.map_or("unavailable".into(), |value| format!("{value:.2}/s"));
    let tokens = |count: Option<u64>, per_second| {
        count.map_or("unavailable".into(), |n| format!("{n}, {}", rate(per_second)))
    };
    let outcomes = counts(summary.outcomes.iter().map(|(outcome, count)| (outcome.name(), count)));
    let sources = counts(
        summary.output_tokens_by_source.iter().map(|(source, count)| (source.name(), count)),
    );
    let mut lines = vec![
        ["Requests".into(), format!("{}{outcomes}", summary.requests)],
        [
            "Time".into(),
            format!(
                "{} s from {}",
                number(summary.seconds),
                summary.start.as_deref().unwrap_or_default()
            ),
        ],
        ["Arrivals".into(), rate(summary.arrivals_per_second)],
        ["Successes".into(), rate(summary.successes_per_second)],
        ["Input tokens".into(), tokens(summary.input_tokens, summary.input_tokens_per_second)],
        [
            "Output tokens".into(),
            tokens(summary.output_tokens, summary.output_tokens_per_second) + &sources,
        ],
    ];
    lines.retain(|[_, value]| value != "unavailable");
    lines.extend(
        comparison(summary.token_comparison).map(|text| ["Server vs tokenizer".into(), text]),
    );
    lines.extend(
        summary
            .cached_input_share
            .map(|share| ["Cached input".into(), format!("{:.1}%", share * 100.0)]),
    );
    if let Some(waits) = summary.abandoned_wait_ms {
        let note = format!(
            "{} of {} gave up before a first token, and are in no TTFT",
            waits.count, summary.requests
        );
        lines.push(["Abandoned".into(), note]);
    }
    lines.push(["Stalled".into(), stalled(summary)]);
    if let Some(goodput) = summary.goodput {
        let (met, judged, share) = (
            goodput.met,
            goodput.met + goodput.missed,
            number(goodput.share.map(|share| share * 100.0)),
        );
        let others = match goodput.not_counted {
            0 => String::new(),
            count => format!(", {count} not counted"),
        };
        lines.push([
            "Goodput".into(),
            format!(
                "{}; {met} of {judged} met the targets ({share}%){others}",
                rate(goodput.per_second)
            ),
        ]);
    }
    if !summary.unmeasured.is_empty() {
        let reasons =
            counts(summary.unmeasured.iter().map(|(reason, count)| (reason.name(), count)));
        lines.push([
            "Unmeasured".into(),
            format!("{}{reasons}", summary.unmeasured.values().sum::<u64>()),
        ]);
    }
    for (figure, doubts) in &summary.withheld {
        for (doubt, count) in doubts {
            let (figure, reason, remedy) = (figure.name(), doubt.name(), doubt.remedy());
            lines.push(["Withheld".into(), format!("{count} {figure} ({reason}): {remedy}")]);
        }
    }
    if let Some(tokens) = summary.tokens_per_chunk {
        lines.push(["Tokens per chunk".into(), number(Some(tokens))]);
    }

    let mut rows = Vec::new();
    for (title, figures) in
        [("Successes, ms", &summary.latencies()[..]), ("Waits, ms", &summary.waits()[..])]
    {
        if figures.iter().any(|(_, found)| found.is_some()) {
            rows.push(
                [title, "count", "mean", "p50", "p90", "p95", "p99", "max"]
                    .map(String::from)
                    .to_vec(),
            );
        }
        rows.extend(
            figures
                .iter()
                .filter_map(|(name, found)| Some(latency(name, (*found)?, shows_intervals)))
                .flatten(),
        );
    }
    let is_thin = rows.iter().flatten().any(|cell| cell.starts_with('*'));
    let thin_note =
        if is_thin { "* Fewer than 100 samples: this p99 is only the largest.\n" } else { "" };
    format!("{}\n{}{thin_note}", columns(&lines, 2), columns(&rows, 1)) + &chunk_note(summary)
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

fn stalled(summary: &Summary) -> String {
    let Some(stalled) = summary.stalled_ms else {
        return "unavailable: these records do not say why requests waited".into();
    };
    let causes: Vec<_> = stalled
        .each()
        .into_iter()
        .filter(|(_, ms)| *ms > 0.0)
        .map(|(cause, ms)| format!("{} {}", cause.name(), span(ms)))
        .collect();
    if causes.is_empty() {
        "none".into()
    } else {
        format!("{} ({})", span(stalled.total()), causes.join(", "))
    }
}

fn groups(report: &Report) -> String {
    let Some(key) = &report.by else { return String::new() };
    let headings = [
        key,
        "requests",
        "failed",
        "gave up",
        "TTFT p50",
        "TTFT p99",
        "TPOT p50",
        "TPOT p99",
        "queue p99",
        "stalled, s",
        "stalled others, s",
        "met, %",
    ];
    let row = |(name, group): (&String, &Summary)| {
        let counts = [
            group.requests,
            group.failures(),
            group.abandoned_wait_ms.map_or(0, |waits| waits.count),
        ];
        let [ttft, tpot] = [group.ttft_ms, group.tpot_ms]
            .map(|found| [found.map(|it| it.p50), found.map(|it| it.p99)]);
        let seconds = [group.stalled_ms.map(|stalled| stalled.total()), group.stalled_others_ms]
            .map(|ms| Some(ms? / 1e3));
        let met = group.goodput.and_then(|goodput| Some(goodput.share? * 100.0));
        let figures = ttft
            .into_iter()
            .chain(tpot)
            .chain([group.queue_ms.map(|it| it.p99)])
            .chain(seconds)
            .chain([met]);
        [printable(name)]
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain(figures.map(number))
            .collect()
    };
    format!("\n{}", telling_columns(&headings, report.groups.iter().map(row).collect(), 1))
}

fn culprits(summary: &Summary) -> String {
    let rows = summary.culprits.iter().map(|culprit| {
        let request = &culprit.request;
        vec![
            request.name(),
            request.started(),
            request.tenant(),
            request.input(),
            span(culprit.stalled_others_ms),
        ]
    });
    if summary.culprits.is_empty() {
        String::new()
    } else {
        format!(
            "\n{}",
            telling_columns(
                &["Culprits", "start", "tenant", "input", "stalled others"],
                rows.collect(),
                3
            )
        )
    }
}

/// Leaves out the columns that say nothing in any row.
fn telling_columns(headings: &[&str], mut rows: Vec<Vec<String>>, left: usize) -> String {
    let tells: Vec<_> = (0..headings.len())
        .map(|column| column == 0 || rows.iter().any(|row| row[column] != "-"))
        .collect();
    rows.insert(0, headings.iter().map(|heading| printable(heading)).collect());
    let kept = |row: Vec<String>| {
        row.into_iter()
            .zip(&tells)
            .filter(|(_, tells)| **tells)
            .map(|(cell, _)| cell)
            .collect::<Vec<_>>()
    };
    columns(
        &rows.into_iter().map(kept).collect::<Vec<_>>(),
        tells[..left].iter().filter(|tells| **tells).count(),
    )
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

fn comparison(found: TokenComparison) -> Option<String> {
    let TokenComparison { pairs, equal_pairs, unavailable, .. } = found;
    let (server, tokenizer) = found.server_tokens.zip(found.tokenizer_tokens)?;
    let coverage = found.coverage.unwrap_or(0.0) * 100.0;
    let partial = if found.partial {
        format!("; partial: covers {coverage:.1}%, {unavailable} unavailable")
    } else {
        String::new()
    };
    Some(format!(
        "{server} vs {tokenizer} tokens over {pairs} sequences, {equal_pairs} equal{partial}"
    ))
}

fn slow(title: &str, list: &[Slow]) -> String {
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
        title, "start", "tenant", "model", "outcome", "cause", "input", "duration", "TTFT", "lost",
        "tokens",
    ];
    format!("\n{}", telling_columns(&headings, list.iter().map(row).collect(), 6))
}

fn counts<'a>(counts: impl Iterator<Item = (&'a str, &'a u64)>) -> String {
    let listed: Vec<_> = counts.map(|(name, count)| format!("{name} {count}")).collect();
    if listed.is_empty() { String::new() } else { format!(" ({})", listed.join(", ")) }
}
