//! `/metrics`. A scrape is kept compressed while it is sent, so that slow scrapers hold little.

use std::io::{Cursor, Read};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use http::header::{self, HeaderName, HeaderValue};
use http::{StatusCode, request};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

use super::reply::{Body, Reply, reply};
use super::state::{Admin, in_turn};
use crate::metrics::prometheus::Format;

const PIECE_BYTES: u64 = 32 * 1024;

pub async fn metrics(admin: Arc<Admin>, head: request::Parts) -> Result<Reply> {
    let joined = |name: HeaderName| {
        let values: Vec<_> =
            head.headers.get_all(name).iter().filter_map(|value| value.to_str().ok()).collect();
        values.join(",")
    };
    let format = Format::negotiate(&joined(header::ACCEPT));
    let encoding = in_turn(Arc::clone(&admin.scrape_turns), move || {
        let mut compressed = GzEncoder::new(Vec::new(), Compression::fast());
        format.write(admin.telemetry.scrape(), &mut compressed)?;
        Ok(compressed.finish()?)
    });
    let compressed = encoding.await?;
    if accepts_gzip(&joined(header::ACCEPT_ENCODING)) {
        let mut reply = reply(StatusCode::OK, format.content_type(), compressed);
        reply.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        return Ok(reply);
    }
    let mut reply = reply(StatusCode::OK, format.content_type(), "");
    // A gzip member ends with the length of its content.
    if let Some(length) = compressed.last_chunk().copied().map(u32::from_le_bytes) {
        reply.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    }
    Ok(reply.map(|_| inflated(compressed)))
}

fn inflated(compressed: Vec<u8>) -> Body {
    let mut plain = GzDecoder::new(Cursor::new(compressed));
    let pieces = std::iter::from_fn(move || {
        let mut piece = Vec::new();
        match plain.by_ref().take(PIECE_BYTES).read_to_end(&mut piece) {
            Ok(0) => None,
            read => Some(read.map(|_| Frame::data(Bytes::from(piece)))),
        }
    });
    StreamBody::new(futures_util::stream::iter(pieces)).boxed_unsync()
}

fn accepts_gzip(accept_encoding: &str) -> bool {
    accept_encoding.split(',').any(|offer| {
        let (coding, quality) = offer.split_once(';').unwrap_or((offer, ""));
        let is_refused = quality.trim().strip_prefix("q=").is_some_and(|q| q.parse() == Ok(0.0));
        coding.trim().eq_ignore_ascii_case("gzip") && !is_refused
    })
}
