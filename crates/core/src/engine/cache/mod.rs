//! Sessions, and what became of their prompts in the engine's prefix cache.
//!
//! When a request has been read, `prefixes` finds how much of its prompt has been seen before, and `sessions` finds
//! the turn before it and what the client has changed since. When the request has ended, `misses` sets that beside
//! what the engine had cached, and names a reason only if there is evidence for one.

mod misses;
mod prefixes;
mod sessions;

use std::hash::{BuildHasher, Hash};

pub use misses::LEAST_MISS_TOKENS;
pub(crate) use misses::MissJudge;
pub use sessions::{Comparison, History};

fn mix(parts: impl Hash) -> u64 {
    // The hashes of blocks are keyed and well mixed already.
    rustc_hash::FxBuildHasher.hash_one(parts)
}
