//! Traffic as the simulation needs it. Times are milliseconds.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use super::periods::steady_periods;
use super::routing::Routing;
use crate::tools::traffic::{Passage, RecordedTurn};
use record::slo::Latencies;
use record::{Figure, Miss, Outcome, Part, QueueFor, Record, millis};

/// For a trace that does not say how long its requests took.
const LONGEST_BURST_MS: f64 = 1000.0;

/// One turn.
pub struct Request {
    /// A hash of its session's id.
    pub session: Option<u64>,
    pub start: f64,
    pub pause: Option<f64>,
    pub prompt: Vec<Passage>,
    /// What the engine had cached of it, and the part of that which the simulation's own cache cannot know of: that of a
    /// session which began before the sample did, or of a benchmark's request, whose text is unknown.
    pub cached_tokens: u64,
    pub warm_tokens: u64,
    pub choices: Vec<Choice>,
    pub stream: bool,
    pub patience: Option<Patience>,
    /// What the log says of it, if it succeeded.
    pub seen: Option<Latencies>,
    /// Slots or memory, if it shows that the engine ran out of one.
    pub lacked: Option<QueueFor>,
}

/// One of a request's sequences. An engine starts and ends each by itself.
pub struct Choice {
    pub tokens: u32,
    /// From its first token to its last, since its request's start, if the log shows that.
    pub streamed: Option<Range<f64>>,
}

impl Choice {
    fn all_of(turn: &RecordedTurn) -> Vec<Self> {
        let (record, count) = (&turn.record, turn.sequences() as usize);
        let recorded = record.sequences.get(..count).filter(|_| record.outcome == Outcome::Ok);
        let recorded = recorded.unwrap_or_default();
        let counted: u64 = recorded.iter().filter_map(|it| it.output_tokens).sum();
        let mean_tokens = f64::from(turn.limit());
        let choice = |number: usize| {
            let seen = recorded.get(number);
            let own = seen.and_then(|it| it.output_tokens).filter(|_| counted > 0);
            // A server states one total for all choices, so their own counts only divide it.
            let of_mean = own.map_or(1.0, |own| own as f64 * count as f64 / counted as f64);
            let figure = |figure| seen?.sample(figure).filter(|_| record.stream);
            let decoding = figure(Figure::Tpot).zip(own).filter(|_| count > 1);
            let decoding = decoding.map_or(f64::MAX, |(tpot, own)| tpot * (own as f64 - 1.0));
            let times = figure(Figure::Ttft).zip(record.duration_ms);
            Self {
                tokens: (mean_tokens * of_mean).round() as u32,
                streamed: times.map(|(ttft, duration)| ttft..duration.min(ttft + decoding)),
            }
        };
        (0..count).map(choice).collect()
    }
}

/// How long a request was left open that was then cancelled or timed out.
#[derive(Clone, Copy)]
pub struct Patience {
    pub ms: f64,
    pub outcome: Outcome,
    /// It had had no token, so it would have stayed to the end if one had come in time.
    pub is_for_first_token: bool,
}

impl Patience {
    fn of(record: &Record) -> Option<Self> {
        let (outcome, is_for_first_token) = (record.outcome, record.stream && !record.has_output());
        let gave_up =
            outcome == Outcome::Cancelled || outcome == Outcome::Timeout && !record.has_output();
        Some(Self { ms: record.duration_ms.filter(|_| gave_up)?, outcome, is_for_first_token })
    }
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

    pub fn new(position: usize, turn: RecordedTurn) -> Self {
        let record = &turn.record;
        let aside = record.time_ms.map_or(0.0, |ledger| ledger[Part::PutAside]);
        let miss = record.cache.as_ref().and_then(|it| it.miss);
        Self {
            session: record.session.as_ref().map(|id| FxBuildHasher.hash_one(id)),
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
            choices: Choice::all_of(&turn),
            stream: record.stream,
            patience: Patience::of(record),
            seen: latencies(record).filter(|_| record.outcome == Outcome::Ok),
            lacked: record
                .queue_for
                .filter(|it| matches!(it, QueueFor::Slots | QueueFor::Memory))
                .or((aside > 200.0 || miss == Some(Miss::Evicted)).then_some(QueueFor::Memory)),
            prompt: turn.prompt,
        }
    }
}

/// The traffic of one engine, or of several behind a router, for one unbroken time.
pub struct Segment {
    pub chains: Vec<Vec<Request>>,
    /// From its first arrival to its last.
    pub span: f64,
    pub arrivals: Arrivals,
    /// The parts of `span` in which users came at a steady rate. Added users share a peak, so each keeps to its own.
    periods: Vec<Range<f64>>,
    pub engines: usize,
    pub routing: Routing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arrivals {
    /// The requests are unrelated and come no more in bursts than by chance, at each period's rate. Twice as many users are then the same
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
    pub fn new(
        mut chains: Vec<Vec<Request>>,
        is_closed_loop: bool,
        engines: usize,
        routing: Routing,
    ) -> Self {
        chains.sort_by(|a, b| a[0].start.total_cmp(&b[0].start));
        let first = chains.first().map_or(0.0, |chain| chain[0].start);
        chains.iter_mut().flatten().for_each(|request| request.start -= first);
        let (starts, requests): (Vec<_>, _) =
            (chains.iter().map(|it| it[0].start).collect(), chains.iter().flatten());
        let span = requests.clone().map(|request| request.start).fold(1.0, f64::max);
        let periods = steady_periods(&starts, span);
        // For gaps by chance, the mean square is twice the square of the mean.
        let burstiness = |period: &Range<f64>| {
            let [from, to] =
                [period.start, period.end].map(|at| starts.partition_point(|it| *it < at));
            let gaps = starts[from..to].windows(2).map(|pair| pair[1] - pair[0]);
            let (sum, squares) =
                (gaps.clone().sum::<f64>(), gaps.map(|gap| gap * gap).sum::<f64>());
            squares * ((to - from) as f64 - 1.0).powi(2) / (sum * sum).max(1e-9)
        };
        let is_smooth = periods.iter().map(burstiness).sum::<f64>() <= 3.0 * starts.len() as f64
            && 19 * requests.clone().count() <= 20 * chains.len();
        let ends = requests.filter_map(|it| Some(it.start + it.seen?.duration));
        let arrivals = match () {
            () if is_closed_loop => Arrivals::ClosedLoop,
            () if span < ends.reduce(f64::min).unwrap_or(LONGEST_BURST_MS) => Arrivals::OneBurst,
            () if is_smooth => Arrivals::Smooth,
            () => Arrivals::Patterned,
        };
        Self { span, arrivals, chains, periods, engines, routing }
    }

    pub fn period_at(&self, instant: f64) -> Range<f64> {
        let before = self.periods.partition_point(|period| period.start <= instant);
        self.periods[before.saturating_sub(1)].clone()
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
