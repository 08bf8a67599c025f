//! Prometheus's own text format, through the `prometheus` crate.

use std::io::Write;

use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{Encoder, TextEncoder};

use super::family::{Family, FamilyType, SeriesId, Value};
use proxy::runtime::threads::breathe;

pub fn write(family: &Family, out: &mut impl Write) -> prometheus::Result<()> {
    let mut converted = MetricFamily::default();
    converted.set_name(family.name.clone());
    converted.set_help(family.help.clone());
    converted.set_field_type(match family.r#type {
        FamilyType::Counter => MetricType::COUNTER,
        FamilyType::Gauge => MetricType::GAUGE,
        FamilyType::Histogram(_) => MetricType::HISTOGRAM,
    });
    converted
        .set_metric(family.series.iter().map(|(id, value)| metric(family, id, value)).collect());
    TextEncoder::new().encode(&[converted], out)
}

fn metric(family: &Family, id: &SeriesId, value: &Value) -> proto::Metric {
    breathe();
    let labels = id.labels.iter().map(|pair| proto::LabelPair {
        name: Some(pair.0.clone()),
        value: Some(pair.1.clone()),
        ..Default::default()
    });
    let mut metric = proto::Metric::from_label(labels.collect());
    match (value, &family.r#type) {
        (Value::Number(number), FamilyType::Counter) => {
            metric.counter.mut_or_insert_default().set_value(*number);
        }
        (Value::Number(number), _) => metric.gauge.mut_or_insert_default().set_value(*number),
        (Value::Histogram(histogram), _) => {
            let converted = metric.histogram.mut_or_insert_default();
            converted.set_sample_count(histogram.count);
            converted.set_sample_sum(histogram.sum);
            // The encoder adds the last bucket itself.
            let buckets = histogram.classic_buckets(family.bounds());
            for (bound, count, _) in buckets.into_iter().filter(|bucket| bucket.0.is_finite()) {
                let mut bucket = proto::Bucket::default();
                bucket.set_upper_bound(bound);
                bucket.set_cumulative_count(count);
                converted.bucket.push(bucket);
            }
        }
    }
    metric
}
