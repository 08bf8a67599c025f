//! A summary's counts and caveats, each with its name.

use super::link::{ANY, Link, Rank, YES};
use super::summary::{Summary, TokenComparison};
use super::text::{number, span};

pub fn facts(summary: &Summary) -> Vec<[String; 2]> {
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
        lines.push(["Gave up".into(), note]);
    }
    lines.push(["Stalled".into(), stalled(summary)]);
    for (reason, count) in &summary.spending.unexplained {
        lines.push([
            "Unexplained".into(),
            format!("{count}, for each of which {}", reason.in_words()),
        ]);
    }
    if let Some(goodput) = summary.goodput {
        let met = goodput.met;
        let judged = goodput.met + goodput.missed;
        let share = number(goodput.share.map(|share| share * 100.0));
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
            let figure = figure.name();
            let reason = doubt.name();
            let remedy = doubt.remedy();
            lines.push(["Withheld".into(), format!("{count} {figure} ({reason}): {remedy}")]);
        }
    }
    if let Some(tokens) = summary.tokens_per_chunk {
        lines.push(["Tokens per chunk".into(), number(Some(tokens))]);
    }

    lines
}

fn stalled(summary: &Summary) -> String {
    let Some(stalled) = summary.stalled_ms else {
        return "unavailable: these records do not say why requests waited".into();
    };
    let causes: Vec<_> = stalled
        .each()
        .into_iter()
        .filter(|(_, ms)| *ms > 0.0)
        .map(|(cause, ms)| format!("{} {}", cause.as_wait(), span(ms)))
        .collect();
    if causes.is_empty() {
        "none".into()
    } else {
        format!("{} ({})", span(stalled.total()), causes.join(", "))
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

fn counts<'a>(counts: impl Iterator<Item = (&'a str, &'a u64)>) -> String {
    let listed: Vec<_> = counts.map(|(name, count)| format!("{name} {count}")).collect();
    if listed.is_empty() { String::new() } else { format!(" ({})", listed.join(", ")) }
}

/// The requests behind the fact of this name.
pub fn link(name: &str) -> Link {
    match name {
        "Input tokens" | "Cached input" => Link::most(Rank::Input),
        "Output tokens" | "Server vs tokenizer" | "Tokens per chunk" => Link::most(Rank::Output),
        "Successes" => Link::to("outcome", "ok"),
        "Gave up" => Link::to("gave_up", YES),
        "Stalled" => Link::most(Rank::Gap),
        "Unexplained" => Link::to("unexplained", ANY),
        "Unmeasured" => Link::to("unmeasured", ANY),
        "Withheld" => Link::to("withheld", YES),
        _ => Link::to("outcome", ANY),
    }
}
