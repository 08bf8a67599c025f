//! The two text formats: Prometheus's own, and OpenMetrics, which Prometheus asks for by default.
//! OpenMetrics adds exemplars and creation times, and spells a few things differently.

use std::io::{Result, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use super::family::{Family, FamilyType, SeriesId, Value};
use crate::metrics::store::histogram::Exemplar;

pub fn write(family: &Family, is_open_metrics: bool, out: &mut dyn Write) -> Result<()> {
    let name = &*family.name;
    let (declared, kind) = match family.r#type {
        FamilyType::Counter if is_open_metrics => (name.trim_end_matches("_total"), "counter"),
        FamilyType::Counter => (name, "counter"),
        FamilyType::Gauge => (name, "gauge"),
        FamilyType::Histogram(_) => (name, "histogram"),
    };
    writeln!(out, "# HELP {declared} {}\n# TYPE {declared} {kind}", escape(&family.help))?;
    for (id, value) in &family.series {
        let pairs = pairs(id);
        let (braced, comma) =
            if pairs.is_empty() { (String::new(), "") } else { (format!("{{{pairs}}}"), ",") };
        match value {
            Value::Number(number) => writeln!(out, "{name}{braced} {number}")?,
            Value::Histogram(histogram) => {
                for (bound, count, exemplar) in histogram.classic_buckets(family.bounds()) {
                    let bound = match bound {
                        f64::INFINITY => "+Inf".into(),
                        whole if is_open_metrics && whole.fract() == 0.0 => format!("{whole:.1}"),
                        other => other.to_string(),
                    };
                    write!(out, "{name}_bucket{{{pairs}{comma}le=\"{bound}\"}} {count}")?;
                    if is_open_metrics && let Some(Exemplar { trace_id, value, time }) = exemplar {
                        let time = seconds(time);
                        write!(out, " # {{trace_id=\"{trace_id:032x}\"}} {value} {time}")?;
                    }
                    out.write_all(b"\n")?;
                }
                writeln!(out, "{name}_sum{braced} {}", histogram.sum)?;
                writeln!(out, "{name}_count{braced} {}", histogram.count)?;
            }
        }
        if is_open_metrics && let Some(created) = id.created {
            writeln!(out, "{declared}_created{braced} {}", seconds(created))?;
        }
    }
    Ok(())
}

fn seconds(time: SystemTime) -> String {
    let since_1970 = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    format!("{}.{:03}", since_1970.as_secs(), since_1970.subsec_millis())
}

fn pairs(id: &SeriesId) -> String {
    let pairs: Vec<_> =
        id.labels.iter().map(|pair| format!("{}=\"{}\"", pair.0, escape(&pair.1))).collect();
    pairs.join(",")
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}
