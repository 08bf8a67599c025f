//! Nearly every event of a stream is the one before it with other text, and perhaps other counts.
//! Recognising that with a few comparisons saves parsing it.

use smallvec::SmallVec;

use crate::dialect::json::Text;
use crate::dialect::vocabulary::Sort;
use crate::record::Usage;

/// Longer events are not worth a copy for each stream.
const LONGEST_EVENT: usize = 1024;

/// A value that may differ from one event to the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Hole {
    Text,
    Index,
    OutputTokens,
    /// It must be the sum of the two counts, since a surplus has a meaning.
    TotalTokens,
    UnreadString,
    UnreadNumber,
}

/// What an event with one piece of text says beside that text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub index: u32,
    pub sort: Sort,
    pub usage: Option<Usage>,
}

/// Such an event, with its holes cut out.
#[derive(Default)]
pub struct Template {
    /// A usual event fits in place, which saves each chunk a look into cold memory.
    around: SmallVec<[u8; 320]>,
    /// In order, each with the length of the part of `around` that leads up to it.
    holes: SmallVec<[(u16, Hole); 6]>,
    frame: Option<Frame>,
}

impl Template {
    /// Each of `values` is a whole JSON value inside `event`, or empty. One that is not of its
    /// hole's type gets no hole, and so has to stay as it is.
    pub fn learn(&mut self, event: &str, values: &mut [(&str, Hole)], frame: Frame) {
        if event.len() > LONGEST_EVENT {
            return;
        }
        self.around.clear();
        self.holes.clear();
        self.frame = Some(frame);
        values.sort_unstable_by_key(|(value, _)| value.as_ptr());
        let mut rest = event.as_bytes();
        for (value, hole) in values {
            let start = value.as_ptr().addr().wrapping_sub(rest.as_ptr().addr());
            if hole.length(value.as_bytes()) == Some(value.len())
                && let Some((before, from_value)) = rest.split_at_checked(start)
                && let Some(after) = from_value.get(value.len()..)
            {
                self.around.extend_from_slice(before);
                self.holes.push((before.len() as u16, *hole));
                rest = after;
            }
        }
        self.around.extend_from_slice(rest);
    }

    /// What a parser would find in the event, if it differs only in the holes and has text.
    pub fn read<'a>(&self, mut event: &'a [u8]) -> Option<(Frame, Text<'a>)> {
        let (mut frame, mut around, mut text) = (self.frame?, &self.around[..], None);
        let mut total = None;
        for (lead, hole) in &self.holes {
            event = event.strip_prefix(around.split_off(..usize::from(*lead))?)?;
            let value = event.split_off(..hole.length(event)?)?;
            match hole {
                Hole::Text if value == b"\"\"" => return None,
                Hole::Text => text = Some(Text::Json(str::from_utf8(value).ok()?)),
                Hole::Index => frame.index = number(value)?,
                Hole::OutputTokens => frame.usage.as_mut()?.output_tokens = Some(number(value)?),
                Hole::TotalTokens => total = Some(number(value)?),
                Hole::UnreadString | Hole::UnreadNumber => {}
            }
        }
        let sum =
            frame.usage.and_then(|usage| usage.input_tokens?.checked_add(usage.output_tokens?));
        Some((frame, text?)).filter(|_| event == around && (total.is_none() || total == sum))
    }
}

impl Hole {
    /// The length of the value that `bytes` start with, if it is one that fits here.
    fn length(self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Text | Self::UnreadString => string_length(bytes),
            Self::Index | Self::OutputTokens | Self::TotalTokens | Self::UnreadNumber => {
                match bytes.first()? {
                    b'0' => Some(1),
                    b'1'..=b'9' => {
                        Some(bytes.iter().take_while(|byte| byte.is_ascii_digit()).count())
                    }
                    _ => None,
                }
            }
        }
    }
}

fn number(digits: &[u8]) -> Option<u32> {
    digits
        .iter()
        .try_fold(0u32, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()))
}

fn string_length(bytes: &[u8]) -> Option<usize> {
    let mut rest = bytes.strip_prefix(b"\"")?;
    loop {
        rest = match rest {
            [b'"', rest @ ..] => return Some(bytes.len() - rest.len()),
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', rest @ ..] => rest,
            [b'\\', b'u', a, b, c, d, rest @ ..]
                if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) =>
            {
                rest
            }
            [] | [b'\\' | ..0x20, ..] => return None,
            [_, rest @ ..] => rest,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAME: Frame = Frame { index: 3, sort: Sort::Text, usage: None };

    #[test]
    fn only_other_text_fits() {
        let (event, mut template) = (r#"{"a":"x","b":null}"#, Template::default());
        template.learn(event, &mut [(&event[5..8], Hole::Text)], FRAME);
        let read = |event: &str| {
            template.read(event.as_bytes()).map(|(_, text)| text.bytes().into_owned())
        };
        assert_eq!(read(r#"{"a":"\"é\u00e9\n","b":null}"#), Some("\"éé\n".into()));
        for other in [
            r#"{"a":"","b":null}"#,
            r#"{"a":null,"b":null}"#,
            r#"{"a":"x","b":"stop"}"#,
            r#"{"a":"x","error":"y","b":null}"#,
            r#"{"a":"x\","b":null}"#,
            r#"{"a":"\x","b":null}"#,
            r#"{"a":","b":null}"#,
            r#"{"a":"x","b":null} "#,
        ] {
            assert_eq!(read(other), None, "{other}");
        }
    }

    #[test]
    fn numbers_are_read_only_as_json_writes_counts() {
        let (event, mut template) = (r#"[3,"x",7,2.5]"#, Template::default());
        let mut values = [
            (&event[7..8], Hole::OutputTokens),
            (&event[9..12], Hole::UnreadNumber),
            ("", Hole::UnreadString),
            (&event[3..6], Hole::Text),
            (&event[1..2], Hole::Index),
        ];
        let counting = |tokens| Some(Usage::of(Some(1), Some(tokens)));
        template.learn(event, &mut values, Frame { usage: counting(7), ..FRAME });
        let read = |event: &str| template.read(event.as_bytes()).map(|(frame, _)| frame);
        assert_eq!(
            read(r#"[0,"y",4294967295,2.5]"#),
            Some(Frame { index: 0, usage: counting(u32::MAX), ..FRAME })
        );
        for other in [
            r#"[03,"x",7,2.5]"#,
            r#"[-3,"x",7,2.5]"#,
            r#"[,"x",7,2.5]"#,
            r#"[3,"x",7e1,2.5]"#,
            r#"[3,"x",4294967296,2.5]"#,
            r#"[3,"x",7,1.5]"#,
        ] {
            assert_eq!(read(other), None, "{other}");
        }
    }
}
