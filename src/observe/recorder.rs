//! Where an observer's findings go: to the exporter, or to the load generator.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderMap, HeaderName, request};

use crate::base::clock::{Arrival, Stamp};
use crate::dialect::{Dialect, Prompt};
use crate::meter::{ChunkSamples, Measurement};
use crate::record::{Outcome, clip};

pub trait Recorder: Send + Sync {
    /// A request has started. Its tracker gets exactly one `close` or `dismiss`.
    fn open(&self, origin: &Origin, description: &Description, start: Stamp) -> Box<dyn Tracker>;

    /// An exchange that held no generation has ended.
    fn other_traffic(&self, _outcome: Outcome) {}

    /// Likewise, and it was a POST.
    fn other_post(&self, _path: &str, _outcome: Outcome) {}

    /// The reply to a POST on a route that has no dialect is a stream of events.
    fn unknown_stream(&self, _path: &str) {}

    /// A request's head was handed to a connection to the upstream, this long after it arrived.
    fn request_forwarded(&self, _delay: Duration) {}

    /// Pieces of a reply were handed to the client's connection, this long after they arrived.
    fn forwarded(&self, _delay: Duration, _pieces: u64) {}
}

pub trait Tracker: Send {
    /// Called whenever more is known.
    fn describe(&mut self, description: &Description);

    /// The whole request has been read and described.
    fn asked(&mut self, _description: &Description, _at: Stamp) {}

    /// The protocol has given the request an id.
    fn name(&mut self, _id: &str) {}

    /// Returns whether a tokenizer wants the output's text.
    fn count_tokens(&mut self, prompt: Option<Prompt>) -> bool;

    fn chunk(&mut self, samples: ChunkSamples, at: Arrival);

    /// From now on, silence on this request is no sign of a stall.
    fn excuse_silence(&mut self) {}

    fn close(self: Box<Self>, measurement: Measurement);

    /// It turned out to be no generation. Whoever needed one takes that for a refusal.
    fn dismiss(self: Box<Self>, measurement: Measurement) {
        self.close(measurement);
    }
}

pub struct Description {
    pub dialect: &'static Dialect,
    pub model: Option<String>,
    pub stream: bool,
    pub request_bytes: usize,
    pub max_tokens: Option<u32>,
}

/// The little that we keep of a request's head. No query string and no credential is among it.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub path: String,
    pub request_id: Option<String>,
    pub parent: Option<Box<TraceParent>>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct TraceParent {
    pub trace_id: u128,
    pub span_id: u64,
    pub flags: u8,
    pub state: String,
}

impl Origin {
    /// Only a trace that is sampled has a span for an exemplar to lead to.
    pub fn sampled_trace_id(&self) -> Option<u128> {
        self.parent.as_ref().filter(|parent| parent.flags & 1 != 0).map(|parent| parent.trace_id)
    }

    pub fn new(head: &request::Parts, label_headers: &[(String, HeaderName)]) -> Self {
        let text = |name: &HeaderName| {
            Some(clip(&String::from_utf8_lossy(head.headers.get(name)?.as_bytes())))
        };
        let label = |(label, header): &(String, HeaderName)| Some((label.clone(), text(header)?));
        Self {
            path: clip(head.uri.path()),
            request_id: text(&HeaderName::from_static("x-request-id")),
            parent: trace_parent(&head.headers).map(Box::new),
            labels: label_headers.iter().filter_map(label).collect(),
        }
    }
}

/// Reads a W3C `traceparent`: version, trace id, parent id and flags, in hexadecimal.
fn trace_parent(headers: &HeaderMap) -> Option<TraceParent> {
    let mut parts = headers.get("traceparent")?.to_str().ok()?.trim().split('-');
    let [version, trace, parent, flags] = [2, 32, 16, 2].map(|digits| {
        parts
            .next()
            .filter(|part| part.len() == digits && part.bytes().all(|b| b.is_ascii_hexdigit()))
    });
    version.filter(|version| *version != "ff")?;
    let state = headers.get("tracestate").and_then(|state| state.to_str().ok());
    Some(TraceParent {
        trace_id: u128::from_str_radix(trace?, 16).ok().filter(|id| *id != 0)?,
        span_id: u64::from_str_radix(parent?, 16).ok().filter(|id| *id != 0)?,
        flags: u8::from_str_radix(flags?, 16).ok()?,
        // The most that the standard asks anyone to pass on.
        state: state.filter(|state| state.len() <= 512).unwrap_or_default().into(),
    })
}
