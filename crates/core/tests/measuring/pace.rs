//! A span is divided only by tokens that lie in it.

use record::SequenceRecord;
use serde_json::{Value, json};

use crate::rig::{CHAT, DONE, STREAM, content, delta, streamed, usage};

type Events = Vec<(u32, String)>;

/// `count` events, `gap` apart from `from` on.
fn run(from: u32, gap: u32, count: u32, event: impl Fn() -> String) -> Events {
    (0..count).map(|step| (from + step * gap, event())).collect()
}

fn words(from: u32, gap: u32, count: u32) -> Events {
    run(from, gap, count, || content(" word"))
}

fn finish(reason: &str) -> String {
    json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}).to_string()
}

fn reasoned(output: u32, reasoning: u32) -> String {
    let details = json!({"reasoning_tokens": reasoning});
    let usage = json!({"prompt_tokens": 5, "completion_tokens": output, "completion_tokens_details": details});
    json!({"choices": [], "usage": usage}).to_string()
}

fn measure(mut events: Events, ends: u32, reason: &str, bill: String) -> SequenceRecord {
    events.extend([(ends, finish(reason)), (ends, bill), (ends, DONE.into())]);
    streamed(CHAT, STREAM, &events).record().sequences[0].clone()
}

#[track_caller]
fn assert_right_or_withheld(sequence: &SequenceRecord, truth: f64) {
    let [low, high] = sequence.bounds_ms.tpot.unwrap();
    assert!((low * 0.95..=high * 1.05).contains(&truth), "{sequence:?}");
    match sequence.tpot_ms {
        Some(tpot) => assert!((tpot / truth - 1.0).abs() <= 0.1, "{sequence:?}"),
        None => assert!(sequence.withheld.tpot.is_some()),
    }
}

#[test]
fn a_billed_end_token_lies_after_the_span() {
    assert_eq!(measure(words(100, 100, 3), 400, "stop", usage(5, 4)).tpot_ms, Some(100.0));
    assert_eq!(measure(words(100, 100, 3), 300, "length", usage(5, 3)).tpot_ms, Some(100.0));
}

#[test]
fn so_does_anthropics_and_ollamas() {
    let text =
        || json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}});
    let mut events = run(100, 100, 3, || text().to_string());
    let end = json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}});
    events.extend([(400, end.to_string()), (400, r#"{"type":"message_stop"}"#.into())]);
    streamed("/v1/messages", STREAM, &events).assert(json!({"sequences": [{"tpot_ms": 100}]}));

    let mut rig = crate::rig::post("/api/generate", STREAM);
    rig.typed("application/x-ndjson");
    for ms in [100, 200, 300] {
        rig.bytes(ms, "{\"response\":\"a\",\"done\":false}\n");
    }
    rig.bytes(400, "{\"response\":\"\",\"done\":true,\"done_reason\":\"stop\",\"eval_count\":4}\n");
    rig.end().assert(json!({"sequences": [{"tpot_ms": 100}]}));
}

#[test]
fn ordinary_text_keeps_its_pace_however_many_tokens_share_a_chunk() {
    for per_chunk in [1, 2, 4, 16] {
        let text = " word".repeat(per_chunk as usize);
        let events = run(100, 10 * per_chunk, 6, || content(&text));
        let sequence = measure(events, 100 + 50 * per_chunk, "length", usage(5, 6 * per_chunk));
        assert_eq!((sequence.tpot_ms, sequence.bounds_ms.tpot), (Some(10.0), Some([10.0; 2])));
    }
}

#[test]
fn reasoning_that_is_not_shown_as_its_tokens_is_left_out() {
    let thought = |text: &str| delta(&json!({"reasoning_content": text}).to_string());
    let shown: [Events; 4] = [
        vec![],
        vec![(7990, thought(&"word ".repeat(800)))],
        run(1000, 1000, 7, || thought("A summary.")),
        vec![(
            7990,
            delta(r#"{"reasoning_details":[{"type":"reasoning.encrypted","data":"QUJD"}]}"#),
        )],
    ];
    for thought in shown {
        let events = [thought, words(8000, 10, 40)].concat();
        let sequence = measure(events, 8390, "length", reasoned(840, 800));
        assert_right_or_withheld(&sequence, 10.0);
        assert!(sequence.tpot_ms.is_some(), "{sequence:?}");
    }
}

#[test]
fn a_thought_sent_whole_without_a_count_of_its_own_gives_no_false_pace() {
    let thought = delta(&json!({"reasoning_content": "word ".repeat(200)}).to_string());
    let events = [vec![(2000, thought)], words(2010, 10, 10)].concat();
    assert_right_or_withheld(&measure(events, 2100, "length", usage(5, 210)), 10.0);
}

#[test]
fn streamed_reasoning_is_in_the_span() {
    let thought = run(100, 10, 30, || delta(r#"{"reasoning":" word"}"#));
    let sequence = measure([thought, words(400, 10, 5)].concat(), 440, "length", reasoned(35, 30));
    assert_eq!(sequence.tpot_ms, Some(10.0));
}

#[test]
fn a_summary_that_is_the_reasoning_itself_is_not_taken_for_hidden() {
    let event = |kind: &str| json!({"type": kind, "delta": " three words here"}).to_string();
    let mut events = run(30, 30, 18, || event("response.reasoning_summary_text.delta"));
    events.extend(run(570, 30, 2, || event("response.output_text.delta")));
    let usage = json!({"input_tokens": 5, "output_tokens": 60, "output_tokens_details": {"reasoning_tokens": 54}});
    let response = json!({"status": "completed", "usage": usage});
    events.push((600, json!({"type": "response.completed", "response": response}).to_string()));
    assert_right_or_withheld(
        &streamed("/v1/responses", STREAM, &events).record().sequences[0],
        10.0,
    );
}

fn arguments(extra: Value) -> String {
    let call = json!({"tool_calls": [{"index": 0, "function": {"arguments": "ab"}}]});
    let mut event = json!({"choices": [{"index": 0, "delta": call}]});
    event.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    event.to_string()
}

#[test]
fn a_tool_call_with_held_markup_keeps_all_but_its_pace() {
    let sequence =
        measure(run(1000, 50, 9, || arguments(json!({}))), 1450, "tool_calls", usage(5, 29));
    assert_right_or_withheld(&sequence, 50.0);
    assert_eq!((sequence.ttft_ms, sequence.max_gap_ms), (Some(1000.0), Some(50.0)));
    assert_eq!((sequence.tpot_ms, sequence.output_tokens), (None, Some(29)));
}

#[test]
fn running_usage_places_a_tool_calls_tokens() {
    let counted = |step: u32| {
        let usage = json!({"prompt_tokens": 5, "completion_tokens": 20 + step});
        (1000 + step * 50, arguments(json!({"usage": usage})))
    };
    let sequence = measure((0..9).map(counted).collect(), 1450, "tool_calls", usage(5, 29));
    assert_eq!(sequence.tpot_ms, Some(50.0));
}

#[test]
fn a_long_tool_call_is_published_since_its_doubt_is_small() {
    let events = run(1000, 50, 600, || arguments(json!({})));
    let sequence = measure(events, 31_000, "tool_calls", usage(5, 620));
    assert_eq!(sequence.tpot_ms, Some(50.0));
}

#[test]
fn a_first_chunk_of_many_words_may_hold_more_tokens_than_words() {
    // A diffusion model sends blocks of 256 tokens. Chinese has no spaces to count at all.
    for (first, second) in
        [(" word".repeat(193), " word".repeat(33)), ("字".repeat(380), "字".repeat(66))]
    {
        let events = vec![(700, content(&first)), (1300, content(&second))];
        assert_right_or_withheld(&measure(events, 1300, "length", usage(5, 300)), 600.0 / 44.0);
    }
}

#[test]
fn an_end_token_that_comes_with_the_last_chunk_may_lie_in_the_span() {
    // As SGLang sent it, at 19.5 ms a step: it holds text that might begin the stop string "eight nine".
    let texts =
        [(61, " one two"), (99, " three four"), (139, " five six"), (158, " seven"), (198, " ")];
    let sequence =
        measure(texts.map(|(ms, text)| (ms, content(text))).into(), 198, "stop", usage(14, 9));
    let [low, high] = sequence.bounds_ms.tpot.unwrap();
    assert!(low < 19.6 && high > 19.5 && sequence.tpot_ms.is_none(), "{sequence:?}");
}
