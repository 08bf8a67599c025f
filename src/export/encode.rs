//! A scrape's content, and its negotiation and encoding through the `prometheus` crate.

use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{Encoder, ProtobufEncoder, TextEncoder};
use prost::Message as _;
use protobuf::UnknownFields;

use super::histogram::{Exemplar, Histogram, SCHEMA, ZERO_THRESHOLD};
use crate::threads::breathe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text,
    /// Adds exemplars.
    OpenMetrics,
    /// Adds exemplars and native histograms.
    Protobuf,
}

impl Format {
    /// The format that an `Accept` header likes best, of those that we write.
    pub fn negotiate(accept: &str) -> Self {
        let offers = accept.split(',').filter_map(|offer| {
            let parts: Vec<_> = offer.split(';').map(str::trim).collect();
            let parameter = |name: &str| {
                parts.iter().find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
            };
            let format = match &*parts[0].to_ascii_lowercase() {
                "application/vnd.google.protobuf" if parameter("encoding") == Some("delimited") => {
                    Self::Protobuf
                }
                "application/openmetrics-text" if parameter("version") < Some("2") => {
                    Self::OpenMetrics
                }
                "text/plain" | "text/*" | "*/*" => Self::Text,
                _ => return None,
            };
            let quality = parameter("q").map_or(Some(1.0), |q| q.parse::<f32>().ok())?;
            (quality > 0.0).then_some((format, quality))
        });
        let best = offers.reduce(|best, next| if next.1 > best.1 { next } else { best });
        best.map_or(Self::Text, |(format, _)| format)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Text => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Protobuf => prometheus::PROTOBUF_FORMAT,
        }
    }
}

pub enum Kind {
    Counter,
    Gauge,
    /// With the bounds of its classic buckets.
    Histogram(Vec<f64>),
}

pub enum Value {
    Number(f64),
    Histogram(Box<Histogram>),
}

impl From<u64> for Value {
    fn from(count: u64) -> Self {
        Self::Number(count as f64)
    }
}

impl From<Histogram> for Value {
    fn from(histogram: Histogram) -> Self {
        Self::Histogram(Box::new(histogram))
    }
}

#[derive(Clone, Default)]
pub struct Labels(pub Vec<Arc<(String, String)>>);

impl Labels {
    pub fn with(&self, name: &str, value: &str) -> Self {
        let added = Arc::new((name.to_owned(), value.to_owned()));
        Self(self.0.iter().cloned().chain([added]).collect())
    }
}

pub struct Family {
    pub name: String,
    pub help: String,
    pub kind: Kind,
    pub series: Vec<(Labels, Value)>,
}

impl Family {
    pub fn new(name: &str, kind: Kind, help: &str) -> Self {
        Self { name: name.into(), help: help.into(), kind, series: Vec::new() }
    }

    pub fn add(&mut self, labels: Labels, value: impl Into<Value>) {
        self.series.push((labels, value.into()));
    }
}

pub fn write(format: Format, families: Vec<Family>, out: &mut dyn Write) -> Result<()> {
    let mut out = BufWriter::with_capacity(4096, Breathing(out));
    for family in families.into_iter().chain(process()).filter(|family| !family.series.is_empty()) {
        match format {
            Format::Text => TextEncoder::new().encode(&[to_proto(&family, format)], &mut out)?,
            Format::OpenMetrics => super::openmetrics::write(&family, &mut out)?,
            Format::Protobuf => {
                ProtobufEncoder::new().encode(&[to_proto(&family, format)], &mut out)?
            }
        }
    }
    if format == Format::OpenMetrics {
        out.write_all(b"# EOF\n")?;
    }
    Ok(out.flush()?)
}

/// Lets tokens go first on a shared core, however long the encoding and compression take.
struct Breathing<'a>(&'a mut dyn Write);

impl Write for Breathing<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        breathe();
        self.0.write(&bytes[..bytes.len().min(4096)])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(target_os = "linux")]
fn process() -> Vec<Family> {
    use prometheus::core::Collector;
    let collected = prometheus::process_collector::ProcessCollector::for_self().collect();
    let convert = |source: &MetricFamily| {
        let is_counter = source.get_field_type() == MetricType::COUNTER;
        let kind = if is_counter { Kind::Counter } else { Kind::Gauge };
        let mut family = Family::new(source.name(), kind, source.help());
        for metric in source.get_metric() {
            let value = if is_counter { metric.counter.value() } else { metric.gauge.value() };
            family.add(Labels::default(), Value::Number(value));
        }
        family
    };
    collected.iter().map(convert).collect()
}

#[cfg(not(target_os = "linux"))]
fn process() -> Vec<Family> {
    Vec::new()
}

fn to_proto(family: &Family, format: Format) -> MetricFamily {
    let metric = |(labels, value): &(Labels, Value)| {
        breathe();
        let label = |pair: &Arc<(String, String)>| proto::LabelPair {
            name: Some(pair.0.clone()),
            value: Some(pair.1.clone()),
            ..Default::default()
        };
        let mut metric = proto::Metric::from_label(labels.0.iter().map(label).collect());
        match (&family.kind, value) {
            (Kind::Histogram(bounds), Value::Histogram(histogram)) => {
                metric.set_histogram(histogram_to_proto(histogram, bounds, format));
            }
            (Kind::Counter, Value::Number(n)) => {
                metric.counter.mut_or_insert_default().set_value(*n)
            }
            (_, Value::Number(n)) => metric.gauge.mut_or_insert_default().set_value(*n),
            (_, Value::Histogram(_)) => {}
        }
        metric
    };
    let mut proto = MetricFamily::default();
    proto.set_name(family.name.clone());
    proto.set_help(family.help.clone());
    proto.set_field_type(match family.kind {
        Kind::Counter => MetricType::COUNTER,
        Kind::Gauge => MetricType::GAUGE,
        Kind::Histogram(_) => MetricType::HISTOGRAM,
    });
    proto.set_metric(family.series.iter().map(metric).collect());
    proto
}

/// The crate's schema predates native histograms and exemplars, so those go in as unknown fields.
fn histogram_to_proto(histogram: &Histogram, bounds: &[f64], format: Format) -> proto::Histogram {
    let mut proto = proto::Histogram::default();
    proto.set_sample_count(histogram.count);
    proto.set_sample_sum(histogram.sum);
    for (bound, cumulative, exemplar) in histogram.classic_buckets(bounds) {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(cumulative);
        if let Some(encoded) = exemplar.filter(|_| format == Format::Protobuf).map(encode_exemplar)
        {
            bucket.special_fields.mut_unknown_fields().add_length_delimited(3, encoded.clone());
            proto.special_fields.mut_unknown_fields().add_length_delimited(16, encoded);
        }
        // The text encoder adds its own, spelled `+Inf`.
        if bound.is_finite() || format == Format::Protobuf {
            proto.bucket.push(bucket);
        }
    }
    if format == Format::Protobuf {
        add_native_buckets(histogram, proto.special_fields.mut_unknown_fields());
    }
    proto
}

fn add_native_buckets(histogram: &Histogram, fields: &mut UnknownFields) {
    let zigzag = |value: i64| ((value << 1) ^ (value >> 63)).cast_unsigned();
    fields.add_varint(5, zigzag(SCHEMA.into()));
    fields.add_fixed64(6, ZERO_THRESHOLD.to_bits());
    fields.add_varint(7, histogram.zero);
    let mut spans: Vec<BucketSpan> = Vec::new();
    let (mut next_index, mut previous_count) = (0, 0);
    for (index, count) in histogram.native_buckets() {
        match spans.last_mut() {
            Some(span) if index == next_index => span.length += 1,
            _ => spans.push(BucketSpan { offset: index - next_index, length: 1 }),
        }
        fields.add_varint(13, zigzag(count.wrapping_sub(previous_count).cast_signed()));
        (next_index, previous_count) = (index + 1, count);
    }
    spans.iter().for_each(|span| fields.add_length_delimited(12, span.encode_to_vec()));
}

fn encode_exemplar(exemplar: Exemplar) -> Vec<u8> {
    let time = exemplar.time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let label = Label { name: "trace_id".into(), value: format!("{:032x}", exemplar.trace_id) };
    let timestamp = Timestamp { seconds: time.as_secs(), nanos: time.subsec_nanos() };
    ExemplarMessage { label: vec![label], value: exemplar.value, timestamp: Some(timestamp) }
        .encode_to_vec()
}

#[derive(prost::Message)]
struct BucketSpan {
    #[prost(sint32, tag = 1)]
    offset: i32,
    #[prost(uint32, tag = 2)]
    length: u32,
}

#[derive(prost::Message)]
struct ExemplarMessage {
    #[prost(message, repeated, tag = 1)]
    label: Vec<Label>,
    #[prost(double, tag = 2)]
    value: f64,
    #[prost(message, optional, tag = 3)]
    timestamp: Option<Timestamp>,
}

#[derive(prost::Message)]
struct Label {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    value: String,
}

#[derive(prost::Message)]
struct Timestamp {
    #[prost(uint64, tag = 1)]
    seconds: u64,
    #[prost(uint32, tag = 2)]
    nanos: u32,
}

#[cfg(test)]
mod tests {
    use protobuf::Message as _;

    use super::*;

    #[test]
    fn the_best_liked_format_wins() {
        let protobuf = "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited";
        for (accept, expected) in [
            ("", Format::Text),
            ("text/html, */*;q=0.8", Format::Text),
            (
                "application/openmetrics-text;version=1.0.0;q=0.6,text/plain;q=0.3",
                Format::OpenMetrics,
            ),
            ("application/openmetrics-text;version=2.0.0,text/plain;q=0.3", Format::Text),
            (&format!("text/plain;q=0.2, {protobuf};q=0.6"), Format::Protobuf),
            (&format!("{protobuf};q=0,text/plain;q=0.1"), Format::Text),
        ] {
            assert_eq!(Format::negotiate(accept), expected, "{accept}");
        }
    }

    #[derive(prost::Message)]
    struct Native {
        #[prost(sint32, tag = 5)]
        schema: i32,
        #[prost(uint64, tag = 7)]
        zero_count: u64,
        #[prost(message, repeated, tag = 12)]
        spans: Vec<BucketSpan>,
        #[prost(sint64, repeated, tag = 13)]
        deltas: Vec<i64>,
    }

    #[test]
    fn native_buckets_are_written_as_spans_and_deltas() {
        let mut histogram = Histogram::default();
        for (value, weight) in [(0.0, 7), (0.5, 1), (0.51, 3), (2.0, 2)] {
            histogram.observe(&[1.0], value, weight);
        }
        let bytes =
            histogram_to_proto(&histogram, &[1.0], Format::Protobuf).write_to_bytes().unwrap();
        let native = Native::decode(&*bytes).unwrap();
        let spans: Vec<_> = native.spans.iter().map(|span| (span.offset, span.length)).collect();
        assert_eq!((native.schema, native.zero_count), (4, 7));
        assert_eq!((spans, native.deltas), (vec![(-16, 2), (30, 1)], vec![1, 2, -1]));
    }
}
