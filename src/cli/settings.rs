//! The flags that `serve`, `check` and `watch` share, and how flags become configuration.

use std::path::PathBuf;

use anyhow::{Context, Result};

use base::config::{self, Config, Override};

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// Where the metrics, health checks and live page are [default: 127.0.0.1:9464]
    #[arg(long, value_name = "ADDR")]
    admin_listen: Option<String>,
    /// A TOML configuration file
    #[arg(long, env = "TOKENCLOCK_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Appends one JSON line for each request; - is standard output
    #[arg(long, value_name = "FILE|-")]
    request_log: Option<String>,
    /// Counts the tokens that the server does not state
    #[arg(long, value_name = "FILE|DIR|HUB_NAME")]
    tokenizer: Option<String>,
    /// Names the model where the request does not
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Sets any configuration key, such as --set timeouts.connect=5s
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Settings {
    /// `more` are the command's own flags, by the keys that they set.
    pub fn load<const N: usize>(self, more: [(&str, Option<String>); N]) -> Result<Config> {
        let mut overrides = Vec::new();
        for setting in &self.set {
            let (key, value) = setting.split_once('=').context("--set takes KEY=VALUE")?;
            overrides.push(Override {
                source: format!("--set {key}"),
                key: key.trim().into(),
                value: value.into(),
            });
        }
        let own = [
            ("admin_listen", self.admin_listen),
            ("request_log", self.request_log),
            ("tokenizer", self.tokenizer),
            ("model", self.model),
        ];
        for (key, value) in more.into_iter().chain(own) {
            let source = format!("--{}", key.replace('_', "-"));
            overrides.extend(value.map(|value| Override { source, key: key.into(), value }));
        }
        config::load(self.config.as_deref(), |name| std::env::var(name).ok(), overrides)
    }
}
