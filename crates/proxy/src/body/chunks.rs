//! Follows HTTP/1 chunked coding without undoing it.
//!
//! A size line is passed on only once it is whole, and the last chunk only with all its trailers.
//! Half of either could look like the end of the body to a lenient client.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::piece::Trailers;
use crate::limits::MOST_HEADERS;

/// The most that a size line, or the last chunk with its trailers, may take. hyper allows as much.
const LONGEST_FRAMING: usize = 16 * 1024;

#[derive(Debug, PartialEq)]
pub struct Malformed;

#[derive(Default)]
pub struct ChunkTracker {
    place: Place,
    /// Framing whose end has not arrived.
    withheld: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    SizeLine,
    Data {
        left: u64,
    },
    /// Before the line end that follows the data.
    DataEnd,
}

/// The body has ended.
#[derive(Debug, PartialEq)]
pub struct End {
    pub trailers: Option<Box<Trailers>>,
    /// Bytes at the end of the input that are no part of it.
    pub surplus: usize,
}

impl ChunkTracker {
    /// Calls `emit` for each chunk, or part of one, with its bytes as they came, its payload, and
    /// whether the input ends with it.
    pub fn push(
        &mut self,
        bytes: &[u8],
        mut emit: impl FnMut(&[u8], &[u8], bool),
    ) -> Result<Option<End>, Malformed> {
        let mut joined = std::mem::take(&mut self.withheld);
        let mut rest = bytes;
        if !joined.is_empty() {
            joined.extend_from_slice(bytes);
            rest = &joined;
        }
        while !rest.is_empty() {
            let mut taken = 0;
            if let Place::SizeLine = self.place {
                let Some((size, line)) = size_line(rest)? else { break };
                if size == 0 {
                    let Some((trailers, length)) = trailers(&rest[line..])? else { break };
                    let surplus = rest.len() - line - length;
                    emit(&rest[..line + length], &[], surplus == 0);
                    return Ok(Some(End { trailers, surplus }));
                }
                self.place = Place::Data { left: size };
                taken = line;
            }
            let mut payload = &rest[..0];
            if let Place::Data { left } = self.place {
                payload = &rest[taken..][..left.min((rest.len() - taken) as u64) as usize];
                taken += payload.len();
                let left = left - payload.len() as u64;
                self.place = if left > 0 { Place::Data { left } } else { Place::DataEnd };
            }
            let line_end = match (self.place, &rest[taken..]) {
                (Place::DataEnd, [b'\r', b'\n', ..]) => Ok(2),
                (Place::DataEnd, [] | [b'\r']) | (Place::Data { .. } | Place::SizeLine, _) => Ok(0),
                (Place::DataEnd, _) => Err(Malformed),
            };
            if line_end == Ok(2) {
                self.place = Place::SizeLine;
                taken += 2;
            }
            if taken > 0 {
                emit(&rest[..taken], payload, taken == rest.len());
            }
            rest = &rest[taken..];
            if line_end? == 0 {
                break;
            }
        }
        if rest.len() > LONGEST_FRAMING {
            return Err(Malformed);
        }
        self.withheld = rest.to_vec();
        Ok(None)
    }
}

/// The size, and the length of the line. `None` until it is whole.
fn size_line(bytes: &[u8]) -> Result<Option<(u64, usize)>, Malformed> {
    let (mut size, mut at) = (0u64, 0);
    while let Some(digit) = bytes.get(at).and_then(|byte| char::from(*byte).to_digit(16)) {
        size = size.checked_mul(16).ok_or(Malformed)? + u64::from(digit);
        at += 1;
    }
    if at == 0 {
        return Err(Malformed);
    }
    at += bytes[at..].iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
    if bytes.get(at) == Some(&b';') {
        at += bytes[at..].iter().take_while(|byte| !matches!(byte, b'\r' | b'\n')).count();
    }
    match bytes[at..] {
        [b'\r', b'\n', ..] if at < LONGEST_FRAMING => Ok(Some((size, at + 2))),
        [] | [b'\r'] => Ok(None),
        _ => Err(Malformed),
    }
}

type Fields = Option<Box<Trailers>>;

/// The fields after the last chunk, and their length with the blank line. `None` until that comes.
fn trailers(bytes: &[u8]) -> Result<Option<(Fields, usize)>, Malformed> {
    if bytes.starts_with(b"\r\n") {
        return Ok(Some((None, 2)));
    }
    let mut fields = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let parsed = httparse::parse_headers(bytes, &mut fields).map_err(|_| Malformed)?;
    let httparse::Status::Complete((length, fields)) = parsed else { return Ok(None) };
    // Parsers disagree on where a body ends if a bare line feed may end a line.
    let has_bare_line_feed =
        memchr::memchr_iter(b'\n', &bytes[..length]).any(|at| !bytes[..at].ends_with(b"\r"));
    if has_bare_line_feed || length > LONGEST_FRAMING {
        return Err(Malformed);
    }
    let field = |field: &httparse::Header| {
        Some((HeaderName::try_from(field.name).ok()?, HeaderValue::from_bytes(field.value).ok()?))
    };
    let spellings = fields.iter().map(|field| field.name.to_owned()).collect();
    let fields = fields.iter().map(field).collect::<Option<HeaderMap>>().ok_or(Malformed)?;
    Ok(Some((Some(Box::new(Trailers { fields, spellings })), length)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is passed on, its payload, and how it ends.
    fn follow(body: &str, piece: usize) -> (String, String, Result<Option<End>, Malformed>) {
        let mut tracker = ChunkTracker::default();
        let mut coded = Vec::new();
        let mut payload = Vec::new();
        let mut result = Ok(None);
        for bytes in body.as_bytes().chunks(piece) {
            if result == Ok(None) {
                result = tracker.push(bytes, |whole, data, _| {
                    coded.extend(whole);
                    payload.extend(data);
                });
            }
        }
        (String::from_utf8(coded).unwrap(), String::from_utf8(payload).unwrap(), result)
    }

    #[test]
    fn a_body_passes_as_it_came_however_it_is_cut() {
        let body = "0a ;x=\"y\"\r\n0\r\n\r\nabcde\r\n1\r\n!\r\n000\r\nSum: 1\r\n\r\n";
        for piece in 1..=body.len() {
            let (coded, payload, end) = follow(body, piece);
            assert_eq!((&*coded, &*payload), (body, "0\r\n\r\nabcde!"));
            assert_eq!(end.unwrap().unwrap().trailers.unwrap().fields["sum"], "1");
        }
        assert_eq!(follow("0\r\n\r\nHTTP", 99).2, Ok(Some(End { trailers: None, surplus: 4 })));
    }

    #[test]
    fn nothing_of_a_bad_or_unfinished_end_is_passed_on() {
        let long = format!("0;{}", "x".repeat(LONGEST_FRAMING));
        let malformed = [
            "\r\n",
            "g",
            "-1\r\n",
            "0\n\n",
            "0\r\n\n",
            "0\r\nx\r\n\r\n",
            "0\r\na: b\n\r\n",
            "0 0\r\n",
            "10000000000000000\r\n",
            &long,
        ];
        let cases = malformed.map(|tail| (tail, Err(Malformed)));
        for (tail, expected) in
            cases.into_iter().chain(["0", "0\r\n", "0\r\na: b\r\n\r"].map(|tail| (tail, Ok(None))))
        {
            for piece in [1, 2, 99_999] {
                let (coded, _, result) = follow(&format!("1\r\na\r\n{tail}"), piece);
                assert_eq!((&*coded, &result), ("1\r\na\r\n", &expected), "{tail:.20?}");
            }
        }
        assert_eq!(
            follow("1\r\nab\r\n0\r\n\r\n", 99),
            ("1\r\na".into(), "a".into(), Err(Malformed))
        );
    }
}
