//! Reads the secret with which replicas give a conversation the same id.

use anyhow::{Context, Result};

use base::config::Config;
use tokenclock_core::framing::HashKey;

/// `None` if there is no `sessions.key_file`.
pub fn load(config: &Config) -> Result<Option<HashKey>> {
    let Some(path) = &config.sessions.key_file else { return Ok(None) };
    let read = || HashKey::shared(&std::fs::read(path)?);
    read().map(Some).with_context(|| format!("sessions.key_file {}", path.display()))
}
