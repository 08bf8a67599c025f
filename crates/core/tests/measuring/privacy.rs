//! Nothing of a prompt's text leaves the process, not even as a hash.

use record::Miss;
use serde_json::json;

use crate::playing::{Exchange, play};
use crate::rig::{DONE, content};
use crate::traces::words;

/// The log, the metrics, the spans and the pages are all made from records.
#[test]
fn conversations_that_differ_only_in_their_letters_leave_equal_records() {
    let records = |spell: fn(&str) -> String| {
        let turn = |number: u64| {
            let system = json!({"role": "system", "content": spell(&words(number / 2, 2000))});
            let said = |at: u64| json!({"role": if at.is_multiple_of(2) { "user" } else { "assistant" }, "content": spell(&words(10 + at, 900))});
            let messages: Vec<_> = [system].into_iter().chain((0..=2 * number).map(said)).collect();
            let start = 1000.0 * number as f64;
            let mut exchange = Exchange::new(
                &format!("t{number}"),
                start,
                json!({"model": "m", "stream": true, "messages": messages}),
            );
            exchange.event(start + 100.0, content(" a"));
            exchange.event(start + 120.0, DONE);
            exchange
        };
        play(&[0, 1, 2].map(turn))
    };
    let plain = records(str::to_lowercase);
    assert_eq!(plain["t2"].cache.as_ref().unwrap().miss, Some(Miss::PrefixChanged));
    assert_eq!(plain, records(str::to_uppercase));
}
