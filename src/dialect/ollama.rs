//! Ollama's own API: `/api/chat`, `/api/generate` and `/api/embed`.

use super::json::{self, Raw, members};
use super::openai::arguments;
use super::vocabulary::{Pieces, finished};
use super::{Asks, Decoder, Dialect, Fact, Facts, Kind, Request, Scope, Usage, Wire};
use crate::framing::{Keep, Parsed};

pub static CHAT: Dialect = Dialect {
    name: "ollama_chat",
    operation: "chat",
    wire: Wire::Json(|name| match name {
        b"model" | b"stream" => Keep::All,
        b"messages" | b"prompt" | b"system" | b"input" => Keep::Aside,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Ollama { embeds: false }),
};

pub static GENERATE: Dialect =
    Dialect { name: "ollama_generate", operation: "text_completion", ..CHAT };

pub static EMBED: Dialect = Dialect {
    name: "ollama_embed",
    operation: "embeddings",
    decoder: |_| Box::new(Ollama { embeds: true }),
    ..CHAT
};

members! {
    struct Line<'a> {
        message: Option<Message<'a>>,
        response: Raw<'a>,
        thinking: Raw<'a>,
        tool_calls: Raw<'a>,
        logprobs: Raw<'a>,
        done: Raw<'a>,
        done_reason: Raw<'a>,
        prompt_eval_count: Raw<'a>,
        eval_count: Raw<'a>,
        error: Raw<'a>,
    }
}

members! {
    struct Message<'a> { content: Raw<'a>, thinking: Raw<'a>, tool_calls: Raw<'a> }
}

members! {
    struct Call<'a> { function: Raw<'a>, name: Raw<'a>, arguments: Raw<'a> }
}

struct Ollama {
    embeds: bool,
}

impl Decoder for Ollama {
    fn request(&mut self, request: Request) -> Asks {
        let mut ask = json::plain_ask(&mut request.json()?, true)?;
        if self.embeds {
            (ask.stream, ask.sequences) = (false, 0);
        }
        Ok(vec![ask])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let text = json::utf8(event);
        let line: Line = json::parse(&text)?;
        let usage = Usage::of(line.prompt_eval_count.count(), line.eval_count.count());
        if line.error.is_set() {
            facts.tell(Fact::Failed);
        } else if self.embeds {
            facts.tell(Fact::Usage(usage));
            facts.tell(Fact::End);
        } else if line.done.is_present() {
            line.read_output(facts);
            if line.done.is_set() {
                facts.tell(Fact::Usage(usage));
                facts.tell(finished(0, line.done_reason.word().unwrap_or_default()));
                facts.tell(Fact::End);
            }
        } else {
            facts.tell(Fact::Foreign);
        }
        Ok(())
    }

    /// Only `done` ends a reply, whatever its content type.
    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.event(body, facts)
    }
}

impl Line<'_> {
    fn read_output(&self, facts: &mut dyn Facts) {
        let flat = Message {
            content: self.response,
            thinking: self.thinking,
            tool_calls: self.tool_calls,
        };
        let message = self.message.as_ref().unwrap_or(&flat);
        let mut pieces = Pieces::new(facts, 0);
        pieces.text(Kind::Reasoning, message.thinking.text());
        pieces.text(Kind::Answer, message.content.text());
        for call in message.tool_calls.items().into_iter().filter_map(Raw::object::<Call>) {
            let function: Call = call.function.object().unwrap_or_default();
            pieces.text(Kind::Answer, function.name.text());
            pieces.text(Kind::Answer, arguments(function.arguments));
        }
        pieces.emit(self.logprobs.one_per_token());
    }
}
