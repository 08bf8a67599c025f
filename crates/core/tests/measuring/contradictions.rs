//! Streams whose pace, counts or ending are not what they seem.

use base::time::Arrival;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use record::{ServerTiming, Usage};
use serde_json::{Value, json};
use tokenclock_core::dialect::{Ask, Content, Fact, Finish, Sort, TextSize, Tokens};
use tokenclock_core::meter::{Ending, Latency, Meter, Samples, Tolerance};

use crate::rig::*;
use crate::script::Script;
use crate::wire::{Proto, proto};

const LENGTH: &str = r#"{"choices":[{"index":0,"delta":{},"finish_reason":"length"}]}"#;

/// Each write has a time and a number of one-word events. `last` follows the finish.
fn written(writes: impl IntoIterator<Item = (f64, usize)>, last: &str) -> Found {
    let (mut rig, mut end) = (post(CHAT, STREAM), 0.0);
    rig.typed("text/event-stream");
    for (ms, events) in writes {
        rig.bytes(ms, format!("data: {}\n\n", content(" word")).repeat(events));
        end = ms;
    }
    rig.bytes(end, format!("data: {LENGTH}\n\ndata: {last}\n\ndata: {DONE}\n\n")).end()
}

#[test]
fn tokens_that_a_gateway_lets_go_at_once_do_not_show_the_engines_pace() {
    let release = [(800.0, 10), (800.3, 10), (800.6, 10), (800.9, 10)];
    written(release, &usage(5, 40)).assert(json!({"sequences": [{
        "tpot_ms": null, "withheld": {"tpot": "unplaced_tokens"}, "bounds_ms": {"tpot": [0.03, 20.536]},
    }]}));
    let then_flowing = (1..=20).map(|step| (800.9 + 20.0 * f64::from(step), 1));
    written(release.into_iter().chain(then_flowing), &usage(5, 60))
        .assert(json!({"sequences": [{"tpot_ms": 20}]}));
    // An engine that is simply fast had no time to make them earlier.
    let fast = (0..1000).map(|step| (30.0 + 0.4 * f64::from(step), 1));
    written(fast, &usage(5, 1000)).assert(json!({"sequences": [{"tpot_ms": 0.4}]}));
}

#[test]
fn a_pace_that_the_stated_time_or_count_contradicts_is_withheld() {
    let smoothed = || (0..11).map(|step| (500.0 + 5.0 * f64::from(step), 1));
    let stating = |ms: u32| {
        let usage = json!({"prompt_tokens": 5, "completion_tokens": 11});
        json!({"choices": [], "usage": usage, "metrics": {"generation_time_ms": ms}}).to_string()
    };
    written(smoothed(), &stating(50)).assert(json!({"sequences": [{"tpot_ms": 5}]}));
    written(smoothed(), &stating(200))
        .assert(json!({"sequences": [{"tpot_ms": null, "bounds_ms": {"tpot": [5, 20]}}]}));
    written(smoothed(), &usage(5, 501))
        .assert(json!({"sequences": [{"tpot_ms": null, "bounds_ms": {"tpot": [0.1, 5]}}]}));
}

#[test]
fn ids_that_count_fewer_tokens_than_there_were_events_overflow_nothing() {
    let ids = r#"{"choices":[{"index":0,"delta":{"content":""},"token_ids":[1]}]}"#.to_owned();
    let events = [(100, content("a")), (100, content("b")), (120, content("c")), (140, ids)];
    let found =
        streamed(CHAT, STREAM, &[&events[..], &[(140, usage(5, 10)), (140, DONE.into())]].concat());
    found.assert(json!({"unmeasured": null, "sequences": [{"output_tokens": 10}]}));
    assert!(found.record().sequences[0].tokens_per_chunk.is_none_or(|size| size <= 10.0));
}

/// Tests are built with overflow checks, so any wrap-around panics.
#[test]
fn no_order_of_facts_overflows_the_meter_or_loses_a_gap() {
    let mut random = StdRng::seed_from_u64(7);
    for _ in 0..20_000 {
        let mut meter =
            Meter::new(at(0).into(), 4, Tolerance { relative: 0.05, ..Tolerance::default() });
        meter.asked(&Ask {
            stream: true,
            longest_stop: random.random_range(0..4),
            ..Ask::default()
        });
        let (mut now, mut gaps) = (0.0, 0);
        for _ in 0..random.random_range(0..12) {
            now += [0.0, 0.0, 0.3, 20.0, 3000.0][random.random_range(0..5)];
            let width: f64 = [0.0, 0.0, 2.0, 80.0][random.random_range(0..4)];
            let arrival = Arrival { earliest: at((now - width).max(0.0)), latest: at(now) };
            if let Some(tokenclock_core::meter::Effect::Chunk(samples, _)) =
                meter.apply(any_fact(&mut random), arrival)
            {
                gaps += chunk_gaps(&samples);
            }
        }
        let measurement = meter.finish(Ending::Marked, at(now).into(), true);
        gaps += measurement.last_samples().map(chunk_gaps).sum::<u64>();
        for sequence in measurement.into_figures().sequences {
            assert_eq!(gaps, sequence.chunks.saturating_sub(1));
            let most = sequence.output_tokens.unwrap_or(0) as f64;
            assert!(sequence.tokens_per_chunk.is_none_or(|size| size <= most), "{sequence:?}");
            assert!(sequence.bounds_ms.each().all(|(_, [low, high])| low <= high), "{sequence:?}");
        }
    }
}

fn chunk_gaps(samples: &Samples) -> u64 {
    samples.iter().filter(|it| it.of == Latency::ChunkGap).map(|it| u64::from(it.count)).sum()
}

fn any_fact(random: &mut StdRng) -> Fact<'static> {
    let mut count = || [0, 1, 1, 2, 3, 10, 500, u32::MAX][random.random_range(0..8)];
    let (tokens, other) = (count(), count());
    let size = TextSize { bytes: other.min(999), words: other.min(9), is_multibyte: other == 3 };
    let sort =
        [Sort::Text, Sort::Text, Sort::Reasoning, Sort::Structured][random.random_range(0..4)];
    let shown = Content::Shown(sort, size);
    let content = [shown, shown, shown, Content::Blank, Content::Ids, Content::Nothing];
    let content = content[random.random_range(0..6)];
    let reasoning_tokens = Some(other).filter(|_| random.random());
    match random.random_range(0..12) {
        0 => Fact::Usage(Usage { reasoning_tokens, ..Usage::of(None, Some(tokens)) }),
        1 => {
            Fact::Finished { index: 0, finish: Finish { reason: None, by_model: random.random() } }
        }
        2 => {
            Fact::Timing(ServerTiming { decode_ms: Some(tokens.into()), ..ServerTiming::default() })
        }
        3 => Fact::Output { index: 0, content, tokens: Tokens::Total(tokens) },
        4..7 => Fact::Output { index: 0, content, tokens: Tokens::New(tokens) },
        _ => Fact::Output { index: 0, content, tokens: Tokens::Unstated },
    }
}

#[test]
fn a_messages_stream_that_ends_without_a_reason_was_aborted() {
    let text = json!({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}});
    for (reason, outcome) in [(Value::Null, "upstream_error"), ("end_turn".into(), "ok")] {
        let end = json!({"type": "message_delta", "delta": {"stop_reason": reason}});
        Script::post("/v1/messages", STREAM)
            .events(&[(100, text.clone()), (120, end), (120, json!({"type": "message_stop"}))])
            .assert(json!({"outcome": outcome}));
    }
}

#[test]
fn usage_for_each_of_several_prompts_is_summed() {
    let counts =
        |input: u32, output: u32| json!({"prompt_tokens": input, "completion_tokens": output});
    let choice = |index: u32, input, output, finish: Value| {
        let choice = json!({"index": index, "text": " a", "finish_reason": finish});
        json!({"choices": [choice], "usage": counts(input, output)})
    };
    Script::post(COMPLETIONS, r#"{"stream":true,"prompt":["a","b"]}"#)
        .events(&[
            (100, choice(0, 5, 1, Value::Null)),
            (100, choice(1, 7, 1, Value::Null)),
            (120, choice(0, 5, 2, "length".into())),
            (120, json!({"choices": [], "usage": counts(5, 2)})),
            (120, choice(1, 7, 2, "length".into())),
            (120, json!({"choices": [], "usage": counts(7, 2)})),
        ])
        .assert(json!({"usage": {"input_tokens": 12, "output_tokens": 4}, "usage_partial": false}));
}

fn with_meta(reply: Proto, meta: &Value) -> Proto {
    let entry = |reply: Proto, (name, value): (&String, &Value)| {
        reply.bytes(2, proto().bytes(1, name).bytes(2, value.to_string()))
    };
    meta.as_object().unwrap().iter().fold(reply, entry)
}

#[test]
fn sglang_states_the_same_over_http_and_its_grpc_port() {
    let meta = |tokens: u32, finish: Value| json!({"id": "r", "prompt_tokens": 3, "completion_tokens": tokens, "finish_reason": finish, "queue_time": 0.0425});
    let metas = [(100, meta(1, Value::Null)), (140, meta(3, json!({"type": "length"})))];
    let expected = json!({
        "outcome": "ok", "ttft_ms": 100, "input_tokens": 3, "server_timing": {"queue_ms": 42.5},
        "sequences": [{"tpot_ms": 20, "output_tokens": 3, "finish_reason": "length"}],
    });
    let frames = metas.clone().map(|(ms, meta)| (ms, json!({"text": "a", "meta_info": meta})));
    Script::post("/generate", r#"{"text":"Hi","stream":true}"#)
        .events(&frames)
        .assert(expected.clone());
    for path in [
        "/sglang.runtime.v1.SglangService/Generate",
        "/sglang.runtime.v1.SglangService/TextGenerate",
    ] {
        let call = Script::call(path, proto().bytes(1, "abc").int(3, 1));
        let reply = |call: Script, (ms, meta): &(u32, Value)| {
            call.reply(*ms, with_meta(proto().bytes(1, "a"), meta))
        };
        metas.iter().fold(call, reply).run().assert(expected.clone());
    }
}

#[test]
fn sglangs_grpc_port_carries_openai_chat() {
    let chat = |body| {
        Script::call("/sglang.runtime.v1.SglangService/ChatComplete", proto().bytes(1, body))
    };
    chat(STREAM)
        .reply(100, proto().bytes(1, content("a")))
        .reply(120, proto().bytes(1, content("b")))
        .reply(120, proto().bytes(1, LENGTH))
        .reply(120, proto().int(2, 1))
        .run()
        .assert(
            json!({"model": "m", "outcome": "ok", "ttft_ms": 100, "sequences": [{"tpot_ms": 20}]}),
        );
    chat("{}")
        .reply(5, proto().bytes(1, "{}").int(2, 1).int(3, 400))
        .run()
        .assert(json!({"outcome": "rejected", "stream": false}));
}
