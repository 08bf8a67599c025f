//! Tells `engine` what each request's progress means to it, and writes its statement into the record.

use super::completed::Completed;
use super::event::{Asked, End};
use super::inference::{Inference, Slot};
use super::name::{Name, UNKNOWN_MODEL};
use super::origin::Origin;
use crate::engine::cache::{Comparison, History, MissJudge};
use crate::engine::{self, Fate, Statement};
use crate::meter::ChunkSize;
use base::config::Config;
use base::time::{Arrival, Stamp};
use record::Outcome;

/// The hashes of recent prompts may take this share of `limits.memory`.
const MEMORY_FOR_HASHES: usize = 32;

/// What the pipeline keeps about one request's explanation.
#[derive(Default)]
pub struct Case {
    /// While the explainer follows it.
    pub slot: Option<Slot>,
    pub statement: Option<Box<Statement<Name>>>,
    comparison: Option<Box<Comparison>>,
    /// Its chunks show its engine's steps.
    shows_steps: bool,
}

pub struct Explaining {
    pub inference: Inference,
    pub history: History,
    misses: MissJudge,
}

impl Explaining {
    pub fn new(config: &Config) -> Self {
        let history = History::new(config.limits.memory.bytes() / MEMORY_FOR_HASHES);
        Self { inference: Inference::default(), history, misses: MissJudge::default() }
    }

    pub fn open(&mut self, name: &Name) -> Case {
        Case { slot: Some(self.inference.open(name)), ..Case::default() }
    }

    #[inline]
    pub fn tell(&mut self, case: &Case, at: Stamp, event: engine::Event) {
        if let Some(slot) = case.slot {
            self.inference.tell(slot, at.as_millis(), event);
        }
    }

    /// `is_followed` unless its output will not be followed.
    pub fn asked(
        &mut self,
        case: &mut Case,
        name: &Name,
        origin: &Origin,
        asked: &Asked,
        is_followed: bool,
        at: Stamp,
    ) {
        let description = &asked.description;
        let mut prompt = engine::Prompt { size: asked.rough_size, ..Default::default() };
        let model = description.model.as_deref().unwrap_or(UNKNOWN_MODEL);
        let operation = description.dialect.operation;
        if let Some(digest) =
            asked.digest.as_ref().filter(|_| case.slot.is_some() && operation.streams_tokens())
        {
            let session = origin.session.as_deref().or(digest.session.as_deref());
            let ours = || format!("s-{:08x}-{}", name.run, name.link.key);
            let comparison = self.history.note(digest, model, session, at.as_millis(), ours);
            (prompt, case.comparison) = (comparison.prompt, Some(Box::new(comparison)));
        } else if case.slot.is_some() && operation.streams_tokens() {
            self.history.note_unread(prompt.size, at.as_millis());
        }
        case.shows_steps = is_followed && description.stream && operation.streams_tokens();
        let asked = engine::Asked {
            model: model.into(),
            prompt,
            sequences: asked.sequences,
            streams: case.shows_steps,
        };
        self.tell(case, at, engine::Event::Asked(Box::new(asked)));
    }

    #[inline]
    pub fn chunk(
        &mut self,
        case: &Case,
        arrival: Arrival,
        ChunkSize { tokens, is_structured, sequences }: ChunkSize,
    ) {
        if case.shows_steps {
            let doubt_ms = arrival.width().as_nanos().cast_signed() as f32 / 1e6;
            self.tell(
                case,
                arrival.latest,
                engine::Event::Chunk(engine::Chunk { tokens, is_structured, sequences, doubt_ms }),
            );
        }
    }

    pub fn stop_following(&mut self, case: &mut Case, at: Stamp) {
        if std::mem::take(&mut case.shows_steps) {
            self.tell(case, at, engine::Event::Unfollowed);
        }
    }

    /// `end` is `None` if its observer was lost.
    pub fn ended(&mut self, case: &Case, end: Option<&End>, at: Stamp) {
        let fate = match end.map(|end| end.outcome) {
            Some(Outcome::Ok) => Fate::Served,
            Some(Outcome::Rejected | Outcome::Overloaded) => Fate::Refused,
            _ => Fate::Cut,
        };
        let input_tokens = end.and_then(|end| end.usage?.input_tokens);
        self.tell(case, at, engine::Event::Ended(engine::Ended { fate, input_tokens }));
    }

    pub fn write_into(&mut self, case: &Case, completed: &mut Completed, start: Stamp) {
        let record = &mut completed.record;
        let Some(statement) = &case.statement else {
            record.ttft_parts = engine::stated_parts(record);
            return;
        };
        statement.write_into(record, start.as_millis(), Name::settled);
        let named = statement.culprits().into_iter().take(record.delayed_by.len());
        completed.culprits = named.map(|(name, _)| name.link).collect();
        if let Some(comparison) = &case.comparison {
            self.misses.write_into(record, comparison, statement, start.as_millis());
        }
    }
}
