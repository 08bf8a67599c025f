//! What a request could have had from the prefix cache, and what it got. This is stored: add keys with
//! defaults, and change none.

use serde::{Deserialize, Serialize};

use super::explanation::PartsSource;
use base::named_enum;

named_enum! {
    pub enum Miss {
        PrefixChanged = "prefix_changed",
        Evicted = "evicted",
        OtherEngine = "other_engine",
        Rewritten = "rewritten",
        Unknown = "unknown",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cache {
    /// Its session's last prompt, or what it shares with any earlier prompt if that is more. `None` if its
    /// earlier turns have been forgotten, or went to another replica.
    pub reusable_tokens: Option<u32>,
    /// `None` if it is not stated and the prefill's time does not tell.
    pub cached_tokens: Option<u32>,
    pub source: PartsSource,
    pub miss: Option<Miss>,
    /// `tools`, `system`, `messages[N]`, or a member of the request such as `cache_salt`.
    pub changed_at: Option<String>,
    /// Since the end of its session's last turn.
    pub idle_ms: Option<f64>,
    /// The prefill that a hit would have saved.
    pub lost_ms: Option<f64>,
    /// The start of its prompt that an earlier one had too.
    #[serde(default)]
    pub shared_tokens: u32,
    /// Its whole prompt, in the same measure.
    #[serde(default)]
    pub prompt_tokens: u32,
}

impl Cache {
    /// Zero unless it is a miss.
    pub fn missed_tokens(&self) -> u32 {
        let cached = self.cached_tokens.unwrap_or(self.shared_tokens);
        self.miss.and(self.reusable_tokens).map_or(0, |reusable| reusable.saturating_sub(cached))
    }
}
