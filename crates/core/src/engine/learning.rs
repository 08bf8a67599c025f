//! Gathers booked steps into the rows from which an engine's curves are fitted.

use super::curves::{Curves, Row};
use super::division::Division;
use super::events::Requests;
use super::knowledge::Knowledge;
use super::levels::PlainSteps;
use super::placing::TimedStep;
use super::steps::{Steps, View};
use super::streams::JobKind;
use super::tuning::*;
use super::window::Entry;
use record::{Batch, CostModel, PromptWork};

#[derive(Default)]
pub struct Learner {
    /// The row that is being gathered. A step that is in doubt drops it, and the next whole round begins another.
    row: Option<Row>,
    pub plain_steps: PlainSteps,
    /// The latest rounds in a row that took under half of the expected time.
    short_rounds: f64,
}

impl Learner {
    /// Adds a step, in which prompts asked for so much `work`. `steps` no longer has it.
    pub fn learn<Tag>(
        &mut self,
        entry: &Entry,
        division: &Division,
        work: PromptWork,
        steps: &Steps,
        known: &mut Knowledge,
        requests: &Requests<Tag>,
    ) {
        let (&TimedStep { step, round_ms, .. }, has_prompts) = (entry.timed, work.tokens > 0.0);
        // Under a small budget, a prompt adds so little to a step that it could pass for a slower engine.
        let is_slow =
            |model: &CostModel| step.length() > (1.0 + SLOW) * model.decode_ms(step.load.batch);
        let is_in_doubt = division.may_hide_prompt
            && !has_prompts
            && known.curves.model.as_ref().is_some_and(is_slow);
        let is_sound = step.is_whole && !step.is_late && step.rounds <= 1.0 && !is_in_doubt;
        if is_sound && step.is_one_step() && !has_prompts {
            self.plain_steps.push(step);
        }
        // A front end that has fallen behind sends its rounds faster than the engine made them.
        // If that goes on, the curve is wrong or a faster model is being served, and these rounds must be learnt.
        let is_short = step.view == View::InStep && step.length() < step.rounds * round_ms / 2.0;
        if is_short || !has_prompts {
            self.short_rounds = if is_short { self.short_rounds + 1.0 } else { 0.0 };
        }
        let is_catching_up = is_short && self.short_rounds <= CATCHING_UP_ROUNDS;
        // A prompt may have cost more than the model allows, and only such rows can teach it that.
        let is_unexplained = division.left > 0.0 && !has_prompts;
        self.row
            .take_if(|_| !is_sound || is_catching_up || is_unexplained || misleads(entry, known));
        if let Some(row) = &mut self.row {
            add_step(row, entry.timed, division, work, &known.curves);
        }
        // A row that ends inside a prompt's prefill would have to guess how much of the prompt it had.
        let next = entry.window.jobs.get(entry.ends.end);
        let is_half_read = next.is_some_and(|job| job.has_begun(requests));
        let enough = if is_half_read { ROW_STEPS * ROW_STEPS } else { ROW_STEPS };
        let is_full =
            |row: &mut Row| step.rounds > 0.0 && row.rounds() * steps.steps_per_round() >= enough;
        if let Some(row) = self.row.take_if(is_full) {
            known.curves.learn(row);
        }
        if step.rounds > 0.0
            || !step.is_whole && steps.ended.front().is_some_and(|next| next.is_whole)
        {
            self.row.get_or_insert_default();
        }
    }
}

/// Whether a prompt in this step would teach a wrong cost, since its size or its place among the steps is in doubt.
fn misleads(entry: &Entry, known: &Knowledge) -> bool {
    entry.portions.iter().map(|portion| portion.claim).chain(entry.ends.clone()).any(|number| {
        let (job, whole_ms) = (entry.window.jobs[number], entry.window.whole_ms[number]);
        job.prompt.has_more
            || job.was_not_found(whole_ms, entry.timed.step_ms, known)
            || matches!(job.kind, JobKind::Again | JobKind::Unfinished)
    })
}

fn add_step(
    row: &mut Row,
    timed: &TimedStep,
    division: &Division,
    work: PromptWork,
    curves: &Curves,
) {
    let step = timed.step;
    // A step of prompts alone has the fixed cost of any step, which it must not teach to the decode curve.
    let (fixed, batch) = if step.view == View::InStep && step.rounds == 0.0 {
        let alone = curves.model.as_ref().map_or(timed.step_ms, |it| it.decode.at(1.0));
        (alone.min(step.length()), Batch::default())
    } else {
        (0.0, step.load.batch)
    };
    row.ms += step.length() - fixed;
    row.prefill_ms += (division.prefill + division.left - fixed).max(0.0);
    row.add_decoding(step.rounds, batch);
    if work.tokens > 0.0 {
        row.add_prefill(work, batch.sequences);
    }
}
