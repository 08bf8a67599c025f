//! The usual `process_*` families.

use super::family::Family;

#[cfg(target_os = "linux")]
pub fn families() -> Vec<Family> {
    use prometheus::core::Collector;
    use prometheus::proto::{MetricFamily, MetricType};

    use super::family::{FamilyType, SeriesId, Value};

    let collected = prometheus::process_collector::ProcessCollector::for_self().collect();
    let convert = |source: &MetricFamily| {
        let is_counter = source.get_field_type() == MetricType::COUNTER;
        let r#type = if is_counter { FamilyType::Counter } else { FamilyType::Gauge };
        let mut family = Family::new(source.name(), r#type, source.help());
        for metric in source.get_metric() {
            let value = if is_counter { metric.counter.value() } else { metric.gauge.value() };
            family.add(SeriesId::default(), Value::Number(value));
        }
        family
    };
    collected.iter().map(convert).collect()
}

#[cfg(not(target_os = "linux"))]
pub fn families() -> Vec<Family> {
    Vec::new()
}
