//! An engine as `plan` knows it: its costs and its settings. Times are milliseconds.

use super::outcomes::Outcomes;
use super::run::Run;
use super::segment::{Request, Segment};
use super::users::Load;
use record::{Batch, CostModel};
use tokenclock_core::scheduler::{Limits, Order, Step};

#[derive(Clone)]
pub struct SimulatedEngine {
    pub costs: CostModel,
    /// One other GPU reads all prompts, in order.
    pub prefill_elsewhere: bool,
    /// That GPU's costs were fitted to whole waits for a first token. So much of each wait was the decoding engine's steps.
    pub handover_ms: f64,
    pub limits: Limits,
    /// The limits under which the costs were fitted. No stream gets a chunk while SGLang reads prompts, so its log saw several
    /// such steps in a row as one. Its prefill curve therefore includes the fixed cost of all of them but the first.
    pub logged: Limits,
    /// Above one with speculative decoding, and with a stream interval.
    pub tokens_per_step: f64,
    pub steps_per_chunk: f64,
    /// What a first token takes outside the steps.
    pub frontend_ms: f64,
    /// What each token of a prompt takes before it reaches the scheduler.
    pub tokenizing_ms: f64,
}

impl SimulatedEngine {
    pub fn new(costs: CostModel, prefill_elsewhere: bool, limits: Limits) -> Self {
        let (tokens_per_step, steps_per_chunk, frontend_ms, tokenizing_ms) = (1.0, 1.0, 0.0, 0.0);
        Self {
            costs,
            prefill_elsewhere,
            handover_ms: 0.0,
            limits,
            logged: limits,
            tokens_per_step,
            steps_per_chunk,
            frontend_ms,
            tokenizing_ms,
        }
    }

    /// As the engine of the log, whose costs were fitted under these limits.
    pub fn as_logged(&self) -> Self {
        Self { logged: self.limits, ..self.clone() }
    }

    pub fn run(&self, segments: &[Segment], load: Load) -> Outcomes {
        let mut outcomes = Outcomes::default();
        let chains = segments.iter().map(|segment| segment.chains.len()).sum();
        for segment in segments {
            Run::new(self, segment, load.on(segment, chains), &mut outcomes).finish();
        }
        outcomes
    }

    pub fn tokenizing(&self, request: &Request) -> f64 {
        self.tokenizing_ms * request.tokens() as f64
    }

    pub fn prefill_elsewhere_ms(&self, request: &Request) -> f64 {
        let wait = self.costs.prompt_ms(request.tokens() as f64, request.cached_tokens as f64, 0.0);
        (wait.unwrap_or(0.0) - self.handover_ms).max(0.0)
    }

    /// What its prompts add to a step. `tokens_in_a_row` counts those that have been read since any stream had output.
    pub fn prefill_ms(&self, step: &Step, tokens_in_a_row: &mut f64) -> f64 {
        let SimulatedEngine { costs, limits, logged, steps_per_chunk, .. } = self;
        let work = step.prompt_work();
        // The curve has seen single steps up to the log's budget, so a smaller budget takes it as it is.
        let spans_steps =
            logged.order == Order::Sglang && logged.batch_tokens <= limits.batch_tokens;
        if !spans_steps || step.decoding > 0 || work.tokens == 0.0 {
            *tokens_in_a_row = 0.0;
            return step.prefill_ms(costs);
        }
        let budget = f64::from(logged.batch_tokens);
        let (before, after) = (*tokens_in_a_row, *tokens_in_a_row + work.tokens);
        *tokens_in_a_row = if step.output.is_empty() { after } else { 0.0 };
        // This step goes on along the curve from `before`, less the fixed costs that the curve includes. A larger budget
        // saves steps, but loses the tokens that were almost free in each, so only half of the saved steps are taken off.
        let logged_steps = (after / budget).ceil() - (before / budget).ceil().max(1.0);
        let fixed_ms = costs.decode_ms(Batch { sequences: 1.0, context: work.context })
            + costs.prefill.as_ref().map_or(0.0, |it| it.step_ms);
        let mut included_ms = logged_steps.midpoint(f64::from(before > 0.0)) * fixed_ms;
        let mut streams = 0.0;
        // A stream interval hides the first of those steps too. The curve is then all that prompts added to the streams' steps.
        if *steps_per_chunk > 1.0 {
            included_ms += if before == 0.0 { step.decode_ms(costs) } else { 0.0 };
            streams = (step.running - step.prefill.len()) as f64;
        }
        (costs.prefill_ms(work, streams + before).unwrap_or(0.0) - included_ms).max(0.0)
    }
}
