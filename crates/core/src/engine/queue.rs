//! Why an engine does not let a prompt in although it has time for it: all its slots are taken, or its memory.
//!
//! Neither limit is stated. But an engine that is short of slots always runs the same number of sequences, one that is
//! short of memory always holds about the same context, and either lets a prompt in just after a request has left.

use std::collections::VecDeque;
use std::ops::Range;

use super::fit::RecentMajority;
use super::steps::Load;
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
    pub follow_departures: RecentMajority,
    /// A stream has been put aside, which engines do for memory.
    pub has_preempted: bool,
    /// What the engine was last seen to be short of, and the peak at that time. This does not fade, or any steady load would in
    /// time look like a full engine.
    reached: Option<(QueueFor, Batch)>,
}

impl Limits {
    pub fn note(&mut self, load: Load, ms: f64) {
        let held = load.with_more(-load.assumed).batch;
        let fading = 0.5f64.powf(ms / PEAK_HALF_LIFE_MS);
        self.peak.sequences = held.sequences.max(self.peak.sequences * fading);
        self.peak.context = held.context.max(self.peak.context * fading);
        // What has been exceeded was no limit, or has been raised.
        if NEAR_PEAK * self.share_in_use(held) > 1.0 {
            self.reached = None;
        }
    }

    pub fn note_reached(&mut self, lacking: QueueFor) {
        self.reached = Some((lacking, self.peak));
    }

    /// Whether so many `tokens` of context could fill the engine's memory, going by the most that it has lately held.
    pub fn may_fill_memory(&self, tokens: f64) -> bool {
        2.0 * tokens > self.peak.context
    }

    /// What keeps out the first prompt in the queue, which has so many `tokens`.
    pub fn lacking(&mut self, held: Batch, tokens: f64) -> Option<QueueFor> {
        let lacks_slots = held.sequences.round() + 1.0 >= NEAR_PEAK * self.peak.sequences.round();
        let lacks_memory = held.context + tokens >= NEAR_PEAK * self.peak.context;
        if lacks_slots != lacks_memory {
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
        self.follow_departures.holds() || (self.follow_departures.count == 0.0 && waiting > SEVERAL)
    }

    /// Whether memory is known to be its limit, and the running requests leave little of it to the prefix cache.
    pub fn is_short_of_memory(&self, held: Batch) -> bool {
        matches!(self.reached, Some((QueueFor::Memory, _))) && self.share_in_use(held) > 0.5
    }

    /// How much of the limit is in use, if one has been reached.
    pub fn share_in_use(&self, held: Batch) -> f64 {
        match self.reached {
            Some((QueueFor::Slots, limit)) => held.sequences / limit.sequences.max(1.0),
            Some((_, limit)) => held.context / limit.context.max(1.0),
            None => 0.0,
        }
    }
}

/// A request that ran, and so held a slot and memory.
struct Holder<Tag> {
    tag: Tag,
    serial: u64,
    batch: Batch,
    during: Range<f64>,
}

/// Those who run, and those who ran while a request that is still open may have been kept out.
#[derive(Default)]
pub struct Holders<Tag>(VecDeque<Holder<Tag>>);

impl<Tag> Holders<Tag> {
    pub fn enter(&mut self, tag: Tag, serial: u64, batch: Batch, at: f64) {
        if self.0.len() == MOST_HOLDERS {
            self.0.remove(self.0.iter().position(|it| it.during.end < f64::MAX).unwrap_or(0));
        }
        self.0.push_back(Holder { tag, serial, batch, during: at..f64::MAX });
    }

    pub fn leave(&mut self, serial: u64, at: f64) {
        if let Some(holder) = self.0.iter_mut().rfind(|it| it.serial == serial) {
            holder.during.end = at;
        }
    }

    /// Each holder's share of a `wait`, by how much it held of what was `lacking`, and for how long. Those that have left
    /// come first, since that ended the wait.
    pub fn shares(&self, wait: Range<f64>, lacking: QueueFor) -> impl Iterator<Item = (&Tag, f64)> {
        let held = move |Holder { batch, during, .. }: &Holder<Tag>| {
            let ms = (during.end.min(wait.end) - during.start.max(wait.start)).max(0.0);
            ms * if lacking == QueueFor::Slots { batch.sequences } else { batch.context }
        };
        let all = self.0.iter().map(held).sum::<f64>().max(1e-9);
        let those =
            |runs: bool| self.0.iter().filter(move |it| (it.during.end == f64::MAX) == runs);
        those(false).chain(those(true)).map(move |holder| (&holder.tag, held(holder) / all))
    }

    pub fn forget_before(&mut self, instant: f64) {
        self.0.retain(|holder| holder.during.end > instant);
    }
}
