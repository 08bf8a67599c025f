//! Shares a run of slow steps out among the prompts that it prefilled.
//!
//! Engines take prompts in the order in which they came, and a prompt's work grows with its size.
//! So each step goes first to the prompts that it completes, and what is left to the next in line.

use std::time::Duration;

use super::steps::{Prompt, Step, Verdict};
use crate::base::clock::Stamp;
use crate::record::Cause;

/// A larger prompt may take any time, since we cannot see how much of others was cached.
const SMALL_PROMPT_BYTES: u32 = 4096;

/// What a byte of a prompt has recently cost.
#[derive(Default)]
pub struct PrefillRate {
    seconds: f64,
    bytes: f64,
}

impl PrefillRate {
    pub fn note(&mut self, step: &Step, typical: Duration) {
        if step.verdict.cause == Cause::Prefill || !step.prompts.is_empty() && !step.is_slow {
            let decay = 0.99f64.powi(step.prompts.len() as i32);
            self.seconds = self.seconds * decay + work(step, typical);
            self.bytes = self.bytes * decay
                + step.prompts.iter().map(|prompt| f64::from(prompt.bytes)).sum::<f64>();
        }
    }

    /// Whether prompts of this size could have taken this long.
    fn allows(&self, bytes: u32, step: &Step, typical: Duration) -> bool {
        let most = 4.0 * f64::from(bytes) * self.seconds / self.bytes + 2.0 * typical.as_secs_f64();
        bytes > SMALL_PROMPT_BYTES || self.bytes == 0.0 || work(step, typical) <= most
    }
}

/// The seconds of a step that decoding does not explain.
fn work(step: &Step, typical: Duration) -> f64 {
    step.length()
        .saturating_sub(if step.has_decoded { typical } else { Duration::ZERO })
        .as_secs_f64()
}

/// A prompt's part in a run.
struct Share {
    prompt: Prompt,
    /// The step that completed it, or the run's length if none has yet.
    last_step: usize,
    seconds: f64,
}

pub struct Run<'a> {
    pub steps: &'a mut [Step],
    /// Those that it may yet turn out to have worked on. Empty once it is over.
    pub waiting: &'a [Prompt],
    pub typical: Duration,
    pub rate: &'a PrefillRate,
}

impl Run<'_> {
    /// Gives each step its verdict, and each prompt the time at which it was scheduled.
    pub fn blame(mut self) {
        let completed = self
            .steps
            .iter()
            .enumerate()
            .flat_map(|(at, step)| step.prompts.iter().map(move |prompt| (at, *prompt)));
        let waiting = self.waiting.iter().map(|prompt| (self.steps.len(), *prompt));
        let share = |(last_step, prompt)| Share {
            prompt: Prompt { scheduled: None, ..prompt },
            last_step,
            seconds: 0.0,
        };
        let mut shares: Vec<_> = completed.chain(waiting).map(share).collect();
        let seconds: f64 = self.steps.iter().map(|step| work(step, self.typical)).sum();
        let bytes: f64 = shares
            .iter()
            .filter(|share| share.last_step < self.steps.len())
            .map(|share| f64::from(share.prompt.bytes))
            .sum();
        for position in 0..self.steps.len() {
            self.steps[position].verdict =
                self.share_out(position, &mut shares, seconds / bytes.max(1.0));
        }
        self.find_pauses_inside_prefills();
        let prompts = self.steps.iter_mut().flat_map(|step| &mut step.prompts);
        prompts.zip(shares).for_each(|(prompt, share)| *prompt = share.prompt);
    }

    fn share_out(&self, position: usize, shares: &mut [Share], seconds_per_byte: f64) -> Verdict {
        let step = &self.steps[position];
        let work = work(step, self.typical);
        // A step that decodes was planned at its start. One that does not may be several.
        let admitted_until = if step.has_decoded { step.start + self.typical } else { step.end };
        let is_admitted = |share: &Share| share.prompt.asked <= admitted_until;
        let mut portions: Vec<(usize, f64)> = Vec::new();
        let mut left = work;
        let mut completed: Vec<_> =
            (0..shares.len()).filter(|index| shares[*index].last_step == position).collect();
        completed.sort_by_key(|index| shares[*index].prompt.asked);
        for index in completed {
            let share = &mut shares[index];
            let begun = if step.has_decoded {
                step.start
            } else {
                step.end - Duration::from_secs_f64(left)
            };
            let begun = if is_admitted(share) { begun } else { step.end - self.typical };
            share.prompt.scheduled.get_or_insert(begun.max(share.prompt.asked));
            if is_admitted(share) {
                let needed =
                    (f64::from(share.prompt.bytes) * seconds_per_byte - share.seconds).max(1e-9);
                portions.push((index, needed));
                left = (left - needed).max(0.0);
            }
        }
        // A step that is a little slow just before a very slow one is the machine's doing.
        let is_noise = step.length() < self.typical * 4
            && self.steps[position..]
                .iter()
                .take(8)
                .any(|later| later.length() > step.length() * 3);
        if let Some(next) =
            next_in_line(shares, position, is_admitted).filter(|_| left > work / 5.0 && !is_noise)
        {
            let begun = if step.has_decoded || portions.is_empty() {
                step.start
            } else {
                step.end - Duration::from_secs_f64(left)
            };
            let prompt = &mut shares[next].prompt;
            prompt.scheduled.get_or_insert(begun.max(prompt.asked));
            portions.push((next, left));
        }
        let total: f64 = portions.iter().map(|(_, seconds)| seconds).sum();
        for (index, seconds) in &portions {
            shares[*index].seconds += work * seconds / total;
        }
        let bytes = portions
            .iter()
            .map(|(index, _)| shares[*index].prompt.bytes)
            .fold(0, u32::saturating_add);
        let largest =
            portions.iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| &shares[*index]);
        self.verdict(step, largest, bytes)
    }

    /// `bytes` are those of all the prompts that have a part in the step.
    fn verdict(&self, step: &Step, largest: Option<&Share>, bytes: u32) -> Verdict {
        let unseen = self.steps.iter().filter_map(|step| step.unseen_bytes).max();
        let is_held_back =
            step.newcomer_bytes.is_some_and(|bytes| self.rate.allows(bytes, step, self.typical));
        let midpoint = Stamp::from_nanos(step.start.as_nanos().midpoint(step.end.as_nanos()));
        let owner =
            largest.filter(|share| share.prompt.asked <= midpoint.max(step.start + self.typical));
        match owner.filter(|_| self.rate.allows(bytes, step, self.typical)) {
            _ if !step.is_slow || unseen > Some(bytes) => Verdict::UNKNOWN,
            // One slow step and a queue are also what a pause looks like.
            Some(share) if share.last_step == self.steps.len() && self.steps.len() == 1 => {
                Verdict::UNKNOWN
            }
            Some(share) => Verdict { cause: Cause::Prefill, by: Some(share.prompt.key) },
            None if step.witnesses < 2 || unseen.is_some() || is_held_back => Verdict::UNKNOWN,
            None => Verdict { cause: Cause::Pause, by: None },
        }
    }

    /// The steps of one prompt fill the same budget, so one that is far longer than two like
    /// neighbours held more.
    fn find_pauses_inside_prefills(&mut self) {
        for middle in 1..self.steps.len().saturating_sub(1) {
            let [before, step, after] = &mut self.steps[middle - 1..=middle + 1] else { continue };
            let (shorter, longer) =
                (before.length().min(after.length()), before.length().max(after.length()));
            let is_one_prefill =
                step.verdict.by.is_some() && before.verdict == after.verdict && step.has_decoded;
            if is_one_prefill
                && shorter > self.typical * 4
                && longer < shorter * 2
                && step.length() > longer * 5 / 2
            {
                step.verdict = Verdict { cause: Cause::Pause, by: None };
            }
        }
    }
}

/// The prompt that is completed next, unless that is a short one overtaking a much longer.
fn next_in_line(
    shares: &[Share],
    position: usize,
    is_admitted: impl Fn(&Share) -> bool,
) -> Option<usize> {
    let later = || {
        shares
            .iter()
            .enumerate()
            .filter(|(_, share)| share.last_step > position && is_admitted(share))
    };
    let (index, next) = later().min_by_key(|(_, share)| (share.last_step, share.prompt.asked))?;
    let is_overtaken = |share: &Share| {
        share.prompt.bytes / 4 > next.prompt.bytes
            && (share.prompt.asked < next.prompt.asked || share.last_step == next.last_step)
    };
    Some(later().find(|(_, share)| is_overtaken(share)).map_or(index, |(index, _)| index))
}
