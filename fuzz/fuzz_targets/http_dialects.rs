//! Two bytes choose the route and the cuts. Then comes the request, and one event on each line.

#![no_main]

const PATHS: [&str; 21] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/messages",
    "/api/chat",
    "/api/embed",
    "/completion",
    "/generate",
    "/generate_stream",
    "/v2/models/m/generate_stream",
    "/v1/chatqna",
    "/invocations",
    "/inference/v1/generate",
    "/v1/chat/completions/batch",
    "/v1/rerank",
    "/v1/score",
    "/classify",
    "/pooling",
    "/v1/audio/transcriptions",
    "/v1/audio/speech",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [route, size, lines @ ..] = data else { return };
    let is_sse = *route < 128;
    let part = |(number, line): (usize, &[u8])| {
        (
            number == 0,
            if is_sse && number > 0 { [b"data: ", line, b"\n\n"].concat() } else { line.to_vec() },
        )
    };
    let mut parts: Vec<_> = lines.split(|byte| *byte == b'\n').enumerate().map(part).collect();
    let path = PATHS[usize::from(route % 128) % PATHS.len()];
    if path.ends_with("transcriptions") {
        let field = b"--b\r\ncontent-disposition: form-data; name=stream\r\n\r\n";
        parts[0].1 = [&field[..], &parts[0].1, b"\r\n--b--"].concat();
    }
    let content_type = match route {
        // Both directions get it, and only a form reads the boundary.
        ..128 => "text/event-stream; boundary=b",
        128..224 => "application/json; boundary=b",
        224.. => "audio/wav; boundary=b",
    };
    tokenclock_fuzz::exchange(path, content_type, &parts, *size);
});
