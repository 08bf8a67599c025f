//! One engine's books. This file takes its streams' chunks, `booking` turns the steps into running totals, and
//! `settling` turns those into each request's account.

use std::collections::VecDeque;

use super::curves::{Curves, Row};
use super::events::{BYTES_PER_TOKEN, Chunk, Fate, Followed, Prompt, Ticket};
use super::fit::{FadingMean, Verdict};
use super::queue::{Holders, Limits};
use super::steps::{Load, Steps};
use super::timeline::{PrefillLog, Timeline};
use super::tuning::*;
use record::{Batch, EngineCosts};

/// What has been learnt about an engine, apart from any request.
#[derive(Clone, Default)]
pub struct Knowledge {
    pub curves: Curves,
    /// Whether prompts wait long and yet cost the streams nothing, and the curves of those waits.
    pub is_elsewhere: Verdict<LASTING_MEMORY>,
    pub waits: Curves,
    pub limits: Limits,
    /// The sums of text and of tokens in the prompts whose tokens were stated.
    stated_bytes: f64,
    stated_tokens: f64,
}

impl Knowledge {
    pub fn reads_prompts_elsewhere(&self) -> bool {
        self.is_elsewhere.holds() && self.is_elsewhere.count >= TELLING_PROMPTS as f64
    }

    pub fn bytes_per_token(&self) -> f64 {
        let (bytes, tokens) = (self.stated_bytes, self.stated_tokens);
        if tokens > 0.0 { (bytes / tokens).clamp(0.5, 20.0) } else { BYTES_PER_TOKEN }
    }
}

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
}

#[derive(Clone, Copy)]
pub struct Gap {
    pub from: f64,
    /// The engine's count of rounds at its two ends.
    pub rounds: [u64; 2],
    /// The engine went on without it.
    pub misses_rounds: bool,
    /// The stream came back with the tokens of all those rounds, so they were only held back.
    pub is_made_up: bool,
    /// Another stream missed exactly the same rounds, as those of another rank would.
    pub is_shared: bool,
    /// Its end was read late, and the engine may have sent the chunk this much earlier.
    pub doubt_ms: f64,
}

/// The requests that we could not read. Prompts are read in order, so theirs are done once a later request has output.
#[derive(Clone, Copy)]
pub struct UnreadPrompts {
    pub arrived_by: f64,
    pub prefilled_by: f64,
}

pub struct Accountant<Tag> {
    pub id: usize,
    pub name: String,
    pub known: Knowledge,
    pub steps: Steps,
    pub jobs: Vec<Job>,
    /// By their ends.
    pub spans: VecDeque<(f64, Ticket, Span)>,
    /// The latest arrival among the requests that have had output. An earlier one that still has none was passed over or
    /// is held back, so it is not the first in line.
    pub admitted_until: f64,
    /// The latest arrival among the requests that stream nothing, and that another engine could have had too.
    pub latest_stray: f64,
    pub unread: Option<UnreadPrompts>,
    pub timeline: Timeline,
    pub prefills: PrefillLog<Tag>,
    pub prefills_elsewhere: PrefillLog<Tag>,
    pub holders: Holders<Tag>,
    /// The latest steps that read no prompt: the batch of each, and its length.
    pub plain_steps: VecDeque<(Batch, f64)>,
    /// The row of the fit that is being gathered, and the time in the open round that was no prefill.
    pub row: Option<Row>,
    pub round_so_far: f64,
    pub steps_since_departure: f64,
    pub last_first_token: f64,
    /// What the latest round and step took to decode.
    pub round_ms: f64,
    pub step_ms: f64,
    pub saturation: FadingMean,
    /// When a record last carried the curves.
    pub curves_sent: f64,
}

impl<Tag: Clone + PartialEq> Accountant<Tag> {
    pub fn new(id: usize, name: String, known: Knowledge, since: f64) -> Self {
        Self {
            id,
            name,
            known,
            steps: Steps::starting_at(since),
            jobs: Vec::new(),
            spans: VecDeque::new(),
            admitted_until: f64::MIN,
            latest_stray: f64::MIN,
            unread: None,
            timeline: Timeline::starting_at(since),
            prefills: PrefillLog::EMPTY,
            prefills_elsewhere: PrefillLog::EMPTY,
            holders: Holders::EMPTY,
            plain_steps: VecDeque::new(),
            row: None,
            round_so_far: 0.0,
            steps_since_departure: f64::MAX,
            last_first_token: f64::MIN,
            round_ms: 0.0,
            step_ms: 0.0,
            saturation: FadingMean::default(),
            curves_sent: f64::MIN,
        }
    }

    #[inline]
    pub fn chunk(&mut self, ticket: Ticket, request: &mut Followed<Tag>, at: f64, chunk: Chunk) {
        match request.last_chunk.replace(at) {
            None => self.first_chunk(ticket, request, at, chunk),
            Some(_) if request.engine != Some(self.id) => {
                (request.engine, request.moved_at) =
                    (Some(self.id), Some(self.steps.first_token(at)));
            }
            Some(previous) => {
                let is_long = at - previous > PLANNED_STEPS * self.steps.pace.unwrap_or(0.0);
                // An engine that preempts can take a stream back at once, and then reads its context in a long step.
                let may_be_brief = is_long && chunk.tokens == 1 && self.known.limits.has_preempted;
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
                    self.resume(ticket, request, previous, at, chunk);
                }
            }
        }
        self.set_flowing(request, true, at);
        request.last_round = self.steps.rounds;
        request.chunks += 1;
        request.tokens += f64::from(chunk.tokens);
    }

    fn first_chunk(&mut self, ticket: Ticket, request: &mut Followed<Tag>, at: f64, chunk: Chunk) {
        let output = self.steps.first_token(at);
        request.first_chunk = Some(at);
        if request.engine.replace(self.id).is_some_and(|found_on| found_on != self.id) {
            request.moved_at = Some(output);
        }
        if request.prefilled_at.is_none() {
            let follows_opening = self.opening(request).is_some_and(|opened| output > opened);
            let was_held_back =
                chunk.is_structured || chunk.tokens > HELD_BACK_TOKENS || follows_opening;
            let kind = if was_held_back { JobKind::Unseen } else { JobKind::Seen };
            let (asked, prompt) = (request.waits_since(), request.asked.prompt);
            self.jobs.push(Job { ticket, asked, prompt, output, kind });
            self.admitted_until = self.admitted_until.max(asked);
            request.unsettled += 1;
        }
    }

    /// When its opening event came, unless that was too soon to be the engine's first output.
    pub fn opening(&self, request: &Followed<Tag>) -> Option<f64> {
        request.opened_at.filter(|opened| opened - request.waits_since() >= self.step_ms * 0.9)
    }

    /// A chunk of a stream that the latest rounds went on without.
    fn resume(
        &mut self,
        ticket: Ticket,
        request: &mut Followed<Tag>,
        from: f64,
        to: f64,
        chunk: Chunk,
    ) {
        let output = self.steps.first_token(to);
        let mut gap = Gap { misses_rounds: true, ..self.gap(request, from, chunk) };
        for (_, _, span) in self.spans.iter_mut().rev().take_while(|(end, ..)| *end >= output) {
            if let Span::Gap(other) = span
                && other.rounds[0] == gap.rounds[0]
            {
                (other.is_shared, gap.is_shared) = (true, true);
            }
        }
        self.add_span(to, ticket, request, Span::Gap(gap));
        if !gap.is_made_up {
            // Some of its context may still be cached, but less than of any prompt, and the less the longer it was out.
            let size = request.context() * BYTES_PER_TOKEN;
            let prompt =
                Prompt { size, shared: size / 2.0, age: (to - from) * 1e9, has_more: false };
            self.jobs.push(Job { ticket, asked: from, prompt, output, kind: JobKind::Again });
            request.unsettled += 1;
        }
    }

    fn gap(&self, request: &Followed<Tag>, from: f64, chunk: Chunk) -> Gap {
        let rounds = [request.last_round, self.steps.rounds];
        let missed_tokens = (rounds[1] - rounds[0]) as f64 * self.steps.tokens_per_chunk();
        let is_made_up = chunk.is_structured
            || (chunk.tokens > 1 && 3.0 * f64::from(chunk.tokens) > missed_tokens);
        let misses_rounds = rounds[1] - rounds[0] >= MISSED_ROUNDS;
        Gap {
            from,
            rounds,
            misses_rounds,
            is_made_up,
            is_shared: false,
            doubt_ms: chunk.doubt_ms.into(),
        }
    }

    pub fn add_span(&mut self, end: f64, ticket: Ticket, request: &mut Followed<Tag>, span: Span) {
        request.unsettled += 1;
        self.spans
            .insert(self.spans.partition_point(|(other, ..)| *other <= end), (end, ticket, span));
    }

    #[inline]
    fn set_flowing(&mut self, request: &mut Followed<Tag>, is_flowing: bool, at: f64) {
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
    pub fn leave(&mut self, ticket: Ticket, request: &mut Followed<Tag>, at: f64) {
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
        // A chat template adds some tokens to any prompt, so a short one says little about its text.
        let prompt = request.asked.prompt;
        if let Some(tokens) = request.ending.and_then(|ended| ended.input_tokens)
            && prompt.size >= 512.0
            && !prompt.has_more
        {
            let known = &mut self.known;
            known.stated_bytes = 0.998 * known.stated_bytes + prompt.size;
            known.stated_tokens = 0.998 * known.stated_tokens + f64::from(tokens);
        }
    }

    /// In the server's own tokens, and for one step.
    pub fn costs(&self, with_curves: bool) -> Option<EngineCosts> {
        let Knowledge { curves, waits, .. } = &self.known;
        let mut model = curves.model.clone().filter(|_| curves.is_telling())?;
        let prefill_elsewhere = self.known.reads_prompts_elsewhere();
        if prefill_elsewhere {
            model.prefill = waits.model.as_ref().and_then(|it| it.prefill.clone());
        }
        let tokens = BYTES_PER_TOKEN / self.known.bytes_per_token();
        let mut model = model.scaled(1.0 / self.steps.steps_per_round(), 1.0, tokens);
        let short = |value: f64| (value * 1e3).round() / 1e3;
        let stated =
            EngineCosts { speed: Some(short(curves.speed())), prefill_elsewhere, ..model.stated() };
        model.numbers().for_each(|number| *number = short(*number));
        Some(EngineCosts { curves: with_curves.then(|| model.into()), ..stated })
    }

    /// Near one when more traffic would mostly queue. Time in which nothing ran counts as zero.
    pub fn saturation(&self, now: f64) -> Option<f64> {
        let is_idle = self.steps.load.batch.sequences + self.steps.load.waiting < 0.5;
        let idle_ms = if is_idle { (now - self.steps.cut_at).max(0.0) } else { 0.0 };
        let mean = self.saturation.with(0.0, idle_ms).mean();
        self.known.curves.is_telling().then(|| (mean * 1e3).round() / 1e3)
    }
}

/// What a request adds to its engine while it runs.
pub fn load_of<Tag>(request: &Followed<Tag>) -> Load {
    let sequences = request.sequences();
    let batch = Batch { sequences, context: sequences * request.context() };
    let assumed = if request.engine.is_none() { sequences } else { 0.0 };
    Load { streams: request.is_flowing.into(), batch, assumed, waiting: 0.0 }
}
