//! Nearly every event of a stream is the one before it with other text. Recognising that with two
//! comparisons saves parsing it.

use smallvec::SmallVec;

use crate::dialect::{Kind, Text};

/// Longer events are not worth a copy for each stream.
const LONGEST_EVENT: usize = 1024;

/// An event that held one piece of text and nothing else, with that text cut out.
#[derive(Default)]
pub struct Template {
    /// A usual event fits in place, which saves each chunk a look into cold memory.
    around: SmallVec<[u8; 256]>,
    /// Where the text goes, its sequence and its kind.
    slot: Option<(usize, u32, Kind)>,
}

impl Template {
    /// `quoted` must be a JSON string that lies inside `event`.
    pub fn learn(&mut self, event: &str, quoted: &str, index: u32, kind: Kind) {
        let start = quoted.as_ptr().addr().wrapping_sub(event.as_ptr().addr());
        if event.len() <= LONGEST_EVENT
            && let Some((before, after)) = event.get(..start).zip(event.get(start + quoted.len()..))
        {
            self.around.clear();
            self.around.reserve_exact(before.len() + after.len());
            self.around.extend_from_slice(before.as_bytes());
            self.around.extend_from_slice(after.as_bytes());
            self.slot = Some((start, index, kind));
        }
    }

    /// The event's text, if a parser would find nothing else new in it.
    pub fn read<'a>(&self, event: &'a [u8]) -> Option<(u32, Kind, Text<'a>)> {
        let (start, index, kind) = self.slot?;
        let (before, after) = self.around.split_at_checked(start)?;
        let quoted = event.strip_prefix(before)?.strip_suffix(after)?;
        let [b'"', inside @ .., b'"'] = quoted else { return None };
        let is_text = !inside.is_empty() && is_inside_of_string(inside);
        is_text.then_some((index, kind, Text::Json(str::from_utf8(quoted).ok()?)))
    }
}

fn is_inside_of_string(mut rest: &[u8]) -> bool {
    loop {
        rest = match rest {
            [] => return true,
            [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', rest @ ..] => rest,
            [b'\\', b'u', a, b, c, d, rest @ ..]
                if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) =>
            {
                rest
            }
            [b'\\' | b'"' | ..0x20, ..] => return false,
            [_, rest @ ..] => rest,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_other_text_fits() {
        let (event, mut template) = (r#"{"a":"x","b":null}"#, Template::default());
        template.learn(event, &event[5..8], 3, Kind::Answer);
        let read = |event: &str| {
            template.read(event.as_bytes()).map(|(_, _, text)| text.bytes().into_owned())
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
        ] {
            assert_eq!(read(other), None, "{other}");
        }
    }
}
