//! Makes the users of a simulation from those of a segment, for more load or less. Times are milliseconds.

use super::routing::Routing;
use super::segment::{Arrivals, Request, Segment};

/// Shifts by multiples of this share never come close to each other.
const GOLDEN: f64 = 0.618_033_988_749_895;
/// With more users than this in one segment, the rest are left out. They are far beyond any capacity by then.
const MOST_CHAINS: usize = 200_000;
/// A run with so many users shows whether a queue grows.
const ENOUGH_CHAINS: f64 = 4000.0;
/// A larger fleet is simulated as so many engines, each with its true load.
const MOST_ENGINES: f64 = 64.0;

/// How much traffic the engines get.
#[derive(Clone, Copy)]
pub enum Load {
    /// Each turn comes when the log says, whatever became of the one before it.
    AsRecorded,
    /// With so many times the users, and so many times the replicas. A run that `is_brief` may end sooner than the log,
    /// which is enough to find the headroom, but not to say how long a growing queue becomes.
    Times { users: f64, replicas: f64, is_brief: bool },
}

/// One user of a run, who sends the turns of one session.
pub struct User<'a> {
    chain: &'a [Request],
    /// It tells this user's own texts from those of its other copies.
    pub copy: u64,
    /// Added to the chain's times.
    shift: f64,
    /// It begins with this turn, and goes round the chain once.
    first_turn: usize,
    turn: usize,
}

impl<'a> User<'a> {
    fn new(chain: &'a [Request], copy: u64, turn: usize, start: f64) -> Self {
        Self { chain, copy, shift: start - chain[turn].start, first_turn: turn, turn }
    }

    pub fn request(&self) -> &'a Request {
        &self.chain[self.turn]
    }

    /// When the log has its present turn begin.
    pub fn start(&self) -> f64 {
        self.request().start + self.shift
    }

    /// Goes on to its next turn, if it has one. `span` is that of its segment.
    pub fn advance(&mut self, span: f64) -> Option<&'a Request> {
        self.turn = (self.turn + 1) % self.chain.len();
        self.shift += if self.turn == 0 { span } else { 0.0 };
        (self.turn != self.first_turn).then(|| self.request())
    }
}

/// Who sends requests in one run, and to how many engines.
pub struct Demand<'a> {
    pub users: Vec<User<'a>>,
    pub engines: usize,
    /// The time over which they arrive.
    pub span: f64,
    /// A turn comes at its recorded time, and not some time after the reply before it.
    pub keeps_times: bool,
}

impl Load {
    /// All segments together have so many `chains`.
    pub fn on(self, segment: &Segment, chains: usize) -> Demand<'_> {
        let Self::Times { users, replicas, is_brief } = self else {
            let as_is = Self::Times { users: 1.0, replicas: 1.0, is_brief: false };
            return Demand { keeps_times: true, ..as_is.on(segment, chains) };
        };
        // The recorded router's policy is unknown, so its engines stay as many, and their load changes instead.
        let wanted = segment.engines as f64 * replicas;
        let is_dealt = segment.routing != Routing::Recorded;
        let engines = if is_dealt { wanted.round().clamp(1.0, MOST_ENGINES) } else { 1.0 };
        let times = users * engines / wanted;
        let (users, span) = if segment.arrivals == Arrivals::Smooth {
            let most_rounds = if is_brief { ENOUGH_CHAINS / chains as f64 } else { times };
            let rounds = times.min(most_rounds).max(1.0);
            (hastened(segment, times, rounds), segment.span * rounds / times)
        } else {
            (copied(segment, times), segment.span)
        };
        Demand { users, engines: engines as usize, span, keeps_times: false }
    }
}

/// For twice the load of unrelated requests, they come twice as fast. Those of each period are sent in several `rounds`, so
/// that it lasts as long as in the log.
fn hastened(segment: &Segment, times: f64, rounds: f64) -> Vec<User<'_>> {
    let round = |copy: u64| {
        segment.chains.iter().filter_map(move |chain| {
            let period = segment.period_at(chain[0].start);
            let length = period.end - period.start;
            let within = chain[0].start - period.start + copy as f64 * length;
            let start = (period.start * rounds + within) / times;
            (within <= rounds * length).then(|| User::new(chain, copy, 0, start))
        })
    };
    (0..rounds.ceil() as u64).flat_map(round).take(MOST_CHAINS).collect()
}

/// Sessions and bursts would be distorted by haste, so they get further copies of their users. Each copy starts at another
/// point of each period, and wraps around in it. For a load such as 2.5, only half of the last copy take part.
fn copied(segment: &Segment, times: f64) -> Vec<User<'_>> {
    let copy = |copy: u64| {
        let share = (copy as f64 * GOLDEN).fract();
        let takes_part =
            move |(number, _): &(usize, _)| (*number as f64 * GOLDEN).fract() < times - copy as f64;
        segment.chains.iter().enumerate().filter(takes_part).map(move |(_, chain)| {
            // A closed loop's clients all run from beginning to end, so a copy starts at another of their requests.
            if segment.arrivals == Arrivals::ClosedLoop {
                return User::new(
                    chain,
                    copy,
                    (share * chain.len() as f64) as usize,
                    chain[0].start,
                );
            }
            let period = segment.period_at(chain[0].start);
            let length = period.end - period.start;
            let start = chain[0].start + share * length;
            User::new(chain, copy, 0, if start > period.end { start - length } else { start })
        })
    };
    (0..times.ceil() as u64).flat_map(copy).take(MOST_CHAINS).collect()
}
