//! Decides when each token of a simulated generation is due, and whether it fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{Stream, stream};
use http::HeaderMap;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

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
pub struct Pace {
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
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("write a number from 0 to 1")
}

pub struct Engine {
    pace: Pace,
    /// Models whose delays are multiplied.
    factors: &'static [(&'static str, f64)],
    running: Gauge,
    requests: AtomicU64,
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
pub enum Step {
    /// An end-of-sequence token has no text.
    Token {
        position: u32,
        text: &'static str,
        is_last: bool,
    },
    Failed,
}

/// One request's fate.
#[derive(Clone, Copy)]
pub struct Plan {
    pub number: u64,
    pub tokens: u32,
    pub fault: Option<Fault>,
    /// Its last token is an end-of-sequence token.
    pub ends_on_eos: bool,
    pub calls_tool: bool,
    start: Instant,
    factor: f64,
}

impl Engine {
    pub fn new(pace: Pace, factors: &'static [(&'static str, f64)]) -> Self {
        Self { pace, factors, running: Gauge::default(), requests: AtomicU64::new(0) }
    }

    fn random(&self, number: u64, sequence: u32) -> StdRng {
        StdRng::seed_from_u64(self.pace.seed.rotate_left(48) ^ number ^ (u64::from(sequence) << 32))
    }

    pub fn plan(&self, headers: &HeaderMap, model: &str, wish: Wish) -> Plan {
        let number = self.requests.fetch_add(1, Relaxed);
        let mut random = self.random(number, u32::MAX);
        let roll = random.random::<f64>();
        let forced = headers.get(FORCE_HEADER).map(|value| value.as_bytes());
        let fault = match forced {
            Some(b"refuse") => Some(Fault::Refuse),
            Some(b"fail") => Some(Fault::Fail),
            Some(b"stall") => Some(Fault::Stall),
            _ if roll < self.pace.failure_rate / 2.0 => Some(Fault::Refuse),
            _ => (roll < self.pace.failure_rate).then_some(Fault::Fail),
        };
        let calls_tool = forced == Some(b"tool")
            || wish.tool == ToolWish::Always
            || (wish.tool == ToolWish::Maybe && random.random_bool(self.pace.tool_call_rate));
        let may_end = calls_tool || random.random_bool(self.pace.eos_rate);
        let ends_on_eos = forced == Some(b"eos") || (may_end && !wish.ignores_eos);
        let limit = wish.limit.unwrap_or(self.pace.tokens);
        let factor =
            self.factors.iter().find(|(name, _)| *name == model).map_or(1.0, |found| found.1);
        Plan {
            number,
            tokens: if ends_on_eos { limit - limit / 4 } else { limit },
            ends_on_eos,
            calls_tool,
            fault,
            start: Instant::now(),
            factor,
        }
    }

    /// Yields each token when it is due. The schedule is absolute, so a late timer does not add up.
    pub fn generate(
        self: &Arc<Self>,
        plan: Plan,
        sequence: u32,
    ) -> impl Stream<Item = Step> + Send + use<> {
        let state = (
            Arc::clone(self),
            self.random(plan.number, sequence),
            plan.start,
            self.running.enter(),
        );
        stream::unfold((0, state), move |(position, mut state)| async move {
            if position >= plan.tokens {
                return None;
            }
            let (engine, random, due, _) = &mut state;
            let fault = match plan.fault {
                Some(Fault::Refuse) => return Some((Step::Failed, (plan.tokens, state))),
                fault => fault.filter(|_| position == plan.tokens / 2),
            };
            *due += engine.delay(position, random).mul_f64(plan.factor);
            if fault == Some(Fault::Stall) {
                *due += engine.pace.stall.0;
            }
            tokio::time::sleep_until(*due).await;
            if fault == Some(Fault::Fail) {
                return Some((Step::Failed, (plan.tokens, state)));
            }
            let is_last = position + 1 == plan.tokens;
            let word = WORDS[(position as usize + sequence as usize) % WORDS.len()];
            let text = if is_last && plan.ends_on_eos { "" } else { word };
            Some((Step::Token { position, text, is_last }, (position + 1, state)))
        })
    }

    fn delay(&self, position: u32, random: &mut StdRng) -> Duration {
        let base = if position == 0 { self.pace.first_token } else { self.pace.token_gap };
        let crowding = 1.0 + self.pace.slowdown * self.running.get().saturating_sub(1) as f64;
        base.0.mul_f64(crowding * (1.0 + self.pace.jitter * random.random_range(-1.0..=1.0)))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    fn engine(slowdown: f64, failure_rate: f64) -> Arc<Engine> {
        let (first_token, token_gap, stall) =
            (Period::millis(200), Period::millis(20), Period::secs(1));
        let pace = Pace {
            first_token,
            token_gap,
            jitter: 0.0,
            slowdown,
            failure_rate,
            eos_rate: 0.0,
            tool_call_rate: 0.0,
            stall,
            tokens: 3,
            seed: 1,
        };
        Arc::new(Engine::new(pace, &[]))
    }

    #[tokio::test(start_paused = true)]
    async fn tokens_keep_the_pace_and_slow_down_in_company() {
        for (others, expected) in [(0, [200, 220, 240]), (2, [400, 440, 480])] {
            let engine = engine(0.5, 0.0);
            let plan = engine.plan(&HeaderMap::new(), "", Wish::default());
            let _others: Vec<_> = (0..others).map(|_| engine.running.enter()).collect();
            let times = engine.generate(plan, 0).map(|_| plan.start.elapsed().as_millis());
            assert_eq!(times.collect::<Vec<_>>().await, expected);
        }
    }

    #[test]
    fn about_the_set_share_of_requests_fails() {
        let engine = engine(0.0, 0.2);
        let failures = (0..2000)
            .filter(|_| engine.plan(&HeaderMap::new(), "", Wish::default()).fault.is_some());
        assert!((340..460).contains(&failures.count()));
    }
}
