//! With `echo`, a sequence starts with the prompt, which is not generated output.

use xxhash_rust::xxh3::xxh3_64;

use crate::dialect::json::Text;
use crate::dialect::prompt::Prompt;
use record::Unmeasured;

/// Longer prompts would have to be parsed in one go on a forwarding thread.
const LONGEST_PROMPT: usize = 64 * 1024;

/// Recognises prompts by length and hash, since prompts are not kept and some servers ignore `echo`.
pub struct Echo {
    prompts: Vec<(usize, u64)>,
    per_prompt: u32,
    /// Sequences whose first text has been seen.
    started: Vec<u32>,
}

impl Echo {
    pub fn new(
        prompt: Option<&Prompt>,
        is_chat: bool,
        per_prompt: u32,
    ) -> Result<Self, Unmeasured> {
        let prompt = prompt.filter(|prompt| prompt.size() <= LONGEST_PROMPT);
        let mut texts = prompt.and_then(Prompt::texts).ok_or(Unmeasured::EchoedPrompt)?;
        if is_chat {
            // Only the last message is repeated.
            texts.drain(..texts.len() - 1);
        }
        let prompts = texts.iter().map(|text| (text.len(), xxh3_64(text.as_bytes()))).collect();
        Ok(Self { prompts, per_prompt, started: Vec::new() })
    }

    /// If this is the sequence's first text and it starts with the prompt, returns the rest.
    pub fn strip(&mut self, index: u32, text: Option<Text>) -> Option<Vec<u8>> {
        let text = text.filter(|text| !text.is_empty() && !self.started.contains(&index))?;
        let (length, expected) = *self.prompts.get((index / self.per_prompt) as usize)?;
        self.started.push(index);
        let bytes = text.bytes();
        let (start, rest) = bytes.split_at_checked(length)?;
        (xxh3_64(start) == expected).then(|| rest.to_vec())
    }
}
