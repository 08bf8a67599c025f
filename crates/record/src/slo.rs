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

/// The figures that an SLO sets targets for, in milliseconds. Only a stream has the first three.
#[derive(Clone, Copy, Default)]
pub struct Latencies {
    pub ttft: Option<f64>,
    pub tpot: Option<f64>,
    pub max_gap: Option<f64>,
    pub duration: f64,
}

/// Where a request that missed its targets lost the time.
#[derive(Clone, Copy, PartialEq)]
pub enum Slowness {
    BeforeFirstToken,
    WhileStreaming,
}

pub fn is_above(ms: Option<f64>, target: Option<Period>) -> bool {
    ms.zip(target).is_some_and(|(ms, target)| ms > millis(target.0))
}

impl Latencies {
    /// `None` if they meet every target.
    pub fn miss(self, slo: &Slo) -> Option<Slowness> {
        let is_long = is_above(Some(self.duration), slo.duration);
        if is_above(self.ttft, slo.ttft) || (is_long && self.ttft > Some(self.duration / 2.0)) {
            return Some(Slowness::BeforeFirstToken);
        }
        (is_long || is_above(self.tpot, slo.tpot) || is_above(self.max_gap, slo.max_gap))
            .then_some(Slowness::WhileStreaming)
    }
}

/// Met, missed, or `None` where the request says nothing about the SLO. It has missed only if even the best end of its
/// figures' bounds does, and has met the SLO only if even the worst end does.
pub fn verdict(slo: &Slo, record: &Record) -> Option<bool> {
    let may_miss = record.unmeasured.is_some() || misses(slo, record, End::Worst);
    verdict_on(slo, record.stream, record.outcome, misses(slo, record, End::Best), may_miss)
}

/// The same rule for a request that has no record, such as a simulated one.
pub fn verdict_on(
    slo: &Slo,
    is_stream: bool,
    outcome: Outcome,
    misses: bool,
    may_miss: bool,
) -> Option<bool> {
    match outcome {
        _ if !is_stream && slo.duration.is_none() => None,
        Outcome::Rejected | Outcome::Unknown => None,
        Outcome::Ok | Outcome::Cancelled if misses => Some(false),
        Outcome::Ok => (!may_miss).then_some(true),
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

fn misses(slo: &Slo, record: &Record, end: End) -> bool {
    let duration = record.duration_bounds().map_or(0.0, |bounds| bounds[end as usize]);
    // Whoever got no first token waited for one as long as the request lasted.
    let waited = (record.stream && record.unmeasured.is_none()).then_some(duration);
    let is_one_missing = record.sequences.len() < record.sequences_requested as usize;
    let still_waited =
        record.sequences.is_empty() || (is_one_missing && record.outcome != Outcome::Ok);
    let of_request =
        Latencies { ttft: waited.filter(|_| still_waited), duration, ..Latencies::default() };
    let of_sequence = |sequence: &SequenceRecord| {
        let [ttft, tpot, max_gap] =
            Figure::ALL.map(|figure| Some(sequence.bounds(figure)?[end as usize]));
        Latencies {
            ttft: ttft.or(waited),
            tpot: tpot.or(pace_of_hang(record, sequence)),
            max_gap,
            duration,
        }
    };
    record.sequences.iter().map(of_sequence).chain([of_request]).any(|it| it.miss(slo).is_some())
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
