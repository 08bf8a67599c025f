//! Counts the engines that serve at one time. Their names would be too many, since a rollout gives each pod a new one.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::SystemTime;

use record::Record;

const MOST_ENGINES: usize = 1 << 16;
const MOST_MOMENTS: usize = 1024;

#[derive(Default)]
pub struct Census {
    engines: BTreeMap<EngineName, Life>,
    /// The starts of every `2 ^ thinnings`th request. Engines are counted at these, so quiet hours weigh little.
    moments: Vec<SystemTime>,
    thinnings: u32,
    requests: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EngineName {
    family: String,
    instance: Option<String>,
    name: String,
}

/// An engine is there from its first request to its last, however few it gets between them.
struct Life {
    during: RangeInclusive<SystemTime>,
    requests: u64,
}

/// Whether a name is that of an engine, given the requests of its instance's busiest name. An instance's ranks get
/// similar numbers, so a rare name is one that was used for a while before the ranks had been told apart.
pub fn is_lasting(requests: u64, busiest: u64) -> bool {
    4 * requests >= busiest
}

impl Census {
    pub fn add(&mut self, record: &Record) {
        let Some((name, family)) = record.engine.clone().zip(record.engine_family()) else {
            return;
        };
        let engine = EngineName { family: family.into(), instance: record.instance.clone(), name };
        let (start, end) = (record.start.0, record.ended());
        if self.engines.len() < MOST_ENGINES || self.engines.contains_key(&engine) {
            let life =
                self.engines.entry(engine).or_insert(Life { during: start..=end, requests: 0 });
            life.during = start.min(*life.during.start())..=end.max(*life.during.end());
            life.requests += 1;
        }
        if self.requests.trailing_zeros() >= self.thinnings {
            self.moments.push(start);
        }
        self.requests += 1;
        if self.moments.len() == MOST_MOMENTS {
            self.moments = self.moments.iter().copied().step_by(2).collect();
            self.thinnings += 1;
        }
    }

    /// The number of this model's engines that the median request had to choose from.
    pub fn engines(&self, family: &str) -> u32 {
        let ours: Vec<_> = self.engines.iter().filter(|(it, _)| it.family == family).collect();
        let mut lives = Vec::new();
        for instance in ours.chunk_by(|(a, _), (b, _)| a.instance == b.instance) {
            let all = instance.iter().map(|(_, life)| *life);
            let busiest = all.clone().map(|life| life.requests).max().unwrap_or(0);
            lives.extend(all.filter(|life| is_lasting(life.requests, busiest)));
        }
        let present = |at| lives.iter().filter(|life| life.during.contains(at)).count() as u32;
        let mut counts: Vec<_> = self.moments.iter().map(present).filter(|it| *it > 0).collect();
        counts.sort_unstable();
        counts.get(counts.len() / 2).copied().unwrap_or(1)
    }
}
