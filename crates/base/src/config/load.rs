//! Layers the configuration: flags beat variables, which beat the file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::Config;

/// One setting from a flag or a variable.
#[derive(Debug)]
pub struct Override {
    /// The flag or variable, for error messages.
    pub source: String,
    /// A dotted key, such as `timeouts.connect`.
    pub key: String,
    pub value: String,
}

pub fn load(
    file: Option<&Path>,
    variable: impl Fn(&str) -> Option<String>,
    flags: Vec<Override>,
) -> Result<Config> {
    let mut config = file.map(read_file).transpose()?.unwrap_or_default();
    for setting in variables(variable)?.into_iter().chain(flags) {
        config = apply(&config, &setting).with_context(|| setting.source)?;
    }
    config.validate()?;
    Ok(config)
}

fn read_file(path: &Path) -> Result<Config> {
    let name = path.display();
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged && !text.contains('\0'), "{name} is not UTF-8 text; save it as UTF-8");
    toml::from_str(&text).map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let key = before.rsplit('\n').next().and_then(|start| start.split_once('='));
        let key = key.map(|(key, _)| format!(" {}:", key.trim())).unwrap_or_default();
        anyhow!("{name}, line {line}:{key} {}", reword(error.message()))
    })
}

fn reword(message: &str) -> String {
    message.trim().replace('\n', "; ").replace("unknown field", "unknown key")
}

/// Only the names of known keys are looked up: Kubernetes adds `TOKENCLOCK_PORT` and others of its
/// own for a service called `tokenclock`.
fn variables(variable: impl Fn(&str) -> Option<String>) -> Result<Vec<Override>> {
    let mut keys = Vec::new();
    for (name, value) in serde_json::to_value(Config::default())?.as_object().into_iter().flatten()
    {
        match value.as_object().filter(|table| !table.is_empty()) {
            Some(table) => keys.extend(table.keys().map(|key| format!("{name}.{key}"))),
            None => keys.push(name.clone()),
        }
    }
    let lookup = |key: String| {
        let source = format!("TOKENCLOCK_{}", key.replace('.', "_").to_uppercase());
        let value = variable(&source).filter(|value| !value.is_empty())?;
        Some(Override { source, key, value })
    };
    Ok(keys.into_iter().filter_map(lookup).collect())
}

/// The value is taken as plain text if the key accepts that, and otherwise as TOML.
fn apply(config: &Config, setting: &Override) -> Result<Config> {
    let with = |value: Value| {
        let mut tree = serde_json::to_value(config)?;
        let mut place = &mut tree;
        for name in setting.key.splitn(depth(&setting.key), '.') {
            let Some(table) = place.as_object_mut() else { bail!("unknown key `{}`", setting.key) };
            place = table.entry(name).or_insert(Value::Null);
        }
        *place = value;
        Config::deserialize(tree).map_err(|error| anyhow!(reword(&error.to_string())))
    };
    with(Value::String(setting.value.clone())).or_else(|as_text| {
        match setting.value.parse::<toml::Value>() {
            Ok(typed) => with(serde_json::to_value(typed)?),
            Err(_) => Err(as_text),
        }
    })
}

/// The names in a map, such as models, may hold dots of their own.
fn depth(key: &str) -> usize {
    if key.starts_with("labels.headers.") { 3 } else { 2 }
}
