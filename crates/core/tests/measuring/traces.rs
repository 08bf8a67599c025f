//! Runs of an engine with the truth about each of its steps, in the format of `tests/peers/paced/load`.

use std::collections::BTreeMap;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use record::{Batch, CostModel};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::playing::Exchange;
use crate::rig::{DONE, content, delta, usage};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Trace {
    pub engine: Engine,
    pub requests: Vec<Request>,
    pub steps: Vec<Step>,
    pub pauses: Vec<Pause>,
}

/// The engine's loop was made to sleep.
#[derive(Deserialize)]
pub struct Pause {
    pub from_ms: f64,
    pub to_ms: f64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Engine {
    /// It multiplies all times.
    pub pace: f64,
    pub slots: u32,
    pub batch_tokens: u32,
    pub is_speculative: bool,
    pub server: String,
    #[serde(skip)]
    pub gpu: Gpu,
    /// On a real GPU, in place of `pace` and `gpu`: a fit to the logged steps that read no prompt.
    pub measured: Option<CostModel>,
}

/// How a step's time grows with its tokens.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Gpu {
    /// Flat while reading the weights hides the arithmetic, and then straight. The paced engines use this.
    #[default]
    Dense,
    /// A mixture of experts: each token loads a few more of them, until all are loaded.
    Experts,
    /// A batch is padded to the size of a CUDA graph, so its cost is a staircase.
    Graphs,
}

impl Gpu {
    /// A step of so many tokens, without attention, at a pace of one.
    pub fn step_ms(self, tokens: f64) -> f64 {
        match self {
            Self::Dense => 1.0 + (5.5f64.powi(3) + (0.024 * tokens).powi(3)).cbrt(),
            Self::Experts => 1.5 + 14.0 * (1.0 - 0.94f64.powf(tokens)) + 0.008 * tokens,
            Self::Graphs => 5.0 + 0.2 * (8.0 * (tokens / 8.0).ceil()).min(64.0) + 0.02 * tokens,
        }
    }
}

impl Engine {
    /// A step that only decodes.
    pub fn decoding_ms(&self, sequences: f64, context: f64) -> f64 {
        if let Some(measured) = &self.measured {
            return measured.decode_ms(Batch { sequences: sequences.max(1.0), context });
        }
        self.pace * (self.gpu.step_ms(sequences.max(1.0)) + 55e-6 * context + 0.004 * sequences)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Request {
    pub id: String,
    pub tenant: String,
    pub session: Option<String>,
    pub stream: bool,
    /// The name of an adapter, if it is not for the base model.
    pub adapter: Option<String>,
    /// Each is a role, and then pairs of a seed and a number of words.
    pub messages: Vec<Vec<Value>>,
    pub start_ms: f64,
    pub chunks_ms: Vec<(f64, usize)>,
    pub end_ms: f64,
    /// When its client left, if that was before any token.
    pub gave_up_ms: Option<f64>,
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub cached_tokens: u32,
    pub scheduled_ms: f64,
    pub preempted_ms: Vec<f64>,
    pub engine: usize,
}

#[derive(Default, Deserialize)]
pub struct Step {
    pub engine: usize,
    pub from_ms: f64,
    pub to_ms: f64,
    pub decoding: f64,
    pub context: f64,
    pub running_waiting_kv: [f64; 3],
    /// New tokens, and those before them.
    pub prefill: BTreeMap<String, [f64; 2]>,
}

pub fn read<T: serde::de::DeserializeOwned>(path: impl AsRef<Path>) -> T {
    // The tests of `plan` use this file too, from another package.
    let mut folders =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().map(|it| it.join("tests/traces"));
    let file = std::fs::File::open(folders.find(|it| it.exists()).unwrap().join(path)).unwrap();
    serde_json::from_reader(std::io::BufReader::new(flate2::read::GzDecoder::new(file))).unwrap()
}

pub fn words(seed: u64, count: usize) -> String {
    const WORDS: [&str; 8] =
        ["time ", "river ", "stone ", "garden ", "window ", "morning ", "letter ", "light "];
    let mut random = StdRng::seed_from_u64(seed);
    let mut eight =
        || random.random::<u64>().to_le_bytes().map(|byte| WORDS[usize::from(byte % 8)]);
    (0..count.div_ceil(8)).flat_map(|_| eight()).take(count).collect()
}

impl Request {
    pub fn exchange(&self, states_usage: bool) -> Exchange {
        let message = |parts: &Vec<Value>| {
            let piece = |piece: &Value| {
                words(piece[0].as_u64().unwrap(), piece[1].as_u64().unwrap() as usize)
            };
            format!(
                r#"{{"role":{},"content":"{}"}}"#,
                parts[0],
                parts[1..].iter().map(piece).collect::<String>()
            )
        };
        let messages: Vec<_> = self.messages.iter().map(message).collect();
        let body = format!(
            r#"{{"model":"{}","messages":[{}],"stream":{}}}"#,
            self.adapter.as_deref().unwrap_or("paced"),
            messages.join(","),
            self.stream
        );
        let mut exchange = Exchange::new(&self.id, self.start_ms, body);
        exchange.headers.push(("x-tenant", self.tenant.clone()));
        if self.gave_up_ms.is_some() {
            return Exchange { gives_up: self.gave_up_ms, ..exchange };
        }
        let Some((last, _)) = self.chunks_ms.last().filter(|_| self.stream) else {
            let usage = json!({"prompt_tokens": self.input_tokens, "completion_tokens": self.output_tokens});
            let choice =
                json!({"index": 0, "message": {"content": "a"}, "finish_reason": "length"});
            exchange
                .writes
                .push((self.end_ms, json!({"choices": [choice], "usage": usage}).to_string()));
            return exchange;
        };
        // vLLM sends the role in a write of its own, just before the first token.
        exchange.event(self.chunks_ms[0].0 - 0.05, delta(r#"{"role":"assistant","content":""}"#));
        let one = content(" time");
        for (ms, tokens) in &self.chunks_ms {
            if *tokens == 1 {
                exchange.event(*ms, &one)
            } else {
                exchange.event(*ms, content(&" time".repeat(*tokens)))
            }
        }
        exchange.event(*last, r#"{"choices":[{"index":0,"delta":{},"finish_reason":"length"}]}"#);
        if states_usage {
            exchange.event(*last, usage(self.input_tokens, self.output_tokens));
        }
        exchange.event(*last, DONE);
        exchange
    }
}
