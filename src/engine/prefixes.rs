//! Remembers the hashes of recent prompts, to find what a new one shares with them and whose next turn it is.

use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::events::Prompt;
use crate::framing::{Block, Digest, Section};

/// Each of the two generations lasts so long, unless it fills up sooner.
const GENERATION_MS: f64 = 1_800_000.0;
/// What an entry of each map takes at most, with the map's spare room.
const PREFIX_BYTES: usize = 24;
const TURN_BYTES: usize = 400;

/// What a later turn needs to know of an earlier one.
pub struct Turn {
    pub session: Arc<str>,
    pub number: u32,
    pub text_bytes: f64,
    messages: u32,
    /// Of its tools, and of its system prompt.
    heads: [u64; 2],
    /// When it ended, and on which engine. It is set only if the engine surely read its prompt.
    pub served: OnceLock<(f64, Option<String>)>,
}

/// How a prompt stands to earlier ones.
pub struct Kinship {
    pub prompt: Prompt,
    /// `None` for a plain prompt without a session's id.
    pub turn: Option<Arc<Turn>>,
    /// The turn whose whole prompt it could have begun with.
    pub earlier: Option<Arc<Turn>>,
    /// Where it departs from that.
    pub changed_at: Option<Section>,
    /// All of its blocks could be compared.
    pub is_whole: bool,
}

#[derive(Default)]
struct Generation {
    prefixes: rustc_hash::FxHashSet<u64>,
    /// By their last messages, and by their session's id.
    turns: FxHashMap<u64, Arc<Turn>>,
    began: f64,
}

pub struct Prefixes {
    /// The newer first.
    generations: [Generation; 2],
    bytes_each: usize,
}

fn mix(parts: impl std::hash::Hash) -> u64 {
    // The hashes of blocks are keyed and well mixed already.
    FxBuildHasher.hash_one(parts)
}

fn hash_of(blocks: &[Block]) -> u64 {
    blocks.iter().fold(0, |sum, block| mix((sum, block.hash)))
}

impl Prefixes {
    pub fn new(most_bytes: usize) -> Self {
        Self { generations: Default::default(), bytes_each: most_bytes / 2 }
    }

    fn turn(&self, key: u64) -> Option<&Arc<Turn>> {
        self.generations.iter().find_map(|generation| generation.turns.get(&key))
    }

    /// Compares a prompt with the earlier ones, and remembers it. `name` makes an id for a session that has none.
    pub fn note(
        &mut self,
        digest: &Digest,
        model: &str,
        session: Option<&str>,
        now: f64,
        name: impl FnOnce() -> String,
    ) -> Kinship {
        let [newer, _] = &self.generations;
        let size = (newer.prefixes.len() + digest.blocks.len()) * PREFIX_BYTES
            + newer.turns.len() * TURN_BYTES;
        if size > self.bytes_each || now - newer.began > GENERATION_MS {
            self.generations.swap(0, 1);
            self.generations[0] = Generation { began: now, ..Generation::default() };
        }
        let fits = digest.blocks.len() * PREFIX_BYTES <= self.bytes_each;
        let blocks = if fits { &digest.blocks[..] } else { &[] };
        let mut chain = mix(model);
        let mut shared = 0.0;
        let mut departs_at = None;
        for block in blocks {
            chain = mix((chain, block.hash));
            let [newer, older] = &mut self.generations;
            let is_known = !newer.prefixes.insert(chain) || older.prefixes.contains(&chain);
            departs_at = departs_at.or((!is_known).then_some(block.section));
            shared += if departs_at.is_none() { f64::from(block.bytes) } else { 0.0 };
        }
        let prompt = Prompt { size: digest.text_bytes as f64, shared, has_more: digest.has_more };
        let mut kinship = Kinship {
            prompt,
            turn: None,
            earlier: None,
            changed_at: None,
            is_whole: !blocks.is_empty(),
        };
        if digest.is_conversation || session.is_some() {
            self.find_turn(&mut kinship, blocks, mix((model, session)), session, departs_at, name);
        }
        kinship
    }

    fn find_turn(
        &mut self,
        kinship: &mut Kinship,
        blocks: &[Block],
        scope: u64,
        session: Option<&str>,
        departs_at: Option<Section>,
        name: impl FnOnce() -> String,
    ) {
        let sections: Vec<_> = blocks
            .chunk_by(|a, b| a.section == b.section)
            .map(|it| (it[0].section, hash_of(it)))
            .collect();
        let head = |wanted| {
            sections.iter().find(|(section, _)| *section == wanted).map_or(0, |(_, hash)| *hash)
        };
        let heads = [Section::Tools, Section::System].map(head);
        let messages = &sections[sections.partition_point(|it| it.0 <= Section::System)..];
        // A turn is known by its last three messages, which its successor still has if its start has changed.
        let key = |count: usize| {
            messages[count.saturating_sub(3)..count].iter().fold(scope, |sum, it| mix((sum, it.1)))
        };
        // One short message, such as a greeting, tells nothing by itself.
        let own_bytes: u32 = blocks
            .iter()
            .filter(|it| it.section > Section::System)
            .take(1)
            .map(|it| it.bytes)
            .sum();
        let key = |count: usize| {
            if count == 1 && own_bytes < 64 && session.is_none() {
                mix((key(1), heads))
            } else {
                key(count)
            }
        };
        let count = messages.len();
        let retried =
            self.turn(key(count)).filter(|it| count > 1 && it.messages as usize == count).cloned();
        let found = (1..count).rev().find_map(|at| Some((self.turn(key(at))?.clone(), at)));
        let before =
            found.as_ref().map(|(turn, _)| turn).or(session.and_then(|_| self.turn(scope)));
        let turn = Arc::new(Turn {
            session: session
                .map(Arc::from)
                .or(retried.as_ref().or(before).map(|it| Arc::clone(&it.session)))
                .unwrap_or_else(|| name().into()),
            number: retried
                .as_ref()
                .map_or_else(|| before.map_or(1, |it| it.number.saturating_add(1)), |it| it.number),
            text_bytes: kinship.prompt.size,
            messages: count as u32,
            served: OnceLock::new(),
            heads,
        });
        // A conversation that has been compacted is another prompt, and could not have been cached.
        if let Some((earlier, at)) = found.filter(|(earlier, at)| *at >= earlier.messages as usize)
        {
            let changed_head = [Section::Tools, Section::System]
                .into_iter()
                .zip(heads)
                .zip(earlier.heads)
                .find(|((_, own), earlier)| own != earlier);
            let inside = departs_at
                .filter(|section| *section > Section::System && *section <= messages[at - 1].0);
            // Hashes that have been forgotten would look like a change.
            let is_remembered = departs_at.is_none_or(|section| section > Section::System);
            kinship.changed_at = changed_head.map(|((section, _), _)| section).or(inside);
            kinship.earlier = (is_remembered || changed_head.is_some()).then_some(earlier);
        }
        let turns = &mut self.generations[0].turns;
        turns.extend((count > 0).then(|| (key(count), Arc::clone(&turn))));
        turns.extend(session.map(|_| (scope, Arc::clone(&turn))));
        kinship.turn = Some(turn);
    }
}
