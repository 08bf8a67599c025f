//! One request's story: what it waited for, and whom it made wait.

use serde::Serialize;

use super::brief::Brief;
use super::text::{listed, place_in_prompt, printable, span, thousands};
use record::{Cause, Hop, Miss, Outcome, Part, PartsSource, Record, Role, Stall};

/// Whoever shows a sentence introduces the requests that it names, from those that it knows.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Phrase {
    Text(String),
    Request { request: String },
}

pub type Sentence = Vec<Phrase>;

fn plain(text: String) -> Sentence {
    vec![Phrase::Text(text)]
}

/// `silent_ms` is for how long it has sent nothing, if it is still open.
pub fn tell(record: &Record, silent_ms: Option<f64>) -> Vec<Sentence> {
    let request = Brief::of(record);
    let is_open = silent_ms.is_some();
    let place = record
        .instance
        .as_deref()
        .map(|name| format!(" on {}", printable(name)))
        .unwrap_or_default();
    let turn = record.session.as_deref().zip(record.turn.filter(|turn| *turn > 1));
    let turn = turn
        .map(|(session, turn)| format!(", as turn {turn} of session {}", printable(session)))
        .unwrap_or_default();
    let mut story = vec![plain(format!(
        "{} began at {}{place}{turn}.",
        request.introduction(),
        request.started()
    ))];
    story.extend(hops(record).map(plain));
    story.extend(first_wait(record, is_open).into_iter().chain(miss(record)).map(plain));
    story.extend(record.stalls.iter().map(|it| stall(it, record)));
    story.extend(other_stalls(record).into_iter().chain(ledger(record)).map(plain));
    story.extend(delays(record));
    let caused = record.delay_caused_ms.map(|ms| (ms, "It delayed other requests by"));
    let caused =
        caused.or(record.stalled_others_ms.map(|ms| (ms, "Its prefill stalled other streams for")));
    story.extend(
        caused
            .filter(|(ms, _)| *ms >= 1.0)
            .map(|(ms, words)| plain(format!("{words} {} in all.", span(ms)))),
    );
    story.push(plain(silent_ms.map_or_else(
        || ending(record),
        |ms| format!("It is open, and has sent nothing for {}.", span(ms)),
    )));
    story
}

fn hops(record: &Record) -> Option<String> {
    let hop = |hop: &Hop| {
        let role = match hop.role {
            Role::Front => "in front",
            Role::FailedTry => "where it failed",
            Role::Prefill => "its prefill leg",
            Role::Engine => "beside the engine",
        };
        format!(
            "{} on {} ({role})",
            span(hop.duration_ms),
            printable(hop.instance.as_deref().unwrap_or("an instance"))
        )
    };
    let between = record.between_hops_ms.map(|ms| format!(" It spent {} between them.", span(ms)));
    (!record.hops.is_empty()).then(|| {
        format!("It took {}.{}", listed(record.hops.iter().map(hop)), between.unwrap_or_default())
    })
}

fn first_wait(record: &Record, is_open: bool) -> Option<String> {
    if !record.stream {
        let queue = record.server_timing.and_then(|stated| stated.queue_ms);
        let queue =
            queue.map(|ms| format!(", and the engine says that it queued for {}", span(ms)));
        return Some(format!(
            "It {} not streamed{}.",
            if is_open { "is" } else { "was" },
            queue.unwrap_or_default()
        ));
    }
    let opening = match (record.ttft_ms, record.duration_ms) {
        (Some(ms), _) => format!("It waited {} for its first token", span(ms)),
        (None, Some(ms)) if is_open => {
            return Some(format!("It has waited {} without a token.", span(ms)));
        }
        (None, Some(ms)) if record.is_abandoned_wait() => {
            format!("It gave up after {} without a token", span(ms))
        }
        _ => {
            let [low, high] = record.sequences.first()?.bounds_ms.ttft?.map(span);
            return Some(format!(
                "Its first token came after {low} to {high}; tokenclock read too late to tell more exactly."
            ));
        }
    };
    let split = record.ttft_parts.and_then(|parts| {
        let source =
            if parts.source == PartsSource::Server { "as the engine states" } else { "inferred" };
        let reason =
            record.queue_for.map(|reason| format!(" {}", reason.in_words())).unwrap_or_default();
        let known = [
            Some(format!("{} in the queue{reason} ({source})", span(parts.queue_ms?))),
            parts.prefill_ms.map(|ms| format!("{} in the steps that read its prompt", span(ms))),
            parts.other_ms.filter(|ms| *ms >= 1.0).map(|ms| format!("{} otherwise", span(ms))),
            parts.proxy_ms.map(|ms| {
                format!(
                    "{} {}",
                    span(ms),
                    if record.hops.is_empty() { "in tokenclock" } else { "on its way there" }
                )
            }),
        ];
        Some(listed(known.into_iter().flatten()))
    });
    Some(format!(
        "{opening}: {}.",
        split.as_deref().unwrap_or("how much of that was the queue is unavailable")
    ))
}

pub fn miss(record: &Record) -> Option<String> {
    let cache = record.cache.as_ref()?;
    let tokens = thousands(cache.missed_tokens().into());
    let why = match cache.miss? {
        Miss::PrefixChanged => {
            format!(
                "its client changed {}, so {tokens} tokens were read again",
                place_in_prompt(cache.changed_at.as_deref())
            )
        }
        Miss::Evicted => {
            let idle =
                cache.idle_ms.map(|ms| format!(" after {} idle", span(ms))).unwrap_or_default();
            format!("{tokens} tokens of its last turn had been evicted{idle}")
        }
        Miss::OtherEngine => {
            format!(
                "its last turn had gone to another replica or rank, so {tokens} tokens were read again"
            )
        }
        Miss::Rewritten => format!(
            "servers are known to move or drop {}, and {tokens} tokens were read again",
            place_in_prompt(cache.changed_at.as_deref())
        ),
        Miss::Unknown => format!(
            "{tokens} tokens of its last turn were read again, for a reason that its request does not show"
        ),
    };
    let cost = cache.lost_ms.map_or("It missed the prefix cache".into(), |ms| {
        format!("Its prefill took {} longer", span(ms))
    });
    let is_inferred =
        cache.source == PartsSource::Inferred && cache.miss != Some(Miss::PrefixChanged);
    Some(format!("{cost} because {why}{}.", if is_inferred { " (inferred)" } else { "" }))
}

fn stall(stall: &Stall, record: &Record) -> Sentence {
    // Several long gaps in a row are one stall, as when a prompt is read in chunks. In a request that was cut off, the
    // last stall may instead be a silence that no chunk ended.
    let gaps =
        record.longest_gap_ms().filter(|ms| stall.ms > 1.1 * ms && record.outcome == Outcome::Ok);
    let gaps = gaps.map(|ms| format!(", in gaps of up to {},", span(ms))).unwrap_or_default();
    let opening = format!("After {}, it stalled for {}{gaps}", span(stall.at_ms), span(stall.ms));
    let reason = match (stall.cause, &stall.by) {
        (_, Some(id)) => {
            let opening = Phrase::Text(format!("{opening} while the prompt of "));
            return vec![
                opening,
                Phrase::Request { request: id.clone() },
                Phrase::Text(" was in prefill.".into()),
            ];
        }
        (Cause::Prefill, None) => "during another request's prefill",
        (Cause::Pause, None) => "while the whole engine paused",
        (Cause::Alone, None) => {
            "while other streams flowed: it was preempted, or its output was held back"
        }
        (Cause::Unknown, None) if stall.lost_ms.is_some_and(|lost| 2.0 * lost < stall.ms) => {
            "and then caught up, so its output was held on the way and the engine had kept working"
        }
        (Cause::Unknown, None) => "for a reason that the wire does not show",
    };
    plain(format!("{opening} {reason}."))
}

fn other_stalls(record: &Record) -> Option<String> {
    let rest = record.stalled_ms.map(|all| {
        all.total() - record.stalls.iter().map(|it| it.lost_ms.unwrap_or(it.ms)).sum::<f64>()
    });
    let gap = record.longest_gap_ms().map(span);
    match rest {
        Some(ms) if ms >= 1.0 => Some(format!("Other stalls add {}.", span(ms))),
        Some(_) => gap
            .filter(|_| record.stalls.is_empty())
            .map(|gap| format!("Its longest gap was {gap}.")),
        None => gap.map(|gap| {
            format!(
                "Its longest gap was {gap}. The causes of stalls are unavailable in this record."
            )
        }),
    }
}

/// Every part is told, so that they add up.
fn ledger(record: &Record) -> Option<String> {
    let ledger = record.time_ms.filter(|ledger| ledger.total() > 0.0)?;
    let (mut large, small): (Vec<_>, Vec<_>) =
        ledger.each().partition(|(_, ms)| *ms >= 0.01 * ledger.total());
    large.sort_by(|a, b| b.1.total_cmp(&a.1));
    let rest = Some(small.iter().map(|(_, ms)| ms).sum::<f64>()).filter(|ms| *ms >= 0.05);
    let parts = large.iter().map(|(part, ms)| format!("{} {}", part.in_words(), span(*ms)));
    let parts = listed(parts.chain(rest.map(|ms| format!("the rest {}", span(ms)))));
    let why = record
        .unexplained
        .map(|reason| format!(" No cause is named, because {}.", reason.in_words()));
    let why = why.filter(|_| ledger[Part::Unknown] > 0.0).unwrap_or_default();
    Some(format!("Of its {}: {parts}.{why}", span(ledger.total())))
}

fn delays(record: &Record) -> Option<Sentence> {
    let mut pieces = Vec::new();
    for (position, delay) in record.delayed_by.iter().enumerate() {
        let opening = if position == 0 { "It lost most to others' requests:" } else { ";" };
        pieces.push(Phrase::Text(format!("{opening} {} to ", span(delay.ms))));
        pieces.push(Phrase::Request { request: delay.request_id.clone() });
    }
    (!pieces.is_empty()).then(|| pieces.into_iter().chain(plain(".".into())).collect())
}

fn ending(record: &Record) -> String {
    let time = record.duration_ms.map(|ms| format!(" after {}", span(ms))).unwrap_or_default();
    let tokens = record
        .total_output_tokens()
        .map(|count| format!(", with {count} output tokens"))
        .unwrap_or_default();
    let cause = record.error_in_words().filter(|_| record.outcome != Outcome::Ok);
    let cause = cause.map(|words| format!(": {}", printable(&words))).unwrap_or_default();
    let unmeasured = record
        .unmeasured
        .map(|reason| format!(" Some of its figures were not measured ({}).", reason.name()));
    match record.outcome {
        Outcome::Unknown => format!("How it ended was not seen.{}", unmeasured.unwrap_or_default()),
        outcome => format!(
            "It ended as {}{time}{tokens}{cause}.{}",
            outcome.name(),
            unmeasured.unwrap_or_default()
        ),
    }
}
