//! Requests for several choices. An engine schedules each by itself, so they start and end at different times.

use std::collections::BTreeMap;

use record::{Part, QueueFor, Record};
use tokenclock_core::scheduler::Limits;

use crate::playing::{Exchange, play};
use crate::rig::DONE;
use crate::scoring::totals;
use crate::simulation::{BASE, LIMITS, Simulation};
use crate::traces::{Gpu, Request, Trace};

/// Every `period`th request asks for so many `choices`, of a third to twice the first one's length.
fn run(simulation: Simulation, period: usize, choices: u32) -> (Trace, BTreeMap<String, Record>) {
    let trace = simulation.run_with(|requests| {
        for (number, first) in std::mem::take(requests).into_iter().enumerate() {
            let (id, tokens) = (first.id.clone(), first.output_tokens);
            // The others follow once it has been tokenized, and find its prompt cached.
            let start_ms = first.start_ms + 0.002 * f64::from(first.input_tokens) + 0.01;
            requests.push(first);
            requests.extend((1..choices).filter(|_| number % period == 0).map(|choice| Request {
                id: id.clone(),
                start_ms,
                input_tokens: 1,
                output_tokens: tokens * (1 + (number as u32 / 2 + 2 * choice) % 6) / 3,
                scheduled_ms: f64::MAX,
                stream: true,
                ..Request::default()
            }));
        }
    });
    let exchanges: Vec<_> = trace.requests.chunk_by(|a, b| a.id == b.id).map(as_one).collect();
    let records = play(&exchanges);
    (trace, records)
}

fn as_one(choices: &[Request]) -> Exchange {
    let mut exchange = choices[0].exchange(false);
    exchange.body = exchange.body.replacen('{', &format!(r#"{{"n":{},"#, choices.len()), 1);
    exchange.writes.clear();
    for (index, choice) in choices.iter().enumerate() {
        let event = |rest: &str| format!(r#"{{"choices":[{{"index":{index},{rest}}}]}}"#);
        for (ms, _) in &choice.chunks_ms {
            exchange.event(*ms, event(r#""delta":{"content":" time"}"#));
        }
        exchange.event(choice.end_ms, event(r#""delta":{},"finish_reason":"length""#));
    }
    exchange.writes.sort_by(|a, b| a.0.total_cmp(&b.0));
    exchange.event(exchange.writes.last().unwrap().0, DONE);
    exchange
}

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
        let curves = records.values().filter_map(|it| it.engine_costs.as_ref()?.curves.as_ref());
        let decode = &curves.max_by_key(|it| it.rows).unwrap().decode;
        let errors = [2.0, 8.0].map(|it| decode.at(it) / trace.engine.decoding_ms(it, 0.0) - 1.0);
        assert!(unknown < 0.01, "{seed}: {unknown}");
        assert!(errors.iter().all(|error| error.abs() < 0.04), "{seed}: {errors:?}");
    }
}
