//! Anthropic Messages. Content blocks are parts of one sequence.

use super::json::{self, Raw, members};
use super::openai::arguments;
use super::vocabulary::{Pieces, finished};
use super::{Asks, Decoder, Dialect, Fact, Facts, Kind, Request, Scope, Tokens, Usage, Wire};
use crate::framing::{Keep, Parsed};

pub static MESSAGES: Dialect = Dialect {
    name: "anthropic_messages",
    operation: "chat",
    wire: Wire::Json(|name| match name {
        b"model" | b"stream" => Keep::All,
        b"messages" | b"system" => Keep::Aside,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |_| Box::new(Messages::default()),
};

members! {
    /// An event, or a whole message.
    struct Event<'a> {
        r#type: Raw<'a>,
        id: Raw<'a>,
        message: Raw<'a>,
        content: Raw<'a>,
        content_block: Option<Block<'a>>,
        delta: Option<Block<'a>>,
        stop_reason: Raw<'a>,
        usage: Raw<'a>,
        error: Raw<'a>,
    }
}

members! {
    /// A content block, or a delta of a block or of the message.
    struct Block<'a> {
        r#type: Raw<'a>,
        text: Raw<'a>,
        thinking: Raw<'a>,
        name: Raw<'a>,
        input: Raw<'a>,
        partial_json: Raw<'a>,
        stop_reason: Raw<'a>,
    }
}

members! {
    struct Stated<'a> {
        input_tokens: Raw<'a>,
        cache_read_input_tokens: Raw<'a>,
        cache_creation_input_tokens: Raw<'a>,
        output_tokens: Raw<'a>,
        output_tokens_details: Option<Details<'a>>,
    }
}

members! {
    struct Details<'a> { thinking_tokens: Raw<'a> }
}

/// The three parts of the prompt's size. Each is overwritten when it is stated again.
#[derive(Default)]
struct Messages {
    uncached: Option<u32>,
    cache_read: Option<u32>,
    cache_written: Option<u32>,
}

impl Messages {
    fn read_usage(&mut self, usage: Raw) -> Usage {
        let stated: Stated = usage.object().unwrap_or_default();
        self.uncached = stated.input_tokens.count().or(self.uncached);
        self.cache_read = stated.cache_read_input_tokens.count().or(self.cache_read);
        self.cache_written = stated.cache_creation_input_tokens.count().or(self.cache_written);
        let parts = [self.uncached, self.cache_read, self.cache_written];
        let usage = Usage {
            input_tokens: parts.into_iter().flatten().reduce(u32::saturating_add),
            output_tokens: stated.output_tokens.count(),
            cached_tokens: self.cache_read,
            reasoning_tokens: stated.output_tokens_details.and_then(|d| d.thinking_tokens.count()),
        };
        usage.unless_blank().unwrap_or_default()
    }

    fn finish(&mut self, usage: Raw, reason: Raw, facts: &mut dyn Facts) {
        facts.tell(Fact::Usage(self.read_usage(usage)));
        if let Some(reason) = reason.word() {
            facts.tell(finished(0, reason));
        }
    }
}

impl Decoder for Messages {
    fn request(&mut self, request: Request) -> Asks {
        Ok(vec![json::plain_ask(&mut request.json()?, false)?])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        if json::is_done(event) {
            facts.tell(Fact::End);
            return Ok(());
        }
        let text = json::utf8(event);
        let event: Event = json::parse(&text)?;
        match event.r#type.word().unwrap_or_default() {
            "message_start" => {
                let message: Event = event.message.object().unwrap_or_default();
                message.id.tell_id(facts);
                facts.tell(Fact::Sequence { index: 0 });
                // Its output count is a placeholder, which a cancelled request must not keep.
                let usage = Usage { output_tokens: None, ..self.read_usage(message.usage) };
                facts.tell(Fact::Usage(usage));
            }
            "content_block_start" | "content_block_delta" => {
                read_blocks(event.content_block.or(event.delta), facts);
            }
            "message_delta" => {
                self.finish(event.usage, event.delta.unwrap_or_default().stop_reason, facts);
            }
            "message" => {
                event.id.tell_id(facts);
                read_blocks(event.content.items().into_iter().filter_map(Raw::object), facts);
                self.finish(event.usage, event.stop_reason, facts);
            }
            "message_stop" => facts.tell(Fact::End),
            "content_block_stop" | "ping" => {}
            kind if kind == "error" || event.error.is_set() => facts.tell(Fact::Failed),
            _ => facts.tell(Fact::Foreign),
        }
        Ok(())
    }
}

fn read_blocks<'a>(blocks: impl IntoIterator<Item = Block<'a>>, facts: &mut dyn Facts) {
    let mut pieces = Pieces::new(facts, 0);
    for block in blocks {
        if block.r#type.word() == Some("redacted_thinking") {
            pieces.opaque(Kind::ReasoningSummary);
        }
        pieces.text(Kind::Reasoning, block.thinking.text());
        for text in [block.text.text(), block.name.text(), arguments(block.input)] {
            pieces.text(Kind::Answer, text);
        }
        pieces.text(Kind::Answer, block.partial_json.text());
    }
    pieces.emit(Tokens::Unstated);
}
