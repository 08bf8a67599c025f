//! Ollama's own API: `/api/chat`, `/api/generate` and `/api/embed`.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope};
use super::fault::Fault;
use super::json::{Document, Members, Raw, members};
use super::operation::Operation;
use super::output::Pieces;
use super::template::{Template, Templated};
use super::timing;
use super::vocabulary::{Fact, Facts, Sort, Tokens};
use crate::framing::{Keep, Parsed};
use record::{ServerTiming, Usage};

pub static CHAT: Dialect = Dialect {
    name: "ollama_chat",
    operation: Operation::Chat,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" | b"options" => Keep::All,
        b"messages" | b"prompt" | b"system" | b"input" => Keep::Aside,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Ollama::default()),
};

pub static GENERATE: Dialect =
    Dialect { name: "ollama_generate", operation: Operation::TextCompletion, ..CHAT };

pub static EMBED: Dialect = Dialect {
    name: "ollama_embed",
    operation: Operation::Embeddings,
    decoder: |_| Box::new(Ollama { embeds: true, template: None }),
    ..CHAT
};

members! {
    struct Line<'a> {
        message: Option<Members<'a>>,
        response: Raw<'a>,
        thinking: Raw<'a>,
        tool_calls: Raw<'a>,
        logprobs: Raw<'a>,
        done: Raw<'a>,
        done_reason: Raw<'a>,
        prompt_eval_count: Raw<'a>,
        eval_count: Raw<'a>,
        load_duration: Raw<'a>,
        prompt_eval_duration: Raw<'a>,
        eval_duration: Raw<'a>,
        error: Raw<'a>,
    }
}

#[derive(Default)]
pub(super) struct Ollama {
    embeds: bool,
    template: Option<Template>,
}

impl Decoder for Ollama {
    fn request(&mut self, request: Request) -> Asks {
        let mut ask = Ask::plain(&mut request.json()?, true)?;
        if self.embeds {
            (ask.stream, ask.sequences) = (false, 0);
        }
        Ok(vec![ask])
    }

    fn prefetch(&self) {
        Template::prefetch(&self.template);
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.read_or_repeat(event, facts)
    }

    /// Only `done` ends a reply, whatever its content type.
    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(body);
        let line: Line = document.parse()?;
        if line.done.flag() == Some(false) {
            facts.tell(Fact::IsStream(true));
        }
        self.read(&line, facts);
        Ok(())
    }
}

impl Templated for Ollama {
    fn template(&mut self) -> &mut Option<Template> {
        &mut self.template
    }

    fn read_in_full(&mut self, event: &Document, facts: &mut dyn Facts) -> Parsed {
        self.read(&event.parse()?, facts);
        Ok(())
    }
}

impl Ollama {
    fn read(&self, line: &Line, facts: &mut dyn Facts) {
        let usage =
            || Fact::Usage(Usage::of(line.prompt_eval_count.count(), line.eval_count.count()));
        let reason = line.done_reason.word().unwrap_or_default();
        if line.error.is_set() {
            facts.tell(Fact::Failed(Fault::of_error(line.error)));
        } else if self.embeds {
            facts.tell(usage());
            timing::tell(line.timing(), facts);
            facts.tell(Fact::End);
        } else if matches!(reason, "load" | "unload") {
            facts.tell(Fact::Acknowledged);
        } else if line.done.is_present() {
            line.read_output(facts);
            if line.done.is_set() {
                facts.tell(usage());
                timing::tell(line.timing(), facts);
                facts.tell(Fact::finished(0, reason));
                facts.tell(Fact::End);
            }
        } else {
            facts.tell(Fact::Foreign);
        }
    }
}

impl Line<'_> {
    fn timing(&self) -> ServerTiming {
        let ms = |nanoseconds: Raw| timing::millis(nanoseconds.json(), 1e6);
        ServerTiming {
            queue_ms: None,
            prefill_ms: ms(self.prompt_eval_duration),
            decode_ms: ms(self.eval_duration),
            load_ms: ms(self.load_duration),
        }
    }

    fn read_output(&self, facts: &mut dyn Facts) {
        let mut pieces = Pieces::new(facts, 0);
        match &self.message {
            Some(message) => pieces.members(message),
            None => {
                pieces.value(self.thinking, Sort::Reasoning);
                pieces.value(self.response, Sort::Text);
                pieces.value(self.tool_calls, Sort::Structured);
            }
        }
        pieces.emit(Tokens::listed(self.logprobs));
    }
}
