//! Token counts as a server states them.

use serde::{Deserialize, Serialize};

/// What the server stated for a whole request. Input includes cached tokens, and output includes
/// reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub reasoning_tokens: Option<u32>,
    /// Output that is no part of the answer, but that the server does not call reasoning.
    #[serde(skip)]
    pub unlabelled_reasoning: Option<u32>,
}

impl Usage {
    pub fn of(input_tokens: Option<u32>, output_tokens: Option<u32>) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }

    /// Fills the gaps in `self` from `earlier`. Counts never fall, so a zero after one is a filler.
    pub fn or(self, earlier: Self) -> Self {
        let latest = |later: Option<u32>, earlier| later.filter(|n| *n > 0).or(earlier).or(later);
        Self {
            input_tokens: latest(self.input_tokens, earlier.input_tokens),
            output_tokens: latest(self.output_tokens, earlier.output_tokens),
            cached_tokens: latest(self.cached_tokens, earlier.cached_tokens),
            reasoning_tokens: latest(self.reasoning_tokens, earlier.reasoning_tokens),
            unlabelled_reasoning: latest(self.unlabelled_reasoning, earlier.unlabelled_reasoning),
        }
    }

    /// The output tokens that are no part of the answer, if the server tells.
    pub fn thought_tokens(self) -> Option<u32> {
        [self.reasoning_tokens, self.unlabelled_reasoning]
            .into_iter()
            .flatten()
            .reduce(u32::saturating_add)
    }
}
