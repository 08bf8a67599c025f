//! What is kept of a request's head.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, request};

use record::clip;

/// Those of Claude Code, Codex, OpenCode, vLLM, Dynamo and SMG.
static SESSION_HEADERS: [HeaderName; 7] = [
    HeaderName::from_static("x-claude-code-session-id"),
    HeaderName::from_static("session-id"),
    HeaderName::from_static("session_id"),
    HeaderName::from_static("x-session-affinity"),
    HeaderName::from_static("x-session-id"),
    HeaderName::from_static("x-dynamo-session-id"),
    HeaderName::from_static("x-smg-routing-key"),
];

/// The little that we keep of a request's head. No query string and no credential is among it.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub path: String,
    pub request_id: Option<String>,
    /// The client's own id for its conversation.
    pub session: Option<String>,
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
            session: SESSION_HEADERS.iter().find_map(text).filter(|id| !id.is_empty()),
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
