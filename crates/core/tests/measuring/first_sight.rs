//! Causes in a process that has just started, where nothing has been learnt that could mend a wrong guess.

use record::{Cause, Part, QueueFor, Record};
use serde_json::json;

use crate::playing::{Exchange, play};
use crate::rig::{DONE, delta};
use crate::staging::{STEP, after, assert_part, background, beside, prompt, stalls, steps, stream};

#[track_caller]
fn assert_blamed_or_unknown(victim: &Record, culprit: &str) {
    let found = stalls(victim);
    assert!(
        found == [(Cause::Prefill, Some(culprit))] || found == [(Cause::Unknown, None)],
        "{found:?}"
    );
    assert_part(victim, Part::Pause, 0.0, 0.0);
    assert_part(victim, Part::PutAside, 0.0, 0.0);
}

#[test]
fn a_long_prompt_for_a_new_name_or_none_is_no_pause() {
    let steps = steps(&[(2000.0, 500.0)]);
    for (name, chunks) in [(Some("adapter"), 40), (None, 40), (Some("alias"), 2)] {
        let mut body = prompt(7, 9000);
        match name {
            Some(name) => body["model"] = name.into(),
            None => _ = body.as_object_mut().unwrap().remove("model"),
        }
        let long = stream("long", 1990.0, body, after(&steps, 2500.0, chunks));
        assert_blamed_or_unknown(&beside(&steps, [long])["a0"], "long");
    }
}

#[test]
fn a_long_prompt_that_is_not_streamed_is_no_pause() {
    for extras in [&[(2000.0, 500.0)][..], &[(2000.0, 200.0), (2225.0, 200.0), (2450.0, 200.0)]] {
        let mut body = prompt(7, 9000);
        body["stream"] = false.into();
        let mut long = Exchange::new("long", 1990.0, body);
        let choice = json!({"index": 0, "message": {"content": "a"}, "finish_reason": "length"});
        long.writes.push((4000.0, json!({"choices": [choice]}).to_string()));
        assert_blamed_or_unknown(&beside(&steps(extras), [long])["a0"], "long");
    }
}

#[test]
fn a_pause_in_the_step_of_a_prompt_whose_like_were_cheap_is_a_pause() {
    let (mut extras, mut starts) = (Vec::new(), Vec::new());
    for number in 0..10 {
        let begins = 500.0 + f64::from(number) * (16.0 * STEP + 2.0);
        extras.push((begins, if number == 9 { 352.0 } else { 2.0 }));
        starts.push(begins - 10.0);
    }
    let steps = steps(&extras);
    let one = |(seed, start): (u64, f64)| {
        stream(&format!("b{seed}"), start, prompt(seed, 1300), after(&steps, start + STEP, 5))
    };
    assert_eq!(stalls(&beside(&steps, (10..).zip(starts).map(one))["a0"]), [(Cause::Pause, None)]);
}

#[test]
fn a_prefill_on_one_of_two_ranks_puts_nobody_aside() {
    for offset in [0.0, 0.3, 11.0] {
        let (stalled, flowing) = (steps(&[(2000.0, 500.0)]), steps(&[]));
        let mut others = background("b", &flowing.iter().map(|ms| ms + offset).collect::<Vec<_>>());
        others.push(stream("long", 1990.0, prompt(7, 9000), after(&stalled, 2500.0, 40)));
        let records = beside(&stalled, others);
        assert_blamed_or_unknown(&records["a0"], "long");
        assert_eq!(stalls(&records["b0"]), []);
        assert_part(&records["long"], Part::Queue, 0.0, 3.0 * STEP);
    }
}

#[test]
fn each_of_several_choices_is_a_sequence_in_the_batch() {
    // A step takes 20 ms, and 1 ms for each further sequence.
    let is_crowded = |ms: f64| (4000.0..9000.0).contains(&ms);
    let next = |from: &f64| {
        Some(from + if is_crowded(*from) { 30.0 } else { 22.0 }).filter(|to| *to < 12e3)
    };
    let steps: Vec<_> = std::iter::successors(Some(STEP), next).collect();
    let mut body = prompt(7, 10);
    body["n"] = 8.into();
    let mut eight = Exchange::new("eight", 3980.0, body);
    for ms in steps.iter().filter(|ms| is_crowded(**ms)) {
        for index in 0..8 {
            eight.event(
                *ms,
                delta(r#"{"content":" a"}"#)
                    .replace(r#""index":0"#, &format!(r#""index":{index}"#)),
            );
        }
    }
    eight.event(9000.0, DONE);
    let costs = beside(&steps, [eight])["a0"].engine_costs.clone().unwrap();
    assert!((costs.sequence_us / 1000.0 - 1.0).abs() < 0.25, "{costs:?}");
}

#[test]
fn prompts_that_cost_the_streams_nothing_are_read_elsewhere() {
    let steps: Vec<_> = (1..1600).map(|step| f64::from(step) * STEP).collect();
    let (mut exchanges, mut free_at) = (background("a", &steps), 0.0f64);
    for number in 0..24u32 {
        // Each second prompt comes just after the one before, and waits for it.
        let start = 1000.0 + f64::from(number / 2) * 3000.0 + f64::from(number % 2) * 50.0;
        let tokens = 4000 + 1000 * (number % 5) as usize;
        free_at = free_at.max(start) + 0.1 * tokens as f64;
        exchanges.push(stream(
            &format!("b{number}"),
            start,
            prompt(number.into(), tokens),
            after(&steps, free_at, 20),
        ));
    }
    let records = play(&exchanges);
    let last = &records["b23"];
    assert!(last.engine_costs.as_ref().unwrap().prefill_elsewhere);
    assert_part(last, Part::OwnPrefill, 700.0, 2.0 * STEP);
    assert_part(last, Part::Queue, 550.0, 2.0 * STEP);
    assert_eq!((last.queue_for, &*last.delayed_by[0].request_id), (Some(QueueFor::Prefill), "b22"));
    assert!((records["b22"].delay_caused_ms.unwrap() - last.delayed_by[0].ms).abs() < STEP);
    assert_part(&records["a0"], Part::OthersPrefill, 0.0, 1.0);
}

#[test]
fn a_stream_that_hangs_is_put_aside_only_while_others_flow() {
    let steps = steps(&[]);
    let chunks = after(&steps, 1000.0, 40).into_iter().chain([60_000.0]);
    let hung = &beside(&steps, [stream("hung", 980.0, prompt(7, 10), chunks)])["hung"];
    assert_part(hung, Part::PutAside, 4000.0, 200.0);
    assert_part(hung, Part::Unknown, 54_000.0, 200.0);
}
