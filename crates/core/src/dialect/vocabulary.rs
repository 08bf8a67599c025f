//! The words in which every dialect describes events.

use super::fault::{self, Fault};
use super::json::{Raw, Text};
use record::{ServerTiming, Unmeasured, Usage};

/// Something that an event says about one request. `index` names a sequence.
#[derive(Clone, Copy, Debug)]
pub enum Fact<'a> {
    /// The server's id for the request.
    Id(&'a str),
    /// Which of several engines behind one address serves the request.
    Worker(&'a str),
    /// The server begins the sequence, which may have no output yet.
    Sequence {
        index: u32,
    },
    /// At most one per event and sequence.
    Output {
        index: u32,
        content: Content,
        tokens: Tokens,
    },
    /// Sound, in pieces whose size and number say nothing about tokens.
    Audio,
    /// The model reasons at this point, whether or not any of that is shown.
    Reasons {
        index: u32,
    },
    /// Generated text, for the tokenizer.
    Text {
        index: u32,
        text: Text<'a>,
    },
    /// Text that is either new or everything so far, and the event does not say which.
    Snapshot {
        index: u32,
        text: Text<'a>,
    },
    /// The server's final count for one sequence.
    SequenceTokens {
        index: u32,
        tokens: u32,
    },
    /// The event lists this many sequences by position, without indexes.
    Unindexed {
        listed: usize,
    },
    /// There is no telling which sequence the output belongs to.
    Tangled,
    /// Follows the `Output` of its event, even if that has nothing to show.
    Finished {
        index: u32,
        finish: Finish<'a>,
    },
    /// Totals for the whole request. Each stated figure replaces the earlier one.
    Usage(Usage),
    /// Each stated figure replaces the earlier one.
    Timing(ServerTiming),
    /// The usage leaves out some of the request's sequences.
    UsageIsPartial,
    /// What looked like token ids in the request was text.
    PromptWasText,
    /// Whether the reply is a stream, whatever the request or the content type said.
    IsStream(bool),
    /// Well-formed, but nothing that this dialect knows.
    Foreign,
    /// The server took the request, and generates nothing in this exchange.
    Acknowledged,
    Failed(Fault),
    /// The server says when it finishes, though the request did not show that it would.
    EndIsMarked,
    /// Nothing follows the finish of the last sequence.
    EndIfFinished,
    End,
}

impl<'a> Fact<'a> {
    /// The fact that a finish reason amounts to: some reasons mean that the server gave up.
    pub(super) fn finished(index: u32, reason: &'a str) -> Self {
        if fault::is_failure(reason) {
            return Self::Failed(Fault::Server);
        }
        let is_at_limit = fault::mentions(reason, &["length", "limit", "max", "exceed"]);
        let reason = Some(reason).filter(|reason| !reason.is_empty());
        Self::Finished {
            index,
            finish: Finish { reason, by_model: reason.is_some() && !is_at_limit },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Finish<'a> {
    pub reason: Option<&'a str>,
    /// The model ended it with a token, which servers bill and do not show.
    pub by_model: bool,
}

/// What an event shows of a sequence's output. Unless it is `Shown`, the event is a chunk only if
/// it states new tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Content {
    Nothing,
    /// A place for text, left empty. Some servers send one for each token that they hold back.
    Blank,
    /// Its new tokens are the answer, though we do not see them as text.
    Ids,
    Shown(Sort, TextSize),
}

impl Content {
    /// For an event whose count says what is new, with the text that it has, if it can have any.
    pub(super) fn counted(text: Option<Text>) -> Self {
        if text.is_some_and(Text::is_empty) { Self::Nothing } else { Self::Ids }
    }
}

/// An event with output of several sorts is of the last.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Sort {
    Reasoning,
    Text,
    /// A tool call, audio, or anything else that the server makes out of the tokens that it bills.
    Structured,
}

/// What the text of a chunk tells about its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TextSize {
    pub bytes: u32,
    /// A token is never longer than a word.
    pub words: u32,
    /// A character beyond ASCII can take several tokens, and is sent only when it is whole.
    pub is_multibyte: bool,
}

impl TextSize {
    pub fn of(text: Text) -> Self {
        let mut size = Self::default();
        size.add(text);
        size
    }

    pub(super) fn add(&mut self, text: Text) {
        let mut previous = b' ';
        let bytes = text.as_sent();
        for byte in bytes {
            self.words += u32::from(previous == b' ' && *byte != b' ');
            self.is_multibyte |= !byte.is_ascii() || (previous == b'\\' && *byte == b'u');
            previous = *byte;
        }
        self.bytes = self.bytes.saturating_add(bytes.len().try_into().unwrap_or(u32::MAX));
    }
}

/// What the server states about the tokens in an event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tokens {
    Unstated,
    New(u32),
    /// The sequence's running total.
    Total(u32),
}

impl Tokens {
    /// Reads an array with one entry per new token.
    pub(super) fn listed(entries: Raw) -> Self {
        entries.length().map_or(Self::Unstated, Self::New)
    }
}

#[derive(Clone, Copy)]
pub struct Wants {
    pub id: bool,
    pub text: bool,
}

/// Where a decoder sends its facts.
pub trait Facts {
    /// A fact about the request with this key.
    fn about(&mut self, key: &[u8], fact: Fact);

    /// An event could not be read, and might have been about any open request.
    fn missed(&mut self, reason: Unmeasured);

    /// Every event repeats its id and has a text, and most often neither is wanted.
    fn wants(&self) -> Wants {
        Wants { id: true, text: true }
    }

    /// A fact about the exchange's only request.
    fn tell(&mut self, fact: Fact) {
        self.about(b"", fact);
    }

    fn tell_id(&mut self, id: Option<&str>) {
        if let Some(id) = id.filter(|_| self.wants().id) {
            self.tell(Fact::Id(id));
        }
    }
}
