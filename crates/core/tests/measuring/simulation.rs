//! Makes traces with our own scheduler, for engines of which there is no recording.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Exp1, LogNormal};
use serde_json::json;
use tokenclock_core::scheduler::{self, Limits, Order, Scheduler, Sequence};

use crate::traces::{Engine, Gpu, Request, Step, Trace};

pub const LIMITS: Limits = Limits {
    slots: 256,
    batch_tokens: 2048,
    kv_tokens: None,
    order: Order::Vllm,
    plans_ahead: true,
};
pub const BASE: Simulation = Simulation {
    pace: 3.0,
    prompt_pace: 1.0,
    gpu: Gpu::Dense,
    limits: LIMITS,
    rate: 8.0,
    seconds: 90.0,
    is_evenly_paced: false,
    peak: 1.0,
    patience_ms: f64::MAX,
    is_round_robin: false,
    clients: None,
    sizes: None,
    ranks: 1,
    adapters: 0,
    unstreamed: 0.0,
    speculated: 1,
    is_skewed: false,
    interval: 1,
    sending_ms: 0.07,
    seed: 1,
};

/// An engine, its traffic, and a frontend that jitters.
#[derive(Clone, Copy)]
pub struct Simulation {
    pub pace: f64,
    /// A further factor on what prompts add to a step. The scores do not know of it.
    pub prompt_pace: f64,
    pub gpu: Gpu,
    pub limits: Limits,
    /// Requests a second at a pace of one.
    pub rate: f64,
    pub seconds: f64,
    /// Otherwise arrivals are a Poisson process.
    pub is_evenly_paced: bool,
    /// A factor on the rate in the middle fifth of the run.
    pub peak: f64,
    /// A client leaves if it has had no token for so long.
    pub patience_ms: f64,
    /// Otherwise each request goes to a random rank.
    pub is_round_robin: bool,
    /// A closed loop, on one rank: so many clients send those requests, each when its last has ended.
    pub clients: Option<usize>,
    /// The tokens of every prompt and of every reply, as in a benchmark. Otherwise chats, searches and documents are mixed.
    pub sizes: Option<[f64; 2]>,
    pub ranks: usize,
    pub adapters: u32,
    /// A share of the requests.
    pub unstreamed: f64,
    /// The most tokens that a step gives a sequence. If that `is_skewed`, most steps give one or all of them.
    pub speculated: u32,
    pub is_skewed: bool,
    /// How many tokens are gathered before they are sent.
    pub interval: u32,
    /// The mean time to send one stream's chunk.
    pub sending_ms: f64,
    pub seed: u64,
}

/// A run in which other GPUs read the prompts.
pub struct Disaggregated {
    /// The requests as the prefill GPUs saw them, and as the decoding GPU did.
    pub legs: Vec<(Request, Request)>,
    /// The requests as their clients saw them.
    pub trace: Trace,
}

type Trait = (&'static str, fn(&mut Simulation));

/// What sets one deployment apart from another. Those in one row exclude each other.
const TRAITS: [&[Trait]; 6] = [
    &[
        ("experts", |it| (it.gpu, it.rate) = (Gpu::Experts, 0.7 * it.rate)),
        ("graphs", |it| (it.gpu, it.rate) = (Gpu::Graphs, 0.7 * it.rate)),
    ],
    &[
        ("interval2", |it| it.interval = 2),
        ("interval3", |it| it.interval = 3),
        ("interval5", |it| it.interval = 5),
        ("speculative", |it| it.speculated = 3),
    ],
    &[("slots", |it| it.limits.slots = 12), ("memory", |it| it.limits.kv_tokens = Some(48_000))],
    &[
        ("budget256", |it| it.limits.batch_tokens = 256),
        ("budget8192", |it| it.limits.batch_tokens = 8192),
    ],
    &[
        ("unstreamed", |it| it.unstreamed = 0.3),
        ("ranks", |it| (it.ranks, it.rate) = (2, 2.0 * it.rate)),
    ],
    &[("sglang", |it| it.limits.order = Order::Sglang)],
];

impl Simulation {
    /// An engine with about two traits, and a name that lists them.
    pub fn random(seed: u64) -> (Self, String) {
        let mut random = StdRng::seed_from_u64(seed);
        let (pace, rate) = (random.random_range(1.5..4.0), random.random_range(3.0..9.0));
        let (mut simulation, mut name) = (Self { pace, rate, seed, ..BASE }, seed.to_string());
        for row in TRAITS {
            if let Some((words, apply)) = row.get(random.random_range(0..3 * row.len())) {
                apply(&mut simulation);
                name += &format!("-{words}");
            }
        }
        (simulation, name)
    }

    /// With steps that take `pace` times as long, and `load` times the traffic for each step. A light load runs longer.
    pub fn scaled(self, pace: f64, load: f64) -> Self {
        let (rate, seconds) = (self.rate * load, self.seconds / load.sqrt());
        Self { pace: self.pace * pace, sending_ms: self.sending_ms * pace, rate, seconds, ..self }
    }

    pub fn run(self) -> Trace {
        self.run_with(|_| ())
    }

    /// `change` gets the requests before the engine does.
    pub fn run_with(self, change: impl FnOnce(&mut Vec<Request>)) -> Trace {
        let Self { pace, limits, .. } = self;
        let mut random = StdRng::seed_from_u64(self.seed);
        let engine = Engine {
            pace,
            slots: limits.slots,
            batch_tokens: limits.batch_tokens,
            gpu: self.gpu,
            measured: None,
            is_speculative: self.speculated > 1,
            server: if limits.order == Order::Sglang { "sglang" } else { "vllm" }.into(),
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
            let [input, output] = self.sizes.unwrap_or([around(input), around(output)]);
            // Texts differ in how many bytes a token has.
            let words = (input * random.random_range(0.85..1.15)) as u64;
            trace.requests.push(Request {
                id: format!("r{}", trace.requests.len()),
                tenant: tenant.into(),
                stream: self.unstreamed == 0.0 || !random.random_bool(self.unstreamed),
                adapter: (self.adapters > 0)
                    .then(|| format!("adapter-{}", random.random_range(0..self.adapters))),
                messages: vec![vec!["user".into(), json!([random.random::<u32>(), words])]],
                start_ms: due,
                input_tokens: input as u32,
                output_tokens: output as u32,
                scheduled_ms: f64::MAX,
                engine: match self.is_round_robin {
                    true => trace.requests.len() % self.ranks,
                    false => random.random_range(0..self.ranks),
                },
                ..Request::default()
            });
            let gap = if self.is_evenly_paced { 1.0 } else { random.sample(Exp1) };
            let is_peak = (0.4..0.6).contains(&(due / 1e3 / self.seconds));
            due += gap * 1e3 * pace / self.rate / if is_peak { self.peak } else { 1.0 };
        }
        change(&mut trace.requests);
        (0..self.ranks).for_each(|rank| self.run_rank(rank, &mut trace, &mut random));
        for request in trace.requests.iter_mut().filter(|it| it.chunks_ms.is_empty()) {
            request.gave_up_ms = Some(request.start_ms + self.patience_ms);
        }
        trace.steps.sort_by(|a, b| a.to_ms.total_cmp(&b.to_ms));
        trace
    }

    /// This engine only decodes. So many `prefill_gpus` take requests in turn and batch them. `change` gets each one first.
    pub fn disaggregated(self, prefill_gpus: usize, change: fn(&mut Request)) -> Disaggregated {
        let decoder = Self { is_round_robin: true, ..self };
        let limits = Limits { batch_tokens: 8192, ..LIMITS };
        let prefilled = Self { ranks: prefill_gpus, limits, ..decoder }.run_with(|requests| {
            requests.iter_mut().for_each(change);
            requests.iter_mut().for_each(|it| it.output_tokens = 1);
        });
        let decoded = decoder.run_with(|requests| {
            for (it, first) in requests.iter_mut().zip(&prefilled.requests) {
                // The decoding engine's delay for tokenizing stands for the transfer of the KV cache.
                (it.start_ms, it.input_tokens) = (first.end_ms, first.input_tokens);
                it.cached_tokens = it.input_tokens;
            }
        });
        let legs: Vec<_> = prefilled.requests.into_iter().zip(decoded.requests).collect();
        let whole = |(first, second): &(Request, Request)| Request {
            start_ms: first.start_ms,
            cached_tokens: 0,
            messages: first.messages.clone(),
            ..second.clone()
        };
        let trace = Trace { requests: legs.iter().map(whole).collect(), ..Trace::default() };
        Disaggregated { legs, trace }
    }

    fn accepted_tokens(self, random: &mut StdRng) -> u32 {
        match self.is_skewed.then(|| random.random::<f64>()) {
            Some(..0.65) => 1,
            Some(..0.9) => self.speculated,
            _ => random.random_range(1..=self.speculated),
        }
    }

    fn run_rank(self, rank: usize, trace: &mut Trace, random: &mut StdRng) {
        // The frontend tokenizes a prompt first.
        let arrival = |(number, it): (u64, &Request)| {
            (it.start_ms + 1.5 + f64::from(it.input_tokens) * 0.002, number)
        };
        let mut unsent = self.clients.unwrap_or(usize::MAX)..trace.requests.len();
        for (number, request) in trace.requests[..self.clients.unwrap_or(0)].iter_mut().enumerate()
        {
            request.start_ms = number as f64;
        }
        let first = (0..).zip(&trace.requests).take(unsent.start);
        let mut arrivals: Vec<_> = first.filter(|(_, it)| it.engine == rank).map(arrival).collect();
        arrivals.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut scheduler, mut step, mut now) =
            (Scheduler::new(self.limits), scheduler::Step::default(), 0.0f64);
        let mut sent = vec![0; trace.requests.len()];
        while scheduler.load() > 0
            || arrivals.last().inspect(|(next, _)| now = now.max(*next)).is_some()
        {
            while let Some((_, number)) = arrivals.pop_if(|(ms, _)| *ms <= now) {
                let it = &trace.requests[number as usize];
                let sequence =
                    Sequence::new(number, it.input_tokens.into(), it.output_tokens, Vec::new());
                scheduler.add(sequence.with_cached(it.cached_tokens.into()));
            }
            scheduler.retain(|number| {
                let number = number as usize;
                sent[number] > 0 || now - trace.requests[number].start_ms < self.patience_ms
            });
            scheduler.step(&mut step, || self.accepted_tokens(random));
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
            let prompts =
                self.gpu.step_ms(tokens) - self.gpu.step_ms(decoding) + attention - 55e-6 * context;
            now += self.pace
                * (self.gpu.step_ms(tokens)
                    + attention
                    + 0.004 * decoding
                    + (self.prompt_pace - 1.0) * prompts)
                * LogNormal::new(0.0, 0.03).unwrap().sample(random);
            let mut written = now + 0.3 + random.sample::<f64, _>(Exp1) * 0.5;
            for (number, made) in step.output.iter().map(|(number, made)| (*number as usize, *made))
            {
                let request = &mut trace.requests[number];
                if sent[number] == 0
                    || made - sent[number] >= self.interval
                    || made == request.output_tokens
                {
                    written = (written + self.sending_ms * random.random_range(0.3..1.7))
                        .max(request.end_ms);
                    request.chunks_ms.push((written, (made - sent[number]) as usize));
                    (request.end_ms, sent[number]) = (written, made);
                }
                if let Some(next) = (made == request.output_tokens).then(|| unsent.next()).flatten()
                {
                    trace.requests[next].start_ms = written + 1.0;
                    arrivals.push(arrival((next as u64, &trace.requests[next])));
                    arrivals.sort_by(|a, b| b.0.total_cmp(&a.0));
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
