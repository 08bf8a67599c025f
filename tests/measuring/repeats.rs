//! OpenAI events that repeat the one before are recognised without being parsed. That must change
//! no figure.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::rig::*;

/// An event, and the values that each `@` in it takes: the first is the usual one.
const EVENT: &str = r#"{"id":"c","created":@,"choices":[{"index":@,"delta":@,"finish_reason":@}],"usage":@,"obfuscation":@}"#;
const VALUES: [&[&str]; 7] = [
    &["1798194346", "1798194347", "0", "01", "1.5", "null"],
    &["0", "1", "2", "\"1\"", "1.0", "null", "4294967296"],
    &[
        r#"{"content":@}"#,
        r#"{"reasoning":@}"#,
        r#"{"refusal":@}"#,
        r#"{"content":@,"reasoning":"r"}"#,
        r#"{"tool_calls":[{"index":0,"function":{"arguments":@}}]}"#,
        r#"{"tool_calls":[{"function":{"name":"f","arguments":@}}]}"#,
        r#"{"tool_calls":[{"function":{"arguments":@}},{"function":{"arguments":"2"}}]}"#,
    ],
    &["\"a\"", "\" b\\\"\"", "\"\\ud83d\"", "\"é\"", "\"\"", "null", "\"\\x\"", "[]"],
    &["null", "\"stop\"", "\"error\""],
    &[
        r#"{"prompt_tokens":9,"total_tokens":1#,"completion_tokens":#}"#,
        r#"{"prompt_tokens":0,"completion_tokens":#}"#,
        r#"{"prompt_tokens":0,"completion_tokens":0}"#,
        r##"{"prompt_tokens":#,"completion_tokens":"#"}"##,
        r#"{"prompt_tokens":9}"#,
        "null",
    ],
    &["\"x\"", "\"yz\"", "\"\"", "7"],
];

fn stream(random: &mut StdRng) -> Vec<(u32, String)> {
    let mut usual = VALUES.map(|values| values[0]);
    for (value, choices) in usual.iter_mut().zip(VALUES) {
        if random.random_bool(0.2) {
            *value = choices.choose(random).unwrap();
        }
    }
    let event = |position: u32| {
        let event = usual.iter().zip(VALUES).fold(EVENT.to_owned(), |event, (usual, choices)| {
            let value = if random.random_bool(0.06) { choices.choose(random) } else { None };
            event.replacen('@', value.unwrap_or(usual), 1)
        });
        let count = if random.random_bool(0.1) { 0 } else { position };
        (10 * position, event.replace('#', &count.to_string()))
    };
    (1..14).map(event).collect()
}

#[test]
fn a_stream_reads_the_same_when_each_of_its_events_has_to_be_parsed() {
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..1500 {
        let events = stream(&mut random);
        // No two events have the same spacing, so none repeats another.
        let spaced = |(ms, event): &(u32, String)| (*ms, " ".repeat(*ms as usize / 10) + event);
        let unlike: Vec<_> = events.iter().map(spaced).collect();
        let request = format!(r#"{{"stream":true,"n":{}}}"#, random.random_range(1..3));
        let path = [CHAT, CHAT, COMPLETIONS, "/v1/embeddings"].choose(&mut random).unwrap();
        let read = |events| Setup::with_tokenizer().post(path, &request).events(events).end();
        assert_eq!(read(&events), read(&unlike), "{events:#?}");
    }
}
