//! What counts as a token, and whose it is.

use serde_json::json;

use crate::rig::{CHAT, DONE, STREAM, content, delta, post, streamed};

const RESPONSES: &str = "/v1/responses";
const COMPLETED: &str = r#"{"type":"response.completed","response":{"status":"completed","usage":{"input_tokens":5,"output_tokens":2}}}"#;

#[test]
fn a_logprob_that_follows_its_text_is_the_same_token() {
    let logprob = r#"{"choices":[{"index":0,"delta":{},"logprobs":{"content":[{"token":"a"}]}}]}"#;
    let step = |n: u32| [(100 + n * 10, content("a")), (100 + n * 10, logprob.into())];
    let events: Vec<_> = (0..10).flat_map(step).chain([(190, DONE.into())]).collect();
    streamed(CHAT, STREAM, &events)
        .assert(json!({"sequences": [{"output_tokens": 10, "tpot_ms": 10}]}));
}

#[test]
fn a_token_without_text_is_not_the_answer() {
    let bare = r#"{"choices":[{"index":0,"delta":{},"token_ids":[7]}]}"#.to_owned();
    let events =
        [(50, bare), (60, delta(r#"{"reasoning":"a"}"#)), (450, content("b")), (450, DONE.into())];
    streamed(CHAT, STREAM, &events)
        .assert(json!({"sequences": [{"ttft_ms": 50, "first_answer_ms": 450}]}));
}

#[test]
fn an_empty_opener_is_no_token() {
    for opener in [
        r#"{"reasoning_details":[{"type":"reasoning.text","text":""}]}"#,
        r#"{"content":[{"type":"thinking","thinking":[]}]}"#,
        r#"{"tool_calls":[{"index":0,"id":"c","type":"function","function":{"arguments":""}}]}"#,
        r#"{"role":"assistant","content":"","audio":{"id":"a"}}"#,
    ] {
        let events = [(1, delta(opener)), (120, delta(r#"{"reasoning":"a"}"#)), (130, DONE.into())];
        streamed(CHAT, STREAM, &events).assert(json!({"ttft_ms": 120}));
    }
}

#[test]
fn output_of_a_sort_that_nobody_listed_is_a_first_token() {
    let block = |delta: &str| format!(r#"{{"type":"content_block_delta","delta":{delta}}}"#);
    for (path, event) in [
        ("/v1/messages", block(r#"{"type":"compaction_delta","content":"a"}"#)),
        ("/v1/messages", block(r#"{"type":"hologram_delta","frames":"a"}"#)),
        (CHAT, delta(r#"{"images":[{"type":"image_url","image_url":{"url":"data:a"}}]}"#)),
        (
            RESPONSES,
            r#"{"type":"response.image_generation_call.partial_image","partial_image_b64":"a"}"#
                .into(),
        ),
        (RESPONSES, r#"{"type":"response.output_text.done","text":"a"}"#.into()),
        (RESPONSES, r#"{"type":"response.hologram.delta","delta":"a"}"#.into()),
    ] {
        streamed(path, STREAM, &[(70, event), (90, DONE.into())]).assert(json!({"ttft_ms": 70}));
    }
}

#[test]
fn text_that_was_streamed_is_not_counted_again_when_it_is_done() {
    let events = [
        (70, r#"{"type":"response.output_text.delta","delta":"a"}"#),
        (90, r#"{"type":"response.output_text.done","text":"a"}"#),
        (90, COMPLETED),
    ];
    streamed(RESPONSES, STREAM, &events).assert(json!({"sequences": [{"chunks": 1}]}));
}

#[test]
fn an_index_that_counts_chunks_is_one_sequence() {
    let chunk = |index: u32| json!({"choices": [{"index": index, "delta": {"content": "a"}}]});
    let chunks = (0..4).map(|index| (100 + index * 10, chunk(index).to_string()));
    let found = streamed(CHAT, STREAM, &chunks.chain([(130, DONE.into())]).collect::<Vec<_>>());
    assert_eq!(found.first_tokens, [100.0]);
    found.assert(json!({"sequences": [{"chunks": 4, "tpot_ms": 10}]}));
}

#[test]
fn the_last_event_needs_no_blank_line_if_the_body_ends_well() {
    let mut rig = post(RESPONSES, STREAM);
    rig.events(&[(70, r#"{"type":"response.output_text.delta","delta":"a"}"#)]);
    rig.bytes(90, format!("data: {COMPLETED}\n"));
    rig.end().assert(json!({"outcome": "ok", "usage": {"input_tokens": 5}, "duration_ms": 90}));
}

#[test]
fn a_stream_is_measured_whatever_its_content_type() {
    let typed = |name| vec![("content-type", name)];
    for headers in [typed("text/plain"), typed("application/json"), vec![]] {
        let mut rig = post(CHAT, STREAM);
        rig.head(200, &headers).bytes(70, format!("data: {}\n\n", content("a")));
        let found = rig.bytes(90, "data: [DONE]\n\n").end();
        found.assert(json!({"outcome": "ok", "unmeasured": null, "ttft_ms": 70}));
    }
}
