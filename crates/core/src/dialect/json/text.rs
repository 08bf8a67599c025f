//! Generated text, which stays as it was sent until a tokenizer wants it.

use std::borrow::Cow;

use serde::Deserialize;

/// Text as it was on the wire. It is unescaped only if someone wants it.
#[derive(Clone, Copy, Debug)]
pub enum Text<'a> {
    Plain(&'a [u8]),
    /// A JSON string, with its quotes.
    Json(&'a str),
}

impl<'a> Text<'a> {
    pub fn bytes(self) -> Cow<'a, [u8]> {
        match self {
            Self::Plain(bytes) => bytes.into(),
            Self::Json(quoted) => unescape(quoted),
        }
    }

    /// Without quotes, and with any escapes left in.
    pub fn as_sent(self) -> &'a [u8] {
        match self {
            Self::Plain(bytes) => bytes,
            Self::Json(quoted) => match quoted.as_bytes() {
                [b'"', inner @ .., b'"'] => inner,
                other => other,
            },
        }
    }

    pub fn is_empty(self) -> bool {
        self.as_sent().is_empty()
    }
}

/// Unescapes to bytes, because half of a surrogate pair is no reason to lose the rest.
fn unescape(quoted: &str) -> Cow<'_, [u8]> {
    #[derive(Default, Deserialize)]
    struct Bytes<'a>(#[serde(borrow)] Cow<'a, [u8]>);

    serde_json::from_str::<Bytes>(quoted).unwrap_or_default().0
}
