//! `sglang.runtime.v1.SglangService`, which SGLang serves on `--grpc-port`. Its messages wrap what
//! the HTTP routes send, so those dialects do the reading.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request};
use super::fault::Fault;
use super::json::{Document, Text};
use super::openai::{self, Api, OpenAi};
use super::operation::Operation;
use super::prompt::Prompt;
use super::protobuf::Message;
use super::sglang::Sglang;
use super::vocabulary::{Fact, Facts};
use crate::framing::{JsonLimits, JsonValues, Parsed};
use base::budget::Budget;
use record::Unmeasured;

pub static GENERATE: Dialect = Dialect::grpc("sglang_runtime_grpc", |path| {
    let has_text = path.ends_with("/TextGenerate");
    Box::new(Generate { has_text, frames: Sglang::default() })
});

pub static COMPLETE: Dialect =
    Dialect { decoder: |_| Box::new(Wrapped::new(Api::Completions)), ..GENERATE };

pub static CHAT: Dialect = Dialect {
    operation: Operation::Chat,
    decoder: |_| Box::new(Wrapped::new(Api::Chat)),
    ..GENERATE
};

/// `Generate` takes and gives token ids, and `TextGenerate` text.
struct Generate {
    has_text: bool,
    frames: Sglang,
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        let sampling = request.message(2)?;
        let text = self.has_text.then(|| request.bytes(1));
        let sequences = sampling.uint32(13)?.max(1);
        Ok(vec![Ask {
            id: request.name(if self.has_text { 8 } else { 7 })?,
            stream: request.uint(3)? != 0,
            max_tokens: sampling.stated(8).ok().flatten(),
            longest_stop: sampling.longest(10),
            input_ids: (!self.has_text).then(|| request.count(1)),
            prompt: text.transpose()?.and_then(Prompt::of_text),
            bytes: request.size(),
            // Its replies do not say which sequence they belong to.
            unmeasured: (sequences > 1).then_some(Unmeasured::AmbiguousSequence),
            sequences,
            ..Ask::default()
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let reply = Message::new(event)?;
        // Each value of the map is JSON, so together they make the object that HTTP has.
        let member = |entry: Result<Message, Unmeasured>| {
            Ok(format!("{:?}:{}", entry?.str(1)?, entry?.str(2)?))
        };
        let members = reply.messages(2).map(member).collect::<Result<Vec<_>, Unmeasured>>()?;
        let meta = format!("{{{}}}", members.join(","));
        let meta = Document::read(meta.as_bytes());
        let text = self.has_text.then(|| reply.bytes(1)).transpose()?;
        self.frames.read_output(0, text.map(Text::Plain), &meta.parse()?, facts);
        if reply.uint(3)? != 0 {
            facts.tell(Fact::finished(0, ""));
        }
        Ok(())
    }

    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        self.frames.end(complete, facts);
    }
}

/// `ChatComplete` and `Complete`, whose messages each hold an OpenAI body or event.
struct Wrapped {
    openai: OpenAi,
    streams: bool,
}

impl Wrapped {
    fn new(api: Api) -> Self {
        Self { openai: OpenAi::new(api, ""), streams: false }
    }
}

impl Decoder for Wrapped {
    fn request(&mut self, request: Request) -> Asks {
        let body = request.message()?.bytes(1)?;
        let mut asks = Err(Unmeasured::MalformedRequest);
        // The message that holds the body has met the limits, and is charged to the budget already.
        let limits =
            JsonLimits { value: body.len(), kept: body.len(), aside: body.len(), depth: 128 };
        let budget = Budget::new(usize::MAX);
        JsonValues::new(openai::member, limits, &budget)
            .setting_aside_only(Prompt::reads_member)
            .push(body, |value| {
            asks = self.openai.request(Request::Json(value));
            Ok(())
        })?;
        self.streams = asks.iter().flatten().any(|ask| ask.stream);
        asks
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let reply = Message::new(event)?;
        let body = reply.bytes(1)?;
        match Fault::of_http_status(reply.uint32(3)?) {
            Some(fault) => facts.tell(Fact::Failed(fault)),
            None if body.is_empty() => {}
            None if self.streams => self.openai.event(body, facts)?,
            None => self.openai.whole(body, facts)?,
        }
        Ok(())
    }

    fn end(&mut self, complete: bool, facts: &mut dyn Facts) {
        self.openai.end(complete, facts);
    }
}
