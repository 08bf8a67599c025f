//! One request that is to be sent.

use std::collections::BTreeMap;
use std::time::Duration;

pub const DEFAULT_TOKENS: u32 = 128;

#[derive(Clone, Default)]
pub struct Job {
    pub system: Option<String>,
    pub prompt: String,
    pub model: Option<String>,
    pub stream: bool,
    pub sequences: u32,
    pub facts: Facts,
}

/// What its record needs to know of a job, long after the prompt has gone.
#[derive(Clone, Default)]
pub struct Facts {
    /// From the start of the level. `None` where there is no schedule.
    pub due: Option<Duration>,
    pub prompt_tokens: Option<u64>,
    pub limit: u32,
    pub labels: BTreeMap<String, String>,
    pub gives_up_after: Option<Duration>,
}
