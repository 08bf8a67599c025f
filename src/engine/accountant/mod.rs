//! Books one engine's rounds, each once enough of what follows it is known.
//!
//! `reading` says what a round consisted of. `waiting` books that to the requests that have had no output yet,
//! and `running` to the others.

mod reading;
mod running;
mod sharing;
mod small_steps;
mod waiting;

use slab::Slab;

use self::running::Runner;
use self::waiting::Waiter;
use super::costs::Costs;
use super::events::{Chunk, Ended, Followed, Gap, Prompt, Ticket};
use super::queue::{Gate, Holding};
use super::rounds::Rounds;

/// No round, and so no record, waits longer than this for what would explain it.
const LONGEST_WAIT_MS: f64 = 4000.0;

/// Boxed, since a slab keeps the room of its fullest moment.
pub type Requests<Tag> = Slab<Box<Followed<Tag>>>;

/// What an engine is told of its surroundings.
#[derive(Clone, Copy)]
pub struct Setting {
    pub id: usize,
    pub now: f64,
    /// Nothing more will be told.
    pub is_final: bool,
    /// No other engine is at work on its models, so a request that streams nothing is its own.
    pub is_only: bool,
    pub is_sorted: bool,
    /// Its streams get their chunks in turns, so a round is several steps.
    pub takes_turns: bool,
}

/// The prompts since the last moment at which none was half done, and what they took.
#[derive(Default)]
struct Lesson {
    prompts: Vec<Prompt>,
    steps: f64,
    ms: f64,
    is_spoilt: bool,
}

pub struct Engine<Tag> {
    pub name: String,
    pub pool: usize,
    pub costs: Costs,
    pub tokens_per_chunk: f64,
    /// When a stream last had a chunk.
    pub last_chunk: f64,
    /// It has turned out to be part of another, and only finishes its books.
    pub is_retired: bool,
    takes_turns: bool,
    chunks: f64,
    rounds: Rounds,
    /// The streams that have had a chunk and have not ended.
    streams: u32,
    gate: Gate,
    /// How far the runners have been charged for what they hold.
    holding_charged: Holding,
    /// In the order of their arrival.
    waiters: Vec<Waiter<Tag>>,
    runners: Vec<Runner<Tag>>,
    lesson: Lesson,
    /// Chunks up to this instant belong to rounds that are booked.
    booked_until: f64,
    /// What the latest round took to decode.
    pub round_ms: f64,
    has_made_room: bool,
    /// Until then it had work that no stream showed.
    unseen_until: f64,
}

impl<Tag: Clone + PartialEq> Engine<Tag> {
    pub fn new(name: String, pool: usize, now: f64) -> Self {
        Self {
            name,
            pool,
            costs: Costs::default(),
            tokens_per_chunk: 1.0,
            last_chunk: now,
            is_retired: false,
            takes_turns: false,
            chunks: 0.0,
            rounds: Rounds::default(),
            streams: 0,
            gate: Gate::default(),
            holding_charged: Holding::default(),
            waiters: Vec::new(),
            runners: Vec::new(),
            lesson: Lesson::default(),
            booked_until: 0.0,
            round_ms: 0.0,
            has_made_room: false,
            unseen_until: 0.0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.streams == 0 && self.waiters.is_empty() && self.runners.is_empty()
    }

    pub fn is_streaming(&self) -> bool {
        self.streams > 0
    }

    pub fn steps_per_round(&self, takes_turns: bool) -> f64 {
        if takes_turns { self.tokens_per_chunk.round().max(1.0) } else { 1.0 }
    }

    /// A request that may be this engine's.
    pub fn list(&mut self, ticket: Ticket, request: &mut Followed<Tag>) {
        request.listings += 1;
        let asked = request.asked_at();
        self.waiters.insert(
            self.waiters.partition_point(|it| it.asked <= asked),
            Waiter::new(ticket, asked),
        );
    }

    /// A stream is this engine's from now on. If it has had chunks, it was taken for another's.
    pub fn adopt(&mut self, ticket: Ticket, request: &mut Followed<Tag>) {
        self.streams += 1;
        let is_listed = || {
            self.runners
                .iter()
                .map(|it| it.ticket)
                .chain(self.waiters.iter().map(|it| it.ticket))
                .any(|it| it == ticket)
        };
        if let Some(last) = request.last_chunk.filter(|_| !is_listed()) {
            request.listings += 1;
            self.rounds.begin_by(last);
            (request.last_round, request.gaps) = (self.rounds.count, Default::default());
            self.runners.push(Runner::new(ticket, request.prompt.size, last, self.gate.holding));
        }
    }

    pub fn chunk(&mut self, request: &mut Followed<Tag>, at: f64, chunk: Chunk) {
        let tokens = f64::from(chunk.tokens);
        let pace = self.rounds.pace.0;
        let previous = request.last_chunk.replace(at);
        // A server that has fallen behind sends several rounds' tokens as one chunk.
        let laps = if tokens < 1.9 * self.tokens_per_chunk {
            1.0
        } else {
            (tokens / self.tokens_per_chunk).round()
        };
        // Where streams take turns, one that ends does so out of turn.
        let is_in_turn = !self.takes_turns || tokens > 0.7 * self.tokens_per_chunk;
        self.rounds.chunk(at, previous.filter(|_| is_in_turn), laps, chunk.doubt_ms.into());
        match previous {
            None => request.first_chunk = Some((at, chunk)),
            Some(from) if at - from > 2.5 * pace.unwrap_or(0.0) => {
                self.note_gap(request, from, at, chunk)
            }
            Some(_) => {}
        }
        if previous.is_some() && !chunk.is_structured {
            self.chunks = (self.chunks + 1.0).min(256.0);
            self.tokens_per_chunk +=
                (tokens.min(3.0 * self.tokens_per_chunk) - self.tokens_per_chunk) / self.chunks;
        }
        (request.last_round, self.last_chunk) = (self.rounds.count, at);
        request.chunks += 1;
        request.tokens += tokens;
    }

    fn note_gap(&self, request: &mut Followed<Tag>, from: f64, to: f64, chunk: Chunk) {
        request.gaps.push_back(Gap {
            from,
            to,
            rounds: [request.last_round, self.rounds.count],
            chunk,
        });
    }

    /// A stream has no more chunks for this engine. If it was cut at some time, its silence until then is a gap.
    pub fn dismiss(&mut self, request: &mut Followed<Tag>, cut_at: Option<f64>) {
        self.streams -= 1;
        if self.streams == 0 {
            self.rounds.close_partial(self.last_chunk);
        }
        if let Some((from, to)) = request.last_chunk.zip(cut_at) {
            self.note_gap(request, from, to, Chunk::default());
        }
    }

    /// What the server states at a stream's end says how its text relates to its tokens.
    pub fn learn_counts(&mut self, request: &Followed<Tag>, ended: &Ended) {
        if let Some(tokens) = ended.input_tokens.filter(|_| !request.prompt.has_more) {
            self.costs.learn_tokens(request.prompt.size, tokens.into());
        }
    }

    pub fn advance(&mut self, setting: Setting, requests: &mut Requests<Tag>) {
        self.takes_turns = setting.takes_turns;
        loop {
            self.release(setting, requests, false);
            let Some(reading) = self.read(setting, requests) else { break };
            self.rounds.closed.pop_front();
            self.gate.note(reading.batch, std::mem::take(&mut self.has_made_room));
            let mut caused = vec![0.0; reading.shares.len()];
            let (admitted, blocked) = self.book_waiting(&reading, setting, requests, &mut caused);
            self.book_running(&reading, setting, requests, &mut caused, blocked);
            self.runners.extend(admitted);
            for (share, ms) in reading.shares.iter().zip(caused) {
                requests[share.ticket].account.delay_caused_ms += ms;
            }
            if reading.is_plain {
                self.costs.learn_round(reading.to, reading.batch, reading.to - reading.from);
            }
            (self.booked_until, self.round_ms) = (reading.closes, reading.round_ms);
        }
        if self.rounds.closed.is_empty() {
            self.release(setting, requests, true);
        }
    }

    /// Lets go of the requests that no further round concerns. If all rounds so far are booked, that includes
    /// those for which none may come.
    fn release(&mut self, setting: Setting, requests: &mut Requests<Tag>, is_caught_up: bool) {
        let until = match is_caught_up {
            true if self.streams == 0 || setting.is_final => f64::MAX,
            true => self.booked_until.max(setting.now - LONGEST_WAIT_MS),
            false => self.booked_until,
        };
        self.release_runners(setting, requests, until);
        self.release_waiters(setting, requests, until);
    }
}
