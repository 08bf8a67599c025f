//! Replies recorded from vLLM, Triton, OPEA and Dynamo. The figures were read from the files by a
//! separate script.

use serde_json::{Value, json};

use crate::captures::Capture;

/// Name, TTFT, output tokens, and the time from the first chunk to the last over the tokens in it.
#[rustfmt::skip]
const STREAMS: &[(&str, f64, u64, f64)] = &[
    ("dynamo-chat-stream", 19.32, 12, 5.78),
    ("dynamo-chat-stream-nvext-timing", 19.63, 12, 5.74),
    ("dynamo-chat-stream-usage", 19.4, 12, 5.79),
    ("dynamo-completions-stream-prompt-array", 19.49, 12, 7.2),
    ("opea-chatqna-stream", 211.73, 10, 24.95),
    ("opea-chatqna-stream-openai-frames", 208.45, 10, 24.99),
    ("triton-generate-stream", 204.94, 10, 25.0),
    ("triton-generate-stream-separate-final", 202.8, 10, 24.94),
    ("triton-grpc-stream", 211.68, 10, 25.45),
    ("triton-grpc-stream-separate-final", 211.32, 10, 24.85),
    ("vllm-chat-stream", 136.13, 12, 56.07),
    ("vllm-chat-stream-continuous-usage", 156.49, 12, 68.04),
    ("vllm-chat-stream-echo", 198.61, 12, 78.05),
    ("vllm-chat-stream-interval4-usage", 92.87, 33, 42.53),
    ("vllm-chat-stream-n2", 183.43, 12, 51.29),
    ("vllm-chat-stream-per-request-metrics-queued", 1386.99, 16, 36.67),
    ("vllm-chat-stream-token-ids", 113.77, 12, 51.96),
    ("vllm-chat-stream-usage", 165.67, 12, 87.48),
    ("vllm-inference-generate-stream", 37.37, 12, 30.28),
    ("vllm-invocations-stream", 80.16, 12, 37.65),
    ("vllm-completions-stream", 42.93, 12, 45.48),
    ("vllm-completions-stream-echo", 51.8, 12, 52.12),
    ("vllm-completions-stream-force-usage", 44.07, 16, 30.15),
    ("vllm-completions-stream-stop-ids", 55.98, 24, 42.15),
    ("vllm-completions-stream-stop-usage", 256.43, 24, 45.04),
    ("vllm-grpc-stream", 117.24, 12, 133.6),
    ("vllm-grpc-stream-ids", 399.81, 12, 722.5),
    ("vllm-messages-stream", 88.83, 12, 38.32),
    ("vllm-responses-stream", 159.32, 16, 38.36),
];

/// Name, and the pace that the engine had.
const WITHHELD: &[(&str, f64)] = &[
    ("vllm-chat-stream-tool-required", 47.6),
    ("vllm-completions-stream-cjk", 63.0),
    ("vllm-completions-stream-multibyte", 64.3),
];

fn others() -> Vec<(&'static str, Value)> {
    let whole = |input: u32, output: u32| {
        let usage = json!({"input_tokens": input, "output_tokens": output});
        json!({"outcome": "ok", "stream": false, "ttft_ms": null, "usage": usage})
    };
    let uncounted = json!({"outcome": "ok", "stream": false, "ttft_ms": null, "usage": null});
    let refused = json!({"outcome": "rejected", "ttft_ms": null});
    let ended = |outcome: &str, ttft: f64| json!({"outcome": outcome, "ttft_ms": ttft});
    let twelve = json!({"output_tokens": 12, "token_source": "server"});
    vec![
        ("dynamo-chat-nonstream", whole(36, 12)),
        ("dynamo-error-model", refused.clone()),
        ("opea-chatqna-llm-failed", json!({"outcome": "truncated", "ttft_ms": null})),
        ("opea-chatqna-nonstream", uncounted.clone()),
        ("triton-generate", uncounted.clone()),
        ("triton-generate-error-input", refused.clone()),
        ("triton-generate-error-model", refused.clone()),
        ("triton-generate-stream-error", ended("upstream_error", 204.44)),
        ("triton-generate-stream-unstreamed", uncounted),
        ("triton-grpc-error-model", refused.clone()),
        ("triton-grpc-stream-error", ended("upstream_error", 208.47)),
        ("triton-grpc-stream-no-final", ended("ok", 211.62)),
        ("vllm-chat-batch", whole(72, 24)),
        ("vllm-chat-nonstream", whole(36, 12)),
        ("vllm-chat-nonstream-per-request-metrics", whole(36, 16)),
        ("vllm-chat-stream-engine-sigterm", ended("truncated", 181.97)),
        ("vllm-completions-stream-echo-logprobs", ended("ok", 72.94)),
        ("vllm-error-bad-schema", refused.clone()),
        ("vllm-error-json", refused.clone()),
        ("vllm-error-model", refused.clone()),
        ("vllm-grpc-abort", ended("upstream_error", 1572.79)),
        ("vllm-grpc-cancel", ended("cancelled", 373.71)),
        ("vllm-grpc-error-overflow", refused),
        ("vllm-grpc-nonstream", json!({"stream": false, "sequences": [twelve]})),
        ("vllm-grpc-nonstream-n2", json!({"stream": false, "sequences": [twelve, twelve]})),
        ("vllm-grpc-stream-n2", json!({"ttft_ms": 1831.12, "sequences": [twelve, twelve]})),
        ("vllm-responses-nonstream", whole(36, 16)),
    ]
}

pub fn names() -> Vec<&'static str> {
    let tables = STREAMS.iter().map(|row| row.0).chain(WITHHELD.iter().map(|row| row.0));
    tables.chain(others().into_iter().map(|row| row.0)).collect()
}

#[test]
fn streams_have_their_first_token_count_and_pace() {
    for (name, ttft, tokens, tpot) in STREAMS {
        println!("{name}");
        let found = Capture::load(name).without_tokenizer();
        found.assert(json!({"outcome": "ok", "unmeasured": null, "ttft_ms": ttft}));
        let sequence = &found.record().sequences[0];
        assert_eq!(sequence.output_tokens, Some(*tokens));
        assert!((sequence.tpot_ms.unwrap() / tpot - 1.0).abs() < 0.002, "{sequence:?}");
    }
}

#[test]
fn a_pace_that_cannot_be_known_is_withheld_and_its_bounds_hold_the_engines() {
    for (name, truth) in WITHHELD.iter().chain(&[("llamacpp-chat-stream-tool-call", 49.1)]) {
        let found = Capture::load(name).without_tokenizer();
        let withheld = json!({"tpot_ms": null, "withheld": {"tpot": "unplaced_tokens"}});
        found.assert(json!({"outcome": "ok", "unmeasured": null, "sequences": [withheld]}));
        let [low, high] = found.record().sequences[0].bounds_ms.tpot.unwrap();
        assert!((low * 0.98..=high * 1.02).contains(truth), "{name}: {low} to {high}");
    }
}

#[test]
fn whole_replies_and_failures_have_their_outcomes() {
    for (name, expected) in others() {
        println!("{name}");
        Capture::load(name).whole().assert(expected);
    }
}

#[test]
fn a_stated_token_is_the_first_token_though_the_answer_comes_later() {
    let sequence = json!({"ttft_ms": 44.07, "first_answer_ms": 195.1});
    let found = Capture::load("vllm-completions-stream-force-usage").whole();
    found.assert(json!({"sequences": [sequence]}));
}

#[test]
fn chunks_of_several_tokens_say_how_many() {
    let found = Capture::load("vllm-chat-stream-interval4-usage").whole();
    found.assert(json!({"sequences": [{"chunks": 9, "tokens_per_chunk": 4}]}));
}
