//! Whether a request met an SLO. `docs/metrics.md` gives the rules in words.

use super::figures::{Figure, millis};
use super::request::{Record, SequenceRecord};
use base::Outcome;
use base::config::{Config, Period, Slo};

const MOST_TOKENS_PER_CHUNK: f64 = 8.0;

/// The SLOs that hold for a label set: its model, and then its values of the header labels. Of entries
/// with one name, the one with the most labels holds, and then the one with a model.
pub fn applicable<'a>(
    config: &'a Config,
    values: &'a [impl AsRef<str>],
) -> impl Iterator<Item = &'a Slo> {
    let matching = move || {
        config.slo.iter().filter(move |slo| {
            let values = || values.iter().map(AsRef::as_ref);
            let labels = || config.labels.headers.keys().zip(values().skip(1));
            slo.model.as_deref().is_none_or(|model| Some(model) == values().next())
                && slo
                    .labels
                    .iter()
                    .all(|(name, value)| labels().any(|label| label == (name, value)))
        })
    };
    matching().filter(move |slo| {
        let namesakes = matching().filter(|other| other.name == slo.name);
        namesakes.max_by_key(|other| (other.labels.len(), other.model.is_some())) == Some(*slo)
    })
}

/// Met, missed, or `None` where the request says nothing about the SLO.
pub fn verdict(slo: &Slo, record: &Record) -> Option<bool> {
    if !record.stream && slo.duration.is_none() {
        return None;
    }
    let passes = |end| passes_a_target(slo, record, end);
    match record.outcome {
        Outcome::Rejected | Outcome::Unknown => None,
        Outcome::Ok | Outcome::Cancelled if passes(End::Best) => Some(false),
        Outcome::Ok => (record.unmeasured.is_none() && !passes(End::Worst)).then_some(true),
        Outcome::Cancelled => None,
        _ => Some(false),
    }
}

/// An end of a figure's bounds.
#[derive(Clone, Copy)]
enum End {
    Best,
    Worst,
}

fn passes_a_target(slo: &Slo, record: &Record, end: End) -> bool {
    let above = |figure: Option<f64>, target: Option<Period>| {
        figure.zip(target).is_some_and(|(figure, target)| figure > millis(target.0))
    };
    // Whoever got no first token waited for one as long as the request lasted.
    let duration = record.duration_bounds().map(|bounds| bounds[end as usize]);
    let waited = duration.filter(|_| record.stream && record.unmeasured.is_none());
    let is_one_missing = record.sequences.len() < record.sequences_requested as usize;
    let still_waited =
        record.sequences.is_empty() || (is_one_missing && record.outcome != Outcome::Ok);
    above(duration, slo.duration)
        || (still_waited && above(waited, slo.ttft))
        || record.sequences.iter().any(|sequence| {
            let bound = |figure| Some(sequence.bounds(figure)?[end as usize]);
            above(bound(Figure::Ttft).or(waited), slo.ttft)
                || above(bound(Figure::Tpot).or(pace_of_hang(record, sequence)), slo.tpot)
                || above(bound(Figure::MaxGap), slo.max_gap)
        })
}

/// The best pace that a sequence would have had if a token had come just as its client left.
fn pace_of_hang(record: &Record, sequence: &SequenceRecord) -> Option<f64> {
    if record.outcome != Outcome::Cancelled || sequence.finish_reason.is_some() {
        return None;
    }
    let [_, first_token] = sequence.bounds(Figure::Ttft)?;
    let [longest_gap, _] = sequence.bounds(Figure::MaxGap)?;
    let pace = (record.duration_ms? - first_token) / sequence.output_tokens?.max(1) as f64;
    // A cancelled stream has no bill, so a gap is a hang only if no chunk's tokens could fill it.
    Some(pace.min(longest_gap / MOST_TOKENS_PER_CHUNK))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Unmeasured;

    fn stream(outcome: Outcome, duration: f64, sequences: &[(f64, f64)]) -> Record {
        let sequence = |(ttft, gap): &(f64, f64)| SequenceRecord {
            ttft_ms: Some(*ttft),
            max_gap_ms: Some(*gap),
            ..SequenceRecord::default()
        };
        let sequences = sequences.iter().map(sequence).collect();
        Record {
            stream: true,
            outcome,
            duration_ms: Some(duration),
            sequences,
            ..Record::default()
        }
    }

    #[test]
    fn each_kind_of_request_gets_its_verdict() {
        let slo = Slo {
            ttft: Some(Period::millis(500)),
            max_gap: Some(Period::secs(1)),
            ..Slo::default()
        };
        let good = stream(Outcome::Ok, 900.0, &[(500.0, 20.0)]);
        for (record, expected) in [
            (good.clone(), Some(true)),
            (stream(Outcome::Ok, 900.0, &[(100.0, 20.0), (501.0, 20.0)]), Some(false)),
            (stream(Outcome::Cancelled, 400.0, &[]), None),
            (stream(Outcome::Cancelled, 600.0, &[]), Some(false)),
            (stream(Outcome::Cancelled, 5000.0, &[(100.0, 20.0)]), None),
            (stream(Outcome::Cancelled, 5000.0, &[(100.0, 4000.0)]), Some(false)),
            (stream(Outcome::Rejected, 900.0, &[]), None),
            (stream(Outcome::Overloaded, 1.0, &[]), Some(false)),
            (stream(Outcome::Truncated, 200.0, &[(100.0, 20.0)]), Some(false)),
            (stream(Outcome::ProxyError, 1.0, &[]), Some(false)),
            (Record { unmeasured: Some(Unmeasured::Backpressure), ..good.clone() }, None),
            (Record { stream: false, ..good.clone() }, None),
        ] {
            assert_eq!(verdict(&slo, &record), expected, "{record:?}");
        }
        let unary = Record { stream: false, ..stream(Outcome::Ok, 900.0, &[]) };
        assert_eq!(verdict(&Slo { duration: Some(Period::secs(1)), ..slo }, &unary), Some(true));
    }

    #[test]
    fn a_figure_is_judged_on_its_bounds() {
        let mut record = stream(Outcome::Ok, 900.0, &[(100.0, 20.0)]);
        record.sequences[0].bounds_ms.tpot = Some([23.0, 48.0]);
        for (target, expected) in [(22, Some(false)), (23, None), (47, None), (48, Some(true))] {
            let slo = Slo { tpot: Some(Period::millis(target)), ..Slo::default() };
            assert_eq!(verdict(&slo, &record), expected, "{target}");
        }
    }

    #[test]
    fn a_hang_misses_a_target_for_the_pace_and_leaving_a_healthy_stream_does_not() {
        let slo =
            Slo { ttft: Some(Period::secs(1)), tpot: Some(Period::millis(50)), ..Slo::default() };
        for (duration, longest_gap, chunks, expected) in [
            (4000.0, 3700.0, 10, Some(false)),
            (320.0, 20.0, 10, None),
            // Four tokens to a chunk, and no bill to say so.
            (1800.0, 170.0, 10, None),
            (21_000.0, 900.0, 1000, None),
        ] {
            let mut record = stream(Outcome::Cancelled, duration, &[(100.0, longest_gap)]);
            record.sequences[0].output_tokens = Some(chunks);
            assert_eq!(verdict(&slo, &record), expected, "{record:?}");
        }
    }

    #[test]
    fn an_entry_for_a_model_replaces_the_general_one() {
        let slo = |name: &str, model: Option<&str>| Slo {
            name: name.into(),
            model: model.map(Into::into),
            ..Slo::default()
        };
        let slos = [slo("a", None), slo("a", Some("big")), slo("b", None), slo("c", Some("big"))];
        let config = Config { slo: slos.into(), ..Config::default() };
        let position = |slo| config.slo.iter().position(|other| *other == slo).unwrap();
        let positions = |model: &str| {
            applicable(&config, &[model]).map(|slo| position(slo.clone())).collect::<Vec<_>>()
        };
        assert_eq!((positions("big"), positions("small")), (vec![1, 2, 3], vec![0, 2]));
    }
}
