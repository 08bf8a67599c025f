//! Which requests cost others most, in bounded memory.

use std::collections::HashMap;

use super::summary::{Brief, Culprit};
use record::{Record, to_the_microsecond};

const MOST_KEPT: usize = 4096;
const LISTED: usize = 5;

/// Keeps the heavier half when it is full, so a light entry can be lost but hardly a heavy one.
fn prune<T>(entries: &mut HashMap<String, T>, weight: impl Fn(&T) -> f64) {
    if entries.len() > MOST_KEPT {
        let mut all: Vec<_> = entries.drain().collect();
        all.select_nth_unstable_by(MOST_KEPT / 2, |a, b| weight(&b.1).total_cmp(&weight(&a.1)));
        entries.extend(all.into_iter().take(MOST_KEPT / 2));
    }
}

/// The stalls that a request owns to, and all the delay.
fn owned(record: &Record) -> Option<(&String, [f64; 2])> {
    let ms = [record.stalled_others_ms, record.delay_caused_ms].map(|ms| ms.unwrap_or(0.0));
    record.request_id.as_ref().filter(|_| ms[0].max(ms[1]) > 0.0).map(|id| (id, ms))
}

/// What is known of the requests that delayed others, whether or not they are selected themselves. Of those that
/// share an id, it is the one that cost most.
#[derive(Default)]
pub struct Suspects(HashMap<String, (f64, Brief)>);

impl Suspects {
    pub fn note(&mut self, record: &Record) {
        if let Some((id, ms)) = owned(record).map(|(id, [stalls, all])| (id, stalls.max(all)))
            && self.0.get(id).is_none_or(|(known, _)| ms > *known)
        {
            self.0.insert(id.clone(), (ms, Brief::of(record)));
            prune(&mut self.0, |(ms, _)| *ms);
        }
    }
}

/// Each is of stalls, and of all delay.
#[derive(Default)]
struct Blame {
    named_by_victims: [f64; 2],
    owned: [f64; 2],
}

impl Blame {
    fn add(&mut self, other: Self) {
        self.named_by_victims =
            [0, 1].map(|kind| self.named_by_victims[kind] + other.named_by_victims[kind]);
        // Requests that share an id are not one culprit.
        self.owned = [0, 1].map(|kind| self.owned[kind].max(other.owned[kind]));
    }

    fn ms(&self) -> [f64; 2] {
        let ms = if self.owned == [0.0; 2] { self.named_by_victims } else { self.owned };
        ms.map(to_the_microsecond)
    }

    fn weight(&self) -> f64 {
        self.ms().into_iter().fold(0.0, f64::max)
    }
}

#[derive(Default)]
pub struct Culprits(HashMap<String, Blame>);

impl Culprits {
    pub fn add(&mut self, record: &Record) {
        let stalls =
            record.stalls.iter().filter_map(|stall| Some((stall.by.as_ref()?, [stall.ms, 0.0])));
        let delays = record.delayed_by.iter().map(|delay| (&delay.request_id, [0.0, delay.ms]));
        let named = stalls
            .chain(delays)
            .map(|(id, ms)| (id, Blame { named_by_victims: ms, ..Blame::default() }));
        for (id, blame) in
            named.chain(owned(record).map(|(id, owned)| (id, Blame { owned, ..Blame::default() })))
        {
            self.0.entry(id.clone()).or_default().add(blame);
        }
        prune(&mut self.0, Blame::weight);
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(id, blame)| self.0.entry(id).or_default().add(blame));
        prune(&mut self.0, Blame::weight);
    }

    pub fn top(&self, suspects: &Suspects) -> Vec<Culprit> {
        let mut all: Vec<_> = self.0.iter().collect();
        all.sort_by(|a, b| b.1.weight().total_cmp(&a.1.weight()).then(a.0.cmp(b.0)));
        let culprit = |(id, blame): (&String, &Blame)| Culprit {
            request: suspects.0.get(id).map_or_else(
                || Brief { request_id: Some(id.clone()), ..Brief::default() },
                |(_, brief)| brief.clone(),
            ),
            stalled_others_ms: blame.ms()[0],
            delay_caused_ms: Some(blame.ms()[1]).filter(|ms| *ms > 0.0),
        };
        all.into_iter().take(LISTED).map(culprit).collect()
    }
}
