//! Recognises a closed loop, as of `vllm bench serve --max-concurrency`: a fixed number of clients, each of which sends
//! its next request when its last has ended. Such arrivals follow the engine's speed, so with other settings they would not
//! come at their recorded times.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::tools::traffic::{Chain, RecordedTurn};

/// The share of the time for which one and the same number of requests must have been open. Clients take a moment to
/// send their next, and may be started one by one.
const STEADY: f64 = 0.8;

/// Never for sessions, whose turns follow each other already.
pub fn is_closed_loop(chains: &[Chain]) -> bool {
    let (events, last_start) = (events(chains), chains.iter().map(|chain| chain[0].start).max());
    let (mut open, mut since, mut spent) = (0, None, BTreeMap::<usize, Duration>::new());
    for &(at, event) in events.iter().take_while(|(at, _)| Some(*at) <= last_start) {
        *spent.entry(open).or_default() += at - since.replace(at).unwrap_or(at);
        open = if let Event::Start(_) = event { open + 1 } else { open - 1 };
    }
    let whole: Duration = spent.values().sum();
    let (clients, steady) = spent.into_iter().max_by_key(|(_, time)| *time).unwrap_or_default();
    steady > whole.mul_f64(STEADY)
        && (1..=chains.len() / 2).contains(&clients)
        && chains.iter().all(|chain| chain.len() == 1)
        && starts_follow_ends(&events)
}

/// Requests of one size that are sent at an even pace also keep a steady number open. Their starts keep step with each
/// other, where a closed loop's keep step with the ends.
fn starts_follow_ends(events: &[(Duration, Event)]) -> bool {
    let (mut latest_start, mut latest_end) = (Duration::ZERO, None);
    let (mut since_start, mut since_end) = (Vec::new(), Vec::new());
    for &(at, event) in events {
        if let Event::End(_) = event {
            latest_end = Some(at);
            continue;
        }
        since_start.extend(latest_end.map(|_| at - latest_start));
        since_end.extend(latest_end.map(|end| at - end));
        latest_start = at;
    }
    2 * spread(since_end) < spread(since_start)
}

/// The sum of the distances from the median.
fn spread(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times.iter().map(|time| time.abs_diff(times[times.len() / 2])).sum()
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
                    (owners[number], chain[0].pause) = (clients.len(), Some(Duration::ZERO));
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
