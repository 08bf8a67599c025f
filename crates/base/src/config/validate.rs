//! The rules that span several settings, or that a type cannot express.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use http::HeaderName;

use super::{Config, Limits, Size, UpstreamUrl};

/// Labels that we or Prometheus set.
const TAKEN_LABELS: [&str; 14] = [
    "protocol",
    "stream",
    "outcome",
    "error_type",
    "token_source",
    "slo",
    "result",
    "phase",
    "reason",
    "prompt_size",
    "le",
    "quantile",
    "job",
    "instance",
];

/// A header with one of these in its name is taken to hold a credential.
const SECRET_WORDS: [&str; 11] = [
    "auth",
    "cookie",
    "key",
    "token",
    "secret",
    "password",
    "credential",
    "session",
    "signature",
    "jwt",
    "assertion",
];

impl Config {
    pub fn validate(&self) -> Result<()> {
        self.validate_addresses()?;
        self.validate_ranges()?;
        self.validate_labels()?;
        self.validate_buckets()?;
        self.validate_slos()?;
        ensure!(
            (0.0..=1.0).contains(&self.otlp.sampler_ratio),
            "otlp.sampler_ratio must be from 0 to 1"
        );
        ensure!(
            (0.0..=1.0).contains(&self.tolerance.relative),
            "tolerance.relative must be a share from 0 to 1, such as 0.05"
        );
        Ok(())
    }

    /// The upstream of all but gRPC. With only `grpc_upstream` set, everything goes there.
    pub fn http_upstream(&self) -> Result<&UpstreamUrl> {
        match self.upstream.as_ref().or(self.grpc_upstream.as_ref()) {
            Some(url) => Ok(url),
            None => bail!(
                "no upstream: give the model server's URL with --upstream, TOKENCLOCK_UPSTREAM or the `upstream` key"
            ),
        }
    }

    fn validate_addresses(&self) -> Result<()> {
        let listen = self.listen.0;
        for url in self.upstream.iter().chain(&self.grpc_upstream) {
            let ip = url.ip();
            let is_this_host = ip == Some(listen.ip().to_canonical())
                || (url.is_loopback() && listen.ip().is_unspecified())
                || ((url.is_localhost() || ip.is_some_and(|ip| ip.is_unspecified()))
                    && listen.ip().is_loopback());
            ensure!(
                url.port != listen.port() || !is_this_host,
                "the upstream {url} is tokenclock's own address; choose another port with --listen"
            );
        }
        ensure!(
            listen.port() == 0 || self.listen != self.admin_listen,
            "listen and admin_listen are both {listen}"
        );
        for (table, cert, key) in [
            ("tls", &self.tls.cert_file, &self.tls.key_file),
            ("upstream_tls", &self.upstream_tls.cert_file, &self.upstream_tls.key_file),
        ] {
            ensure!(cert.is_some() == key.is_some(), "{table}: set both cert_file and key_file");
        }
        if let Some(path) = &self.forwarding.health_path {
            ensure!(
                path.starts_with('/') && path.parse::<http::uri::PathAndQuery>().is_ok(),
                "forwarding.health_path must be a path, such as \"/health\""
            );
        }
        Ok(())
    }

    fn validate_ranges(&self) -> Result<()> {
        let (limits, timeouts) = (&self.limits, &self.timeouts);
        let million = 1 << 20;
        for (key, value, most) in [
            ("workers", self.workers.unwrap_or(1), 1024),
            ("limits.connections", limits.connections, 16 * million),
            ("limits.streams", limits.streams, 16 * million),
            ("limits.nesting", limits.nesting, million),
            ("limits.sequences", limits.sequences, Limits::LARGEST_BATCH),
            ("limits.batch", limits.batch, Limits::LARGEST_BATCH),
            ("limits.log_queue", limits.log_queue, 16 * million),
            ("limits.tokenizer_queue", limits.tokenizer_queue, 16 * million),
            ("otlp.queue_size", self.otlp.queue_size, million),
            ("otlp.batch_size", self.otlp.batch_size, million),
            ("labels.max_length", self.labels.max_length, 500),
            ("labels.max_sets", self.labels.max_sets, million),
        ] {
            ensure!((1..=most).contains(&value), "{key} must be from 1 to {most}, not {value}");
        }
        ensure!(
            (Size::kib(8)..=Size::kib(16 * 1024)).contains(&limits.header_size),
            "limits.header_size must be from 8KiB to 16MiB"
        );
        for (key, span) in [
            ("timeouts.connect", Some(timeouts.connect)),
            ("timeouts.header_read", Some(timeouts.header_read)),
            ("timeouts.client_idle", Some(timeouts.client_idle)),
            ("timeouts.upstream_idle", Some(timeouts.upstream_idle)),
            ("timeouts.flush", Some(timeouts.flush)),
            ("timeouts.evict", Some(timeouts.evict)),
            ("timeouts.response_head", timeouts.response_head),
            ("timeouts.silence", timeouts.silence),
            ("timeouts.total", timeouts.total),
            ("otlp.timeout", Some(self.otlp.timeout)),
            ("otlp.batch_delay", Some(self.otlp.batch_delay)),
            ("otlp.metrics_interval", Some(self.otlp.metrics_interval)),
            ("labels.expire_after", Some(self.labels.expire_after)),
        ] {
            ensure!(span.is_none_or(|span| span.0.as_millis() > 0), "{key} must be at least 1ms");
        }
        Ok(())
    }

    fn validate_labels(&self) -> Result<()> {
        for (label, header) in &self.labels.headers {
            let is_name = label.starts_with(|first: char| first.is_ascii_alphabetic())
                && label.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
            ensure!(
                is_name,
                "labels.headers: {label:?} is not a label name; use letters, digits and _"
            );
            ensure!(
                !TAKEN_LABELS.contains(&&**label) && !label.starts_with("gen_ai_"),
                "labels.headers: the label {label:?} is already in use"
            );
            let Ok(name) = header.parse::<HeaderName>() else {
                bail!("labels.headers: {header:?} is not a header name");
            };
            ensure!(
                !SECRET_WORDS.iter().any(|word| name.as_str().contains(word)),
                "labels.headers: {header:?} looks like a credential, and would be published"
            );
        }
        ensure!(
            self.labels.prompt_sizes.is_sorted_by(|smaller, larger| smaller < larger),
            "labels.prompt_sizes must ascend"
        );
        Ok(())
    }

    fn validate_buckets(&self) -> Result<()> {
        for (key, bounds) in [
            ("first_token", &self.buckets.first_token),
            ("token_gap", &self.buckets.token_gap),
            ("duration", &self.buckets.duration),
            ("tokens", &self.buckets.tokens),
        ] {
            ensure!(
                (1..=200).contains(&bounds.len())
                    && bounds.iter().all(|bound| bound.is_finite() && *bound > 0.0)
                    && bounds.is_sorted_by(|lower, upper| lower < upper),
                "buckets.{key} must be 1 to 200 positive numbers that ascend"
            );
        }
        Ok(())
    }

    fn validate_slos(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        for slo in &self.slo {
            let name = &slo.name;
            ensure!(!name.is_empty(), "every [[slo]] needs a name");
            ensure!(
                slo.ttft.or(slo.tpot).or(slo.max_gap).or(slo.duration).is_some(),
                "the SLO {name:?} has no target; set ttft, tpot, max_gap or duration"
            );
            ensure!(
                slo.goal > 0.0 && slo.goal < 1.0,
                "the goal of the SLO {name:?} must be a share between 0 and 1, such as 0.99"
            );
            for label in slo.labels.keys() {
                ensure!(
                    self.labels.headers.contains_key(label),
                    "the SLO {name:?} names the label {label:?}, which is not under [labels.headers]"
                );
            }
            ensure!(
                seen.insert((name, &slo.model, &slo.labels)),
                "the SLO {name:?} is defined twice for the same model and labels"
            );
        }
        Ok(())
    }
}
