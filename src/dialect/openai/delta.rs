//! The output that one choice holds.

use crate::dialect::json::{Raw, members};
use crate::dialect::vocabulary::Pieces;
use crate::dialect::{Kind, Text, Tokens};

members! {
    pub struct Choice<'a> {
        index: Raw<'a>,
        #[serde(alias = "message")]
        delta: Option<Delta<'a>>,
        text: Raw<'a>,
        token_ids: Raw<'a>,
        logprobs: Raw<'a>,
        pub finish_reason: Raw<'a>,
    }
}

members! {
    struct Delta<'a> {
        content: Raw<'a>,
        refusal: Raw<'a>,
        reasoning: Raw<'a>,
        reasoning_content: Raw<'a>,
        reasoning_details: Raw<'a>,
        tool_calls: Raw<'a>,
        function_call: Raw<'a>,
        audio: Raw<'a>,
    }
}

members! {
    /// The members of a content part, a tool call, a function and audio, which do not overlap.
    struct Part<'a> {
        text: Raw<'a>,
        thinking: Raw<'a>,
        function: Raw<'a>,
        name: Raw<'a>,
        arguments: Raw<'a>,
        data: Raw<'a>,
        transcript: Raw<'a>,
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

    pub fn text(&self) -> Option<Text<'a>> {
        self.delta.as_ref().and_then(|delta| delta.content.text()).or(self.text.text())
    }

    pub fn listed_tokens(&self) -> Tokens {
        let logprobs = || {
            let lists: Logprobs = self.logprobs.object()?;
            lists.content.length().or(lists.refusal.length()).or(lists.tokens.length())
        };
        self.token_ids.length().or_else(logprobs).map_or(Tokens::Unstated, Tokens::New)
    }

    pub fn gather(&self, pieces: &mut Pieces) {
        let Some(delta) = &self.delta else { return pieces.text(Kind::Answer, self.text.text()) };
        // For some releases vLLM sent the same reasoning under both names.
        let reasoning =
            if delta.reasoning.is_set() { delta.reasoning } else { delta.reasoning_content };
        pieces.text(Kind::Reasoning, reasoning.text());
        if delta.reasoning_details.is_set() {
            pieces.opaque(Kind::Reasoning);
        }
        match self.text() {
            Some(text) => pieces.text(Kind::Answer, Some(text)),
            None => parts(delta.content).for_each(|part| part.gather_content(pieces)),
        }
        pieces.text(Kind::Answer, delta.refusal.text());
        let called = parts(delta.tool_calls).filter_map(|call| call.function.object());
        for function in called.chain(parts(delta.function_call)) {
            pieces.text(Kind::Answer, function.name.text());
            pieces.text(Kind::Answer, arguments(function.arguments));
        }
        if parts(delta.audio).any(|audio| audio.data.is_set() || audio.transcript.is_set()) {
            pieces.opaque(Kind::Answer);
        }
    }
}

impl Part<'_> {
    /// Mistral sends content as typed parts.
    fn gather_content(&self, pieces: &mut Pieces) {
        parts(self.thinking).for_each(|thought| pieces.text(Kind::Reasoning, thought.text.text()));
        pieces.text(Kind::Answer, self.text.text());
    }
}

fn parts(value: Raw<'_>) -> impl Iterator<Item = Part<'_>> {
    value.items().into_iter().filter_map(Raw::object)
}

/// Arguments are pieces of JSON text, except from servers that send the whole object.
pub fn arguments(value: Raw<'_>) -> Option<Text<'_>> {
    value.text().or(value.is_set().then(|| Text::Plain(value.json().as_bytes())))
}
