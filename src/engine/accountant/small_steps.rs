//! Finds the prefill that a small token budget spreads over many steps, each hardly slower than jitter makes one.

use super::reading::{Reading, SLOW, Share, first_output, is_seen_waiting};
use super::waiting::Waiter;
use super::{Engine, Requests, Setting};
use crate::engine::costs::Batch;
use crate::engine::events::Ticket;
use crate::engine::rounds::Round;

/// No engine reads less of a prompt in a step.
const LEAST_STEP_BYTES: f64 = 128.0;

impl Reading {
    /// Gives the prompt that is due what its expected cost has left of a small `excess`. That would otherwise count as
    /// decoding, and the prompts' cost, which is learnt from their shares, would stay too low for ever.
    pub(super) fn add_small_step(&mut self, ticket: Ticket, excess: f64, is_named: bool) {
        let ms = excess - self.shares.iter().map(|share| share.ms).sum::<f64>();
        if !(0.0..=self.round_ms).contains(&ms) {
            return;
        }
        match self.shares.iter_mut().find(|share| share.ticket == ticket) {
            Some(share) => (share.ms, share.is_firm) = (share.ms + ms, true),
            None => self.shares.push(Share {
                ticket,
                ms,
                until: self.to,
                completes: false,
                is_firm: true,
                is_named,
            }),
        }
    }
}

impl<Tag: Clone + PartialEq> Engine<Tag> {
    /// The place of the first prompt that waited all through the round, unless the engine may be keeping prompts out.
    /// It was then most likely worked on, though under a small budget that hardly shows.
    pub(super) fn due_prompt(
        &self,
        round: &Round,
        batch: Batch,
        step_ms: f64,
        setting: Setting,
        requests: &Requests<Tag>,
    ) -> Option<usize> {
        if self.gate.is_at_peak(batch) || self.gate.is_believed(self.waiters.len()) {
            return None;
        }
        let is_due = |it: &Waiter<Tag>| {
            let request = &requests[it.ticket];
            (setting.is_only || request.engine == Some(setting.id))
                && f64::from(it.rounds_due) < 4.0 + request.prompt.size / LEAST_STEP_BYTES
                && first_output(request, step_ms)
                    .map_or(is_seen_waiting(request, step_ms), |at| at > round.from)
        };
        let mut present = self.waiters.iter().take_while(|it| it.asked < round.from - step_ms);
        present.position(is_due)
    }

    /// Whether the oldest round begins a prompt whose first `output` comes then. A prompt that has begun is in every
    /// step until then, and fills each alike, whereas jitter evens out. `None` if the rounds so far all fit that.
    pub(super) fn begins_small_steps(&self, output: Option<f64>, round_ms: f64) -> Option<bool> {
        let mut sum = 0.0;
        for (earlier, round) in (0..).map(f64::from).zip(&self.rounds.closed) {
            let excess = round.length() - round_ms;
            let is_far_larger = earlier > 0.0 && excess > round_ms + 4.0 * sum / earlier;
            sum += excess;
            if is_far_larger || sum < (earlier + 1.0) * round_ms * SLOW / 4.0 {
                return Some(false);
            } else if output.is_some_and(|at| at <= round.burst_end) {
                return Some(true);
            }
        }
        None
    }
}
