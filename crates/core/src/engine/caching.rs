//! Whether an engine reuses the starts that its prompts share. Most do, so costs are learnt from a prompt's new tokens alone.
//! With the prefix cache off, that would make the costs wrong, and every hit and miss that is inferred from them.

use super::events::Prompt;
use super::fit::RecentMajority;
use super::tuning::*;

#[derive(Clone, Default)]
pub struct Caching {
    /// The prompt with which the next ones are compared, and what it cost.
    reference: Option<(Prompt, f64)>,
    /// Whether the cost of such prompts follows their whole size, and not their new text.
    follows_size: RecentMajority<LASTING_MEMORY>,
    pub is_off: bool,
}

impl Caching {
    /// Notes what a prompt was found to cost, which needs no curve. Returns whether that changed the verdict.
    pub fn note(&mut self, prompt: Prompt, ms: f64) -> bool {
        let is_mostly_shared = (prompt.size / 2.0..prompt.size).contains(&prompt.shared);
        if !is_mostly_shared || prompt.has_more {
            return false;
        }
        let (before, before_ms) = *self.reference.get_or_insert((prompt, ms));
        let new = |it: Prompt| it.size - it.shared;
        let [cost, size, new] =
            [ms / before_ms, prompt.size / before.size, new(prompt) / new(before)].map(f64::ln);
        // If the sizes are alike, a fixed cost would follow them too.
        if size.abs().min((size - new).abs()) > 2.0 * PROMPT_ERROR {
            let error = (cost - size).abs();
            self.follows_size.note(error < (cost - new).abs().min(size.abs() / 2.0));
            self.reference = Some((prompt, ms));
        }
        let RecentMajority { share, count } = self.follows_size;
        let needed = if self.is_off { 1.0 / 3.0 } else { 2.0 / 3.0 };
        let is_off = count >= TELLING_PROMPTS as f64 && share > needed;
        std::mem::replace(&mut self.is_off, is_off) != is_off
    }
}
