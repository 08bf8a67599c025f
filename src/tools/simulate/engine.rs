//! Decides when each token of a simulated generation is due, and whether it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{Stream, stream};
use http::HeaderMap;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::batch::{Batch, Sequence};
use super::scheduler::Batching;
use crate::base::gauge::Gauge;
use crate::config::Period;

/// A request with this header gets what it names: the fault `refuse`, `fail` or `stall`, or the
/// ending `eos` or `tool`.
pub const FORCE_HEADER: &str = "x-simulate";

const WORDS: [&str; 12] = [
    " the", " river", " keeps", " its", " own", " time", " and", " rain", " counts", " every",
    " small", " stone",
];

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

pub struct Engine {
    behaviour: Behaviour,
    running: Gauge,
    requests: AtomicU64,
    batch: Option<mpsc::UnboundedSender<Sequence>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Refuse,
    Fail,
    Stall,
}

/// What a request allows its reply to be.
#[derive(Clone, Copy, Default)]
pub struct Wish {
    pub prompt_tokens: u64,
    pub limit: Option<u32>,
    pub ignores_eos: bool,
    pub tool: ToolWish,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ToolWish {
    #[default]
    Never,
    Maybe,
    Always,
}

#[derive(Clone, Copy)]
pub enum Emitted {
    /// An end-of-sequence token has no text.
    Token {
        position: u32,
        text: &'static str,
        is_last: bool,
    },
    Failed,
}

/// One request's fate.
#[derive(Clone)]
pub struct Plan {
    id: Arc<str>,
    prompt_tokens: u64,
    pub number: u64,
    pub tokens: u32,
    pub fault: Option<Fault>,
    /// Its last token is an end-of-sequence token.
    pub ends_on_eos: bool,
    pub calls_tool: bool,
    start: Instant,
}

impl Engine {
    /// Call inside the runtime that is to run it.
    pub fn new(behaviour: Behaviour) -> anyhow::Result<Self> {
        let mut batch = None;
        if behaviour.batching.slots.is_some() {
            let (sender, sequences) = mpsc::unbounded_channel();
            let (own, mut random) = (behaviour.clone(), StdRng::seed_from_u64(behaviour.seed));
            let bare_step = move |decoding| own.varied(own.token_gap, decoding, &mut random);
            tokio::spawn(Batch::new(&behaviour.batching)?.run(sequences, bare_step));
            batch = Some(sender);
        }
        Ok(Self { behaviour, running: Gauge::default(), requests: AtomicU64::new(0), batch })
    }

    fn random(&self, number: u64, sequence: u32) -> StdRng {
        StdRng::seed_from_u64(
            self.behaviour.seed.rotate_left(48) ^ number ^ (u64::from(sequence) << 32),
        )
    }

    pub fn plan(&self, headers: &HeaderMap, wish: Wish) -> Plan {
        let number = self.requests.fetch_add(1, Relaxed);
        let mut random = self.random(number, u32::MAX);
        let roll = random.random::<f64>();
        let forced = headers.get(FORCE_HEADER).map(|value| value.as_bytes());
        let fault = match forced {
            Some(b"refuse") => Some(Fault::Refuse),
            Some(b"fail") => Some(Fault::Fail),
            Some(b"stall") => Some(Fault::Stall),
            _ if roll < self.behaviour.failure_rate / 2.0 => Some(Fault::Refuse),
            _ => (roll < self.behaviour.failure_rate).then_some(Fault::Fail),
        };
        let calls_tool = forced == Some(b"tool")
            || wish.tool == ToolWish::Always
            || (wish.tool == ToolWish::Maybe && random.random_bool(self.behaviour.tool_call_rate));
        let may_end = calls_tool || random.random_bool(self.behaviour.eos_rate);
        let ends_on_eos = forced == Some(b"eos") || (may_end && !wish.ignores_eos);
        let limit = wish.limit.unwrap_or(self.behaviour.tokens);
        let id = headers.get("x-request-id").and_then(|id| id.to_str().ok());
        Plan {
            id: id.map_or_else(|| format!("sim-{number}").into(), Arc::from),
            prompt_tokens: wish.prompt_tokens,
            number,
            tokens: if ends_on_eos { limit - limit / 4 } else { limit },
            ends_on_eos,
            calls_tool,
            fault,
            start: Instant::now(),
        }
    }

    /// Yields each token when it is due. The schedule is absolute, so a late timer does not add up.
    pub fn generate(
        self: &Arc<Self>,
        plan: &Plan,
        sequence: u32,
    ) -> impl Stream<Item = Emitted> + Send + use<> {
        let Plan { tokens, fault, ends_on_eos, .. } = *plan;
        let made = self.batch.as_ref().filter(|_| fault != Some(Fault::Refuse)).map(|batch| {
            let (made, progress) = watch::channel(0);
            _ = batch.send(Sequence {
                id: plan.id.to_string(),
                prompt_tokens: plan.prompt_tokens,
                tokens,
                made,
            });
            progress
        });
        let state = (
            Arc::clone(self),
            self.random(plan.number, sequence),
            plan.start,
            self.running.enter(),
            made,
        );
        stream::unfold((0, state), move |(position, mut state)| async move {
            if position >= tokens {
                return None;
            }
            let (engine, random, due, _, made) = &mut state;
            let fault = match fault {
                Some(Fault::Refuse) => return Some((Emitted::Failed, (tokens, state))),
                fault => fault.filter(|_| position == tokens / 2),
            };
            match made {
                Some(made) => _ = made.wait_for(|made| *made > position).await.map(drop),
                None => *due += engine.delay(position, random),
            }
            if fault == Some(Fault::Stall) {
                *due =
                    if made.is_some() { Instant::now() } else { *due } + engine.behaviour.stall.0;
            }
            if made.is_none() || *due > Instant::now() {
                tokio::time::sleep_until(*due).await;
            }
            if fault == Some(Fault::Fail) {
                return Some((Emitted::Failed, (tokens, state)));
            }
            let is_last = position + 1 == tokens;
            let word = WORDS[(position as usize + sequence as usize) % WORDS.len()];
            let text = if is_last && ends_on_eos { "" } else { word };
            Some((Emitted::Token { position, text, is_last }, (position + 1, state)))
        })
    }

    fn delay(&self, position: u32, random: &mut StdRng) -> Duration {
        let base =
            if position == 0 { self.behaviour.first_token } else { self.behaviour.token_gap };
        self.behaviour.varied(base, self.running.get(), random)
    }
}

impl Behaviour {
    fn varied(&self, base: Period, running: usize, random: &mut StdRng) -> Duration {
        let crowding = 1.0 + self.slowdown * running.saturating_sub(1) as f64;
        base.0.mul_f64(crowding * (1.0 + self.jitter * random.random_range(-1.0..=1.0)))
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

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    fn engine(slowdown: f64, failure_rate: f64) -> Arc<Engine> {
        let flags = format!(
            "--token-gap 20ms --slowdown {slowdown} --failure-rate {failure_rate} --tokens 3 --seed 1"
        );
        Arc::new(Engine::new(Behaviour::from_flags(&flags).unwrap()).unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn tokens_keep_the_pace_and_slow_down_in_company() {
        for (others, expected) in [(0, [200, 220, 240]), (2, [400, 440, 480])] {
            let engine = engine(0.5, 0.0);
            let plan = engine.plan(&HeaderMap::new(), Wish::default());
            let _others: Vec<_> = (0..others).map(|_| engine.running.enter()).collect();
            let times = engine.generate(&plan, 0).map(|_| plan.start.elapsed().as_millis());
            assert_eq!(times.collect::<Vec<_>>().await, expected);
        }
    }

    #[test]
    fn about_the_set_share_of_requests_fails() {
        let engine = engine(0.0, 0.2);
        let failures =
            (0..2000).filter(|_| engine.plan(&HeaderMap::new(), Wish::default()).fault.is_some());
        assert!((340..460).contains(&failures.count()));
    }
}
