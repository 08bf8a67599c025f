//! What an engine did, as running totals. Whatever a request lived through is the difference between two readings,
//! so booking a step costs the same however many requests are open.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

use super::events::{Followed, Ticket};

const MOST_READINGS: usize = 2048;
/// Once there are that many, neighbouring readings are kept at least this share of their age apart.
const FINEST_SHARE: f64 = 0.01;
const MOST_PIECES: usize = 4096;

/// Milliseconds, unless it says otherwise.
#[derive(Clone, Copy)]
pub enum Total {
    // These four add up to all of the time.
    Decoding,
    Prefill,
    Pause,
    Unknown,
    /// A count.
    Rounds,
    /// What the decoding would have taken for one sequence with no context, and what each token of context added.
    Alone,
    PerToken,
    /// What each sequence added to the decoding.
    PerSequence,
    /// What each sequence, and each token of context, cost all other requests together.
    HarmPerSequence,
    HarmPerToken,
    /// The whole of the steps that read prompts.
    PromptSteps,
    /// The other steps, if a prompt was kept out of them while the engine was at its limit.
    OutOfSlots,
    OutOfMemory,
    /// The time in which the streams could not be sorted into engines.
    Unsorted,
}

#[derive(Clone, Copy, Default)]
pub struct Totals([f64; Total::Unsorted as usize + 1]);

impl Totals {
    /// The time of the steps that read no prompt.
    pub fn plain_ms(self) -> f64 {
        self[Total::Decoding] + self[Total::Prefill] - self[Total::PromptSteps]
    }

    pub fn plus(self, more: Self, times: f64) -> Self {
        Self(std::array::from_fn(|total| self.0[total] + more.0[total] * times))
    }
}

impl Index<Total> for Totals {
    type Output = f64;

    fn index(&self, total: Total) -> &f64 {
        &self.0[total as usize]
    }
}

impl IndexMut<Total> for Totals {
    fn index_mut(&mut self, total: Total) -> &mut f64 {
        &mut self.0[total as usize]
    }
}

/// Readings in the order of their times. There is always one.
pub struct Timeline(VecDeque<(f64, Totals)>);

impl Timeline {
    pub fn starting_at(at: f64) -> Self {
        Self([(at, Totals::default())].into())
    }

    pub fn booked_until(&self) -> f64 {
        self.0[self.0.len() - 1].0
    }

    /// Adds what happened between the latest reading and `until`.
    pub fn push(&mut self, until: f64, more: Totals) {
        self.0.push_back((until, self.0[self.0.len() - 1].1.plus(more, 1.0)));
        if self.0.len() >= MOST_READINGS {
            let mut kept = f64::MIN;
            self.0.retain(|(at, _)| {
                let is_apart = at - kept >= FINEST_SHARE * (until - at);
                kept = if is_apart { *at } else { kept };
                is_apart
            });
        }
    }

    fn at(&self, instant: f64) -> Totals {
        let after = self.0.partition_point(|(at, _)| *at <= instant);
        let (from, earlier) = self.0[after.saturating_sub(1)];
        match self.0.get(after).filter(|_| after > 0) {
            Some((to, later)) => {
                earlier.plus(later.plus(earlier, -1.0), (instant - from) / (to - from))
            }
            None => earlier,
        }
    }

    pub fn between(&self, from: f64, to: f64) -> Totals {
        self.at(to.max(from)).plus(self.at(from), -1.0)
    }

    pub fn forget_before(&mut self, instant: f64) {
        self.0.drain(..self.0.partition_point(|(at, _)| *at <= instant).saturating_sub(1));
    }
}

/// A request, as the records of those that it delayed will name it.
#[derive(Clone)]
pub struct Culprit<Tag> {
    pub tag: Tag,
    pub ticket: Ticket,
    pub serial: u64,
}

impl<Tag: Clone> Culprit<Tag> {
    pub fn of(ticket: Ticket, request: &Followed<Tag>) -> Self {
        Self { tag: request.tag.clone(), ticket, serial: request.serial }
    }
}

struct LoggedPrefill<Tag> {
    culprit: Culprit<Tag>,
    from: f64,
    to: f64,
    ms: f64,
}

/// Whose prompts were read when, in the order of the pieces' ends.
#[derive(Default)]
pub struct PrefillLog<Tag>(VecDeque<LoggedPrefill<Tag>>);

impl<Tag> PrefillLog<Tag> {
    /// `ms` of the time between `from` and `to` went into this prompt. A piece that is too small to stall anyone
    /// is joined to the one before it.
    pub fn push(&mut self, culprit: Culprit<Tag>, from: f64, to: f64, ms: f64) {
        match self.0.back_mut().filter(|last| last.culprit.serial == culprit.serial) {
            Some(last) if 2.0 * ms < to - from => (last.to, last.ms) = (to, last.ms + ms),
            _ => self.0.push_back(LoggedPrefill { culprit, from, to, ms }),
        }
        if self.0.len() > MOST_PIECES {
            let usual = super::fit::median(self.0.iter().map(|piece| piece.ms));
            let latest = self.0[MOST_PIECES / 2].to;
            self.0.retain(|piece| piece.to > latest || Some(piece.ms) > usual);
        }
    }

    /// Each prompt's work between two instants.
    pub fn between(&self, from: f64, to: f64) -> impl Iterator<Item = (&Culprit<Tag>, f64)> {
        let mut sums = FxHashMap::default();
        for piece in self.0.range(self.0.partition_point(|piece| piece.to <= from)..) {
            let share = (piece.to.min(to) - piece.from.max(from)) / (piece.to - piece.from);
            if share > 0.0 {
                sums.entry(piece.culprit.serial).or_insert((&piece.culprit, 0.0)).1 +=
                    piece.ms * share;
            }
        }
        sums.into_values()
    }

    pub fn forget_before(&mut self, instant: f64) {
        self.0.drain(..self.0.partition_point(|piece| piece.to < instant));
    }
}
