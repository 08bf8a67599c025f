//! What has been learnt about an engine, apart from any one request.

use super::caching::Caching;
use super::curves::Curves;
use super::events::{BYTES_PER_TOKEN, Prompt};
use super::fit::RecentMajority;
use super::placing::{TimedStep, Work};
use super::queue::Limits;
use super::timeline::{Total, Totals};
use super::tuning::*;
use record::{EngineCosts, to_the_microsecond};

#[derive(Clone, Default)]
pub struct Knowledge {
    pub curves: Curves,
    /// Whether prompts wait long and yet cost the streams nothing, and the curves of those waits.
    pub is_elsewhere: RecentMajority<LASTING_MEMORY>,
    pub waits: Curves,
    pub limits: Limits,
    pub caching: Caching,
    /// The stream interval under which the curves were learnt.
    interval: Option<f64>,
    /// Fading sums of the text and the tokens in the prompts whose tokens were stated.
    stated_bytes: f64,
    stated_tokens: f64,
}

impl Knowledge {
    pub fn reads_prompts_elsewhere(&self) -> bool {
        self.is_elsewhere.holds() && self.is_elsewhere.count >= TELLING_PROMPTS as f64
    }

    /// Notes what a prompt cost the streams, and what they did during its `wait`. If it `was_kept_out` for lack of room or by a
    /// pause, that time is no part of the wait.
    ///
    /// If the streams kept their pace through a long wait, the prompt was read elsewhere, or else its steps were missed. So a
    /// cost that was seen counts for more than one that was not. A small or cached prompt looks alike wherever it is read, and
    /// counts for less.
    pub fn note_where_read(
        &mut self,
        prompt: Prompt,
        cost_ms: f64,
        wait: Totals,
        was_kept_out: bool,
        step_ms: f64,
    ) {
        let expected_steps = (prompt.tokens() - prompt.shared_tokens()) / TOKENS_PER_STEP;
        let passed_over = wait[Total::Decoding] - PLANNED_STEPS * step_ms;
        let kept_pace = wait[Total::Prefill] < SLOW * passed_over;
        // In a burst at a cold start, the steps that read prompts are taken for the usual pace.
        let is_telling = if kept_pace { self.curves.has_enough_rows() } else { !was_kept_out };
        if cost_ms > step_ms * (SLOW * expected_steps).max(1.0) {
            self.is_elsewhere.note_weighted(false, TELLING_PROMPTS as f64);
        } else if is_telling {
            self.is_elsewhere.note_weighted(kept_pace, expected_steps.min(1.0));
        }
    }

    /// The curves are those of a round, so they no longer hold once the engine has been given another stream interval.
    /// Returns whether it has.
    pub fn note_interval(&mut self, interval: f64) -> bool {
        let learnt_at = *self.interval.get_or_insert(interval);
        let has_changed = (interval / learnt_at).max(learnt_at / interval) > MAY_BE_INTERVAL;
        if has_changed {
            (self.curves, self.interval) = (Curves::default(), None);
        }
        has_changed
    }

    pub fn note_stated_tokens(&mut self, prompt: Prompt, tokens: u32) {
        // A chat template adds some tokens to any prompt, so a short one says little about its text.
        if prompt.size >= 512.0 && !prompt.has_more {
            self.stated_bytes = 0.998 * self.stated_bytes + prompt.size;
            self.stated_tokens = 0.998 * self.stated_tokens + f64::from(tokens);
        }
    }

    pub fn bytes_per_token(&self) -> f64 {
        let (bytes, tokens) = (self.stated_bytes, self.stated_tokens);
        if tokens > 0.0 { (bytes / tokens).clamp(0.5, 20.0) } else { BYTES_PER_TOKEN }
    }

    pub fn work_in(&self, timed: &TimedStep, prompt: Prompt) -> Work {
        work_of(&self.curves, prompt, timed.step.load.batch.sequences, timed.step_ms)
    }

    /// The longest that a prompt may take to reach the scheduler. Shorter ones that came after it can overtake it meanwhile.
    pub fn tokenizing_ms(&self, prompt: Prompt, step_ms: f64) -> f64 {
        TOKENIZING * work_of(&self.curves, prompt, 0.0, step_ms).miss.min(LONGEST_WAIT_MS)
    }

    /// As records state them: in the server's own tokens, and for one step.
    pub fn costs(&self, steps_per_round: f64, with_curves: bool) -> Option<EngineCosts> {
        let mut model = self.curves.model.clone().filter(|_| self.curves.has_enough_rows())?;
        let prefill_elsewhere = self.reads_prompts_elsewhere();
        if prefill_elsewhere {
            model.prefill = self.waits.model.as_ref().and_then(|it| it.prefill.clone());
        }
        let tokens = BYTES_PER_TOKEN / self.bytes_per_token();
        let mut model = model.scaled(1.0 / steps_per_round, 1.0, tokens);
        let speed = Some(to_the_microsecond(self.curves.speed()));
        let prefill_speed =
            (!prefill_elsewhere).then(|| to_the_microsecond(self.curves.prefill_speed()));
        let stated = EngineCosts { speed, prefill_speed, prefill_elsewhere, ..model.stated() };
        model.numbers().for_each(|number| *number = to_the_microsecond(*number));
        Some(EngineCosts { curves: with_curves.then(|| model.into()), ..stated })
    }
}

/// What a prompt should cost, beside so many `sequences` whose step takes `step_ms`.
pub fn work_of(curves: &Curves, prompt: Prompt, sequences: f64, step_ms: f64) -> Work {
    let (tokens, shared) = (prompt.tokens(), prompt.shared_tokens());
    let modelled = |cached| curves.model.as_ref()?.prompt_ms(tokens, cached, sequences);
    let cost = |cached| modelled(cached).unwrap_or(step_ms * (tokens - cached) / TOKENS_PER_STEP);
    let miss = cost(0.0).max(1e-3);
    let hit = cost(shared).clamp(1e-3, miss);
    // On a CPU, a prompt's token can cost as much as a step.
    let most = if prompt.has_more { 1e9 } else { (tokens + PAUSE_STEPS) * step_ms };
    match curves.knows_prefill() {
        false => Work { hit, miss, most },
        true if prompt.has_more || tokens > MOST_OVER_MODEL * curves.largest_prompt => {
            Work { hit, miss: most, most }
        }
        true => Work { hit, miss, most: MOST_OVER_MODEL * miss + PAUSE_STEPS * step_ms },
    }
}
