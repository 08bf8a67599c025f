//! Cuts an engine's time into steps, at the moments when its streams get chunks.
//!
//! A round is the time in which each running stream gets one chunk. Usually that is one step. It is several if first
//! tokens come in between, as from SGLang's steps of prompts alone, or if the server has a stream interval.

use std::collections::VecDeque;

use super::events::Chunk;
use super::fit::RecentMajority;
use super::tuning::*;
use record::Batch;

/// The mean tokens in a chunk rest on about so many of the latest.
const COUNTED_CHUNKS: f64 = 256.0;

/// The requests that an engine has. One that may be on any of several engines counts as a share of one.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub streams: f64,
    /// With the requests that are not streamed.
    pub batch: Batch,
    /// The sequences in the batch that are only assumed to run, since nothing has shown their prefill yet.
    pub assumed: f64,
    pub waiting: f64,
}

impl Load {
    pub fn add(&mut self, more: Self, times: f64) {
        self.streams += more.streams * times;
        self.batch.sequences += more.batch.sequences * times;
        self.batch.context += more.batch.context * times;
        self.assumed += more.assumed * times;
        self.waiting += more.waiting * times;
    }

    /// With so many more sequences in the batch, whose contexts are taken to be like the others'.
    pub fn with_more(mut self, sequences: f64) -> Self {
        self.batch.context *= 1.0 + sequences / self.batch.sequences.max(1.0);
        self.batch.sequences += sequences;
        self
    }
}

/// How much the streams show of a step.
#[derive(Clone, Copy, PartialEq)]
pub enum View {
    /// They all got a chunk at its end, so its length is known.
    InStep,
    /// Each gets a chunk only every so many steps, at its own moment. This stands for an unknown number of steps.
    InTurns,
    /// No stream ran.
    Blind,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub from: f64,
    pub to: f64,
    /// The rounds that end with it: none for a step of prompts alone, and several if their chunks came at once.
    pub rounds: f64,
    pub load: Load,
    pub view: View,
    /// It is part of a round whose two ends were both seen.
    pub is_whole: bool,
    /// It is known how often the engine decoded in it. With a stream interval, that is so only if it is an entire round.
    pub is_counted: bool,
    /// We read too late to know when it ended.
    pub is_late: bool,
}

impl Step {
    pub fn length(&self) -> f64 {
        self.to - self.from
    }

    /// Otherwise it may be any number of the engine's steps.
    pub fn is_one_step(&self) -> bool {
        self.view == View::InStep && self.rounds == 1.0
    }
}

#[derive(Default)]
pub struct Steps {
    /// Those that have yet to be booked.
    pub ended: VecDeque<Step>,
    pub rounds: u64,
    /// A round's usual length. It follows shorter ones quickly, and longer ones slowly.
    pub pace: Option<f64>,
    /// The mean tokens in a chunk, and how many chunks that rests on.
    mean_tokens: f64,
    counted_chunks: f64,
    /// How often rounds have their chunks in several bursts, as with a stream interval, and whether this one has.
    scattered: RecentMajority<LASTING_MEMORY>,
    is_round_scattered: bool,
    /// The round in which a stream last joined.
    joined_in: u64,
    /// When the present round began, and the ends of the steps in it that gave a first token.
    round_began: f64,
    first_tokens: Vec<f64>,
    /// The latest chunk of the step that ended last. A server takes a while to send all of them.
    burst_end: f64,
    last_chunk: f64,
    /// Steps have been made up to here.
    pub cut_at: f64,
    pub load: Load,
    /// The integral of the load since `cut_at`, and the time that it reaches.
    load_integral: Load,
    integrated_until: f64,
}

impl Steps {
    pub fn starting_at(cut_at: f64) -> Self {
        Self { cut_at, round_began: cut_at, burst_end: f64::MIN, ..Self::default() }
    }

    pub fn tokens_per_chunk(&self) -> f64 {
        self.mean_tokens.max(1.0)
    }

    /// The steps that a round surely has, once enough chunks have been counted. Speculation also puts several tokens
    /// into a chunk, so this is `None` while the two cannot be told apart.
    pub fn settled_interval(&self) -> Option<f64> {
        let is_clear = self.takes_turns() || self.tokens_per_chunk() < MAY_BE_INTERVAL;
        (is_clear && self.counted_chunks == COUNTED_CHUNKS).then(|| self.tokens_per_chunk())
    }

    pub fn count_tokens_anew(&mut self) {
        self.counted_chunks = 0.0;
    }

    /// Whether the server has a stream interval, so that its streams get their chunks in different steps.
    pub fn takes_turns(&self) -> bool {
        let is_scattered = self.scattered.share > SCATTERED_ROUNDS;
        self.tokens_per_chunk() >= if is_scattered { MAY_BE_INTERVAL } else { SURELY_INTERVAL }
    }

    pub fn steps_per_round(&self) -> f64 {
        if self.takes_turns() { self.tokens_per_chunk().round() } else { 1.0 }
    }

    /// A step's usual length, or zero until a round has been seen.
    pub fn step_ms(&self) -> f64 {
        self.pace.unwrap_or(0.0) / self.steps_per_round()
    }

    /// Events that are no further apart came of one step.
    pub fn slack(&self) -> f64 {
        self.pace.map_or(2.0 * TOGETHER_MS, |_| STEP_SLACK * self.step_ms())
    }

    /// Call this before the load is changed.
    pub fn count_load_until(&mut self, at: f64) {
        let since = std::mem::replace(&mut self.integrated_until, at).max(self.cut_at);
        self.load_integral.add(self.load, (at - since).max(0.0));
    }

    /// A stream's first chunk, or its first after it was left out. Returns the end of the step that made it.
    pub fn first_token(&mut self, at: f64) -> f64 {
        let step_ended = self.first_tokens.last().copied().unwrap_or(self.round_began);
        let is_in_burst = self.burst_end > f64::MIN
            && (at - step_ended < self.slack()
                || at - self.burst_end < self.slack() * BURST_PAUSE / STEP_SLACK);
        (self.burst_end, self.joined_in) = (at, self.rounds);
        if self.load.streams < 0.5 && !is_in_burst {
            self.cut(at);
            self.round_began = at;
        } else if !is_in_burst {
            self.first_tokens.push(at);
        }
        self.first_tokens.last().copied().unwrap_or(self.round_began)
    }

    /// The end of the step that made a recent chunk. Sending a step's chunks takes a moment.
    pub fn end_of_step_with(&self, chunk: f64) -> f64 {
        let latest = self.first_tokens.last().copied().unwrap_or(self.round_began);
        if self.takes_turns() { chunk } else { chunk.min(latest) }
    }

    /// Any other chunk. `previous` is when its stream had the one before. A stream's last chunk comes out of turn.
    #[inline]
    pub fn chunk(&mut self, at: f64, previous: f64, chunk: Chunk, is_last: bool) {
        let (tokens, usual) = (f64::from(chunk.tokens), self.tokens_per_chunk());
        if !chunk.is_structured && !is_last {
            let (mean, count) = (&mut self.mean_tokens, &mut self.counted_chunks);
            *count = (*count + 1.0).min(COUNTED_CHUNKS);
            *mean += (if *count > 4.0 { tokens.min(3.0 * usual) } else { tokens } - *mean) / *count;
        }
        let silence = at - std::mem::replace(&mut self.last_chunk, at);
        if previous < self.round_began || (is_last && self.takes_turns()) {
            let is_own_burst = silence > BURST_PAUSE * self.pace.unwrap_or(f64::MAX);
            self.is_round_scattered |= is_own_burst;
            if self.first_tokens.is_empty() && !self.takes_turns() {
                self.burst_end = at;
            }
            return;
        }
        // A server that has fallen behind sends several rounds at once, in one chunk or in a quick series.
        let is_merged = usual < MAY_BE_INTERVAL || tokens > 3.0 * usual;
        let rounds = if is_merged { (tokens / usual).round().max(1.0) } else { 1.0 };
        let pace = self.pace.unwrap_or(0.0);
        let is_quick = at - self.round_began < TOGETHER_MS.max(pace / 2.0);
        match self.ended.back_mut().filter(|last| is_quick && last.to == self.round_began) {
            Some(last) if last.rounds > 0.0 && last.length() > (last.rounds + 0.5) * pace => {
                (last.to, last.rounds, self.cut_at) = (at, last.rounds + rounds, at);
                self.first_tokens.clear();
                self.load_integral = Load::default();
            }
            _ if at - previous < TOGETHER_MS => return,
            _ => self.end_round(at, previous, rounds, chunk.doubt_ms.into()),
        }
        (self.round_began, self.burst_end, self.rounds) = (at, at, self.rounds + 1);
    }

    fn end_round(&mut self, at: f64, previous: f64, rounds: f64, doubt_ms: f64) {
        let slack = self.slack();
        // With a stream interval, each stream's rounds have their own phase. If the stream that marked them has ended, the
        // next whole round begins at this stream's previous chunk.
        let began = if self.takes_turns() && previous > self.round_began + slack {
            previous
        } else {
            self.round_began
        };
        let whole_from = if self.cut_at <= began { began } else { f64::MAX };
        self.first_tokens.retain(|first| at - first > slack);
        self.first_tokens.insert(self.first_tokens.partition_point(|it| *it < began), began);
        let (length, pace) = ((at - began) / rounds, self.pace.unwrap_or((at - began) / rounds));
        self.pace =
            Some(length.clamp(pace * if length * 8.0 < pace { 0.5 } else { 0.9 }, pace * 1.04));
        let is_scattered = std::mem::take(&mut self.is_round_scattered);
        // Two streams that happen to send in the same steps do so for as long as they run. So only the rounds just after
        // a stream has joined are new evidence.
        let has_new_stream = self.rounds - self.joined_in <= NEARBY_STEPS as u64;
        if self.load.streams > 1.5 && has_new_stream {
            self.scattered.note(is_scattered);
        }
        self.make_steps(at, rounds, whole_from, doubt_ms > pace / 2.0);
    }

    /// Makes steps up to this instant, although no round ends there.
    pub fn cut(&mut self, at: f64) {
        self.make_steps(at, 0.0, f64::MAX, false);
    }

    fn make_steps(&mut self, until: f64, rounds: f64, whole_from: f64, is_late: bool) {
        if until <= self.cut_at {
            return;
        }
        let counted_until = self.integrated_until.max(until);
        self.count_load_until(counted_until);
        let mut load = Load::default();
        load.add(std::mem::take(&mut self.load_integral), 1.0 / (counted_until - self.cut_at));
        self.load_integral.add(load, counted_until - until);
        let view = match self.takes_turns() {
            _ if self.load.streams < 0.5 => View::Blind,
            true => View::InTurns,
            false => View::InStep,
        };
        let inside = self.first_tokens.partition_point(|first| *first <= until);
        for to in self.first_tokens.drain(..inside).chain([until]) {
            if to > self.cut_at {
                let from = std::mem::replace(&mut self.cut_at, to);
                let (rounds, is_whole) =
                    (if to == until { rounds } else { 0.0 }, from >= whole_from);
                let is_round = view == View::InTurns && (from, to) == (whole_from, until);
                let is_counted = view == View::InStep || is_round;
                self.ended.push_back(Step {
                    from,
                    to,
                    rounds,
                    load,
                    view,
                    is_whole,
                    is_counted,
                    is_late,
                });
            }
        }
    }
}
