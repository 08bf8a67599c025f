//! Who is blamed when a request fails, and what is no generation at all.

use record::Outcome;
use serde_json::json;
use tokenclock_core::meter::Ending;

use crate::rig::{CHAT, DONE, STREAM, Setup, content, post, streamed, unary};

#[test]
fn an_error_before_any_chunk_is_judged_by_its_own_code_or_type() {
    for (error, outcome) in [
        (json!({"code": 400}), "rejected"),
        (json!({"type": "BadRequestError"}), "rejected"),
        (json!({"type": "invalid_request_error", "code": "context_length_exceeded"}), "rejected"),
        (json!({"code": "429"}), "overloaded"),
        (json!({"type": "overloaded_error"}), "overloaded"),
        (json!({"code": "ModelRateLimitReached"}), "overloaded"),
        (json!({"code": 500, "message": "invalid state"}), "upstream_error"),
        (json!("it broke"), "upstream_error"),
    ] {
        let event = json!({"type": "error", "error": error}).to_string();
        for (path, request) in [
            (CHAT, STREAM),
            ("/v1/messages", STREAM),
            ("/v1/responses", STREAM),
            ("/generate", r#"{"text":"a","stream":true}"#),
            ("/completion", STREAM),
        ] {
            println!("{path} {event}");
            streamed(path, request, &[(5, &event)]).assert(json!({"outcome": outcome}));
        }
        streamed(CHAT, STREAM, &[(5, content("a")), (6, event)])
            .assert(json!({"outcome": "upstream_error"}));
    }
}

#[test]
fn two_statuses_mean_something_else_than_their_class() {
    for (status, outcome) in [(424, "upstream_error"), (529, "overloaded"), (422, "rejected")] {
        post(CHAT, STREAM).head(status, &[]).end().assert(json!({"outcome": outcome}));
    }
}

#[test]
fn a_failure_may_be_named_only_by_how_it_ended() {
    for (reason, outcome) in [
        ("insufficient_system_resource", "upstream_error"),
        ("abort", "upstream_error"),
        ("network_error", "upstream_error"),
        ("ENGINE_FAILURE", "upstream_error"),
        ("content_filter", "ok"),
        ("end_of_thought", "ok"),
    ] {
        let finish = json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]});
        streamed(CHAT, STREAM, &[(5, content("a")), (6, finish.to_string()), (6, DONE.into())])
            .assert(json!({"outcome": outcome}));
        let finish = json!({"type": "message_delta", "delta": {"stop_reason": reason}});
        streamed("/v1/messages", STREAM, &[(6, finish.to_string())])
            .assert(json!({"outcome": outcome}));
    }
    let cancelled = r#"{"type":"response.completed","response":{"status":"cancelled"}}"#;
    streamed("/v1/responses", STREAM, &[(5, cancelled)])
        .assert(json!({"outcome": "upstream_error"}));
}

#[test]
fn a_deadline_that_the_server_noticed_first_is_the_clients_leaving() {
    let call = || {
        let setup = Setup { headers: vec![("grpc-timeout", "2S")], ..Setup::default() };
        setup.call("/vllm.grpc.engine.VllmEngine/Generate")
    };
    call().bytes(2000, "").end_call(4).assert(json!({"outcome": "cancelled"}));
    let reset = Ending::Failed(Outcome::Truncated, "reset");
    call().stop(2001, reset).assert(json!({"outcome": "cancelled", "duration_ms": 2001}));
    call().bytes(500, "").end_call(4).assert(json!({"outcome": "upstream_error"}));
}

#[test]
fn a_stream_with_no_output_and_no_finish_is_truncated() {
    streamed(CHAT, STREAM, &[(5, DONE)]).assert(json!({"outcome": "truncated"}));
    let empty = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;
    streamed(CHAT, STREAM, &[(5, empty), (5, DONE)]).assert(json!({"outcome": "ok"}));
}

#[test]
fn a_reply_that_only_acknowledges_is_no_generation() {
    for found in [
        unary("/v1/responses", r#"{"background":true}"#, r#"{"id":"r","status":"queued"}"#),
        unary(
            "/api/generate",
            r#"{"model":"m"}"#,
            r#"{"response":"","done":true,"done_reason":"load"}"#,
        ),
        post(CHAT, STREAM).head(101, &[]).end(),
        post(CHAT, STREAM).head(202, &[]).end(),
    ] {
        assert_eq!((found.records, found.other_traffic), (vec![], vec![Outcome::Ok]));
    }
}
