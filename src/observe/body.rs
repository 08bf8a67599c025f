//! Chooses a body's decompression and framing from its headers.

use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};

use super::Settings;
use crate::dialect::{Decoder, Dialect, Fact, Facts, Request, Wire, reply_member};
use crate::framing::{Encoding, GrpcMessages, Inflater, JsonLimits, JsonValues, Parsed};
use crate::framing::{SseEvent, SseEvents};
use crate::unmeasured::Unmeasured;

/// A request's settings are parsed in one go, so they get far less room than its prompt.
const SETTINGS_BYTES: usize = 256 * 1024;
/// Without a tokenizer, a prompt is set aside only in case the reply echoes it.
const ECHO_BYTES: usize = 64 * 1024;

fn media_type(headers: &HeaderMap) -> Vec<u8> {
    let value = headers.get(CONTENT_TYPE).map_or(&b""[..], |value| value.as_bytes());
    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii().to_ascii_lowercase()
}

/// gRPC-Web shares the prefix, but is another protocol.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    matches!(media_type(headers).strip_prefix(b"application/grpc"), Some([] | [b'+', ..]))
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

/// Passes a body on as plain bytes.
struct Plain(Option<Inflater>);

impl Plain {
    fn new(headers: &HeaderMap, settings: &Settings) -> Result<Self, Unmeasured> {
        let limit = settings.limits.decompressed.bytes();
        Inflater::new(encoding(headers, CONTENT_ENCODING.as_str()), limit).map(Self)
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
        let framing = match dialect.wire {
            Wire::Grpc => RequestFraming::Grpc(grpc_messages(headers, value, settings)?),
            Wire::Json(members) => {
                let aside = if settings.wants_prompts { value } else { ECHO_BYTES };
                let depth = settings.limits.nesting;
                let limits = JsonLimits { value, kept: SETTINGS_BYTES, aside, depth };
                RequestFraming::Json(JsonValues::new(members, limits, &settings.budget))
            }
        };
        Ok(Self { plain: Plain::new(headers, settings)?, framing })
    }

    pub fn push(&mut self, bytes: &[u8], mut emit: impl FnMut(Request) -> Parsed) -> Parsed {
        self.plain.push(bytes, |bytes| match &mut self.framing {
            RequestFraming::Json(values) => values.push(bytes, |value| emit(Request::Json(value))),
            RequestFraming::Grpc(messages) => messages.push(bytes, |one| emit(Request::Grpc(one?))),
        })
    }
}

pub struct ReplyBody {
    plain: Plain,
    framing: ReplyFraming,
}

enum ReplyFraming {
    Sse(SseEvents),
    JsonLines(JsonValues),
    Json { values: JsonValues, is_complete: bool },
    Grpc(GrpcMessages),
}

impl ReplyBody {
    pub fn new(
        dialect: &Dialect,
        headers: &HeaderMap,
        settings: &Settings,
    ) -> Result<Self, Unmeasured> {
        let event = settings.limits.event.bytes();
        // What is skipped is not buffered, so a reply full of embeddings may be of any size.
        let limits =
            JsonLimits { value: usize::MAX, kept: event, aside: 0, depth: settings.limits.nesting };
        let values = || JsonValues::new(reply_member, limits, &settings.budget);
        let framing = match (&dialect.wire, &*media_type(headers)) {
            (Wire::Grpc, _) => ReplyFraming::Grpc(grpc_messages(headers, event, settings)?),
            (_, b"text/event-stream") => ReplyFraming::Sse(SseEvents::new(event, &settings.budget)),
            (_, b"application/x-ndjson" | b"application/ndjson" | b"application/jsonl") => {
                ReplyFraming::JsonLines(values())
            }
            (_, media) if media == b"application/json" || media.ends_with(b"+json") => {
                ReplyFraming::Json { values: values(), is_complete: false }
            }
            _ => return Err(Unmeasured::UnsupportedFormat),
        };
        Ok(Self { plain: Plain::new(headers, settings)?, framing })
    }

    /// gRPC frames both kinds of reply alike.
    pub fn is_stream(&self) -> Option<bool> {
        match self.framing {
            ReplyFraming::Sse(_) | ReplyFraming::JsonLines(_) => Some(true),
            ReplyFraming::Json { .. } => Some(false),
            ReplyFraming::Grpc(_) => None,
        }
    }

    pub fn push(
        &mut self,
        bytes: &[u8],
        decoder: &mut dyn Decoder,
        facts: &mut dyn Facts,
    ) -> Parsed {
        self.plain.push(bytes, |bytes| match &mut self.framing {
            ReplyFraming::Sse(events) => events.push(bytes, |event| {
                match event {
                    // An event with no data is a keep-alive.
                    SseEvent::Data(b"") => {}
                    SseEvent::Data(data) => read(Ok(data), decoder, facts)?,
                    SseEvent::Junk => facts.tell(Fact::Foreign),
                    SseEvent::Error => {
                        decoder.end(false, facts);
                        facts.tell(Fact::Failed);
                    }
                }
                Ok(())
            }),
            ReplyFraming::JsonLines(values) => {
                values.push(bytes, |line| read(Ok(line.kept), decoder, facts))
            }
            ReplyFraming::Json { values, is_complete } => values.push(bytes, |value| {
                *is_complete = true;
                decoder.whole(value.kept, facts)
            }),
            ReplyFraming::Grpc(messages) => messages.push(bytes, |one| read(one, decoder, facts)),
        })
    }

    /// The body ended in good order.
    pub fn end(&mut self, facts: &mut dyn Facts) -> Parsed {
        match &mut self.framing {
            ReplyFraming::Sse(events) if events.is_junk() => facts.tell(Fact::Foreign),
            ReplyFraming::Json { is_complete: false, .. } => {
                return Err(Unmeasured::MalformedReply);
            }
            _ => {}
        }
        Ok(())
    }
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
