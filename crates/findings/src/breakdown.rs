//! A few figures for each model or replica, and when and whose the requests were that went wrong.

use std::collections::BTreeMap;

use super::merge::Merge;
use super::periods::{Periods, best_run};
use super::spending::Spending;
use record::{Figure, Outcome, Record};

/// Later names are left out.
const MOST_NAMES: usize = 512;

fn entry<'a, T: Default>(map: &'a mut BTreeMap<String, T>, name: &str) -> Option<&'a mut T> {
    if !map.contains_key(name) && map.len() < MOST_NAMES {
        map.insert(name.into(), T::default());
    }
    map.get_mut(name)
}

#[derive(Clone, Copy, Default)]
pub struct Mean {
    sum: f64,
    pub count: u64,
}

impl Mean {
    fn add(&mut self, value: Option<f64>) {
        self.sum += value.unwrap_or(0.0);
        self.count += u64::from(value.is_some());
    }

    pub fn value(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

#[derive(Default)]
pub struct Figures {
    pub spending: Spending,
    pub failures: u64,
    /// These are of successes.
    pub ttft_ms: Mean,
    pub tpot_ms: Mean,
    pub duration_ms: Mean,
}

#[derive(Default)]
pub struct Breakdown(pub BTreeMap<String, Figures>);

impl Breakdown {
    pub fn add(&mut self, name: Option<&str>, record: &Record, spending: &Spending) {
        // A model that is only ever refused is a typo, and must not take the room of a real one.
        let name =
            name.filter(|name| record.outcome != Outcome::Rejected || self.0.contains_key(*name));
        let Some(figures) = name.and_then(|name| entry(&mut self.0, name)) else { return };
        figures.spending.merge_in(spending.clone());
        figures.failures += u64::from(record.outcome.is_failure());
        if record.outcome == Outcome::Ok {
            figures.duration_ms.add(record.duration_ms);
            for sequence in &record.sequences {
                figures.ttft_ms.add(sequence.sample(Figure::Ttft));
                figures.tpot_ms.add(sequence.sample(Figure::Tpot));
            }
        }
    }
}

/// The requests that went wrong in one way.
#[derive(Default)]
pub struct Mishaps {
    pub count: u64,
    by_end: Periods<u64>,
    pub tenants: BTreeMap<String, u64>,
    pub models: BTreeMap<String, u64>,
    pub instances: BTreeMap<String, u64>,
}

/// So many ended between two instants, in milliseconds since 1970.
pub struct Spell {
    pub count: u64,
    pub from_ms: u64,
    pub to_ms: u64,
}

impl Mishaps {
    pub fn add(&mut self, record: &Record) {
        self.count += 1;
        *self.by_end.at(record.ended()) += 1;
        let tenant = Some(record.tenant()).filter(|name| !name.is_empty());
        for (counts, name) in [
            (&mut self.tenants, &tenant),
            (&mut self.models, &record.model),
            (&mut self.instances, &record.instance),
        ] {
            if let Some(count) = name.as_deref().and_then(|name| entry(counts, name)) {
                *count += 1;
            }
        }
    }

    /// Whether they are over one in a hundred of all `requests`, or enough to matter however long the log is.
    pub fn is_notable(&self, requests: u64) -> bool {
        100 * self.count > requests || self.count >= 10
    }

    /// The densest run of periods if that stands out, and otherwise the time from the first to the last.
    pub fn spell(&self) -> Option<Spell> {
        let periods: Vec<_> =
            self.by_end.each().map(|(at, count)| (at, count.copied().unwrap_or(0))).collect();
        let spell = |run: &[(u64, u64)]| {
            let (from_ms, to_ms) = (run.first()?.0, run.last()?.0 + self.by_end.length_ms());
            Some(Spell { count: run.iter().map(|(_, count)| count).sum(), from_ms, to_ms })
        };
        let allowed = 3.0 * self.count as f64 / periods.len() as f64;
        let (_, densest) = best_run(periods.iter().map(|(_, count)| *count as f64 - allowed));
        spell(&periods[densest])
            .filter(|it| it.count >= 5.max(self.count / 4))
            .or_else(|| spell(&periods))
    }
}
