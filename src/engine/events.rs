//! What the explainer is told about a request, and what it keeps of that.

use std::collections::VecDeque;

use super::account::Account;
use super::sorter::Place;

/// Names a request until its statement is out. It is then used again.
pub type Ticket = usize;

/// What a token comes to, until a server has stated some counts.
pub const BYTES_PER_TOKEN: f64 = 4.0;

pub enum Event {
    /// The engine can have all of the request.
    Asked(Box<Asked>),
    /// The reply names the worker that serves it.
    Worker(Box<str>),
    /// An event without a token, such as a role, before any chunk. Some servers send it with the engine's first output.
    Opened,
    Chunk(Chunk),
    /// Its chunks are no longer followed.
    Unfollowed,
    Ended(Box<Ended>),
}

pub struct Asked {
    pub model: Box<str>,
    pub prompt: Prompt,
    pub streams: bool,
}

/// In bytes of text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Prompt {
    pub size: f64,
    /// The start of it that an earlier prompt had too, and that the engine may have cached.
    pub shared: f64,
    /// The model also reads something whose size we cannot see.
    pub has_more: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Chunk {
    /// As stated, or else as its text suggests.
    pub tokens: u16,
    /// It is a tool call or the like, which servers hold back until they can parse it.
    pub is_structured: bool,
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
    pub cached_tokens: Option<u32>,
}

/// A long wait between two chunks of a stream.
#[derive(Clone, Copy)]
pub struct Gap {
    pub from: f64,
    pub to: f64,
    /// The engine's count of rounds at those two instants.
    pub rounds: [u64; 2],
    /// What ended it.
    pub chunk: Chunk,
}

/// One request, as far as the wire has shown it.
pub struct Followed<Tag> {
    pub tag: Tag,
    /// Set once the engines have got that far. What was asked, below, is known earlier.
    pub asked: Option<f64>,
    pub model: Box<str>,
    pub worker: Option<Box<str>>,
    pub prompt: Prompt,
    pub streams: bool,
    pub opened: Option<f64>,
    pub first_chunk: Option<(f64, Chunk)>,
    pub last_chunk: Option<f64>,
    pub last_round: u64,
    pub chunks: u32,
    pub tokens: f64,
    /// Those that the accountant has not passed yet.
    pub gaps: VecDeque<Gap>,
    pub ended: Option<(f64, Ended)>,
    /// How it ended, while the engines have yet to get that far.
    pub end_ahead: Option<Box<Ended>>,
    pub place: Place,
    /// Where the sorter puts it, which the engines learn a little later.
    pub sorted_into: Option<usize>,
    pub engine: Option<usize>,
    /// Until its engine is known: the one whose rounds have shown much work that it alone could account for.
    pub suspected_on: Option<usize>,
    /// How many engines list it. Until its own is known, all that serve its model do.
    pub listings: u32,
    pub account: Account<Tag>,
}

impl<Tag> Followed<Tag> {
    pub fn new(tag: Tag) -> Self {
        Self {
            tag,
            asked: None,
            model: Box::default(),
            worker: None,
            prompt: Prompt::default(),
            streams: false,
            opened: None,
            first_chunk: None,
            last_chunk: None,
            last_round: 0,
            chunks: 0,
            tokens: 0.0,
            gaps: VecDeque::new(),
            ended: None,
            end_ahead: None,
            place: Place::default(),
            sorted_into: None,
            engine: None,
            suspected_on: None,
            listings: 0,
            account: Account::default(),
        }
    }

    pub fn asked_at(&self) -> f64 {
        self.asked.unwrap_or(0.0)
    }

    pub fn ended_at(&self) -> f64 {
        self.ended.map_or(f64::INFINITY, |(at, _)| at)
    }

    pub fn fate(&self) -> Option<Fate> {
        self.ended.map(|(_, ended)| ended.fate)
    }

    /// What the server has stated by now replaces what the text suggested.
    pub fn best_prompt(&self, bytes_per_token: f64) -> Prompt {
        let stated = self.ended.map(|(_, it)| (it.input_tokens, it.cached_tokens));
        let bytes = |tokens: u32| f64::from(tokens) * bytes_per_token;
        let Some((Some(input), cached)) = stated else { return self.prompt };
        let size = bytes(input);
        // Of a conversation that the server keeps, any part may be cached.
        let shared = match cached {
            Some(cached) => bytes(cached).min(size),
            None if self.prompt.has_more => {
                (size - self.prompt.size + self.prompt.shared).clamp(0.0, size)
            }
            None => size * self.prompt.shared / self.prompt.size.max(1.0),
        };
        Prompt { size, shared, has_more: false }
    }
}
