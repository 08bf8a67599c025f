//! Runs a segment's users through the schedulers of its engines, in virtual time. Times are milliseconds.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::engine::SimulatedEngine;
use super::outcomes::{Outcomes, Served};
use super::routing::Router;
use super::segment::{Arrivals, Segment};
use super::users::Demand;
use crate::tools::traffic::{Passage, Text};
use record::slo::Latencies;
use record::{Outcome, QueueFor};
use tokenclock_core::scheduler::{Block, Scheduler, Sequence, Step};

/// What a user has had of the present turn.
#[derive(Clone, Copy, Default)]
struct Progress {
    arrived: f64,
    /// Of its first choice, which stands for the request in all but its duration.
    sent: Option<Sent>,
    choices_ended: usize,
}

/// The chunks of a turn so far.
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

/// The state of one engine. Users are named by their numbers.
struct Replica {
    scheduler: Scheduler,
    now: f64,
    /// The users who will give up, and when.
    leaving: Vec<(f64, usize)>,
    /// The users whose prompts another GPU has, and when it will have read each.
    being_read: VecDeque<(f64, usize)>,
    tokens_in_a_row: f64,
}

impl Replica {
    /// If no further request arrives.
    fn next_step_at(&self) -> f64 {
        match self.scheduler.load() {
            0 => self.being_read.front().map_or(f64::MAX, |(read, _)| read.max(self.now)),
            _ => self.now,
        }
    }
}

pub struct Run<'a> {
    engine: &'a SimulatedEngine,
    segment: &'a Segment,
    demand: Demand<'a>,
    progress: Vec<Progress>,
    /// The bits of a time that is not negative sort as it does.
    arrivals: BinaryHeap<Reverse<(u64, usize)>>,
    router: Router,
    replicas: Vec<Replica>,
    outcomes: &'a mut Outcomes,
}

impl<'a> Run<'a> {
    pub fn new(
        engine: &'a SimulatedEngine,
        segment: &'a Segment,
        demand: Demand<'a>,
        outcomes: &'a mut Outcomes,
    ) -> Self {
        let replica = |_| Replica {
            scheduler: Scheduler::new(engine.limits),
            now: 0.0,
            leaving: Vec::new(),
            being_read: VecDeque::new(),
            tokens_in_a_row: 0.0,
        };
        Self {
            progress: vec![Progress::default(); demand.users.len()],
            arrivals: BinaryHeap::new(),
            router: Router::new(segment.routing),
            replicas: (0..demand.engines).map(replica).collect(),
            engine,
            segment,
            demand,
            outcomes,
        }
    }

    pub fn finish(mut self) {
        (0..self.demand.users.len())
            .for_each(|user| self.send(user, self.demand.users[user].start()));
        let (mut step, mut owed, first) = (Step::default(), 0.0, self.outcomes.served.len());
        loop {
            let steps = self.replicas.iter().map(Replica::next_step_at).enumerate();
            let (replica, at) = steps.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((0, f64::MAX));
            if let Some(Reverse((due, user))) = self.arrivals.peek().copied()
                && f64::from_bits(due) <= at
            {
                self.arrivals.pop();
                self.arrive(user, f64::from_bits(due));
            } else if at < f64::MAX {
                self.admit_and_dismiss(replica);
                self.replicas[replica].scheduler.step(&mut step, || {
                    owed = f64::fract(owed) + self.engine.tokens_per_step;
                    owed as u32
                });
                self.pass(replica, &step);
            } else {
                break;
            }
        }
        // The queue of a closed loop or of one burst has a bound.
        if matches!(self.segment.arrivals, Arrivals::Smooth | Arrivals::Patterned) {
            self.outcomes.open_loops.push((first..self.outcomes.served.len(), self.demand.span));
        }
    }

    /// A user's present turn reaches the scheduler once it has been tokenized.
    fn send(&mut self, user: usize, at: f64) {
        self.progress[user] = Progress { arrived: at, ..Progress::default() };
        let due = at.max(0.0) + self.engine.tokenizing(self.demand.users[user].request());
        self.arrivals.push(Reverse((due.to_bits(), user)));
    }

    fn arrive(&mut self, user: usize, due: f64) {
        let (request, copy) = (self.demand.users[user].request(), self.demand.users[user].copy);
        let open =
            |it: usize| self.replicas[it].scheduler.load() + self.replicas[it].being_read.len();
        let session = request.session.map(|session| (session, copy));
        let replica = self.router.choose(self.replicas.len(), open, session);
        if !self.engine.prefill_elsewhere {
            return self.submit(replica, user, due);
        }
        let being_read = &mut self.replicas[replica].being_read;
        let begins = being_read.back().map_or(due, |(read, _)| read.max(due));
        let ms = self.engine.prefill_elsewhere_ms(request);
        self.outcomes.queued_ms[QueueFor::Prefill as usize] += begins - due;
        being_read.push_back((begins + ms, user));
    }

    /// Before a step: takes in the prompts that another GPU has read, and drops the users who have given up.
    fn admit_and_dismiss(&mut self, replica: usize) {
        while let Some(&(read, user)) = self.replicas[replica].being_read.front()
            && read <= self.replicas[replica].next_step_at()
        {
            self.replicas[replica].being_read.pop_front();
            self.submit(replica, user, read);
        }
        let Replica { leaving, now, .. } = &mut self.replicas[replica];
        for (at, user) in leaving.extract_if(.., |(at, _)| at <= now).collect::<Vec<_>>() {
            let Some(patience) = self.demand.users[user].request().patience else { continue };
            if !patience.is_for_first_token || self.progress[user].sent.is_none() {
                self.replicas[replica].scheduler.retain(|it| user_and_choice(it).0 != user);
                self.end(user, at, patience.outcome);
            }
        }
    }

    fn submit(&mut self, replica: usize, user: usize, at: f64) {
        let (replica, progress) = (&mut self.replicas[replica], self.progress[user]);
        let (request, copy) = (self.demand.users[user].request(), self.demand.users[user].copy);
        replica.now = replica.now.max(at);
        let gives_up = request.patience.map(|it| progress.arrived + it.ms);
        let (tokens, blocks) = (request.tokens(), blocks(&request.prompt, copy));
        for (number, choice) in (0u64..).zip(&request.choices) {
            let sequence =
                Sequence::new(number << 32 | user as u64, tokens, choice.tokens, blocks.clone());
            let cached = if self.engine.prefill_elsewhere { tokens } else { request.warm_tokens };
            replica.scheduler.add(sequence.with_cached(cached));
        }
        replica.leaving.extend(gives_up.map(|at| (at, user)));
    }

    fn pass(&mut self, number: usize, step: &Step) {
        let (engine, replica) = (self.engine, &mut self.replicas[number]);
        let prefill = match engine.prefill_elsewhere {
            true => 0.0,
            false => engine.prefill_ms(step, &mut replica.tokens_in_a_row),
        };
        let ms = step.decode_ms(&engine.costs) + prefill;
        replica.now += ms.max(0.01);
        let now = replica.now;
        self.outcomes.add_step(step, engine.limits, ms, prefill, replica.scheduler.load());
        for &(sequence, made) in &step.output {
            let (user, choice) = user_and_choice(sequence);
            let (progress, choices) =
                (&mut self.progress[user], &self.demand.users[user].request().choices);
            let is_last = made >= choices[choice].tokens;
            if choice == 0 {
                let sent = progress.sent.get_or_insert(Sent::starting(now, made));
                if is_last || f64::from(made.saturating_sub(sent.tokens)) >= engine.steps_per_chunk
                {
                    sent.max_gap = sent.max_gap.max(now - sent.latest);
                    (sent.latest, sent.tokens) = (now, made);
                }
            }
            progress.choices_ended += usize::from(is_last);
            if progress.choices_ended == choices.len() {
                self.replicas[number].leaving.retain(|(_, other)| *other != user);
                self.end(user, now, Outcome::Ok);
            }
        }
    }

    fn end(&mut self, number: usize, at: f64, outcome: Outcome) {
        let (user, Progress { arrived, sent, .. }) =
            (&mut self.demand.users[number], self.progress[number]);
        let (request, frontend) = (user.request(), self.engine.frontend_ms);
        let Sent { first, latest, tokens: made, max_gap } = sent.unwrap_or(Sent::starting(at, 0));
        let (is_stream, has_gaps) = (request.stream, request.stream && made > 1);
        let latencies = Latencies {
            ttft: is_stream.then_some(first - arrived + frontend),
            tpot: has_gaps.then(|| (latest - first) / f64::from(made - 1)),
            max_gap: has_gaps.then_some(max_gap),
            duration: at - arrived + frontend,
        };
        self.outcomes.served.push(Served {
            arrived_ms: arrived,
            latencies,
            seen: request.seen,
            outcome,
        });
        let Some(next) = user.advance(self.segment.span) else { return };
        let pause = next.pause.filter(|_| !self.demand.keeps_times);
        let due = pause.map_or(user.start().max(at), |pause| at + frontend + pause);
        // A shifted copy's sessions may run past the end of the log. They are cut off there, since the load would thin out.
        let is_closed_loop = self.segment.arrivals == Arrivals::ClosedLoop;
        if user.copy == 0 || is_closed_loop || due < 1.1 * self.demand.span {
            self.send(number, due);
        }
    }
}

/// A scheduler's number for a sequence has its user in the low half, and its choice in the high half.
fn user_and_choice(sequence: u64) -> (usize, usize) {
    (sequence as u32 as usize, (sequence >> 32) as usize)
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
