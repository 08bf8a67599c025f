//! Makes up prompts. Equal seeds give equal text, and others share no prefix that a cache could hit.

use super::prompts::hash;
use super::text::Passage;
use crate::tokenizer::Tokenizer;

/// Common enough to be one token each in nearly any vocabulary.
const WORDS: [&str; 32] = [
    "the", "time", "people", "year", "way", "day", "man", "world", "life", "hand", "part", "child",
    "eye", "place", "work", "week", "case", "point", "number", "group", "problem", "fact", "water",
    "room", "money", "story", "book", "word", "side", "kind", "head", "house",
];

/// A hash has five bits for each of so many.
const WORDS_PER_HASH: u64 = 12;

#[derive(Clone, Copy)]
pub struct Writer<'a> {
    pub seed: u64,
    /// Each level has texts of its own, so that it finds nothing of the last in a cache.
    pub level: u64,
    pub tokenizer: Option<&'a Tokenizer>,
}

impl Writer<'_> {
    /// Measured levels count from one.
    pub fn is_warm_up(&self) -> bool {
        self.level == 0
    }

    pub fn write(&self, pieces: impl IntoIterator<Item = Passage>) -> String {
        let mut words = Vec::new();
        for Passage { text, from, tokens } in pieces {
            let mut bits = 0;
            for position in from..from + tokens {
                if position == from || position % WORDS_PER_HASH == 0 {
                    bits = hash((self.seed, self.level, text, position / WORDS_PER_HASH));
                }
                words.push(WORDS[(bits >> (position % WORDS_PER_HASH * 5)) as usize % WORDS.len()]);
            }
        }
        let tokens = words.len();
        while let Some(count) = self.count(&words.join(" "))
            && count > tokens as u64
            && words.len() > 1
        {
            words.truncate((words.len() * tokens / count as usize).max(1));
        }
        words.join(" ")
    }

    pub fn count(&self, text: &str) -> Option<u64> {
        self.tokenizer?.count(text)
    }

    /// A session's name in this run and level.
    pub fn session(&self, original: &str) -> String {
        format!("bench-{:016x}", hash((self.seed, self.level, original)))
    }
}
