//! What a dialect is made of, and how it describes a request.

use super::json::{self, Document, Raw, members};
use super::operation::Operation;
use super::prompt::Prompt;
use super::protobuf;
use super::vocabulary::{Fact, Facts};
use crate::framing::{Digest, Form, JsonValue, Keep, Parsed};
use record::Unmeasured;

#[derive(Debug)]
pub struct Dialect {
    /// The `protocol` label.
    pub name: &'static str,
    pub operation: Operation,
    pub format: RequestFormat,
    pub scope: Scope,
    /// Makes the decoder for one exchange, given its path.
    pub decoder: fn(&str) -> Box<dyn Decoder>,
}

impl Dialect {
    /// A gRPC method that completes text, with one request or one batch in each call.
    pub(super) const fn grpc(name: &'static str, decoder: fn(&str) -> Box<dyn Decoder>) -> Self {
        let operation = Operation::TextCompletion;
        Self { name, operation, format: RequestFormat::Grpc, scope: Scope::Exchange, decoder }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum RequestFormat {
    /// A JSON request. Says which members are settings to keep, and which are the prompt.
    Json(fn(&[u8]) -> Keep),
    /// A multipart form, of which these fields are kept.
    Form(&'static [&'static str]),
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

pub trait Decoder: Send {
    /// The generations that this asks for. An empty list means that it is other traffic.
    fn request(&mut self, request: Request) -> Asks;

    /// Reads the headers of a successful reply.
    fn headers(&mut self, _headers: &http::HeaderMap, _facts: &mut dyn Facts) {}

    /// Whether a reply that calls itself neither JSON nor a stream of events is plain bytes.
    fn is_opaque(&self, _media_type: &[u8]) -> bool {
        false
    }

    /// Reads part of a reply of plain bytes, which ends with its body.
    fn opaque(&mut self, _bytes: &[u8], _facts: &mut dyn Facts) {}

    /// An event is about to come. See `base::prefetch`.
    fn prefetch(&self) {}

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

/// A whole request body or message.
pub enum Request<'a> {
    Json(JsonValue<'a>),
    Form(&'a Form),
    Grpc(&'a [u8]),
}

impl<'a> Request<'a> {
    pub(super) fn json(self) -> Result<JsonValue<'a>, Unmeasured> {
        match self {
            Self::Json(value) => Ok(value),
            _ => Err(Unmeasured::UnsupportedFormat),
        }
    }

    pub(super) fn form(self) -> Result<&'a Form, Unmeasured> {
        match self {
            Self::Form(form) => Ok(form),
            _ => Err(Unmeasured::UnsupportedFormat),
        }
    }

    pub(super) fn message(self) -> Result<protobuf::Message<'a>, Unmeasured> {
        match self {
            Self::Grpc(bytes) => protobuf::Message::new(bytes),
            _ => Err(Unmeasured::UnsupportedFormat),
        }
    }
}

pub type Asks = Result<Vec<Ask>, Unmeasured>;

/// One generation that a client asked for.
#[derive(Debug)]
pub struct Ask {
    /// Tells apart the requests of one exchange. Empty where there is only one.
    pub key: Box<[u8]>,
    /// The id that the client gave it.
    pub id: Option<String>,
    pub model: Option<String>,
    pub stream: bool,
    /// The reply may be framed as a stream and still hold the whole answer in one event.
    pub always_framed_as_stream: bool,
    pub sequences: u32,
    /// The most tokens that a sequence may have.
    pub max_tokens: Option<u32>,
    /// The server also generates, and bills, candidates that it does not return.
    pub hidden_candidates: bool,
    /// The bytes of its longest stop string. A server holds back what might begin one.
    pub longest_stop: u32,
    /// The length of a prompt that was given as token ids.
    pub input_ids: Option<u32>,
    pub prompt: Option<Prompt>,
    pub digest: Option<Digest>,
    /// The size of the body or message that asked.
    pub bytes: usize,
    pub repeats: Repeats,
    /// False where the server may finish without saying so.
    pub end_is_marked: bool,
    /// Set where the body shows that the request is another dialect's than the route's.
    pub dialect: Option<&'static Dialect>,
    pub unmeasured: Option<Unmeasured>,
}

impl Default for Ask {
    fn default() -> Self {
        Self {
            key: Box::default(),
            id: None,
            model: None,
            stream: false,
            always_framed_as_stream: false,
            sequences: 1,
            max_tokens: None,
            hidden_candidates: false,
            longest_stop: 0,
            input_ids: None,
            prompt: None,
            digest: None,
            bytes: 0,
            repeats: Repeats::Nothing,
            end_is_marked: true,
            dialect: None,
            unmeasured: None,
        }
    }
}

/// What part of the output starts with the prompt, and so cannot be counted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Repeats {
    #[default]
    Nothing,
    Text,
    TextAndTokens,
}

members! {
    /// The request settings that most dialects share.
    struct Common<'a> {
        model: Raw<'a>,
        stream: Raw<'a>,
        stop: Raw<'a>,
        stop_sequences: Raw<'a>,
        options: Raw<'a>,
        parameters: Raw<'a>,
        sampling_params: Raw<'a>,
    }
}

impl Ask {
    /// The ask that a JSON request's `model`, `stream`, stop strings and prompt amount to.
    pub(super) fn plain(
        request: &mut JsonValue,
        streams_by_default: bool,
    ) -> Result<Self, Unmeasured> {
        let settings = Document::read(request.kept);
        let common: Common = settings.parse()?;
        let options: Common = common.options.object().unwrap_or_default();
        let stops = [common.stop, common.stop_sequences, options.stop].map(Raw::items).concat();
        let longest_stop = stops.iter().filter_map(|stop| Some(stop.text()?.bytes().len())).max();
        let is_token_ids = request.shape.strings == 0 && request.shape.numbers > 0;
        Ok(Self {
            model: common.model.string(),
            stream: common.stream.flag().unwrap_or(streams_by_default),
            max_tokens: [
                settings.root(),
                common.options,
                common.parameters,
                common.sampling_params,
            ]
            .into_iter()
            .find_map(output_limit),
            longest_stop: longest_stop.unwrap_or(0).try_into().unwrap_or(u32::MAX),
            input_ids: is_token_ids.then_some(request.shape.numbers),
            prompt: request.aside.take().filter(|_| !is_token_ids).map(Prompt::Json),
            digest: request.digest.take().filter(|_| !is_token_ids),
            bytes: request.length,
            ..Self::default()
        })
    }
}

/// What the dialects call their limit on output.
const OUTPUT_LIMITS: [&str; 6] = [
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
];

pub fn is_output_limit(name: &[u8]) -> bool {
    OUTPUT_LIMITS.iter().any(|limit| limit.as_bytes() == name)
}

fn output_limit(settings: Raw) -> Option<u32> {
    let members: json::Members = settings.object()?;
    OUTPUT_LIMITS.iter().find_map(|name| members.get(name).count())
}

/// Leaves out the bulky members of a JSON reply, which no dialect reads.
pub fn reply_member(name: &[u8]) -> Keep {
    match name {
        b"data" | b"embedding" | b"embeddings" | b"context" | b"prompt" => Keep::Nothing,
        b"results" | b"scores" | b"segments" | b"words" => Keep::Nothing,
        _ => Keep::All,
    }
}

/// The segment that follows `name`, where a path names the model.
pub fn segment_after(path: &str, name: &str) -> Option<String> {
    path.split('/').skip_while(|segment| *segment != name).nth(1).map(str::to_owned)
}
