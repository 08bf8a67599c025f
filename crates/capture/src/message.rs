//! Cuts one direction of an HTTP/1 connection into heads and bodies.

use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, request};
use proxy::ChunkTracker;

use crate::shared::Shared;

const MOST_HEADERS: usize = 256;

pub enum Fault {
    Malformed,
    /// The head is over its limit, or the memory for unfinished heads is used up.
    NoRoom,
}

/// A head and its length, or `None` until it is whole.
type Parsed<Head> = Result<Option<(Head, usize)>, Fault>;

/// The start of a head whose end has not come.
#[derive(Default)]
pub struct HeadBuffer(Vec<u8>);

impl HeadBuffer {
    /// Takes a head from the front of `bytes`, or keeps all of them if it goes on.
    pub fn take<T>(
        &mut self,
        bytes: &mut &[u8],
        parse: fn(&[u8]) -> Parsed<T>,
        shared: &mut Shared,
    ) -> Result<Option<T>, Fault> {
        let (kept, most) = (self.0.len(), shared.settings.limits.header_size.bytes());
        let new = &bytes[..bytes.len().min(most.saturating_sub(kept))];
        let parsed = match kept {
            0 => parse(new)?,
            // Parsing the whole again for each small segment would take quadratic time.
            _ if !ends_head(&[&self.0[kept.saturating_sub(3)..], new].concat()) => None,
            _ => parse(&[&self.0, new].concat())?,
        };
        let Some((head, length)) = parsed else {
            if new.len() < bytes.len() || !shared.take_bytes(new.len()) {
                return Err(Fault::NoRoom);
            }
            self.0.extend_from_slice(std::mem::take(bytes));
            return Ok(None);
        };
        *bytes = &bytes[length.saturating_sub(kept)..];
        self.release(shared);
        Ok(Some(head))
    }

    pub fn release(&mut self, shared: &mut Shared) {
        shared.free_bytes += std::mem::take(&mut self.0).len();
    }
}

fn ends_head(bytes: &[u8]) -> bool {
    [&b"\n\r\n"[..], b"\n\n"].iter().any(|end| memchr::memmem::find(bytes, end).is_some())
}

pub fn request_head(bytes: &[u8]) -> Parsed<request::Parts> {
    let mut fields = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut parsed = httparse::Request::new(&mut fields);
    let status = parsed.parse(bytes).map_err(|_| Fault::Malformed)?;
    let httparse::Status::Complete(length) = status else { return Ok(None) };
    let request = http::Request::builder()
        .method(parsed.method.unwrap_or_default())
        .uri(parsed.path.unwrap_or_default());
    let (mut head, ()) = request.body(()).map_err(|_| Fault::Malformed)?.into_parts();
    head.headers = header_map(parsed.headers);
    Ok(Some((head, length)))
}

pub fn reply_head(bytes: &[u8]) -> Parsed<(StatusCode, HeaderMap)> {
    let mut fields = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut parsed = httparse::Response::new(&mut fields);
    let status = parsed.parse(bytes).map_err(|_| Fault::Malformed)?;
    let httparse::Status::Complete(length) = status else { return Ok(None) };
    let status = StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(|_| Fault::Malformed)?;
    Ok(Some(((status, header_map(parsed.headers)), length)))
}

fn header_map(fields: &[httparse::Header]) -> HeaderMap {
    let field = |field: &httparse::Header| {
        Some((HeaderName::try_from(field.name).ok()?, HeaderValue::from_bytes(field.value).ok()?))
    };
    fields.iter().filter_map(field).collect()
}

/// How the rest of a body is delimited.
pub enum Body {
    Length(u64),
    Chunked(ChunkTracker),
    UntilClose,
}

impl Body {
    /// `None` if the headers say nothing of it.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, Fault> {
        if let Some(coding) = headers.get_all(TRANSFER_ENCODING).iter().next_back() {
            let is_chunked = coding.as_bytes().to_ascii_lowercase().ends_with(b"chunked");
            return Ok(Some(if is_chunked {
                Self::Chunked(ChunkTracker::default())
            } else {
                Self::UntilClose
            }));
        }
        let length = |value: &HeaderValue| value.to_str().ok()?.trim().parse().ok();
        headers
            .get(CONTENT_LENGTH)
            .map(|it| length(it).map(Self::Length).ok_or(Fault::Malformed))
            .transpose()
    }

    /// Takes its part from the front of `bytes`, and gives `payload` the content. Returns whether it has ended.
    pub fn take(
        &mut self,
        bytes: &mut &[u8],
        mut payload: impl FnMut(&[u8]),
    ) -> Result<bool, Fault> {
        let all = std::mem::take(bytes);
        match self {
            Self::UntilClose => {
                payload(all);
                Ok(false)
            }
            Self::Length(left) => {
                let (own, rest) = all.split_at((*left).min(all.len() as u64) as usize);
                payload(own);
                (*left, *bytes) = (*left - own.len() as u64, rest);
                Ok(*left == 0)
            }
            Self::Chunked(chunks) => {
                let end =
                    chunks.push(all, |_, data, _| payload(data)).map_err(|_| Fault::Malformed)?;
                Ok(end.map(|end| *bytes = &all[all.len().saturating_sub(end.surplus)..]).is_some())
            }
        }
    }
}

/// Whether a segment from a client begins with a request line, which is where a connection can be picked up.
pub fn starts_request(bytes: &[u8]) -> bool {
    let methods = ["POST ", "GET ", "PUT ", "DELETE ", "HEAD ", "OPTIONS ", "PATCH "];
    let target = methods.iter().find_map(|method| bytes.strip_prefix(method.as_bytes()));
    target.is_some_and(|target| target.starts_with(b"/") || target.starts_with(b"http"))
}

/// Whether a segment begins with a TLS record: its type, and a version from SSL 3 on.
pub fn looks_like_tls(bytes: &[u8]) -> bool {
    matches!(bytes, [20..=23, 3, 0..=4, _, _, ..])
}

/// Whether a segment is HTTP/2's preface, or is made up of whole frames.
pub fn looks_like_http2(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    while let [0, high, low, 0..=9, _, _, _, _, _, after @ ..] = rest
        && let Some(after) = after.get(usize::from(u16::from_be_bytes([*high, *low]))..)
    {
        rest = after;
    }
    bytes.starts_with(b"PRI * HTTP/2.0") || (rest.is_empty() && !bytes.is_empty())
}
