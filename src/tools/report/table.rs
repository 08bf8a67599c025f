//! A summary as text, for a terminal or for pasting.

use super::summary::{Report, Summary, TokenComparison};

pub fn render(report: &Report) -> String {
    if report.all.requests == 0 {
        return emptiness(report).into();
    }
    let mut text = summary(&report.all) + &slowest(&report.all);
    for (model, own) in &report.models {
        text += &format!("\nModel {}\n\n{}", printable(model), summary(own));
    }
    if report.skipped_lines > 0 {
        text += &format!("\nDamaged lines skipped: {}\n", report.skipped_lines);
    }
    text
}

pub fn emptiness(report: &Report) -> &'static str {
    match report {
        Report { filtered_out: 1.., .. } => "No request started in that time range.",
        Report { skipped_lines: 1.., .. } => "The log holds no whole record.",
        _ => "The log is empty.",
    }
}

fn summary(summary: &Summary) -> String {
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
        ["Server vs tokenizer".into(), comparison(summary.token_comparison)],
    ];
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

    let headings = ["Successes, ms", "count", "mean", "p50", "p90", "p95", "p99", "max"];
    let mut latencies = vec![headings.map(String::from).to_vec()];
    for (name, found) in summary.latencies() {
        let values =
            found.unwrap_or_default().columns().map(|(_, value)| number(found.map(|_| value)));
        let count = found.map_or(0, |found| found.count).to_string();
        latencies.push([name.into(), count].into_iter().chain(values).collect());
    }
    format!("{}\n{}", columns(&lines, 2), columns(&latencies, 1)) + &chunk_note(summary)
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

fn comparison(found: TokenComparison) -> String {
    let TokenComparison { pairs, equal_pairs, unavailable, .. } = found;
    let Some((server, tokenizer)) = found.server_tokens.zip(found.tokenizer_tokens) else {
        return "unavailable: no sequence has both counts".into();
    };
    let coverage = found.coverage.unwrap_or(0.0) * 100.0;
    let partial = if found.partial {
        format!("; partial: covers {coverage:.1}%, {unavailable} unavailable")
    } else {
        String::new()
    };
    format!("{server} vs {tokenizer} tokens over {pairs} sequences, {equal_pairs} equal{partial}")
}

fn slowest(summary: &Summary) -> String {
    let text = |text: &Option<String>| text.as_deref().map_or("-".into(), printable);
    let mut rows =
        vec![["Slowest", "model", "outcome", "duration", "TTFT", "tokens"].map(String::from)];
    rows.extend(summary.slowest.iter().map(|slow| {
        let name = printable(slow.request_id.as_ref().unwrap_or(&slow.start));
        let tokens = slow.output_tokens.map_or("-".into(), |count| count.to_string());
        [
            name,
            text(&slow.model),
            slow.outcome.name().into(),
            number(Some(slow.duration_ms)),
            number(slow.ttft_ms),
            tokens,
        ]
    }));
    format!("\n{}", columns(&rows, 3))
}

fn counts<'a>(counts: impl Iterator<Item = (&'a str, &'a u64)>) -> String {
    let listed: Vec<_> = counts.map(|(name, count)| format!("{name} {count}")).collect();
    if listed.is_empty() { String::new() } else { format!(" ({})", listed.join(", ")) }
}

pub fn number(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.2}"))
}

/// Names come from clients, and must not be able to steer a terminal.
pub fn printable(text: &str) -> String {
    let letter = |letter: char| {
        if letter.is_control() { letter.escape_default().to_string() } else { letter.into() }
    };
    text.chars().take(64).map(letter).collect()
}

/// The first `left` columns are aligned left, and the others right.
pub fn columns(rows: &[impl AsRef<[String]>], left: usize) -> String {
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.as_ref().get(column))
            .map(|cell| cell.chars().count())
            .max()
    };
    let cell = |(column, cell): (usize, &String)| {
        let width = width(column).unwrap_or(0);
        if column < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
    };
    let line = |row: &[String]| row.iter().enumerate().map(cell).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row.as_ref()).trim_end().to_owned() + "\n").collect()
}
