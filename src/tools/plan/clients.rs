//! Recognises a closed loop, as of `vllm bench serve --max-concurrency`: a fixed number of clients, each of which sends
//! its next request when its last has ended. Such arrivals follow the engine's speed, so with other settings they would not
//! come at their recorded times.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::tools::traffic::{Chain, RecordedTurn};

/// The share of the time for which one and the same number of requests must have been open. Clients take a moment to
/// send their next, and may be started one by one.
const STEADY: f64 = 0.8;

/// The number of clients, if these requests come of a closed loop. A session's turns follow each other already.
pub fn count(chains: &[Chain]) -> Option<usize> {
    let last_start = chains.iter().map(|chain| chain[0].start).max()?;
    let (mut open, mut since, mut spent) = (0, None, BTreeMap::<usize, Duration>::new());
    for (at, event) in events(chains).into_iter().take_while(|(at, _)| *at <= last_start) {
        *spent.entry(open).or_default() += at - since.replace(at).unwrap_or(at);
        open = if let Event::Start(_) = event { open + 1 } else { open - 1 };
    }
    let whole: Duration = spent.values().sum();
    let (clients, steady) = spent.into_iter().max_by_key(|(_, time)| *time)?;
    let is_closed = steady > whole.mul_f64(STEADY) && (1..=chains.len() / 2).contains(&clients);
    (is_closed && chains.iter().all(|chain| chain.len() == 1)).then_some(clients)
}

/// Makes one chain of each client's requests. The client that has been idle longest is taken to have sent the next.
pub fn link(chains: Vec<Chain>) -> Vec<Chain> {
    let events = events(&chains);
    let mut owners = vec![0; chains.len()];
    let mut unsent: Vec<_> = chains.into_iter().map(Some).collect();
    let (mut clients, mut idle) = (Vec::<Chain>::new(), VecDeque::new());
    for (at, event) in events {
        match event {
            Event::End(number) => idle.push_back((owners[number], at)),
            Event::Start(number) => {
                let Some(mut chain) = unsent[number].take() else { continue };
                if let Some((client, since)) = idle.pop_front() {
                    (owners[number], chain[0].pause) = (client, Some(at - since));
                    clients[client].append(&mut chain);
                } else {
                    owners[number] = clients.len();
                    clients.push(chain);
                }
            }
        }
    }
    clients
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Start(usize),
    End(usize),
}

fn events(chains: &[Chain]) -> Vec<(Duration, Event)> {
    let both = |(number, chain): (usize, &Chain)| {
        let RecordedTurn { start, record, .. } = &chain[0];
        let lasted = record.ended().duration_since(record.start.0).unwrap_or_default();
        [(*start, Event::Start(number)), (*start + lasted, Event::End(number))]
    };
    let mut events: Vec<_> = chains.iter().enumerate().flat_map(both).collect();
    events.sort();
    events
}
