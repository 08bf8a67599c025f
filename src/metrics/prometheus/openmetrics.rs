//! OpenMetrics text, which the `prometheus` crate does not write. It is the only text format
//! with exemplars, and what Prometheus asks for by default.

use std::io::{Result, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use super::family::{Family, FamilyType, SeriesId, Value};
use crate::metrics::store::histogram::Exemplar;

pub fn write(family: &Family, out: &mut dyn Write) -> Result<()> {
    let name = &family.name;
    let (declared, kind) = match family.r#type {
        FamilyType::Counter => (name.trim_end_matches("_total"), "counter"),
        FamilyType::Gauge => (&**name, "gauge"),
        FamilyType::Histogram(_) => (&**name, "histogram"),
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
                    let bound = canonical(bound);
                    write!(out, "{name}_bucket{{{pairs}{comma}le=\"{bound}\"}} {count}")?;
                    if let Some(Exemplar { trace_id, value, time }) = exemplar {
                        write!(
                            out,
                            " # {{trace_id=\"{trace_id:032x}\"}} {value} {}",
                            seconds(time)
                        )?;
                    }
                    out.write_all(b"\n")?;
                }
                writeln!(out, "{name}_sum{braced} {}", histogram.sum)?;
                writeln!(out, "{name}_count{braced} {}", histogram.count)?;
            }
        }
        if let Some(created) = id.created {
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

fn canonical(bound: f64) -> String {
    match bound {
        f64::INFINITY => "+Inf".into(),
        whole if whole.fract() == 0.0 => format!("{whole:.1}"),
        fraction => fraction.to_string(),
    }
}
