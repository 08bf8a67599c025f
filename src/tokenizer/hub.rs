//! Gets a tokenizer by its Hugging Face name. Nothing is written, so a read-only root will do.

use std::env;
use std::path::PathBuf;

use std::time::Duration;

use anyhow::{Result, bail};

use super::{FILE_NAMES, find_in};
use proxy::net::credentials::Credentials;

const LARGEST_FILE: u64 = 256 << 20;

/// `name` or `owner/name`, unless it looks like a mistyped file.
pub fn is_name(source: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let is_file = source.ends_with(".json") || source.ends_with(".model");
    !is_file && source.split('/').count() <= 2 && source.split('/').all(is_part)
}

pub fn fetch(name: &str) -> Result<Vec<u8>> {
    if let Some(file) = cached(name) {
        return Ok(std::fs::read(file)?);
    }
    if env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "on" | "yes"))
    {
        bail!("it is not in the local cache, and HF_HUB_OFFLINE is set");
    }
    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
    let agent = agent()?;
    let mut refusal = None;
    for file in FILE_NAMES {
        let mut request =
            agent.get(format!("{}/{name}/resolve/main/{file}", endpoint.trim_end_matches('/')));
        if let Some(token) = token() {
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        match request.call() {
            Ok(mut reply) => {
                return Ok(reply.body_mut().with_config().limit(LARGEST_FILE).read_to_vec()?);
            }
            Err(ureq::Error::StatusCode(404)) => {}
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => refusal = Some(status),
            Err(error) => return Err(error.into()),
        }
    }
    match refusal {
        Some(status) => {
            bail!("the hub answered {status}; check the name, or set HF_TOKEN for a gated model")
        }
        None => bail!("the hub has no tokenizer under that name"),
    }
}

fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn home() -> Option<PathBuf> {
    let cache = || path_in("XDG_CACHE_HOME").or_else(|| Some(path_in("HOME")?.join(".cache")));
    path_in("HF_HOME").or_else(|| Some(cache()?.join("huggingface")))
}

/// The variable's, or else the one that `hf auth login` saved.
fn token() -> Option<String> {
    let saved = || {
        std::fs::read_to_string(path_in("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?)
            .ok()
    };
    let is_set = |token: &String| !token.trim().is_empty();
    env::var("HF_TOKEN").ok().filter(is_set).or_else(saved).filter(is_set)
}

/// Looks where Hugging Face's own clients keep their downloads.
fn cached(name: &str) -> Option<PathBuf> {
    let cache = path_in("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")))?;
    let model = cache.join(format!("models--{}", name.replace('/', "--")));
    let revision = std::fs::read_to_string(model.join("refs/main")).ok()?;
    find_in(&model.join("snapshots").join(revision.trim()))
}

fn agent() -> Result<ureq::Agent> {
    let config = ureq::Agent::config_builder()
        .tls_config(Credentials::load(None, None)?.for_ureq()?)
        // The hub redirects within itself, but a file store elsewhere must not see the token.
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_global(Some(Duration::from_secs(300)));
    Ok(config.build().into())
}
