//! Whose prefill stalled the most, in bounded memory.

use std::collections::HashMap;

use super::summary::{Brief, Culprit};
use crate::record::Record;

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

/// What is known of the requests that stalled others, whether or not they are selected themselves.
#[derive(Default)]
pub struct Suspects(HashMap<String, (f64, Brief)>);

impl Suspects {
    pub fn note(&mut self, record: &Record) {
        if let Some((id, ms)) =
            record.request_id.as_ref().zip(record.stalled_others_ms.filter(|ms| *ms > 0.0))
        {
            self.0.insert(id.clone(), (ms, Brief::of(record)));
            prune(&mut self.0, |(ms, _)| *ms);
        }
    }
}

/// By culprit: the time that its victims name it for, and that it owns to.
#[derive(Default)]
pub struct Culprits(HashMap<String, [f64; 2]>);

impl Culprits {
    pub fn add(&mut self, record: &Record) {
        for stall in &record.stalls {
            if let Some(id) = &stall.by {
                self.0.entry(id.clone()).or_default()[0] += stall.ms;
            }
        }
        if let Some((id, ms)) =
            record.request_id.as_ref().zip(record.stalled_others_ms.filter(|ms| *ms > 0.0))
        {
            self.0.entry(id.clone()).or_default()[1] += ms;
        }
        prune(&mut self.0, |[named, owned]| named.max(*owned));
    }

    pub fn merge(&mut self, other: Self) {
        for (id, [named, owned]) in other.0 {
            let sums = self.0.entry(id).or_default();
            *sums = [sums[0] + named, sums[1] + owned];
        }
        prune(&mut self.0, |[named, owned]| named.max(*owned));
    }

    pub fn top(&self, suspects: &Suspects) -> Vec<Culprit> {
        let mut all: Vec<_> =
            self.0.iter().map(|(id, [named, owned])| (id, named.max(*owned))).collect();
        all.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(b.0)));
        let culprit = |(id, ms): (&String, f64)| Culprit {
            request: suspects.0.get(id).map_or_else(
                || Brief { request_id: Some(id.clone()), ..Brief::default() },
                |(_, brief)| brief.clone(),
            ),
            stalled_others_ms: (ms * 1e3).round() / 1e3,
        };
        all.into_iter().take(LISTED).map(culprit).collect()
    }
}
