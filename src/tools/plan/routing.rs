//! Chooses an engine for each recorded request, as a router with some policy would have.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::census::{Census, is_lasting};
use crate::tools::traffic::{Chain, RecordedTurn};
use record::{Part, Record};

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

    /// The number of an engine for each turn of each chain.
    pub fn deal(self, chains: &[Chain]) -> Vec<Vec<usize>> {
        let mut turns: Vec<_> = (0..)
            .zip(chains)
            .flat_map(|(number, chain): (usize, _)| chain.iter().map(move |turn| (number, turn)))
            .collect();
        turns.sort_by_key(|(_, turn)| turn.start);
        let records = turns.iter().map(|(_, turn)| &turn.record);
        let (recorded, mut router) = (RecordedEngines::new(records.clone()), Router::new(records));
        let mut choices = vec![Vec::new(); chains.len()];
        for (number, (chain, turn)) in turns.into_iter().enumerate() {
            choices[chain].push(match self {
                Self::Recorded => recorded.of(&turn.record, number),
                Self::RoundRobin => number % router.open.len(),
                Self::LeastLoaded => router.send(turn, None),
                Self::Sticky => router.send(turn, turn.record.session.as_deref()),
            });
        }
        choices
    }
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

struct Router<'a> {
    /// For each engine, when its open requests will end.
    open: Vec<Vec<Duration>>,
    homes: HashMap<&'a str, usize>,
    sent: usize,
}

impl<'a> Router<'a> {
    fn new(records: impl Iterator<Item = &'a Record> + Clone) -> Self {
        let mut census = Census::default();
        records.clone().for_each(|record| census.add(record));
        let family = records.filter_map(Record::engine_family).next();
        let engines = family.map_or(1, |family| census.engines(family));
        Self { open: vec![Vec::new(); engines as usize], homes: HashMap::new(), sent: 0 }
    }

    /// To the session's engine, or else to the least loaded one.
    fn send(&mut self, turn: &RecordedTurn, session: Option<&'a str>) -> usize {
        for ends in &mut self.open {
            ends.retain(|end| *end > turn.start);
        }
        // Engines that are equally loaded take turns.
        let in_turn = (0..self.open.len()).map(|step| (self.sent + step) % self.open.len());
        let least = in_turn.min_by_key(|engine| self.open[*engine].len()).unwrap_or(0);
        let engine = session.map_or(least, |session| *self.homes.entry(session).or_insert(least));
        // The recorded queue was the old routing's doing, so a request counts as open only for the rest of its time.
        let queued = turn.record.time_ms.map_or(0.0, |ledger| ledger[Part::Queue]);
        let lasts = (turn.record.duration_ms.unwrap_or(0.0) - queued).max(0.0);
        self.open[engine].push(turn.start + record::from_millis(lasts));
        self.sent += 1;
        engine
    }
}
