//! Decides when each token of a simulated generation is due, and whether it fails.

use std::io::LineWriter;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{Stream, stream};
use http::HeaderMap;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::batch::{Batch, Submission};
use super::behaviour::Behaviour;
use crate::tools::output::{Kind, Output};
use base::gauge::Gauge;
use tokenclock_core::scheduler::Block;

/// A request with this header gets what it names: the fault `refuse`, `fail` or `stall`, or the
/// ending `eos` or `tool`.
pub const FORCE_HEADER: &str = "x-simulate";

const WORDS: [&str; 12] = [
    " the", " river", " keeps", " its", " own", " time", " and", " rain", " counts", " every",
    " small", " stone",
];

pub struct Engine {
    behaviour: Arc<Behaviour>,
    running: Arc<Gauge>,
    requests: AtomicU64,
    /// Each with a count of its sequences. There are none without --slots.
    ranks: Vec<(mpsc::UnboundedSender<Submission>, Gauge)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Refuse,
    Fail,
    Stall,
}

/// What a request allows its reply to be.
#[derive(Default)]
pub struct Wish {
    pub prompt_tokens: u64,
    pub blocks: Vec<Block>,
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
pub struct Plan {
    id: Arc<str>,
    prompt_tokens: u64,
    blocks: Vec<Block>,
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
        let output = |path| Output::new(path, Kind::SimulatorTruth, []);
        let truth = behaviour.batching.truth.as_deref().map(output).transpose()?;
        let truth = truth.map(|output| Arc::new(LineWriter::new(output).into()));
        let ranks = behaviour.batching.slots.map_or(0, |_| behaviour.batching.ranks);
        let behaviour = Arc::new(behaviour);
        let running = Arc::default();
        let requests = AtomicU64::new(0);
        let mut engine = Self { behaviour, running, requests, ranks: Vec::new() };
        for rank in 0..ranks {
            let batch = Batch {
                rank: rank as usize,
                truth: truth.clone(),
                ..engine.batch(engine.random(u64::MAX, rank))
            };
            engine.ranks.push((start(batch), Gauge::default()));
        }
        Ok(engine)
    }

    fn batch(&self, random: StdRng) -> Batch {
        let (behaviour, running) = (Arc::clone(&self.behaviour), Arc::clone(&self.running));
        Batch { behaviour, running, random, rank: 0, truth: None }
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
            blocks: if self.behaviour.batching.prefix_cache { wish.blocks } else { Vec::new() },
            number,
            tokens: if ends_on_eos { limit - limit / 4 } else { limit },
            ends_on_eos,
            calls_tool,
            fault,
            start: Instant::now(),
        }
    }

    /// Yields each token when it is due.
    pub fn generate(
        &self,
        plan: &Plan,
        sequence: u32,
    ) -> impl Stream<Item = Emitted> + Send + use<> {
        let Plan { tokens, fault, ends_on_eos, prompt_tokens, .. } = *plan;
        let (made, steps) = mpsc::unbounded_channel();
        let rank = self.ranks.iter().min_by_key(|(_, sequences)| sequences.get());
        let counted = (self.running.enter(), rank.map(|(_, sequences)| sequences.enter()));
        if fault != Some(Fault::Refuse) {
            let own = || start(self.batch(self.random(plan.number, sequence)));
            let id = Arc::clone(&plan.id);
            let blocks = plan.blocks.clone();
            let submission =
                Submission { id, prompt_tokens, blocks, tokens, arrived: plan.start, made };
            _ = rank.map_or_else(own, |(submissions, _)| submissions.clone()).send(submission);
        }
        let stall =
            if fault == Some(Fault::Stall) { self.behaviour.stall.0 } else { Duration::ZERO };
        stream::unfold(
            (0, (plan.start, 0), (steps, counted)),
            move |(position, mut latest, mut state)| async move {
                if position >= tokens {
                    return None;
                }
                let is_past_half = position >= tokens / 2;
                if position >= latest.1 {
                    let Some(step) = state.0.recv().await else {
                        return Some((Emitted::Failed, (tokens, latest, state)));
                    };
                    latest = step;
                }
                if is_past_half && fault == Some(Fault::Fail) {
                    return Some((Emitted::Failed, (tokens, latest, state)));
                }
                if is_past_half && !stall.is_zero() {
                    tokio::time::sleep_until(latest.0 + stall).await;
                }
                let is_last = position + 1 == tokens;
                let word = WORDS[(position as usize + sequence as usize) % WORDS.len()];
                let text = if is_last && ends_on_eos { "" } else { word };
                Some((Emitted::Token { position, text, is_last }, (position + 1, latest, state)))
            },
        )
    }
}

fn start(batch: Batch) -> mpsc::UnboundedSender<Submission> {
    let (submissions, arrivals) = mpsc::unbounded_channel();
    tokio::spawn(batch.run(arrivals));
    submissions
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
