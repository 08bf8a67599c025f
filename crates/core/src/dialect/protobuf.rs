//! Reads single fields of a protobuf message in place, so that a token costs no allocation and a
//! large prompt or tensor is never copied.

use prost::encoding::decode_varint;

use record::Unmeasured;

const MALFORMED: Unmeasured = Unmeasured::MalformedReply;

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    Bytes(&'a [u8]),
    Fixed,
}

/// A message whose own fields are well framed. Nested messages are checked when they are opened.
#[derive(Clone, Copy, Default)]
pub struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self, Unmeasured> {
        let mut rest = bytes;
        while !rest.is_empty() {
            next_field(&mut rest).ok_or(MALFORMED)?;
        }
        Ok(Self(bytes))
    }

    pub fn size(self) -> usize {
        self.0.len()
    }

    pub fn values(self, number: u64) -> impl Iterator<Item = Value<'a>> {
        let mut rest = self.0;
        // An error from `decode_varint` allocates, so the end is looked for first.
        std::iter::from_fn(move || if rest.is_empty() { None } else { next_field(&mut rest) })
            .filter_map(move |(found, value)| (found == number).then_some(value))
    }

    /// An absent number is zero.
    pub fn uint(self, number: u64) -> Result<u64, Unmeasured> {
        match self.values(number).last() {
            None => Ok(0),
            Some(Value::Varint(value)) => Ok(value),
            Some(_) => Err(MALFORMED),
        }
    }

    pub fn uint32(self, number: u64) -> Result<u32, Unmeasured> {
        u32::try_from(self.uint(number)?).map_err(|_| MALFORMED)
    }

    /// A count, where zero cannot be told from one that was never set.
    pub fn stated(self, number: u64) -> Result<Option<u32>, Unmeasured> {
        Ok(Some(self.uint32(number)?).filter(|count| *count > 0))
    }

    pub fn each(self, number: u64) -> impl Iterator<Item = Result<&'a [u8], Unmeasured>> {
        self.values(number).map(|value| match value {
            Value::Bytes(bytes) => Ok(bytes),
            _ => Err(MALFORMED),
        })
    }

    pub fn bytes(self, number: u64) -> Result<&'a [u8], Unmeasured> {
        self.each(number).last().unwrap_or(Ok(b""))
    }

    pub fn str(self, number: u64) -> Result<&'a str, Unmeasured> {
        str::from_utf8(self.bytes(number)?).map_err(|_| MALFORMED)
    }

    /// A name that the client chose, unless it is empty.
    pub fn name(self, number: u64) -> Result<Option<String>, Unmeasured> {
        let bytes = self.bytes(number)?;
        Ok((!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into_owned()))
    }

    pub fn messages(self, number: u64) -> impl Iterator<Item = Result<Self, Unmeasured>> {
        self.each(number).map(|bytes| Self::new(bytes?))
    }

    pub fn optional(self, number: u64) -> Result<Option<Self>, Unmeasured> {
        self.messages(number).last().transpose()
    }

    /// An absent message is an empty one.
    pub fn message(self, number: u64) -> Result<Self, Unmeasured> {
        Ok(self.optional(number)?.unwrap_or_default())
    }

    /// The length of the longest element of a repeated string field.
    pub fn longest(self, number: u64) -> u32 {
        let longest = self.each(number).flatten().map(<[u8]>::len).max();
        longest.unwrap_or(0).try_into().unwrap_or(u32::MAX)
    }

    /// The length of a repeated integer field, packed or not.
    pub fn count(self, number: u64) -> u32 {
        let lengths = self.values(number).map(|value| match value {
            Value::Bytes(packed) => packed.iter().filter(|byte| **byte < 0x80).count(),
            _ => 1,
        });
        u32::try_from(lengths.sum::<usize>()).unwrap_or(u32::MAX)
    }

    /// The first element of a repeated integer field, packed or not.
    pub fn first(self, number: u64) -> Option<u64> {
        match self.values(number).next()? {
            Value::Varint(value) => Some(value),
            Value::Bytes(mut packed) => decode_varint(&mut packed).ok(),
            Value::Fixed => None,
        }
    }
}

fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Value<'a>)> {
    let tag = decode_varint(rest).ok()?;
    let value = match tag & 7 {
        0 => Value::Varint(decode_varint(rest).ok()?),
        1 => rest.split_off(..8).map(|_| Value::Fixed)?,
        2 => {
            let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
            Value::Bytes(rest.split_off(..length)?)
        }
        5 => rest.split_off(..4).map(|_| Value::Fixed)?,
        _ => return None,
    };
    (tag >> 3 > 0).then_some((tag >> 3, value))
}
