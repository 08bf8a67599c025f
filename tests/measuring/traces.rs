//! Runs of an engine with the truth about each of its steps, in the format of `tests/peers/paced/load`.

use std::collections::BTreeMap;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Exp1, LogNormal};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenclock::engine::scheduler::{self, Limits, Scheduler, Sequence};

use crate::playing::Exchange;
use crate::rig::{DONE, content, delta, usage};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Trace {
    pub engine: Engine,
    pub requests: Vec<Request>,
    pub steps: Vec<Step>,
}

#[derive(Default, Deserialize)]
pub struct Engine {
    /// It multiplies all times.
    pub pace: f64,
    pub slots: u32,
    pub batch_tokens: u32,
    #[serde(default)]
    pub is_speculative: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Request {
    pub id: String,
    pub tenant: String,
    pub session: Option<String>,
    pub stream: bool,
    /// Each is a role, and then pairs of a seed and a number of words.
    pub messages: Vec<Vec<Value>>,
    pub start_ms: f64,
    pub chunks_ms: Vec<(f64, usize)>,
    pub end_ms: f64,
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
    let file =
        std::fs::File::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/traces").join(path))
            .unwrap();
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
            r#"{{"model":"paced","messages":[{}],"stream":{}}}"#,
            messages.join(","),
            self.stream
        );
        let mut exchange = Exchange::new(&self.id, self.start_ms, body);
        exchange.headers.push(("x-tenant", self.tenant.clone()));
        let Some((last, _)) = self.chunks_ms.last().filter(|_| self.stream) else {
            let usage = json!({"prompt_tokens": self.input_tokens, "completion_tokens": self.output_tokens});
            let choice =
                json!({"index": 0, "message": {"content": "a"}, "finish_reason": "length"});
            exchange
                .writes
                .push((self.end_ms, json!({"choices": [choice], "usage": usage}).to_string()));
            return exchange;
        };
        exchange.event(self.chunks_ms[0].0, delta(r#"{"role":"assistant","content":""}"#));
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

/// A run of our own scheduler, with the costs of the paced vLLM and a frontend that jitters.
#[derive(Clone, Copy)]
pub struct Simulation {
    pub pace: f64,
    pub limits: Limits,
    /// Requests a second at a pace of one.
    pub rate: f64,
    pub seconds: f64,
    pub ranks: usize,
    /// The most tokens that a step gives a sequence, and how many are gathered before they are sent.
    pub speculated: u32,
    pub interval: u32,
    pub seed: u64,
}

impl Simulation {
    pub fn run(self) -> Trace {
        let Self { pace, limits, .. } = self;
        let mut random = StdRng::seed_from_u64(self.seed);
        let engine = Engine {
            pace,
            slots: limits.slots,
            batch_tokens: limits.batch_tokens,
            is_speculative: self.speculated > 1,
        };
        let (mut trace, mut due) = (Trace { engine, ..Trace::default() }, 0.0);
        while due < self.seconds * 1e3 {
            let (tenant, input, output) = match random.random::<f64>() {
                ..0.03 => ("documents", 14_000.0, 90.0),
                ..0.3 => ("search", 2500.0, 110.0),
                _ => ("chat", 500.0, 180.0),
            };
            let mut around = |median: f64| {
                (median * LogNormal::new(0.0f64, 0.6).unwrap().sample(&mut random).min(3.0))
                    .max(8.0)
            };
            let (input, output) = (around(input), around(output));
            // Texts differ in how many bytes a token has.
            let words = (input * random.random_range(0.85..1.15)) as u64;
            trace.requests.push(Request {
                id: format!("r{}", trace.requests.len()),
                tenant: tenant.into(),
                stream: true,
                messages: vec![vec!["user".into(), json!([random.random::<u32>(), words])]],
                start_ms: due,
                input_tokens: input as u32,
                output_tokens: output as u32,
                scheduled_ms: f64::MAX,
                engine: random.random_range(0..self.ranks),
                ..Request::default()
            });
            due += random.sample::<f64, _>(Exp1) * 1e3 * pace / self.rate;
        }
        (0..self.ranks).for_each(|rank| self.run_rank(rank, &mut trace, &mut random));
        trace.steps.sort_by(|a, b| a.to_ms.total_cmp(&b.to_ms));
        trace
    }

    fn run_rank(self, rank: usize, trace: &mut Trace, random: &mut StdRng) {
        // The frontend tokenizes a prompt first.
        let arrival = |(number, it): (u64, &Request)| {
            (it.start_ms + 1.5 + f64::from(it.input_tokens) * 0.002, number)
        };
        let mut arrivals: Vec<_> =
            (0..).zip(&trace.requests).filter(|(_, it)| it.engine == rank).map(arrival).collect();
        arrivals.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut scheduler, mut step, mut now) =
            (Scheduler::new(self.limits), scheduler::Step::default(), 0.0f64);
        let mut sent = vec![0; trace.requests.len()];
        while scheduler.load() > 0
            || arrivals.last().inspect(|(next, _)| now = now.max(*next)).is_some()
        {
            while let Some((_, number)) = arrivals.pop_if(|(ms, _)| *ms <= now) {
                let it = &trace.requests[number as usize];
                scheduler.add(Sequence::new(
                    number,
                    it.input_tokens.into(),
                    it.output_tokens,
                    Vec::new(),
                ));
            }
            scheduler.step(&mut step, || random.random_range(1..=self.speculated));
            let (decoding, context, from_ms) = (f64::from(step.decoding), step.context as f64, now);
            let pieces = || {
                step.prefill
                    .iter()
                    .map(|it| (it.number as usize, it.tokens as f64, it.earlier as f64))
            };
            let tokens = decoding + pieces().map(|(_, new, _)| new).sum::<f64>();
            let attention = 55e-6 * context
                + pieces()
                    .map(|(_, new, old)| 55e-6 * (old + new) + 1.3e-6 * new * (old + new / 2.0))
                    .sum::<f64>();
            let matmul = (5.5f64.powi(3) + (0.024 * tokens).powi(3)).cbrt();
            now += self.pace
                * (1.0 + matmul + attention + 0.004 * decoding)
                * LogNormal::new(0.0, 0.03).unwrap().sample(random);
            let mut written = now + 0.3 + random.sample::<f64, _>(Exp1) * 0.5;
            for (number, made) in step.output.iter().map(|(number, made)| (*number as usize, *made))
            {
                let request = &mut trace.requests[number];
                if sent[number] == 0
                    || made - sent[number] >= self.interval
                    || made == request.output_tokens
                {
                    written = (written + random.random_range(0.02..0.12)).max(request.end_ms);
                    request.chunks_ms.push((written, (made - sent[number]) as usize));
                    (request.end_ms, sent[number]) = (written, made);
                }
            }
            step.preempted
                .iter()
                .for_each(|number| trace.requests[*number as usize].preempted_ms.push(from_ms));
            let mut prefill = BTreeMap::new();
            for (number, new, old) in pieces() {
                let request = &mut trace.requests[number];
                request.scheduled_ms = request.scheduled_ms.min(from_ms);
                prefill.insert(request.id.clone(), [new, old]);
            }
            let running_waiting_kv = [step.running as f64, step.waiting as f64, 0.0];
            trace.steps.push(Step {
                engine: rank,
                from_ms,
                to_ms: now,
                decoding,
                context,
                running_waiting_kv,
                prefill,
            });
        }
    }
}
