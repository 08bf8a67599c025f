//! What has been booked to one request so far.

use record::{ByCause, Cause, Ledger, QueueFor, to_the_microsecond};

const KEPT_CULPRITS: usize = 12;
const MOST_STALLS: usize = 16;

pub struct Stall<Tag> {
    pub from: f64,
    pub to: f64,
    pub lost_ms: f64,
    pub cause: Cause,
    pub by: Option<Tag>,
}

/// The rounds that a stream missed while others flowed.
#[derive(Default)]
pub struct Missed {
    pub rounds: f64,
    pub ms: f64,
    /// As they would be booked if its output was only held back.
    pub ledger: Ledger,
}

/// What a prefill should have added if its shared start was cached, and if nothing was, and by how much what it was
/// booked may be off.
#[derive(Clone, Copy)]
pub struct PrefillRange {
    pub hit: f64,
    pub miss: f64,
    pub doubt: f64,
}

#[derive(Default)]
pub struct Account<Tag> {
    pub ledger: Ledger,
    pub missed: Option<Box<Missed>>,
    /// The gaps in which it missed rounds, and did not come back with their tokens.
    pub missed_gaps: u32,
    /// Time before its first chunk, which only hidden tokens would prove to be its own decoding.
    pub unshown_ms: f64,
    /// The rounds in which it was taken to decode.
    pub rounds: f64,
    /// The whole of the steps that worked on its prompt.
    pub prefill_steps_ms: Option<f64>,
    pub queued_for: Option<QueueFor>,
    /// Those who cost it most.
    pub(super) culprits: Vec<(Tag, f64)>,
    pub delay_caused_ms: f64,
    pub prefill_work_ms: f64,
    pub decode_work_ms: f64,
    /// `None` unless the engine's costs are known, and all its steps were explained.
    pub prefill_range: Option<PrefillRange>,
    /// Its prompt was read when running requests had most of the KV cache.
    pub met_full_cache: bool,
    stalls: Vec<Stall<Tag>>,
    pub(super) stalled_ms: ByCause,
    pub stalled_others_ms: f64,
    /// The time for which its engine could not be told from others.
    pub unsorted_ms: f64,
}

impl<Tag: Clone + PartialEq> Account<Tag> {
    pub(super) fn charge(&mut self, culprit: &Tag, ms: f64) {
        let is_full = self.culprits.len() == KEPT_CULPRITS;
        if let Some((_, sum)) = self.culprits.iter_mut().find(|(known, _)| known == culprit) {
            *sum += ms;
        } else if !is_full {
            self.culprits.extend((ms > 0.0).then(|| (culprit.clone(), ms)));
        } else if let Some(least) =
            self.culprits.iter_mut().min_by(|a, b| a.1.total_cmp(&b.1)).filter(|it| it.1 < ms)
        {
            *least = (culprit.clone(), ms);
        }
    }

    /// `lost` is the ledger's own division of the gap. Gaps in a row with one cause are one stall, and the longest
    /// are kept.
    pub(super) fn add_stall(&mut self, stall: Stall<Tag>, lost: ByCause) {
        self.stalled_ms.add(lost);
        match self.stalls.last_mut() {
            Some(last)
                if (last.to, last.cause, &last.by) == (stall.from, stall.cause, &stall.by) =>
            {
                (last.to, last.lost_ms) = (stall.to, last.lost_ms + stall.lost_ms)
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

impl<Tag> Account<Tag> {
    /// Whether it waited for the engine to have room or to go on, and not for prompts to be read.
    pub(super) fn was_kept_out(&self) -> bool {
        self.queued_for.is_some_and(|reason| reason != QueueFor::Prefill)
    }

    pub fn stalls_since(&self, start: f64, id_of: impl Fn(&Tag) -> String) -> Vec<record::Stall> {
        let stored = |stall: &Stall<Tag>| record::Stall {
            at_ms: to_the_microsecond(stall.from - start),
            ms: to_the_microsecond(stall.to - stall.from),
            lost_ms: Some(to_the_microsecond(stall.lost_ms.max(0.0))),
            cause: stall.cause,
            by: stall.by.as_ref().map(&id_of),
        };
        self.stalls.iter().map(stored).collect()
    }
}
