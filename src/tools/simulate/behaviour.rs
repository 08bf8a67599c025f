//! The simulator's flags, and how long they make a step.

use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

use base::config::Period;
use record::{CostModel, Curve, PrefillCosts, from_millis, millis};
use tokenclock_core::scheduler::{Limits, Order, Step};

#[derive(Clone, Debug, clap::Args)]
pub struct Behaviour {
    /// Time to the first token
    #[arg(long, default_value = "200ms", value_name = "DURATION")]
    pub first_token: Period,
    /// Time between tokens
    #[arg(long, default_value = "25ms", value_name = "DURATION")]
    pub token_gap: Period,
    /// Each delay varies evenly by up to this fraction, either way
    #[arg(long, default_value_t = 0.0, value_parser = fraction, value_name = "FRACTION")]
    pub jitter: f64,
    /// Each other running generation lengthens every delay by this fraction
    #[arg(long, default_value_t = 0.0, value_parser = fraction, value_name = "FRACTION")]
    pub slowdown: f64,
    /// The share of requests that fail: half before any token, half in mid-stream
    #[arg(long, default_value_t = 0.0, value_parser = fraction, value_name = "FRACTION")]
    pub failure_rate: f64,
    /// The share of replies that end on an end-of-sequence token, at 3/4 of their limit
    #[arg(long, default_value_t = 0.0, value_parser = fraction, value_name = "FRACTION")]
    pub eos_rate: f64,
    /// The share of chat requests with `tools` that get a call, unless `tool_choice` decides
    #[arg(long, default_value_t = 0.0, value_parser = fraction, value_name = "FRACTION")]
    pub tool_call_rate: f64,
    /// How long a request with the header `x-simulate: stall` falls silent in mid-stream
    #[arg(long, default_value = "30s", value_name = "DURATION")]
    pub stall: Period,
    /// Tokens in a reply to a request that sets no limit
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..))]
    pub tokens: u32,
    /// Seeds the jitter, the failures and the endings
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub batching: Batching,
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("write a number from 0 to 1")
}

#[derive(Clone, Debug, clap::Args)]
pub struct Batching {
    /// Runs a batching engine with room for this many sequences. A step takes --token-gap
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub slots: Option<u32>,
    /// Prompt tokens a second. A word is a token
    #[arg(long, default_value_t = 10_000, requires = "slots", value_parser = clap::value_parser!(u32).range(1..), value_name = "RATE")]
    pub prefill_rate: u32,
    /// The most prompt tokens in one step
    #[arg(long, default_value_t = 2048, requires = "slots", value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub batch_tokens: u32,
    /// Tokens that the KV cache holds. When it is full, a request is preempted [default: no limit]
    #[arg(long, requires = "slots", value_name = "N")]
    pub kv_tokens: Option<u64>,
    /// Whose order of work to follow
    #[arg(long, default_value = "vllm", value_parser = crate::tools::flags::order(), requires = "slots")]
    pub order: Order,
    /// A step takes --token-gap longer for each so many tokens of context that it decodes
    #[arg(long, default_value_t = 120_000, requires = "slots", value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub context_tokens: u32,
    /// A prompt token costs double once so many come before it [default: never]
    #[arg(long, requires = "slots", value_parser = clap::value_parser!(u32).range(1..), value_name = "N")]
    pub attention_tokens: Option<u32>,
    /// Plans each step while the one before it runs, as vLLM and SGLang do
    #[arg(long, requires = "slots")]
    pub plan_ahead: bool,
    /// Keeps the prompts that it has read, for as long as the KV cache has room
    #[arg(long, requires = "slots")]
    pub prefix_cache: bool,
    /// Engines behind the one port. A request goes to the one that has fewest
    #[arg(long, default_value_t = 1, requires = "slots", value_parser = clap::value_parser!(u32).range(1..=64), value_name = "N")]
    pub ranks: u32,
    /// A step gives each sequence up to so many tokens more, as speculative decoding does
    #[arg(long, default_value_t = 0, requires = "slots", value_parser = clap::value_parser!(u32).range(..=64), value_name = "N")]
    pub speculate: u32,
    /// How often the engine stops altogether [default: never]
    #[arg(long, requires = "slots", value_name = "DURATION")]
    pub pause_every: Option<Period>,
    /// How long each such pause lasts
    #[arg(long, default_value = "500ms", requires = "pause_every", value_name = "DURATION")]
    pub pause: Period,
    /// Writes each step, pause and preemption there, as one JSON line
    #[arg(long, requires = "slots", value_name = "FILE")]
    pub truth: Option<std::path::PathBuf>,
}

impl Behaviour {
    /// Without --slots, each sequence has an engine to itself that reads any prompt in one step.
    pub fn limits(&self) -> Limits {
        let Batching { slots, batch_tokens, kv_tokens, order, plan_ahead, .. } = self.batching;
        let batch_tokens = if slots.is_some() { batch_tokens } else { u32::MAX };
        Limits {
            slots: slots.unwrap_or(1),
            batch_tokens,
            kv_tokens,
            order,
            plans_ahead: plan_ahead,
        }
    }

    /// `running` is how many sequences the whole server has.
    pub fn time_of(&self, step: &Step, running: usize, random: &mut StdRng) -> Duration {
        let batching = &self.batching;
        let mut varied = |base: Period, running: usize| {
            let crowding = 1.0 + self.slowdown * running.saturating_sub(1) as f64;
            base.0.mul_f64(crowding * (1.0 + self.jitter * random.random_range(-1.0..=1.0)))
        };
        if batching.slots.is_none() {
            return varied(
                if step.prefill.is_empty() { self.token_gap } else { self.first_token },
                running,
            );
        }
        let costs = self.costs();
        let ms = step.decode_ms(&costs) + step.prefill_ms(&costs);
        varied(self.token_gap, step.decoding as usize) + from_millis(ms - millis(self.token_gap.0))
    }

    /// What the flags for a batching engine come to.
    fn costs(&self) -> CostModel {
        let (batching, step_ms) = (&self.batching, millis(self.token_gap.0));
        let context_token_ms = step_ms / f64::from(batching.context_tokens);
        // A GPU spends about this many tokens of context on a sequence, whatever its own.
        let sequence_ms = 70.0 * context_token_ms;
        let prompt_token_ms = 1e3 / f64::from(batching.prefill_rate);
        let doubling = batching.attention_tokens.map_or(f64::INFINITY, f64::from);
        CostModel {
            decode: Curve::line([0.0, step_ms], sequence_ms),
            context_token_ns: 1e6 * context_token_ms,
            prefill: Some(PrefillCosts {
                tokens: Curve::line([0.0; 2], prompt_token_ms),
                attention_ns: 1e6 * prompt_token_ms / doubling,
                ..PrefillCosts::default()
            }),
            ..CostModel::default()
        }
    }

    /// As if these were on the command line.
    pub fn from_flags(flags: &str) -> Result<Self, clap::Error> {
        let command =
            <Self as clap::Args>::augment_args(clap::Command::new("simulate").no_binary_name(true));
        clap::FromArgMatches::from_arg_matches(
            &command.try_get_matches_from(flags.split_whitespace())?,
        )
    }
}
