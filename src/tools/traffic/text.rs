//! Names the made-up text of prompts, so that two can share a part without holding it.

/// Names an endless text.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Text {
    /// Of the request with this number.
    Own(u64),
    /// A trace's numbered blocks, one after another. The name tells one numbering from another.
    Blocks(u64),
    /// What many users start with, such as a system prompt.
    Shared(u64),
}

/// Part of a text.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub struct Passage {
    pub text: Text,
    pub from: u64,
    pub tokens: u64,
}

impl Passage {
    pub fn start_of(text: Text, tokens: u64) -> Self {
        Self { text, from: 0, tokens }
    }
}
