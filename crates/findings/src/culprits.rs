//! Which requests cost others most, in bounded memory.

use std::collections::BTreeMap;

use super::brief::Brief;
use super::merge::Merge;
use super::summary::Culprit;
use base::ranking::remove_smallest;
use record::{Record, to_the_microsecond};

const MOST_KEPT: usize = 4096;
const LISTED: usize = 5;
/// A request or a tenant that cost others less than this is no culprit.
pub const LEAST_HARM_MS: f64 = 1.0;

fn prune<T>(entries: &mut BTreeMap<String, T>, weight: impl Fn(&T) -> f64) {
    if entries.len() > MOST_KEPT {
        remove_smallest(entries, MOST_KEPT / 2, |_, entry| weight(entry));
    }
}

/// Delay that one request caused to others: the part that showed as stalls, and the total.
#[derive(Clone, Copy, Default)]
struct Harm {
    stalls_ms: f64,
    total_ms: f64,
}

impl Harm {
    /// As the request's own record states it. `None` if that has no id, or did no harm.
    fn stated_by(record: &Record) -> Option<(&String, Self)> {
        let harm = Self {
            stalls_ms: record.stalled_others_ms.unwrap_or(0.0),
            total_ms: record.delay_caused_ms.unwrap_or(0.0),
        };
        record.request_id.as_ref().zip((harm.weight() > 0.0).then_some(harm))
    }

    fn weight(self) -> f64 {
        self.stalls_ms.max(self.total_ms)
    }

    fn with(self, other: Self, join: fn(f64, f64) -> f64) -> Self {
        Self {
            stalls_ms: join(self.stalls_ms, other.stalls_ms),
            total_ms: join(self.total_ms, other.total_ms),
        }
    }
}

/// Who the requests were that delayed others, whether or not a filter selects them. If several share an id, it is the
/// one that cost most.
#[derive(Default)]
pub struct Suspects(BTreeMap<String, (f64, Brief)>);

impl Suspects {
    pub fn note(&mut self, record: &Record) {
        if let Some((id, harm)) = Harm::stated_by(record)
            && self.0.get(id).is_none_or(|(known, _)| harm.weight() > *known)
        {
            self.0.insert(id.clone(), (harm.weight(), Brief::of(record)));
            prune(&mut self.0, |(ms, _)| *ms);
        }
    }
}

/// A culprit's own record has all of its harm. If a filter has left that record out, its victims' records have some.
#[derive(Default)]
struct Blame {
    named_by_victims: Harm,
    stated: Harm,
}

impl Blame {
    fn harm(&self) -> Harm {
        if self.stated.weight() > 0.0 { self.stated } else { self.named_by_victims }
    }
}

#[derive(Default)]
pub struct Culprits(BTreeMap<String, Blame>);

impl Culprits {
    pub fn add(&mut self, record: &Record) {
        let named = |stalls_ms, total_ms| Blame {
            named_by_victims: Harm { stalls_ms, total_ms },
            ..Blame::default()
        };
        let stalls = record.stalls.iter().filter_map(|stall| {
            Some((stall.by.as_ref()?, named(stall.lost_ms.unwrap_or(stall.ms), 0.0)))
        });
        let delays =
            record.delayed_by.iter().map(|delay| (&delay.request_id, named(0.0, delay.ms)));
        let own =
            Harm::stated_by(record).map(|(id, stated)| (id, Blame { stated, ..Blame::default() }));
        self.extend(stalls.chain(delays).chain(own).map(|(id, blame)| (id.clone(), blame)));
    }

    fn extend(&mut self, more: impl IntoIterator<Item = (String, Blame)>) {
        for (id, more) in more {
            let blame = self.0.entry(id).or_default();
            blame.named_by_victims =
                blame.named_by_victims.with(more.named_by_victims, |a, b| a + b);
            // Requests that share an id are not one culprit.
            blame.stated = blame.stated.with(more.stated, f64::max);
        }
        prune(&mut self.0, |blame| blame.harm().weight());
    }

    pub fn top(&self, suspects: &Suspects) -> Vec<Culprit> {
        let mut all: Vec<_> = self.0.iter().map(|(id, blame)| (id, blame.harm())).collect();
        all.retain(|(_, harm)| harm.weight() >= LEAST_HARM_MS);
        all.sort_by(|a, b| b.1.weight().total_cmp(&a.1.weight()));
        let unknown = |id: &String| Brief { request_id: Some(id.clone()), ..Brief::default() };
        let culprit = |(id, harm): (&String, Harm)| Culprit {
            request: suspects.0.get(id).map_or_else(|| unknown(id), |(_, brief)| brief.clone()),
            stalled_others_ms: to_the_microsecond(harm.stalls_ms),
            delay_caused_ms: Some(to_the_microsecond(harm.total_ms)).filter(|ms| *ms > 0.0),
        };
        all.into_iter().take(LISTED).map(culprit).collect()
    }
}

impl Merge for Culprits {
    fn merge_in(&mut self, other: Self) {
        self.extend(other.0);
    }
}
