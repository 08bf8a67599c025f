//! Gathers booked steps into the rows from which an engine's curves are fitted, and follows its saturation.

use super::accountant::{Accountant, Job, JobKind};
use super::curves::Row;
use super::placing::{Slot, Work};
use super::steps::View;
use super::tuning::*;
use record::{Batch, CostModel, PromptWork};

impl<Tag: Clone + PartialEq> Accountant<Tag> {
    /// More traffic lengthens the steps, which keeps more requests running, which lengthens them again. That feeds
    /// itself once the part of the time that grows with the traffic nears all of it: the prefill, and the decoding
    /// above the tangent to its curve.
    pub fn note_saturation(&mut self, slot: &Slot, prefill: f64, keeps_out: bool) {
        let (step, limits) = (slot.step, &self.known.limits);
        let Batch { sequences, context } = step.load.batch;
        let growth = self.known.curves.model.as_ref().filter(|_| step.view != View::Blind).map_or(
            0.0,
            |model| {
                let more = Batch { sequences: 1.25 * sequences, context: 1.25 * context };
                4.0 * (model.decode_ms(more) / model.decode_ms(step.load.batch).max(1e-3) - 1.0)
            },
        );
        let is_full = keeps_out || prefill > 0.0 && step.load.waiting > 2.5;
        let work = (prefill + growth * (step.length() - prefill)) / step.length();
        let saturation = work.max(limits.share_in_use(step.load.batch)).max(is_full.into());
        self.saturation = self.saturation.with(saturation, step.length());
    }

    /// Drops the open row if a prompt in it would teach a wrong cost, since its size is in doubt, or how much of it was
    /// cached. `all_ms` is the whole of its prefill.
    pub fn vet_prompt(&mut self, slot: &Slot, job: Job, all_ms: f64) {
        let Work { hit, miss, .. } = self.work_in(slot, job.prompt);
        let is_in_doubt = self.may_have_strays(&slot.step);
        let may_have_missed = self.known.curves.knows_prefill()
            && job.prompt.shared > job.prompt.size / 4.0
            && all_ms > hit + (miss - hit).min(hit) / 2.0 + slot.step_ms;
        let is_stray = job.kind == JobKind::Unseen && is_in_doubt;
        if job.prompt.has_more
            || may_have_missed
            || is_stray
            || matches!(job.kind, JobKind::Again | JobKind::Unfinished)
        {
            self.row = None;
        }
    }

    /// Adds a step to the open row. `left` is what neither its decoding nor its `prefill` explains.
    pub fn learn(
        &mut self,
        slot: &Slot,
        work: PromptWork,
        prefill: f64,
        left: f64,
        is_half_read: bool,
        may_hide_prompt: bool,
    ) {
        let step = slot.step;
        // Under a small budget, a prompt adds so little to a step that it could pass for a slower engine.
        let is_slow =
            |model: &CostModel| step.length() > (1.0 + SLOW) * model.decode_ms(step.load.batch);
        let is_in_doubt = may_hide_prompt
            && work.tokens == 0.0
            && self.known.curves.model.as_ref().is_some_and(is_slow);
        let is_sound = step.is_whole && !step.is_late && step.rounds <= 1.0 && !is_in_doubt;
        if is_sound && step.is_one_step() && work.tokens == 0.0 {
            self.plain_steps.push_back((step.load.batch, step.length()));
            self.plain_steps.drain(..self.plain_steps.len().saturating_sub(2 * NEARBY_STEPS - 1));
        }
        // A front end that has fallen behind sends its rounds faster than the engine made them.
        let is_catching_up =
            step.view == View::InStep && step.length() < step.rounds * slot.round_ms / 2.0;
        // A prompt may have cost more than the model allows, and only such rows can teach it that.
        self.row.take_if(|_| !is_sound || is_catching_up || (left > 0.0 && work.tokens == 0.0));
        if let Some(row) = &mut self.row {
            // A step of prompts alone has the fixed cost of any step, which it must not teach to the decode curve.
            let is_prompts_alone = step.view == View::InStep && step.rounds == 0.0;
            let alone =
                self.known.curves.model.as_ref().map_or(slot.step_ms, |it| it.decode.at(1.0));
            let fixed = if is_prompts_alone { alone.min(step.length()) } else { 0.0 };
            row.ms += step.length() - fixed;
            row.prefill_ms += (prefill + left - fixed).max(0.0);
            let batch = if is_prompts_alone { Batch::default() } else { step.load.batch };
            row.add_decoding(step.rounds, batch);
            if work.tokens > 0.0 {
                row.add_prefill(work, batch.sequences);
            }
        }
        let steps = self.row.as_ref().map_or(0.0, Row::rounds) * self.steps.steps_per_round();
        let is_full = steps >= if is_half_read { ROW_STEPS * ROW_STEPS } else { ROW_STEPS };
        if let Some(row) = self.row.take_if(|_| is_full && step.rounds > 0.0) {
            self.known.curves.learn(row);
        }
        let next_is_whole = self.steps.ended.front().is_some_and(|next| next.is_whole);
        if self.row.is_none() && (step.rounds > 0.0 || !step.is_whole && next_is_whole) {
            self.row = Some(Row::default());
        }
    }
}
