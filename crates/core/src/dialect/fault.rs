//! Whose fault a failure is, from a status, an error's code or the words in its name.
//!
//! Vendors keep inventing names, but they build them from few words.

use super::json::{Document, Raw, members};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The request was at fault.
    Client,
    /// The server had no room for it.
    Load,
    Server,
}

const LOAD_WORDS: &[&str] =
    &["overload", "ratelimit", "toomanyrequests", "capacity", "quota", "exhausted", "throttl"];

const CLIENT_WORDS: &[&str] = &[
    "invalid",
    "badrequest",
    "validation",
    "notfound",
    "unprocessable",
    "authentication",
    "unauthorized",
    "permission",
    "forbidden",
    "unsupported",
    "toolarge",
    "toolong",
    "context",
    "billing",
];

const FAILURE_WORDS: &[&str] = &[
    "error",
    "fail",
    "abort",
    "cancel",
    "interrupt",
    "insufficient",
    "timeout",
    "timedout",
    "unavailable",
    "shutdown",
];

/// Triton's errors have no code. These are the sentences with which its core refuses a request.
const TRITON_REFUSALS: &[(&str, Fault)] = &[
    ("Request for unknown model", Fault::Client),
    ("unexpected inference input", Fault::Client),
    ("unexpected inference output", Fault::Client),
    ("unexpected shape for input", Fault::Client),
    ("inputs but got", Fault::Client),
    ("input byte size mismatch", Fault::Client),
    ("data-type is", Fault::Client),
    ("batch-size must be", Fault::Client),
    ("Exceeds maximum queue size", Fault::Load),
];

members! {
    /// An event that reports an error, or the error inside it.
    struct Error<'a> {
        error: Raw<'a>,
        code: Raw<'a>,
        status: Raw<'a>,
        status_code: Raw<'a>,
        http_status_code: Raw<'a>,
        r#type: Raw<'a>,
        error_type: Raw<'a>,
        err_type: Raw<'a>,
    }
}

impl Fault {
    /// `None` if the status is no failure.
    pub fn of_http_status(status: u32) -> Option<Self> {
        match status {
            429 | 529 => Some(Self::Load),
            // TGI answers 424 when its own model shard fails.
            424 | 500..600 => Some(Self::Server),
            300..500 => Some(Self::Client),
            _ => None,
        }
    }

    pub fn of_grpc_status(status: u32) -> Option<Self> {
        match status {
            0 => None,
            3 | 5 | 6 | 7 | 9 | 11 | 12 | 16 => Some(Self::Client),
            8 => Some(Self::Load),
            _ => Some(Self::Server),
        }
    }

    /// Reads a JSON object that is an error, or has one as its member `error`.
    pub fn of_error_event(event: &[u8]) -> Self {
        Self::of_error(Document::read(event).root())
    }

    pub(super) fn of_error(event: Raw) -> Self {
        let outer: Error = event.object().unwrap_or_default();
        let inner: Error = outer.error.object().unwrap_or_default();
        let labels = [inner.labels(), outer.labels()];
        let labels = || labels.as_flattened().iter();
        let by_status = labels().find_map(|label| Self::of_http_status(label.count()?));
        let is_named = |words| labels().any(|label| mentions(label.word().unwrap_or(""), words));
        match by_status {
            _ if is_named(LOAD_WORDS) => Self::Load,
            Some(fault) => fault,
            None if is_named(CLIENT_WORDS) => Self::Client,
            None => Self::Server,
        }
    }

    /// For an error that has nothing but a number, which may be no HTTP status.
    pub(super) fn of_code(code: u32) -> Self {
        Self::of_http_status(code).unwrap_or(Self::Server)
    }

    pub(super) fn of_triton_message(message: &str) -> Self {
        let refusal = TRITON_REFUSALS.iter().find(|(words, _)| message.contains(words));
        refusal.map_or(Self::Server, |(_, fault)| *fault)
    }
}

impl<'a> Error<'a> {
    fn labels(&self) -> [Raw<'a>; 7] {
        let Self { code, status, status_code, http_status_code, r#type, error_type, .. } = *self;
        [code, status, status_code, http_status_code, r#type, error_type, self.err_type]
    }
}

/// Whether a finish reason says that the server gave up.
pub fn is_failure(reason: &str) -> bool {
    mentions(reason, FAILURE_WORDS) || mentions(reason, LOAD_WORDS)
}

/// Whether a name holds one of these words, in any case and however its own are joined.
pub fn mentions(name: &str, words: &[&str]) -> bool {
    const LONGEST_NAME: usize = 64;
    let letters = name.chars().filter(char::is_ascii_alphanumeric).take(LONGEST_NAME);
    let name: String = letters.map(|letter| letter.to_ascii_lowercase()).collect();
    words.iter().any(|word| name.contains(word))
}
