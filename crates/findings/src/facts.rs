//! A summary's counts and caveats, each with its name.

use std::collections::BTreeMap;

use super::link::{ANY, Link, Rank, YES};
use super::summary::{Goodput, Summary, TokenComparison};
use super::text::{counted, number, span};
use record::{Outcome, TokenSource, Unmeasured};

/// A row of the summary, and the requests behind it.
pub struct Fact {
    pub name: &'static str,
    pub value: String,
    pub link: Link,
}

/// Leaves out those that no record says anything of.
pub fn facts(summary: &Summary) -> Vec<Fact> {
    let mut facts = Vec::new();
    let mut add = |name, link, value: Option<String>| {
        facts.extend(value.map(|value| Fact { name, value, link }));
    };
    let (all, input, output) =
        (|| Link::to("outcome", ANY), || Link::most(Rank::Input), || Link::most(Rank::Output));
    let (requests, start) = (summary.requests, summary.start.as_deref().unwrap_or_default());
    let outcomes = counts(&summary.outcomes, Outcome::name);
    add("Requests", all(), Some(format!("{requests}{outcomes}")));
    add("Time", all(), Some(format!("{} s from {start}", number(summary.seconds))));
    add("Arrivals", all(), summary.arrivals_per_second.map(|it| rate(Some(it))));
    add(
        "Successes",
        Link::to("outcome", "ok"),
        summary.successes_per_second.map(|it| rate(Some(it))),
    );
    let mut per_second = rate(summary.input_tokens_per_second);
    if let count @ 1.. = summary.uncounted_inputs {
        per_second +=
            &format!(" (without the prompts of {}, not counted)", counted(count, "request"));
    }
    add("Input tokens", input(), summary.input_tokens.map(|n| format!("{n}, {per_second}")));
    let sources = counts(&summary.output_tokens_by_source, TokenSource::name);
    let per_second = rate(summary.output_tokens_per_second) + &sources;
    add("Output tokens", output(), summary.output_tokens.map(|n| format!("{n}, {per_second}")));
    add("Server vs tokenizer", output(), comparison(summary.token_comparison));
    add(
        "Cached input",
        input(),
        summary.cached_input_share.map(|it| format!("{:.1}%", it * 100.0)),
    );
    let gave_up = summary.abandoned_wait_ms.map(|waits| {
        format!("{} of {requests} gave up before a first token, and are in no TTFT", waits.count)
    });
    add("Gave up", Link::to("gave_up", YES), gave_up);
    add("Stalled", Link::most(Rank::Gap), Some(stalled(summary)));
    for (reason, count) in &summary.spending.unexplained {
        let value = format!("{count}, for each of which {}", reason.in_words());
        add("Unexplained", Link::to("unexplained", ANY), Some(value));
    }
    add("Goodput", all(), summary.goodput.map(goodput));
    if let count @ 1.. = summary.unmeasured.values().sum::<u64>() {
        let reasons = counts(&summary.unmeasured, Unmeasured::name);
        add("Unmeasured", Link::to("unmeasured", ANY), Some(format!("{count}{reasons}")));
    }
    for (figure, doubts) in &summary.withheld {
        for (doubt, count) in doubts {
            let value = format!("{count} {} ({}): {}", figure.name(), doubt.name(), doubt.remedy());
            add("Withheld", Link::to("withheld", YES), Some(value));
        }
    }
    add("Tokens per chunk", output(), summary.tokens_per_chunk.map(|it| number(Some(it))));
    facts
}

fn rate(per_second: Option<f64>) -> String {
    per_second.map_or("unavailable".into(), |value| format!("{value:.2}/s"))
}

fn goodput(Goodput { met, missed, not_counted, share, per_second }: Goodput) -> String {
    let (judged, share) = (met + missed, number(share.map(|share| share * 100.0)));
    let others = if not_counted > 0 { &format!(", {not_counted} not counted") } else { "" };
    format!("{}; {met} of {judged} met the targets ({share}%){others}", rate(per_second))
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

fn counts<K: Copy>(counts: &BTreeMap<K, u64>, name: fn(K) -> &'static str) -> String {
    let listed: Vec<_> =
        counts.iter().map(|(key, count)| format!("{} {count}", name(*key))).collect();
    if listed.is_empty() { String::new() } else { format!(" ({})", listed.join(", ")) }
}
