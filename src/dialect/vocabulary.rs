//! The words in which every dialect describes requests and events.

use serde::{Deserialize, Serialize};

use super::{Dialect, Prompt};
use crate::unmeasured::Unmeasured;

/// One generation that a client asked for.
#[derive(Debug)]
pub struct Ask {
    /// Tells apart the requests of one exchange. Empty where there is only one.
    pub key: Box<[u8]>,
    /// The id that the client gave it.
    pub id: Option<String>,
    pub model: Option<String>,
    pub stream: bool,
    /// The reply may be framed as a stream and still hold the whole answer in one event.
    pub always_framed_as_stream: bool,
    pub sequences: u32,
    /// The server also generates, and bills, candidates that it does not return.
    pub hidden_candidates: bool,
    /// The length of a prompt that was given as token ids.
    pub input_ids: Option<u32>,
    pub prompt: Option<Prompt>,
    /// The size of the body or message that asked.
    pub bytes: usize,
    pub repeats: Repeats,
    /// False where the server may finish without saying so.
    pub end_is_marked: bool,
    /// Set where the body shows that the request is another dialect's than the route's.
    pub dialect: Option<&'static Dialect>,
    pub unmeasured: Option<Unmeasured>,
}

impl Default for Ask {
    fn default() -> Self {
        Self {
            key: Box::default(),
            id: None,
            model: None,
            stream: false,
            always_framed_as_stream: false,
            sequences: 1,
            hidden_candidates: false,
            input_ids: None,
            prompt: None,
            bytes: 0,
            repeats: Repeats::Nothing,
            end_is_marked: true,
            dialect: None,
            unmeasured: None,
        }
    }
}

/// What part of the output starts with the prompt, and so cannot be counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repeats {
    Nothing,
    Text,
    TextAndTokens,
}

/// Something that an event says about one request. `index` names a sequence.
#[derive(Clone, Copy, Debug)]
pub enum Fact<'a> {
    /// The server's id for the request.
    Id(&'a str),
    /// The sequence exists, though it may have no output yet.
    Sequence {
        index: u32,
    },
    /// At most one per event and sequence. With no `kind` it has no visible output, and is a
    /// chunk only if `tokens` shows new tokens.
    Output {
        index: u32,
        kind: Option<Kind>,
        tokens: Tokens,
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
    /// The event lists this many sequences by position, without indexes.
    Unindexed {
        listed: usize,
    },
    /// The server's final count for one sequence.
    SequenceTokens {
        index: u32,
        tokens: u32,
    },
    Finished {
        index: u32,
        reason: Option<&'a str>,
    },
    /// Totals for the whole request. Each stated figure replaces the earlier one.
    Usage(Usage),
    /// The usage leaves out some of the request's sequences.
    UsageIsPartial,
    /// What looked like token ids in the request was text.
    PromptWasText,
    /// Well-formed, but nothing that this dialect knows.
    Foreign,
    Failed,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Kind {
    /// A digest of reasoning whose own tokens are billed but not streamed.
    ReasoningSummary,
    Reasoning,
    Answer,
}

/// What the server states about the tokens in an event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tokens {
    Unstated,
    New(u32),
    /// The sequence's running total.
    Total(u32),
}

/// Text as it was on the wire. It is unescaped only if someone wants it.
#[derive(Clone, Copy, Debug)]
pub enum Text<'a> {
    Plain(&'a [u8]),
    /// A JSON string, with its quotes.
    Json(&'a str),
}

impl<'a> Text<'a> {
    pub fn bytes(self) -> std::borrow::Cow<'a, [u8]> {
        match self {
            Self::Plain(bytes) => bytes.into(),
            Self::Json(quoted) => super::json::unescape(quoted),
        }
    }

    pub fn is_empty(self) -> bool {
        matches!(self, Self::Plain(b"") | Self::Json("\"\""))
    }
}

/// What the server stated for a whole request. Input includes cached tokens, and output includes
/// reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input_tokens: Option<u32>,
    pub output_tokens: Option<u32>,
    pub cached_tokens: Option<u32>,
    pub reasoning_tokens: Option<u32>,
}

impl Usage {
    pub fn of(input_tokens: Option<u32>, output_tokens: Option<u32>) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }

    /// Fills the gaps in `self` from `earlier`.
    pub fn or(self, earlier: Self) -> Self {
        Self {
            input_tokens: self.input_tokens.or(earlier.input_tokens),
            output_tokens: self.output_tokens.or(earlier.output_tokens),
            cached_tokens: self.cached_tokens.or(earlier.cached_tokens),
            reasoning_tokens: self.reasoning_tokens.or(earlier.reasoning_tokens),
        }
    }

    /// Some servers send zeros where they have nothing to say.
    pub(super) fn unless_blank(self) -> Option<Self> {
        (self.input_tokens > Some(0) || self.output_tokens > Some(0)).then_some(self)
    }
}

/// Where a decoder sends its facts.
pub trait Facts {
    /// A fact about the request with this key.
    fn about(&mut self, key: &[u8], fact: Fact);

    /// An event could not be read, and might have been about any open request.
    fn missed(&mut self, reason: Unmeasured);

    /// A fact about the exchange's only request.
    fn tell(&mut self, fact: Fact) {
        self.about(b"", fact);
    }
}

/// Gathers the pieces that one event holds for one sequence into at most one chunk.
pub(super) struct Pieces<'a> {
    facts: &'a mut dyn Facts,
    index: u32,
    kind: Option<Kind>,
}

impl<'a> Pieces<'a> {
    pub fn new(facts: &'a mut dyn Facts, index: u32) -> Self {
        Self { facts, index, kind: None }
    }

    pub fn text(&mut self, kind: Kind, text: Option<Text>) {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            self.facts.tell(Fact::Text { index: self.index, text });
            self.opaque(kind);
        }
    }

    /// Output that is not text, such as audio.
    pub fn opaque(&mut self, kind: Kind) {
        if self.kind < Some(kind) {
            self.kind = Some(kind);
        }
    }

    /// Returns whether there was visible output.
    pub fn emit(self, tokens: Tokens) -> bool {
        self.facts.tell(Fact::Output { index: self.index, kind: self.kind, tokens });
        self.kind.is_some()
    }
}

/// The fact that a finish reason amounts to: some reasons mean that the server gave up.
pub(super) fn finished(index: u32, reason: &str) -> Fact<'_> {
    match reason {
        "error" | "abort" | "server_interrupted" => Fact::Failed,
        _ => Fact::Finished { index, reason: Some(reason).filter(|reason| !reason.is_empty()) },
    }
}
