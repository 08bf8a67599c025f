//! Streams that get their chunks together, and how likely it is that another is one of them.

use std::collections::VecDeque;

use super::rounds::{TOGETHER_MS, UsualLength};

/// So many of a group's streams keep the times of their chunks, for others to be compared with. Half are the newest,
/// which a server sends last, and so nearest to a stream that has just begun.
const WITNESSES: usize = 4;
pub const KEPT_CHUNKS: usize = 64;

/// Chunks with no longer a pause between them are one burst.
const BURST_PAUSE_MS: f64 = 1.2;

/// So many chunks say roughly how near a stream is to a group.
const NEAR_CHUNKS: usize = 6;

struct Witness {
    stream: u64,
    chunks: VecDeque<f64>,
    has_left: bool,
}

#[derive(Default)]
pub struct Group {
    pub pool: usize,
    pub serial: u64,
    pub streams: u32,
    pub engine: Option<usize>,
    pub rounds: f64,
    /// The time that slow rounds have added, in rounds.
    pub lost: f64,
    pub last_chunk: f64,
    round_began: f64,
    pace: UsualLength,
    witnesses: Vec<Witness>,
    /// The first and the last chunk of each.
    bursts: VecDeque<[f64; 2]>,
}

impl Group {
    pub fn new(pool: usize, serial: u64) -> Self {
        Self { pool, serial, ..Self::default() }
    }

    pub fn join(&mut self, stream: u64, chunks: &[f64]) {
        self.streams += 1;
        self.last_chunk = chunks.iter().copied().fold(self.last_chunk, f64::max);
        let present: Vec<_> =
            (0..self.witnesses.len()).filter(|it| !self.witnesses[*it].has_left).collect();
        if present.len() >= WITNESSES {
            self.witnesses.remove(present[WITNESSES / 2]);
        }
        self.witnesses.push(Witness {
            stream,
            chunks: chunks.iter().copied().collect(),
            has_left: false,
        });
    }

    /// A stream that has ended still shows how the group ran until then. One that has strayed does not.
    pub fn leave(&mut self, stream: u64, has_ended: bool) {
        self.streams -= 1;
        self.witnesses.retain(|it| has_ended || it.stream != stream);
        self.witnesses
            .iter_mut()
            .filter(|it| it.stream == stream)
            .for_each(|it| it.has_left = true);
        if let Some(oldest) = self
            .witnesses
            .iter()
            .position(|it| it.has_left)
            .filter(|_| self.witnesses.len() > 2 * WITNESSES)
        {
            self.witnesses.remove(oldest);
        }
    }

    #[inline]
    pub fn chunk(&mut self, stream: u64, at: f64, previous: f64) {
        self.last_chunk = at;
        if at - previous < TOGETHER_MS {
            return;
        }
        if previous >= self.round_began {
            let length = at - self.round_began.max(previous - self.pace.0.unwrap_or(0.0));
            let rounds = self.pace.0.map_or(1.0, |pace| length / pace);
            self.lost += if (0.5..1.6).contains(&rounds) { 0.0 } else { rounds - 1.0 };
            (self.rounds, self.round_began) = (self.rounds + 1.0, at);
            self.pace.note(length);
        }
        match self.bursts.back_mut() {
            Some([first, last]) if at - *last < BURST_PAUSE_MS && previous < *first => *last = at,
            _ => {
                self.bursts.drain(..self.bursts.len().saturating_sub(4 * KEPT_CHUNKS));
                self.bursts.push_back([at; 2]);
            }
        }
        let mut present = 0;
        for witness in self.witnesses.iter_mut().filter(|it| !it.has_left) {
            if witness.stream == stream {
                if witness.chunks.len() >= 2 * KEPT_CHUNKS {
                    witness.chunks.pop_front();
                }
                return witness.chunks.push_back(at);
            }
            present += 1;
        }
        if present < WITNESSES {
            self.witnesses.push(Witness { stream, chunks: [previous, at].into(), has_left: false });
        }
    }

    /// How far the latest of these chunks lie from the group's, on average. It costs far less than `odds`.
    pub fn distance(&self, chunks: &[f64]) -> f64 {
        let farthest = self.pace.0.unwrap_or(20.0) / 2.0;
        let mut bursts = self.bursts.iter().rev().peekable();
        let mut later = f64::MAX;
        let of_chunk = |at: &f64| {
            while let Some([first, _]) = bursts.next_if(|[first, _]| first > at) {
                later = *first;
            }
            let earlier = bursts.peek().map_or(f64::MIN, |[_, last]| *last);
            (later - at).min(at - earlier).clamp(0.0, farthest)
        };
        chunks.iter().rev().take(NEAR_CHUNKS).map(of_chunk).sum::<f64>() / NEAR_CHUNKS as f64
    }

    /// A large batch takes some milliseconds to send, so each chunk counts as at the start of its burst.
    fn by_bursts<'a>(&self, chunks: impl IntoIterator<Item = &'a f64>) -> Vec<f64> {
        let mut begun = None;
        let start = |at: &f64| {
            let search = || self.bursts.partition_point(|[first, _]| first <= at);
            let begun = begun.get_or_insert_with(search);
            while self.bursts.get(*begun).is_some_and(|[first, _]| first <= at) {
                *begun += 1;
            }
            let burst = begun.checked_sub(1).map(|latest| self.bursts[latest]);
            burst.filter(|[_, last]| at - last < BURST_PAUSE_MS).map_or(*at, |[first, _]| first)
        };
        chunks.into_iter().map(start).collect()
    }

    /// The logarithm of the odds that a stream with these chunks, which runs `until` then, is one of this group.
    /// `None` if the two did not run at the same time.
    pub fn odds(&self, chunks: &[f64], until: f64) -> Option<f64> {
        let chunks = &self.by_bursts(chunks);
        let first = *chunks.first()?;
        let testimony = |witness: &Witness| {
            // Of its chunks before ours, only the last has a bearing.
            let overlap = witness.chunks.partition_point(|at| *at < first - 1.0);
            let mut theirs = self.by_bursts(witness.chunks.range(overlap.saturating_sub(1)..));
            theirs.drain(..theirs.partition_point(|at| *at < first - 1.0).saturating_sub(1));
            let until = if witness.has_left { until.min(theirs.last()? + 1.0) } else { until };
            Some((theirs, until))
        };
        let compare = |(theirs, until): &(Vec<f64>, f64)| {
            let during = theirs.first()?.max(first) - 1.0..*until;
            let pace = (self.pace.0.unwrap_or(20.0), (f64::from(self.streams) / 40.0).min(1.0));
            // A stream may skip a step, for a token that has no text.
            let (own, count) = odds_of_meeting(chunks, theirs, &during, pace, 0.06);
            let (others, more) = odds_of_meeting(theirs, chunks, &during, pace, 0.2);
            Some(((own + others) / 2.0, count + more)).filter(|_| count > 0)
        };
        // Witnesses of the same bursts say the same, so that is worked out once.
        let testimonies: Vec<_> = self.witnesses.iter().filter_map(testimony).collect();
        let found: Vec<_> = testimonies
            .chunk_by(PartialEq::eq)
            .flat_map(|same| std::iter::repeat_n(compare(&same[0]), same.len()))
            .flatten()
            .collect();
        let most = found.iter().map(|(_, count)| *count).max()?;
        let mut odds: Vec<_> =
            found.iter().filter(|(_, count)| 2 * count > most).map(|(odds, _)| *odds).collect();
        odds.sort_by(f64::total_cmp);
        odds.get(odds.len() / 2).copied()
    }

    /// The chunks that best stand for the group as a whole.
    pub fn typical_chunks(&self) -> Vec<f64> {
        let present = self.witnesses.iter().filter(|it| !it.has_left);
        present.max_by_key(|it| it.chunks.len()).map_or(Vec::new(), |it| it.chunks.clone().into())
    }
}

/// Weighs how near each of `chunks` came to one of `others`, and counts them.
///
/// Two streams of one engine mostly get their chunks within a millisecond, and else within a part of a step. Those of
/// two engines fall anywhere in each other's gaps, unless a busy frontend has sent both at once. The larger a batch
/// is, which `crowding` says from zero to one, the longer it takes to send.
fn odds_of_meeting(
    chunks: &[f64],
    others: &[f64],
    during: &std::ops::Range<f64>,
    (pace, crowding): (f64, f64),
    strays: f64,
) -> (f64, usize) {
    let tightly = falloff(0.6);
    let loosely = falloff((pace / 3.0).clamp(2.0, 6.0) + 3.0 * crowding);
    let mut next = 0;
    let mut earlier = None::<[f64; 2]>;
    let mut earlier_gap = None;
    let weigh = |at: &f64| {
        next += others[next..].iter().take_while(|other| *other < at).count();
        let before = next.checked_sub(1).map_or(at - pace, |before| others[before]);
        let after = others.get(next).copied().unwrap_or(at + pace);
        let distance = (at - before).min(after - at);
        let anywhere = 2.0 / (after - before).max(pace);
        let together = tightly(distance);
        let near = loosely(distance);
        let closeness = 0.65 - 0.35 * crowding;
        let same =
            (1.0 - strays) * (closeness * together + (1.0 - closeness) * near) + strays * anywhere;
        let by_chance = 0.25 * (pace * anywhere / 2.0).min(1.0);
        // A stream may always be sent a little after another. It then keeps its distance through gaps that differ.
        let offset = if at - before < after - at { at - before } else { at - after };
        let change =
            earlier.replace([*at, offset]).map(|[then, was]| (at - then, (offset - was).abs()));
        let surprise = change
            .and_then(|(gap, _)| Some((gap - earlier_gap.replace(gap)?).abs()))
            .unwrap_or(0.0);
        let keeps_distance = surprise > 3.0
            && distance < pace / 3.0
            && change.is_some_and(|(_, shift)| shift < surprise / 4.0);
        let odds = same / (by_chance * together + (1.0 - by_chance) * anywhere);
        odds.max(if keeps_distance { 2.0 } else { 0.0 })
    };
    // No factor is far from one, so the product of a witness's few chunks stays in range.
    let each = chunks.iter().filter(|at| during.contains(at)).map(weigh);
    let (product, count) =
        each.fold((1.0, 0), |(product, count), odds| (product * odds, count + 1));
    (product.clamp(f64::MIN_POSITIVE, f64::MAX).ln(), count)
}

/// Nearly the exponential density of a distance with this mean, at a tenth of the cost of `exp`.
fn falloff(mean: f64) -> impl Fn(f64) -> f64 {
    let rate = 1.0 / mean;
    let step = rate / 256.0;
    move |distance| rate * (1.0 - distance * step).max(0.5).powi(256)
}
