//! Engines whose prompts are read on other GPUs, seen from in front of both.

use record::{Part, QueueFor};
use tokenclock_core::scheduler::Limits;

use crate::ledgers::{later, records_of};
use crate::playing::{Exchange, play};
use crate::scoring::{says_elsewhere, totals};
use crate::simulation::{BASE, Disaggregated, LIMITS, Simulation};
use crate::staging::{STEP, after, assert_part, background, prompt, steps_until, stream};
use crate::traces::{Gpu, Request};

/// Shares, among the requests after the first 30 s.
#[derive(Debug)]
struct Scores {
    /// Of the records, those that say where prompts are read.
    says_elsewhere: f64,
    /// Of the waits for a first token, the time that is called own prefill beyond what was.
    false_prefill: f64,
    /// Of the requests that queued for over 500 ms, mostly on one side: those that were given that side, and the other.
    right_reason: f64,
    wrong_reason: f64,
}

fn scores(Disaggregated { legs, trace }: &Disaggregated) -> Scores {
    let legs: Vec<_> = legs.iter().filter(|(first, _)| first.start_ms > 30e3).collect();
    let records = records_of(trace, true);
    let (mut verdicts, mut false_ms, mut waited_ms) = (0.0, 0.0, 0.0);
    let (mut right, mut wrong, mut long) = (0.0, 0.0, 0.0);
    for (first, second) in &legs {
        let record = &records[&first.id];
        let [for_prefill, for_room] = [first, second].map(|it| it.scheduled_ms - it.start_ms);
        let (queued, wait) = (for_prefill + for_room, record.ttft_ms.unwrap());
        false_ms += (record.time_ms.unwrap()[Part::OwnPrefill] - (wait - queued)).max(0.0);
        waited_ms += wait;
        verdicts += f64::from(says_elsewhere(record));
        if queued > 500.0 && for_prefill.max(for_room) > 0.8 * queued {
            let is_right = |reason| (reason == QueueFor::Prefill) == (for_prefill > for_room);
            right += f64::from(record.queue_for.is_some_and(is_right));
            wrong += f64::from(record.queue_for.is_some_and(|reason| !is_right(reason)));
            long += 1.0;
        }
    }
    assert!(long >= 30.0, "only {long} requests queued");
    Scores {
        says_elsewhere: verdicts / legs.len() as f64,
        false_prefill: false_ms / waited_ms,
        right_reason: right / long,
        wrong_reason: wrong / long,
    }
}

fn shorten_chats(request: &mut Request) {
    if request.tenant == "chat" {
        request.input_tokens /= 12;
        request.messages[0][1][1] = request.input_tokens.into();
    }
}

/// The mean shares of right and of wrong reasons in four runs.
fn reasons(decoder: Simulation, prefill_gpus: usize) -> [f64; 2] {
    let mut means = [0.0; 2];
    for seed in 1..=4 {
        let scores =
            scores(&Simulation { seed, ..decoder }.disaggregated(prefill_gpus, shorten_chats));
        assert!(scores.says_elsewhere == 1.0 && scores.false_prefill < 0.07, "{scores:.3?}");
        means = [means[0] + scores.right_reason / 4.0, means[1] + scores.wrong_reason / 4.0];
    }
    means
}

#[test]
fn a_queue_for_the_prefill_gpus_is_no_lack_of_slots() {
    let [right, wrong] = reasons(Simulation { pace: 1.0, rate: 24.0, ..BASE }, 2);
    assert!(right > 0.9 && wrong < 0.01, "{right} and {wrong}");
}

#[test]
fn a_queue_for_the_decoding_engines_slots_is_no_prefill() {
    let limits = Limits { slots: 9, ..LIMITS };
    let decoder = Simulation { gpu: Gpu::Graphs, pace: 2.0, rate: 6.0, limits, ..BASE };
    let [right, wrong] = reasons(decoder, 1);
    assert!(right > 0.9 && wrong < 0.05, "{right} and {wrong}");
}

/// All 256 slots are taken at times. A request then leaves in nearly every step, so first tokens come steadily.
#[test]
fn a_queue_that_may_be_on_either_side_gets_no_wrong_reason() {
    let [_, wrong] = reasons(Simulation { gpu: Gpu::Graphs, pace: 2.0, rate: 50.0, ..BASE }, 4);
    assert!(wrong < 0.02, "{wrong}");
}

/// The decoding engine reads a preempted request's context again, and its streams stand still meanwhile.
#[test]
fn reading_a_preempted_context_again_is_no_pause() {
    let limits = Limits { kv_tokens: Some(92_600), ..LIMITS };
    let decoder = Simulation { pace: 2.0, rate: 22.0, seconds: 100.0, seed: 24, limits, ..BASE };
    let sum = totals(records_of(&decoder.disaggregated(2, |_| ()).trace, true).values());
    assert!(sum[Part::PutAside] > 0.0 && sum[Part::Pause] == 0.0, "{sum:?}");
}

/// Several prompts are always being read, while the decoding engine has room to spare.
#[test]
fn prompts_on_other_gpus_do_not_saturate_the_decoding_engine() {
    let decoder = Simulation { pace: 2.0, rate: 22.0, interval: 10, ..BASE };
    let records = records_of(&decoder.disaggregated(16, |_| ()).trace, true);
    let sum: f64 = records.values().filter_map(|it| it.engine_saturation).sum();
    assert!(sum < 0.45 * records.len() as f64, "{sum}");
}

/// Long prompts arrive in pairs, and the second of each overtakes the first. Between the pairs come ten tiny ones.
fn overtaking(steps: &[f64]) -> Vec<Exchange> {
    let mut exchanges = background("a", steps);
    for pair in 0..16u32 {
        let (start, tokens) =
            (1000.0 + f64::from(pair) * 4000.0, 8000 + 2000 * (pair % 4) as usize);
        let end = start + 0.1 * (tokens + 1000) as f64;
        let tiny = (0..10).map(|it| (format!("tiny{it}"), start + 2000.0 + 150.0 * f64::from(it)));
        let tiny = tiny.map(|(name, start)| (name, start, 20, start + STEP));
        let both =
            [("long".into(), start, tokens, end), ("short".into(), start + 50.0, 1000, end - 60.0)];
        for (name, start, tokens, end) in both.into_iter().chain(tiny) {
            let body = prompt(exchanges.len() as u64, tokens);
            exchanges.push(stream(&format!("{name}-{pair}"), start, body, after(steps, end, 20)));
        }
    }
    exchanges
}

/// Every step of 70 s, with a pause of so many `ms` after 68 s.
fn steps_with_pause(ms: f64) -> Vec<f64> {
    steps_until(70_000.0 + ms, &[(68_000.0, ms)])
}

#[test]
fn tiny_prompts_do_not_hide_that_long_ones_are_read_elsewhere() {
    let records = play(&overtaking(&steps_with_pause(0.0)));
    let costs = records["long-15"].engine_costs.as_ref().unwrap();
    assert!(costs.prefill_elsewhere);
    // Each token took 100 µs.
    let ms = costs.model().prompt_ms(10_000.0, 0.0, 0.0).unwrap();
    assert!((ms / 1000.0 - 1.0).abs() < 0.15, "{ms}");
}

#[test]
fn a_short_prompt_that_overtakes_a_long_one_is_not_given_its_time() {
    let records = play(&overtaking(&steps_with_pause(0.0)));
    // Of its 1,400 ms, 100 were its own. Such a prompt never came alone, so that is known only roughly.
    assert_part(&records["short-15"], Part::OwnPrefill, 100.0, 200.0);
    assert_part(&records["long-15"], Part::OwnPrefill, 1400.0, 200.0);
    assert_eq!(records["short-15"].queue_for, Some(QueueFor::Prefill));
}

/// The prompt is far larger than any before it, so no curve says that it cannot have cost the streams that much.
#[test]
fn a_pause_of_the_decoding_engine_is_not_blamed_on_a_prompt_that_is_read_elsewhere() {
    let steps = steps_with_pause(300.0);
    let mut exchanges = overtaking(&steps);
    exchanges.push(stream("large", 67_900.0, prompt(999, 60_000), after(&steps, 68_300.0, 20)));
    assert_part(&play(&exchanges)["a0"], Part::OthersPrefill, 0.0, 3.0 * STEP);
}

#[test]
fn prompts_that_wait_out_a_pause_of_the_decoding_engine_did_not_queue_for_prefill() {
    let steps = steps_with_pause(8000.0);
    let mut exchanges = overtaking(&steps);
    exchanges.extend((0..6u32).map(|number| {
        let (id, start) = (format!("held{number}"), 68_500.0 + 1000.0 * f64::from(number));
        stream(&id, start, prompt(900 + u64::from(number), 1000), after(&steps, 76_050.0, 20))
    }));
    let records = play(&exchanges);
    let reasons: Vec<_> = (0..6).map(|it| records[&format!("held{it}")].queue_for).collect();
    assert_eq!(reasons, [Some(QueueFor::Pause); 6]);
}

#[test]
fn an_engine_that_reads_its_own_prompts_again_is_noticed() {
    let decoder = Simulation { seconds: 120.0, ..BASE };
    let (before, after) =
        (decoder.disaggregated(1, |_| ()).trace, Simulation { seed: 2, ..decoder }.run());
    let first = before.requests.iter().map(|it| it.exchange(true));
    let records = play(
        &first.chain(after.requests.iter().map(|it| later(it, "+", 150e3))).collect::<Vec<_>>(),
    );
    assert!(says_elsewhere(&records[&before.requests.last().unwrap().id]));
    let late = after.requests.iter().filter(|it| it.start_ms > 45e3);
    assert_eq!(late.filter(|it| says_elsewhere(&records[&format!("{}+", it.id)])).count(), 0);
}
