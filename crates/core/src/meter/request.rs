//! Follows the sequences of one request, and decides its outcome.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bounds::{Bounds, Tolerance};
use super::ending::Ending;
use super::measurement::Measurement;
use super::samples::Samples;
use super::sequence::{self, Sequence};
use super::trace::{Chunk, TOGETHER};
use super::transcript::Transcript;
use crate::dialect::{Ask, Fact, Repeats, Sort, Wants};
use base::budget::Budget;
use base::time::{Arrival, Span, Stamp};
use record::{Outcome, Record, ServerTiming, TokenSource, Unmeasured, Usage, clip, millis};

/// What a fact led to, where the pipeline or the observer has to know.
pub enum Effect {
    /// The server has given the request an id.
    Named,
    /// The reply has named its worker.
    Worker(String),
    /// The first event that is about the output, and holds none.
    OutputOpened,
    /// Only a chunk of the leading sequence has a size, since that sequence stands for the others in an engine's steps.
    Chunk(Samples, Option<ChunkSize>),
    Ended(Ending),
}

#[derive(Clone, Copy, Default)]
pub struct ChunkSize {
    /// As stated, or else as its text suggests.
    pub tokens: u16,
    pub is_structured: bool,
    /// How many of its request's sequences are running. An engine starts and ends each by itself.
    pub sequences: u16,
}

impl ChunkSize {
    fn of(chunk: Chunk, sequences: &[Sequence]) -> Self {
        let is_structured = chunk.sort == Some(Sort::Structured);
        let by_text = if is_structured { chunk.size.bytes / 4 } else { chunk.size.words };
        let tokens = if chunk.is_stated { chunk.tokens } else { by_text.into() };
        let running = sequences.iter().filter(|it| it.has_chunks() && it.finished_at().is_none());
        let sequences = running.count().clamp(1, u16::MAX.into()) as u16;
        Self { tokens: tokens.clamp(1, u16::MAX.into()) as u16, is_structured, sequences }
    }
}

/// What the request asked for.
#[derive(Default)]
struct Asked {
    sequences: u32,
    hidden_candidates: bool,
    longest_stop: u32,
    repeats: Repeats,
    input_ids: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Output {
    #[default]
    Followed,
    /// So far there may have been only events that the dialect does not know.
    PartlyForeign,
    /// Its output is no longer followed. Its usage and its end marker are still read.
    Lost,
}

/// Measures one request.
#[derive(Default)]
pub struct Meter {
    start: Arrival,
    tolerance: Tolerance,
    stream: bool,
    /// Arrival times no longer show the server's pace.
    has_lost_timing: bool,
    output: Output,
    asked: Asked,
    max_sequences: usize,
    /// The limit and budget for each sequence's text, if a tokenizer wants it.
    transcripts: Option<(usize, Arc<Budget>)>,
    /// Ordered by index.
    sequences: SmallVec<[Sequence; 1]>,
    /// The index of the sequence whose chunks stand for all. See [`Self::leads`].
    lead: Option<u32>,
    id: Option<Box<str>>,
    response_id: Option<Box<str>>,
    server_timing: Option<Box<ServerTiming>>,
    usage: Usage,
    usage_is_partial: bool,
    is_placed: bool,
    unmeasured: Option<Unmeasured>,
}

impl Asked {
    fn of(ask: &Ask) -> Self {
        let Ask { sequences, hidden_candidates, longest_stop, repeats, input_ids, .. } = *ask;
        Self { sequences, hidden_candidates, longest_stop, repeats, input_ids }
    }
}

impl Meter {
    pub fn new(start: Arrival, max_sequences: usize, tolerance: Tolerance) -> Self {
        let asked = Asked::of(&Ask::default());
        Self { start, tolerance, asked, max_sequences, ..Self::default() }
    }

    pub fn set_stream(&mut self, stream: bool) {
        self.stream = stream;
    }

    fn follows_output(&self) -> bool {
        self.output != Output::Lost
    }

    /// `at`, unless times have been lost.
    fn timed(&self, at: Arrival) -> Option<Arrival> {
        (!self.has_lost_timing).then_some(at)
    }

    pub fn asked(&mut self, ask: &Ask) {
        self.stream = ask.stream;
        self.asked = Asked::of(ask);
        self.id = ask.id.as_deref().map(|id| clip(id).into());
        if let Some(reason) = ask.unmeasured {
            self.lose_track(reason);
        } else if ask.sequences as usize > self.max_sequences {
            self.lose_track(Unmeasured::TooManySequences);
        }
    }

    pub fn keep_text(&mut self, limit: usize, budget: &Arc<Budget>) {
        if self.asked.repeats == Repeats::Nothing {
            self.transcripts = Some((limit, Arc::clone(budget)));
        }
    }

    /// The client's, or else the server's.
    pub fn id(&self) -> Option<&str> {
        self.id.as_deref().or(self.response_id.as_deref())
    }

    pub fn wants(&self) -> Wants {
        Wants { id: self.response_id.is_none(), text: self.transcripts.is_some() }
    }

    pub fn unmeasured(&self) -> Option<Unmeasured> {
        self.unmeasured
    }

    /// An opening event, such as a role, does not end this wait.
    pub fn awaits_first_token(&self) -> bool {
        self.unmeasured.is_none() && !self.sequences.iter().any(Sequence::has_chunks)
    }

    /// From here on, times are left out. Counts and the outcome still hold.
    pub fn lose_timing(&mut self, reason: Unmeasured) {
        self.unmeasured.get_or_insert(reason);
        self.has_lost_timing = true;
    }

    /// From here on, output is not followed. Samples that were taken stay.
    pub fn lose_track(&mut self, reason: Unmeasured) {
        self.unmeasured.get_or_insert(reason);
        self.output = Output::Lost;
        // A running total would stop here, and then be too low.
        self.usage.output_tokens = None;
        self.sequences.iter_mut().for_each(|sequence| sequence.transcript = None);
    }

    /// No part of a reply comes before its request. A socket that was read late cannot know that.
    pub fn within_request(&self, at: Arrival) -> Arrival {
        let floor = self.start.latest;
        Arrival { earliest: at.earliest.max(floor), latest: at.latest.max(floor) }
    }

    /// `arrival` has been through `within_request`.
    pub fn apply(&mut self, fact: Fact, arrival: Arrival) -> Option<Effect> {
        let Self { start, stream, tolerance, .. } = *self;
        let (at, timed) = (arrival.latest, self.timed(arrival));
        match fact {
            Fact::Output { index, content, tokens } => {
                let counts_prompt = self.asked.repeats == Repeats::TextAndTokens;
                let is_first = self.sequences.is_empty();
                let sequence = self.sequence(index, at)?;
                let Some(chunk) = sequence.count(content, tokens).filter(|_| stream) else {
                    sequence.counts_prompt = counts_prompt;
                    return is_first.then_some(Effect::OutputOpened);
                };
                let samples = sequence.chunk(chunk, start, timed, tolerance);
                let size = self.leads(index, at).then(|| ChunkSize::of(chunk, &self.sequences));
                return Some(Effect::Chunk(samples, size));
            }
            Fact::Audio => {
                let sequence = self.sequence(0, at)?;
                let chunk = sequence.audio(at, stream)?;
                return Some(Effect::Chunk(sequence.chunk(chunk, start, timed, tolerance), None));
            }
            Fact::Text { index, text } => {
                self.transcribe(index, at, |transcript| transcript.append(&text.bytes()));
            }
            Fact::Snapshot { index, text } => {
                self.transcribe(index, at, |transcript| transcript.snapshot(&text.bytes()));
            }
            Fact::Worker(name) if !std::mem::replace(&mut self.is_placed, true) => {
                return Some(Effect::Worker(clip(name)));
            }
            Fact::Worker(_) => {}
            Fact::Sequence { index } => {
                let is_first = self.sequences.is_empty();
                self.sequence(index, at)?.open(at);
                return is_first.then_some(Effect::OutputOpened);
            }
            Fact::Reasons { index } => self.sequence(index, at)?.reasons(),
            Fact::SequenceTokens { index, tokens } => {
                self.sequence(index, at)?.final_tokens = Some(tokens);
            }
            Fact::Finished { index, finish } => self.sequence(index, at)?.finish(finish, at),
            Fact::Unindexed { listed } if listed < self.asked.sequences as usize => {
                self.lose_track(Unmeasured::AmbiguousSequence);
            }
            Fact::Tangled => self.lose_track(Unmeasured::AmbiguousSequence),
            Fact::Id(id) if self.response_id.is_none() => {
                self.response_id = Some(clip(id).into());
                return Some(Effect::Named);
            }
            Fact::Timing(timing) => {
                let stated = self.server_timing.get_or_insert_default();
                **stated = timing.or(**stated);
            }
            Fact::EndIfFinished if self.all_finished_at().is_some() => {
                return Some(Effect::Ended(Ending::Marked));
            }
            Fact::Id(_)
            | Fact::IsStream(_)
            | Fact::Unindexed { .. }
            | Fact::EndIsMarked
            | Fact::EndIfFinished => {}
            Fact::Usage(usage) => self.usage = usage.or(self.usage),
            Fact::UsageIsPartial => self.usage_is_partial = true,
            Fact::PromptWasText => self.asked.input_ids = None,
            Fact::Foreign if self.follows_output() => self.output = Output::PartlyForeign,
            Fact::Foreign => {}
            Fact::Acknowledged => return Some(Effect::Ended(Ending::Acknowledged)),
            Fact::Failed(fault) => {
                return Some(Effect::Ended(Ending::Reported(fault, "the reply reported an error")));
            }
            Fact::End => return Some(Effect::Ended(Ending::Marked)),
        }
        None
    }

    /// The first sequence to have a chunk leads. Once it has finished, the first with a chunk from a later step takes over.
    fn leads(&mut self, index: u32, at: Stamp) -> bool {
        let has_finished = |lead: u32| {
            let position = self.sequences.binary_search_by_key(&lead, Sequence::index).ok();
            let finished = position.and_then(|position| self.sequences[position].finished_at());
            finished.is_some_and(|finished| at.after(finished) >= TOGETHER)
        };
        let leads = self.lead.is_none_or(|lead| lead == index || has_finished(lead));
        if leads {
            self.lead = Some(index);
        }
        leads
    }

    fn transcribe(
        &mut self,
        index: u32,
        at: Stamp,
        write: impl FnOnce(&mut Transcript) -> Option<()>,
    ) {
        if self.transcripts.is_some()
            && let Some(sequence) = self.sequence(index, at)
            && sequence.transcript.as_deref_mut().and_then(write).is_none()
        {
            // Part of a text would give a wrong count, so the count falls back.
            sequence.transcript = None;
        }
    }

    fn sequence(&mut self, index: u32, at: Stamp) -> Option<&mut Sequence> {
        if !self.follows_output() {
            return None;
        }
        let position = match self.sequences.binary_search_by_key(&index, Sequence::index) {
            Ok(position) => position,
            Err(_) if self.sequences.len() >= self.max_sequences => {
                self.lose_track(Unmeasured::TooManySequences);
                return None;
            }
            Err(position) => {
                let text = self.transcripts.as_ref();
                let transcript =
                    text.map(|(limit, budget)| Box::new(Transcript::new(*limit, budget)));
                self.sequences.insert(position, Sequence::new(index, at, transcript));
                position
            }
        };
        self.sequences.get_mut(position)
    }

    /// When the last sequence finished, if all that were asked for did.
    pub fn all_finished_at(&self) -> Option<Stamp> {
        let mut finishes = self.sequences.iter().map(Sequence::finished_at);
        let last = finishes.try_fold(Stamp::default(), |last, at| Some(last.max(at?)))?;
        let has_all = self.sequences.len() >= self.asked.sequences.max(1) as usize;
        (has_all && self.follows_output()).then_some(last)
    }

    fn did_nothing(&self) -> bool {
        let did_something =
            |sequence: &Sequence| sequence.has_chunks() || sequence.finished_at().is_some();
        !self.sequences.iter().any(did_something)
    }

    /// Decides the outcome and when the request ended.
    fn conclude(
        &mut self,
        ending: Ending,
        at: Arrival,
    ) -> (Outcome, Option<&'static str>, Arrival) {
        let understood_nothing = self.sequences.is_empty() && self.usage == Usage::default();
        let has_failed = matches!(ending, Ending::Failed(..) | Ending::Reported(..));
        if self.output == Output::PartlyForeign && understood_nothing && !has_failed {
            self.lose_track(Unmeasured::MalformedReply);
        }
        let has_chunks = self.sequences.iter().any(Sequence::has_chunks);
        match (ending, self.all_finished_at()) {
            // A request that has had output was accepted, whatever the error calls itself.
            (Ending::Reported(_, cause), _) if has_chunks => {
                (Outcome::UpstreamError, Some(cause), at)
            }
            (Ending::Reported(_, cause), _) => (ending.outcome(), Some(cause), at),
            (Ending::Acknowledged, _) => {
                (Outcome::Rejected, Some("the upstream only acknowledged the request"), at)
            }
            (Ending::Marked, None)
                if self.stream && self.follows_output() && self.did_nothing() =>
            {
                (Outcome::Truncated, Some("the reply ended without output"), at)
            }
            (Ending::Failed(outcome, cause), _) => (outcome, Some(cause), at),
            (Ending::ClientLeft, Some(finished)) => (Outcome::Ok, None, finished.into()),
            (Ending::ClientLeft, None) => (Outcome::Cancelled, Some("the client left"), at),
            (Ending::BodyEnded, None) if self.follows_output() => {
                (Outcome::Truncated, Some("the reply ended without finishing"), at)
            }
            (Ending::BodyEnded | Ending::Marked, _) => (Outcome::Ok, None, at),
            (Ending::Evicted, _) => {
                self.lose_timing(Unmeasured::NoFinalMessage);
                (Outcome::Ok, None, at)
            }
            (Ending::Unfollowed(reason), _) => {
                self.lose_timing(reason);
                (Outcome::Unknown, None, at)
            }
        }
    }

    /// Ends the request. `accepted` if the reply had a status of success.
    pub fn finish(mut self, ending: Ending, at: Arrival, accepted: bool) -> Measurement {
        let (outcome, cause, end) = self.conclude(ending, self.within_request(at));

        if !accepted && self.unmeasured == Some(Unmeasured::MalformedRequest) {
            // The server rejected the request that we could not read, so there was nothing to measure.
            self.unmeasured = None;
        }
        let lower_bound: u64 = self.sequences.iter().map(Sequence::lower_bound).sum();
        let several = self.asked.sequences > 1 || self.sequences.iter().any(|s| s.index() > 0);
        let is_below_bound = self.usage.output_tokens.is_some_and(|n| u64::from(n) < lower_bound);

        let end = self.timed(end);
        let tolerance = self.tolerance;
        let stated = Usage { unlabelled_reasoning: None, ..self.usage };
        let input_tokens = self.usage.input_tokens.or(self.asked.input_ids);
        let duration = end.map(|end| end.latest.after(self.start.latest));
        let figures = Record {
            outcome,
            error: cause.map(Into::into),
            stream: self.stream,
            response_id: self.response_id.take().map(String::from),
            duration_ms: duration.map(millis),
            duration_bounds_ms: end.map(|end| Bounds::between(self.start, end).as_millis()),
            unmeasured: self.unmeasured,
            usage: (stated != Usage::default()).then_some(stated),
            usage_partial: self.usage_is_partial || (several && is_below_bound),
            input_tokens,
            input_token_source: input_tokens.map(|_| TokenSource::Server),
            server_timing: self.server_timing.as_deref().copied(),
            sequences_requested: self.asked.sequences,
            ..Record::default()
        };

        let whole = sequence::Whole {
            start: self.start,
            // A total is a sequence's count only where there can be no other sequence.
            usage: if several || self.asked.hidden_candidates {
                Usage::default()
            } else {
                self.usage
            },
            bills_reasoning: self.usage.thought_tokens() > Some(0),
            succeeded: outcome == Outcome::Ok,
            timed_until: end,
            tolerance,
            is_followed: self.follows_output(),
        };
        // Collecting would leave room for four, which the record then keeps while it waits for its explanation.
        let mut sequences = Vec::with_capacity(self.sequences.len());
        sequences.extend(self.sequences.into_iter().map(|sequence| sequence.close(&whole)));
        let duration = duration.unwrap_or(Span::ZERO);
        Measurement {
            figures,
            duration,
            sequences,
            longest_stop: self.asked.longest_stop,
            tolerance,
        }
    }
}
