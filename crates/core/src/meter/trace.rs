//! What a stream showed of where its tokens lie. `pace` draws the conclusions.

use crate::dialect::{Sort, TextSize};
use base::time::{Arrival, Span, Stamp};

/// No engine takes two steps within this time.
pub const TOGETHER: Span = Span::from_millis(1);

/// An event with new output.
#[derive(Clone, Copy)]
pub struct Chunk {
    /// `None` for a token that has no text.
    pub sort: Option<Sort>,
    pub size: TextSize,
    /// What the server states, or else one.
    pub tokens: u64,
    pub is_stated: bool,
}

/// The chunks from one arrival to another.
#[derive(Clone, Copy, Default)]
pub struct Stretch {
    pub first: Stamp,
    pub last: Stamp,
    /// How much earlier than those two the first and the last chunk may have come.
    pub first_doubt: Span,
    pub last_doubt: Span,
    pub chunks: u64,
    /// The fewest tokens that they can hold.
    pub tokens: u64,
    pub bytes: u64,
    pub chunks_after_first_arrival: u64,
    pub first_arrival: FirstArrival,
    /// The last chunk up to which tokens came faster than an engine makes them, and the tokens by then.
    pub rush: (Stamp, u64),
    /// The fewest tokens that the chunks after the first arrival can hold, since each word is at least one.
    pub later_words: u64,
    pub last_sort: Option<Sort>,
    pub ends_multibyte: bool,
}

/// The chunks that came first, in one arrival. Their tokens were made before the span begins, so they do not count in TPOT.
#[derive(Clone, Copy, Default)]
pub struct FirstArrival {
    pub tokens: u64,
    pub words: u64,
    pub bytes: u64,
    pub is_stated: bool,
    pub sort: Option<Sort>,
    pub is_multibyte: bool,
}

impl Stretch {
    /// An empty stretch that begins at this chunk. The caller then adds the chunk with `extend`.
    fn before(Chunk { sort, size, is_stated, .. }: Chunk, arrival: Arrival) -> Self {
        let (at, is_multibyte) = (arrival.latest, size.is_multibyte);
        Self {
            first: at,
            last: at,
            first_doubt: arrival.width(),
            first_arrival: FirstArrival { is_stated, sort, is_multibyte, ..Default::default() },
            rush: (at, 0),
            last_sort: sort,
            ..Self::default()
        }
    }

    fn extend(&mut self, Chunk { sort, size, tokens, is_stated }: Chunk, arrival: Arrival) {
        let at = arrival.latest;
        self.last = at;
        self.last_doubt = arrival.width();
        self.chunks += 1;
        self.tokens = self.tokens.saturating_add(tokens);
        self.bytes += u64::from(size.bytes);
        self.last_sort = sort.or(self.last_sort);
        self.ends_multibyte = size.is_multibyte;
        if at == self.first {
            let first = &mut self.first_arrival;
            (first.tokens, first.bytes) = (self.tokens, self.bytes);
            first.words += if is_stated { tokens } else { u64::from(size.words.max(1)) };
            first.is_stated &= is_stated;
            first.sort = if sort > first.sort { sort } else { first.sort };
        } else {
            self.chunks_after_first_arrival += 1;
            self.later_words = self.later_words.saturating_add(tokens.max(size.words.into()));
        }
        let least = TOGETHER * self.later_words;
        if self.span() <= least {
            self.rush = (at, self.tokens);
        }
    }

    /// The server has now stated `stated` tokens for chunks that were taken to hold `assumed`.
    fn restate(&mut self, assumed: u64, stated: u64) {
        self.tokens = self.tokens.saturating_sub(assumed).saturating_add(stated);
        let first = &mut self.first_arrival;
        if self.first == self.last {
            (first.tokens, first.words, first.is_stated) = (self.tokens, self.tokens, true);
        }
        // If the server states fewer tokens than we assumed, the first arrival cannot have had more than all of them.
        first.tokens = first.tokens.min(self.tokens);
        let (until, rushed) = &mut self.rush;
        *rushed = if *until == self.last { self.tokens } else { self.tokens.min(*rushed) };
    }

    pub fn first_chunk(&self) -> Arrival {
        Arrival { earliest: self.first - self.first_doubt, latest: self.first }
    }

    pub fn span(&self) -> Span {
        self.last.after(self.first)
    }
}

/// The reasoning that was shown, or that the stream said took place.
#[derive(Clone, Copy, Default)]
pub struct Thought {
    /// Not counting what is encrypted.
    pub tokens: u64,
    pub bytes: u64,
    first_text: Option<Stamp>,
    /// Its text came in more than one arrival.
    pub was_streamed: bool,
    followed_answer: bool,
    /// The answer went on after some of it.
    pub interrupted_answer: bool,
}

/// Events with an empty text, by where they lie among the chunks.
#[derive(Clone, Copy, Default)]
pub struct Blanks {
    pub before: u32,
    pub between: u32,
    pub after: u32,
}

#[derive(Clone, Copy)]
pub struct Finished {
    pub at: Stamp,
    pub by_model: bool,
    /// The event that said so also had the last chunk.
    pub with_chunk: bool,
}

/// From the first chunk that is not reasoning to the last.
#[derive(Clone, Default)]
enum Answer {
    #[default]
    NotBegun,
    /// Every chunk so far has been part of it, as in most streams.
    Whole,
    Part(Box<Stretch>),
}

#[derive(Clone, Default)]
pub struct Trace {
    /// The event that began the sequence, such as a role frame.
    pub opened: Stamp,
    pub whole: Option<Stretch>,
    answer: Answer,
    pub thought: Option<Box<Thought>>,
    pub blanks: Blanks,
    /// The last chunk came with a running total.
    pub has_running_total: bool,
    pub finished: Option<Finished>,
}

impl Trace {
    pub fn new(opened: Stamp) -> Self {
        Self { opened, ..Self::default() }
    }

    pub fn answer(&self) -> Option<&Stretch> {
        match &self.answer {
            Answer::NotBegun => None,
            Answer::Whole => self.whole.as_ref(),
            Answer::Part(part) => Some(part),
        }
    }

    pub fn chunk(&mut self, chunk: Chunk, at: Arrival) {
        let blanks = std::mem::take(&mut self.blanks.after);
        let side =
            if self.whole.is_some() { &mut self.blanks.between } else { &mut self.blanks.before };
        *side = side.saturating_add(blanks);
        match chunk.sort {
            Some(Sort::Reasoning) => {
                if let (Answer::Whole, Some(so_far)) = (&self.answer, self.whole) {
                    self.answer = Answer::Part(Box::new(so_far));
                }
                let thought = self.reasons();
                if chunk.size.bytes > 0 {
                    thought.tokens = thought.tokens.saturating_add(chunk.tokens);
                    thought.bytes += u64::from(chunk.size.bytes);
                    thought.was_streamed |=
                        *thought.first_text.get_or_insert(at.latest) != at.latest;
                }
            }
            None if self.answer().is_none() => {}
            _ => {
                self.extend_answer(chunk, at);
                if let Some(thought) = &mut self.thought {
                    thought.interrupted_answer = thought.followed_answer;
                }
            }
        }
        self.whole.get_or_insert_with(|| Stretch::before(chunk, at)).extend(chunk, at);
    }

    /// Call this before `whole` is extended.
    fn extend_answer(&mut self, chunk: Chunk, at: Arrival) {
        if matches!(self.answer, Answer::NotBegun) {
            let part = |_| Answer::Part(Box::new(Stretch::before(chunk, at)));
            self.answer = self.whole.map_or(Answer::Whole, part);
        }
        if let Answer::Part(part) = &mut self.answer {
            part.extend(chunk, at);
        }
    }

    pub fn reasons(&mut self) -> &mut Thought {
        let has_answer = self.answer().is_some();
        let thought = self.thought.get_or_insert_default();
        thought.followed_answer = has_answer;
        thought
    }

    pub fn blank(&mut self) {
        self.blanks.after = self.blanks.after.saturating_add(1);
    }

    pub fn restate(&mut self, assumed: u64, stated: u64) {
        let Some(whole) = &mut self.whole else { return };
        whole.restate(assumed, stated);
        if let Answer::Part(part) = &mut self.answer
            && part.last == whole.last
        {
            part.restate(assumed, stated);
        }
    }
}
