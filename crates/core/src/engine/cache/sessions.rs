//! Finds the earlier turn of a conversation from its content, and what the client has changed since.

use std::sync::{Arc, OnceLock};

use rustc_hash::FxBuildHasher;

use super::mix;
use super::prefixes::{Prefixes, Tick, tick_at};
use crate::engine::events::Prompt;
use crate::framing::{Block, Digest, HashKey, Section, Setting, Speaker};
use base::Generations;

/// Each of the two generations lasts so long, unless it fills up sooner.
const GENERATION_MS: f64 = 1_800_000.0;
/// What a prefix and a turn take at most, with their maps' spare room.
const PREFIX_BYTES: usize = 32;
const TURN_BYTES: usize = 500;
/// A turn whose start has changed is still known by so many of its last messages.
const TELLING_MESSAGES: usize = 3;
/// A first message that is shorter, such as a greeting, tells no conversation from another.
const TELLING_BYTES: f64 = 64.0;
/// A time or an id in a system prompt changes its size by less than this. Another user's document does not.
const STAMP_BYTES: f64 = 256.0;

/// What a later turn needs to know of an earlier one.
pub struct Turn {
    pub session: Arc<str>,
    /// `None` if we did not see the conversation begin.
    pub number: Option<u32>,
    pub text_bytes: f64,
    /// Set once the engine has surely read its prompt.
    pub served: OnceLock<Served>,
    tick: Tick,
    messages: usize,
    head: Head,
    settings: Box<[Setting]>,
}

pub struct Served {
    pub ended_ms: f64,
    pub engine: Option<String>,
    /// As the server stated.
    pub input_tokens: Option<u32>,
    /// A turn of this session has missed the cache for no reason that we could find.
    pub misses_without_reason: bool,
}

/// Something in a request that can explain a miss.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Section(Section),
    Setting(Setting),
}

/// How a prompt stands to earlier ones.
pub struct Comparison {
    pub prompt: Prompt,
    /// `None` for a plain prompt without a session's id.
    pub turn: Option<Arc<Turn>>,
    pub earlier: Option<Earlier>,
    /// The conversation had turns that we have forgotten, or never saw.
    pub has_unseen_past: bool,
    /// All of its blocks could be compared.
    pub is_whole: bool,
}

/// The turn whose whole prompt a request could have begun with.
pub struct Earlier {
    pub turn: Arc<Turn>,
    /// The first thing that the client has changed since.
    pub changed_at: Option<Place>,
    /// A message that servers are known to move or drop, now that the conversation has gone on.
    pub rewritten: Option<Rewritten>,
    /// The distinct text that the engine has been sent since, that turn's own included.
    pub bytes_since: f64,
}

#[derive(Clone, Copy)]
pub struct Rewritten {
    pub section: Section,
    /// The start of the prompt that stays as it was.
    pub intact_bytes: f64,
}

/// The tools and the system prompt.
#[derive(Clone, Copy, Default)]
struct Head {
    tools: u64,
    system: u64,
    bytes: f64,
}

struct Message {
    section: Section,
    speaker: Speaker,
    hash: u64,
    /// Of this message and all before it.
    chain: u64,
    /// Of its first block, if it has more.
    opening: Option<u64>,
    bytes: f64,
}

impl Message {
    fn is_reply(&self) -> bool {
        matches!(self.speaker, Speaker::Assistant | Speaker::Reasoning)
    }
}

/// A prompt by its messages, and the keys under which its turns are filed.
struct Conversation {
    /// Its model, and its session's id if it has one.
    scope: u64,
    has_id: bool,
    head: Head,
    messages: Vec<Message>,
}

impl Conversation {
    fn new(blocks: &[Block], scope: u64, has_id: bool) -> Self {
        let (mut head, mut messages, mut chain) = (Head::default(), Vec::new(), scope);
        for blocks in blocks.chunk_by(|a, b| a.section == b.section) {
            let Block { section, speaker, .. } = blocks[0];
            let hash = blocks.iter().fold(0, |sum, block| mix((sum, block.hash)));
            let bytes = blocks.iter().map(|block| f64::from(block.bytes)).sum();
            chain = mix((chain, hash));
            match section {
                Section::Tools => head = Head { tools: hash, bytes, ..head },
                Section::System => head = Head { system: hash, bytes: head.bytes + bytes, ..head },
                Section::Message(_) => messages.push(Message {
                    section,
                    speaker,
                    hash,
                    chain,
                    opening: blocks.get(1).map(|_| blocks[0].hash),
                    bytes,
                }),
            }
        }
        Self { scope, has_id, head, messages }
    }

    /// For the turn that had just the first `count` messages, and the same head.
    fn exact_key(&self, count: usize) -> Option<u64> {
        Some(self.messages.get(count.checked_sub(1)?)?.chain)
    }

    /// For a turn that ended with the same messages, whatever came before them.
    fn ending_key(&self, count: usize) -> Option<u64> {
        let last = self.messages.get(count.saturating_sub(TELLING_MESSAGES)..count)?;
        let is_telling = count > 1 || self.has_id || last.first()?.bytes >= TELLING_BYTES;
        is_telling
            .then(|| last.iter().fold(mix(("ending", self.scope)), |sum, it| mix((sum, it.hash))))
    }

    /// For a turn of `count` messages of which only the last differs, as when a client adds a reminder to its newest.
    fn stem_key(&self, count: usize) -> Option<u64> {
        let opening = || {
            let first = self.messages.first()?;
            let start = if self.has_id { 0 } else { first.opening? };
            Some(mix((self.scope, self.head.tools, self.head.system, start)))
        };
        Some(mix(("stem", self.exact_key(count.checked_sub(1)?).or_else(opening)?)))
    }

    /// Made from the head and the first message, which every turn repeats, unless that is as common as a greeting.
    fn shared_id(&self) -> Option<String> {
        let first = self.messages.first().filter(|it| it.bytes >= TELLING_BYTES)?;
        HashKey::in_use().session_id(first.chain)
    }

    /// Whether the assistant has answered more than once after the first `count` messages. Then there was a turn
    /// that did not come here, as when a router sent it to another replica.
    fn skips_a_turn(&self, count: usize) -> bool {
        let runs = self.messages[count..].chunk_by(|a, b| a.is_reply() == b.is_reply());
        runs.filter(|run| run[0].is_reply()).count() > 1
    }

    /// `earlier` is the number of messages that the turn before had.
    fn rewritten(&self, earlier: usize) -> Option<Rewritten> {
        let (old, new) = self.messages.split_at_checked(earlier)?;
        // Some servers move every system message to the top.
        if let Some(moved) = new.iter().find(|it| it.speaker == Speaker::System) {
            return Some(Rewritten { section: moved.section, intact_bytes: 0.0 });
        }
        // Templates print the reasoning only of the messages since the last question.
        new.iter().find(|it| it.speaker == Speaker::User)?;
        let since_question = old.rsplit(|it| it.speaker == Speaker::User).next()?;
        let section = since_question.iter().find(|it| it.speaker == Speaker::Reasoning)?.section;
        let before: f64 = old.iter().take_while(|it| it.section < section).map(|it| it.bytes).sum();
        Some(Rewritten { section, intact_bytes: self.head.bytes + before })
    }
}

/// Recent prompts, as hashes. It keeps two generations, and forgets the older when the newer is old or full.
#[derive(Default)]
pub struct History {
    /// The turns that were forgotten early, for lack of memory.
    pub forgotten_turns: u64,
    prefixes: Prefixes,
    /// Each turn is filed under several keys, so the turns of each generation are counted apart.
    turns: Generations<u64, Arc<Turn>, FxBuildHasher>,
    newer_turns: usize,
    older_turns: usize,
    newer_since_ms: f64,
    bytes_each: usize,
}

impl History {
    pub fn new(most_bytes: usize) -> Self {
        Self { bytes_each: most_bytes / 2, ..Self::default() }
    }

    fn turn(&self, key: Option<u64>) -> Option<&Arc<Turn>> {
        self.turns.get(&key?)
    }

    /// For a prompt that has no hashes, such as one of token ids. It still takes room in the engine's cache.
    pub fn note_unread(&mut self, bytes: f64, now_ms: f64) {
        self.prefixes.count(tick_at(now_ms), bytes as u64);
    }

    /// Compares a prompt with the earlier ones, and remembers it. `new_id` names a session that has no id.
    pub fn note(
        &mut self,
        digest: &Digest,
        model: &str,
        session: Option<&str>,
        now_ms: f64,
        new_id: impl FnOnce() -> String,
    ) -> Comparison {
        let fits = digest.blocks.len() * PREFIX_BYTES <= self.bytes_each;
        let blocks = if fits { &digest.blocks[..] } else { &[] };
        self.make_room(blocks.len(), now_ms);
        let talk = Conversation::new(blocks, mix((model, session)), session.is_some());
        let found = self.find_earlier(&talk);
        let bytes_since =
            found.as_ref().map_or(0.0, |(turn, _)| self.prefixes.bytes_since(turn.tick));

        let salts = digest.settings.iter().filter(|setting| setting.is_salt());
        let root = salts.fold(mix(model), |sum, salt| mix((sum, salt.name, salt.hash)));
        let shared = self.prefixes.note(root, blocks, tick_at(now_ms));
        let prompt = Prompt {
            size: digest.text_bytes as f64,
            shared: shared.bytes,
            age: bytes_since,
            has_more: digest.has_more,
        };
        let mut comparison = Comparison {
            prompt,
            turn: None,
            earlier: None,
            has_unseen_past: false,
            is_whole: !blocks.is_empty(),
        };
        if !digest.is_conversation && session.is_none() {
            return comparison;
        }

        let count = talk.messages.len();
        let retried = self.turn(talk.exact_key(count)).filter(|_| count > 1);
        let before =
            found.as_ref().map(|(turn, _)| turn).or(self.turn(session.map(|_| talk.scope)));
        let has_replies = talk.messages.iter().any(Message::is_reply);
        let skips_a_turn = found.as_ref().is_some_and(|(_, count)| talk.skips_a_turn(*count));
        comparison.has_unseen_past = skips_a_turn || has_replies && before.or(retried).is_none();
        let number = match (retried, before) {
            _ if skips_a_turn => None,
            (Some(retried), _) => retried.number,
            (None, Some(before)) => before.number.map(|number| number.saturating_add(1)),
            (None, None) => (!has_replies && comparison.is_whole).then_some(1),
        };
        // A cache key names only the first conversation that uses it, since many users may share one.
        let claim = digest.cache_key.as_deref().map(|key| mix(("cache key", key)));
        let unclaimed = digest.cache_key.as_deref().filter(|_| self.turn(claim).is_none());
        let session_id = (session.map(Arc::from))
            .or_else(|| retried.or(before).map(|turn| Arc::clone(&turn.session)))
            .or_else(|| unclaimed.map(Arc::from))
            .unwrap_or_else(|| talk.shared_id().unwrap_or_else(new_id).into());
        let turn = Arc::new(Turn {
            session: session_id,
            number,
            text_bytes: prompt.size,
            served: OnceLock::new(),
            tick: tick_at(now_ms),
            messages: count,
            head: talk.head,
            settings: digest.settings.as_slice().into(),
        });
        // A conversation that has been cut short or compacted is another prompt, and could not have been cached.
        comparison.earlier = found
            .filter(|(earlier, count)| *count >= earlier.messages && !skips_a_turn)
            .map(|(earlier, count)| {
                let in_messages = shared.ends_in.filter(|it| {
                    (talk.messages[0].section..=talk.messages[count - 1].section).contains(it)
                });
                Earlier {
                    changed_at: turn.change_since(&earlier, in_messages),
                    rewritten: talk.rewritten(count),
                    turn: earlier,
                    bytes_since,
                }
            });
        let keys = [
            talk.exact_key(count),
            talk.ending_key(count),
            talk.stem_key(count),
            session.map(|_| talk.scope),
            claim,
        ];
        keys.into_iter().flatten().for_each(|key| _ = self.turns.insert(key, Arc::clone(&turn)));
        self.newer_turns += 1;
        comparison.turn = Some(turn);
        comparison
    }

    fn make_room(&mut self, blocks: usize, now_ms: f64) {
        let prefixes = self.prefixes.used_at.newer_count() + blocks;
        let is_full = prefixes * PREFIX_BYTES + self.newer_turns * TURN_BYTES > self.bytes_each;
        if is_full || now_ms - self.newer_since_ms > GENERATION_MS {
            self.forgotten_turns += if is_full { self.older_turns as u64 } else { 0 };
            self.prefixes.used_at.start_generation();
            self.turns.start_generation();
            (self.older_turns, self.newer_since_ms) =
                (std::mem::take(&mut self.newer_turns), now_ms);
        }
    }

    /// The latest turn that this prompt continues, and how many of its messages that turn had.
    fn find_earlier(&self, talk: &Conversation) -> Option<(Arc<Turn>, usize)> {
        let counts = || (1..talk.messages.len()).rev();
        let exact = counts().find_map(|count| Some((self.turn(talk.exact_key(count))?, count)));
        // Users can say the same things. So a loose match is believed only if nothing shows it to be another's.
        let is_plausible = |turn: &&Arc<Turn>, count: usize| match exact {
            Some((known, _)) => known.session == turn.session,
            None => {
                talk.has_id || count > 1 || (turn.head.bytes - talk.head.bytes).abs() < STAMP_BYTES
            }
        };
        let loose = counts()
            .take_while(|count| exact.is_none_or(|(_, known)| *count > known))
            .find_map(|count| {
                // A turn can have ended only where the assistant spoke next.
                let has_ended = talk.messages[count].speaker != Speaker::User;
                let keys = [talk.ending_key(count), talk.stem_key(count).filter(|_| has_ended)];
                let turn = keys
                    .into_iter()
                    .filter_map(|key| self.turn(key))
                    .find(|turn| is_plausible(turn, count))?;
                Some((turn, count))
            });
        loose.or(exact).map(|(turn, count)| (Arc::clone(turn), count))
    }
}

impl Turn {
    /// `in_messages` is the first of the earlier turn's messages that differs, if its head does not.
    fn change_since(&self, earlier: &Self, in_messages: Option<Section>) -> Option<Place> {
        let only_in = |a: &Self, b: &Self| {
            a.settings.iter().filter(|it| !b.settings.contains(it)).copied().collect::<Vec<_>>()
        };
        let settings = [only_in(self, earlier), only_in(earlier, self)].concat();
        let section = match () {
            () if self.head.tools != earlier.head.tools => Some(Section::Tools),
            () if self.head.system != earlier.head.system => Some(Section::System),
            () => in_messages,
        };
        let salt = settings.iter().copied().find(|setting| setting.is_salt());
        salt.map(Place::Setting)
            .or(section.map(Place::Section))
            .or(settings.first().copied().map(Place::Setting))
    }
}
