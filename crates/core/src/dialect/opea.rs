//! OPEA megaservices. A frame is a Python bytes literal, an OpenAI chunk, a LangChain log patch
//! or bare text, depending on the service.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request, RequestFormat, Scope, is_output_limit};
use super::json::{self, Document, Raw, Text, members};
use super::openai::{Api, OpenAi};
use super::operation::Operation;
use super::output::Pieces;
use super::vocabulary::{Facts, Sort, Tokens};
use crate::framing::{Keep, Parsed};

/// The prompt is not counted, because the model sees retrieved text that we do not.
pub static OPEA: Dialect = Dialect {
    name: "opea",
    operation: Operation::Chat,
    format: RequestFormat::Json(|name| match name {
        b"model" | b"stream" => Keep::All,
        name if is_output_limit(name) => Keep::All,
        _ => Keep::Nothing,
    }),
    scope: Scope::Exchange,
    decoder: |path| {
        let unary = ["visualqna", "videoqna", "multimodalqna", "audioqna"];
        let streams_by_default = !unary.iter().any(|service| path.ends_with(service));
        Box::new(Opea { streams_by_default, openai: OpenAi::new(Api::Chat, "") })
    },
};

members! {
    struct Frame<'a> { ops: Raw<'a>, value: Raw<'a>, choices: Raw<'a>, error: Raw<'a> }
}

struct Opea {
    streams_by_default: bool,
    openai: OpenAi,
}

impl Decoder for Opea {
    fn request(&mut self, request: Request) -> Asks {
        Ok(vec![Ask::plain(&mut request.json()?, self.streams_by_default)?])
    }

    fn prefetch(&self) {
        self.openai.prefetch();
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let document = Document::read(event);
        let frame: Frame = document.parse().unwrap_or_default();
        if json::is_done(event) || frame.choices.is_present() || frame.error.is_set() {
            return self.openai.event(event, facts);
        }
        let literal = bytes_literal(event);
        let mut pieces = Pieces::new(facts, 0);
        if frame.ops.is_present() {
            for patch in frame.ops.items().into_iter().filter_map(Raw::object::<Frame>) {
                pieces.text(Sort::Text, patch.value.text());
            }
        } else {
            pieces.text(Sort::Text, Some(Text::Plain(literal.as_deref().unwrap_or(event))));
        }
        pieces.emit(Tokens::Unstated);
        Ok(())
    }

    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.openai.whole(body, facts)
    }

    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        self.openai.end(complete, facts);
    }
}

/// Reads what Python prints for a `bytes` value. A backslash that starts no escape is kept.
fn bytes_literal(event: &[u8]) -> Option<Vec<u8>> {
    let mut rest = match event {
        [b'b', b'\'', inner @ .., b'\''] | [b'b', b'"', inner @ .., b'"'] => inner,
        _ => return None,
    };
    let hex = |high: u8, low: u8| u8::from_str_radix(str::from_utf8(&[high, low]).ok()?, 16).ok();
    let mut bytes = Vec::with_capacity(rest.len());
    loop {
        let (byte, used) = match *rest {
            [] => return Some(bytes),
            [b'\\', b'x', high, low, ..] => hex(high, low).map_or((b'\\', 1), |byte| (byte, 4)),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', quoted @ (b'\\' | b'\''), ..] => (quoted, 2),
            [byte, ..] => (byte, 1),
        };
        bytes.push(byte);
        rest = &rest[used..];
    }
}
