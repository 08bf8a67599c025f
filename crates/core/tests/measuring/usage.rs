//! Vendors' many ways of stating counts.

use serde_json::{Value, json};

use crate::rig::{CHAT, DONE, STREAM, content, streamed, unary};

/// Checks a usage object, in a stream and in a whole reply.
#[track_caller]
fn assert_read(usage: Value, expected: Value) {
    let event = json!({"choices": [], "usage": usage}).to_string();
    let expected = json!({"usage": expected});
    streamed(CHAT, STREAM, &[(1, content("a")), (2, event), (2, DONE.into())])
        .assert(expected.clone());
    let choice = json!({"index": 0, "message": {"content": "a"}, "finish_reason": "stop"});
    unary(CHAT, "{}", &json!({"choices": [choice], "usage": usage}).to_string()).assert(expected);
}

#[test]
fn reasoning_beside_the_completion_count_is_output() {
    let details = json!({"reasoning_tokens": 9});
    assert_read(
        json!({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 16, "completion_tokens_details": details}),
        json!({"output_tokens": 11, "reasoning_tokens": 9}),
    );
    assert_read(
        json!({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 37}),
        json!({"output_tokens": 32}),
    );
}

#[test]
fn a_surplus_of_audio_input_is_not() {
    assert_read(
        json!({"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 382, "prompt_audio_seconds": 4}),
        json!({"input_tokens": 5, "output_tokens": 2}),
    );
}

#[test]
fn cached_input_goes_by_many_names() {
    for name in
        ["prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens", "kv_cached_token_count"]
    {
        let usage = json!({"prompt_tokens": 9, "completion_tokens": 2, name: 4, "prompt_cache_miss_tokens": 5});
        assert_read(usage, json!({"input_tokens": 9, "cached_tokens": 4}));
    }
}

#[test]
fn usage_may_be_inside_the_choice_or_only_a_total() {
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 1});
    let choice = json!({"index": 0, "delta": {}, "finish_reason": "length", "usage": usage});
    let events =
        [(1, content("a")), (2, json!({"choices": [choice]}).to_string()), (2, DONE.into())];
    streamed(CHAT, STREAM, &events)
        .assert(json!({"usage": {"input_tokens": 9, "output_tokens": 1}}));
    unary("/v1/embeddings", "{}", r#"{"data":[],"usage":{"total_tokens":7}}"#)
        .assert(json!({"input_tokens": 7}));
}

#[track_caller]
fn assert_anthropic(first: Value, last: Value, expected: Value) {
    let events = [
        json!({"type": "message_start", "message": {"usage": first}}),
        json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last}),
        json!({"type": "message_stop"}),
    ];
    streamed("/v1/messages", STREAM, &events.map(|event| (5, event.to_string())))
        .assert(json!({"usage": expected}));
}

#[test]
fn passes_that_the_totals_leave_out_are_added() {
    let iterations = json!([
        {"type": "compaction", "input_tokens": 9000, "output_tokens": 80},
        {"type": "message", "input_tokens": 100, "output_tokens": 8},
    ]);
    assert_anthropic(
        json!({"input_tokens": 100}),
        json!({"input_tokens": 100, "output_tokens": 8, "iterations": iterations}),
        json!({"input_tokens": 9100, "output_tokens": 88}),
    );
}

#[test]
fn a_filler_zero_replaces_no_count() {
    assert_anthropic(
        json!({"input_tokens": 15}),
        json!({"input_tokens": 0, "output_tokens": 8}),
        json!({"input_tokens": 15, "output_tokens": 8}),
    );
}
