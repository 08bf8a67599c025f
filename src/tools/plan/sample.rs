//! A bounded part of some traffic, as the requests that each engine got.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::clients;
use super::routing::Routing;
use crate::tools::traffic::{Chain, Chains, Passage, RecordedTurn, Row};
use record::Figure;
use record::slo::Latencies;
use record::{Miss, Outcome, Part, QueueFor, Record, millis, unix_millis};

const MOST_ROWS: usize = 24_000;
/// Traffic is kept in whole stretches of this length, so that its bursts and sessions stay as they were.
const STRETCH_MS: f64 = 300_000.0;

/// Replicas are sampled in groups of this size, so that a sample holds what several of them got at the same time.
/// Another routing can then be tried within each group.
const GROUP: usize = 8;
const MOST_INSTANCES: usize = 1 << 16;
/// For a trace that does not say how long its requests took.
const LONGEST_BURST_MS: f64 = 1000.0;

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

/// A request that was turned away, as with a 429, put no load on the engine.
fn never_ran(record: &Record) -> bool {
    record.outcome.is_failure() && !record.has_output()
}

/// Each engine is simulated by itself, so a session that visits several has a chain of turns on each.
fn segments_of(chains: Vec<Chain>, routing: Routing) -> impl Iterator<Item = Segment> {
    let is_closed_loop = clients::is_closed_loop(&chains);
    let chains = if is_closed_loop { clients::link(chains) } else { chains };
    let choices = routing.deal(&chains);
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
    engines.into_values().map(move |chains| Segment::new(chains, is_closed_loop))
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
                .filter(|it| matches!(it, QueueFor::Slots | QueueFor::Memory))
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
    pub arrivals: Arrivals,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arrivals {
    /// The requests are unrelated and come no more in bursts than by chance. Twice as many users are then the same
    /// as these arriving twice as fast.
    Smooth,
    /// In bursts or in sessions.
    Patterned,
    /// All came before any had ended, as from `vllm bench serve` by default.
    OneBurst,
    /// Each chain is one client, which sends its next request when its last has ended.
    ClosedLoop,
}

impl Segment {
    fn new(mut chains: Vec<Vec<Request>>, is_closed_loop: bool) -> Self {
        chains.sort_by(|a, b| a[0].start.total_cmp(&b[0].start));
        let first = chains.first().map_or(0.0, |chain| chain[0].start);
        chains.iter_mut().flatten().for_each(|request| request.start -= first);
        let gaps: Vec<_> =
            chains.windows(2).map(|pair| pair[1][0].start - pair[0][0].start).collect();
        let [sum, squares] =
            gaps.iter().fold([0.0; 2], |[sum, squares], gap| [sum + gap, squares + gap * gap]);
        let requests = chains.iter().flatten();
        // For gaps by chance, the mean square is twice the square of the mean.
        let is_smooth = squares * gaps.len() as f64 <= 3.0 * sum * sum
            && 19 * requests.clone().count() <= 20 * chains.len();
        let span = requests.clone().map(|request| request.start).fold(1.0, f64::max);
        let ends = requests.filter_map(|it| Some(it.start + it.seen?.duration));
        let arrivals = match () {
            () if is_closed_loop => Arrivals::ClosedLoop,
            () if span < ends.reduce(f64::min).unwrap_or(LONGEST_BURST_MS) => Arrivals::OneBurst,
            () if is_smooth => Arrivals::Smooth,
            () => Arrivals::Patterned,
        };
        Self { span, arrivals, chains }
    }
}

pub struct Traffic {
    pub segments: Vec<Segment>,
}

impl Traffic {
    pub fn has_closed_loop(&self) -> bool {
        self.segments.iter().any(|segment| segment.arrivals == Arrivals::ClosedLoop)
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> + Clone {
        self.segments.iter().flat_map(|segment| segment.chains.iter().flatten())
    }
}
