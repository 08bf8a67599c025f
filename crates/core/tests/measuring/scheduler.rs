//! The miniature scheduler behind `simulate` and `plan`.

use tokenclock_core::scheduler::{Block, Limits, Order, Scheduler, Sequence, Step};

const LIMITS: Limits =
    Limits { slots: 2, batch_tokens: 10, kv_tokens: None, order: Order::Vllm, plans_ahead: false };

/// The sequences that get a token in each step.
fn run(limits: Limits, sequences: &[(u64, u32)]) -> Vec<String> {
    let mut scheduler = Scheduler::new(limits);
    let mut step = Step::default();
    for (number, (prompt, limit)) in (0..).zip(sequences) {
        scheduler.add(Sequence::new(number, *prompt, *limit, Vec::new()));
    }
    let next = || {
        (scheduler.load() > 0).then(|| scheduler.step(&mut step, || 1))?;
        Some(step.output.iter().map(|(number, _)| number.to_string()).collect())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_long_prompt_shares_its_steps_in_one_order_and_not_in_the_other() {
    assert_eq!(run(LIMITS, &[(5, 4), (25, 1)]), ["0", "0", "0", "01"]);
    assert_eq!(
        run(Limits { order: Order::Sglang, ..LIMITS }, &[(5, 3), (25, 1)]),
        ["0", "", "1", "0", "0"]
    );
}

#[test]
fn requests_queue_for_a_slot_and_are_preempted_for_room() {
    assert_eq!(run(Limits { slots: 1, ..LIMITS }, &[(1, 2), (1, 1)]), ["0", "0", "1"]);
    assert_eq!(
        run(Limits { kv_tokens: Some(8), ..LIMITS }, &[(2, 4), (2, 3)]),
        ["01", "01", "0", "0", "1"]
    );
}

#[test]
fn a_prompt_misses_the_step_that_has_been_planned() {
    let mut scheduler = Scheduler::new(Limits { plans_ahead: true, ..LIMITS });
    let mut step = Step::default();
    let prefills = [Some(0), Some(1), None].map(|arrival| {
        arrival
            .into_iter()
            .for_each(|number| scheduler.add(Sequence::new(number, 3, 9, Vec::new())));
        scheduler.step(&mut step, || 1);
        step.prefill.len()
    });
    assert_eq!(prefills, [1, 0, 1]);
}

#[test]
fn a_prefix_is_cached_until_others_need_its_room_and_its_end_goes_first() {
    let limits = Limits { batch_tokens: 99, kv_tokens: Some(50), ..LIMITS };
    let mut scheduler = Scheduler::new(limits);
    let mut step = Step::default();
    let cached = [0..3, 0..4, 10..13, 0..4].map(|keys| {
        scheduler.add(Sequence::new(0, 0, 1, keys.map(|key| Block { key, tokens: 10 }).collect()));
        scheduler.step(&mut step, || 1);
        step.prefill[0].earlier
    });
    assert_eq!(cached, [0, 30, 0, 10]);
}
