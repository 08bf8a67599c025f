//! Makes up prompts. Equal seeds give equal text, and others share no prefix that a cache could hit.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::tokenizer::Tokenizer;

/// Common enough to be one token each in nearly any vocabulary.
const WORDS: [&str; 32] = [
    "the", "time", "people", "year", "way", "day", "man", "world", "life", "hand", "part", "child",
    "eye", "place", "work", "week", "case", "point", "number", "group", "problem", "fact", "water",
    "room", "money", "story", "book", "word", "side", "kind", "head", "house",
];

/// Names an endless text.
#[derive(Clone, Copy)]
pub enum Text {
    /// Of the request with this number.
    Own(u64),
    Block(u64),
    Shared,
}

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

    /// Joins the first tokens of each text.
    pub fn write(&self, parts: impl IntoIterator<Item = (Text, usize)>) -> String {
        let mut words = Vec::new();
        for (text, tokens) in parts {
            let mut random = self.random(text);
            words.extend((0..tokens).filter_map(|_| WORDS.choose(&mut random).copied()));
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

    fn random(&self, text: Text) -> StdRng {
        let (kind, number) = match text {
            Text::Own(number) => (0, number),
            Text::Block(id) => (1, id),
            Text::Shared => (2, 0),
        };
        let mut seed = [0; 32];
        seed.copy_from_slice(
            [self.seed, self.level, kind, number].map(u64::to_le_bytes).as_flattened(),
        );
        StdRng::from_seed(seed)
    }
}
