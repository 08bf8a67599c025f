//! The chunk tracker beside hyper's decoder. The tracker may be the stricter about trailers, but
//! never finds an end, or a byte of payload, that hyper does not.

#![no_main]

use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use proxy::ChunkTracker;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The payload, and whether the body ended cleanly.
async fn by_hyper(body: &[u8]) -> (Vec<u8>, bool) {
    let (near, mut far) = tokio::io::duplex(1 << 20);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(near)).await.expect("no I/O");
    let serve = async move {
        _ = far.read(&mut [0; 1024]).await;
        _ = far
            .write_all(&[b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n", body].concat())
            .await;
    };
    let read = async move {
        let mut reply = sender
            .send_request(http::Request::new(Empty::<&[u8]>::new()))
            .await
            .expect("a valid head");
        let mut payload = Vec::new();
        loop {
            match reply.frame().await {
                Some(Ok(frame)) => payload.extend(frame.into_data().unwrap_or_default()),
                end => return (payload, end.is_none()),
            }
        }
    };
    tokio::join!(read, serve, connection).0
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let followed = tokenclock_fuzz::however_cut(data, |pieces| {
        let (mut tracker, mut coded, mut payload) =
            (ChunkTracker::default(), Vec::new(), Vec::new());
        for piece in pieces {
            let result = tracker.push(piece, |whole, data, _| {
                coded.extend(whole);
                payload.extend(data);
            });
            if result != Ok(None) {
                return (coded, payload, result.is_ok());
            }
        }
        (coded, payload, false)
    });
    let Some((coded, payload, has_ended)) = followed else { return };
    let body = &data[1..];
    assert!(body.starts_with(&coded));
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let (theirs, they_ended) = runtime.block_on(by_hyper(body));
    assert_eq!(payload, theirs);
    let has_trailers = || body[coded.len()..].split(|byte| *byte == b'\n').nth(1) != Some(b"\r");
    assert!(has_ended == they_ended || (they_ended && has_trailers()));
    assert_eq!(
        runtime.block_on(by_hyper(&coded)),
        (payload, has_ended),
        "what we pass on means the same"
    );
});
