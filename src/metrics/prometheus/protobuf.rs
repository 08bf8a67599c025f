//! Prometheus's protobuf format, the only one with native histograms. The `prometheus` crate's
//! schema predates those, so the types come from `proto/prometheus_scrape.proto`.

use std::io::{Result, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use super::family::{Family, FamilyType, SeriesId, Value};
use crate::metrics::store::histogram::{Exemplar, Histogram, SCHEMA, ZERO_THRESHOLD};
use proxy::runtime::threads::breathe;

mod scrape {
    include!(concat!(env!("OUT_DIR"), "/scrape.rs"));
}

pub fn write(family: &Family, out: &mut impl Write) -> Result<()> {
    let r#type = match family.r#type {
        FamilyType::Counter => scrape::family::Type::Counter,
        FamilyType::Gauge => scrape::family::Type::Gauge,
        FamilyType::Histogram(_) => scrape::family::Type::Histogram,
    };
    let message = scrape::Family {
        name: family.name.clone(),
        help: family.help.clone(),
        r#type: r#type.into(),
        series: family.series.iter().map(|(id, value)| series(family, id, value)).collect(),
    };
    out.write_all(&message.encode_length_delimited_to_vec())
}

fn series(family: &Family, id: &SeriesId, value: &Value) -> scrape::Series {
    breathe();
    let labels = id.labels.iter().map(|pair| label(&pair.0, pair.1.clone())).collect();
    let mut series = scrape::Series { labels, ..Default::default() };
    let created = id.created.map(time);
    match (value, &family.r#type) {
        (&Value::Number(value), FamilyType::Counter) => {
            series.counter = Some(scrape::Counter { value, created });
        }
        (&Value::Number(value), _) => series.gauge = Some(scrape::Gauge { value }),
        (Value::Histogram(own), _) => {
            series.histogram =
                Some(scrape::Histogram { created, ..histogram(own, family.bounds()) });
        }
    }
    series
}

fn histogram(histogram: &Histogram, bounds: &[f64]) -> scrape::Histogram {
    let mut message = scrape::Histogram {
        count: histogram.count,
        sum: histogram.sum,
        schema: SCHEMA,
        zero_threshold: ZERO_THRESHOLD,
        zero_count: histogram.zero,
        ..Default::default()
    };
    for (upper_bound, cumulative_count, own) in histogram.classic_buckets(bounds) {
        let exemplar = own.map(exemplar);
        message.exemplars.extend(exemplar.clone());
        message.classic_buckets.push(scrape::Bucket { cumulative_count, upper_bound, exemplar });
    }
    let (mut next_index, mut previous_count) = (0, 0);
    for (index, count) in histogram.native_buckets() {
        match message.runs.last_mut() {
            Some(run) if index == next_index => run.length += 1,
            _ => message.runs.push(scrape::Run { skipped: index - next_index, length: 1 }),
        }
        message.count_changes.push(count.wrapping_sub(previous_count).cast_signed());
        (next_index, previous_count) = (index + 1, count);
    }
    message
}

fn exemplar(exemplar: Exemplar) -> scrape::Exemplar {
    scrape::Exemplar {
        labels: vec![label("trace_id", format!("{:032x}", exemplar.trace_id))],
        value: exemplar.value,
        time: time(exemplar.time),
    }
}

fn label(name: &str, value: String) -> scrape::Label {
    scrape::Label { name: name.into(), value }
}

fn time(time: SystemTime) -> scrape::Time {
    let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    scrape::Time {
        seconds: since_1970.as_secs().cast_signed(),
        nanos: since_1970.subsec_nanos().cast_signed(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn native_buckets_are_written_as_runs_and_changes() {
        let mut own = Histogram::default();
        for (value, weight) in [(0.0, 7), (0.5, 1), (0.51, 3), (2.0, 2)] {
            own.observe(&[1.0], value, weight);
        }
        let message = histogram(&own, &[1.0]);
        let runs: Vec<_> = message.runs.iter().map(|run| (run.skipped, run.length)).collect();
        assert_eq!((message.schema, message.zero_count), (4, 7));
        assert_eq!((runs, message.count_changes), (vec![(-16, 2), (30, 1)], vec![1, 2, -1]));
    }
}
