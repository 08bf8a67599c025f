//! Requests with several sequences. A total is never any one sequence's count.

use record::TokenSource;
use serde_json::{Value, json};
use tokenclock_core::meter::Ending;

use crate::rig::*;

const TWO: &str = r#"{"model":"m","stream":true,"n":2}"#;

/// A choice in the shape of the API at `path`.
fn choice(path: &str, index: u32, text: &str, finish: Option<&str>) -> Value {
    match path {
        CHAT => json!({"index": index, "delta": {"content": text}, "finish_reason": finish}),
        _ => json!({"index": index, "text": text, "finish_reason": finish}),
    }
}

fn event(index: u32, text: &str, finish: Option<&str>, tokens: Option<u32>) -> String {
    let usage = tokens.map(|tokens| json!({"prompt_tokens": 10, "completion_tokens": tokens}));
    json!({"choices": [choice(CHAT, index, text, finish)], "usage": usage}).to_string()
}

fn counted(tokens: u32, source: &str) -> Value {
    json!({"output_tokens": tokens, "token_source": source})
}

#[test]
fn a_total_is_the_requests_and_nothing_else() {
    for path in [CHAT, COMPLETIONS] {
        // Multiplicity shows in the reply even where the request did not state it.
        for request in [TWO, STREAM] {
            let both = json!({"choices": [choice(path, 0, "first", None), choice(path, 1, "second", None)]});
            let found = streamed(
                path,
                request,
                &[(100, &*both.to_string()), (110, &usage(10, 42)), (110, DONE)],
            );
            found.assert(json!({"usage": {"output_tokens": 42}, "sequences": [counted(1, "chunks"), counted(1, "chunks")]}));
            assert_eq!(found.first_tokens, [100.0, 100.0]);
            assert_eq!(found.record().output_tokens(), [(TokenSource::Server, 42)]);
        }
    }
}

#[test]
fn choices_in_separate_events_are_keyed_by_index_and_timed_apart() {
    for path in [CHAT, COMPLETIONS] {
        let one =
            |index, finish| json!({"choices": [choice(path, index, "a", finish)]}).to_string();
        let events = [
            (100, one(1, None)),
            (105, one(0, None)),
            (110, one(1, Some("stop"))),
            (135, one(0, Some("length"))),
            (135, usage(10, 42)),
            (135, DONE.into()),
        ];
        let found = streamed(path, TWO, &events);
        found.assert(json!({"ttft_ms": 100, "usage": {"output_tokens": 42}, "sequences": [
            {"index": 0, "ttft_ms": 105, "tpot_ms": 30, "output_tokens": 2, "finish_reason": "length"},
            {"index": 1, "ttft_ms": 100, "tpot_ms": 10, "output_tokens": 2, "finish_reason": "stop"},
        ]}));
        assert_eq!(found.gaps, [30.0, 10.0]);
    }
}

#[test]
fn a_total_on_the_last_choices_own_event_is_still_a_total() {
    let events = [
        (1, event(0, "a", Some("stop"), None)),
        (2, event(1, "b", Some("stop"), Some(42))),
        (2, DONE.into()),
    ];
    let sequences = [counted(1, "chunks"), counted(1, "chunks")];
    streamed(CHAT, TWO, &events)
        .assert(json!({"usage": {"output_tokens": 42}, "sequences": sequences}));
}

#[test]
fn a_non_streamed_total_is_not_divided() {
    for (path, first, second) in [
        (
            CHAT,
            json!({"index": 1, "message": {"content": "a"}}),
            json!({"index": 0, "message": {"content": "b c"}}),
        ),
        (COMPLETIONS, json!({"index": 1, "text": "a"}), json!({"index": 0, "text": "b c"})),
    ] {
        let mut reply = json!({"choices": [first, second], "usage": {"prompt_tokens": 10, "completion_tokens": 42}});
        let expected = json!({"usage_partial": false, "sequences": [counted(2, "tokenizer"), counted(1, "tokenizer")]});
        unary(path, r#"{"n":2}"#, &reply.to_string()).assert(expected);
        // llama.cpp, known by its timings, states only one choice's usage.
        reply["timings"] = json!({"predicted_n": 42});
        unary(path, r#"{"n":2}"#, &reply.to_string()).assert(json!({"usage_partial": true}));
    }
}

#[test]
fn two_were_asked_for_and_one_appears() {
    let events = [(1, event(0, "a", Some("stop"), None)), (2, usage(10, 42)), (2, DONE.into())];
    streamed(CHAT, TWO, &events)
        .assert(json!({"outcome": "ok", "sequences": [counted(1, "chunks")]}));
    streamed(CHAT, TWO, &events[..2]).assert(json!({"outcome": "truncated"}));
    streamed(CHAT, STREAM, &events).assert(json!({"sequences": [counted(42, "server")]}));
}

#[test]
fn prompt_arrays_and_best_of_make_several_but_token_ids_do_not() {
    for (settings, requested, source) in [
        (r#""prompt":"a""#, 1, "server"),
        (r#""prompt":["a"]"#, 1, "server"),
        (r#""prompt":[1,2,3]"#, 1, "server"),
        (r#""prompt":[[1,2,3]]"#, 1, "server"),
        (r#""prompt":["a","b"]"#, 2, "chunks"),
        (r#""prompt":[[1,2],[3]],"n":3"#, 6, "chunks"),
        (r#""prompt":"a","best_of":3"#, 1, "chunks"),
        (r#""prompt":"a","best_of":1,"n":null"#, 1, "server"),
    ] {
        let events =
            [(1, r#"{"choices":[{"index":0,"text":"a"}]}"#), (2, &usage(3, 42)), (2, DONE)];
        let found = streamed(COMPLETIONS, &format!(r#"{{"stream":true,{settings}}}"#), &events);
        found.assert(
            json!({"sequences_requested": requested, "sequences": [{"token_source": source}]}),
        );
    }
    let ids = streamed(COMPLETIONS, r#"{"stream":true,"prompt":[[1,20],[300]]}"#, &[(1, DONE)]);
    ids.assert(json!({"input_tokens": 3, "input_token_source": "server"}));
}

#[test]
fn vllms_running_usage_counts_each_choice() {
    let events = [
        (90, event(0, "", None, Some(0))),
        (100, event(0, "a", None, Some(1))),
        (100, event(1, "a", None, Some(2))),
        (130, event(0, "bcd", None, Some(4))),
        // The end-of-sequence token has no text, but is stated.
        (140, event(0, "", Some("stop"), Some(5))),
        (150, event(1, "b", Some("stop"), Some(3))),
        (150, usage(10, 8)),
        (150, DONE.into()),
    ];
    let found = streamed(CHAT, TWO, &events);
    found.assert(json!({"usage": {"input_tokens": 10, "output_tokens": 8}, "sequences": [
        {"output_tokens": 5, "token_source": "server", "chunks": 3, "tpot_ms": 10},
        {"output_tokens": 3, "token_source": "server", "tpot_ms": 50},
    ]}));
    assert_eq!(found.token_gaps, [(10.0, 3), (10.0, 1), (50.0, 1)]);

    let cancelled = post(CHAT, TWO).events(&events[..4]).stop(135, Ending::ClientLeft);
    cancelled.assert(json!({"usage": {"input_tokens": 10, "output_tokens": null}}));
    assert_eq!(cancelled.record().total_output_tokens(), Some(6));
}

#[test]
fn running_usage_is_a_choices_own_beside_any_kind_of_output() {
    for delta in [
        json!({"refusal": "No"}),
        json!({"reasoning": "a"}),
        json!({"reasoning_content": "a"}),
        json!({"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]}),
        json!({"tool_calls": [{"function": {"name": "f"}}]}),
        json!({"function_call": {"name": "f"}}),
        json!({"audio": {"data": "AAAA"}}),
    ] {
        let event = |index: u32, tokens: u32| {
            let usage = json!({"prompt_tokens": 10, "completion_tokens": tokens});
            json!({"choices": [{"index": index, "delta": delta}], "usage": usage}).to_string()
        };
        let events = [(100, event(0, 4)), (110, event(1, 3))];
        post(CHAT, TWO).events(&events).stop(120, Ending::ClientLeft).assert(json!({
            "usage": {"output_tokens": null},
            "sequences": [counted(4, "server"), counted(3, "server")],
        }));
    }
}

#[test]
fn per_choice_usage_is_summed_and_marked_when_a_choice_is_missing() {
    let own = |tokens| {
        let usage = json!({"prompt_tokens": 10, "completion_tokens": tokens});
        json!({"choices": [], "usage": usage, "timings": {}}).to_string()
    };
    let events = |first_finish| {
        let finish = |index| event(index, "", Some("stop"), None);
        [
            event(1, "a", None, None),
            event(0, "a", None, None),
            finish(first_finish),
            own(3),
            finish(0),
            own(7),
            DONE.into(),
        ]
        .map(|event| (1, event))
    };
    let total = json!({"usage": {"input_tokens": 10, "output_tokens": 10}, "usage_partial": false});
    streamed(CHAT, TWO, &events(1))
        .assert(total.clone())
        .assert(json!({"sequences": [counted(7, "server"), counted(3, "server")]}));
    // Some builds say index 0 on every finish, so the shares cannot be placed.
    streamed(CHAT, TWO, &events(0))
        .assert(total)
        .assert(json!({"sequences": [counted(1, "chunks"), counted(1, "chunks")]}));
    let cancelled = post(CHAT, TWO).events(&events(1)[..4]).stop(2, Ending::ClientLeft);
    cancelled.assert(json!({"usage": {"output_tokens": 3}, "usage_partial": true}));
    assert_eq!(cancelled.record().total_output_tokens(), Some(4));
}

#[test]
fn a_total_below_the_chunks_is_provably_partial() {
    let mut events: Vec<_> = [0, 1, 0, 1].map(|index| (1, event(index, "a", None, None))).into();
    events.extend([(2, usage(10, 2)), (2, DONE.into())]);
    let found = streamed(CHAT, TWO, &events);
    assert_eq!(
        found.assert(json!({"usage_partial": true})).record().total_output_tokens(),
        Some(4)
    );
}

#[test]
fn a_total_beside_an_empty_choice_is_still_a_total() {
    let events = [
        event(0, "a", None, None),
        event(1, "b", None, None),
        event(1, "", None, Some(42)),
        DONE.into(),
    ];
    let sequences = [counted(1, "chunks"), counted(1, "chunks")];
    streamed(CHAT, TWO, &events.map(|event| (1, event)))
        .assert(json!({"usage": {"output_tokens": 42}, "sequences": sequences}));
}
