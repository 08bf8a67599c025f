//! Requests for several choices. An engine schedules each by itself, so they start and end at different times.

use record::{Batch, Part, QueueFor};
use tokenclock_core::scheduler::Limits;

use crate::sampling::run;
use crate::scoring::{best_fit, totals};
use crate::simulation::{BASE, LIMITS, Simulation};
use crate::traces::Gpu;

#[test]
fn a_queue_for_slots_is_found_when_choices_wait_and_end_apart() {
    for (period, choices, rate) in [(10, 2, 9.0), (4, 4, 5.0), (1, 4, 2.2)] {
        for seed in 1..=3 {
            let limits = Limits { slots: 12, ..LIMITS };
            let (_, records) = run(Simulation { limits, rate, seed, ..BASE }, period, choices);
            let waited = |reason| {
                let those = records.values().filter(|it| it.queue_for == Some(reason));
                totals(those)[Part::Queue]
            };
            let all = totals(records.values());
            let [slots, memory] = [QueueFor::Slots, QueueFor::Memory].map(waited);
            let wait = all[Part::Queue] + all[Part::Unknown];
            assert!(slots > 0.98 * wait && memory == 0.0, "{period}, {seed}: {slots} of {wait}");
        }
    }
}

#[test]
fn a_request_decodes_until_its_last_choice_ends() {
    for seed in 1..=3 {
        let simulation = Simulation { gpu: Gpu::Experts, rate: 1.5, seed, ..BASE };
        let (trace, records) = run(simulation, 2, 4);
        let all = totals(records.values());
        let unknown = all[Part::Unknown] / all.total();
        let decode = &best_fit(records.values()).decode;
        let errors = [2.0, 8.0].map(|it| decode.at(it) / trace.engine.decoding_ms(it, 0.0) - 1.0);
        assert!(unknown < 0.01, "{seed}: {unknown}");
        assert!(errors.iter().all(|error| error.abs() < 0.04), "{seed}: {errors:?}");
    }
}

#[test]
fn hundreds_of_choices_of_one_request_all_count_in_the_batch() {
    // The simulated choices do not attend to their request's prompt, so that is kept short.
    let (limits, sizes) = (Limits { slots: 1024, ..LIMITS }, Some([8.0, 90.0]));
    let simulation = Simulation { limits, rate: 1.5, sizes, sending_ms: 0.0, ..BASE };
    let (trace, records) = run(simulation, 12, 600);
    let model = best_fit(records.values());
    let batch = Batch { sequences: 500.0, context: 500.0 * 50.0 };
    let true_ms = trace.engine.decoding_ms(batch.sequences, batch.context);
    let error = model.decode_ms(batch) / true_ms - 1.0;
    assert!(model.sequences_seen[1] >= 600.0, "{:?}", model.sequences_seen);
    assert!(error.abs() < 0.1, "{error}");
}
