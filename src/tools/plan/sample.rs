//! A bounded part of some traffic, as the requests that each engine got.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use anyhow::Result;

use crate::tools::traffic::{Chains, Passage, RecordedTurn, Row};
use record::Figure;
use record::slo::Latencies;
use record::{Miss, Outcome, Part, QueueFor, Record, millis, unix_millis};

const MOST_ROWS: usize = 24_000;
/// Traffic is kept in whole stretches of this length, so that its bursts and sessions stay as they were.
const STRETCH_MS: f64 = 300_000.0;

/// Keeps stretches that are spread evenly over the time and the instances.
#[derive(Default)]
pub struct Sampler {
    stretches: BTreeMap<(String, u64), Vec<Row>>,
    /// One of every `2 ^ thinnings` is kept.
    thinnings: u32,
    first: Option<(String, u64)>,
    kept: usize,
    pub offered: u64,
}

impl Sampler {
    fn is_kept(&self, (instance, number): &(String, u64)) -> bool {
        let place = |instance: &String, number: u64| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one(instance).wrapping_add(number)
        };
        let first = self.first.as_ref().map_or(0, |(instance, number)| place(instance, *number));
        // Never the first, which begins in mid-stretch, unless it is all there is.
        place(instance, *number)
            .wrapping_sub(first)
            .wrapping_sub(u64::from(self.thinnings > 0))
            .trailing_zeros()
            >= self.thinnings
    }

    pub fn add(&mut self, row: Row) {
        self.offered += 1;
        let key = (
            row.record.instance.clone().unwrap_or_default(),
            (unix_millis(row.record.start.0) / STRETCH_MS) as u64,
        );
        self.first.get_or_insert_with(|| key.clone());
        if !self.is_kept(&key) && !self.stretches.contains_key(&key) {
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
                self.stretches.keys().filter(|key| !self.is_kept(key)).cloned().collect();
            unwanted.sort_by_key(|key| self.stretches[key].len());
            for key in unwanted.iter().take(self.stretches.len() - 1) {
                self.kept -= self.stretches.remove(key).map_or(0, |rows| rows.len());
            }
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.stretches.values().flatten().map(|row| &row.record)
    }

    /// Of those rows that `keeps` takes.
    pub fn traffic(&self, keeps: impl Fn(&Record) -> bool) -> Result<Traffic> {
        let mut runs: Vec<((&String, u64), Vec<&Row>)> = Vec::new();
        for ((instance, number), rows) in &self.stretches {
            let rows = rows.iter().filter(|row| keeps(&row.record) && !never_ran(&row.record));
            match runs
                .last_mut()
                .filter(|((last, until), _)| *last == instance && until + 1 == *number)
            {
                Some(((_, until), run)) => {
                    *until = *number;
                    run.extend(rows);
                }
                None => runs.push(((instance, *number), rows.collect())),
            }
        }
        let segments = runs.into_iter().flat_map(|(_, rows)| by_engine(rows)).map(Segment::new);
        Ok(Traffic {
            segments: segments
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .filter(|it| !it.chains.is_empty())
                .collect(),
        })
    }
}

/// A request that was turned away, as with a 429, put no load on the engine.
pub fn never_ran(record: &Record) -> bool {
    record.outcome.is_failure() && !record.has_output()
}

/// Requests whose engine is unknown, or has a name that was soon given up, are dealt out among the others.
fn by_engine(rows: Vec<&Row>) -> Vec<Vec<&Row>> {
    let mut counts = BTreeMap::<_, usize>::new();
    rows.iter()
        .filter_map(|row| row.record.engine.as_ref())
        .for_each(|name| *counts.entry(name).or_default() += 1);
    let most = counts.values().copied().max().unwrap_or(0);
    let names: Vec<_> =
        counts.into_iter().filter(|(_, count)| 4 * count >= most).map(|(name, _)| name).collect();
    let mut engines = vec![Vec::new(); names.len().max(1)];
    for (number, row) in rows.iter().enumerate() {
        let named = names.iter().position(|name| row.record.engine.as_ref() == Some(name));
        let place = named.unwrap_or(number % engines.len());
        engines[place].push(*row);
    }
    engines
}

/// Counts the engines that serve at one time, in all of a log. Pods come and go, so their names would be too many.
#[derive(Default)]
pub struct Census(BTreeMap<u64, BTreeMap<EngineName, u64>>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EngineName {
    family: String,
    instance: Option<String>,
    name: String,
}

impl Census {
    const MOST_MINUTES: usize = 60;

    pub fn add(&mut self, record: &Record) {
        let Some((name, family)) = record.engine.clone().zip(record.engine_family()) else {
            return;
        };
        let engines = self.0.entry((unix_millis(record.start.0) / 60e3) as u64).or_default();
        if engines.len() < 4096 {
            let engine =
                EngineName { family: family.into(), instance: record.instance.clone(), name };
            *engines.entry(engine).or_default() += 1;
        }
        if self.0.len() > Self::MOST_MINUTES {
            self.0.pop_first();
        }
    }

    pub fn engines(&self, family: &str) -> u32 {
        let count = |engines: &BTreeMap<EngineName, u64>| {
            let ours = || {
                engines
                    .iter()
                    .filter(|(engine, _)| engine.family == family)
                    .map(|(_, count)| *count)
            };
            let most = ours().max()?;
            Some(ours().filter(|count| 4 * count >= most).count() as u32)
        };
        let mut counts: Vec<_> = self.0.values().filter_map(count).collect();
        counts.sort_unstable();
        counts.get(counts.len() / 2).copied().unwrap_or(1)
    }
}

/// A turn, as the simulation needs it. Times are milliseconds.
pub struct Request {
    pub start: f64,
    pub pause: Option<f64>,
    pub prompt: Vec<Passage>,
    /// What the engine had cached of it, and the part of that which the simulation's own cache cannot know of: that of a
    /// session which began before the sample did, or of a benchmark's request, whose text is unknown.
    pub cached_tokens: u64,
    pub warm_tokens: u64,
    pub limit: u32,
    pub sequences: u32,
    pub stream: bool,
    pub gives_up_after: Option<f64>,
    /// What the log says of it, if it succeeded.
    pub seen: Option<Latencies>,
    /// Slots or memory, if it shows that the engine ran out of one.
    pub lacked: Option<QueueFor>,
}

fn latencies(record: &Record) -> Option<Latencies> {
    let [ttft, tpot, max_gap] = Figure::ALL
        .map(|figure| record.sequences.first()?.sample(figure).filter(|_| record.stream));
    Some(Latencies { ttft, tpot, max_gap, duration: record.duration_ms? })
}

impl Request {
    pub fn tokens(&self) -> u64 {
        self.prompt.iter().map(|piece| piece.tokens).sum()
    }

    fn new(position: usize, turn: RecordedTurn) -> Self {
        let record = &turn.record;
        let aside = record.time_ms.map_or(0.0, |ledger| ledger[Part::PutAside]);
        let miss = record.cache.as_ref().and_then(|it| it.miss);
        Self {
            start: millis(turn.start),
            pause: turn.pause.map(millis),
            cached_tokens: record.cached_tokens(),
            warm_tokens: if record.cache.is_none()
                || position == 0 && record.session.is_some() && record.turn != Some(1)
            {
                record.cached_tokens()
            } else {
                0
            },
            limit: turn.limit(),
            sequences: turn.sequences(),
            stream: record.stream,
            gives_up_after: turn.gives_up_after().map(millis),
            seen: latencies(record).filter(|_| record.outcome == Outcome::Ok),
            lacked: record
                .queue_for
                .filter(|it| *it != QueueFor::Prefill)
                .or((aside > 200.0 || miss == Some(Miss::Evicted)).then_some(QueueFor::Memory)),
            prompt: turn.prompt,
        }
    }
}

/// One engine's traffic, for one unbroken time.
pub struct Segment {
    pub chains: Vec<Vec<Request>>,
    /// From its first arrival to its last.
    pub span: f64,
    /// Its requests are unrelated and come no more in bursts than by chance. Twice as many users are then the same
    /// as these arriving twice as fast.
    pub is_smooth: bool,
}

impl Segment {
    fn new(rows: Vec<&Row>) -> Result<Self> {
        let mut source = Chains::new(rows.into_iter().cloned().map(Ok));
        let mut chains = Vec::<Vec<_>>::new();
        while let Some(chain) = source.next_chain()? {
            chains.push(
                chain
                    .into_iter()
                    .enumerate()
                    .map(|(position, turn)| Request::new(position, turn))
                    .collect(),
            );
        }
        let gaps: Vec<_> =
            chains.windows(2).map(|pair| pair[1][0].start - pair[0][0].start).collect();
        let [sum, squares] =
            gaps.iter().fold([0.0; 2], |[sum, squares], gap| [sum + gap, squares + gap * gap]);
        let requests = chains.iter().flatten();
        // For gaps by chance, the mean square is twice the square of the mean.
        let is_smooth = squares * gaps.len() as f64 <= 3.0 * sum * sum
            && 19 * requests.clone().count() <= 20 * chains.len();
        Ok(Self {
            span: requests.map(|request| request.start).fold(1.0, f64::max),
            is_smooth,
            chains,
        })
    }
}

pub struct Traffic {
    pub segments: Vec<Segment>,
}

impl Traffic {
    pub fn requests(&self) -> impl Iterator<Item = &Request> + Clone {
        self.segments.iter().flat_map(|segment| segment.chains.iter().flatten())
    }
}
