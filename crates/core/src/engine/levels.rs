//! Says how long each unbooked step should have taken to decode. What it took beyond that is its excess.
//!
//! The decode curve gives the shape, and the nearby steps that read no prompt give the *level*, a factor on it. That
//! covers what no curve has, such as a change of speed that is not yet believed, and it serves before there is a curve.

use std::collections::VecDeque;

use super::curves::Curves;
use super::fit::median;
use super::placing::TimedStep;
use super::steps::{Step, View};
use super::streams::Streams;
use super::tuning::*;
use record::Batch;

/// The latest booked steps that read no prompt.
#[derive(Default)]
pub struct PlainSteps(VecDeque<Step>);

impl PlainSteps {
    pub fn push(&mut self, step: Step) {
        self.0.push_back(step);
        self.0.drain(..self.0.len().saturating_sub(2 * NEARBY_STEPS - 1));
    }

    /// Steps after `unplaced_since` may hold a prompt, so they set no level for earlier steps. `None` if nothing says yet
    /// how long a step takes, unless it `must` guess.
    pub fn timed_steps(
        &self,
        streams: &Streams,
        curves: &Curves,
        unplaced_since: f64,
        must: bool,
    ) -> Option<Vec<TimedStep>> {
        let (model, steps) = (curves.model.as_ref(), &streams.steps.ended);
        let shape = |batch: Batch| model.map_or(1.0, |model| model.decode_ms(batch).max(1e-3));
        let level_of = |step: &Step| step.length() / shape(step.load.batch);
        // A front end that catches up sends a few rounds in quick succession, and a long prefill may follow those.
        let least = if curves.has_enough_rows() { 1.0 / SPEED_CHANGE } else { 0.0 };
        let behind = median(self.0.iter().map(level_of)).map(|level| level.max(least));
        let timed = |(step, ahead): (&Step, Option<f64>)| {
            let near = behind.into_iter().chain(ahead).reduce(f64::max);
            let level = near.filter(|_| step.view != View::InTurns).or(model.map(|_| 1.0));
            let round_ms = shape(step.load.batch) * level.or_else(|| first_guess(steps, must))?;
            let step_ms = round_ms / streams.steps.steps_per_round();
            let decoding = if step.is_counted { round_ms * step.rounds } else { step_ms };
            let excess = (step.length() - decoding).max(0.0);
            Some(TimedStep { step: *step, step_ms, round_ms, excess })
        };
        steps.iter().zip(levels_ahead(streams, unplaced_since, level_of)).map(timed).collect()
    }
}

/// For each unbooked step, the level of the next few in which no prompt was waiting, if there are enough of them.
fn levels_ahead(
    streams: &Streams,
    mut asked: f64,
    level_of: impl Fn(&Step) -> f64,
) -> impl Iterator<Item = Option<f64>> {
    let mut jobs: Vec<_> = streams.jobs.iter().collect();
    jobs.sort_by(|a, b| a.output.total_cmp(&b.output));
    let (mut ahead, mut levels) = (Vec::new(), Vec::new());
    for step in streams.steps.ended.iter().rev() {
        let nearest = &ahead[ahead.len().saturating_sub(NEARBY_STEPS)..];
        levels.push(median(nearest.iter().copied()).filter(|_| 2 * nearest.len() > NEARBY_STEPS));
        while let Some(job) = jobs.pop_if(|job| job.output > step.from) {
            asked = asked.min(job.asked);
        }
        if step.is_whole && step.is_one_step() && !step.is_late && asked >= step.to {
            ahead.push(level_of(step));
        }
    }
    levels.into_iter().rev()
}

/// Before any step is known to have read no prompt, a short round is the best guess at one.
fn first_guess(steps: &VecDeque<Step>, must: bool) -> Option<f64> {
    let rounds = || steps.iter().filter(|it| it.rounds > 0.0).map(|it| it.length() / it.rounds);
    let usual = median(rounds()).unwrap_or(0.0);
    let short = median(rounds().filter(|ms| *ms <= usual)).unwrap_or(1.0);
    // One round alone does not show that a long one is usual.
    let longest = if rounds().count() > 1 { f64::MAX } else { 1000.0 };
    (must || steps.len() > 4 * NEARBY_STEPS).then_some(short.min(longest))
}
