//! Takes the chunks of one engine's streams, and notes what has yet to be explained: the engine's steps, the prefill
//! before each first token, and each stream's long gaps.

use std::collections::VecDeque;

use super::events::{BYTES_PER_TOKEN, Chunk, Fate, Followed, Prompt, Requests, Ticket};
use super::knowledge::{Knowledge, work_of};
use super::queue::Limits;
use super::steps::{Load, Steps};
use super::tuning::*;
use record::Batch;

/// A prefill on this engine, of which the steps have yet to be booked.
#[derive(Clone, Copy)]
pub struct Job {
    pub ticket: Ticket,
    pub asked: f64,
    pub prompt: Prompt,
    /// The end of the step that gave its output.
    pub output: f64,
    pub kind: JobKind,
}

impl Job {
    /// That of a request which has shown no output.
    pub fn unseen<Tag>(ticket: Ticket, request: &Followed<Tag>) -> Self {
        let (asked, prompt) = (request.waits_since(), request.asked.prompt);
        Self { ticket, asked, prompt, output: f64::MAX, kind: JobKind::Unseen }
    }

    /// Whether a step that has been booked already read a part of its prompt.
    pub fn has_begun<Tag>(&self, requests: &Requests<Tag>) -> bool {
        requests[self.ticket].prefill.began.is_some()
    }

    /// Whether no first token showed it and the search for it failed, so that it was booked far too few `ms`.
    pub fn was_not_found(self, ms: f64, step_ms: f64, known: &Knowledge) -> bool {
        if self.kind != JobKind::Unseen {
            return false;
        }
        let expected = work_of(&known.curves, self.prompt, 0.0, step_ms).hit;
        // Until prompts have been timed, the expected cost is a guess, and any slow steps may have been this prefill.
        let enough = if known.curves.knows_prefill() { f64::MAX } else { step_ms };
        // A prompt that costs less than a step can leave no trace.
        expected > step_ms && ms < enough.min(LIKE_NEXT_STEP * expected)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum JobKind {
    /// Its first token came at once.
    Seen,
    /// The stream was preempted, and its context is read again.
    Again,
    /// Nothing shows when it ended, since its output was held back or not streamed, or its client gave up.
    Unseen,
    /// It has had no output yet, and a record cannot wait for that.
    Unfinished,
}

/// A part of a request's life, which is settled once the steps up to its end are booked.
#[derive(Clone, Copy)]
pub enum Span {
    /// Its decoding, from the end of its prefill unless it came from another engine.
    Run {
        from: Option<f64>,
    },
    Gap(Gap),
    /// One of its several sequences ended, which made room for another.
    SequenceEnded,
}

#[derive(Clone, Copy)]
pub struct Gap {
    pub from: f64,
    /// The engine's count of rounds at its two ends.
    pub rounds: [u64; 2],
    /// The engine went on without it.
    pub misses_rounds: bool,
    /// The stream came back with the tokens of all those rounds, so they were only held back.
    pub was_held_back: bool,
    /// Another stream missed the same rounds, as those of another rank would.
    pub is_shared: bool,
    /// Its end was read late, and the engine may have sent the chunk this much earlier.
    pub doubt_ms: f64,
}

pub struct Streams {
    pub engine: usize,
    pub steps: Steps,
    pub jobs: Vec<Job>,
    /// By their ends.
    pub spans: VecDeque<(f64, Ticket, Span)>,
    /// The latest arrival among the requests that have had output.
    admitted_until: f64,
    /// Under a stream interval, some streams lately stood still without the rest, and not as in a preemption. Ranks do that,
    /// and with an interval they cannot be told apart. So until this instant, these count as the streams of several engines.
    pub split_until: f64,
    /// How long such a split is believed.
    split_ms: f64,
}

impl Streams {
    pub fn new(engine: usize, since: f64) -> Self {
        let (steps, jobs, spans) = (Steps::starting_at(since), Vec::new(), VecDeque::new());
        Self {
            engine,
            steps,
            jobs,
            spans,
            admitted_until: f64::MIN,
            split_until: f64::MIN,
            split_ms: 0.0,
        }
    }

    #[inline]
    pub fn chunk<Tag>(
        &mut self,
        ticket: Ticket,
        request: &mut Followed<Tag>,
        at: f64,
        chunk: Chunk,
        limits: &Limits,
    ) {
        if chunk.sequences != request.running {
            self.change_sequences(ticket, request, chunk.sequences, at);
        }
        match request.last_chunk.replace(at) {
            None => self.first_chunk(ticket, request, at, chunk),
            Some(_) if request.engine != Some(self.engine) => {
                (request.engine, request.moved_at) =
                    (Some(self.engine), Some(self.steps.first_token(at)));
            }
            Some(previous) => {
                let is_long = at - previous > PLANNED_STEPS * self.steps.pace.unwrap_or(0.0);
                // An engine that preempts can take a stream back at once, and then reads its context in a long step.
                let may_be_brief = is_long && chunk.tokens == 1 && limits.has_preempted;
                let is_left_out = self.steps.rounds - request.last_round
                    >= if may_be_brief { 2 } else { MISSED_ROUNDS };
                if request.is_flowing && !is_left_out {
                    let is_last = request.ending.is_some() && at >= request.latest_told;
                    self.steps.chunk(at, previous, chunk, is_last);
                    if is_long {
                        let gap = self.gap(request, previous, chunk);
                        self.add_span(at, ticket, request, Span::Gap(gap));
                    }
                } else {
                    self.resume(ticket, request, previous, at, chunk, limits);
                }
            }
        }
        self.set_flowing(request, true, at);
        request.last_round = self.steps.rounds;
        request.chunks += 1;
        request.tokens += f64::from(chunk.tokens);
        request.running_sum += f64::from(chunk.sequences);
    }

    fn change_sequences<Tag>(
        &mut self,
        ticket: Ticket,
        request: &mut Followed<Tag>,
        running: u16,
        at: f64,
    ) {
        if let Some(previous) = request.last_chunk.filter(|_| running < request.running) {
            self.add_span(previous, ticket, request, Span::SequenceEnded);
        }
        let before = load_of(request);
        request.running = running;
        if request.is_flowing {
            self.steps.count_load_until(at);
            self.steps.load.add(before, -1.0);
            self.steps.load.add(load_of(request), 1.0);
        }
    }

    fn first_chunk<Tag>(
        &mut self,
        ticket: Ticket,
        request: &mut Followed<Tag>,
        at: f64,
        chunk: Chunk,
    ) {
        let output = self.steps.first_token(at);
        (request.first_chunk, request.engine) = (Some(at), Some(self.engine));
        if request.prefilled_at.is_none() {
            // vLLM sends the role and the first token in two writes, of one step.
            let follows_opening =
                self.opening(request).is_some_and(|opened| output > opened + self.steps.slack());
            let was_held_back =
                chunk.is_structured || chunk.tokens > HELD_BACK_TOKENS || follows_opening;
            let kind = if was_held_back { JobKind::Unseen } else { JobKind::Seen };
            let job = Job { output, kind, ..Job::unseen(ticket, request) };
            self.jobs.push(job);
            self.admitted_until = self.admitted_until.max(job.asked);
            request.unsettled += 1;
        }
    }

    /// When its opening event came, unless that was too soon to be the engine's first output.
    pub fn opening<Tag>(&self, request: &Followed<Tag>) -> Option<f64> {
        request
            .opened_at
            .filter(|opened| opened - request.waits_since() >= 0.9 * self.steps.step_ms())
    }

    /// A chunk of a stream that the latest rounds went on without.
    fn resume<Tag>(
        &mut self,
        ticket: Ticket,
        request: &mut Followed<Tag>,
        from: f64,
        to: f64,
        chunk: Chunk,
        limits: &Limits,
    ) {
        let output = self.steps.first_token(to);
        let mut gap = Gap { misses_rounds: true, ..self.gap(request, from, chunk) };
        // With a stream interval, streams that stop and go on together show it at different steps of a round.
        let has_interval = self.steps.takes_turns();
        let spread = u64::from(has_interval);
        let since = output - spread as f64 * self.steps.step_ms() * self.steps.steps_per_round();
        for (_, _, span) in self.spans.iter_mut().rev().take_while(|(end, ..)| *end >= since) {
            if let Span::Gap(other) = span
                && other.rounds[0].abs_diff(gap.rounds[0]) <= spread
            {
                (other.is_shared, gap.is_shared) = (true, true);
            }
        }
        self.add_span(to, ticket, request, Span::Gap(gap));
        if !gap.was_held_back {
            // With at most two other streams, memory is unlikely to be short, so a lone stall is taken for a rank's too.
            if has_interval && (gap.is_shared || self.steps.load.streams < SEVERAL) {
                let context = self.steps.load.batch.context + request.context();
                self.note_split(to, limits.may_fill_memory(context));
            }
            let prompt = Prompt { size: request.context() * BYTES_PER_TOKEN, ..Prompt::default() };
            self.jobs.push(Job { ticket, asked: from, prompt, output, kind: JobKind::Again });
            request.unsettled += 1;
        }
    }

    /// Quiet ranks seldom show themselves, so a split that comes back is believed for longer each time. That does not hold for
    /// one that `may_be_preemption`, which comes back as long as memory is short.
    fn note_split(&mut self, at: f64, may_be_preemption: bool) {
        if may_be_preemption {
            self.split_until = self.split_until.max(at + AT_WORK_MS);
            return;
        }
        self.split_ms = match at - self.split_until {
            ..=0.0 => self.split_ms.max(AT_WORK_MS),
            ..=PEAK_HALF_LIFE_MS => (4.0 * self.split_ms).clamp(AT_WORK_MS, PEAK_HALF_LIFE_MS),
            _ => AT_WORK_MS,
        };
        self.split_until = self.split_until.max(at + self.split_ms);
    }

    fn gap<Tag>(&self, request: &Followed<Tag>, from: f64, chunk: Chunk) -> Gap {
        let rounds = [request.last_round, self.steps.rounds];
        let missed_tokens = (rounds[1] - rounds[0]) as f64 * self.steps.tokens_per_chunk();
        let was_held_back = chunk.is_structured
            || (f64::from(chunk.tokens) > self.steps.steps_per_round()
                && 3.0 * f64::from(chunk.tokens) > missed_tokens);
        let misses_rounds = rounds[1] - rounds[0] >= MISSED_ROUNDS;
        Gap {
            from,
            rounds,
            misses_rounds,
            was_held_back,
            is_shared: false,
            doubt_ms: chunk.doubt_ms.into(),
        }
    }

    /// Whether a request that has had no output is no longer first in line, since one that came after it has had some. It may
    /// be kept out, or its output held back. Being overtaken while it is tokenized does not count.
    pub fn has_passed<Tag>(&self, request: &Followed<Tag>, known: &Knowledge) -> bool {
        let tokenizing = known.tokenizing_ms(request.asked.prompt, self.steps.step_ms());
        request.waits_since() + tokenizing < self.admitted_until
    }

    /// When the latest sequence that has yet to be settled left, up to this `instant`.
    pub fn last_departure_before(&self, instant: f64) -> Option<f64> {
        let before = self.spans.iter().take_while(|(end, ..)| *end <= instant);
        before.filter(|(.., span)| !matches!(span, Span::Gap(_))).last().map(|(end, ..)| *end)
    }

    fn add_span<Tag>(&mut self, end: f64, ticket: Ticket, request: &mut Followed<Tag>, span: Span) {
        request.unsettled += 1;
        self.spans
            .insert(self.spans.partition_point(|(other, ..)| *other <= end), (end, ticket, span));
    }

    #[inline]
    fn set_flowing<Tag>(&mut self, request: &mut Followed<Tag>, is_flowing: bool, at: f64) {
        if std::mem::replace(&mut request.is_flowing, is_flowing) != is_flowing {
            if !is_flowing && self.steps.load.streams < 1.5 {
                self.steps.cut(at);
            }
            self.steps.count_load_until(at);
            let load = Load { streams: 1.0, ..load_of(request) };
            self.steps.load.add(load, if is_flowing { 1.0 } else { -1.0 });
        }
    }

    /// A request that ran here has ended, or its chunks are no longer this engine's.
    pub fn leave<Tag>(&mut self, ticket: Ticket, request: &mut Followed<Tag>, at: f64) {
        let mut end = at;
        if let Some(last) = request.last_chunk.filter(|_| request.asked.streams) {
            if request.ended_at.is_some() && request.fate() == Some(Fate::Cut) {
                let gap = self.gap(request, last, Chunk::default());
                self.add_span(at, ticket, request, Span::Gap(gap));
            } else {
                end = self.steps.end_of_step_with(last);
            }
        }
        self.set_flowing(request, false, at);
        self.add_span(end, ticket, request, Span::Run { from: request.moved_at });
    }
}

/// What a request adds to its engine while it runs.
pub fn load_of<Tag>(request: &Followed<Tag>) -> Load {
    let sequences = if request.running > 0 { request.running.into() } else { request.sequences() };
    let batch = Batch { sequences, context: sequences * request.context() };
    let assumed = if request.engine.is_none() || request.is_assumed { sequences } else { 0.0 };
    Load { streams: request.is_flowing.into(), batch, assumed, waiting: 0.0 }
}
