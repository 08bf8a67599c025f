//! The hashes of recent prompts' prefixes, and when each was last used.

use std::collections::VecDeque;

use rustc_hash::FxBuildHasher;

use super::mix;
use crate::framing::{Block, Section};
use base::Generations;

/// Uses are dated to within this time.
const TICK_MS: f64 = 250.0;
/// As long as prefixes are remembered: an hour.
const MOST_TICKS: usize = 14_400;

/// A number of `TICK_MS` on the pipeline's clock.
pub type Tick = u32;

pub fn tick_at(ms: f64) -> Tick {
    (ms / TICK_MS) as Tick
}

#[derive(Default)]
pub struct Prefixes {
    /// When each block was last used, by the hash of it and all that comes before it.
    pub used_at: Generations<u64, Tick, FxBuildHasher>,
    /// For each tick in which there were prompts, the bytes that have not been used again since.
    last_used: VecDeque<(Tick, u64)>,
}

/// How far a prompt begins as an earlier one did.
pub struct SharedStart {
    pub bytes: f64,
    /// The section of its first new block.
    pub ends_in: Option<Section>,
}

impl Prefixes {
    /// Remembers a prompt. Prompts with different `root`s share nothing.
    pub fn note(&mut self, root: u64, blocks: &[Block], now: Tick) -> SharedStart {
        let mut shared = SharedStart { bytes: 0.0, ends_in: None };
        let mut chain = root;
        for block in blocks {
            chain = mix((chain, block.hash));
            match self.used_at.insert(chain, now) {
                Some(used) => self.uncount(used, block.bytes.into()),
                None => _ = shared.ends_in.get_or_insert(block.section),
            }
            if shared.ends_in.is_none() {
                shared.bytes += f64::from(block.bytes);
            }
        }
        self.count(now, blocks.iter().map(|block| u64::from(block.bytes)).sum());
        shared
    }

    /// Counts text that takes room in the cache.
    pub fn count(&mut self, now: Tick, bytes: u64) {
        match self.last_used.back_mut().filter(|(tick, _)| *tick >= now) {
            Some((_, sum)) => *sum += bytes,
            None => self.last_used.push_back((now, bytes)),
        }
        if self.last_used.len() > MOST_TICKS {
            self.last_used.pop_front();
        }
    }

    fn uncount(&mut self, tick: Tick, bytes: u64) {
        if let Ok(position) = self.last_used.binary_search_by_key(&tick, |(tick, _)| *tick) {
            self.last_used[position].1 = self.last_used[position].1.saturating_sub(bytes);
        }
    }

    /// The distinct text that has been used from a tick on. A cache that drops what was
    /// least recently used keeps a prompt of that tick only if it has room for all of this.
    pub fn bytes_since(&self, from: Tick) -> f64 {
        let since = self.last_used.iter().rev().take_while(|(tick, _)| *tick >= from);
        since.map(|(_, bytes)| bytes).sum::<u64>() as f64
    }
}
