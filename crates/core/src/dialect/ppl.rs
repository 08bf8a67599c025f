//! ppl.llm.serving (`proto/ppl_llm.proto`): a batch of requests, and one token per response.
//!
//! Older servers use the same path with other bytes. Ids, statuses and text have kept their field
//! numbers throughout, so those servers are measured too; only their prompts are not read.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request};
use super::fault::Fault;
use super::json::{LARGEST_BATCH, Text};
use super::prompt::Prompt;
use super::protobuf::{Message, Value};
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::Parsed;
use record::Unmeasured;

pub static PPL: Dialect = Dialect::grpc("ppl", |_| Box::new(Ppl));

const PROCESSING: u64 = 0;
const FINISHED: u64 = 1;
const FAILED: u64 = 2;

struct Ppl;

impl Decoder for Ppl {
    fn request(&mut self, request: Request) -> Asks {
        request
            .message()?
            .messages(1)
            .take(LARGEST_BATCH + 1)
            .map(|request| ask(request?))
            .collect()
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let message = Message::new(event)?;
        match message.values(1).next() {
            Some(Value::Bytes(_)) => {
                message.messages(1).try_for_each(|response| read(response?, facts))
            }
            // An empty batch, or an old server's textless token for id 0: there is no telling.
            None if event.is_empty() => Err(Unmeasured::UnsupportedFormat),
            // Until April 2024 the stream held bare responses.
            _ => read(message, facts),
        }
    }
}

fn ask(request: Message) -> Result<Ask, Unmeasured> {
    let id = request.uint(1)?;
    // In older schemas field 2 is a float, and field 3 a number or the prompt's text.
    let text = request.bytes(2).ok();
    let ids = text.filter(|text| text.is_empty()).and_then(|_| request.message(3).ok());
    Ok(Ask {
        key: id.to_le_bytes().into(),
        id: Some(id.to_string()),
        stream: true,
        max_tokens: request.message(5).and_then(|stopping| stopping.stated(1)).ok().flatten(),
        input_ids: ids.map(|tokens| tokens.count(1)).filter(|count| *count > 0),
        prompt: text.and_then(Prompt::of_text),
        bytes: request.size(),
        ..Ask::default()
    })
}

fn read(response: Message, facts: &mut dyn Facts) -> Parsed {
    let key = response.uint(2)?.to_le_bytes();
    let status = response.uint(1)?;
    if status == FAILED {
        facts.about(&key, Fact::Failed(Fault::Server));
        return Ok(());
    }
    if !matches!(status, PROCESSING | FINISHED) {
        return Err(Unmeasured::UnsupportedFormat);
    }
    let text = response.bytes(3)?;
    if !text.is_empty() {
        // Prompts given as ids are answered with ids.
        facts.about(&key, Fact::PromptWasText);
        facts.about(&key, Fact::Text { index: 0, text: Text::Plain(text) });
    }
    facts.about(&key, Fact::Output { index: 0, content: Content::Ids, tokens: Tokens::New(1) });
    if status == FINISHED {
        let reason = match response.optional(5)?.map(|detail| detail.uint(3)).transpose()? {
            Some(0) => "length",
            Some(1) => "eos_token",
            Some(2) => "stop_sequence",
            _ => "",
        };
        facts.about(&key, Fact::finished(0, reason));
        facts.about(&key, Fact::End);
    }
    Ok(())
}
