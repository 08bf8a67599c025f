//! What one engine's rounds cost, fitted on its latest minute.
//!
//! > a round = fixed + context × c + further sequences × s, and with prompts:
//! > + max(0, new text × p + new text × the text before it × a ± a constant for each step)

use super::events::{BYTES_PER_TOKEN, Prompt};
use super::fit::{Row, dot};
use super::line::Line;
use crate::record::EngineCosts;

/// So many rounds make a row, so that the jitter of their ends cancels.
const ROUNDS_PER_ROW: f64 = 8.0;
/// Fewer rows of prefill than this are not fitted.
const LEAST_PREFILLS: usize = 3;
/// A cost is published once its standard error is below this share of it, or twice that on a noisy engine.
const PINNED: f64 = 0.04;
/// With less text than this before each byte, attention costs next to nothing.
const LEAST_ATTENDED_BYTES: f64 = 1000.0;
/// On a GPU, about so many bytes of a prompt take as long as a step. It only ranks prompts, until theirs is known.
const BYTES_PER_STEP: f64 = 1000.0;

/// What a round decodes.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub sequences: f64,
    pub context: f64,
}

impl Batch {
    fn terms(self) -> [f64; 3] {
        [1.0, self.context, (self.sequences - 1.0).max(0.0)]
    }
}

/// What a prompt's prefill should add to the rounds, and the most that it could.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub expected: f64,
    pub most: f64,
}

pub struct Costs {
    decode: Line<3>,
    /// The terms are new text, that times the text before it, and the steps with either sign.
    prefill: Line<4>,
    /// The sums of the row that is being gathered.
    gathered: ([f64; 3], f64),
    /// What the latest rounds took, over what the model says.
    drift: f64,
    /// The most text that a step has been seen to take, and the most in any row.
    step_bytes: f64,
    pub bytes_per_token: f64,
    /// The sums of text and of tokens in prompts whose tokens were stated.
    stated: [f64; 2],
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            decode: Line::default(),
            prefill: Line::default(),
            gathered: Default::default(),
            drift: 1.0,
            step_bytes: 0.0,
            bytes_per_token: BYTES_PER_TOKEN,
            stated: [0.0; 2],
        }
    }
}

impl Costs {
    fn modelled(&self, batch: Batch) -> Option<f64> {
        self.decode.factors.map(|factors| dot(&factors, &batch.terms())).filter(|ms| *ms > 0.0)
    }

    /// What a round without prompts takes just now.
    pub fn round(&self, batch: Batch) -> Option<f64> {
        Some(self.modelled(batch)? * self.drift)
    }

    /// Rounds have begun to take this long.
    pub fn jump_to(&mut self, batch: Batch, ms: f64) {
        self.drift = self.modelled(batch).map_or(1.0, |modelled| ms / modelled);
    }

    /// For a round of `ms`: what one sequence would take alone with no context, and what each byte of context
    /// and each further sequence adds.
    pub fn split(&self, batch: Batch, ms: f64) -> [f64; 3] {
        let Some((factors, modelled)) = self.decode.factors.zip(self.modelled(batch)) else {
            return [ms, 0.0, 0.0];
        };
        // If a batch beyond any that was seen is slower than modelled, its size is the reason.
        let further = batch.terms()[2];
        if further > self.decode.seen[2] * 1.1 + 0.5 && ms > 1.2 * modelled {
            return [factors[0], factors[1], factors[2] + (ms - modelled) / further];
        }
        factors.map(|factor| factor * ms / modelled)
    }

    /// A round in which no prompt was worked on.
    pub fn learn_round(&mut self, at: f64, batch: Batch, ms: f64) {
        if let Some(modelled) = self.modelled(batch) {
            self.drift +=
                0.03 * ((ms / modelled).clamp(self.drift * 0.5, self.drift * 1.5) - self.drift);
        }
        let (terms, sum) = &mut self.gathered;
        terms.iter_mut().zip(batch.terms()).for_each(|(sum, term)| *sum += term);
        *sum += ms;
        if terms[0] >= ROUNDS_PER_ROW {
            let (terms, sum) = std::mem::take(&mut self.gathered);
            let before = self.round(batch);
            let row = Row {
                at,
                terms: terms.map(|term| term / ROUNDS_PER_ROW),
                observed: sum / ROUNDS_PER_ROW,
            };
            self.decode.add(row, 0.0, |factors, errors| errors[0] < PINNED * factors[0]);
            self.decode.follow_speed();
            self.jump_to(batch, before.unwrap_or(row.observed));
        }
    }

    /// Prompts that took these `steps`, and added `ms` to them.
    pub fn learn_prefill(&mut self, at: f64, prompts: &[Prompt], steps: f64, ms: f64, round: f64) {
        let sum = |term: usize| prompts.iter().map(|prompt| prompt_terms(*prompt)[term]).sum();
        let [new, area]: [f64; 2] = [sum(0), sum(1)];
        // Among short prompts alone, the two terms could never be told apart.
        let area = if area < LEAST_ATTENDED_BYTES * new { 0.0 } else { area };
        let terms = [new, area, steps, -steps];
        self.step_bytes = self.step_bytes.max(terms[0] / steps);
        // Work that hides in the fixed cost lies off the line, once there is one.
        let is_hidden =
            |factors: [f64; 4]| dot(&factors, &terms) < 0.25 * round && ms < 0.5 * round;
        if !(self.prefill.is_pinned && self.prefill.factors.is_some_and(is_hidden)) {
            let is_sure =
                |factors: &[f64; 4], errors: &[f64; 4]| errors[0] < 2.5 * PINNED * factors[0];
            self.prefill.add(Row { at, terms, observed: ms }, 2.0 * round, is_sure);
        }
    }

    pub fn learn_tokens(&mut self, bytes: f64, tokens: f64) {
        // A chat template adds some tokens to any prompt, so a short one says little.
        if bytes >= 512.0 && tokens > 0.0 {
            self.stated = [self.stated[0] * 0.998 + bytes, self.stated[1] * 0.998 + tokens];
            self.bytes_per_token = (self.stated[0] / self.stated[1]).clamp(0.5, 20.0);
        }
    }

    /// Whether a prompt that has a step to itself may need another.
    pub fn may_fill_a_step(&self, prompt: Prompt) -> bool {
        prompt.has_more || prompt.size > 0.4 * self.step_bytes
    }

    pub fn knows_prefill(&self) -> bool {
        self.prefill.is_pinned
    }

    /// `round` is what a round without prompts takes.
    pub fn work(&self, prompt: Prompt, round: f64) -> Work {
        let cost = |prompt: Prompt| {
            let [new, area] = prompt_terms(prompt);
            match self.prefill.factors.filter(|factors| {
                self.prefill.rows.len() >= LEAST_PREFILLS && factors[0] + factors[1] > 0.0
            }) {
                Some(factors) => {
                    let steps = (new / self.step_bytes.max(1.0)).ceil().max(1.0);
                    dot(&factors, &[new, area, steps, -steps]).max(0.2 * factors[0] * new)
                }
                None => round * new / BYTES_PER_STEP,
            }
        };
        // What the prompts so far have cost may all have hidden in a round. Until there is a fit they say nothing of a
        // far larger one, and a token of that may cost half a round.
        let is_like_those = self.prefill.is_pinned || prompt.size <= 4.0 * self.prefill.seen[0];
        let largest = if is_like_those { self.prefill.seen[0] } else { 0.0 };
        let unseen = round * (1.0 + prompt.size / largest.max(2.0 * BYTES_PER_TOKEN));
        let mut uncached = cost(Prompt { shared: 0.0, ..prompt });
        if self.prefill.rows.len() < LEAST_PREFILLS {
            let at_its_rate = |row: &Row<4>| row.observed * prompt.size / row.terms[0].max(1.0);
            uncached = self.prefill.rows.iter().map(at_its_rate).fold(uncached, f64::max);
        }
        let most = 2.5 * uncached + unseen;
        Work { expected: cost(prompt), most: if prompt.has_more { 1e6 } else { most } }
    }

    /// `steps` is how many of them make a round.
    pub fn published(&self, steps: f64) -> Option<EngineCosts> {
        let [fixed, context, sequence] = self.decode.factors.filter(|_| self.decode.is_pinned)?;
        let prefill = self.prefill.factors.filter(|_| self.prefill.is_pinned);
        let token = self.bytes_per_token;
        let short = |value: f64| (value * 1e3).round() / 1e3 + 0.0;
        Some(EngineCosts {
            step_ms: short(fixed / steps),
            context_token_ns: short(context / steps * token * 1e6),
            sequence_us: short(sequence / steps * 1e3),
            prompt_token_us: prefill.map(|it| short(it[0] * token * 1e3)),
            attention_ns: prefill.map(|it| short(it[1] * token * token * 1e6)),
            prompt_step_ms: prefill.map(|it| short(it[2] - it[3])),
        })
    }
}

fn prompt_terms(Prompt { size, shared, .. }: Prompt) -> [f64; 2] {
    [size - shared, (size - shared) * (size + shared) / 2.0]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::fit::median;

    /// The costs after half a minute of `least` to seven more streams, and then four seconds of `more` further ones,
    /// in which a round takes what `slow` makes of its usual time.
    fn costs_after([least, more]: [f64; 2], slow: impl Fn(f64, Batch) -> f64) -> EngineCosts {
        let mut costs = Costs::default();
        let mut now = 0.0;
        for round in 0..2200u32 {
            let is_later = round >= 2000;
            let sequences = least + f64::from(round / 24 % 8) + if is_later { more } else { 0.0 };
            let batch =
                Batch { sequences, context: sequences * f64::from(4000 + round / 40 % 7 * 900) };
            let usual = (13.0 + batch.context * 25e-6) * (0.98 + f64::from(round * 7 % 5) * 0.01);
            let ms = if is_later { slow(usual, batch) } else { usual };
            now += ms;
            costs.learn_round(now, batch, ms);
        }
        costs.published(1.0).unwrap()
    }

    #[test]
    fn a_change_of_speed_is_followed_within_seconds_and_is_no_cost_of_the_batch() {
        let before = costs_after([2.0, 0.0], |usual, _| usual);
        for factor in [1.4, 1.15, 0.7] {
            let after = costs_after([2.0, 0.0], |usual, _| usual * factor);
            assert!(
                (after.step_ms / before.step_ms / factor - 1.0).abs() < 0.02,
                "{factor}: {after:?}"
            );
            let context = after.context_token_ns / before.context_token_ns;
            assert!(
                (context / factor - 1.0).abs() < 0.1 && after.sequence_us < 20.0,
                "{factor}: {after:?}"
            );
        }
    }

    #[test]
    fn a_batch_that_is_slow_for_its_size_is_no_change_of_speed() {
        let after = costs_after([2.0, 30.0], |usual, batch| usual + 0.3 * batch.sequences);
        assert!(after.step_ms < 13.3, "{after:?}");
        let past_a_threshold = costs_after([57.0, 9.0], |usual, _| 1.2 * usual);
        assert!(past_a_threshold.step_ms < 13.3, "{past_a_threshold:?}");
    }

    /// As on a CPU: few slow rounds, and a speed that wanders.
    #[test]
    fn a_noisy_engine_keeps_the_cost_of_its_batch_and_shows_that_of_short_prompts() {
        use rand::{RngExt, SeedableRng};
        let mut growths = Vec::new();
        for seed in 0..8 {
            let mut random = rand::rngs::StdRng::seed_from_u64(seed);
            let mut costs = Costs::default();
            let mut now = 0.0;
            let mut speed = 1.0;
            let mut sequences = 1.0;
            let mut each_context = 0.0;
            let mut at_six = Vec::new();
            for round in 0..3000 {
                if round % 20 == 0 {
                    each_context = random.random_range(200.0..1500.0);
                    speed = 1.0 + 0.6 * (speed - 1.0) + random.random_range(-0.15..0.15);
                    sequences =
                        f64::clamp(sequences + f64::from(random.random_range(-1..=1)), 1.0, 6.0);
                    let prompt =
                        Prompt { size: random.random_range(100.0..1500.0), ..Prompt::default() };
                    costs.learn_prefill(now, &[prompt], 1.0, 0.7 * prompt.size * speed, 80.0);
                }
                let batch = Batch { sequences, context: sequences * each_context };
                let ms = (60.0 + 10.0 * sequences) * speed;
                now += ms;
                costs.learn_round(now, batch, ms);
                let found = costs.published(1.0).filter(|_| round > 1000);
                at_six.extend(
                    found.map(|it| it.decode_step_ms(6.0, 1200.0) / it.decode_step_ms(1.0, 200.0)),
                );
            }
            growths.push(median(at_six).unwrap());
            let each_byte =
                costs.published(1.0).unwrap().prompt_token_us.unwrap() / 1e3 / BYTES_PER_TOKEN;
            assert!((0.55..0.85).contains(&each_byte), "{seed}: {each_byte}");
        }
        // A step of six truly takes 120 ms, and one alone 70. No run may lose that cost, and the usual one finds it.
        assert!(growths.iter().all(|growth| *growth > 1.4), "{growths:?}");
        assert!((median(growths.clone()).unwrap() * 70.0 / 120.0 - 1.0).abs() < 0.1, "{growths:?}");
    }
}
