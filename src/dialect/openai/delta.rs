//! The output that one choice holds.

use crate::dialect::json::{Raw, members};
use crate::dialect::vocabulary::Pieces;
use crate::dialect::{Kind, Text, Tokens};

members! {
    pub struct Choice<'a> {
        pub index: Raw<'a>,
        delta: Option<Delta<'a>>,
        message: Option<Delta<'a>>,
        text: Raw<'a>,
        token_ids: Raw<'a>,
        logprobs: Raw<'a>,
        pub finish_reason: Raw<'a>,
    }
}

members! {
    #[derive(Clone, Copy)]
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

    /// Some servers send both, of which a stream's `message` is everything so far and a whole
    /// reply's `delta` is empty.
    fn delta(&self) -> Option<&Delta<'a>> {
        self.delta.as_ref().or(self.message.as_ref())
    }

    pub fn prefer_message(&mut self) {
        self.delta = self.message.take().or(self.delta.take());
    }

    /// It stands in the event without saying anything.
    pub fn is_placeholder(&self) -> bool {
        !self.members().any(Raw::is_set)
    }

    /// Every member that says something. The patterns make a new one a compile error here.
    fn members(&self) -> impl Iterator<Item = Raw<'a>> {
        let Self { index: _, delta: _, message: _, text, token_ids, logprobs, finish_reason } =
            *self;
        let Delta {
            content,
            refusal,
            reasoning,
            reasoning_content,
            reasoning_details,
            tool_calls,
            function_call,
            audio,
        } = self.delta().copied().unwrap_or_default();
        let output = [
            content,
            refusal,
            reasoning,
            reasoning_content,
            reasoning_details,
            tool_calls,
            function_call,
            audio,
        ];
        [text, token_ids, logprobs, finish_reason].into_iter().chain(output)
    }

    pub fn text(&self) -> Option<Text<'a>> {
        self.delta().and_then(|delta| delta.content.text()).or(self.text.text())
    }

    /// Its one JSON string of output, if it holds nothing else that we read.
    pub fn only_text(&self) -> Option<(Kind, &'a str)> {
        if self.members().filter(|member| member.is_set()).count() != 1 {
            return None;
        }
        let delta = self.delta().copied().unwrap_or_default();
        let texts = [
            (Kind::Answer, self.text),
            (Kind::Answer, delta.content),
            (Kind::Reasoning, delta.reasoning),
            (Kind::Reasoning, delta.reasoning_content),
            (Kind::Answer, only_arguments(delta.tool_calls).unwrap_or_default()),
        ];
        let (kind, text) = texts.into_iter().find(|(_, text)| text.word().is_some())?;
        Some((kind, text.json()))
    }

    pub fn listed_tokens(&self) -> Tokens {
        let logprobs = || {
            let lists: Logprobs = self.logprobs.object()?;
            lists.content.length().or(lists.refusal.length()).or(lists.tokens.length())
        };
        self.token_ids.length().or_else(logprobs).map_or(Tokens::Unstated, Tokens::New)
    }

    pub fn gather(&self, pieces: &mut Pieces) {
        let Some(delta) = self.delta() else { return pieces.text(Kind::Answer, self.text.text()) };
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

/// The arguments of a single call that does not also name its function.
fn only_arguments(calls: Raw<'_>) -> Option<Raw<'_>> {
    let [call] = calls.items()[..] else { return None };
    let function: Part = call.object::<Part>()?.function.object()?;
    Some(function.arguments).filter(|_| !function.name.is_set())
}

/// Arguments are pieces of JSON text, except from servers that send the whole object.
pub fn arguments(value: Raw<'_>) -> Option<Text<'_>> {
    value.text().or(value.is_set().then(|| Text::Plain(value.json().as_bytes())))
}
