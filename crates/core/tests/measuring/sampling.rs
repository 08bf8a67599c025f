//! Simulates traffic in which requests ask for several choices, each of a length of its own.

use std::collections::BTreeMap;

use record::Record;

use crate::playing::{Exchange, play};
use crate::rig::DONE;
use crate::simulation::Simulation;
use crate::traces::{Request, Trace};

/// Every `period`th request asks for so many `choices`, of a third to twice the first one's length.
pub fn run(
    simulation: Simulation,
    period: usize,
    choices: u32,
) -> (Trace, BTreeMap<String, Record>) {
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
