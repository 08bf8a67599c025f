//! Whether a request met an SLO. `docs/metrics.md` gives the rules in words.

use crate::config::{Slo, Span};
use crate::meter::{Outcome, Record, millis};

/// The SLOs that hold for a model, with their positions. An entry for the model replaces the
/// general entry of the same name.
pub fn applicable<'a>(slos: &'a [Slo], model: &'a str) -> impl Iterator<Item = (usize, &'a Slo)> {
    let is_for_model = move |slo: &Slo| slo.model.as_deref() == Some(model);
    slos.iter().enumerate().filter(move |(_, slo)| {
        let is_replaced = || slos.iter().any(|other| other.name == slo.name && is_for_model(other));
        is_for_model(slo) || (slo.model.is_none() && !is_replaced())
    })
}

/// Met, missed, or `None` where the request says nothing about the SLO.
pub fn verdict(slo: &Slo, record: &Record) -> Option<bool> {
    if !record.stream && slo.duration.is_none() {
        return None;
    }
    match record.outcome {
        Outcome::Rejected => None,
        Outcome::Ok | Outcome::Cancelled if passed_a_target(slo, record) => Some(false),
        Outcome::Ok => record.unmeasured.is_none().then_some(true),
        Outcome::Cancelled => None,
        _ => Some(false),
    }
}

fn passed_a_target(slo: &Slo, record: &Record) -> bool {
    let above = |figure: Option<f64>, target: Option<Span>| {
        figure.zip(target).is_some_and(|(figure, target)| figure > millis(target.0))
    };
    // Whoever got no first token waited for one as long as the request lasted.
    let waited = record.duration_ms.filter(|_| record.stream && record.unmeasured.is_none());
    let is_one_missing = record.sequences.len() < record.sequences_requested as usize;
    let still_waited =
        record.sequences.is_empty() || (is_one_missing && record.outcome != Outcome::Ok);
    above(record.duration_ms, slo.duration)
        || (still_waited && above(waited, slo.ttft))
        || record.sequences.iter().any(|sequence| {
            above(sequence.ttft_ms.or(waited), slo.ttft)
                || above(sequence.tpot_ms, slo.tpot)
                || above(sequence.max_gap_ms, slo.max_gap)
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::meter::SequenceRecord;
    use crate::unmeasured::Unmeasured;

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
        let slo =
            Slo { ttft: Some(Span::millis(500)), max_gap: Some(Span::secs(1)), ..Slo::default() };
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
        assert_eq!(verdict(&Slo { duration: Some(Span::secs(1)), ..slo }, &unary), Some(true));
    }

    #[test]
    fn an_entry_for_a_model_replaces_the_general_one() {
        let slo = |name: &str, model: Option<&str>| Slo {
            name: name.into(),
            model: model.map(Into::into),
            ..Slo::default()
        };
        let slos = [slo("a", None), slo("a", Some("big")), slo("b", None), slo("c", Some("big"))];
        let positions = |model| applicable(&slos, model).map(|(at, _)| at).collect::<Vec<_>>();
        assert_eq!((positions("big"), positions("small")), (vec![1, 2, 3], vec![0, 2]));
    }
}
