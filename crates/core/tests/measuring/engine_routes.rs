//! The HTTP routes that engines serve beside the common ones.

use serde_json::{Value, json};

use crate::rig::{CHAT, DONE, STREAM, content, usage};
use crate::script::Script;

const TOKENS: &str = "/inference/v1/generate";

fn post(path: &'static str, body: Value) -> Script {
    Script::post(path, body.to_string())
}

#[test]
fn an_invocation_is_told_by_its_body() {
    let reply = json!({"choices": [], "usage": {"prompt_tokens": 7}});
    for (body, protocol) in [
        (json!({"messages": [{"content": "Hi"}]}), "openai_chat"),
        (json!({"prompt": [1, 2]}), "openai_completions"),
        (json!({"input": "Hi"}), "openai_embeddings"),
        (json!({"documents": ["a"], "query": "Hi"}), "rerank"),
        (json!({"text_1": "a", "text_2": "b"}), "score"),
    ] {
        let expected = json!({"protocol": protocol, "outcome": "ok", "input_tokens": 7});
        post("/invocations", body).json(&reply).assert(expected);
    }
    post("/invocations", json!({"inputs": "Hi", "stream": true}))
        .typed("application/jsonlines")
        .bytes(80, json!({"token": {"text": "a"}, "generated_text": "a"}).to_string())
        .run()
        .assert(json!({"protocol": "tgi", "outcome": "ok", "ttft_ms": 80}));
    let other = post("/invocations", json!({"instances": [[1.5]]})).json("[0.2]");
    assert_eq!((other.records.len(), other.other_traffic.len()), (0, 1));
}

#[test]
fn a_batch_of_conversations_has_a_sequence_for_each() {
    let choice =
        |index| json!({"index": index, "message": {"content": "a"}, "finish_reason": "stop"});
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 4});
    post(
        "/v1/chat/completions/batch",
        json!({"messages": [[{"content": "a"}, {"content": "b"}], []]}),
    )
    .json(json!({"choices": [choice(0), choice(1)], "usage": usage}))
    .assert(json!({
        "protocol": "openai_chat_batch", "outcome": "ok", "sequences_requested": 2,
        "usage": {"input_tokens": 9, "output_tokens": 4}, "sequences": [{}, {}],
    }));
}

fn ids(index: u32, ids: &[u32], reason: Option<&str>) -> String {
    json!({"choices": [{"index": index, "token_ids": ids, "finish_reason": reason}]}).to_string()
}

#[test]
fn token_ids_go_in_and_come_out() {
    let request = |n| json!({"token_ids": [1, 2, 3], "sampling_params": {"n": n}, "stream": true});
    let events = [
        (100, ids(1, &[4], None)),
        (110, ids(0, &[4], Some("stop"))),
        (140, ids(1, &[5, 6], Some("length"))),
        (141, usage(3, 4)),
        (141, DONE.into()),
    ];
    post(TOKENS, request(2)).events(&events).assert(json!({
        "protocol": "vllm_tokens", "outcome": "ok", "usage": {"input_tokens": 3, "output_tokens": 4},
        "sequences": [{"output_tokens": 1}, {"ttft_ms": 100, "tpot_ms": 20, "output_tokens": 3}],
    }));
    post(TOKENS, json!({"token_ids": [1, 2]})).json(ids(0, &[4, 5, 6], Some("stop"))).assert(json!({
        "stream": false, "input_tokens": 2, "sequences": [{"output_tokens": 3, "finish_reason": "stop"}],
    }));
    let refusal = json!({"error": {"message": "too long", "code": 400}}).to_string();
    for (event, outcome) in [(refusal, "rejected"), (ids(0, &[], Some("abort")), "upstream_error")]
    {
        post(TOKENS, request(1)).events(&[(9, event)]).assert(json!({"outcome": outcome}));
    }
}

#[test]
fn sglang_generates_from_embeddings_whose_numbers_are_no_token_ids() {
    let frame = |total: u32, reason: Value| json!({"text": "a", "meta_info": {"completion_tokens": total, "finish_reason": reason}});
    let prompt = json!([[0.1, -2e-3], [0.3, 0.4], [0.5, 0.6]]);
    post("/generate", json!({"input_embeds": prompt, "stream": true}))
        .events(&[(100, frame(1, Value::Null)), (120, frame(3, json!({"type": "length"})))])
        .assert(json!({
            "protocol": "sglang", "outcome": "ok", "input_tokens": null, "sequences": [{"tpot_ms": 10}],
        }));
    let whole = frame(2, json!({"type": "stop"}));
    post("/generate", json!({"input_embeds": [prompt, prompt]}))
        .json(json!([whole, whole]))
        .assert(json!({"outcome": "ok", "sequences_requested": 2, "usage": {"output_tokens": 4}}));
}

#[test]
fn pooling_has_a_duration_an_outcome_and_input_tokens() {
    let usage = json!({"prompt_tokens": 12, "total_tokens": 12, "completion_tokens": 0});
    let scored = |tokens| json!({"score": 0.5, "meta_info": {"prompt_tokens": tokens}});
    for (path, protocol, reply, input) in [
        ("/v2/rerank", "rerank", json!({"results": [{}], "usage": {"total_tokens": 12}}), Some(12)),
        ("/v1/reranking", "rerank", json!({"meta": {"tokens": {"input_tokens": 12.0}}}), Some(12)),
        ("/rerank", "rerank", json!({"meta": {"billed_units": {"search_units": 1}}}), None),
        ("/v1/rerank", "rerank", json!([scored(5), scored(7)]), Some(12)),
        ("/v1/rerank", "rerank", json!([scored(5), {"score": 0.1}]), None),
        ("/v1/score", "score", json!({"scores": [[0.5]]}), None),
        ("/classify", "classify", json!({"data": [{}], "usage": usage}), Some(12)),
        ("/pooling", "pooling", json!({"data": [{}], "usage": usage}), Some(12)),
    ] {
        post(path, json!({"model": "m", "query": "a", "stream": true})).json(reply).assert(json!({
            "protocol": protocol, "model": "m", "stream": false, "outcome": "ok", "unmeasured": null,
            "duration_ms": 500, "input_tokens": input, "sequences": [],
        }));
    }
    let refused = post("/score", json!({})).json(json!({"object": "error", "code": 400}));
    refused.assert(json!({"outcome": "rejected"}));
}

#[test]
fn pooling_may_state_its_count_in_a_header() {
    let by_vllm = ("metadata", r#"{"usage":{"prompt_tokens":12}}"#);
    for (content_type, count, body) in [
        ("application/json", ("x-compute-tokens", "12"), &b"[{\"score\":1}]"[..]),
        ("application/octet-stream", by_vllm, b"{\0\xff"),
    ] {
        for path in ["/pooling", "/invocations"] {
            let script =
                post(path, json!({"query": "a"})).head(&[("content-type", content_type), count]);
            let expected = json!({"outcome": "ok", "unmeasured": null, "input_tokens": 12});
            script.bytes(9, body).run().assert(expected);
        }
    }
}

#[test]
fn zstd_is_read_in_both_directions() {
    use std::io::Write;

    let request = zstd::encode_all(STREAM.as_bytes(), 3).unwrap();
    let mut script = Script::post(CHAT, request)
        .sent_with("content-encoding", "zstd")
        .head(&[("content-encoding", "zstd")]);
    let mut encoder = zstd::Encoder::new(Vec::new(), 3).unwrap();
    for (ms, event) in [(100, content("a")), (120, content("b")), (121, DONE.into())] {
        write!(encoder, "data: {event}\n\n").unwrap();
        encoder.flush().unwrap();
        script = script.bytes(ms, std::mem::take(encoder.get_mut()));
    }
    let sequence = json!({"ttft_ms": 100, "tpot_ms": 20});
    script.run().assert(json!({"model": "m", "outcome": "ok", "sequences": [sequence]}));
}
