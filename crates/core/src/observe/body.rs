//! Chooses a body's decompression and framing from its headers and its first bytes.

use std::sync::Arc;

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::settings::Settings;
use crate::dialect::{
    Decoder, Dialect, Fact, Facts, Fault, Prompt, Request, RequestFormat, reply_member,
};
use crate::framing::{BOM, SseEvent, SseEvents};
use crate::framing::{
    Encoding, FormFields, GrpcMessages, Inflater, JsonLimits, JsonValues, Parsed,
};
use base::media::media_type;
use record::Unmeasured;

/// A request's settings are parsed in one go, so they get far less room than its prompt.
const SETTINGS_BYTES: usize = 256 * 1024;
/// Without a tokenizer, a prompt is set aside only in case the reply echoes it.
const ECHO_BYTES: usize = 64 * 1024;
/// What a compressed byte is taken to expand to. Text comes to a tenth of that.
const INFLATION: usize = 128;

pub fn is_event_stream(headers: &HeaderMap) -> bool {
    let media = media_type(headers);
    media == b"text/event-stream" || is_json_lines(&media)
}

fn is_json_lines(media: &[u8]) -> bool {
    [&b"ndjson"[..], b"jsonl", b"jsonlines"].iter().any(|name| media.ends_with(name))
}

fn encoding(headers: &HeaderMap, name: &str) -> Encoding {
    let mut values = headers.get_all(name).iter();
    match (values.next(), values.next()) {
        (None, _) => Encoding::Identity,
        (Some(only), None) => Encoding::named(only.as_bytes()),
        _ => Encoding::Other,
    }
}

fn grpc_messages(
    headers: &HeaderMap,
    limit: usize,
    settings: &Settings,
) -> Result<GrpcMessages, Unmeasured> {
    if !matches!(&*media_type(headers), b"application/grpc" | b"application/grpc+proto") {
        return Err(Unmeasured::UnsupportedFormat);
    }
    Ok(GrpcMessages::new(encoding(headers, "grpc-encoding"), limit, &settings.budget))
}

fn grpc_weight(messages: &GrpcMessages, more: usize) -> usize {
    messages.pending() + if messages.may_be_compressed() { more * INFLATION } else { more }
}

/// Passes a body on as plain bytes.
struct Plain(Option<Box<Inflater>>);

impl Plain {
    fn new(headers: &HeaderMap, settings: &Settings) -> Result<Self, Unmeasured> {
        let limit = settings.limits.decompressed.bytes();
        Inflater::new(encoding(headers, CONTENT_ENCODING.as_str()), limit, &settings.budget)
            .map(Self)
    }

    fn expanded(&self, bytes: usize) -> usize {
        if self.0.is_some() { bytes * INFLATION } else { bytes }
    }

    fn push(&mut self, bytes: &[u8], mut emit: impl FnMut(&[u8]) -> Parsed) -> Parsed {
        match &mut self.0 {
            Some(inflater) => inflater.push(bytes, emit),
            None => emit(bytes),
        }
    }
}

pub struct RequestBody {
    plain: Plain,
    framing: RequestFraming,
}

enum RequestFraming {
    Json(JsonValues),
    Form(Box<FormFields>),
    Grpc(GrpcMessages),
}

impl RequestBody {
    /// A JSON request's content type is not checked: `curl -d` sends the wrong one.
    pub fn new(
        dialect: &Dialect,
        headers: &HeaderMap,
        settings: &Settings,
    ) -> Result<Self, Unmeasured> {
        let value = settings.limits.request_body.bytes();
        let framing = match dialect.format {
            RequestFormat::Grpc => RequestFraming::Grpc(grpc_messages(headers, value, settings)?),
            RequestFormat::Form(wanted) => {
                let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
                RequestFraming::Form(FormFields::new(content_type.unwrap_or(""), wanted)?.into())
            }
            RequestFormat::Json(members) => {
                let aside = if settings.tokenized.covers_any() { value } else { ECHO_BYTES };
                let depth = settings.limits.nesting;
                let limits = JsonLimits { value, kept: SETTINGS_BYTES, aside, depth };
                RequestFraming::Json(
                    JsonValues::new(members, limits, &settings.budget)
                        .setting_aside_only(Prompt::reads_member)
                        .digesting(settings.explains),
                )
            }
        };
        Ok(Self { plain: Plain::new(headers, settings)?, framing })
    }

    /// About how many bytes may have to be parsed in one go, if this many more came.
    pub fn weight(&self, more: usize) -> usize {
        let more = self.plain.expanded(more);
        match &self.framing {
            RequestFraming::Json(values) => values.pending() + more,
            // A search for the boundary is far quicker than parsing.
            RequestFraming::Form(_) => more / 16,
            RequestFraming::Grpc(messages) => grpc_weight(messages, more),
        }
    }

    /// Emits each request, or the reason why one is skipped where later ones can still be read.
    pub fn push(
        &mut self,
        bytes: &[u8],
        mut emit: impl FnMut(Result<Request, Unmeasured>) -> Parsed,
    ) -> Parsed {
        self.plain.push(bytes, |bytes| match &mut self.framing {
            RequestFraming::Json(values) => {
                values.push(bytes, |value| emit(Ok(Request::Json(value))))
            }
            RequestFraming::Form(fields) => {
                fields.push(bytes, |form| emit(Ok(Request::Form(form))))
            }
            RequestFraming::Grpc(messages) => {
                messages.push(bytes, |one| emit(one.map(Request::Grpc)))
            }
        })
    }
}

pub struct ReplyBody {
    plain: Plain,
    framing: ReplyFraming,
}

enum ReplyFraming {
    /// Servers and gateways mislabel their streams, so the first byte decides.
    Undecided {
        label: Label,
        settings: Arc<Settings>,
    },
    Sse(SseEvents),
    JsonLines(Box<JsonValues>),
    Json {
        values: Box<JsonValues>,
        is_complete: bool,
    },
    Grpc(GrpcMessages),
    /// Audio, subtitles or tensors, which have no events.
    Opaque,
}

/// What a reply's content type calls it.
#[derive(Clone, Copy, PartialEq)]
enum Label {
    Sse,
    JsonLines,
    Json,
    Other,
}

impl ReplyBody {
    pub fn new(
        dialect: &Dialect,
        decoder: &dyn Decoder,
        headers: &HeaderMap,
        settings: &Arc<Settings>,
    ) -> Result<Self, Unmeasured> {
        let label = match &*media_type(headers) {
            b"text/event-stream" => Label::Sse,
            media if is_json_lines(media) => Label::JsonLines,
            media if media == b"application/json" || media.ends_with(b"+json") => Label::Json,
            _ => Label::Other,
        };
        let framing = match dialect.format {
            RequestFormat::Grpc => {
                ReplyFraming::Grpc(grpc_messages(headers, settings.limits.event.bytes(), settings)?)
            }
            _ if label == Label::Other && decoder.is_opaque(&media_type(headers)) => {
                ReplyFraming::Opaque
            }
            _ => ReplyFraming::Undecided { label, settings: Arc::clone(settings) },
        };
        Ok(Self { plain: Plain::new(headers, settings)?, framing })
    }

    /// About how many bytes may have to be parsed in one go, if this many more came.
    pub fn weight(&self, more: usize) -> usize {
        let more = self.plain.expanded(more);
        match &self.framing {
            ReplyFraming::Undecided { .. } => more,
            ReplyFraming::Opaque => more / 16,
            ReplyFraming::Sse(events) => events.pending() + more,
            ReplyFraming::JsonLines(values) | ReplyFraming::Json { values, .. } => {
                values.pending() + more
            }
            ReplyFraming::Grpc(messages) => grpc_weight(messages, more),
        }
    }

    pub fn push(
        &mut self,
        bytes: &[u8],
        decoder: &mut dyn Decoder,
        facts: &mut dyn Facts,
    ) -> Parsed {
        self.plain.push(bytes, |bytes| self.framing.push(bytes, decoder, facts))
    }

    pub fn is_opaque(&self) -> bool {
        matches!(self.framing, ReplyFraming::Opaque)
    }

    /// The body ended in good order.
    pub fn end(&mut self, decoder: &mut dyn Decoder, facts: &mut dyn Facts) -> Parsed {
        match &mut self.framing {
            ReplyFraming::Sse(events) if events.is_junk() => facts.tell(Fact::Foreign),
            ReplyFraming::Sse(events) => events.end(|event| {
                match event {
                    // What cannot be read here was cut short, which the outcome will say.
                    SseEvent::Data(data @ [_, ..]) => _ = decoder.event(data, facts),
                    SseEvent::Data(_) | SseEvent::Junk => {}
                    SseEvent::Error(data) => fail(data, decoder, facts),
                }
                Ok(())
            })?,
            ReplyFraming::Json { is_complete: false, .. } => {
                return Err(Unmeasured::MalformedReply);
            }
            ReplyFraming::Opaque => facts.tell(Fact::End),
            _ => {}
        }
        Ok(())
    }
}

impl ReplyFraming {
    fn starting_with(first: u8, label: Label, settings: &Settings) -> Result<Self, Unmeasured> {
        let event = settings.limits.event.bytes();
        // What is skipped is not buffered, so a reply full of embeddings may be of any size.
        let limits =
            JsonLimits { value: usize::MAX, kept: event, aside: 0, depth: settings.limits.nesting };
        let values = || Box::new(JsonValues::new(reply_member, limits, &settings.budget));
        match (first, label) {
            (b'{' | b'[', Label::JsonLines) => Ok(Self::JsonLines(values())),
            (b'{' | b'[', _) => Ok(Self::Json { values: values(), is_complete: false }),
            // `data`, `event`, `id`, `retry`, or a comment.
            (b'd' | b'e' | b'i' | b'r' | b':', _) | (_, Label::Sse) => {
                Ok(Self::Sse(SseEvents::new(event, &settings.budget)))
            }
            (_, Label::Other) => Err(Unmeasured::UnsupportedFormat),
            _ => Err(Unmeasured::MalformedReply),
        }
    }

    fn push(&mut self, bytes: &[u8], decoder: &mut dyn Decoder, facts: &mut dyn Facts) -> Parsed {
        match self {
            Self::Undecided { label, settings } => {
                let is_padding = |byte: &u8| byte.is_ascii_whitespace() || BOM.contains(byte);
                let Some(start) = bytes.iter().position(|byte| !is_padding(byte)) else {
                    return Ok(());
                };
                *self = Self::starting_with(bytes[start], *label, settings)?;
                facts.tell(Fact::IsStream(!matches!(self, Self::Json { .. })));
                self.push(&bytes[start..], decoder, facts)
            }
            Self::Sse(events) => events.push(bytes, |event| {
                match event {
                    // An event with no data is a keep-alive.
                    SseEvent::Data(b"") => {}
                    SseEvent::Data(data) => read(Ok(data), decoder, facts)?,
                    SseEvent::Junk => facts.tell(Fact::Foreign),
                    SseEvent::Error(data) => fail(data, decoder, facts),
                }
                Ok(())
            }),
            Self::JsonLines(values) => {
                let mut rest = bytes;
                // Nearly every value is a short line that arrives whole, and needs no skimming.
                while let Some((line, later)) = values.whole_line(rest)
                    && decoder.event(line, facts).is_ok()
                {
                    rest = later;
                }
                values.push(rest, |line| read(Ok(line.kept), decoder, facts))
            }
            Self::Json { values, is_complete } => values.push(bytes, |value| {
                *is_complete = true;
                decoder.whole(value.kept, facts)
            }),
            Self::Grpc(messages) => messages.push(bytes, |one| read(one, decoder, facts)),
            Self::Opaque => {
                if !bytes.is_empty() {
                    decoder.opaque(bytes, facts);
                }
                Ok(())
            }
        }
    }
}

fn fail(error: &[u8], decoder: &mut dyn Decoder, facts: &mut dyn Facts) {
    decoder.end(false, facts);
    facts.tell(Fact::Failed(Fault::of_error_event(error)));
}

/// Reading goes on after an event that cannot be read, because a later one may give the outcome.
fn read(
    event: Result<&[u8], Unmeasured>,
    decoder: &mut dyn Decoder,
    facts: &mut dyn Facts,
) -> Parsed {
    if let Err(reason) = event.and_then(|event| decoder.event(event, facts)) {
        facts.missed(reason);
    }
    Ok(())
}
