//! What an engine's steps cost. [`CostModel`] is the one formula for that: the ledger fits it, and `report`,
//! `plan` and `simulate` evaluate it. These types are stored: add keys with defaults, and change none.

use serde::{Deserialize, Serialize};

/// The batch size at which `sequence_us` is read off the decode curve.
const STATED_SEQUENCES: f64 = 16.0;
/// `prompt_token_us` is the prefill curve's slope between a quarter of so many tokens and all of them. An engine whose
/// steps are smaller has it read at their size, since nothing is known beyond that.
const STATED_TOKENS: f64 = 2048.0;

/// Milliseconds against a size, as points joined by straight lines. The last line goes on for ever.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Curve(pub Vec<[f64; 2]>);

impl Curve {
    pub fn line([size, ms]: [f64; 2], slope: f64) -> Self {
        Self(vec![[size, ms], [size + 1.0, ms + slope]])
    }

    pub fn at(&self, size: f64) -> f64 {
        let after = self.0.partition_point(|[knot, _]| *knot < size);
        let first = after.min(self.0.len().saturating_sub(1)).saturating_sub(1);
        match self.0[first..] {
            [[from, low], [to, high], ..] if to > from => {
                low + (high - low) * (size - from) / (to - from)
            }
            [[_, ms], ..] => ms,
            [] => 0.0,
        }
    }
}

/// The sequences that a step decodes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch {
    pub sequences: f64,
    /// The sum of their lengths, in tokens.
    pub context: f64,
}

/// The pieces of prompts that a step reads.
#[derive(Clone, Copy, Debug, Default)]
pub struct PromptWork {
    pub tokens: f64,
    /// The tokens that come before the pieces in their prompts. The step reads them as it does a context.
    pub context: f64,
    /// Each token, times the number of those before it in its prompt.
    pub attention: f64,
    /// How many of the prompts end in this step.
    pub prompts: f64,
}

impl PromptWork {
    /// Adds `tokens` of a prompt that follow `earlier` ones.
    pub fn add(&mut self, tokens: f64, earlier: f64) {
        self.tokens += tokens;
        self.context += earlier;
        self.attention += tokens * (earlier + tokens / 2.0);
    }
}

/// > a step = decode(sequences) + context × c + the prefill of its prompts
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CostModel {
    /// A step without prompts or context, by its number of sequences.
    pub decode: Curve,
    pub context_token_ns: f64,
    /// The smallest and the largest batch that the fit has seen. Outside of them the curve is extended in a line.
    pub sequences_seen: [f64; 2],
    /// How many stretches of the engine's time the fit has been given. More make a better fit.
    pub rows: u64,
    /// `None` until enough prompts have been seen.
    pub prefill: Option<PrefillCosts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PrefillCosts {
    /// By the tokens in a step, of which each decoded sequence is one. Prompts cost the rise from the batch's own
    /// tokens to all of them. That matters for a mixture of experts, where a large batch has already loaded the
    /// experts that a prompt needs.
    pub tokens: Curve,
    /// For each step that reads prompts, as when it cannot use a CUDA graph.
    pub step_ms: f64,
    /// For each prompt.
    pub prompt_ms: f64,
    pub attention_ns: f64,
    /// The most prompt tokens that one step usually reads.
    pub step_tokens_seen: Option<f64>,
}

impl CostModel {
    pub fn decode_ms(&self, batch: Batch) -> f64 {
        self.decode.at(batch.sequences.max(1.0)) + batch.context * self.context_token_ns / 1e6
    }

    /// What prompts add to a step that also decodes so many `sequences`.
    pub fn prefill_ms(&self, work: PromptWork, sequences: f64) -> Option<f64> {
        let costs = self.prefill.as_ref()?;
        let ms = costs.tokens.at(sequences + work.tokens) - costs.tokens.at(sequences)
            + costs.step_ms
            + costs.prompt_ms * work.prompts
            + (work.attention * costs.attention_ns + work.context * self.context_token_ns) / 1e6;
        Some(if work.tokens > 0.0 { ms.max(0.0) } else { 0.0 })
    }

    /// What a whole prompt adds to the steps that read it, if its first `cached` tokens need no work.
    pub fn prompt_ms(&self, tokens: f64, cached: f64, sequences: f64) -> Option<f64> {
        let new = (tokens - cached).max(1.0);
        let most = self.prefill.as_ref()?.step_tokens_seen.unwrap_or(new);
        let steps = (new / most.max(1.0)).ceil();
        let mut mean_step = PromptWork { prompts: 1.0 / steps, ..PromptWork::default() };
        mean_step.add(new / steps, cached + (new - new / steps) / 2.0);
        Some(steps * self.prefill_ms(mean_step, sequences)?)
    }

    /// With each time multiplied by `decode` or by `prefill`, and each count of tokens by `tokens`.
    pub fn scaled(&self, decode: f64, prefill: f64, tokens: f64) -> Self {
        let curve = |curve: &Curve, size: f64, time: f64| {
            Curve(curve.0.iter().map(|[at, ms]| [at * size, ms * time]).collect())
        };
        Self {
            decode: curve(&self.decode, 1.0, decode),
            context_token_ns: self.context_token_ns * decode / tokens,
            sequences_seen: self.sequences_seen,
            rows: self.rows,
            prefill: self.prefill.as_ref().map(|it| PrefillCosts {
                tokens: curve(&it.tokens, tokens, prefill),
                step_ms: it.step_ms * prefill,
                prompt_ms: it.prompt_ms * prefill,
                attention_ns: it.attention_ns * prefill / (tokens * tokens),
                step_tokens_seen: it.step_tokens_seen.map(|seen| seen * tokens),
            }),
        }
    }

    /// Every number that it holds.
    pub fn numbers(&mut self) -> impl Iterator<Item = &mut f64> {
        let prefill = self.prefill.iter_mut().flat_map(|it| {
            let constants = [&mut it.step_ms, &mut it.prompt_ms, &mut it.attention_ns];
            it.tokens.0.iter_mut().flatten().chain(constants).chain(&mut it.step_tokens_seen)
        });
        let decode = self.decode.0.iter_mut().flatten().chain(&mut self.sequences_seen);
        decode.chain([&mut self.context_token_ns]).chain(prefill)
    }

    /// The curves at fixed points, so that the figures do not move with the load.
    pub fn stated(&self) -> EngineCosts {
        let short = |value: f64| (value * 1e3).round() / 1e3 + 0.0;
        let alone = self.decode.at(1.0);
        let prefill = self.prefill.as_ref();
        let seen = prefill.and_then(|it| it.step_tokens_seen).unwrap_or(STATED_TOKENS);
        let many = seen.clamp(1.0, STATED_TOKENS);
        let few = many / 4.0;
        let each_sequence = (self.decode.at(STATED_SEQUENCES) - alone) / (STATED_SEQUENCES - 1.0);
        let slope = |it: &PrefillCosts| (it.tokens.at(many) - it.tokens.at(few)) / (many - few);
        EngineCosts {
            step_ms: short(alone),
            context_token_ns: short(self.context_token_ns),
            sequence_us: short(each_sequence * 1e3),
            prompt_token_us: prefill.map(|it| short(slope(it) * 1e3)),
            attention_ns: prefill.map(|it| short(it.attention_ns)),
            prompt_step_ms: prefill
                .map(|it| short(it.step_ms + it.prompt_ms + it.tokens.at(many) - many * slope(it))),
            ..EngineCosts::default()
        }
    }
}

/// What an engine's steps cost, in a few figures that do not move with its load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineCosts {
    /// A step for one sequence with no context.
    pub step_ms: f64,
    pub context_token_ns: f64,
    /// For each further sequence in a step.
    pub sequence_us: f64,
    /// This and the next two are `None` until enough prompts have been seen.
    pub prompt_token_us: Option<f64>,
    /// For each prompt token and each token before it.
    pub attention_ns: Option<f64>,
    /// What a step with prompts adds to those two. It is negative where some work hides in the fixed cost.
    pub prompt_step_ms: Option<f64>,
    /// The time that a step takes, over what it took when tokenclock first saw the engine. The costs include it.
    pub speed: Option<f64>,
    /// The same for a prompt. A throttled GPU slows prefill, which is bound by arithmetic, far more than decoding.
    pub prefill_speed: Option<f64>,
    /// Prompts are read on other GPUs. The costs of prompts are then those GPUs', and add nothing to a step.
    pub prefill_elsewhere: bool,
    /// The whole model. It is large, so only a few records carry it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub curves: Option<Box<CostModel>>,
}

impl EngineCosts {
    /// Its curves, or else straight lines through its figures.
    pub fn model(&self) -> CostModel {
        let lines = || CostModel {
            decode: Curve::line([1.0, self.step_ms], self.sequence_us / 1e3),
            context_token_ns: self.context_token_ns,
            sequences_seen: [1.0; 2],
            rows: 0,
            prefill: self.prompt_token_us.map(|micros| PrefillCosts {
                tokens: Curve::line([0.0; 2], micros / 1e3),
                step_ms: self.prompt_step_ms.unwrap_or(0.0),
                attention_ns: self.attention_ns.unwrap_or(0.0),
                ..PrefillCosts::default()
            }),
        };
        self.curves.as_deref().cloned().unwrap_or_else(lines)
    }
}
