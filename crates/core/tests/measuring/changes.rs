//! An engine that is restarted with other costs or flags, behind a sidecar that goes on running.

use record::{Part, Record};

use crate::ledgers::later;
use crate::playing::play;
use crate::scoring::totals;
use crate::simulation::{BASE, Simulation};

const RESTART_MS: f64 = 130e3;
/// The time that the new costs may take to be learnt.
const LEARNT_MS: f64 = 45e3;

/// The records of the second engine's later requests: from a sidecar that knew the first engine, and from a new one.
fn after_restart(first: Simulation, second: Simulation) -> [Vec<Record>; 2] {
    let [first, second] = [first, second].map(|it| Simulation { seconds: 100.0, ..it }.run());
    let old = first.requests.iter().filter(|it| it.end_ms < RESTART_MS).map(|it| it.exchange(true));
    let new = || second.requests.iter().map(|it| later(it, "new", RESTART_MS));
    [old.chain(new()).collect::<Vec<_>>(), new().collect()].map(|exchanges| {
        let mut records = play(&exchanges);
        let settled = second.requests.iter().filter(|it| it.start_ms > LEARNT_MS);
        settled.map(|it| records.remove(&format!("{}new", it.id)).unwrap()).collect()
    })
}

/// The medians of a step's time, and of the prefill of so many `tokens`.
fn costs(records: &[Record], tokens: f64) -> [f64; 2] {
    let all = || records.iter().filter_map(|it| it.engine_costs.as_ref());
    let steps: Vec<_> = all().map(|it| it.step_ms).collect();
    [steps, all().map(|it| it.model().prompt_ms(tokens, 0.0, 0.0).unwrap_or(0.0)).collect()].map(
        |mut values| {
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        },
    )
}

#[test]
fn each_speed_follows_its_own_part_of_the_work() {
    for (seed, prompt_pace) in (1..).zip([1.0, 1.5, 2.0, 3.0, 0.5, 1.0, 1.5, 2.0]) {
        let sizes = (seed > 4).then_some([2000.0, 150.0]);
        let usual = Simulation { rate: 4.0, sizes, seed, ..BASE };
        let [kept, _] = after_restart(usual, Simulation { prompt_pace, seed: seed + 10, ..usual });
        let costs = kept.last().unwrap().engine_costs.clone().unwrap();
        let (speed, prefill_speed) = (costs.speed.unwrap(), costs.prefill_speed.unwrap());
        println!("{seed}: {speed}, and {prefill_speed} for {prompt_pace}");
        assert!((speed - 1.0).abs() < 0.05 && (prefill_speed / prompt_pace - 1.0).abs() < 0.1);
    }
}

#[test]
fn new_costs_are_learnt_as_a_new_sidecar_would_learn_them() {
    let mut wrong = Vec::new();
    for (sizes, seed) in
        [(None, 1), (Some([800.0, 80.0]), 2), (None, 3), (Some([2000.0, 150.0]), 4)]
    {
        let usual = Simulation { rate: 4.0, sizes, seed, ..BASE };
        let slow_decoding = Simulation { pace: 6.0, prompt_pace: 0.5, rate: 8.0, ..usual };
        let changes = [
            ("prefill", Simulation { prompt_pace: 2.0, ..usual }),
            ("decoding", slow_decoding),
            ("interval", Simulation { interval: 10, ..usual }),
        ];
        for (name, changed) in changes {
            for (way, first, second) in [("up", usual, changed), ("down", changed, usual)] {
                let [kept, fresh] = after_restart(first, Simulation { seed: seed + 10, ..second });
                let tokens = sizes.map_or(2000.0, |[prompt, _]| prompt);
                let [[step, prefill], [true_step, true_prefill]] =
                    [&kept, &fresh].map(|it| costs(it, tokens));
                let sum = totals(kept.iter());
                let paused = sum[Part::Pause] / sum.total();
                let line = format!(
                    "{seed} {name} {way}: {step:.1} for {true_step:.1}, {prefill:.0} for {true_prefill:.0}, {paused:.3} paused"
                );
                println!("{line}");
                // The prefill curve may rest on only a dozen prompts by then.
                let is_right = (step / true_step - 1.0).abs() < 0.08
                    && (prefill / true_prefill - 1.0).abs() < 0.2
                    && paused < 0.005;
                wrong.extend((!is_right).then_some(line));
            }
        }
    }
    assert_eq!(wrong, [""; 0]);
}

/// Under a small budget the fitted cost of prompts wanders, and on these engines it is learnt anew for no reason.
#[test]
fn an_engine_that_has_not_changed_keeps_its_prefill_speed() {
    for (seed, pace, seconds) in [(7046, 1.0, 300.0), (7053, 1.0, 300.0), (7107, 0.15, 60.0)] {
        let trace = Simulation { seconds, ..Simulation::random(seed).0 }.scaled(pace, 1.0).run();
        let exchanges: Vec<_> =
            trace.requests.iter().map(|it| it.exchange(seed % 2 == 0)).collect();
        let mut costs = play(&exchanges).into_values().filter_map(|it| it.engine_costs);
        assert!(
            costs.all(|it| it.prefill_speed.is_none() || it.prefill_speed == it.speed),
            "{seed}"
        );
    }
}
