//! Chooses a scrape's format, and writes it.

use std::io::{BufWriter, Write};

use anyhow::Result;

use super::family::Family;
use super::{protobuf, text};
use proxy::runtime::threads::breathe;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text,
    /// Adds exemplars and creation times.
    OpenMetrics,
    /// Adds those and native histograms.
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

    pub fn write(self, families: Vec<Family>, out: &mut dyn Write) -> Result<()> {
        let mut out = BufWriter::with_capacity(4096, Breathing(out));
        let is_open_metrics = self == Self::OpenMetrics;
        for family in families.into_iter().filter(|family| !family.series.is_empty()) {
            match self {
                Self::Text | Self::OpenMetrics => text::write(&family, is_open_metrics, &mut out)?,
                Self::Protobuf => protobuf::write(&family, &mut out)?,
            }
        }
        if is_open_metrics {
            out.write_all(b"# EOF\n")?;
        }
        Ok(out.flush()?)
    }
}

/// Gives up the core between small writes, so that a long scrape does not delay a forwarding thread that shares it.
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

#[cfg(test)]
mod tests {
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
}
