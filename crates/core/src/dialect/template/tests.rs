use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::dialect::anthropic::Messages;
use crate::dialect::ollama::Ollama;
use crate::dialect::openai::{Api, OpenAi};
use crate::dialect::responses::Responses;

#[derive(Default)]
struct Told(Vec<String>, bool);

impl Facts for Told {
    fn about(&mut self, _: &[u8], fact: Fact) {
        self.1 |= matches!(fact, Fact::Id(_));
        self.0.push(format!("{fact:?}"));
    }

    fn missed(&mut self, reason: Unmeasured) {
        self.0.push(format!("{reason:?}"));
    }

    fn wants(&self) -> Wants {
        Wants { id: !self.1, text: true }
    }
}

/// In `shape`, `$` is a text, `#` a number and `@` an array. Now and then a value is of another type, or a byte is wrong.
fn event(shape: &str, random: &mut StdRng) -> Vec<u8> {
    let texts = [r#"" a""#, r#"" a""#, r#""two words""#, r#""\"\\""#, r#""é\u00e9""#];
    let numbers = ["1", "12", "-0.5e3", "123"];
    let arrays = ["[]", "[1]", r#"[{"a":[2,null]},3]"#];
    let others = [r#""""#, "null", "true", "0", "{}", r#"{"text":"b"}"#, r#"" a" "#, "1 "];
    let mut bytes = Vec::new();
    for part in shape.split_inclusive(['$', '#', '@']) {
        let values: &[&str] = match part.as_bytes().last() {
            Some(b'$' | b'#' | b'@') if random.random_ratio(1, 60) => &others,
            Some(b'$') => &texts,
            Some(b'#') => &numbers,
            Some(b'@') => &arrays,
            _ => &[""],
        };
        bytes.extend(part.trim_end_matches(['$', '#', '@']).bytes());
        bytes.extend(values.choose(random).unwrap().bytes());
    }
    if random.random_ratio(1, 8) {
        let at = random.random_range(0..bytes.len());
        let byte = b"\"\\{}[],: 1e\xff".choose(random);
        match random.random_range(0..4) {
            0 => bytes[at] = *byte.unwrap(),
            1 => bytes.insert(at + 1, *byte.unwrap()),
            2 => bytes.truncate(at),
            _ => _ = bytes.remove(at),
        }
    }
    bytes
}

fn assert_equivalent<D: Templated>(new: fn() -> D, shapes: &[&str]) {
    let mut random = StdRng::seed_from_u64(1);
    for usual in shapes {
        let mut repeated = 0;
        for _ in 0..60 {
            let [mut quick, mut thorough] = [new(), new()];
            let [mut ours, mut truth] = [Told::default(), Told::default()];
            for _ in 0..30 {
                let shape = if random.random_ratio(1, 15) {
                    shapes.choose(&mut random).unwrap()
                } else {
                    usual
                };
                let event = event(shape, &mut random);
                let template = quick.template().as_ref().filter(|it| it.is_confirmed);
                repeated += u32::from(template.is_some_and(|it| it.text_of(&event).is_some()));
                assert_eq!(
                    (quick.read_or_repeat(&event, &mut ours), ours.0.split_off(0)),
                    (
                        thorough.read_in_full(&Document::read(&event), &mut truth),
                        truth.0.split_off(0)
                    ),
                    "{}",
                    event.escape_ascii()
                );
            }
        }
        let is_plain =
            usual.contains('$') && !usual.contains("usage") && !usual.contains(r#""index":#"#);
        assert_eq!(repeated > 300, is_plain, "{repeated} of 1800: {usual}");
    }
}

#[test]
fn a_repeated_event_tells_what_reading_it_would() {
    assert_equivalent(
        || OpenAi::new(Api::Chat, ""),
        &[
            r#"{"id":"c","created":#,"choices":[{"index":0,"delta":{"content":$},"finish_reason":null}],"obfuscation":$}"#,
            r#"{"choices":[{"index":1,"text":$,"logprobs":{"content":[{"logprob":#,"bytes":@}]}}],"elapsed":#}"#,
            r#"{"choices": [{"index": 0, "delta": {"reasoning": $, "reasoning_content": $}, "token_ids": [#]}]}"#,
            r#"{"choices":[{"index":0,"delta":{"tool_calls":[{"index":0,"function":{"arguments":$}}]}}]}"#,
            r#"{"choices":[{"index":0,"delta":{"content":$}}],"usage":{"completion_tokens":#}}"#,
            r#"{"choices":[{"index":#,"delta":{"content":$}}]}"#,
            r#"{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#,
        ],
    );
    assert_equivalent(
        Messages::default,
        &[
            r#"{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":$}}"#,
            r#"{"type":"content_block_delta","index":1,"delta":{"type":"input_json_delta","partial_json":$}}"#,
            r#"{"type":"ping"}"#,
        ],
    );
    assert_equivalent(
        Responses::default,
        &[
            r#"{"type":"response.output_text.delta","sequence_number":#,"delta":$,"logprobs":[]}"#,
            r#"{"type":"response.reasoning_text.delta","delta":$,"sequence_number":#}"#,
            r#"{"type":"response.output_text.done","text":$}"#,
        ],
    );
    assert_equivalent(
        Ollama::default,
        &[
            r#"{"created_at":$,"message":{"role":"assistant","content":$},"done":false}"#,
            r#"{"response":$,"done":false,"context":@}"#,
        ],
    );
}
