//! Lays the standard `OTEL_*` variables over the file's settings.
//!
//! A pod often has them for another program's sake. So, as the standard says, a value that we cannot
//! use is warned of and ignored.

use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use base::config::{Otlp, OtlpProtocol, Period};
use base::named_enum;

named_enum! {
    pub enum Signal {
        Traces = "traces",
        Metrics = "metrics",
        Logs = "logs",
    }
}

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub struct Settings {
    pub signal: Signal,
    pub url: String,
    /// Whether the URL came from a variable.
    pub is_from_variable: bool,
    pub otlp: Otlp,
}

/// `None` if the signal is off.
pub fn resolve(file: &Otlp, signal: Signal, variables: Variables) -> Option<Settings> {
    let get = |name: &str| {
        variables(&format!("OTEL_{name}"))
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty())
    };
    let own = signal.name().to_uppercase();
    let exporter = |name: &str| {
        [format!("EXPORTER_OTLP_{own}_{name}"), format!("EXPORTER_OTLP_{name}")]
            .into_iter()
            .find_map(|name| Some((get(&name)?, name)))
    };
    let general = |name: &str| Some((get(name)?, name.to_owned()));
    let is_true =
        |value: Option<String>| value.is_some_and(|value| value.eq_ignore_ascii_case("true"));

    let (is_on, own_endpoint) = match signal {
        Signal::Traces => (file.traces, &file.traces_endpoint),
        Signal::Metrics => (file.metrics, &file.metrics_endpoint),
        Signal::Logs => (file.logs, &file.logs_endpoint),
    };
    let is_on =
        get(&format!("{own}_EXPORTER")).map_or(is_on, |list| list.to_lowercase().contains("otlp"));
    let endpoints = [
        get(&format!("EXPORTER_OTLP_{own}_ENDPOINT")),
        get("EXPORTER_OTLP_ENDPOINT"),
        own_endpoint.clone(),
        file.endpoint.clone(),
    ];
    let (rank, mut url) =
        endpoints.into_iter().enumerate().find_map(|(rank, url)| Some((rank, url?)))?;
    if !is_on || is_true(get("SDK_DISABLED")) {
        return None;
    }

    let mut otlp = file.clone();
    let span = |text: &str| {
        Some(Period(Duration::from_millis(text.parse::<u32>().ok().filter(|ms| *ms > 0)?.into())))
    };
    let count = |text: &str| text.parse().ok().filter(|count| (1..=1 << 20).contains(count));
    let path = |text: &str| Some(Some(PathBuf::from(text)));
    set(&mut otlp.protocol, exporter("PROTOCOL"), named);
    set(&mut otlp.headers, exporter("HEADERS"), |text| Some(text.into()));
    set(&mut otlp.compression, exporter("COMPRESSION"), named);
    set(&mut otlp.timeout, exporter("TIMEOUT"), span);
    set(&mut otlp.ca_file, exporter("CERTIFICATE"), path);
    set(&mut otlp.cert_file, exporter("CLIENT_CERTIFICATE"), path);
    set(&mut otlp.key_file, exporter("CLIENT_KEY"), path);
    set(&mut otlp.service_name, general("SERVICE_NAME"), |text| Some(Some(text.into())));
    set(&mut otlp.resource_attributes, general("RESOURCE_ATTRIBUTES"), |text| Some(text.into()));
    set(&mut otlp.sampler, general("TRACES_SAMPLER"), named);
    set(&mut otlp.sampler_ratio, general("TRACES_SAMPLER_ARG"), |text| {
        text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio))
    });
    // The standard's names for the batch processors of log records and of spans.
    let batching = |name: &str| {
        general(&format!("{}_{name}", if signal == Signal::Logs { "BLRP" } else { "BSP" }))
    };
    set(&mut otlp.queue_size, batching("MAX_QUEUE_SIZE"), count);
    set(&mut otlp.batch_size, batching("MAX_EXPORT_BATCH_SIZE"), count);
    set(&mut otlp.batch_delay, batching("SCHEDULE_DELAY"), span);
    set(&mut otlp.metrics_interval, general("METRIC_EXPORT_INTERVAL"), span);

    if signal == Signal::Metrics
        && exporter("TEMPORALITY_PREFERENCE")
            .is_some_and(|(value, _)| !value.eq_ignore_ascii_case("cumulative"))
    {
        tracing::warn!(
            "OTLP metrics are cumulative, whatever temporality is asked for; a collector's cumulativetodelta processor converts them"
        );
    }

    // No standard has these schemes, but vLLM's guide uses the first.
    for (scheme, standard) in [("grpc://", "http://"), ("grpcs://", "https://")] {
        if let Some(rest) = url.strip_prefix(scheme) {
            (url, otlp.protocol) = (format!("{standard}{rest}"), OtlpProtocol::Grpc);
        }
    }
    match otlp.protocol {
        // The odd ranks are the endpoints that all signals share, so they lack the signal's path.
        OtlpProtocol::Http if rank % 2 == 1 => {
            url = format!("{}/v1/{}", url.trim_end_matches('/'), signal.name())
        }
        OtlpProtocol::Grpc if !url.contains("://") => {
            let is_insecure = is_true(exporter("INSECURE").map(|(value, _)| value));
            url.insert_str(0, if is_insecure { "http://" } else { "https://" });
        }
        _ => {}
    }
    Some(Settings { signal, url, is_from_variable: rank < 2, otlp })
}

fn set<T>(place: &mut T, variable: Option<(String, String)>, parse: impl Fn(&str) -> Option<T>) {
    match variable.map(|(value, name)| (parse(&value), name)) {
        Some((Some(value), _)) => *place = value,
        Some((None, name)) => {
            tracing::warn!("OTEL_{name} is ignored, since tokenclock cannot use its value")
        }
        None => {}
    }
}

fn named<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_value(text.to_lowercase().into()).ok()
}

/// Reads `name=value,name=value`.
pub fn pairs(list: &str) -> impl Iterator<Item = (String, String)> {
    let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
    list.split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(move |(name, value)| (decode(name), decode(value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(signal: Signal, variables: &str) -> Option<String> {
        let lookup = |name: &str| {
            pairs(variables)
                .find(|(short, _)| {
                    name.ends_with(&format!("OTEL_{}", short.replace("X_", "EXPORTER_OTLP_")))
                })
                .map(|pair| pair.1)
        };
        resolve(&Otlp::default(), signal, &lookup).map(|settings| settings.url)
    }

    #[test]
    fn endpoints_follow_the_standard() {
        let both = "X_ENDPOINT=http://c:1/base/,X_METRICS_ENDPOINT=http://m";
        for (signal, variables, expected) in [
            (Signal::Traces, "SERVICE_NAME=a", None),
            (Signal::Traces, both, Some("http://c:1/base/v1/traces")),
            (Signal::Metrics, both, Some("http://m")),
            (Signal::Logs, both, None),
            (Signal::Logs, "X_ENDPOINT=http://c,LOGS_EXPORTER=otlp", Some("http://c/v1/logs")),
            (Signal::Traces, "X_ENDPOINT=c:1,X_PROTOCOL=GRPC", Some("https://c:1")),
            (
                Signal::Traces,
                "X_ENDPOINT=c:1,X_TRACES_PROTOCOL=grpc,X_INSECURE=true",
                Some("http://c:1"),
            ),
            (
                Signal::Traces,
                "X_ENDPOINT=http://c,X_PROTOCOL=smoke,X_TIMEOUT=soon",
                Some("http://c/v1/traces"),
            ),
            (Signal::Traces, "X_TRACES_ENDPOINT=grpc://c:4317", Some("http://c:4317")),
            (Signal::Traces, "X_ENDPOINT=http://c,TRACES_EXPORTER=none", None),
            (Signal::Metrics, "X_ENDPOINT=http://c,SDK_DISABLED=TRUE", None),
        ] {
            assert_eq!(url(signal, variables).as_deref(), expected, "{variables}");
        }
    }
}
