//! Why an engine does not let a prompt in although it has time for it: all its slots are taken, or its memory.
//!
//! Neither limit is stated. But an engine that is short of slots always runs the same number of sequences, one that is
//! short of memory always holds about the same context, and either lets a prompt in just after a request has left.

use std::collections::VecDeque;

use super::fit::Verdict;
use super::steps::Load;
use super::timeline::{Total, Totals};
use super::tuning::*;
use record::{Batch, QueueFor};

const MOST_HOLDERS: usize = 4096;

#[derive(Clone, Default)]
pub struct Limits {
    peak: Batch,
    /// An engine is often near both peaks at once. This is positive if it was mostly near only that of memory, and
    /// negative for slots, when it was near just one. That then decides the other cases.
    leaning: f64,
    /// Whether long waits end just when a request leaves. A wait for anything else does not.
    pub follow_departures: Verdict,
    pub has_preempted: bool,
    /// The limit that prompts last waited for.
    pub reached: Option<QueueFor>,
}

impl Limits {
    pub fn note(&mut self, load: Load, ms: f64) {
        let held = load.with_more(-load.assumed).batch;
        let fading = 0.5f64.powf(ms / PEAK_HALF_LIFE_MS);
        self.peak.sequences = held.sequences.max(self.peak.sequences * fading);
        self.peak.context = held.context.max(self.peak.context * fading);
    }

    /// A stream was put aside, which engines do for memory.
    pub fn note_preemption(&mut self) {
        (self.leaning, self.has_preempted) = (self.leaning.midpoint(1.0), true);
    }

    /// What keeps out the first prompt in the queue, which has so many `tokens`.
    pub fn lacking(&mut self, held: Batch, tokens: f64, is_telling: bool) -> Option<QueueFor> {
        let lacks_slots = held.sequences.round() + 1.0 >= NEAR_PEAK * self.peak.sequences.round();
        let lacks_memory = held.context + tokens >= NEAR_PEAK * self.peak.context;
        if lacks_slots != lacks_memory && is_telling {
            self.leaning +=
                (if lacks_memory { 1.0 } else { -1.0 } - self.leaning) / f64::from(LASTING_MEMORY);
        }
        match (lacks_slots, lacks_memory) {
            (false, false) => None,
            (true, false) => Some(QueueFor::Slots),
            (true, true) if self.leaning <= 0.0 => Some(QueueFor::Slots),
            (_, true) => Some(QueueFor::Memory),
        }
    }

    /// Before any wait has ended, several `waiting` requests are taken as evidence of a limit.
    pub fn are_believed(&self, waiting: f64) -> bool {
        self.follow_departures.holds() || (self.follow_departures.count == 0.0 && waiting > 2.5)
    }

    /// Whether memory is known to be its limit, and the running requests leave little of it to the prefix cache.
    pub fn is_short_of_memory(&self, held: Batch) -> bool {
        (self.has_preempted || self.reached == Some(QueueFor::Memory))
            && 2.0 * held.context > self.peak.context
    }

    /// How much of the limit is in use, if one has been reached.
    pub fn share_in_use(&self, held: Batch) -> f64 {
        match self.reached {
            Some(QueueFor::Slots) => held.sequences / self.peak.sequences.max(1.0),
            Some(_) => held.context / self.peak.context.max(1.0),
            None => 0.0,
        }
    }
}

/// A request that ran, and so held a slot and memory.
struct Holder<Tag> {
    tag: Tag,
    serial: u64,
    batch: Batch,
    entered: Held,
    left: Option<(f64, Held)>,
}

/// A reading of the two totals by which a wait for room is shared among those who held it.
#[derive(Clone, Copy, PartialEq)]
struct Held {
    per_sequence: f64,
    per_token: f64,
}

impl From<Totals> for Held {
    fn from(totals: Totals) -> Self {
        Self {
            per_sequence: totals[Total::HeldPerSequence],
            per_token: totals[Total::HeldPerToken],
        }
    }
}

/// Those who run, and those who ran while a request that is still open was kept out.
pub struct Holders<Tag>(VecDeque<Holder<Tag>>);

impl<Tag> Holders<Tag> {
    pub const EMPTY: Self = Self(VecDeque::new());

    pub fn enter(&mut self, tag: Tag, serial: u64, batch: Batch, now: Totals) {
        self.0.drain(..self.0.len().saturating_sub(MOST_HOLDERS));
        self.0.push_back(Holder { tag, serial, batch, entered: now.into(), left: None });
    }

    pub fn leave(&mut self, serial: u64, at: f64, now: Totals) {
        let Some(position) = self.0.iter().rposition(|it| it.serial == serial) else { return };
        match Held::from(now) {
            unchanged if unchanged == self.0[position].entered => _ = self.0.remove(position),
            held => self.0[position].left = Some((at, held)),
        }
    }

    /// Each holder's share of a wait between two readings. Those that have left come first, since that ended the wait.
    pub fn shares(&self, from: Totals, to: Totals) -> impl Iterator<Item = (&Tag, f64)> {
        let those =
            |have_left: bool| self.0.iter().filter(move |it| it.left.is_some() == have_left);
        those(true).chain(those(false)).map(move |holder| {
            let overlap = |of: fn(Held) -> f64| {
                let until = holder.left.map_or(f64::MAX, |(_, held)| of(held)).min(of(to.into()));
                (until - of(holder.entered).max(of(from.into()))).max(0.0)
            };
            let (per_sequence, per_token) =
                (overlap(|it| it.per_sequence), overlap(|it| it.per_token));
            (&holder.tag, per_sequence * holder.batch.sequences + per_token * holder.batch.context)
        })
    }

    pub fn forget_before(&mut self, instant: f64) {
        self.0.retain(|holder| holder.left.is_none_or(|(at, _)| at > instant));
    }
}
