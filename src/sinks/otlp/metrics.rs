//! A scrape's families as cumulative OTLP metrics, under their dotted names.

use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, ExponentialHistogram, ExponentialHistogramDataPoint, Gauge, Metric,
    NumberDataPoint, Sum, exponential_histogram_data_point::Buckets, metric::Data,
    number_data_point,
};

use super::attributes::{attributes, nanos};
use crate::metrics::prometheus::{Family, FamilyType, Value};
use crate::metrics::store::histogram::{Histogram, SCHEMA, ZERO_THRESHOLD};
use proxy::runtime::threads::breathe;

/// Keeps a request within the 4 MiB that gRPC servers take.
pub const MOST_POINTS: usize = 1000;

/// Each with its number of points. The times are in nanoseconds.
pub fn convert(family: &Family, started: u64, now: u64) -> impl Iterator<Item = (Metric, usize)> {
    let (name, unit) = dotted(&family.name);
    family.series.chunks(MOST_POINTS).map(move |series| {
        let (mut numbers, mut histograms) = (Vec::new(), Vec::new());
        for (id, value) in series {
            breathe();
            let labels = id.labels.iter().filter(|label| !label.1.is_empty());
            let attributes =
                attributes(labels.map(|label| (label_name(&label.0), label.1.as_str().into())));
            let start_time_unix_nano = id.created.map_or(started, nanos);
            match value {
                Value::Number(number) => numbers.push(NumberDataPoint {
                    attributes,
                    start_time_unix_nano,
                    time_unix_nano: now,
                    value: Some(number_data_point::Value::AsDouble(*number)),
                    ..NumberDataPoint::default()
                }),
                Value::Histogram(own) => histograms.push(ExponentialHistogramDataPoint {
                    attributes,
                    start_time_unix_nano,
                    time_unix_nano: now,
                    ..exponential(own)
                }),
            }
        }
        let aggregation_temporality = AggregationTemporality::Cumulative.into();
        let data = match family.r#type {
            FamilyType::Counter => {
                Data::Sum(Sum { data_points: numbers, aggregation_temporality, is_monotonic: true })
            }
            FamilyType::Gauge => Data::Gauge(Gauge { data_points: numbers }),
            FamilyType::Histogram(_) => Data::ExponentialHistogram(ExponentialHistogram {
                data_points: histograms,
                aggregation_temporality,
            }),
        };
        let metric = Metric {
            name: name.clone(),
            description: family.help.clone(),
            unit: unit.into(),
            data: Some(data),
            ..Metric::default()
        };
        (metric, series.len())
    })
}

/// The name and the unit.
fn dotted(name: &str) -> (String, &'static str) {
    let name = name.trim_end_matches("_total");
    let units = [("_seconds", "s"), ("_bytes", "By"), ("_ratio", "1")];
    let (name, unit) = units
        .into_iter()
        .find_map(|(suffix, unit)| Some((name.strip_suffix(suffix)?, unit)))
        .unwrap_or((name, ""));
    let name = match name.strip_prefix("gen_ai_server_") {
        Some(rest) => {
            format!("gen_ai.server.{}", rest.replace("request_duration", "request.duration"))
        }
        None => name.replacen('_', ".", 1),
    };
    (name, unit)
}

fn label_name(name: &str) -> String {
    match name.strip_prefix("gen_ai_") {
        Some(rest) => format!("gen_ai.{}", rest.replace('_', ".")),
        None if name == "error_type" => "error.type".into(),
        None => name.into(),
    }
}

/// OTLP names a bucket by its lower end, and Prometheus by its upper.
fn exponential(histogram: &Histogram) -> ExponentialHistogramDataPoint {
    let mut buckets: Option<Buckets> = None;
    for (index, count) in histogram.native_buckets() {
        let Buckets { offset, bucket_counts } =
            buckets.get_or_insert(Buckets { offset: index - 1, bucket_counts: Vec::new() });
        bucket_counts.resize((index - 1).abs_diff(*offset) as usize, 0);
        bucket_counts.push(count);
    }
    ExponentialHistogramDataPoint {
        count: histogram.count,
        sum: Some(histogram.sum),
        scale: SCHEMA,
        zero_count: histogram.zero,
        zero_threshold: ZERO_THRESHOLD,
        positive: buckets,
        ..ExponentialHistogramDataPoint::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_dense_and_named_by_their_lower_ends() {
        let mut own = Histogram::default();
        [(0.0, 7), (1.0, 1), (1.1, 3)]
            .into_iter()
            .for_each(|(value, weight)| own.observe(&[1.0], value, weight));
        let point = exponential(&own);
        assert_eq!((point.count, point.zero_count), (11, 7));
        assert_eq!(point.positive, Some(Buckets { offset: -1, bucket_counts: vec![1, 0, 0, 3] }));
    }

    #[test]
    fn names_take_their_dots_and_give_up_their_units() {
        assert_eq!(
            dotted("gen_ai_server_request_duration_seconds"),
            ("gen_ai.server.request.duration".into(), "s")
        );
        assert_eq!(
            dotted("tokenclock_stall_caused_seconds_total"),
            ("tokenclock.stall_caused".into(), "s")
        );
        assert_eq!(label_name("gen_ai_request_model"), "gen_ai.request.model");
    }
}
