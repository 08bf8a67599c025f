//! One choice of an event.

use crate::dialect::json::{Members, Raw, Text, members};
use crate::dialect::output::{self, Pieces};
use crate::dialect::vocabulary::{Sort, Tokens};

members! {
    pub struct Choice<'a> {
        pub index: Raw<'a>,
        delta: Option<Members<'a>>,
        message: Option<Members<'a>>,
        text: Raw<'a>,
        token_ids: Raw<'a>,
        logprobs: Option<Logprobs<'a>>,
        pub finish_reason: Raw<'a>,
        pub usage: Raw<'a>,
        pub error: Raw<'a>,
    }
}

members! {
    struct Logprobs<'a> { content: Raw<'a>, refusal: Raw<'a>, tokens: Raw<'a> }
}

impl<'a> Choice<'a> {
    /// The position stands in only where a server sends no index at all.
    pub fn index(&self, position: usize) -> u32 {
        self.index.count().unwrap_or(u32::try_from(position).unwrap_or(u32::MAX))
    }

    /// Some servers send both, of which a stream's `message` is everything so far and a whole
    /// reply's `delta` is empty.
    fn delta(&self) -> Option<&Members<'a>> {
        self.delta.as_ref().or(self.message.as_ref())
    }

    pub fn prefer_message(&mut self) {
        if self.message.is_some() {
            self.delta = None;
        }
    }

    pub fn has_output(&self) -> bool {
        self.text.word().is_some() || self.delta().is_some_and(output::has_output)
    }

    pub fn has_role(&self) -> bool {
        self.delta().is_some_and(|delta| delta.get("role").is_present())
    }

    pub fn finishes(&self) -> bool {
        self.finish_reason.word().is_some()
    }

    /// It stands in the event without saying anything.
    pub fn is_placeholder(&self) -> bool {
        !self.finishes() && !self.has_output() && self.listed_tokens() == Tokens::Unstated
    }

    pub fn text(&self) -> Option<Text<'a>> {
        self.delta().and_then(|delta| delta.get("content").text()).or(self.text.text())
    }

    pub fn listed_tokens(&self) -> Tokens {
        let logprobs = || {
            let lists = self.logprobs.as_ref()?;
            lists.content.length().or(lists.refusal.length()).or(lists.tokens.length())
        };
        self.token_ids.length().or_else(logprobs).map_or(Tokens::Unstated, Tokens::New)
    }

    pub fn gather(&self, pieces: &mut Pieces) {
        if let Some(delta) = self.delta() {
            pieces.members(delta);
        }
        if !pieces.has_output() {
            pieces.text(Sort::Text, self.text.text());
            if self.text().is_some() && !self.has_role() && !self.finishes() {
                pieces.expect_text();
            }
        }
    }
}
