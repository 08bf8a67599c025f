//! What the observers of one process share.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use crate::base::budget::Budget;
use crate::config::{Config, Limits};
use crate::dialect::Routes;
use crate::meter::Tolerance;

pub struct Settings {
    /// `None` turns measuring off.
    pub routes: Option<Routes>,
    pub limits: Limits,
    pub budget: Arc<Budget>,
    /// Names the model where the request does not.
    pub default_model: Option<String>,
    pub label_headers: Vec<(String, HeaderName)>,
    pub wants_prompts: bool,
    pub evict_after: Duration,
    pub tolerance: Tolerance,
}

impl Settings {
    pub fn new(config: &Config, budget: &Arc<Budget>, wants_prompts: bool) -> anyhow::Result<Self> {
        let header = |(label, name): (&String, &String)| Some((label.clone(), name.parse().ok()?));
        Ok(Self {
            routes: Some(Routes::new(&config.routes)?).filter(|_| config.measure),
            limits: config.limits.clone(),
            budget: Arc::clone(budget),
            default_model: config.model.clone(),
            label_headers: config.labels.headers.iter().filter_map(header).collect(),
            wants_prompts,
            evict_after: config.timeouts.evict.0,
            tolerance: Tolerance {
                relative: config.tolerance.relative,
                absolute: config.tolerance.absolute.0,
                keeps_late_reads: false,
            },
        })
    }
}
