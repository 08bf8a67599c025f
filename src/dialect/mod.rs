//! One file per API, each saying in one shared vocabulary what a request asks for and what an
//! event holds. Dialects know nothing of time or metrics.

mod anthropic;
mod json;
mod llamacpp;
mod ollama;
mod opea;
mod openai;
mod ppl;
mod prompt;
mod protobuf;
mod responses;
mod routes;
mod sglang;
mod smg;
mod tgi;
mod tgis;
mod triton;
mod vocabulary;

pub use prompt::Prompt;
pub use routes::{Routes, by_name, names};
pub use vocabulary::{Ask, Fact, Facts, Kind, Repeats, Text, Tokens, Usage};

use crate::framing::{JsonValue, Keep, Parsed};
use crate::unmeasured::Unmeasured;

#[derive(Debug)]
pub struct Dialect {
    /// The `protocol` label.
    pub name: &'static str,
    /// OpenTelemetry's `gen_ai.operation.name`.
    pub operation: &'static str,
    pub wire: Wire,
    pub scope: Scope,
    /// Makes the decoder for one exchange, given its path.
    pub decoder: fn(&str) -> Box<dyn Decoder>,
}

#[derive(Clone, Copy, Debug)]
pub enum Wire {
    /// A JSON request. Says which members are settings to keep, and which are the prompt.
    Json(fn(&[u8]) -> Keep),
    Grpc,
}

/// How exchanges relate to requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// The exchange is one request or one batch, from its head on.
    Exchange,
    /// The route also carries other traffic, so the body decides whether it is a request.
    Body,
    /// Each message on a two-way stream may be a request, and starts at its own arrival.
    Message,
}

/// A whole request body or message.
pub enum Request<'a> {
    Json(JsonValue<'a>),
    Grpc(&'a [u8]),
}

/// No more requests or prompts than this are read from one message, whatever the settings.
pub const LARGEST_BATCH: usize = 65_536;

pub type Asks = Result<Vec<Ask>, Unmeasured>;

pub trait Decoder {
    /// The generations that this asks for. None means that it is other traffic.
    fn request(&mut self, request: Request) -> Asks;

    /// Reads the headers of a successful reply.
    fn headers(&mut self, _headers: &http::HeaderMap, _facts: &mut dyn Facts) {}

    /// Reads one event of a streamed reply.
    fn event(&mut self, event: &[u8], facts: &mut dyn Facts) -> Parsed;

    /// Reads a reply that came as one JSON document.
    fn whole(&mut self, body: &[u8], facts: &mut dyn Facts) -> Parsed {
        self.event(body, facts)?;
        facts.tell(Fact::End);
        Ok(())
    }

    /// States what was held back until the reply's end. `complete` is false after a break.
    fn end(&mut self, _complete: bool, _facts: &mut dyn Facts) {}
}

/// Leaves out the bulky members of a JSON reply, which no dialect reads.
pub fn reply_member(name: &[u8]) -> Keep {
    match name {
        b"data" | b"embedding" | b"embeddings" | b"context" | b"prompt" => Keep::Nothing,
        _ => Keep::All,
    }
}

impl<'a> Request<'a> {
    fn json(self) -> Result<JsonValue<'a>, Unmeasured> {
        match self {
            Self::Json(value) => Ok(value),
            Self::Grpc(_) => Err(Unmeasured::UnsupportedFormat),
        }
    }

    fn message(self) -> Result<protobuf::Message<'a>, Unmeasured> {
        match self {
            Self::Grpc(bytes) => protobuf::Message::new(bytes),
            Self::Json(_) => Err(Unmeasured::UnsupportedFormat),
        }
    }
}
