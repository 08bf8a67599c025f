//! What the explainer is told about a request, and what it keeps of that.

use slab::Slab;

use super::account::Account;
use super::sorter::Membership;

/// Names a request until its statement is out. It is then used again.
pub type Ticket = usize;

/// Boxed, since a slab keeps the room of its fullest moment.
pub type Requests<Tag> = Slab<Box<Followed<Tag>>>;

/// The bytes that this module takes for one token. A server's stated counts only rescale the costs that are published.
pub const BYTES_PER_TOKEN: f64 = 4.0;

pub enum Event {
    /// The engine can have all of the request.
    Asked(Box<Asked>),
    /// The reply names the worker that serves it.
    Worker(Box<str>),
    /// An event without a token, such as a role, before any chunk. Some servers send it with the engine's first output.
    OutputOpened,
    Chunk(Chunk),
    /// Its chunks are no longer followed.
    Unfollowed,
    Ended(Ended),
}

#[derive(Default)]
pub struct Asked {
    pub model: Box<str>,
    pub prompt: Prompt,
    /// More than one with `n` or `best_of`.
    pub sequences: u32,
    pub streams: bool,
}

/// In bytes of text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prompt {
    pub size: f64,
    /// The start of it that an earlier prompt had too, and that the engine may have cached.
    pub shared: f64,
    /// The other text that the engine has been sent since then. Caches drop what is oldest.
    pub age: f64,
    /// The model also reads something whose size we cannot see.
    pub has_more: bool,
}

impl Prompt {
    pub fn tokens(self) -> f64 {
        self.size / BYTES_PER_TOKEN
    }

    pub fn shared_tokens(self) -> f64 {
        self.shared / BYTES_PER_TOKEN
    }
}

#[derive(Clone, Copy, Default)]
pub struct Chunk {
    /// As stated, or else as its text suggests.
    pub tokens: u16,
    /// It is a tool call or the like, which servers hold back until they can parse it.
    pub is_structured: bool,
    /// How many of its request's sequences are running. The chunks of one stand for all.
    pub sequences: u16,
    /// How much earlier it may have come.
    pub doubt_ms: f32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Served,
    /// The engine did no work for it.
    Refused,
    Cut,
}

#[derive(Clone, Copy)]
pub struct Ended {
    pub fate: Fate,
    pub input_tokens: Option<u32>,
}

/// How far the booking of a prompt's prefill has got.
#[derive(Clone, Copy, Default)]
pub struct Prefill {
    /// When its first step began.
    pub began: Option<f64>,
    /// What it has added to the engine's steps.
    pub work_ms: f64,
    /// One of its steps came just after another request had left.
    pub follows_departure: bool,
    /// Its steps were slower than the curves allow for its size.
    pub exceeds_model: bool,
}

/// One request, as far as the wire has shown it.
#[derive(Default)]
pub struct Followed<Tag> {
    pub tag: Tag,
    /// Unlike a ticket, this is never used again.
    pub serial: u64,
    pub asked: Asked,
    pub worker: Option<Box<str>>,
    /// How it ended, and its latest chunk. The accountants, which fill in all that follows, get there later.
    pub ending: Option<Ended>,
    pub latest_told: f64,
    pub place: Membership,

    pub asked_at: Option<f64>,
    /// Until then, an earlier request was still waiting.
    pub first_in_line_at: f64,
    pub opened_at: Option<f64>,
    pub first_chunk: Option<f64>,
    pub last_chunk: Option<f64>,
    pub ended_at: Option<f64>,
    pub last_round: u64,
    pub chunks: u32,
    pub tokens: f64,
    /// The sequences that ran at its latest chunk, and their sum over all its chunks.
    pub running: u16,
    pub running_sum: f64,
    /// It is counted in its engine's batch.
    pub is_flowing: bool,
    /// Known from its first chunk, or once its prefill has been found.
    pub engine: Option<usize>,
    /// It streams nothing and its prefill was not found, so it may still be waiting although it is counted as running.
    pub is_assumed: bool,
    pub prefill: Prefill,
    pub prefilled_at: Option<f64>,
    /// When it came to its present engine, if it was first taken for another's.
    pub moved_at: Option<f64>,
    /// How many of its spans and prefill jobs the accountants have yet to settle.
    pub unsettled: u32,
    pub account: Account<Tag>,
}

impl<Tag> Followed<Tag> {
    pub fn waits_since(&self) -> f64 {
        self.asked_at.unwrap_or(0.0)
    }

    pub fn fate(&self) -> Option<Fate> {
        self.ending.map(|ended| ended.fate)
    }

    /// The mean number that ran. Without chunks, all that it asked for are taken to run throughout.
    pub fn sequences(&self) -> f64 {
        match self.chunks {
            0 => self.asked.sequences.max(1).into(),
            chunks => self.running_sum / f64::from(chunks),
        }
    }

    /// The tokens that each of its sequences holds by now.
    pub fn context(&self) -> f64 {
        self.asked.prompt.tokens() + self.tokens
    }

    /// Preemption interrupts a stream that otherwise keeps step with its engine. One that misses rounds in most of its
    /// gaps belongs to a slower engine, and was too short for the sorter to tell.
    pub fn keeps_its_own_pace(&self) -> bool {
        self.account.missed_gaps > 1 && 2 * self.account.missed_gaps >= self.chunks
    }

    /// No engine is known to have begun on it.
    pub fn is_unplaced(&self) -> bool {
        self.engine.is_none() && self.asked_at.is_some() && self.fate() != Some(Fate::Refused)
    }

    /// Its first output is still to be expected on the wire.
    pub fn awaits_output(&self) -> bool {
        self.asked.streams && self.first_chunk.is_none() && self.ended_at.is_none()
    }
}
