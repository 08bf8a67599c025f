//! OTLP's small shared messages.

use std::collections::BTreeMap;
use std::time::SystemTime;

use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, any_value,
};
use opentelemetry_proto::tonic::resource::v1::Resource;
use serde_json::Value;

use super::settings::pairs;
use base::config::Otlp;

/// Nulls are left out.
pub fn attributes<K: Into<String>>(members: impl IntoIterator<Item = (K, Value)>) -> Vec<KeyValue> {
    let pair = |(key, value): (K, Value)| {
        Some(KeyValue { key: key.into(), value: Some(any(value)?), ..KeyValue::default() })
    };
    members.into_iter().filter_map(pair).collect()
}

fn any(value: Value) -> Option<AnyValue> {
    use any_value::Value as Any;
    let value = match value {
        Value::Null | Value::Object(_) => return None,
        Value::Bool(value) => Any::BoolValue(value),
        Value::Number(number) => {
            number.as_i64().map(Any::IntValue).or(number.as_f64().map(Any::DoubleValue))?
        }
        Value::String(text) => Any::StringValue(text),
        Value::Array(items) => {
            Any::ArrayValue(ArrayValue { values: items.into_iter().filter_map(any).collect() })
        }
    };
    Some(AnyValue { value: Some(value) })
}

pub fn nanos(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

pub fn scope() -> InstrumentationScope {
    InstrumentationScope {
        name: "tokenclock".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..InstrumentationScope::default()
    }
}

pub fn resource(settings: &Otlp, instance: &str) -> Resource {
    let ours = [("service.name", "tokenclock"), ("service.instance.id", instance)]
        .map(|(name, value)| (name.into(), value.into()));
    let named = settings.service_name.clone().map(|name| ("service.name".into(), name));
    let mut members = BTreeMap::<String, String>::from(ours);
    members.extend(pairs(&settings.resource_attributes).chain(named));
    Resource {
        attributes: attributes(members.into_iter().map(|(name, value)| (name, value.into()))),
        ..Resource::default()
    }
}
