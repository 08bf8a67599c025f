//! Wrong measurements that users of similar tools have reported, and the definitions behind them.

use record::Outcome;
use serde_json::json;
use tokenclock_core::meter::Ending;

use crate::rig::*;

#[test]
fn a_role_event_is_not_a_token() {
    for role in [r#"{"role":"assistant","content":null}"#, r#"{"role":"assistant","content":""}"#] {
        let found =
            streamed(CHAT, STREAM, &[(5, &*delta(role)), (200, &content("Hi")), (210, DONE)]);
        assert_eq!((found.first_tokens, found.gaps), (vec![200.0], vec![]));
    }
}

#[test]
fn reasoning_is_output_and_the_first_answer_token_has_its_own_figure() {
    for thought in [
        r#"{"reasoning":"Okay"}"#,
        r#"{"reasoning_content":"Okay"}"#,
        r#"{"reasoning":"Okay","reasoning_content":"Okay"}"#,
    ] {
        let events = [(100, &*delta(thought)), (2000, &content(" Hi")), (2000, DONE)];
        let found = Setup::with_tokenizer().post(CHAT, STREAM).events(&events).end();
        found
            .assert(json!({"ttft_ms": 100, "sequences": [{"first_answer_ms": 2000, "chunks": 2}]}));
        assert_eq!((found.first_answers, found.texts), (vec![2000.0], vec!["Okay Hi".into()]));
    }
}

#[test]
fn tool_calls_are_output() {
    let call =
        |function| delta(&json!({"tool_calls": [{"index": 0, "function": function}]}).to_string());
    let events = [
        (90, call(json!({"arguments": ""}))),
        (100, call(json!({"name": "weather", "arguments": ""}))),
        (120, call(json!({"arguments": "{\"city\":"}))),
        (150, call(json!({"arguments": "\"Rome\"}"}))),
    ];
    let found = streamed(CHAT, STREAM, &events);
    assert_eq!((found.first_tokens, found.gaps), (vec![100.0], vec![20.0, 30.0]));
}

#[test]
fn messages_marks_its_first_token_and_running_usage_is_not_added_up() {
    let events = [
        (
            5,
            r#"{"type":"message_start","message":{"id":"msg_1","usage":{"input_tokens":3,"cache_creation_input_tokens":4,"output_tokens":1}}}"#,
        ),
        (6, r#"{"type":"ping"}"#),
        (
            100,
            r#"{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Hi"}}"#,
        ),
        (
            2000,
            r#"{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":null,"output_tokens":15}}"#,
        ),
        (2000, r#"{"type":"message_stop"}"#),
    ];
    streamed("/v1/messages", STREAM, &events).assert(json!({
        "ttft_ms": 100, "duration_ms": 2000, "request_id": "msg_1",
        "usage": {"input_tokens": 7, "output_tokens": 15},
    }));
    let cancelled = post("/v1/messages", STREAM).events(&events[..3]).stop(150, Ending::ClientLeft);
    cancelled.assert(
        json!({"usage": {"output_tokens": null}, "sequences": [{"token_source": "chunks"}]}),
    );
}

#[test]
fn a_stream_that_cannot_be_read_gives_no_sample() {
    for body in [
        "data: {oops\n\n",
        "data: {\"foo\":1}\n\ndata: [DONE]\n\n",
        "<html>\n</html>\n",
        "plain text",
    ] {
        let found = post(CHAT, STREAM).typed("text/event-stream").bytes(2000, body).end();
        found.assert(json!({"outcome": "ok", "unmeasured": "malformed_reply", "ttft_ms": null, "sequences": []}));
        assert!(found.first_tokens.is_empty(), "{body}");
    }
    post(CHAT, STREAM)
        .typed("text/html")
        .bytes(1, "x")
        .end()
        .assert(json!({"unmeasured": "unsupported_format"}));
    unary(CHAT, "{}", "{\"choices\":[")
        .assert(json!({"outcome": "ok", "unmeasured": "malformed_reply"}));
}

#[test]
fn samples_before_an_unreadable_event_stay_but_no_count_is_made_up() {
    let found = streamed(
        CHAT,
        STREAM,
        &[(100, &*content("a")), (110, &content("b")), (120, "?"), (130, &content("c"))],
    );
    found.assert(json!({"ttft_ms": 100, "sequences": [{"output_tokens": null, "tpot_ms": null, "max_gap_ms": null}]}));
    assert_eq!(found.gaps, [10.0]);
}

#[test]
fn an_event_with_four_tokens_gives_four_token_gaps_and_one_chunk_gap() {
    let event = r#"{"choices":[{"index":0,"delta":{"content":"abcd"},"token_ids":[1,2,3,4]}]}"#;
    let found = streamed(CHAT, STREAM, &[(100, event), (140, event), (180, event), (180, DONE)]);
    found.assert(
        json!({"sequences": [{"tpot_ms": 10, "output_tokens": 12, "token_source": "server"}]}),
    );
    assert_eq!((found.token_gaps, found.gaps), (vec![(10.0, 4); 2], vec![40.0; 2]));
}

#[test]
fn chunks_with_one_stamp_are_one_arrival() {
    let mut events = [100, 100, 130, 130, 130].map(|ms| (ms, content("a"))).to_vec();
    events.push((130, DONE.into()));
    let found = streamed(CHAT, STREAM, &events);
    found.assert(json!({"sequences": [{"tpot_ms": 10, "chunks": 5}]}));
    assert_eq!((found.token_gaps, found.gaps), (vec![(10.0, 3)], vec![0.0, 30.0, 0.0, 0.0]));
}

#[test]
fn the_wait_for_the_first_token_is_not_in_the_per_token_average() {
    let mut events: Vec<_> = (0..=10).map(|n| (1000 + 10 * n, content("a"))).collect();
    events.push((1500, DONE.into()));
    streamed(CHAT, STREAM, &events)
        .assert(json!({"duration_ms": 1500, "sequences": [{"tpot_ms": 10}]}));
}

#[test]
fn reasoning_that_was_billed_but_never_streamed_is_not_in_the_per_token_average() {
    let usage = r#"{"choices":[],"usage":{"completion_tokens":503,"completion_tokens_details":{"reasoning_tokens":500}}}"#;
    let events = [
        (900, &*content("a")),
        (910, &content("b")),
        (920, &content("c")),
        (920, usage),
        (920, DONE),
    ];
    streamed(CHAT, STREAM, &events)
        .assert(json!({"sequences": [{"tpot_ms": 10, "output_tokens": 503}]}));
}

#[test]
fn the_tokenizer_sees_the_whole_text_once() {
    let request = r#"{"stream":true,"messages":[{"role":"user","content":[{"type":"text","text":"Hi \u00e9"}]}]}"#;
    let events =
        [(100, &*content("Hel")), (110, &content("lo")), (120, &content(" world")), (120, DONE)];
    let found = Setup::with_tokenizer().post(CHAT, request).events(&events).end();
    found.assert(
        json!({"sequences": [{"output_tokens": 2, "token_source": "tokenizer", "tpot_ms": 20}]}),
    );
    assert_eq!((found.prompts, found.texts), (vec!["Hi é".into()], vec!["Hello world".into()]));
}

#[test]
fn a_usage_event_cut_anywhere_gives_the_same_counts() {
    for line_end in ["\n", "\r\n"] {
        let body = format!("data: {}{line_end}{line_end}", usage(4, 2));
        for cut in 0..body.len() {
            let mut rig = post(CHAT, STREAM);
            rig.events(&[(1, content("a"))]).bytes(2, &body[..cut]).bytes(3, &body[cut..]);
            rig.bytes(3, "data: [DONE]\n\n")
                .end()
                .assert(json!({"usage": {"input_tokens": 4, "output_tokens": 2}}));
        }
    }
}

#[test]
fn keep_alive_comments_are_neither_timed_nor_faults() {
    let mut rig = post(CHAT, STREAM);
    rig.typed("text/event-stream").bytes(10, ": keep-alive\n\n").bytes(20, ":\n\n");
    let found = rig.bytes(300, format!("data: {}\n\ndata: [DONE]\n\n", content("Hi"))).end();
    found.assert(json!({"outcome": "ok", "unmeasured": null, "ttft_ms": 300}));
}

#[test]
fn an_error_inside_a_successful_stream_is_an_upstream_error() {
    let events = [
        (100, &*content("a")),
        (110, &content("b")),
        (150, r#"{"error":{"message":"my prompt"}}"#),
        (150, DONE),
    ];
    let failed = json!({"outcome": "upstream_error", "error": "the reply reported an error", "duration_ms": 150});
    streamed(CHAT, STREAM, &events[2..]).assert(failed.clone()).assert(json!({"sequences": []}));
    let produced = json!({"sequences": [{"output_tokens": 2, "tpot_ms": null, "max_gap_ms": 40}]});
    streamed(CHAT, STREAM, &events).assert(failed).assert(produced);
}

#[test]
fn leaving_before_the_head_is_one_cancelled_request_and_an_abandoned_wait() {
    let found = post(CHAT, STREAM).stop(1000, Ending::ClientLeft);
    found.assert(json!({"outcome": "cancelled", "status": null, "ttft_ms": null, "duration_ms": 1000, "model": "m"}));
    assert!(found.record().is_abandoned_wait() && found.first_tokens.is_empty());
}

#[test]
fn the_first_terminal_fact_decides_the_outcome() {
    let finish = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;
    let broke = Ending::Failed(Outcome::Truncated, "broke");
    for (last, ending, outcome, duration) in [
        (DONE, broke, "ok", 20),
        (finish, Ending::BodyEnded, "ok", 99),
        (finish, Ending::ClientLeft, "ok", 20),
        (finish, broke, "truncated", 99),
        (&content("b"), Ending::BodyEnded, "truncated", 99),
        (&content("b"), Ending::ClientLeft, "cancelled", 99),
    ] {
        let found = post(CHAT, STREAM).events(&[(10, &*content("a")), (20, last)]).stop(99, ending);
        found.assert(json!({"outcome": outcome, "duration_ms": duration}));
    }
    for (status, outcome) in
        [(307, "rejected"), (404, "rejected"), (429, "overloaded"), (503, "upstream_error")]
    {
        post(CHAT, STREAM)
            .head(status, &[])
            .end()
            .assert(json!({"outcome": outcome, "status": status, "stream": true}));
    }
}

#[test]
fn backpressure_leaves_out_the_figures_that_it_touched() {
    let mut rig = post(CHAT, STREAM);
    rig.events(&[(100, content("a")), (110, content("b"))]).observer.set_backpressure(true);
    let found = rig.bytes(5000, format!("data: {}\n\ndata: [DONE]\n\n", content("c"))).end();
    found.assert(json!({
        "outcome": "ok", "unmeasured": "backpressure", "ttft_ms": 100, "duration_ms": null,
        "sequences": [{"tpot_ms": null, "max_gap_ms": null, "output_tokens": 3}],
    }));
    assert_eq!((found.gaps, found.token_gaps, found.excused), (vec![10.0], vec![(10.0, 1)], true));
}

#[test]
fn a_request_for_a_stream_that_gets_one_document_has_no_first_token() {
    let reply = r#"{"choices":[{"index":0,"message":{"content":"a b"},"finish_reason":"stop"}]}"#;
    unary(CHAT, STREAM, reply)
        .assert(json!({"stream": false, "ttft_ms": null, "sequences": [{"output_tokens": 2}]}));
    let without_tokenizer = post(CHAT, "{}").typed("application/json").bytes(5, reply).end();
    without_tokenizer.assert(
        json!({"usage": null, "sequences": [{"output_tokens": null, "token_source": null}]}),
    );
}

#[test]
fn an_unreadable_event_hides_neither_the_end_marker_nor_an_error() {
    for (last, outcome) in [(DONE, "ok"), (r#"{"error":"x"}"#, "upstream_error")] {
        let found =
            post(CHAT, STREAM).events(&[(1, "ping"), (2, last)]).stop(3, Ending::ClientLeft);
        found.assert(json!({"outcome": outcome, "unmeasured": "malformed_reply"}));
    }
}

#[test]
fn a_choice_may_have_both_a_delta_and_a_message() {
    let both = r#"{"choices":[{"index":0,"delta":{"content":"b"},"message":{"content":"a b"}}]}"#;
    let found = Setup::with_tokenizer().post(CHAT, STREAM).events(&[(1, both), (2, DONE)]).end();
    assert_eq!(
        (found.texts, unary(CHAT, "{}", both).texts),
        (vec!["b".into()], vec!["a b".into()])
    );
}
