//! Which settings a running process can take on.

use std::path::PathBuf;

use serde_json::Value;

use super::Config;

impl Config {
    /// These settings with the reloadable ones of `new`, and the other keys that differ.
    pub fn reloaded(&self, new: &Self) -> (Self, Vec<String>) {
        let mut merged = self.clone();
        merged.slo.clone_from(&new.slo);
        merged.stall.clone_from(&new.stall);
        merged.routes.clone_from(&new.routes);
        merged.labels.models.clone_from(&new.labels.models);
        merged.upstream_tls.clone_from(&new.upstream_tls);
        merged.timeouts =
            super::Timeouts { tokenizer: self.timeouts.tokenizer, ..new.timeouts.clone() };
        // Turning TLS on or off would cut every client off.
        if self.tls.cert_file.is_some() == new.tls.cert_file.is_some() {
            merged.tls.clone_from(&new.tls);
        }
        let [ours, theirs] =
            [&merged, new].map(|config| serde_json::to_value(config).unwrap_or_default());
        (merged, differences(&ours, &theirs))
    }

    pub fn certificate_files(&self) -> impl Iterator<Item = &PathBuf> {
        let (ours, upstream) = (&self.tls, &self.upstream_tls);
        [
            &ours.cert_file,
            &ours.key_file,
            &upstream.ca_file,
            &upstream.cert_file,
            &upstream.key_file,
        ]
        .into_iter()
        .flatten()
    }
}

fn differences(ours: &Value, theirs: &Value) -> Vec<String> {
    let changed =
        theirs.as_object().into_iter().flatten().filter(|(key, value)| ours[key] != **value);
    let names = changed.flat_map(|(key, value)| match differences(&ours[key], value) {
        inner if inner.is_empty() => vec![key.clone()],
        inner => inner.iter().map(|inner| format!("{key}.{inner}")).collect(),
    });
    names.collect()
}
