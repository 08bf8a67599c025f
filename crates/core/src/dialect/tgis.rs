//! TGIS (`fmaas.GenerationService`). Messages carry new text and a running total.

use super::decoder::{Ask, Asks, Decoder, Dialect, Repeats, Request};
use super::json::{LARGEST_BATCH, Text};
use super::prompt::Prompt;
use super::protobuf::Message;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::Parsed;
use record::{Unmeasured, Usage};

pub static TGIS: Dialect =
    Dialect::grpc("tgis", |path| Box::new(Tgis { stream: path.ends_with("Stream") }));

/// By enum value, from 1. `CANCELLED` and `ERROR` are named so that they count as failures.
const STOP_REASONS: [&str; 7] =
    ["max_tokens", "eos_token", "abort", "time_limit", "stop_sequence", "token_limit", "error"];

struct Tgis {
    stream: bool,
}

impl Decoder for Tgis {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        let texts =
            request.messages(3).take(LARGEST_BATCH + 1).map(|item| Ok(item?.bytes(2)?.to_vec()));
        let texts = texts.collect::<Result<Vec<_>, Unmeasured>>()?;
        let repeats_prompt = request.message(10)?.message(4)?.uint(1)? != 0;
        Ok(vec![Ask {
            model: request.name(1)?,
            stream: self.stream,
            sequences: u32::try_from(texts.len()).unwrap_or(u32::MAX).max(1),
            prompt: Some(Prompt::Texts(texts)),
            bytes: request.size(),
            // A stream repeats it in a message of its own, which is skipped.
            repeats: if repeats_prompt && !self.stream { Repeats::Text } else { Repeats::Nothing },
            ..Ask::default()
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let message = Message::new(event)?;
        if self.stream {
            facts.tell(Fact::Usage(Usage::of(message.stated(6)?, message.stated(2)?)));
            return read(message, 0, facts);
        }
        let (mut input, mut output) = (0u32, 0u32);
        for (index, response) in (0..).zip(message.messages(1)) {
            let response = response?;
            input = input.saturating_add(response.uint32(6)?);
            output = output.saturating_add(response.uint32(2)?);
            facts.tell(Fact::Usage(Usage::of(Some(input), Some(output))));
            read(response, index, facts)?;
        }
        Ok(())
    }
}

fn read(response: Message, index: u32, facts: &mut dyn Facts) -> Parsed {
    // Before the first token, messages only describe the input.
    if let Some(total) = response.stated(2)? {
        let text = Text::Plain(response.bytes(4)?);
        facts.tell(Fact::Text { index, text });
        facts.tell(Fact::Output {
            index,
            content: Content::counted(Some(text)),
            tokens: Tokens::Total(total),
        });
    }
    if let Some(reason) = response.stated(7)? {
        facts.tell(Fact::finished(index, STOP_REASONS.get(reason as usize - 1).unwrap_or(&"")));
    }
    Ok(())
}
