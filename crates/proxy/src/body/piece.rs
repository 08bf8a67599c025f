//! What reading a body yields.

use h2::Reason;
use http::{HeaderMap, HeaderName};

use base::time::Arrival;

/// A chunk or a frame, or as much of one as has arrived.
pub struct Piece<'a> {
    pub payload: &'a [u8],
    /// The payload with the chunk framing that came with it, if any did.
    pub coded: &'a [u8],
    pub arrival: Arrival,
    /// Nothing follows, not even trailers.
    pub is_last: bool,
}

impl<'a> Piece<'a> {
    pub fn bare(payload: &'a [u8], arrival: Arrival, is_last: bool) -> Self {
        Self { payload, coded: payload, arrival, is_last }
    }
}

/// What came of one read, beside its pieces.
pub enum Progress {
    More,
    Tail(Tail),
}

/// How a body ends.
#[derive(Clone, Debug)]
pub enum Tail {
    End(Option<Box<Trailers>>),
    /// With the peer's code, if it reset an HTTP/2 stream.
    Broken(Option<Reason>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trailers {
    pub fields: HeaderMap,
    /// Their names as an HTTP/1 peer wrote them, which the map has put in lower case.
    pub spellings: Vec<String>,
}

impl Trailers {
    pub fn of(fields: HeaderMap) -> Box<Self> {
        Box::new(Self { fields, spellings: Vec::new() })
    }

    pub fn spelling<'a>(&'a self, name: &'a HeaderName) -> &'a str {
        let name = name.as_str();
        self.spellings.iter().find(|own| own.eq_ignore_ascii_case(name)).map_or(name, |own| own)
    }
}
