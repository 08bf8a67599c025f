//! What must hold of every record, for any traffic and however late it is read.

use record::{Figure, Part, Record};

/// Figures are rounded to the microsecond, and some are sums.
pub const ROUNDING: f64 = 0.02;

#[track_caller]
pub fn assert_possible(record: &Record) {
    let holds = |holds: bool, what: &str| assert!(holds, "{what}: {}", serde_json::json!(record));
    let (ledger, duration) = (record.time_ms.unwrap(), record.duration_ms.unwrap());
    holds(record.is_possible(), "no figure is negative or endless");
    holds((ledger.total() - duration).abs() < 0.002, "the ledger adds up to the duration");
    for sequence in &record.sequences {
        for figure in Figure::ALL {
            let Some([low, high]) = sequence.bounds(figure) else { continue };
            holds(low <= high && high <= duration + ROUNDING, "a bound lies within its request");
            let is_within = |ms| (low - ROUNDING..=high + ROUNDING).contains(&ms);
            holds(sequence.sample(figure).is_none_or(is_within), "a figure lies within its bounds");
        }
    }
    let delayed: f64 = record.delayed_by.iter().map(|delay| delay.ms).sum();
    let lost = ledger[Part::Queue] + ledger[Part::OthersPrefill] + ledger[Part::PutAside];
    holds(delayed <= lost + ROUNDING, "its culprits cost it no more than it lost");
    let caused = record.delay_caused_ms.unwrap_or(0.0);
    holds(
        record.stalled_others_ms <= Some(caused),
        "the stalls that it caused are part of its delay",
    );
    let stalled = record.stalled_ms.map_or(0.0, |stalled| stalled.total());
    let listed: f64 = record.stalls.iter().map(|stall| stall.ms).sum();
    holds(listed.max(stalled) <= duration + ROUNDING, "stalls fit into the request");
    let by_cause = record.stalled_ms.unwrap_or_default();
    let parts = [
        (by_cause.prefill, Part::OthersPrefill),
        (by_cause.pause, Part::Pause),
        (by_cause.unknown, Part::Unknown),
    ];
    holds(
        parts.iter().all(|(ms, part)| *ms <= ledger[*part] + ROUNDING),
        "stalled time is part of the ledger",
    );
    holds(
        record.stalls.iter().all(|it| it.at_ms + it.ms <= duration + ROUNDING),
        "a stall ends with its request",
    );
}
