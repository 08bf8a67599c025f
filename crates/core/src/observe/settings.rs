//! What the observers of one process share.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use crate::dialect::Routes;
use crate::meter::Tolerance;
use base::budget::Budget;
use base::config::{Config, Limits};

pub struct Settings {
    /// `None` turns measuring off.
    pub routes: Option<Routes>,
    pub limits: Limits,
    pub budget: Arc<Budget>,
    /// Names the model where the request does not.
    pub default_model: Option<String>,
    pub label_headers: Vec<(String, HeaderName)>,
    pub tokenized: Tokenized,
    pub explains: bool,
    pub evict_after: Duration,
    pub tolerance: Tolerance,
}

/// The models that have a tokenizer, and whose text is therefore kept.
pub struct Tokenized {
    every_model: bool,
    models: Vec<String>,
    /// For `bench`, which has counted its prompts already.
    pub outputs_only: bool,
}

impl Tokenized {
    pub fn covers(&self, model: Option<&str>) -> bool {
        self.every_model || self.models.iter().any(|listed| Some(&**listed) == model)
    }

    pub fn covers_any(&self) -> bool {
        self.every_model || !self.models.is_empty()
    }
}

impl Settings {
    pub fn new(config: &Config, budget: &Arc<Budget>) -> anyhow::Result<Self> {
        let header = |(label, name): (&String, &String)| Some((label.clone(), name.parse().ok()?));
        Ok(Self {
            routes: Some(Routes::new(&config.routes)?).filter(|_| config.measure),
            limits: config.limits.clone(),
            budget: Arc::clone(budget),
            default_model: config.model.clone(),
            label_headers: config.labels.headers.iter().filter_map(header).collect(),
            tokenized: Tokenized {
                every_model: config.tokenizer.is_some(),
                models: config.tokenizers.keys().cloned().collect(),
                outputs_only: false,
            },
            explains: config.explain.enabled,
            evict_after: config.timeouts.evict.0,
            tolerance: Tolerance {
                relative: config.tolerance.relative,
                absolute: config.tolerance.absolute.0.into(),
                keeps_late_reads: false,
            },
        })
    }
}
