//! Two bytes choose the route and the cuts. Then comes the request, and one event on each line.

#![no_main]

const PATHS: [&str; 12] = [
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
    let parts: Vec<_> = lines.split(|byte| *byte == b'\n').enumerate().map(part).collect();
    let content_type = if is_sse { "text/event-stream" } else { "application/json" };
    tokenclock_fuzz::exchange(
        PATHS[usize::from(route % 128) % PATHS.len()],
        content_type,
        &parts,
        *size,
    );
});
