//! What must change in a head from one hop to the next, and nothing else.

use http::header::{self, HeaderName, HeaderValue};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, StatusCode, Uri, Version, request, response};

use crate::upstream::Target;

const HOP_BY_HOP: [HeaderName; 5] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::TE,
    header::UPGRADE,
];

fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

fn has_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|found| found.eq_ignore_ascii_case(token))
}

pub fn wants_upgrade(head: &request::Parts) -> bool {
    head.version == Version::HTTP_11
        && head.headers.contains_key(header::UPGRADE)
        && has_token(&head.headers, &header::CONNECTION, "upgrade")
}

pub fn expects_continue(head: &request::Parts) -> bool {
    head.version != Version::HTTP_10 && has_token(&head.headers, &header::EXPECT, "100-continue")
}

pub fn keeps_alive(version: Version, headers: &HeaderMap) -> bool {
    version == Version::HTTP_11 && !has_token(headers, &header::CONNECTION, "close")
}

pub fn ends_connection(reply: &response::Parts) -> bool {
    reply.version != Version::HTTP_2 && !keeps_alive(reply.version, &reply.headers)
}

/// Chunking frames a body only if it is the last of its codings.
pub fn is_chunked(headers: &HeaderMap) -> bool {
    let last_field = headers.get_all(header::TRANSFER_ENCODING).iter().next_back();
    let last = last_field.and_then(|field| field.to_str().ok()?.rsplit(',').next());
    last.is_some_and(|coding| coding.trim().eq_ignore_ascii_case("chunked"))
}

/// `HeaderMap::remove` moves the last header into the gap, which would change the order.
fn remove(headers: &mut HeaderMap, is_removed: impl Fn(&HeaderName) -> bool) {
    if headers.keys().any(&is_removed) {
        let kept = headers.iter().filter(|(name, _)| !is_removed(name));
        *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap, next_hop_chunks: bool) {
    let named: Vec<HeaderName> =
        tokens(headers, &header::CONNECTION).flat_map(str::parse).collect();
    // gRPC servers check for it, to find out proxies that cannot carry trailers.
    let takes_trailers = has_token(headers, &header::TE, "trailers");
    let is_chunked = headers.contains_key(header::TRANSFER_ENCODING);
    remove(headers, |name| match *name {
        // We undo at most the chunking, so any other coding must stay declared.
        header::TRANSFER_ENCODING => !next_hop_chunks,
        header::CONTENT_LENGTH => is_chunked,
        header::HOST => false,
        header::TE => !takes_trailers,
        _ => HOP_BY_HOP.contains(name) || named.contains(name),
    });
    if takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    drop_idle_codings(headers);
}

/// Some servers send `Transfer-Encoding: chunked` twice, or `identity`, and mean only one layer of chunks, or
/// none. hyper would write those as one list, such as `chunked, chunked`, which Python's client cannot read.
fn drop_idle_codings(headers: &mut HeaderMap) {
    let codings = || tokens(headers, &header::TRANSFER_ENCODING);
    let is_plain =
        |coding: &str| ["chunked", "identity"].iter().any(|it| coding.eq_ignore_ascii_case(it));
    let is_just_chunked = codings().count() == 1 && is_chunked(headers);
    if !is_just_chunked && codings().next().is_some() && codings().all(is_plain) {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
}

/// Only the path of the client's target is used, so nothing that it says decides where we dial.
fn path(uri: &Uri) -> PathAndQuery {
    uri.path_and_query()
        .filter(|path| !path.as_str().is_empty())
        .cloned()
        .unwrap_or(PathAndQuery::from_static("/"))
}

fn host(head: &request::Parts, target: &Target) -> Option<HeaderValue> {
    let in_target = || HeaderValue::from_str(head.uri.authority()?.as_str()).ok();
    let theirs = || head.headers.get(header::HOST).cloned().or_else(in_target);
    let ours = || HeaderValue::from_str(target.url.authority.as_str()).ok();
    if target.rewrites_host { ours() } else { theirs().or_else(ours) }
}

pub fn request_for_http1(
    mut head: request::Parts,
    target: &Target,
    has_body: bool,
) -> request::Parts {
    if !wants_upgrade(&head) {
        remove_hop_by_hop(&mut head.headers, true);
    } else if head.headers.contains_key(header::TRANSFER_ENCODING) {
        remove(&mut head.headers, |name| name == header::CONTENT_LENGTH);
    }
    if let Some(host) = host(&head, target) {
        head.headers.insert(header::HOST, host);
    }
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
    }
    if has_body && !head.headers.contains_key(header::CONTENT_LENGTH) {
        head.headers
            .entry(header::TRANSFER_ENCODING)
            .or_insert(HeaderValue::from_static("chunked"));
    }
    (head.uri, head.version) = (path(&head.uri).into(), Version::HTTP_11);
    head
}

/// HTTP/2 may split cookies into several fields, which HTTP/1 does not allow.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

pub fn request_for_http2(mut head: request::Parts, target: &Target) -> request::Parts {
    let authority = host(&head, target).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let uri = Uri::builder()
        .scheme(if target.url.is_tls { Scheme::HTTPS } else { Scheme::HTTP })
        .authority(authority.unwrap_or_else(|| target.url.authority.clone()))
        .path_and_query(path(&head.uri));
    (head.uri, head.version) = (uri.build().unwrap_or(head.uri), Version::HTTP_2);
    remove_hop_by_hop(&mut head.headers, false);
    remove(&mut head.headers, |name| name == header::HOST);
    head
}

pub fn reply_for(client: Version, mut head: response::Parts) -> response::Parts {
    if head.status != StatusCode::SWITCHING_PROTOCOLS {
        remove_hop_by_hop(&mut head.headers, client == Version::HTTP_11);
    }
    // hyper takes a length that is repeated, and refuses to write one.
    let lengths: Vec<_> = tokens(&head.headers, &header::CONTENT_LENGTH).collect();
    if let [first, _, ..] = lengths[..]
        && let Ok(length) = HeaderValue::from_str(first)
    {
        head.headers.insert(header::CONTENT_LENGTH, length);
    }
    if client == Version::HTTP_2 {
        remove(&mut head.headers, |name| name == header::TE);
    }
    head.version = client;
    head
}
