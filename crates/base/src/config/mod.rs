//! The settings of `serve`. `config/tokenclock.toml` explains each one and shows its default.
//!
//! Key names are public and stored: add to them, and rename none.

mod in_force;
mod load;
mod reload;
mod upstream;
mod validate;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use in_force::{InForce, Reloads};
pub use load::{Override, load};
pub use upstream::UpstreamUrl;
pub use values::{ListenAddress, Period, Size};

use crate::named_enum;

/// Declares a table of settings, each with its default beside it.
macro_rules! settings {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[$doc:meta])* $key:ident: $type:ty = $default:expr,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[$doc])* pub $key: $type,)+
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($key: $default,)+ }
            }
        }
    };
}

settings! {
    pub struct Config {
        upstream: Option<UpstreamUrl> = None,
        grpc_upstream: Option<UpstreamUrl> = None,
        listen: ListenAddress = ListenAddress::loopback(8080),
        admin_listen: ListenAddress = ListenAddress::loopback(9464),
        request_log: Option<PathBuf> = None,
        tokenizer: Option<String> = None,
        model: Option<String> = None,
        provider: String = "self_hosted".into(),
        instance: Option<String> = None,
        workers: Option<usize> = None,
        measure: bool = true,
        forwarding: Forwarding = Forwarding::default(),
        tls: ListenerTls = ListenerTls::default(),
        upstream_tls: UpstreamTls = UpstreamTls::default(),
        timeouts: Timeouts = Timeouts::default(),
        shutdown: Shutdown = Shutdown::default(),
        limits: Limits = Limits::default(),
        labels: LabelSettings = LabelSettings::default(),
        buckets: Buckets = Buckets::default(),
        stall: HangThresholds = HangThresholds::default(),
        explain: Explain = Explain::default(),
        sessions: Sessions = Sessions::default(),
        otlp: Otlp = Otlp::default(),
        tolerance: ToleranceSettings = ToleranceSettings::default(),
        routes: BTreeMap<String, String> = BTreeMap::new(),
        tokenizers: BTreeMap<String, String> = BTreeMap::new(),
        slo: Vec<Slo> = Vec::new(),
    }
}

named_enum! {
    pub enum HostHeader {
        /// Keep it for http upstreams, and rewrite it for https ones.
        Auto = "auto",
        Keep = "keep",
        Rewrite = "rewrite",
    }
}

named_enum! {
    pub enum Reuse {
        /// Reuse TLS connections freely, plaintext ones briefly, and those on loopback never.
        Auto = "auto",
        Always = "always",
        Never = "never",
    }
}

named_enum! {
    pub enum Http2Connections {
        Shared = "shared",
        /// Each call has a connection to itself, so that its frames keep their own stamps.
        PerCall = "per_call",
    }
}

named_enum! {
    /// What `/readyz` asks of an upstream that has no `health_path`.
    pub enum ReadyWhen {
        Connects = "connects",
        Replies = "replies",
    }
}

settings! {
    pub struct Forwarding {
        host_header: HostHeader = HostHeader::Auto,
        reuse_connections: Reuse = Reuse::Auto,
        http2_connections: Http2Connections = Http2Connections::Shared,
        force_http2: bool = false,
        health_path: Option<String> = None,
        ready_when: ReadyWhen = ReadyWhen::Connects,
    }
}

settings! {
    pub struct ListenerTls {
        cert_file: Option<PathBuf> = None,
        key_file: Option<PathBuf> = None,
    }
}

settings! {
    pub struct UpstreamTls {
        ca_file: Option<PathBuf> = None,
        cert_file: Option<PathBuf> = None,
        key_file: Option<PathBuf> = None,
        server_name: Option<String> = None,
    }
}

settings! {
    pub struct Timeouts {
        connect: Period = Period::secs(10),
        header_read: Period = Period::secs(30),
        /// Longer than load balancers keep their own, so that they close first.
        client_idle: Period = Period::secs(15 * 60),
        /// Below the 5 s of vLLM and llama.cpp, so that we close first.
        upstream_idle: Period = Period::secs(4),
        flush: Period = Period::secs(10),
        evict: Period = Period::secs(60),
        /// A record is due in the log within a second.
        tokenizer: Period = Period::millis(500),
        response_head: Option<Period> = None,
        silence: Option<Period> = None,
        total: Option<Period> = None,
    }
}

settings! {
    pub struct Shutdown {
        delay: Period = Period::secs(0),
        /// Within Kubernetes' default of 30 s, which leaves time to flush the log.
        grace: Period = Period::secs(25),
    }
}

settings! {
    pub struct Limits {
        header_size: Size = Size::kib(64),
        connections: usize = 32_768,
        streams: usize = 32_768,
        read_ahead: Size = Size::kib(1024),
        replay: Size = Size::kib(1024),
        request_body: Size = Size::kib(64 * 1024),
        event: Size = Size::kib(16 * 1024),
        decompressed: Size = Size::kib(128 * 1024),
        nesting: usize = 128,
        sequences: usize = 1024,
        batch: usize = 8192,
        memory: Size = Size::kib(256 * 1024),
        log_queue: usize = 16_384,
        tokenizer_queue: usize = 4096,
    }
}

impl Limits {
    /// No more requests, prompts or members than this are read from one message.
    pub const LARGEST_BATCH: usize = 65_536;
}

settings! {
    pub struct LabelSettings {
        models: Vec<String> = Vec::new(),
        max_models: usize = 100,
        max_length: usize = 128,
        max_header_values: usize = 50,
        max_sets: usize = 1000,
        expire_after: Period = Period::secs(3600),
        prompt_sizes: Vec<Size> = Vec::new(),
        headers: BTreeMap<String, String> = BTreeMap::new(),
    }
}

settings! {
    /// Upper bounds of the classic buckets.
    pub struct Buckets {
        first_token: Vec<f64> = vec![
            0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.2, 0.25, 0.35, 0.5, 0.75, 1.0, 1.5,
            2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 300.0, 600.0,
        ],
        token_gap: Vec<f64> = vec![
            0.0005, 0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.0125, 0.015, 0.02, 0.025, 0.03, 0.04,
            0.05, 0.06, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0,
        ],
        duration: Vec<f64> = vec![
            0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 3.5, 5.0, 10.0, 20.0, 30.0, 60.0, 120.0, 300.0,
            600.0, 1800.0, 3600.0,
        ],
        tokens: Vec<f64> = vec![
            1.0, 4.0, 16.0, 64.0, 128.0, 256.0, 512.0, 1024.0, 2048.0, 4096.0, 8192.0, 16_384.0,
            65_536.0, 262_144.0, 1_048_576.0,
        ],
    }
}

settings! {
    /// How long a request may be silent in each phase before it counts as stalled.
    pub struct HangThresholds {
        waiting: Period = Period::secs(60),
        streaming: Period = Period::secs(15),
        unary: Period = Period::secs(600),
    }
}

settings! {
    /// The standard `OTEL_*` variables beat these.
    pub struct Otlp {
        endpoint: Option<String> = None,
        traces_endpoint: Option<String> = None,
        metrics_endpoint: Option<String> = None,
        logs_endpoint: Option<String> = None,
        traces: bool = true,
        metrics: bool = true,
        logs: bool = false,
        protocol: OtlpProtocol = OtlpProtocol::Http,
        headers: String = String::new(),
        compression: OtlpCompression = OtlpCompression::None,
        timeout: Period = Period::secs(10),
        ca_file: Option<PathBuf> = None,
        cert_file: Option<PathBuf> = None,
        key_file: Option<PathBuf> = None,
        service_name: Option<String> = None,
        resource_attributes: String = String::new(),
        sampler: Sampler = Sampler::ParentBasedAlwaysOn,
        sampler_ratio: f64 = 1.0,
        keep_slo_misses: bool = false,
        queue_size: usize = 2048,
        batch_size: usize = 512,
        batch_delay: Period = Period::secs(5),
        metrics_interval: Period = Period::secs(60),
    }
}

named_enum! {
    pub enum OtlpProtocol {
        Http = "http/protobuf",
        Grpc = "grpc",
    }
}

named_enum! {
    pub enum OtlpCompression {
        None = "none",
        Gzip = "gzip",
    }
}

named_enum! {
    pub enum Sampler {
        AlwaysOn = "always_on",
        AlwaysOff = "always_off",
        Ratio = "traceidratio",
        ParentBasedAlwaysOn = "parentbased_always_on",
        ParentBasedAlwaysOff = "parentbased_always_off",
        ParentBasedRatio = "parentbased_traceidratio",
    }
}

settings! {
    pub struct Explain {
        enabled: bool = true,
    }
}

settings! {
    pub struct Sessions {
        key_file: Option<PathBuf> = None,
    }
}

settings! {
    /// A figure is withheld if its bounds are wider than both of these.
    pub struct ToleranceSettings {
        relative: f64 = 0.05,
        absolute: Period = Period(std::time::Duration::from_micros(500)),
    }
}

settings! {
    pub struct Slo {
        name: String = String::new(),
        model: Option<String> = None,
        /// Limits it to requests with these values of header labels.
        labels: BTreeMap<String, String> = BTreeMap::new(),
        goal: f64 = 0.99,
        ttft: Option<Period> = None,
        tpot: Option<Period> = None,
        max_gap: Option<Period> = None,
        duration: Option<Period> = None,
    }
}

#[cfg(test)]
mod tests;
