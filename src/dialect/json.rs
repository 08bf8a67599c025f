//! Lenient, borrowing access to JSON events. No tree is built.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::SmallVec;

use crate::config::Limits;
use crate::record::Unmeasured;

pub const LARGEST_BATCH: usize = Limits::LARGEST_BATCH;

/// Declares a struct of optional members that borrows from the JSON text.
macro_rules! members {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident<$lifetime:lifetime> { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Default, serde::Deserialize)]
        #[serde(default, bound(deserialize = "'de: 'a"))]
        $visibility struct $name<$lifetime> { $($fields)* }
    };
}

pub(super) use members;

/// Invalid UTF-8 is replaced, as clients replace it.
pub fn utf8(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

/// Parses an object. serde would also fill a struct from an array, by position.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Unmeasured> {
    if !json.trim_ascii_start().starts_with('{') {
        return Err(Unmeasured::MalformedReply);
    }
    serde_json::from_str(json).map_err(|_| Unmeasured::MalformedReply)
}

/// An array that is refused if it is longer than any batch, since each element takes far more
/// memory parsed than as text.
#[derive(Default)]
pub struct List<T>(pub SmallVec<[T; 1]>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(SmallVec::new()))
    }
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<Self, A::Error> {
        while self.0.len() < LARGEST_BATCH
            && let Some(element) = elements.next_element()?
        {
            self.0.push(element);
        }
        // serde_json itself refuses an array that was not read to its end.
        Ok(self)
    }
}

/// The members of an object that are not null, for objects whose names are not known beforehand.
#[derive(Default)]
pub struct Members<'a>(pub SmallVec<[(&'a str, Raw<'a>); 3]>);

impl<'a> Members<'a> {
    pub fn get(&self, wanted: &str) -> Raw<'a> {
        self.0.iter().find(|(name, _)| *name == wanted).map_or_else(Raw::default, |found| found.1)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Members<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while self.0.len() < LARGEST_BATCH
            && let Some((name, value)) = entries.next_entry::<&RawValue, Raw>()?
        {
            if let Some(name) = Raw(Some(name)).word().filter(|_| value.is_present()) {
                self.0.push((name, value));
            }
        }
        Ok(self)
    }
}

fn list<'a, T: Deserialize<'a>>(json: &'a str) -> Option<Vec<T>> {
    serde_json::from_str(json).ok().map(|List(elements)| elements.into_vec())
}

/// Parses an object, or an array of objects.
pub fn parse_each<'a, T: Deserialize<'a>>(json: &'a str) -> Result<Vec<T>, Unmeasured> {
    if json.trim_ascii_start().starts_with('[') {
        list(json).ok_or(Unmeasured::MalformedReply)
    } else {
        Ok(vec![parse(json)?])
    }
}

/// A value that is all of a text, unless it is null.
pub fn value(json: &str) -> Option<Raw<'_>> {
    serde_json::from_str(json).ok().filter(|value: &Raw| value.is_present())
}

pub fn is_done(event: &[u8]) -> bool {
    event.trim_ascii() == b"[DONE]"
}

/// A value of any type, left unparsed. Absent, null and ill-typed values all read as nothing.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Raw<'a>(#[serde(borrow)] Option<&'a RawValue>);

impl<'a> Raw<'a> {
    pub fn json(self) -> &'a str {
        self.0.map_or("", RawValue::get)
    }

    pub fn is_present(self) -> bool {
        self.0.is_some()
    }

    /// Present, and not `false` or empty.
    pub fn is_set(self) -> bool {
        let is_empty = |open, close| {
            let inner = self.json().strip_prefix(open).and_then(|rest| rest.strip_suffix(close));
            inner.is_some_and(|inner| inner.trim_ascii().is_empty())
        };
        !(matches!(self.json(), "" | "false" | "\"\"") || is_empty('{', '}') || is_empty('[', ']'))
    }

    pub fn flag(self) -> Option<bool> {
        self.json().parse().ok()
    }

    /// A whole number, also when it is written as `2.0` or `"2"`, as Python servers accept it.
    pub fn count(self) -> Option<u32> {
        let digits = self.word().unwrap_or(self.json());
        digits.strip_suffix(".0").unwrap_or(digits).parse().ok()
    }

    /// A non-empty string, with any escapes left in it. For names that we compare.
    pub fn word(self) -> Option<&'a str> {
        self.json().strip_prefix('"')?.strip_suffix('"').filter(|word| !word.is_empty())
    }

    pub fn text(self) -> Option<Text<'a>> {
        self.json().starts_with('"').then(|| Text::Json(self.json()))
    }

    pub fn string(self) -> Option<String> {
        Some(String::from_utf8_lossy(&self.text()?.bytes()).into_owned())
    }

    pub fn object<T: Deserialize<'a>>(self) -> Option<T> {
        parse(self.0?.get()).ok()
    }

    /// The elements of an array, or the value itself if it is something else.
    pub fn items(self) -> Vec<Raw<'a>> {
        match self.json().as_bytes().first() {
            None => Vec::new(),
            Some(b'[') => list(self.json()).unwrap_or_default(),
            Some(_) => vec![self],
        }
    }

    /// The length of a non-empty array.
    pub fn length(self) -> Option<u32> {
        // A vector of a zero-sized type counts without allocating.
        let elements: Vec<IgnoredAny> = serde_json::from_str(self.0?.get()).ok()?;
        u32::try_from(elements.len()).ok().filter(|length| *length > 0)
    }
}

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
    struct Bytes;

    impl<'de> Visitor<'de> for Bytes {
        type Value = Cow<'de, [u8]>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("a string")
        }

        fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
            Ok(bytes.into())
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
            Ok(bytes.to_vec().into())
        }
    }

    serde_json::Deserializer::from_str(quoted).deserialize_bytes(Bytes).unwrap_or_default()
}
