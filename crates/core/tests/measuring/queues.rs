//! Requests that an engine keeps out, or puts aside, for want of room.

use rand::{RngExt, SeedableRng};
use record::{Cause, Part, QueueFor, Record};

use tokenclock_core::scheduler::Limits;

use crate::ledgers::records_of;
use crate::playing::{Exchange, play};
use crate::rig::{content, usage};
use crate::scoring::scores;
use crate::simulation::{BASE, LIMITS, Simulation};
use crate::staging::{STEP, after, assert_part, beside, prompt, stalls, steps, stream};

#[test]
fn a_stream_that_others_pass_by_was_put_aside_unless_its_tokens_say_otherwise() {
    let steps = steps(&[]);
    for (billed, aside) in [(80, 1000.0), (120, 0.0)] {
        let mut exchange = stream(
            "b",
            980.0,
            prompt(7, 50),
            [after(&steps, 1025.0, 40), after(&steps, 3025.0, 40)].concat(),
        );
        exchange.writes.insert(80, (4000.0, format!("data: {}\n\n", usage(50, billed))));
        let record = &beside(&steps, [exchange])["b"];
        assert_eq!(stalls(record), [(Cause::Alone, None)]);
        assert_part(record, Part::PutAside, aside, 1.0);
    }
}

#[test]
fn a_wait_for_a_slot_is_charged_to_those_who_held_the_slots() {
    let steps: Vec<_> = (1..400).map(|step| f64::from(step) * STEP).collect();
    let flood = (0..48u32).map(|number| {
        let chunks = after(&steps, 150.0 + f64::from(number / 16) * 2500.0, 100);
        stream(&format!("flood{number}"), 110.0, prompt(number.into(), 50), chunks)
    });
    let impatient = (0..25u32).map(|number| {
        let start = 300.0 + f64::from(number) * 150.0;
        Exchange {
            gives_up: Some(start + 2000.0),
            ..Exchange::new(&format!("user{number}"), start, prompt(99 + u64::from(number), 50))
        }
    });
    let records = play(&flood.chain(impatient).collect::<Vec<_>>());
    for (id, record) in &records {
        if id.starts_with("user") {
            assert_part(record, Part::Queue, 2000.0, 30.0);
            assert_eq!(
                (record.queue_for, record.delay_caused_ms),
                (Some(QueueFor::Slots), Some(0.0)),
                "{id}"
            );
            assert!(record.delayed_by[0].request_id.starts_with("flood"));
        }
    }
    let [queued, caused] =
        [|it: &Record| it.time_ms.unwrap()[Part::Queue], |it: &Record| it.delay_caused_ms.unwrap()]
            .map(|ms| records.values().map(ms).sum::<f64>());
    assert!((0.9..1.1).contains(&(caused / queued)), "{caused} of {queued}");
}

/// Steps that wander look like those of a small budget, and no earlier wait has shown that this engine has a limit.
#[test]
fn a_first_wait_for_room_on_a_noisy_engine_is_no_prefill() {
    // A larger batch earlier on shows that it is not slots that are short.
    for (earlier, reason) in [(0, QueueFor::Slots), (6, QueueFor::Memory)] {
        for seed in 0..20 {
            let (mut random, mut speed) = (rand::rngs::StdRng::seed_from_u64(seed), 1.0);
            let next = |from: &f64| {
                speed = 1.0 + 0.7 * (speed - 1.0) + random.random_range(-0.15..0.15);
                Some(from + STEP * speed).filter(|to| *to < 9000.0)
            };
            let mut steps: Vec<_> = std::iter::successors(Some(STEP), next).collect();
            let [taken, freed] = [2000.0, 7000.0].map(|at| steps.partition_point(|ms| *ms < at));
            for prefill in [taken, freed + 1] {
                steps[prefill..].iter_mut().for_each(|ms| *ms += 200.0);
            }
            let brief = (0..earlier).map(|number| {
                let chunks = after(&steps, 500.0, 40);
                stream(&format!("brief{number}"), 470.0, prompt(20 + number, 10), chunks)
            });
            let holder = stream("holder", 1960.0, prompt(8, 4000), steps[taken..=freed].to_vec());
            let waiter = stream("b", 4000.0, prompt(7, 4000), steps[freed + 1..][..20].to_vec());
            let records = beside(&steps, brief.chain([holder, waiter]));
            let record = &records["b"];

            assert_part(record, Part::Queue, steps[freed] - 4000.0, 10.0);
            assert_part(record, Part::OwnPrefill, 225.0, 10.0);
            assert_eq!(record.queue_for, Some(reason), "{seed}");
            assert_eq!(record.delayed_by[0].request_id, "holder", "{seed}");
        }
    }
}

#[test]
fn a_wait_that_ends_when_nobody_leaves_is_not_called_a_queue_for_slots() {
    let steps = steps(&[]);
    let record =
        &beside(&steps, [stream("b", 1000.0, prompt(7, 50), after(&steps, 2000.0, 9))])["b"];
    assert_eq!((record.queue_for, &record.delayed_by), (None, &vec![]));
    assert!(record.time_ms.unwrap()[Part::Unknown] > 800.0);
}

#[test]
fn a_wait_that_is_mostly_unknown_is_not_called_a_queue_for_prefill() {
    let steps = steps(&[(1100.0, 400.0)]);
    let ahead = stream("ahead", 1060.0, prompt(8, 8000), after(&steps, 1500.0, 150));
    let records =
        beside(&steps, [ahead, stream("b", 1070.0, prompt(7, 50), after(&steps, 4000.0, 9))]);
    assert_part(&records["b"], Part::Queue, 480.0, 30.0);
    assert_eq!(records["b"].queue_for, None);
}

/// Paced SGLang took 0.7 s to tokenize 20,000 tokens, and its streams went on meanwhile.
#[test]
fn a_long_prompt_that_is_being_tokenized_waits_for_prompt_processing() {
    let steps = steps(&[(1400.0, 3000.0)]);
    let long = stream("b", 1000.0, prompt(7, 20_000), after(&steps, 4400.0, 9));
    let record = &beside(&steps, [long])["b"];
    assert_part(record, Part::Queue, 400.0, 1.0);
    assert_eq!((record.queue_for, &record.delayed_by), (Some(QueueFor::Prefill), &vec![]));
}

#[test]
fn a_stream_that_comes_back_with_all_its_tokens_was_only_held_back() {
    let steps = steps(&[]);
    let chunks = [after(&steps, 1025.0, 40), after(&steps, 3025.0, 40)].concat();
    let mut exchange = stream("b", 980.0, prompt(7, 50), chunks);
    exchange.writes[40].1 = format!("data: {}\n\n", content(&" word".repeat(41)));
    let record = &beside(&steps, [exchange])["b"];
    assert_eq!(stalls(record), [(Cause::Alone, None)]);
    assert_part(record, Part::PutAside, 0.0, 0.0);
}

/// The times are those of vLLM on a CPU, which counted two preemptions. It had done too few prefills for a fit.
#[test]
fn the_second_prefill_of_streams_that_were_put_aside_is_no_mystery() {
    let run = |from: f64, to: f64, count: u32| {
        (0..count).map(move |step| from + (to - from) * f64::from(step) / f64::from(count - 1))
    };
    let (three, two) = (|| run(11_135.0, 14_195.0, 29), || run(14_277.0, 16_447.0, 28));
    let again = || run(21_573.0, 24_836.0, 43);
    let first = [4402.0].into_iter().chain(three()).chain(two()).chain(run(16_500.0, 18_648.0, 42));
    let records = play(&[
        stream("first", 0.0, prompt(1, 200), first),
        stream("second", 1504.0, prompt(2, 200), three().chain(two()).chain(again())),
        stream(
            "last",
            3002.0,
            prompt(3, 100),
            three().chain(again()).chain(run(24_885.0, 26_204.0, 28)),
        ),
    ]);
    for id in ["second", "last"] {
        assert_eq!(stalls(&records[id]), [(Cause::Alone, None)], "{id}");
        assert_part(&records[id], Part::Unknown, 0.0, 100.0);
    }
    // Half of its wait was for the first to end, and its context was two thirds of what was then worked on.
    assert_part(&records["second"], Part::PutAside, 2200.0 + 1900.0, 250.0);
}

/// A request that streams nothing may be counted as running while it waits. The batch then seems to have been larger once, so
/// that slots seem to be free. Two of these twelve runs still go wrong.
#[test]
fn a_queue_for_slots_is_found_when_half_the_requests_are_unstreamed() {
    let (limits, sizes) = (Limits { slots: 5, ..LIMITS }, Some([900.0, 80.0]));
    let is_right = |seed: &u64| {
        let engine = Simulation { limits, unstreamed: 0.5, pace: 4.0, rate: 7.5, sizes, ..BASE };
        let trace = Simulation { seed: *seed, ..engine }.run();
        let scores = scores(&trace, &records_of(&trace, true));
        scores["placed"] > 92.0 && scores["queue_for"] > 95.0 && scores["misplaced"] < 5.0
    };
    assert!((1..=12).filter(is_right).count() >= 10);
}
