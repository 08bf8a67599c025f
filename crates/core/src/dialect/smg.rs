//! The gRPC services `VllmEngine` and `SglangScheduler`, which the SMG gateway project keeps.
//! They have one shape, with different field numbers and different meanings of the final count.

use super::decoder::{Ask, Asks, Decoder, Dialect, Request};
use super::fault::Fault;
use super::prompt::Prompt;
use super::protobuf::Message;
use super::vocabulary::{Content, Fact, Facts, Tokens};
use crate::framing::Parsed;
use record::{Unmeasured, Usage};

pub static VLLM: Dialect = Dialect::grpc("vllm_grpc", |_| Box::new(Generate::new(&VLLM_FIELDS)));

pub static SGLANG: Dialect =
    Dialect::grpc("sglang_grpc", |_| Box::new(Generate::new(&SGLANG_FIELDS)));

struct Fields {
    text: Option<u64>,
    stream: u64,
    n: u64,
    chunk: u64,
    chunk_index: u64,
    complete: u64,
    complete_index: u64,
    reasoning: Option<u64>,
    error: Option<u64>,
    /// While streaming, vLLM's `complete` counts only the last chunk.
    complete_is_always_total: bool,
}

const VLLM_FIELDS: Fields = Fields {
    text: Some(3),
    stream: 5,
    n: 15,
    chunk: 1,
    chunk_index: 7,
    complete: 2,
    complete_index: 8,
    reasoning: None,
    error: None,
    complete_is_always_total: false,
};

const SGLANG_FIELDS: Fields = Fields {
    text: None,
    stream: 17,
    n: 17,
    chunk: 2,
    chunk_index: 8,
    complete: 3,
    complete_index: 11,
    reasoning: Some(12),
    error: Some(4),
    complete_is_always_total: true,
};

struct Generate {
    fields: &'static Fields,
    stream: bool,
    sequences: u32,
    completed: u32,
    /// Sums over the completed sequences.
    sums: Usage,
}

impl Generate {
    fn new(fields: &'static Fields) -> Self {
        Self { fields, stream: false, sequences: 1, completed: 0, sums: Usage::default() }
    }

    fn complete(&mut self, complete: Message, facts: &mut dyn Facts) -> Parsed {
        let add = |sum: Option<u32>, more: u32| Some(sum.unwrap_or(0).saturating_add(more));
        let index = complete.uint32(self.fields.complete_index)?;
        facts.tell(prompt_usage(complete, 3, 5)?);
        if self.fields.complete_is_always_total || !self.stream {
            let tokens = complete.stated(4)?.unwrap_or(complete.count(1));
            facts.tell(Fact::SequenceTokens { index, tokens });
            self.sums.output_tokens = add(self.sums.output_tokens, tokens);
        }
        if let Some(Some(tokens)) = self.fields.reasoning.map(|f| complete.stated(f)).transpose()? {
            self.sums.reasoning_tokens = add(self.sums.reasoning_tokens, tokens);
        }
        self.completed = self.completed.saturating_add(1);
        if self.completed >= self.sequences {
            facts.tell(Fact::Usage(self.sums));
        }
        facts.tell(Fact::finished(index, complete.str(2)?));
        Ok(())
    }
}

/// The error's second field is an HTTP status, as text.
fn failure(error: Message) -> Fact<'static> {
    let status = error.str(2).ok().and_then(|status| status.parse().ok());
    Fact::Failed(status.map_or(Fault::Server, Fault::of_code))
}

/// Every message of every sequence repeats these, so they replace and never add up.
fn prompt_usage(message: Message, input: u64, cached: u64) -> Result<Fact<'static>, Unmeasured> {
    let cached_tokens = message.stated(cached)?;
    Ok(Fact::Usage(Usage { cached_tokens, ..Usage::of(message.stated(input)?, None) }))
}

impl Decoder for Generate {
    fn request(&mut self, request: Request) -> Asks {
        let request = request.message()?;
        self.stream = request.uint(self.fields.stream)? != 0;
        self.sequences = request.message(4)?.uint32(self.fields.n)?.max(1);
        let text = self.fields.text.map(|field| request.bytes(field)).transpose()?;
        Ok(vec![Ask {
            id: request.name(1)?,
            stream: self.stream,
            sequences: self.sequences,
            max_tokens: request.message(4)?.stated(8)?,
            input_ids: Some(request.message(2)?.count(2)).filter(|count| *count > 0),
            prompt: text.and_then(Prompt::of_text),
            bytes: request.size(),
            ..Ask::default()
        }])
    }

    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed {
        let response = Message::new(event)?;
        match (response.optional(self.fields.chunk)?, response.optional(self.fields.complete)?) {
            (Some(chunk), None) => {
                let index = chunk.uint32(self.fields.chunk_index)?;
                facts.tell(prompt_usage(chunk, 2, 4)?);
                facts.tell(Fact::Output {
                    index,
                    content: Content::Ids,
                    tokens: Tokens::New(chunk.count(1)),
                });
            }
            (None, Some(complete)) => self.complete(complete, facts)?,
            (None, None) => {
                let error = self.fields.error.map(|field| response.optional(field)).transpose()?;
                facts.tell(error.flatten().map_or(Fact::Foreign, failure));
            }
            // The two are alternatives, so this is a revision that numbers its fields otherwise.
            (Some(_), Some(_)) => return Err(Unmeasured::UnsupportedFormat),
        }
        Ok(())
    }
}
