//! A bounded part of some traffic, as the requests that each engine got.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::clients;
use super::routing::{Routing, count_engines, recorded_engines};
use super::segment::{Request, Segment, Traffic};
use crate::tools::traffic::{Chain, Chains, Row};
use record::{Outcome, Record, unix_millis};

const MOST_ROWS: usize = 24_000;
/// Traffic is kept in whole stretches of this length, so that its bursts and sessions stay as they were.
const STRETCH_MS: f64 = 300_000.0;

/// Replicas are sampled in groups of this size, so that a sample holds what several of them got at the same time.
/// Another routing can then be tried within each group.
const GROUP: usize = 8;
const MOST_INSTANCES: usize = 1 << 16;

/// The number of a group of replicas, and that of a stretch of time.
type Stretch = (u64, u64);

/// Keeps stretches that are spread evenly over the time and the groups of replicas.
#[derive(Default)]
pub struct Sampler {
    groups: HashMap<Option<String>, u64>,
    stretches: BTreeMap<Stretch, Vec<Row>>,
    /// One of every `2 ^ thinnings` is kept.
    thinnings: u32,
    first: Option<Stretch>,
    kept: usize,
    pub offered: u64,
}

impl Sampler {
    fn is_kept(&self, stretch: Stretch) -> bool {
        let place = |(group, number): Stretch| group + number;
        // Never the first, which begins in mid-stretch, unless it is all there is.
        place(stretch)
            .wrapping_sub(self.first.map_or(0, place))
            .wrapping_sub(u64::from(self.thinnings > 0))
            .trailing_zeros()
            >= self.thinnings
    }

    fn group_of(&mut self, instance: &Option<String>) -> u64 {
        let next = (self.groups.len() / GROUP) as u64;
        if self.groups.len() < MOST_INSTANCES && !self.groups.contains_key(instance) {
            self.groups.insert(instance.clone(), next);
        }
        self.groups.get(instance).copied().unwrap_or(next)
    }

    pub fn add(&mut self, row: Row) {
        self.offered += 1;
        let key = (
            self.group_of(&row.record.instance),
            (unix_millis(row.record.start.0) / STRETCH_MS) as u64,
        );
        self.first.get_or_insert(key);
        if !self.is_kept(key) && !self.stretches.contains_key(&key) {
            return;
        }
        let rows = self.stretches.entry(key).or_default();
        if rows.len() < MOST_ROWS {
            rows.push(row);
            self.kept += 1;
        }
        while self.kept > MOST_ROWS && self.stretches.len() > 1 {
            self.thinnings += 1;
            let mut unwanted: Vec<_> =
                self.stretches.keys().copied().filter(|key| !self.is_kept(*key)).collect();
            unwanted.sort_by_key(|key| self.stretches[key].len());
            for key in unwanted.iter().take(self.stretches.len() - 1) {
                self.kept -= self.stretches.remove(key).map_or(0, |rows| rows.len());
            }
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.stretches.values().flatten().map(|row| &row.record)
    }

    /// Of those rows that `keeps` takes, as the engines would get them from such a router.
    pub fn traffic(&self, keeps: impl Fn(&Record) -> bool, routing: Routing) -> Result<Traffic> {
        let mut runs: Vec<(Stretch, Vec<&Row>)> = Vec::new();
        // If nothing has been left out, all replicas can be taken together.
        let whole =
            |&(group, number): &Stretch| (if self.thinnings == 0 { 0 } else { group }, number);
        let mut stretches: Vec<_> =
            self.stretches.iter().map(|(key, rows)| (whole(key), rows)).collect();
        stretches.sort_by_key(|(key, _)| *key);
        for ((group, number), rows) in stretches {
            let rows = rows.iter().filter(|row| keeps(&row.record) && !never_ran(&row.record));
            match runs.last_mut().filter(|((last, until), _)| *last == group && until + 1 >= number)
            {
                Some(((_, until), run)) => {
                    *until = number;
                    run.extend(rows);
                }
                None => runs.push(((group, number), rows.collect())),
            }
        }
        let mut segments = Vec::new();
        for (_, rows) in runs {
            let mut source = Chains::new(rows.into_iter().cloned().map(Ok));
            let chains = std::iter::from_fn(|| source.next_chain().transpose());
            segments.extend(segments_of(chains.collect::<Result<_>>()?, routing));
        }
        Ok(Traffic { segments })
    }
}

/// A request that was turned away, as with a 429, put no load on the engine. One that timed out may have been in its queue.
fn never_ran(record: &Record) -> bool {
    record.outcome.is_failure() && record.outcome != Outcome::Timeout && !record.has_output()
}

/// With the recorded routing each engine is simulated by itself, so a session that visits several has a chain of turns on each.
fn segments_of(chains: Vec<Chain>, routing: Routing) -> Vec<Segment> {
    let is_closed_loop = clients::is_closed_loop(&chains);
    let chains = if is_closed_loop { clients::link(chains) } else { chains };
    let (choices, sharing) = match routing {
        Routing::Recorded => (recorded_engines(&chains), 1),
        _ => (chains.iter().map(|chain| vec![0; chain.len()]).collect(), count_engines(&chains)),
    };
    let mut engines = BTreeMap::<usize, Vec<Vec<Request>>>::new();
    for (chain, choices) in chains.into_iter().zip(choices) {
        let mut parts = BTreeMap::<usize, Vec<Request>>::new();
        for (position, mut turn) in chain.into_iter().enumerate() {
            // Its pause follows a reply that this engine does not make, so it comes at its recorded time.
            turn.pause.take_if(|_| position > 0 && choices[position - 1] != choices[position]);
            parts.entry(choices[position]).or_default().push(Request::new(position, turn));
        }
        parts.into_iter().for_each(|(engine, part)| engines.entry(engine).or_default().push(part));
    }
    engines
        .into_values()
        .map(|chains| Segment::new(chains, is_closed_loop, sharing, routing))
        .collect()
}
