//! Simulates an engine, by running traffic through the scheduler in virtual time. Times are milliseconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::outcomes::{Outcomes, Served};
use super::sample::{Arrivals, Request, Segment};
use crate::tools::traffic::{Passage, Text};
use record::slo::Latencies;
use record::{Batch, CostModel, PromptWork, QueueFor};
use tokenclock_core::scheduler::{Block, Limits, Order, Scheduler, Sequence, Step};

/// Shifts by multiples of this share never come close to each other.
const GOLDEN: f64 = 0.618_033_988_749_895;
/// With more users than this in one segment, the rest are left out. They are far beyond any capacity by then.
const MOST_CHAINS: usize = 200_000;
/// A run with so many users shows whether a queue grows, and repeating them would only cost time.
const ENOUGH_CHAINS: f64 = 4000.0;

#[derive(Clone)]
pub struct SimulatedEngine {
    pub costs: CostModel,
    /// One other GPU reads all prompts, in order.
    pub prefill_elsewhere: bool,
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

/// How much traffic an engine gets.
#[derive(Clone, Copy)]
pub enum Load {
    /// Each turn comes when the log says, whatever became of the one before it.
    AsRecorded,
    Times(f64),
}

/// One user of a run, who sends the turns of one session.
struct User<'a> {
    chain: &'a [Request],
    /// It tells this user's own texts from those of its other copies.
    copy: u64,
    /// Added to the chain's times.
    shift: f64,
    /// It begins with this turn, and goes round the chain once.
    first_turn: usize,
    turn: usize,
    arrived: f64,
    sent: Option<Sent>,
}

/// The chunks that a user has had of the present turn.
#[derive(Clone, Copy)]
struct Sent {
    first: f64,
    latest: f64,
    tokens: u32,
    max_gap: f64,
}

impl Sent {
    fn starting(at: f64, tokens: u32) -> Self {
        Self { first: at, latest: at, tokens, max_gap: 0.0 }
    }
}

impl SimulatedEngine {
    pub fn new(costs: CostModel, prefill_elsewhere: bool, limits: Limits) -> Self {
        let (tokens_per_step, steps_per_chunk, frontend_ms, tokenizing_ms) = (1.0, 1.0, 0.0, 0.0);
        Self {
            costs,
            prefill_elsewhere,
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
        let chains: usize = segments.iter().map(|segment| segment.chains.len()).sum();
        for segment in segments {
            let (users, span) = users(segment, load, ENOUGH_CHAINS / chains.max(1) as f64);
            let due = |(number, user): (usize, &User)| {
                let first = &user.chain[user.turn];
                Reverse(((first.start + user.shift + self.tokenizing(first)).to_bits(), number))
            };
            let arrivals = users.iter().enumerate().map(due).collect();
            let scheduler = Scheduler::new(self.limits);
            let leaving = Vec::new();
            Run {
                engine: self,
                load,
                span,
                pattern: segment.arrivals,
                users,
                arrivals,
                scheduler,
                leaving,
                being_read: VecDeque::new(),
                now: 0.0,
                tokens_in_a_row: 0.0,
                outcomes: &mut outcomes,
            }
            .finish();
        }
        outcomes
    }

    fn tokenizing(&self, request: &Request) -> f64 {
        self.tokenizing_ms * request.tokens() as f64
    }
}

/// The users of a run, and the time over which they arrive. For twice the load of unrelated requests, they come twice
/// as fast and are then sent again, up to `most_rounds` times, so that the run lasts as long as the log. Sessions and
/// bursts would be distorted by that, so they get a second copy of their users instead.
fn users<'a>(segment: &'a Segment, load: Load, most_rounds: f64) -> (Vec<User<'a>>, f64) {
    let user = |chain: &'a [Request], copy, turn: usize, start: f64| {
        let shift = start - chain[turn].start;
        User { chain, copy, shift, first_turn: turn, turn, arrived: 0.0, sent: None }
    };
    let times = if let Load::Times(times) = load { times } else { 1.0 };
    if segment.arrivals == Arrivals::Smooth {
        let rounds = times.min(most_rounds).max(1.0);
        let round = segment.span / times;
        let hastened = |copy: u64| {
            let begins = move |chain: &[Request]| chain[0].start / times + copy as f64 * round;
            let within = segment
                .chains
                .iter()
                .filter(move |chain| copy == 0 || begins(chain) <= rounds * round);
            within.map(move |chain| user(chain, copy, 0, begins(chain)))
        };
        let users = (0..rounds.ceil() as u64).flat_map(hastened).take(MOST_CHAINS);
        return (users.collect(), round * rounds);
    }
    // Each further copy of the users starts at another point of the log, and wraps around. For a load such as 2.5, only
    // half of the last copy take part.
    let copy = |copy: u64| {
        let share = (copy as f64 * GOLDEN).fract();
        let takes_part =
            move |(number, _): &(usize, _)| (*number as f64 * GOLDEN).fract() < times - copy as f64;
        segment.chains.iter().enumerate().filter(takes_part).map(move |(_, chain)| {
            let start = chain[0].start + share * segment.span;
            match segment.arrivals {
                // Its clients all run from beginning to end, so a copy starts at another of their requests.
                Arrivals::ClosedLoop => {
                    user(chain, copy, (share * chain.len() as f64) as usize, chain[0].start)
                }
                _ if start > segment.span => user(chain, copy, 0, start - segment.span),
                _ => user(chain, copy, 0, start),
            }
        })
    };
    ((0..times.ceil() as u64).flat_map(copy).take(MOST_CHAINS).collect(), segment.span)
}

struct Run<'a> {
    engine: &'a SimulatedEngine,
    load: Load,
    span: f64,
    pattern: Arrivals,
    users: Vec<User<'a>>,
    /// The bits of a time that is not negative sort as it does.
    arrivals: BinaryHeap<Reverse<(u64, usize)>>,
    scheduler: Scheduler,
    /// The users who will give up, and when.
    leaving: Vec<(f64, usize)>,
    /// The users whose prompts another GPU has, and when it will have read each.
    being_read: VecDeque<(f64, usize)>,
    now: f64,
    /// The prompt tokens that have been read since any stream had output.
    tokens_in_a_row: f64,
    outcomes: &'a mut Outcomes,
}

impl Run<'_> {
    fn finish(mut self) {
        let mut step = Step::default();
        let mut owed = 0.0;
        loop {
            while let Some(Reverse((due, number))) = self.arrivals.peek().copied()
                && f64::from_bits(due) <= self.next_step_at()
            {
                self.arrivals.pop();
                self.arrive(number, f64::from_bits(due));
            }
            while let Some(&(read, number)) = self.being_read.front()
                && read <= self.next_step_at()
            {
                self.being_read.pop_front();
                self.submit(number, read);
            }
            while let Some(position) = self.leaving.iter().position(|(at, _)| *at <= self.now) {
                let (at, number) = self.leaving[position];
                self.end(number, at, true);
            }
            if self.next_step_at() == f64::MAX && self.arrivals.is_empty() {
                return;
            }
            self.scheduler.step(&mut step, || {
                owed = f64::fract(owed) + self.engine.tokens_per_step;
                owed as u32
            });
            self.pass(&step);
        }
    }

    /// If no further request arrives.
    fn next_step_at(&self) -> f64 {
        match self.scheduler.load() {
            0 => self.being_read.front().map_or(f64::MAX, |(read, _)| read.max(self.now)),
            _ => self.now,
        }
    }

    fn arrive(&mut self, number: usize, due: f64) {
        let user = &mut self.users[number];
        let request = &user.chain[user.turn];
        (user.arrived, user.sent) = (due - self.engine.tokenizing(request), None);
        if !self.engine.prefill_elsewhere {
            return self.submit(number, due);
        }
        let begins = self.being_read.back().map_or(due, |(read, _)| read.max(due));
        let ms =
            self.engine.costs.prompt_ms(request.tokens() as f64, request.cached_tokens as f64, 0.0);
        self.outcomes.queued_ms[QueueFor::Prefill as usize] += begins - due;
        self.being_read.push_back((begins + ms.unwrap_or(0.0), number));
    }

    fn submit(&mut self, number: usize, at: f64) {
        let user = &mut self.users[number];
        let request = &user.chain[user.turn];
        self.now = self.now.max(at);
        // The costs of a prefill elsewhere were fitted on whole waits for a first token.
        user.sent = self.engine.prefill_elsewhere.then_some(Sent::starting(at, 1));
        let tokens = request.tokens();
        let blocks = blocks(&request.prompt, user.copy);
        for sequence in 0..u64::from(request.sequences) {
            let sequence = Sequence::new(
                sequence << 32 | number as u64,
                tokens,
                request.limit,
                blocks.clone(),
            );
            let cached = if self.engine.prefill_elsewhere { tokens } else { request.warm_tokens };
            self.scheduler.add(sequence.with_cached(cached));
        }
        self.leaving.extend(request.gives_up_after.map(|ms| (user.arrived + ms, number)));
    }

    /// What its prompts add to a step.
    fn prefill_ms(&mut self, step: &Step) -> f64 {
        let SimulatedEngine { costs, limits, logged, steps_per_chunk, .. } = self.engine;
        let work = step.prompt_work();
        // The curve has seen single steps up to the log's budget, so a smaller budget takes it as it is.
        let spans_steps =
            logged.order == Order::Sglang && logged.batch_tokens <= limits.batch_tokens;
        if !spans_steps || step.decoding > 0 || work.tokens == 0.0 {
            self.tokens_in_a_row = 0.0;
            return step.prefill_ms(costs);
        }
        let budget = f64::from(logged.batch_tokens);
        let (before, after) = (self.tokens_in_a_row, self.tokens_in_a_row + work.tokens);
        self.tokens_in_a_row = if step.output.is_empty() { after } else { 0.0 };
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

    fn pass(&mut self, step: &Step) {
        let prefill = if self.engine.prefill_elsewhere { 0.0 } else { self.prefill_ms(step) };
        let (engine, outcomes) = (self.engine, &mut *self.outcomes);
        let (limits, ms) = (engine.limits, step.decode_ms(&engine.costs) + prefill);
        self.now += ms.max(0.01);
        let PromptWork { tokens, attention, .. } = step.prompt_work();
        let reason = match () {
            () if tokens + f64::from(step.decoding) >= limits.batch_tokens.into() => {
                QueueFor::Prefill
            }
            () if step.running >= limits.slots as usize => QueueFor::Slots,
            () => QueueFor::Memory,
        };
        outcomes.queued_ms[reason as usize] += ms * step.waiting as f64;
        outcomes.queued_ms[QueueFor::Prefill as usize] +=
            prefill * (self.scheduler.load().saturating_sub(step.waiting + step.running)) as f64;
        let streams = step.running.saturating_sub(step.prefill.len()) as f64;
        outcomes.streamed_ms += ms * streams;
        outcomes.stalled_ms += prefill * streams;
        outcomes.prompt_steps.extend((tokens > 0.0).then_some(tokens));
        outcomes.prompt_attention += attention;
        outcomes.most_running = outcomes.most_running.max(step.running);
        outcomes.most_tokens = outcomes.most_tokens.max(step.held_tokens);
        for &(number, made) in &step.output {
            // A request's further sequences only load the engine.
            let Some(user) = self.users.get_mut(number as usize) else { continue };
            let sent = user.sent.get_or_insert(Sent::starting(self.now, made));
            let is_last = made >= user.chain[user.turn].limit;
            if is_last || f64::from(made.saturating_sub(sent.tokens)) >= engine.steps_per_chunk {
                sent.max_gap = sent.max_gap.max(self.now - sent.latest);
                (sent.latest, sent.tokens) = (self.now, made);
            }
            if is_last {
                self.end(number as usize, self.now, false);
            }
        }
    }

    fn end(&mut self, number: usize, at: f64, gave_up: bool) {
        let user = &mut self.users[number];
        let frontend = self.engine.frontend_ms;
        let request = &user.chain[user.turn];
        self.leaving.retain(|(_, other)| *other != number);
        if gave_up {
            self.scheduler.retain(|sequence| sequence & 0xFFFF_FFFF != number as u64);
        }
        let Sent { first, latest, tokens: made, max_gap } =
            user.sent.unwrap_or(Sent::starting(at, 0));
        let (is_stream, has_gaps) = (request.stream, request.stream && made > 1);
        let latencies = Latencies {
            ttft: is_stream.then_some(first - user.arrived + frontend),
            tpot: has_gaps.then(|| (latest - first) / f64::from(made - 1)),
            max_gap: has_gaps.then_some(max_gap),
            duration: at - user.arrived + frontend,
        };
        self.outcomes.served.push(Served {
            arrived_ms: user.arrived,
            span_ms: matches!(self.pattern, Arrivals::Smooth | Arrivals::Patterned)
                .then_some(self.span),
            latencies,
            seen: request.seen,
            gave_up,
        });
        user.turn = (user.turn + 1) % user.chain.len();
        if user.turn != user.first_turn {
            let next = &user.chain[user.turn];
            user.shift += if user.turn == 0 { self.span } else { 0.0 };
            let pause = next.pause.filter(|_| !matches!(self.load, Load::AsRecorded));
            let due =
                pause.map_or((next.start + user.shift).max(at), |pause| at + frontend + pause);
            // A shifted copy's sessions may run past the end of the log. They are cut off there, since the load would thin out.
            if user.copy == 0 || self.pattern == Arrivals::ClosedLoop || due < 1.1 * self.span {
                self.arrivals
                    .push(Reverse(((due + self.engine.tokenizing(next)).to_bits(), number)));
            }
        }
    }
}

/// Cuts a prompt into the prefix cache's blocks. Later blocks are larger, so that a long prompt has few. A block ends
/// wherever a passage does, so that a turn finds the whole of the one before it.
fn blocks(prompt: &[Passage], copy: u64) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut key = 0;
    let mut position = 0u64;
    for piece in prompt {
        let mut done = 0;
        let copy = if matches!(piece.text, Text::Shared(_)) { 0 } else { copy };
        while done < piece.tokens {
            let size = (position.next_power_of_two() / 32).max(128);
            let tokens = (size - position % size).min(piece.tokens - done);
            key = FxBuildHasher.hash_one((key, piece.text, copy, piece.from + done, tokens));
            blocks.push(Block { key, tokens: tokens as u32 });
            (done, position) = (done + tokens, position + tokens);
        }
    }
    blocks
}
