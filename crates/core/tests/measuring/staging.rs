//! Streams on a made-up engine. Unless a test says otherwise, three of them run at 25 ms a step.

use std::collections::BTreeMap;

use record::{Cause, Part, Record};
use serde_json::{Value, json};

use crate::playing::{Exchange, play};
use crate::rig::{DONE, content};
use crate::traces::words;

pub const STEP: f64 = 25.0;

/// The ends of an engine's steps, up to six seconds.
pub fn steps(extras: &[(f64, f64)]) -> Vec<f64> {
    steps_until(6000.0, extras)
}

/// A step that begins at or just after a listed time takes that much more.
pub fn steps_until(end: f64, extras: &[(f64, f64)]) -> Vec<f64> {
    let next = |from: &f64| {
        let extra: f64 =
            extras.iter().filter(|(at, _)| (*at..at + STEP).contains(from)).map(|(_, ms)| ms).sum();
        Some(from + STEP + extra).filter(|to| *to < end)
    };
    std::iter::successors(Some(STEP), next).collect()
}

pub fn chat(text: impl Into<Value>) -> Value {
    json!({"model": "m", "stream": true, "messages": [{"role": "user", "content": text.into()}]})
}

pub fn prompt(seed: u64, tokens: usize) -> Value {
    chat(words(seed, tokens))
}

pub fn stream(
    id: &str,
    start: f64,
    body: Value,
    chunks: impl IntoIterator<Item = f64>,
) -> Exchange {
    let mut exchange = Exchange::new(id, start, body);
    chunks.into_iter().for_each(|ms| exchange.event(ms, content(" a")));
    exchange.event(exchange.writes.last().map_or(start, |(ms, _)| *ms), DONE);
    exchange
}

/// So many of the steps' ends, from an instant on.
pub fn after(steps: &[f64], from: f64, count: usize) -> Vec<f64> {
    steps.iter().copied().filter(|ms| *ms >= from).take(count).collect()
}

pub fn background(name: &str, steps: &[f64]) -> Vec<Exchange> {
    let one = |number: u32| {
        let chunks = steps.iter().map(|ms| ms + 0.1 * f64::from(number));
        stream(
            &format!("{name}{number}"),
            (steps[0] - STEP).max(0.0),
            prompt(number.into(), 10),
            chunks,
        )
    };
    (0..3).map(one).collect()
}

pub fn beside(
    steps: &[f64],
    others: impl IntoIterator<Item = Exchange>,
) -> BTreeMap<String, Record> {
    play(&background("a", steps).into_iter().chain(others).collect::<Vec<_>>())
}

pub fn stalls(record: &Record) -> Vec<(Cause, Option<&str>)> {
    record.stalls.iter().map(|stall| (stall.cause, stall.by.as_deref())).collect()
}

#[track_caller]
pub fn assert_part(record: &Record, part: Part, ms: f64, within: f64) {
    let ledger = record.time_ms.unwrap();
    assert!((ledger[part] - ms).abs() <= within, "{part:?} is not {ms} in {}", json!(ledger));
}
