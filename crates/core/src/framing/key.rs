//! The secret behind the hashes of prompts. Without it, a hash could be checked against a guess of the text.
//!
//! It is random for each process, unless replicas share one so that they give a conversation the same id.

use std::hash::{BuildHasher, RandomState};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use siphasher::sip::SipHasher;
use xxhash_rust::xxh3::xxh3_128;

const SHORTEST_SECRET: usize = 16;

/// One for the process, since every request's hashes must be comparable with every other's.
static IN_USE: OnceLock<HashKey> = OnceLock::new();

pub struct HashKey {
    seed: u64,
    /// The prompts' own hash is fast but not cryptographic, so a value passes through this before it is published.
    signer: Option<SipHasher>,
}

impl HashKey {
    /// From the content of `sessions.key_file`. White space around it does not count.
    pub fn shared(secret: &[u8]) -> Result<Self> {
        let secret = secret.trim_ascii();
        ensure!(secret.len() >= SHORTEST_SECRET, "it must hold at least {SHORTEST_SECRET} bytes");
        let signer = SipHasher::new_with_key(&xxh3_128(secret).to_le_bytes());
        Ok(Self { seed: signer.hash(b"seed"), signer: Some(signer) })
    }

    /// Call this before the first request. After it, the key no longer changes.
    pub fn adopt(self) {
        IN_USE.get_or_init(|| self);
    }

    pub(crate) fn in_use() -> &'static Self {
        IN_USE.get_or_init(|| Self { seed: RandomState::new().hash_one(0), signer: None })
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    /// The id that every replica gives a conversation which opens with this hash. `None` unless the key is shared.
    pub(crate) fn session_id(&self, opening: u64) -> Option<String> {
        Some(format!("k-{:016x}", self.signer?.hash(&opening.to_le_bytes())))
    }
}
