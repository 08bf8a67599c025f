//! How near an engine is to the point at which more traffic would mostly queue, whether for work, slots or memory.

use super::division::Division;
use super::knowledge::Knowledge;
use super::placing::TimedStep;
use super::steps::View;
use super::tuning::{SATURATION_MS, SEVERAL};
use record::{Batch, CostModel};

/// A mean over time that forgets in [`SATURATION_MS`].
#[derive(Clone, Copy, Default)]
pub struct Saturation {
    sum: f64,
    weight: f64,
}

impl Saturation {
    /// More traffic lengthens the steps, which keeps more requests running, which lengthens them again. That feeds
    /// itself once the part of the time that grows with the traffic nears all of it: the prefill, and the decoding
    /// above the tangent to its curve.
    pub fn note(
        &mut self,
        &TimedStep { step, .. }: &TimedStep,
        division: &Division,
        known: &Knowledge,
    ) {
        let (batch, prefill) = (step.load.batch, division.prefill);
        let growth = |model: &CostModel| {
            let more = Batch { sequences: 1.25 * batch.sequences, context: 1.25 * batch.context };
            4.0 * (model.decode_ms(more) / model.decode_ms(batch).max(1e-3) - 1.0)
        };
        let growth =
            known.curves.model.as_ref().filter(|_| step.view != View::Blind).map_or(0.0, growth);
        let work = (prefill + growth * (step.length() - prefill)) / step.length();
        // Prompts that wait for other GPUs say nothing about this one.
        let has_queue = step.load.waiting > SEVERAL && !known.reads_prompts_elsewhere();
        let is_full = division.keeps_out || prefill > 0.0 && has_queue;
        *self = self
            .with(work.max(known.limits.share_in_use(batch)).max(is_full.into()), step.length());
    }

    /// From 0 to 1, once the engine has been idle for so long.
    pub fn after_idle(self, ms: f64) -> f64 {
        let Self { sum, weight } = self.with(0.0, ms);
        (sum / weight.max(1e-9) * 1e3).round() / 1e3
    }

    fn with(self, share: f64, ms: f64) -> Self {
        let kept = (-ms / SATURATION_MS).exp();
        let sum = self.sum * kept + share.clamp(0.0, 1.0) * (1.0 - kept);
        Self { sum, weight: self.weight * kept + 1.0 - kept }
    }
}
