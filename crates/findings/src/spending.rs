//! Where some requests' time went, and what they cost others. Its JSON form is public: add keys, and change none.

use std::collections::BTreeMap;

use serde::Serialize;

use super::merge::Merge;
use record::{Ledger, Miss, Part, QueueFor, Record, Unexplained, to_the_microsecond};

pub const OTHER: &str = "other";

#[derive(Clone, Default, Serialize)]
pub struct Spending {
    #[serde(skip)]
    pub requests: u64,
    /// This and the next two are `None` if no record says.
    pub time_ms: Option<Ledger>,
    pub delay_caused_ms: Option<f64>,
    pub engine_ms: Option<f64>,
    pub queue_ms_for: BTreeMap<QueueFor, f64>,
    pub unexplained: BTreeMap<Unexplained, u64>,
    /// The unknown time of those requests.
    #[serde(skip)]
    pub unexplained_ms: BTreeMap<Unexplained, f64>,
    pub cache_misses: BTreeMap<Miss, Misses>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Misses {
    pub turns: u64,
    pub tokens: u64,
    pub lost_ms: f64,
}

impl Spending {
    pub fn of(record: &Record) -> Self {
        let [queued, unknown] =
            [Part::Queue, Part::Unknown].map(|it| record.time_ms.unwrap_or_default()[it]);
        let miss = record.cache.as_ref().and_then(|cache| {
            let tokens = cache.missed_tokens().into();
            let lost_ms = cache.lost_ms.unwrap_or(0.0);
            Some((cache.miss?, Misses { turns: 1, tokens, lost_ms }))
        });
        Self {
            requests: 1,
            time_ms: record.time_ms,
            delay_caused_ms: record.delay_caused_ms,
            engine_ms: record.engine_ms.map(|work| work.total()),
            queue_ms_for: record.queue_for.map(|reason| (reason, queued)).into_iter().collect(),
            unexplained: record.unexplained.map(|reason| (reason, 1)).into_iter().collect(),
            unexplained_ms: record.unexplained.map(|it| (it, unknown)).into_iter().collect(),
            cache_misses: miss.into_iter().collect(),
        }
    }

    /// The time beyond what the requests would have taken alone, as far as its cause is known.
    pub fn waited_ms(&self) -> f64 {
        self.time_ms.map_or(0.0, |ledger| ledger.waits().map(|(_, ms)| ms).sum())
    }

    /// The same, unless nearly all of the time is unknown, when it would falsely say that nothing was lost.
    pub fn known_wait_ms(&self) -> Option<f64> {
        self.time_ms.filter(|it| it[Part::Unknown] <= 0.9 * it.total()).map(|_| self.waited_ms())
    }

    /// The prefill that cache misses cost.
    pub fn missed_ms(&self) -> f64 {
        self.cache_misses.values().fold(0.0, |sum, misses| sum + misses.lost_ms)
    }

    /// The time that these requests lost to waits and to cache misses.
    pub fn lost_ms(&self) -> f64 {
        self.waited_ms() + self.missed_ms()
    }

    pub fn caused_ms(&self) -> f64 {
        self.delay_caused_ms.unwrap_or(0.0)
    }

    /// Whether most of what these requests lost to others was caused by requests that are not among them.
    pub fn lacks_culprits(&self) -> bool {
        let paused = self.queue_ms_for.get(&QueueFor::Pause).unwrap_or(&0.0);
        let to_others = |it: Ledger| {
            it[Part::Queue] - paused + it[Part::OthersPrefill] + it[Part::OthersDecode]
        };
        self.delay_caused_ms
            .zip(self.time_ms)
            .is_some_and(|(caused, ledger)| 2.0 * caused < to_others(ledger))
    }

    /// The part that took most of `waited_ms`.
    pub fn main_wait(&self) -> Option<(Part, f64)> {
        self.time_ms?.waits().filter(|(_, ms)| *ms > 0.0).max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The same, or `Unknown` if more time than that has no known cause. `None` if neither is a hundredth of the time.
    pub fn main_cause(&self) -> Option<(Part, f64)> {
        let ledger = self.time_ms?;
        let causes = self.main_wait().into_iter().chain([(Part::Unknown, ledger[Part::Unknown])]);
        causes.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|(_, ms)| *ms > 0.01 * ledger.total())
    }

    /// Each kind of wait, with the longest first. The queue is divided by what it was for, as far as that is known.
    pub fn waits(&self) -> Vec<(Part, Option<QueueFor>, f64)> {
        let explained: f64 = self.queue_ms_for.values().sum();
        let rest = |(part, ms)| (part, None, if part == Part::Queue { ms - explained } else { ms });
        let queues = self.queue_ms_for.iter().map(|(reason, ms)| (Part::Queue, Some(*reason), *ms));
        let others = self.time_ms.into_iter().flat_map(Ledger::waits).map(rest);
        let mut waits: Vec<_> = queues.chain(others).collect();
        waits.sort_by(|a, b| b.2.total_cmp(&a.2));
        waits
    }

    /// What the largest part of the queue was for, if that is known.
    pub fn queue_for(&self) -> Option<QueueFor> {
        self.waits().into_iter().find(|(part, ..)| *part == Part::Queue)?.1
    }

    pub fn rounded(mut self) -> Self {
        self.time_ms = self.time_ms.map(Ledger::rounded);
        let sums = self.delay_caused_ms.iter_mut().chain(&mut self.engine_ms);
        let missed = self.cache_misses.values_mut().map(|misses| &mut misses.lost_ms);
        sums.chain(self.queue_ms_for.values_mut())
            .chain(missed)
            .for_each(|ms| *ms = to_the_microsecond(*ms));
        self
    }
}

impl Merge for Spending {
    fn merge_in(&mut self, other: Self) {
        self.requests += other.requests;
        self.time_ms.merge_in(other.time_ms);
        self.delay_caused_ms.merge_in(other.delay_caused_ms);
        self.engine_ms.merge_in(other.engine_ms);
        self.queue_ms_for.merge_in(other.queue_ms_for);
        self.unexplained.merge_in(other.unexplained);
        self.unexplained_ms.merge_in(other.unexplained_ms);
        self.cache_misses.merge_in(other.cache_misses);
    }
}

impl Merge for Misses {
    fn merge_in(&mut self, other: Self) {
        self.turns += other.turns;
        self.tokens += other.tokens;
        self.lost_ms += other.lost_ms;
    }
}

/// Keeps the `most` weighty names, and merges the rest under [`OTHER`].
pub fn fold_into_other<V: Merge>(
    map: &mut BTreeMap<String, V>,
    most: usize,
    weight: impl Fn(&V) -> f64,
) {
    let other = map.remove(OTHER);
    let smallest = base::ranking::remove_smallest(map, most, |_, value| weight(value));
    for value in other.into_iter().chain(smallest.into_iter().map(|(_, value)| value)) {
        map.entry(OTHER.into()).or_default().merge_in(value);
    }
}

/// The `MOST` tenants that lose or cost most time, and the rest as one.
#[derive(Clone, Default)]
pub struct ByTenant<const MOST: usize>(pub BTreeMap<String, Spending>);

impl<const MOST: usize> ByTenant<MOST> {
    pub fn add(&mut self, tenant: String, spending: Spending) {
        self.0.entry(tenant).or_default().merge_in(spending);
        if self.0.len() > 2 * MOST {
            self.trim();
        }
    }

    pub fn trim(&mut self) {
        let weight = |it: &Spending| it.lost_ms() + it.caused_ms() + it.engine_ms.unwrap_or(0.0);
        fold_into_other(&mut self.0, MOST, weight);
    }

    pub fn total(&self) -> Spending {
        let mut total = Spending::default();
        self.0.values().for_each(|spending| total.merge_in(spending.clone()));
        total
    }

    /// Those that have a name and any of the measure, with the most first.
    pub fn ranked(&self, measure: impl Fn(&Spending) -> f64) -> Vec<(&str, &Spending)> {
        let is_named = |name: &str| !name.is_empty() && name != OTHER;
        let mut all: Vec<_> = self.0.iter().map(|(name, it)| (&**name, it)).collect();
        all.retain(|(name, it)| is_named(name) && measure(it) > 0.0);
        all.sort_by(|a, b| measure(b.1).total_cmp(&measure(a.1)));
        all
    }
}

impl<const MOST: usize> Merge for ByTenant<MOST> {
    fn merge_in(&mut self, other: Self) {
        other.0.into_iter().for_each(|(tenant, spending)| self.add(tenant, spending));
    }
}
