//! What a `Content-Type` says.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

/// In lower case, without parameters.
pub fn media_type(headers: &HeaderMap) -> Vec<u8> {
    let value = headers.get(CONTENT_TYPE).map_or(&b""[..], |value| value.as_bytes());
    value.split(|byte| *byte == b';').next().unwrap_or_default().trim_ascii().to_ascii_lowercase()
}

/// gRPC-Web shares the prefix, but is another protocol.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    matches!(media_type(headers).strip_prefix(b"application/grpc"), Some([] | [b'+', ..]))
}
