//! Tries what a start would, without starting. `check` and a reload both use it, so that a setting
//! which cannot work is found now and not at the next restart.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};

use super::listen;
use crate::files::check_writable;
use crate::sinks::otlp::Otlp;
use crate::tokenizer::TokenizerQueues;
use base::config::Config;
use proxy::Shared;

/// All but the ports. It creates no file. Tokenizers that are `running` already are not loaded again.
pub fn try_settings(config: Config, running: Option<&Config>) -> Result<Shared> {
    let shared = Shared::new(config)?;
    let config = &shared.config;
    tokenclock_core::observe::Settings::new(config, &shared.budget)?;
    let tokenizers = |it: &Config| (it.measure, it.tokenizer.clone(), it.tokenizers.clone());
    if running.is_none_or(|running| tokenizers(running) != tokenizers(config)) {
        TokenizerQueues::for_config(config, &shared.budget)?;
    }
    Otlp::check(&config.otlp)?;
    crate::session_key::load(config)?;
    if let Some(log) = config.request_log.as_deref().filter(|path| *path != Path::new("-")) {
        check_writable(log)
            .with_context(|| format!("cannot open the request log {}", log.display()))?;
    }
    Ok(shared)
}

/// A port that this process has `held` would be free after a restart, so only its address is tried.
pub fn try_ports(config: &Config, held: &[SocketAddr]) -> Result<()> {
    let tried = |mut address: SocketAddr| {
        if held.iter().any(|own| own.port() == address.port()) {
            address.set_port(0);
        }
        address
    };
    listen(tried(config.listen.0), tried(config.admin_listen.0)).map(drop)
}
