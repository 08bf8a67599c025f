//! Sessions and cache misses, on a server that states its counts. Each test gives those as that server would.

use record::{Miss, Record};
use serde_json::{Value, json};

use crate::playing::{Exchange, play};
use crate::traces::words;

/// A request's body, its prompt's tokens, and those of them that were cached.
type Turn = (String, u32, u32);

fn records(turns: &[Turn]) -> Vec<Record> {
    let exchange = |(number, (body, input, cached)): (u32, &Turn)| {
        let start = f64::from(number) * 300.0;
        let mut exchange = Exchange::new(&format!("{number:05}"), start, body);
        let usage = json!({"prompt_tokens": input, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}});
        let choice = json!({"index": 0, "message": {"content": "a"}, "finish_reason": "stop"});
        exchange
            .writes
            .push((start + 100.0, json!({"choices": [choice], "usage": usage}).to_string()));
        exchange
    };
    play(&(0..).zip(turns).map(exchange).collect::<Vec<_>>()).into_values().collect()
}

fn say(role: &str, text: impl Into<Value>) -> Value {
    json!({"role": role, "content": text.into()})
}

fn body(messages: &[Value], more: Value) -> String {
    let mut body = json!({"model": "m", "messages": messages});
    body.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    body.to_string()
}

fn plain(messages: &[Value]) -> String {
    body(messages, Value::Null)
}

/// A system prompt of 500 words, and then questions of `size` words with their answers.
fn history(seed: u64, questions: u64, size: usize) -> Vec<Value> {
    let turn = |number| [say("assistant", "So it is."), say("user", words(seed + number, size))];
    [say("system", words(seed, 500))]
        .into_iter()
        .chain((1..=questions).flat_map(turn).skip(1))
        .collect()
}

/// The last turn's miss, and what it names.
#[track_caller]
fn verdict(turns: &[Turn]) -> Option<(Miss, Option<String>)> {
    let cache = records(turns).pop().unwrap().cache.unwrap();
    assert!(cache.idle_ms.is_some(), "its earlier turn was not found");
    cache.miss.map(|miss| (miss, cache.changed_at))
}

fn named(miss: Miss, place: &str) -> Option<(Miss, Option<String>)> {
    Some((miss, Some(place.into())))
}

#[test]
fn text_with_more_tokens_to_a_byte_is_no_miss() {
    let first = history(0, 1, 1500);
    let second =
        [&first[..], &[say("assistant", "Go on."), say("user", "9f".repeat(1500))]].concat();
    let turns = [(plain(&first), 2000, 0), (plain(&second), 4000, 2000)];
    assert_eq!(verdict(&turns), None);
    assert_eq!(records(&turns)[1].cache.as_ref().unwrap().reusable_tokens, Some(2000));
}

#[test]
fn a_tools_argument_is_text_whatever_its_name() {
    let turn = |url: &str| {
        let input = json!({"data": format!("{url}{}", words(1, 2000)), "url": "u", "type": "page"});
        let call = say(
            "assistant",
            json!([{"type": "tool_use", "id": "c", "name": "get", "input": input}]),
        );
        let result =
            say("user", json!([{"type": "tool_result", "tool_use_id": "c", "content": "Done."}]));
        vec![say("user", words(0, 100)), call, result]
    };
    let second = [turn("a"), vec![say("assistant", "Yes."), say("user", "More.")]].concat();
    let found = records(&[
        (plain(&turn("a")), 2120, 0),
        (plain(&second), 2130, 2112),
        (plain(&turn("b")), 2120, 96),
    ]);
    let [_, second, third] = [0, 1, 2].map(|at| found[at].cache.clone().unwrap());
    assert!(
        second.miss.is_none() && second.shared_tokens == 2120 && third.shared_tokens < 200,
        "{second:?} {third:?}"
    );
}

#[test]
fn rounding_down_to_a_block_is_no_miss_and_more_than_that_is() {
    let turns = |last_hit: Option<u32>| {
        let turn = |number: u32| {
            let hit = if number == 1 { 0 } else { number * 700 / 784 * 784 };
            let hit = last_hit.filter(|_| number == 8).unwrap_or(hit);
            (plain(&history(0, number.into(), 700)), (number + 1) * 700, hit)
        };
        (1..=8).map(turn).collect::<Vec<_>>()
    };
    assert!(
        records(&turns(None)).iter().all(|record| record.cache.as_ref().unwrap().miss.is_none())
    );
    assert_eq!(verdict(&turns(Some(5 * 784))), Some((Miss::Unknown, None)));
}

#[test]
fn a_changed_system_prompt_is_named_wherever_the_template_prints_it() {
    let turn = |time: &str, questions| {
        let mut messages = history(0, questions, 100);
        messages[0] = say("system", format!("It is {time}. {}", words(0, 500)));
        body(
            &messages,
            json!({"tools": [{"function": {"name": "f", "description": words(9, 3500)}}]}),
        )
    };
    let turns = [(turn("10:00", 1), 4100, 0), (turn("10:01", 2), 4200, 0)];
    assert_eq!(verdict(&turns), named(Miss::PrefixChanged, "system"));
}

#[test]
fn reasoning_that_a_new_question_drops_is_named() {
    let step = |seed| {
        let thought =
            json!({"role": "assistant", "reasoning_content": words(seed, 600), "tool_calls": []});
        [thought, say("tool", words(seed + 1, 600))]
    };
    let first = [&history(0, 1, 100)[..], &step(5), &step(7)].concat();
    let then =
        |role| plain(&[&first[..], &[say("assistant", "Done."), say(role, "And now?")]].concat());
    let after = |role| verdict(&[(plain(&first), 3000, 0), (then(role), 1820, 608)]);
    assert_eq!(after("user"), named(Miss::Rewritten, "messages[2]"));
    assert_eq!(after("tool"), Some((Miss::Unknown, None)));
}

#[test]
fn a_system_message_in_mid_conversation_is_named_only_if_the_turn_missed() {
    let mut second = history(0, 2, 2000);
    second.insert(3, say("system", "Be brief."));
    let after =
        |cached| verdict(&[(plain(&history(0, 1, 2000)), 2500, 0), (plain(&second), 4510, cached)]);
    assert_eq!((after(496), after(2496)), (named(Miss::Rewritten, "messages[3]"), None));
}

#[test]
fn a_setting_that_changed_is_named() {
    for (name, [before, after]) in [
        ("cache_salt", [json!("a"), json!("b")]),
        ("chat_template_kwargs", [json!({"level": 1}), json!({"level": 2})]),
    ] {
        let turn = |questions, value| body(&history(0, questions, 2000), json!({name: value}));
        assert_eq!(
            verdict(&[(turn(1, before), 2500, 0), (turn(2, after), 4500, 0)]),
            named(Miss::PrefixChanged, name)
        );
    }
}

#[test]
fn a_reminder_in_the_newest_message_changes_the_prefix_there() {
    for session in [json!({"session_id": "s"}), Value::Null] {
        let turn = |questions: u64| {
            let mut messages = history(0, questions, 1000);
            *messages.last_mut().unwrap() = say("user", words(questions, 1000) + &words(99, 600));
            (
                body(&messages, session.clone()),
                1100 + 1000 * questions as u32,
                (questions > 1).into(),
            )
        };
        let turns = [turn(1), (turn(2).0, 3100, 1504), (turn(3).0, 4100, 2512)];
        assert_eq!(verdict(&turns[..2]), named(Miss::PrefixChanged, "messages[1]"));
        assert_eq!(verdict(&turns), named(Miss::PrefixChanged, "messages[3]"));
    }
}

#[test]
fn users_who_ask_the_same_or_share_a_cache_key_have_sessions_of_their_own() {
    for more in [Value::Null, json!({"prompt_cache_key": "app"})] {
        let turn = |user: u64, questions: u64| {
            let mut messages = history(0, questions, 100);
            messages[0] = say("system", words(user + 50, 3000));
            (
                body(&messages, more.clone()),
                3000 + 100 * questions as u32,
                if questions == 1 { 0 } else { 2896 + 96 * questions as u32 },
            )
        };
        let found = records(
            &(1..=3)
                .flat_map(|questions| [0, 1, 2].map(|user| turn(user, questions)))
                .collect::<Vec<_>>(),
        );
        for (position, record) in found.iter().enumerate() {
            let shares = |other: usize| record.session == found[other].session;
            assert_eq!([0, 1, 2].map(shares), [0, 1, 2].map(|user| user == position % 3));
            assert_eq!(
                (record.turn, record.cache.as_ref().unwrap().miss),
                (Some(position as u32 / 3 + 1), None)
            );
        }
    }
}

#[test]
fn escapes_change_neither_a_history_nor_a_sessions_id() {
    let first = [say("user", "Où est la gare? 😀 ".repeat(400))];
    let second = [&first[..], &[say("assistant", "Là."), say("user", "Merci.")]].concat();
    let session = json!({"session_id": "josé-1"});
    let escaped = body(&second, session.clone())
        .replace('ù', "\\u00f9")
        .replace('é', "\\u00e9")
        .replace('😀', "\\ud83d\\ude00");
    let record = records(&[(body(&first, session), 2800, 0), (escaped, 2810, 2800)]).remove(1);
    let cache = record.cache.unwrap();
    assert_eq!(
        (record.session.as_deref(), record.turn, cache.miss, cache.shared_tokens),
        (Some("josé-1"), Some(2), None, 2800)
    );
}

#[test]
fn a_turn_whose_past_is_forgotten_has_no_number() {
    // Together they are more than the hashes of the default `limits.memory` cover.
    let filler = "x".repeat(1 << 20);
    let other = |number: u64| (plain(&[say("user", format!("{number}{filler}"))]), 250_000, 0);
    let turn = |questions| (plain(&history(0, questions, 100)), 600, 0);
    let turns: Vec<_> = [turn(1)].into_iter().chain((0..270).map(other)).chain([turn(2)]).collect();
    let record = records(&turns).pop().unwrap();
    let cache = record.cache.unwrap();
    assert_eq!((record.turn, cache.reusable_tokens, cache.miss), (None, None, None));
}

#[test]
fn a_turn_after_one_that_went_elsewhere_is_neither_a_hit_nor_a_miss() {
    let turn =
        |questions: u32| (plain(&history(0, questions.into(), 4000)), 500 + 4000 * questions, 0);
    let found = records(&[turn(1), turn(3)]);
    let cache = found[1].cache.as_ref().unwrap();
    assert_eq!((found[1].turn, cache.reusable_tokens, cache.miss), (None, None, None));
    assert_eq!(found[1].session, found[0].session);
}

#[test]
fn an_eviction_needs_enough_other_text_since_the_last_turn() {
    let turn = |questions: u32, cached| {
        (plain(&history(0, questions.into(), 4000)), 500 + 4000 * questions, cached)
    };
    let other = |seed, words: usize| (plain(&history(seed, 1, words)), words as u32, 0);
    let after = |words| verdict(&[turn(1, 0), other(100, words), turn(2, 0)]).unwrap().0;
    assert_eq!(
        [after(10), after(9000), after(60_000)],
        [Miss::Unknown, Miss::Unknown, Miss::Evicted]
    );
    // This cache has just kept a turn through three times as much.
    let proven = [turn(1, 0), other(100, 180_000), turn(2, 4496), other(200, 60_000), turn(3, 0)];
    assert_eq!(verdict(&proven).unwrap().0, Miss::Unknown);
}
