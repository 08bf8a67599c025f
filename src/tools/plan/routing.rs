//! Chooses an engine for each request: the one that it went to, or as a router with some policy would.

use std::collections::{BTreeMap, HashMap};

use super::census::{Census, is_lasting};
use crate::tools::traffic::Chain;
use record::Record;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Routing {
    /// Each request goes where it went
    #[default]
    Recorded,
    /// To the engine with the fewest open requests
    LeastLoaded,
    /// To each engine in turn
    RoundRobin,
    /// A session stays on the engine that was least loaded at its first turn
    Sticky,
}

impl Routing {
    pub fn name(self) -> &'static str {
        match self {
            Self::Recorded => "recorded",
            Self::LeastLoaded => "least-loaded",
            Self::RoundRobin => "round-robin",
            Self::Sticky => "sticky",
        }
    }
}

/// For each turn of each chain, the number of the engine that it went to.
pub fn recorded_engines(chains: &[Chain]) -> Vec<Vec<usize>> {
    let mut turns: Vec<_> = (0..)
        .zip(chains)
        .flat_map(|(number, chain): (usize, _)| chain.iter().map(move |turn| (number, turn)))
        .collect();
    turns.sort_by_key(|(_, turn)| turn.start);
    let recorded = RecordedEngines::new(turns.iter().map(|(_, turn)| &turn.record));
    let mut choices = vec![Vec::new(); chains.len()];
    for (number, (chain, turn)) in turns.into_iter().enumerate() {
        choices[chain].push(recorded.of(&turn.record, number));
    }
    choices
}

/// How many engines served these chains at one time.
pub fn count_engines(chains: &[Chain]) -> usize {
    let (records, mut census) =
        (chains.iter().flatten().map(|turn| &turn.record), Census::default());
    records.clone().for_each(|record| census.add(record));
    records.filter_map(Record::engine_family).next().map_or(1, |it| census.engines(it) as usize)
}

/// By instance: the number of its first engine, and its engines' names.
struct RecordedEngines<'a>(BTreeMap<&'a Option<String>, (usize, Vec<&'a String>)>);

impl<'a> RecordedEngines<'a> {
    fn new(records: impl Iterator<Item = &'a Record>) -> Self {
        let mut counts = BTreeMap::<_, BTreeMap<_, u64>>::new();
        for record in records {
            let names = counts.entry(&record.instance).or_default();
            record.engine.iter().for_each(|name| *names.entry(name).or_default() += 1);
        }
        let (mut instances, mut first) = (BTreeMap::new(), 0);
        for (instance, mut names) in counts {
            let busiest = names.values().copied().max().unwrap_or(0);
            names.retain(|_, requests| is_lasting(*requests, busiest));
            let engines = names.len().max(1);
            instances.insert(instance, (first, names.into_keys().collect()));
            first += engines;
        }
        Self(instances)
    }

    /// Requests whose rank is unknown are dealt out among their instance's ranks, by their `number`.
    fn of(&self, record: &Record, number: usize) -> usize {
        let (first, names) = &self.0[&record.instance];
        let named = names.iter().position(|name| record.engine.as_ref() == Some(name));
        first + named.unwrap_or(number % names.len().max(1))
    }
}

/// Deals requests out during a simulation.
pub struct Router {
    routing: Routing,
    /// The engine of each copy of each session.
    homes: HashMap<(u64, u64), usize>,
    sent: usize,
}

impl Router {
    pub fn new(routing: Routing) -> Self {
        Self { routing, homes: HashMap::new(), sent: 0 }
    }

    /// One of so many `engines`. `open` counts the requests that each has.
    pub fn choose(
        &mut self,
        engines: usize,
        open: impl Fn(usize) -> usize,
        session: Option<(u64, u64)>,
    ) -> usize {
        self.sent += 1;
        // Engines that are equally loaded take turns.
        let in_turn = (self.sent..self.sent + engines).map(|engine| engine % engines);
        let least = || in_turn.min_by_key(|engine| open(*engine)).unwrap_or(0);
        match (self.routing, session) {
            (Routing::Recorded | Routing::RoundRobin, _) => self.sent % engines,
            (Routing::Sticky, Some(session)) => *self.homes.entry(session).or_insert_with(least),
            (Routing::Sticky | Routing::LeastLoaded, _) => least(),
        }
    }
}
