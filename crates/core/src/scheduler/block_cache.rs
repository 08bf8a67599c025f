//! A simulated engine's prefix cache: blocks of prompts, of which the least recently used go first.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// Part of a prompt. Its key stands for it and for all that comes before it.
#[derive(Clone, Copy)]
pub struct Block {
    pub key: u64,
    pub tokens: u32,
}

struct Entry {
    tokens: u32,
    users: u32,
    /// The cache's count of freed blocks when this one last lost its last user.
    freed_at: u64,
}

#[derive(Default)]
pub struct BlockCache {
    entries: FxHashMap<u64, Entry>,
    /// In the order in which they were let go. One that has been used again since is still listed.
    idle: VecDeque<(u64, u64)>,
    freed: u64,
    pub used_tokens: u64,
    idle_tokens: u64,
}

impl BlockCache {
    /// The tokens at the start of a prompt that are cached, and those of them that a running sequence holds.
    pub fn find(&self, blocks: &[Block]) -> [u64; 2] {
        let found = blocks.iter().map_while(|block| self.entries.get(&block.key));
        found.fold([0; 2], |[all, held], entry| {
            [
                all + u64::from(entry.tokens),
                held + if entry.users > 0 { entry.tokens.into() } else { 0 },
            ]
        })
    }

    pub fn hold(&mut self, blocks: &[Block]) {
        for &Block { key, tokens } in blocks {
            let entry = self.entries.entry(key).or_insert_with(|| {
                self.idle_tokens += u64::from(tokens);
                Entry { tokens, users: 0, freed_at: 0 }
            });
            if entry.users == 0 {
                self.idle_tokens -= u64::from(entry.tokens);
                self.used_tokens += u64::from(entry.tokens);
            }
            entry.users += 1;
        }
    }

    /// A prompt's end goes before its start.
    pub fn release(&mut self, blocks: &[Block]) {
        for block in blocks.iter().rev() {
            let Some(entry) = self.entries.get_mut(&block.key) else { continue };
            entry.users -= 1;
            if entry.users == 0 {
                self.freed += 1;
                entry.freed_at = self.freed;
                self.used_tokens -= u64::from(entry.tokens);
                self.idle_tokens += u64::from(entry.tokens);
                self.idle.push_back((block.key, self.freed));
            }
        }
        if self.idle.len() > 2 * self.entries.len() + 1024 {
            self.idle
                .retain(|(key, at)| self.entries.get(key).is_some_and(|it| it.freed_at == *at));
        }
    }

    /// Evicts until the idle blocks take no more than `room`.
    pub fn shrink_to(&mut self, room: u64) {
        while self.idle_tokens > room
            && let Some((key, freed_at)) = self.idle.pop_front()
        {
            if self.entries.get(&key).is_some_and(|it| it.users == 0 && it.freed_at == freed_at) {
                self.idle_tokens -= self.entries.remove(&key).map_or(0, |it| it.tokens.into());
            }
        }
    }
}
