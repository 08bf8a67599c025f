//! Takes on new settings and certificates, on SIGHUP or when their files change.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use std::time::Duration;

use anyhow::{Context, Result};

use super::{Server, memory_limit, preflight};
use base::config::Config;

pub struct Reloader {
    file: Option<PathBuf>,
    /// Those that the file names, even if they could not be loaded.
    certificates: Vec<PathBuf>,
    load: Box<dyn Fn() -> Result<Config>>,
    /// Fingerprints of the files: when they were last loaded, and at the last look.
    loaded: u64,
    seen: u64,
}

impl Reloader {
    pub const LOOK_EVERY: Duration = Duration::from_secs(1);

    pub fn new(
        file: Option<PathBuf>,
        load: impl Fn() -> Result<Config> + 'static,
        server: &Server,
    ) -> Self {
        let certificates = server.in_force.get().config.certificate_files().cloned().collect();
        let mut reloader = Self { file, certificates, load: Box::new(load), loaded: 0, seen: 0 };
        reloader.loaded = reloader.fingerprint();
        reloader
    }

    /// By content, since Kubernetes swaps a link and an editor may keep the time.
    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for path in self.file.iter().chain(&self.certificates).filter(|path| path.is_file()) {
            std::fs::read(path).ok().hash(&mut hasher);
        }
        hasher.finish()
    }

    /// A change must last for two looks, so that a file is not read while it is being written.
    pub fn look(&mut self, server: &Server) {
        let now = self.fingerprint();
        if std::mem::replace(&mut self.seen, now) == now && now != self.loaded {
            self.reload(server);
        }
    }

    pub fn reload(&mut self, server: &Server) {
        // A pipe would now read as an empty file, which is valid and would undo every setting.
        let is_spent = self.file.as_ref().is_some_and(|path| path.exists() && !path.is_file());
        self.loaded = self.fingerprint();
        let new =
            if is_spent { Ok(Config::clone(&server.in_force.get().config)) } else { (self.load)() };
        let named = new.as_ref().map(|new| new.certificate_files().cloned().collect());
        if let Some(named) = named.ok().filter(|named| *named != self.certificates) {
            self.certificates = named;
            self.loaded = self.fingerprint();
        }
        match new.and_then(|new| apply(server, new)) {
            Ok(left) if left.is_empty() => tracing::info!("reloaded the settings"),
            Ok(left) => tracing::warn!(
                "reloaded the settings, but these need a restart: {}",
                left.join(", ")
            ),
            Err(error) => {
                server.in_force.reload(None);
                tracing::warn!("cannot reload, so the old settings stay: {error:#}");
            }
        }
    }
}

/// Returns the keys that were not applied.
fn apply(server: &Server, mut new: Config) -> Result<Vec<String>> {
    let old = server.in_force.get();
    memory_limit::fit_to_container(&mut new.limits);
    let (config, left) = old.config.reloaded(&new);
    if !left.is_empty() {
        preflight::try_ports(&new, &[server.address, server.admin_address])
            .and_then(|()| preflight::try_settings(new, Some(&old.config)))
            .context("a restart would fail")?;
    }
    // The file is valid by itself, so the fault lies in taking only part of it.
    config
        .validate()
        .with_context(|| format!("it rests on {}, which needs a restart", left.join(", ")))?;
    server.in_force.reload(Some(old.reloaded(config)?));
    Ok(left)
}
