//! What engines state about their own time, and what a request allows them.

use serde_json::json;

use crate::rig::*;

#[test]
fn each_engines_own_times_are_kept_from_streams_and_whole_replies() {
    let choice = r#""choices":[{"index":0,"message":{"content":"a"},"finish_reason":"stop"}]"#;
    let dynamo = r#""nvext":{"timing":{"prefill_wait_time_ms":1,"prefill_time_ms":2,"ttft_ms":3,"total_time_ms":7.5}}"#;
    for (path, members, [queue, prefill, decode, load]) in [
        (CHAT, format!(r#"{choice},"metrics":{{"queue_time_ms":1,"time_to_first_token_ms":2,"generation_time_ms":3}}"#), [Some(1.0), Some(2.0), Some(3.0), None]),
        (CHAT, format!(r#"{choice},"timings":{{"prompt_ms":2,"predicted_ms":-1}}"#), [None, Some(2.0), None, None]),
        (CHAT, format!("{choice},{dynamo}"), [Some(1.0), Some(2.0), Some(4.5), None]),
        ("/completion", r#""content":"a","stop":true,"timings":{"prompt_ms":2,"predicted_ms":3}"#.into(), [None, Some(2.0), Some(3.0), None]),
        ("/api/chat", r#""done":true,"load_duration":8000000000,"prompt_eval_duration":2000000,"eval_duration":3500000"#.into(), [None, Some(2.0), Some(3.5), Some(8000.0)]),
    ] {
        for body in [format!("{{{members}}}"), format!("data: {{{members}}}\n\ndata: [DONE]\n\n")] {
            let mut rig = Setup::default().post(path, STREAM);
            rig.observer.reply_head(http::StatusCode::OK, &Default::default(), at(0));
            rig.observer.reply_data(body.as_bytes(), at(10));
            rig.observer.reply_end(None, at(10));
            let timing = json!({"queue_ms": queue, "prefill_ms": prefill, "decode_ms": decode, "load_ms": load});
            rig.so_far().assert(json!({"server_timing": timing}));
        }
    }
}

#[test]
fn tgi_states_its_queue_in_a_header() {
    let mut rig = Setup::default().post("/generate", r#"{"inputs":"a"}"#);
    let headers =
        [(http::HeaderName::from_static("x-queue-time"), 12.into())].into_iter().collect();
    rig.observer.reply_head(http::StatusCode::OK, &headers, at(0));
    rig.observer.reply_end(None, at(10));
    rig.so_far().assert(json!({"server_timing": {"queue_ms": 12}}));
}

#[test]
fn the_output_limit_is_read_under_each_of_its_names() {
    for (path, body) in [
        (CHAT, r#"{"max_tokens":1,"max_completion_tokens":7}"#),
        ("/v1/responses", r#"{"max_output_tokens":7}"#),
        ("/v1/messages", r#"{"max_tokens":7}"#),
        ("/api/chat", r#"{"options":{"num_predict":7}}"#),
        ("/completion", r#"{"n_predict":7}"#),
        ("/generate", r#"{"inputs":"a","parameters":{"max_new_tokens":7}}"#),
        ("/generate", r#"{"text":"a","sampling_params":{"max_new_tokens":7}}"#),
    ] {
        let mut rig = Setup::default().post(path, body);
        rig.observer.reply_end(None, at(10));
        rig.so_far().assert(json!({"max_tokens": 7, "request_bytes": body.len()}));
    }
}
