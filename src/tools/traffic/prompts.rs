//! Says what each prompt is made of, so that it shares with earlier ones what the original shared. What the engine
//! happened to cache does not come into it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::rows::{MOST_TOKENS, Row};
use super::text::{Passage, Text};

/// The pieces of the sessions' last prompts. Past this, the sessions that have been idle longest are forgotten.
const MOST_PIECES: usize = 1 << 20;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Blocks that follow each other in the numbering make one piece.
pub fn numbered(scope: u64, ids: impl Iterator<Item = u64>, tokens: u64) -> Vec<Passage> {
    let mut pieces: Vec<Passage> = Vec::new();
    for id in ids {
        // An id may be a hash of 64 bits, whose position would overflow.
        let text = Text::Blocks(scope ^ (id >> 32));
        let from = (id & 0xFFFF_FFFF) * tokens;
        match pieces.last_mut().filter(|last| last.text == text && last.from + last.tokens == from)
        {
            Some(last) => last.tokens += tokens,
            None => pieces.push(Passage { text, from, tokens }),
        }
    }
    pieces
}

fn first(pieces: impl IntoIterator<Item = Passage>, mut left: u64) -> Vec<Passage> {
    let cut = |piece: Passage| {
        let tokens = piece.tokens.min(left);
        left -= tokens;
        (tokens > 0).then_some(Passage { tokens, ..piece })
    };
    pieces.into_iter().filter_map(cut).collect()
}

pub fn length(pieces: &[Passage]) -> u64 {
    pieces.iter().map(|piece| piece.tokens).sum()
}

struct Last {
    number: u64,
    prompt: Vec<Passage>,
    reply_tokens: u64,
}

#[derive(Default)]
pub struct Prompts {
    by_session: HashMap<String, Last>,
    pieces: usize,
}

impl Prompts {
    /// Call this in the order of the rows' starts. `tokens` is the row's length.
    pub fn next(&mut self, number: u64, row: &Row, tokens: u64) -> Vec<Passage> {
        let record = &row.record;
        let last = record.session.as_ref().and_then(|session| self.by_session.remove(session));
        self.pieces -= last.as_ref().map_or(0, |last| last.prompt.len() + 8);
        let own = Passage::start_of(Text::Own(number), u64::MAX);
        let prompt = match last {
            // A row that starts as the last one did holds the whole conversation already.
            Some(last) if row.is_addition && !starts_alike(&last.prompt, &row.blocks) => {
                let reply = Passage {
                    from: MOST_TOKENS.into(),
                    ..Passage::start_of(Text::Own(last.number), last.reply_tokens)
                };
                let addition = first(row.blocks.iter().copied().chain([own]), tokens);
                first(last.prompt.into_iter().chain([reply]).chain(addition), MOST_TOKENS.into())
            }
            _ if !row.blocks.is_empty() => first(row.blocks.iter().copied().chain([own]), tokens),
            last => {
                let seen = record.cache.as_ref().map_or(0, |it| {
                    u64::from(it.shared_tokens) * tokens / u64::from(it.prompt_tokens.max(1))
                });
                let shared = seen
                    .max(record.usage.and_then(|usage| usage.cached_tokens).unwrap_or(0).into());
                let common = || {
                    vec![Passage::start_of(
                        Text::Shared(hash((&record.model, &record.labels))),
                        shared,
                    )]
                };
                first(
                    first(last.map_or_else(common, |last| last.prompt), shared)
                        .into_iter()
                        .chain([own]),
                    tokens,
                )
            }
        };
        if let Some(session) = &record.session {
            let reply_tokens = record.total_output_tokens().unwrap_or(0);
            self.pieces += prompt.len() + 8;
            self.by_session
                .insert(session.clone(), Last { number, prompt: prompt.clone(), reply_tokens });
        }
        if self.pieces > MOST_PIECES {
            let mut numbers: Vec<_> = self.by_session.values().map(|last| last.number).collect();
            numbers.sort_unstable();
            self.by_session.retain(|_, last| last.number > numbers[numbers.len() / 2]);
            self.pieces = self.by_session.values().map(|last| last.prompt.len() + 8).sum();
        }
        prompt
    }
}

fn starts_alike(a: &[Passage], b: &[Passage]) -> bool {
    a.first().zip(b.first()).is_some_and(|(a, b)| (a.text, a.from) == (b.text, b.from))
}
