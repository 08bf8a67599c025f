//! OpenMetrics text, which the `prometheus` crate does not write. It is the only text format
//! with exemplars, and what Prometheus asks for by default.

use std::io::{Result, Write};
use std::time::UNIX_EPOCH;

use super::encode::{Family, Kind, Labels, Value};

pub fn write(family: &Family, out: &mut dyn Write) -> Result<()> {
    let name = &family.name;
    let (declared, kind, bounds) = match &family.kind {
        Kind::Counter => (name.trim_end_matches("_total"), "counter", &[][..]),
        Kind::Gauge => (&**name, "gauge", &[][..]),
        Kind::Histogram(bounds) => (&**name, "histogram", &**bounds),
    };
    writeln!(out, "# HELP {declared} {}\n# TYPE {declared} {kind}", escape(&family.help))?;
    for (labels, value) in &family.series {
        let pairs = pairs(labels);
        let (braced, comma) =
            if pairs.is_empty() { (String::new(), "") } else { (format!("{{{pairs}}}"), ",") };
        let histogram = match value {
            Value::Number(number) => {
                writeln!(out, "{name}{braced} {number}")?;
                continue;
            }
            Value::Histogram(histogram) => histogram,
        };
        for (bound, count, exemplar) in histogram.classic_buckets(bounds) {
            write!(out, "{name}_bucket{{{pairs}{comma}le=\"{}\"}} {count}", canonical(bound))?;
            if let Some(exemplar) = exemplar {
                let time =
                    exemplar.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
                write!(
                    out,
                    " # {{trace_id=\"{:032x}\"}} {} {time:.3}",
                    exemplar.trace_id, exemplar.value
                )?;
            }
            out.write_all(b"\n")?;
        }
        writeln!(
            out,
            "{name}_sum{braced} {}\n{name}_count{braced} {}",
            histogram.sum, histogram.count
        )?;
    }
    Ok(())
}

fn pairs(labels: &Labels) -> String {
    let pairs: Vec<_> =
        labels.0.iter().map(|pair| format!("{}=\"{}\"", pair.0, escape(&pair.1))).collect();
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
