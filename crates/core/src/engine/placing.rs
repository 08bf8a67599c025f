//! Shares out the excess of some steps among the prompts that were read in them.
//!
//! A first token ends a prompt's prefill, so the prefill lies in the slow steps just before it. Prompts whose first
//! tokens end the same step form a group, which shares what lies between that step and the group before. The step in
//! which a group ends may also hold the start of the next, and the prompts' expected costs decide how much.

use std::ops::Range;

use super::steps::{Step, View};
use super::tuning::*;

/// A step as it was seen, and what its decoding should have taken.
pub struct TimedStep {
    pub step: Step,
    /// What one step and one round of this batch take to decode.
    pub step_ms: f64,
    pub round_ms: f64,
    /// Its length less its decoding. Unless the step `is_counted`, this is only the most that there can be.
    pub excess: f64,
}

impl TimedStep {
    pub fn is_slow(&self) -> bool {
        self.excess > SLOW * self.round_ms
    }

    pub fn is_surely_slow(&self) -> bool {
        self.least_excess() > SLOW * self.round_ms
    }

    /// A lower bound on its excess. With a stream interval, that assumes that it decoded for a whole round.
    pub fn least_excess(&self) -> f64 {
        match self.step.view {
            View::InStep => self.excess,
            View::InTurns => {
                (self.step.length() - self.round_ms * self.step.rounds.max(1.0)).max(0.0)
            }
            View::Blind => 0.0,
        }
    }

    /// A step is planned before it begins, so a prompt that comes during it is not read in it.
    pub fn began_after(&self, asked: f64) -> bool {
        asked <= self.step.from + STEP_SLACK * self.step_ms
    }

    pub fn may_have_read(&self, asked: f64) -> bool {
        self.began_after(asked) || self.room_for(asked, false) > 0.0
    }

    /// The most of this step's excess that a prompt can have had, if it was `asked` then. `is_last` if its prefill ended here.
    fn room_for(&self, asked: f64, is_last: bool) -> f64 {
        let may_be_several = is_last || self.step.view != View::InStep;
        if may_be_several {
            // The time since the prompt came, less the decoding of the one step that read it.
            let decoding = (self.step.length() - self.excess).min(self.step_ms);
            (self.step.to - asked - decoding).clamp(0.0, self.excess)
        } else if self.began_after(asked) {
            self.excess
        } else {
            0.0
        }
    }
}

/// What a prompt should add to the steps if its shared start is cached, and if nothing is, and the most that it could.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub hit: f64,
    pub miss: f64,
    pub most: f64,
}

/// A prompt's claim to the excess before its first token.
#[derive(Clone, Copy)]
pub struct Claim {
    pub asked: f64,
    /// The step in which its prefill ended.
    pub last_step: usize,
    pub work: Work,
    /// How long its shared start has lain in the cache, in any unit.
    pub age: f64,
    /// Set by [`place`] if the steps before its first token had more excess than their prompts can have cost.
    pub exceeds_model: bool,
}

impl Claim {
    /// Of the prompts in a group, the one whose start is `oldest` is the likeliest to have lost it.
    fn variance(&self, oldest: f64) -> f64 {
        let likelihood = ((self.age + 1.0) / (oldest + 1.0)).powi(2).max(PROMPT_ERROR);
        (PROMPT_ERROR * self.work.hit + likelihood * (self.work.miss - self.work.hit)).powi(2)
            + 1e-6
    }
}

/// What one claim added to one step.
pub struct Portion {
    pub step: usize,
    pub claim: usize,
    pub ms: f64,
}

/// The prompts whose first tokens came of one step, and the steps that they were read in.
struct Group {
    claims: Range<usize>,
    steps: Range<usize>,
    excess: f64,
    expected: f64,
    variance: f64,
    oldest: f64,
    /// Chunked prefill may begin a prompt in the step that ends the group before. These are the most that this group can
    /// have had of that step, and what it is taken to have had.
    most_overlap: f64,
    overlap: f64,
}

/// `claims` are in the order of their last steps, and then of their arrival. Unless their costs `are_known`, only the
/// ratios between them count. The portions are in the order of their steps.
pub fn place(timed_steps: &[TimedStep], claims: &mut [Claim], are_known: bool) -> Vec<Portion> {
    let mut groups = groups(timed_steps, claims);
    let sum = |of: fn(&Group) -> f64| groups.iter().map(of).sum::<f64>();
    let scale = if are_known { 1.0 } else { sum(|it| it.excess) / sum(|it| it.expected).max(1e-9) };
    settle_overlaps(&mut groups, timed_steps, scale);
    let mut free: Vec<_> = timed_steps.iter().map(|timed| timed.excess).collect();
    let (mut portions, mut given) = (Vec::new(), vec![0.0; claims.len()]);
    let mut exceeding = Vec::new();
    let mut take = |claim: usize, step: usize, wanted: f64| {
        let room = timed_steps[step].room_for(claims[claim].asked, step == claims[claim].last_step);
        let ms = wanted.min(room).min(free[step]).max(0.0);
        free[step] -= ms;
        portions.extend((ms > 1e-6).then_some(Portion { step, claim, ms }));
        ms
    };
    let mut next_overlap = 0.0;
    for group in groups.iter().rev() {
        let members = &claims[group.claims.clone()];
        let sum = |of: fn(&Work) -> f64| members.iter().map(|it| of(&it.work)).sum::<f64>();
        let mut total = group.excess + group.overlap - next_overlap;
        // If these prompts cannot have cost that much, the engine paused, and they get only their expected cost.
        if total > sum(|it| it.most) {
            exceeding.extend(group.claims.clone());
            total = sum(|it| it.miss).min(sum(|it| it.most));
        }
        let scale =
            if are_known { (total / group.expected).min(1.0) } else { total / group.expected };
        let surplus = total - scale * group.expected;
        let first = group.steps.start - usize::from(group.overlap > 0.0);
        // Prompts are read in the order of their arrival. What a later one had no room for goes to an earlier one.
        let mut owed = 0.0;
        for claim in group.claims.clone().rev() {
            let share = claims[claim].variance(group.oldest) / group.variance;
            owed += scale * claims[claim].work.hit + surplus * share;
            for step in (first..group.steps.end).rev() {
                let ms = take(claim, step, owed);
                (owed, given[claim]) = (owed - ms, given[claim] + ms);
            }
        }
        next_overlap = group.overlap;
    }
    // Some schedulers let a short prompt pass a long one, whose steps then reach back beyond that of the short one.
    for (number, claim) in claims.iter().enumerate() {
        let mut owed =
            if are_known { claim.work.miss.min(claim.work.most) } else { claim.work.most }
                - given[number];
        let is_in_run = |step: &usize| {
            timed_steps[*step].is_slow() && timed_steps[*step].began_after(claim.asked)
        };
        let was_passed = number > 0 && claims[number - 1].asked > claim.asked;
        for step in (0..claim.last_step).rev().take_while(|step| was_passed && is_in_run(step)) {
            owed -= take(number, step, owed);
        }
    }
    exceeding.into_iter().for_each(|claim| claims[claim].exceeds_model = true);
    portions.sort_by_key(|portion| (portion.step, portion.claim));
    portions
}

fn groups(timed_steps: &[TimedStep], claims: &[Claim]) -> Vec<Group> {
    let mut groups = Vec::<Group>::new();
    for members in claims.chunk_by(|a, b| a.last_step == b.last_step) {
        let (first_claim, earliest) =
            groups.last().map_or((0, 0), |it| (it.claims.end, it.steps.end));
        let Claim { asked, last_step, .. } = members[0];
        let first = earliest + first_step(&timed_steps[earliest..=last_step], asked);
        let room = |step: usize| timed_steps[step].room_for(asked, step == last_step);
        let oldest = members.iter().map(|it| it.age).fold(0.0, f64::max);
        groups.push(Group {
            claims: first_claim..first_claim + members.len(),
            steps: first..last_step + 1,
            excess: (first..=last_step).map(room).sum(),
            expected: members.iter().map(|it| it.work.hit).sum::<f64>().max(1e-9),
            variance: members.iter().map(|it| it.variance(oldest)).sum(),
            oldest,
            most_overlap: if first == earliest && first > 0 { room(first - 1) } else { 0.0 },
            overlap: 0.0,
        });
    }
    groups
}

/// Where a prefill began that ended in the last of these steps: where the evidence for slow steps, summed backwards,
/// is greatest. Jitter can hide a slow step, so the first that looks normal does not end the search.
fn first_step(timed_steps: &[TimedStep], asked: f64) -> usize {
    let last = timed_steps.len() - 1;
    // Time in which no stream ran may be any number of steps, so it does not say how much excess one of them has.
    let one_steps_excess =
        |timed: &TimedStep| (timed.step.view != View::Blind).then_some(timed.excess);
    let (mut first, mut evidence) = (last, 0.0);
    let mut usual = one_steps_excess(&timed_steps[last]).unwrap_or(0.0);
    for (step, timed) in timed_steps[..last].iter().enumerate().rev() {
        if !timed.may_have_read(asked) || first - step > HOLE_STEPS {
            break;
        }
        // With a stream interval, the prefill may have had only one of this round's steps.
        let like_next = LIKE_NEXT_STEP * usual * timed.step_ms / timed.round_ms;
        let least = (SLOW * timed.round_ms).max(like_next);
        evidence += timed.excess - least;
        if evidence > 0.0 || !timed.step.is_counted {
            (first, evidence) = (step, 0.0);
            usual = usual.midpoint(one_steps_excess(timed).unwrap_or(usual));
        }
    }
    first
}

/// Moves the border between each two groups to where both are nearest to their expected work. That is a
/// least-squares problem along the chain of groups, and a few passes solve it well enough.
fn settle_overlaps(groups: &mut [Group], timed_steps: &[TimedStep], scale: f64) {
    for later in (0..8).flat_map(|_| 1..groups.len()).collect::<Vec<_>>() {
        let next_overlap = groups.get(later + 1).map_or(0.0, |next| next.overlap);
        let (before, group) = (&groups[later - 1], &groups[later]);
        let surplus = before.excess + before.overlap - scale * before.expected;
        let shortfall = scale * group.expected - (group.excess - next_overlap);
        let share = group.variance / (group.variance + before.variance);
        let overlap = (share * surplus + (1.0 - share) * shortfall)
            .min(group.most_overlap)
            .min(before.excess);
        let noise =
            (PROMPT_ERROR * scale * group.expected).min(timed_steps[group.steps.start].step_ms);
        groups[later].overlap = if overlap > noise { overlap } else { 0.0 };
    }
}

/// The number of the step in which an instant lies.
pub fn step_of(timed_steps: &[TimedStep], instant: f64) -> usize {
    timed_steps.partition_point(|timed| timed.step.to < instant)
}
