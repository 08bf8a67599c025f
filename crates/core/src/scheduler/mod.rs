//! A batching engine in miniature: which sequences each step works on. A cost model says how long that takes.

use std::collections::VecDeque;

mod block_cache;

pub use block_cache::Block;
use block_cache::BlockCache;
use record::{Batch, CostModel, PromptWork};

/// An engine with no limit on its memory keeps so many idle tokens.
const LARGEST_CACHE: u64 = 16 << 20;

base::named_enum! {
    pub enum Order {
        /// Running requests come first, and prompts fill the rest of each step.
        Vllm = "vllm",
        /// Prompts come first, in steps of their own.
        Sglang = "sglang",
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub slots: u32,
    /// The most prompt tokens in one step.
    pub batch_tokens: u32,
    pub kv_tokens: Option<u64>,
    pub order: Order,
    /// A step is planned while the one before it runs, so a new prompt waits one step more.
    pub plans_ahead: bool,
}

#[derive(Default)]
pub struct Sequence {
    pub number: u64,
    prompt: u64,
    limit: u32,
    /// The start of its prompt, as far as that can be cached, and the tokens in that.
    blocks: Vec<Block>,
    in_blocks: u64,
    made: u32,
    /// The tokens that the engine has worked on.
    computed: u64,
    /// What the cache holds of it from before the simulation began.
    warm: u64,
}

impl Sequence {
    pub fn new(number: u64, prompt: u64, limit: u32, blocks: Vec<Block>) -> Self {
        let in_blocks = blocks.iter().map(|block| u64::from(block.tokens)).sum();
        let prompt = prompt.max(in_blocks).max(1);
        Self { number, prompt, limit, blocks, in_blocks, ..Self::default() }
    }

    pub fn with_cached(self, tokens: u64) -> Self {
        Self { warm: tokens, ..self }
    }

    fn size(&self) -> u64 {
        self.prompt + u64::from(self.made)
    }

    /// The token that it made last has not been worked on, and needs no prefill.
    fn is_decoding(&self) -> bool {
        self.made > 0 && self.computed + 1 == self.size()
    }

    /// The memory that it needs for its next token, beside its blocks.
    fn own_tokens(&self) -> u64 {
        self.size() + 1 - self.in_blocks
    }
}

/// Part of a prompt, and how much comes before it.
#[derive(Clone, Copy)]
pub struct PromptChunk {
    pub number: u64,
    pub tokens: u64,
    pub earlier: u64,
}

#[derive(Default)]
pub struct Step {
    pub prefill: Vec<PromptChunk>,
    /// The sequences that it decodes, and the sum of their contexts.
    pub decoding: u32,
    pub context: u64,
    pub preempted: Vec<u64>,
    /// The sequences that have new tokens at its end, each with how many it has made in all.
    pub output: Vec<(u64, u32)>,
    pub running: usize,
    /// What they hold of the KV cache.
    pub held_tokens: u64,
    /// The sequences that it could have begun, but for a limit.
    pub waiting: usize,
}

impl Step {
    pub fn decode_ms(&self, costs: &CostModel) -> f64 {
        costs.decode_ms(Batch { sequences: self.decoding.into(), context: self.context as f64 })
    }

    /// What its prompts add to that.
    pub fn prefill_ms(&self, costs: &CostModel) -> f64 {
        costs.prefill_ms(self.prompt_work(), self.decoding.into()).unwrap_or(0.0)
    }

    /// The prompt tokens that it reads.
    pub fn prompt_work(&self) -> PromptWork {
        let prompts = self.output.len() as f64 - f64::from(self.decoding);
        let mut work = PromptWork { prompts, ..PromptWork::default() };
        self.prefill.iter().for_each(|chunk| work.add(chunk.tokens as f64, chunk.earlier as f64));
        work
    }
}

pub struct Scheduler {
    limits: Limits,
    queue: VecDeque<Sequence>,
    /// How many at the end of the queue came after the next step had been planned.
    too_late: usize,
    /// In the order of their admission.
    running: Vec<Sequence>,
    cache: BlockCache,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            queue: VecDeque::new(),
            too_late: 0,
            running: Vec::new(),
            cache: BlockCache::default(),
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.too_late += usize::from(self.limits.plans_ahead && !self.running.is_empty());
        self.queue.push_back(sequence);
    }

    pub fn retain(&mut self, is_wanted: impl Fn(u64) -> bool) {
        self.queue.retain(|it| is_wanted(it.number));
        self.running
            .extract_if(.., |it| !is_wanted(it.number))
            .for_each(|it| self.cache.release(&it.blocks));
    }

    /// How many sequences wait or run.
    pub fn load(&self) -> usize {
        self.queue.len() + self.running.len()
    }

    /// Works out the next step. `tokens` says how many a sequence makes in a step that decodes it.
    pub fn step(&mut self, step: &mut Step, mut tokens: impl FnMut() -> u32) {
        step.prefill.clear();
        step.preempted.clear();
        step.output.clear();
        (step.decoding, step.context) = (0, 0);
        let owed = self.make_room_and_admit(step);
        let mut budget = self.budget();
        let decodes = owed == 0 || self.limits.order == Order::Vllm;
        for sequence in &mut self.running {
            let mut new = 1;
            if !sequence.is_decoding() {
                let taken = budget.min(sequence.size() - sequence.computed);
                let chunk = PromptChunk {
                    number: sequence.number,
                    tokens: taken,
                    earlier: sequence.computed,
                };
                step.prefill.extend((taken > 0).then_some(chunk));
                budget -= taken;
                sequence.computed += taken;
            } else if decodes {
                step.decoding += 1;
                step.context += sequence.computed;
                sequence.computed += 1;
                new = tokens();
            }
            if sequence.computed == sequence.size() {
                sequence.made = sequence.limit.min(sequence.made + new).max(1);
                sequence.computed = sequence.size() - 1;
                step.output.push((sequence.number, sequence.made));
            }
        }
        self.running
            .extract_if(.., |it| it.made >= it.limit.max(1))
            .for_each(|it| self.cache.release(&it.blocks));
    }

    /// The prompt tokens that the next step may read. In vLLM each sequence that decodes uses up one.
    fn budget(&self) -> u64 {
        let decoding =
            self.running.iter().filter(|it| self.limits.order == Order::Vllm && it.is_decoding());
        u64::from(self.limits.batch_tokens).saturating_sub(decoding.count() as u64).max(1)
    }

    /// Returns the prompt tokens that the running sequences still need.
    fn make_room_and_admit(&mut self, step: &mut Step) -> u64 {
        let room = self.limits.kv_tokens.unwrap_or(u64::MAX);
        let mut own: u64 = self.running.iter().map(Sequence::own_tokens).sum();
        // A lone sequence always fits, so that none waits for ever.
        while own + self.cache.used_tokens > room && self.running.len() > 1 {
            let last = self.running.len() - 1;
            let least_done =
                || (0..=last).rev().min_by_key(|at| self.running[*at].made).unwrap_or(last);
            let sequence = self.running.remove(if self.limits.order == Order::Vllm {
                last
            } else {
                least_done()
            });
            own -= sequence.own_tokens();
            self.cache.release(&sequence.blocks);
            step.preempted.push(sequence.number);
            self.queue.push_front(sequence);
        }
        let unread = self.running.iter().filter(|it| !it.is_decoding());
        let mut owed: u64 = unread.map(|it| it.size() - it.computed).sum();
        let budget = self.budget();
        let too_late = std::mem::take(&mut self.too_late) * usize::from(!self.running.is_empty());
        while step.preempted.is_empty()
            && owed < budget
            && self.running.len() < self.limits.slots as usize
            && self.queue.len() > too_late
            && let Some(mut next) = self.queue.pop_front()
        {
            let [cached, held] = self.cache.find(&next.blocks);
            if own + self.cache.used_tokens + next.size() + 1 - held > room
                && !self.running.is_empty()
            {
                self.queue.push_front(next);
                break;
            }
            // Even of a prompt that is all cached, the last two tokens are a prefill.
            next.computed =
                cached.max(std::mem::take(&mut next.warm)).min(next.size().saturating_sub(2));
            self.cache.hold(&next.blocks);
            own += next.own_tokens();
            owed += next.size() - next.computed;
            self.running.push(next);
        }
        self.cache.shrink_to(room.saturating_sub(own + self.cache.used_tokens).min(LARGEST_CACHE));
        step.held_tokens = own + self.cache.used_tokens;
        (step.running, step.waiting) =
            (self.running.len(), self.queue.len().saturating_sub(too_late));
        owed
    }
}
