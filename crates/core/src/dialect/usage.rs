//! Reads token counts, under the many names that servers give them.

use super::json::{Members, Raw, members};
use record::Usage;

members! {
    struct Timings<'a> { cache_n: Raw<'a>, prompt_n: Raw<'a>, predicted_n: Raw<'a> }
}

/// Some servers send zeros where they have nothing to say.
pub(super) fn unless_blank(usage: Usage) -> Option<Usage> {
    (usage.input_tokens > Some(0) || usage.output_tokens > Some(0)).then_some(usage)
}

/// Reads a `usage` object of any vendor.
pub(super) fn read_usage(usage: Raw) -> Option<Usage> {
    unless_blank(Stated::read(usage)?.reconciled())
}

/// Reads the `usage` of a request that has no output, where a total is the input.
pub(super) fn read_input_usage(usage: Raw) -> Option<Usage> {
    let Stated { usage, total, .. } = Stated::read(usage)?;
    let input_tokens = usage.input_tokens.filter(|count| *count > 0).or(total);
    unless_blank(Usage { input_tokens, output_tokens: None, ..usage })
}

/// llama.cpp's `timings` hold a choice's counts even when usage was not asked for.
pub(super) fn read_timings(timings: Raw) -> Option<Usage> {
    let timings: Timings = timings.object()?;
    let cached_tokens = timings.cache_n.count();
    // Builds that do not say how much was cached give no prompt size.
    let input =
        timings.prompt_n.count().zip(cached_tokens).map(|(new, old)| new.saturating_add(old));
    unless_blank(Usage { cached_tokens, ..Usage::of(input, timings.predicted_n.count()) })
}

/// The members of a `usage` object, by what their names mean.
#[derive(Default)]
pub(super) struct Stated {
    pub usage: Usage,
    total: Option<u32>,
    /// It speaks of input that is not text, which some servers count only in the total.
    has_media: bool,
}

impl Stated {
    pub fn read(usage: Raw) -> Option<Self> {
        let mut stated = Self::default();
        for (name, value) in usage.object::<Members>()?.each() {
            match name {
                "prompt_tokens" | "input_tokens" => {
                    stated.usage.input_tokens = stated.usage.input_tokens.max(value.count());
                }
                "completion_tokens" | "output_tokens" => {
                    stated.usage.output_tokens = stated.usage.output_tokens.max(value.count());
                }
                "total_tokens" => stated.total = value.count(),
                _ if name.ends_with("_details") => {
                    let details = value.object::<Members>().unwrap_or_default();
                    details.each().for_each(|(name, value)| stated.note_part(name, value));
                }
                _ => stated.note_part(name, value),
            }
        }
        Some(stated)
    }

    /// Parts of the two counts go by many names, which share a word.
    fn note_part(&mut self, name: &str, value: Raw) {
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        if has(&["audio", "image", "video"]) {
            self.has_media = true;
        } else if !has(&["token"]) || has(&["cost"]) {
            // A price, a time or a number of requests.
        } else if has(&["cached", "cache_hit", "cache_read"]) && !has(&["uncached", "non_cached"]) {
            self.usage.cached_tokens = self.usage.cached_tokens.max(value.count());
        } else if has(&["reasoning", "thinking", "thought"]) {
            self.usage.reasoning_tokens = self.usage.reasoning_tokens.max(value.count());
        }
    }

    /// Takes from the total what the two counts leave out.
    fn reconciled(&self) -> Usage {
        let mut usage = self.usage;
        let less = |part: u32| self.total?.checked_sub(part).filter(|rest| *rest > 0);
        match (usage.input_tokens, usage.output_tokens) {
            (Some(input), None) => usage.output_tokens = less(input),
            (None, Some(output)) => usage.input_tokens = less(output),
            (None, None) => {}
            (Some(input), Some(output)) => {
                let beside = match (less(input.saturating_add(output)), usage.reasoning_tokens) {
                    // xAI bills reasoning beside the completion count.
                    (Some(surplus), Some(reasoning)) if surplus == reasoning => surplus,
                    (None, Some(reasoning)) if self.total.is_none() && reasoning > output => {
                        reasoning
                    }
                    // So does Gemini, without naming it.
                    (Some(surplus), None) if !self.has_media && input > 0 => {
                        usage.unlabelled_reasoning = Some(surplus);
                        surplus
                    }
                    _ => 0,
                };
                usage.output_tokens = Some(output.saturating_add(beside));
            }
        }
        usage
    }
}
