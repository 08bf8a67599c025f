//! Each HTTP dialect and server quirk for which there is no capture, from its documented format.

use serde_json::json;

use crate::rig::*;

#[test]
fn every_kind_of_chat_output_is_a_chunk_and_nothing_else_is() {
    for (fields, is_chunk) in [
        (r#"{"refusal":"No"}"#, true),
        (r#"{"audio":{"data":"AAAA"}}"#, true),
        (r#"{"function_call":{"name":"f"}}"#, true),
        (r#"{"tool_calls":{"function":{"arguments":"{"}}}"#, true),
        (r#"{"reasoning_details":[{"type":"reasoning.encrypted","data":"x"}]}"#, true),
        (r#"{"content":[{"type":"text","text":"a"}]}"#, true),
        (r#"{"content":[{"type":"thinking","thinking":[{"type":"text","text":"a"}]}]}"#, true),
        (r#"{"audio":{"id":"a"},"tool_calls":[],"reasoning_details":[]}"#, false),
        (r#"{"hidden_states":[0.5]}"#, false),
        ("null", false),
    ] {
        let found = streamed(CHAT, STREAM, &[(10, &*delta(fields)), (20, DONE)]);
        assert_eq!(
            (found.first_tokens.len(), found.record().unmeasured),
            (is_chunk.into(), None),
            "{fields}"
        );
    }
}

#[test]
fn each_servers_way_of_failing_in_mid_stream_is_an_error() {
    for (path, request, event) in [
        (CHAT, STREAM, r#"{"object":"error","message":"x"}"#),
        (CHAT, STREAM, r#"{"choices":[{"index":0,"delta":{}}],"error":{"code":502}}"#),
        (CHAT, STREAM, r#"{"choices":[],"x_groq":{"error":"x"}}"#),
        (CHAT, STREAM, r#"{"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}"#),
        ("/v1/responses", STREAM, r#"{"type":"error","code":"x"}"#),
        (
            "/v1/responses",
            STREAM,
            r#"{"type":"response.failed","response":{"error":{"code":"x"}}}"#,
        ),
        ("/v1/messages", STREAM, r#"{"type":"error","error":{"type":"api_error"}}"#),
        ("/api/chat", "{}", r#"{"error":"x"}"#),
        ("/completion", STREAM, r#"{"error":{"code":500}}"#),
        ("/generate_stream", r#"{"inputs":"a"}"#, r#"{"error":"x","error_type":"generation"}"#),
        (
            "/generate",
            r#"{"text":"a","stream":true}"#,
            r#"{"meta_info":{"finish_reason":{"type":"abort"}}}"#,
        ),
        ("/v2/models/m/generate_stream", STREAM, r#"{"error":"x"}"#),
        ("/v1/codegen", "{}", r#"{"error":{"message":"x"}}"#),
    ] {
        streamed(path, request, &[(10, event), (10, DONE)])
            .assert(json!({"outcome": "upstream_error", "unmeasured": null}));
    }
}

#[test]
fn usage_is_found_wherever_a_server_puts_it() {
    let finish = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]"#;
    let usage = r#"{"prompt_tokens":4,"completion_tokens":9,"reasoning_tokens":0}"#;
    for tail in [
        vec![format!(r#"{finish},"x_groq":{{"usage":{usage}}}}}"#)],
        vec![format!(r#"{finish},"usage":{usage}}}"#)],
        // OpenRouter repeats the finished choice beside the usage.
        vec![
            format!("{finish}}}"),
            format!(r#"{{"choices":[{{"index":0,"delta":{{"content":""}}}}],"usage":{usage}}}"#),
        ],
    ] {
        let events =
            [content("a")].into_iter().chain(tail).chain([DONE.into()]).map(|event| (10, event));
        let found = streamed(CHAT, STREAM, &events.collect::<Vec<_>>());
        found.assert(
            json!({"usage": {"input_tokens": 4}, "sequences": [{"chunks": 1, "output_tokens": 9}]}),
        );
    }
}

#[test]
fn tgis_empty_finish_reason_finishes_nothing_and_its_last_usage_is_no_burst() {
    let open = r#"{"choices":[{"index":0,"text":"a","finish_reason":""}]}"#;
    let last = r#"{"choices":[{"index":0,"text":"b","finish_reason":"eos_token"}],"usage":{"prompt_tokens":1,"completion_tokens":3}}"#;
    streamed(COMPLETIONS, STREAM, &[(10, open)]).assert(json!({"outcome": "truncated"}));
    assert_eq!(
        streamed(COMPLETIONS, STREAM, &[(10, open), (20, open), (30, last)]).token_gaps,
        [(10.0, 1); 2]
    );
}

#[test]
fn azure_names_the_model_in_the_path() {
    let events = [
        (1, r#"{"id":"","choices":[],"prompt_filter_results":[]}"#),
        (2, r#"{"id":"c1","choices":[{"index":0,"finish_reason":"content_filter"}]}"#),
        (3, DONE),
    ];
    let found = streamed(
        "/openai/deployments/gpt/chat/completions?key=secret",
        r#"{"stream":true}"#,
        &events,
    );
    found.assert(json!({"model": "gpt", "request_id": "c1", "ttft_ms": null, "path": "/openai/deployments/gpt/chat/completions"}));
}

#[test]
fn an_echoed_prompt_is_not_output() {
    let text = |text| json!({"choices": [{"index": 0, "text": text}]}).to_string();
    for (first, ttft, generated) in [
        ("Once upon", 100, " a time"),
        ("Once upon ago", 5, " ago a time"),
        ("Never", 5, "Never a time"),
    ] {
        let mut rig = Setup::with_tokenizer()
            .post(COMPLETIONS, r#"{"prompt":"Once upon","stream":true,"echo":true}"#);
        let found = rig.events(&[(5, &*text(first)), (100, &text(" a time")), (100, DONE)]).end();
        assert_eq!(found.assert(json!({"ttft_ms": ttft})).texts, [generated]);
    }
    let chat = r#"{"stream":true,"echo":true,"messages":[{"content":"Hi"},{"content":"Well"}]}"#;
    streamed(CHAT, chat, &[(5, &*content("Well")), (100, &content(",")), (100, DONE)])
        .assert(json!({"ttft_ms": 100}));
    let ids = streamed(
        COMPLETIONS,
        r#"{"prompt":[1,2],"stream":true,"echo":true}"#,
        &[(5, &*text("Once")), (6, DONE)],
    );
    ids.assert(json!({"outcome": "ok", "unmeasured": "echoed_prompt", "ttft_ms": null}));
    let whole = unary(COMPLETIONS, r#"{"prompt":"Once","echo":true}"#, &text("Once upon"));
    whole.assert(json!({"sequences": [{"output_tokens": null}]}));
}

#[test]
fn responses_counts_deltas_but_not_their_repeats() {
    let events = [
        (1, r#"{"type":"response.created","response":{"id":"resp_1"}}"#),
        (2, r#"{"type":"response.output_item.added","item":{"type":"reasoning"}}"#),
        (100, r#"{"type":"response.reasoning_summary_text.delta","delta":"Hm"}"#),
        (
            110,
            r#"{"type":"response.output_item.added","item":{"type":"function_call","name":"f"}}"#,
        ),
        (120, r#"{"type":"response.function_call_arguments.delta","delta":"{}"}"#),
        (121, r#"{"type":"response.function_call_arguments.done","arguments":"{}"}"#),
        (122, r#"{"type":"response.shell_call_output_content.delta","delta":"ls"}"#),
        (
            130,
            r#"{"type":"response.incomplete","response":{"incomplete_details":{"reason":"max_output_tokens"},"usage":{"input_tokens":5,"output_tokens":102,"output_tokens_details":{"reasoning_tokens":100}}}}"#,
        ),
    ];
    streamed("/v1/responses", STREAM, &events).assert(json!({"outcome": "ok", "request_id": "resp_1", "sequences": [
        {"ttft_ms": 100, "first_answer_ms": 110, "chunks": 3, "tpot_ms": 10, "output_tokens": 102, "finish_reason": "max_output_tokens"},
    ]}));
}

#[test]
fn messages_counts_thinking_and_tools_but_not_signatures() {
    let events = [
        (
            100,
            r#"{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"Hm"}}"#,
        ),
        (
            105,
            r#"{"type":"content_block_delta","delta":{"type":"signature_delta","signature":"x"}}"#,
        ),
        (
            110,
            r#"{"type":"content_block_start","content_block":{"type":"tool_use","name":"f","input":{}}}"#,
        ),
        (
            115,
            r#"{"type":"content_block_delta","delta":{"type":"input_json_delta","partial_json":""}}"#,
        ),
        (
            120,
            r#"{"type":"content_block_delta","delta":{"type":"input_json_delta","partial_json":"{}"}}"#,
        ),
    ];
    let found = streamed("/v1/messages", STREAM, &events);
    assert_eq!((found.first_answers, found.gaps), (vec![110.0], vec![10.0, 10.0]));
}

#[test]
fn ollama_thinks_calls_tools_and_embeds() {
    let lines = concat!(
        r#"{"message":{"thinking":"Hm ","content":""},"done":false}"#,
        "\n",
        r#"{"message":{"tool_calls":[{"function":{"name":"f","arguments":{"a":1}}}]},"done":false}"#,
        "\n",
    );
    let found = Setup::with_tokenizer()
        .post("/api/chat", "{}")
        .typed("application/x-ndjson")
        .bytes(9, lines)
        .end();
    assert_eq!(
        found.assert(json!({"outcome": "truncated", "stream": true})).texts,
        [r#"Hm f{"a":1}"#]
    );
    let embedded = unary(
        "/api/embed",
        r#"{"model":"e","input":["a","b"]}"#,
        r#"{"embeddings":[[0.1]],"prompt_eval_count":2}"#,
    );
    embedded.assert(json!({"protocol": "ollama_embed", "stream": false, "input_tokens": 2, "duration_ms": 500, "sequences": []}));
}

#[test]
fn tgi_sends_one_token_a_frame_and_its_index_is_no_choice() {
    let events = [
        (
            100,
            r#"{"index":1,"token":{"text":"Owl","special":false},"generated_text":null,"details":null}"#,
        ),
        (
            120,
            r#"{"index":2,"token":{"text":"</s>","special":true},"generated_text":"Owl","details":{"finish_reason":"eos_token","generated_tokens":2,"input_length":4}}"#,
        ),
    ];
    for (path, request) in
        [("/generate_stream", r#"{"inputs":"a"}"#), ("/", r#"{"inputs":"a","stream":true}"#)]
    {
        let found = Setup::with_tokenizer().post(path, request).events(&events).end();
        found.assert(json!({"protocol": "tgi", "input_tokens": 4, "sequences": [
            {"index": 0, "output_tokens": 2, "tokenizer_tokens": 1, "tpot_ms": 20, "finish_reason": "eos_token"},
        ]}));
    }
    let mut rig = post("/generate", r#"{"inputs":"a"}"#);
    rig.head(
        200,
        &[
            ("content-type", "application/json"),
            ("x-prompt-tokens", "4"),
            ("x-generated-tokens", "2"),
        ],
    );
    rig.bytes(9, r#"{"generated_text":"Owl"}"#)
        .end()
        .assert(json!({"input_tokens": 4, "sequences": [{"output_tokens": 2}]}));
}

#[test]
fn a_shared_route_with_another_body_is_other_traffic() {
    for (path, body) in
        [("/", r#"{"jsonrpc":"2.0"}"#), ("/", "a=b"), ("/generate", r#"{"image":"x"}"#)]
    {
        let found = unary(path, body, "{}");
        assert_eq!((found.records.len(), found.other_traffic.len()), (0, 1), "{body}");
    }
}

#[test]
fn sglang_counts_by_its_running_total_whether_or_not_text_is_cumulative() {
    for texts in [["a", "a", "a b c", "a b c d"], ["a", "", " b c", " d"]] {
        let frame = |(n, total): (usize, u32)| {
            let finish = (n == 3).then(|| json!({"type": "length"}));
            let meta = json!({"id": "r", "prompt_tokens": 3, "completion_tokens": total, "cached_tokens": 2, "finish_reason": finish});
            (100 + 10 * n as u32, json!({"text": texts[n], "meta_info": meta}).to_string())
        };
        let events: Vec<_> =
            [1, 1, 3, 4].into_iter().enumerate().map(frame).chain([(130, DONE.into())]).collect();
        let found = Setup::with_tokenizer()
            .post("/generate", r#"{"text":"Hi","stream":true}"#)
            .events(&events)
            .end();
        found.assert(json!({"protocol": "sglang", "usage": {"input_tokens": 3, "output_tokens": 4, "cached_tokens": 2}, "sequences": [
            {"chunks": 3, "tpot_ms": 10, "tokenizer_tokens": 4, "finish_reason": "length"},
        ]}));
        assert_eq!(found.token_gaps, [(10.0, 2), (10.0, 1)]);
    }
}

#[test]
fn native_batches_come_back_as_arrays() {
    let sglang = |tokens| json!({"text": "a", "meta_info": {"prompt_tokens": 3, "completion_tokens": tokens, "finish_reason": {"type": "stop"}}});
    let llama = |index, tokens| json!({"index": index, "content": "a", "stop": true, "tokens_evaluated": 3, "tokens_predicted": tokens});
    for (path, request, reply, input) in [
        ("/generate", r#"{"input_ids":[[1],[2]]}"#, json!([sglang(4), sglang(5)]), 6),
        (
            "/generate",
            r#"{"text":"a","sampling_params":{"n":2}}"#,
            json!([sglang(4), sglang(5)]),
            3,
        ),
        ("/completion", r#"{"prompt":"a","n_cmpl":2}"#, json!([llama(1, 5), llama(0, 4)]), 3),
    ] {
        unary(path, request, &reply.to_string()).assert(json!({
            "usage": {"input_tokens": input, "output_tokens": 9},
            "sequences": [{"output_tokens": 4}, {"output_tokens": 5}],
        }));
    }
}

#[test]
fn triton_streams_only_if_the_model_is_asked_to() {
    let (path, events) = (
        "/v2/models/llm/versions/1/generate_stream",
        [(100, r#"{"text_output":"a"}"#), (110, r#"{"text_output":["b"]}"#)],
    );
    for request in [
        r#"{"text_input":"x","stream":true}"#,
        r#"{"text_input":"x","parameters":{"stream":true}}"#,
    ] {
        streamed(path, request, &events).assert(json!({"model": "llm", "outcome": "ok", "sequences": [{"ttft_ms": 100, "tpot_ms": 10}]}));
    }
    streamed(path, r#"{"text_input":"x"}"#, &events[..1])
        .assert(json!({"outcome": "ok", "stream": false, "ttft_ms": null}));
    // A non-streamed reply starts with the prompt, so its text is not counted.
    for (excludes, tokens) in [(false, None), (true, Some(2))] {
        let request = json!({"text_input": "x", "exclude_input_in_output": excludes}).to_string();
        unary("/v2/models/llm/generate", &request, r#"{"text_output":"x a"}"#)
            .assert(json!({"sequences": [{"output_tokens": tokens}]}));
    }
}

#[test]
fn opea_frames_of_every_shape_are_read() {
    for frames in [
        ["b''", r"b'caf\xc3\xa9\n'", r#"b"'s""#].map(String::from),
        [content(""), content("café\n"), content("'s")],
        [json!({}), json!("café\n"), json!("'s")]
            .map(|value| json!({"ops": [{"op": "add", "value": value}]}).to_string()),
        ["", "café\ndata: ", "'s"].map(String::from),
    ] {
        let events: Vec<_> =
            [5, 100, 110, 110].into_iter().zip(frames.into_iter().chain([DONE.into()])).collect();
        let found = Setup::with_tokenizer()
            .post("/v1/chatqna", r#"{"messages":"Hi"}"#)
            .events(&events)
            .end();
        found.assert(json!({"protocol": "opea", "outcome": "ok", "stream": true, "ttft_ms": 100}));
        assert_eq!(found.texts, ["café\n's"]);
    }
    let reply = r#"{"choices":[{"index":0,"message":{"content":"a b"}}],"usage":{"prompt_tokens":0,"completion_tokens":0}}"#;
    unary("/v1/chatqna", r#"{"stream":false}"#, reply)
        .assert(json!({"usage": null, "sequences": [{"output_tokens": 2}]}));
}

#[test]
fn the_fixed_id_of_keep_alive_chunks_is_not_the_requests() {
    let keep_alive = r#"{"id":"chatcmpl-keepalive","choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}"#;
    let token = r#"{"id":"chatcmpl-7","choices":[{"index":0,"delta":{"content":"a"}}]}"#;
    streamed(CHAT, STREAM, &[(1, keep_alive), (2, keep_alive), (9, token), (9, DONE)])
        .assert(json!({"request_id": "chatcmpl-7", "response_id": "chatcmpl-7"}));
}

#[test]
fn sglang_refuses_a_bad_grammar_with_a_dummy_token() {
    let frame = r#"{"text":"!","meta_info":{"finish_reason":{"type":"abort","status_code":400},"prompt_tokens":1,"completion_tokens":1}}"#;
    streamed("/generate", r#"{"text":"hi","stream":true}"#, &[(40, frame), (40, DONE)])
        .assert(json!({"outcome": "rejected", "ttft_ms": null}));
}

#[test]
fn usage_is_read_after_an_abort_and_the_abort_stands_without_it() {
    let abort = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}"#;
    let events = [(10, content("a")), (20, abort.into()), (20, usage(31, 7))];
    streamed(CHAT, STREAM, &events).assert(
        json!({"outcome": "upstream_error", "usage": {"input_tokens": 31, "output_tokens": 7}}),
    );
    let left = post(CHAT, STREAM)
        .events(&events[..2])
        .stop(21, tokenclock_core::meter::Ending::ClientLeft);
    left.assert(json!({"outcome": "upstream_error"}));
}
