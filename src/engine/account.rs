//! What has been booked to one request so far.

use smallvec::SmallVec;

use crate::record::{self, ByCause, Cause, Ledger, QueueFor, to_the_microsecond};

const MOST_STALLS: usize = 16;
const MOST_CULPRITS: usize = 12;

/// Those who cost a request most. When it is full, the least gives way.
#[derive(Clone)]
pub struct Culprits<Tag>(pub SmallVec<[(Tag, f64); 1]>);

impl<Tag> Default for Culprits<Tag> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<Tag: Clone + PartialEq> Culprits<Tag> {
    pub fn charge(&mut self, culprit: &Tag, ms: f64) {
        if let Some((_, sum)) = self.0.iter_mut().find(|(known, _)| known == culprit) {
            *sum += ms;
        } else if self.0.len() < MOST_CULPRITS {
            self.0.extend((ms > 0.0).then(|| (culprit.clone(), ms)));
        } else if let Some(least) =
            self.0.iter_mut().min_by(|a, b| a.1.total_cmp(&b.1)).filter(|least| least.1 < ms)
        {
            *least = (culprit.clone(), ms);
        }
    }

    pub fn add(&mut self, more: &Self) {
        more.0.iter().for_each(|(culprit, ms)| self.charge(culprit, *ms));
    }
}

#[derive(Clone)]
pub struct Stall<Tag> {
    pub from: f64,
    pub to: f64,
    pub cause: Cause,
    pub by: Option<Tag>,
}

/// The rounds that a stream missed while others flowed.
#[derive(Clone, Default)]
pub struct Missed {
    pub rounds: f64,
    /// As they would be booked if its output was only held back.
    pub ledger: Ledger,
}

#[derive(Clone)]
pub struct Account<Tag> {
    pub ledger: Ledger,
    pub missed: Option<Box<Missed>>,
    /// The decoding between its prefill and its first chunk, which only hidden tokens would prove to be its own.
    pub unshown_ms: f64,
    /// The rounds in which it was taken to decode.
    pub rounds: f64,
    /// The whole of the steps that worked on its prompt.
    pub prefill_steps_ms: Option<f64>,
    pub queued_for: [f64; QueueFor::ALL.len()],
    pub culprits: Culprits<Tag>,
    pub delay_caused_ms: f64,
    pub prefill_work_ms: f64,
    pub decode_work_ms: f64,
    /// What its prefill should have added if its shared start was cached, and if nothing was, and by how much
    /// what it was booked may be off. `None` unless the engine's costs are known and all its rounds were explained.
    pub prefill_range_ms: Option<[f32; 3]>,
    pub stalls: Vec<Stall<Tag>>,
    pub stalled_ms: ByCause,
    pub stalled_others_ms: f64,
    /// The time for which its engine could not be told from others.
    pub unsorted_ms: f64,
}

impl<Tag> Default for Account<Tag> {
    fn default() -> Self {
        Self {
            ledger: Ledger::default(),
            missed: None,
            unshown_ms: 0.0,
            rounds: 0.0,
            prefill_steps_ms: None,
            queued_for: Default::default(),
            culprits: Culprits::default(),
            delay_caused_ms: 0.0,
            prefill_work_ms: 0.0,
            decode_work_ms: 0.0,
            prefill_range_ms: None,
            stalls: Vec::new(),
            stalled_ms: ByCause::default(),
            stalled_others_ms: 0.0,
            unsorted_ms: 0.0,
        }
    }
}

impl<Tag> Account<Tag> {
    pub fn stalls_since(&self, start: f64, id_of: impl Fn(&Tag) -> String) -> Vec<record::Stall> {
        let stored = |stall: &Stall<Tag>| record::Stall {
            at_ms: to_the_microsecond(stall.from - start),
            ms: to_the_microsecond(stall.to - stall.from),
            cause: stall.cause,
            by: stall.by.as_ref().map(&id_of),
        };
        self.stalls.iter().map(stored).collect()
    }
}

impl<Tag: PartialEq> Account<Tag> {
    /// Gaps in a row with one cause are one stall. The longest are kept.
    pub fn add_stall(&mut self, stall: Stall<Tag>) {
        *self.stalled_ms.of(stall.cause) += stall.to - stall.from;
        match self.stalls.last_mut() {
            Some(last)
                if (last.to, last.cause, &last.by) == (stall.from, stall.cause, &stall.by) =>
            {
                last.to = stall.to
            }
            _ => self.stalls.push(stall),
        }
        let length = |position: &usize| self.stalls[*position].to - self.stalls[*position].from;
        let shortest = (0..self.stalls.len()).min_by(|a, b| length(a).total_cmp(&length(b)));
        if let Some(shortest) = shortest.filter(|_| self.stalls.len() > MOST_STALLS) {
            self.stalls.remove(shortest);
        }
    }
}
