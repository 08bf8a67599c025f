//! Turns recorded traffic into jobs, in the order of its arrivals.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};

use super::Options;
use super::job::{Facts, FollowUp, Job};
use crate::tools::input;
use crate::tools::report::Selection;
use crate::tools::traffic::{self, Chain, Chains, RecordedTurn, Writer};
use findings::Tally;

pub struct Replay<'a> {
    options: &'a Options,
    writer: Writer<'a>,
    speed: f64,
    pub original: Tally,
    /// Where the replay differs from its original.
    pub notes: Vec<String>,
}

impl<'a> Replay<'a> {
    pub fn new(options: &'a Options, writer: Writer<'a>, speed: f64) -> Self {
        Self {
            options,
            writer,
            speed,
            original: Tally::new(options.presentation.targets()),
            notes: Vec::new(),
        }
    }

    /// Hands each job to `send`, until that returns false.
    pub fn read(
        &mut self,
        path: &Path,
        is_over: &Arc<AtomicBool>,
        mut send: impl FnMut(Job) -> bool,
    ) -> Result<()> {
        let options = self.options;
        let name = input::name(path);
        let mut selection = Selection::new(&self.options.filters);
        let rows = traffic::rows(input::open_until(path, is_over)?, options.timestamps)
            .with_context(|| name.clone())?;
        let mut chains = Chains::new(
            rows.filter(|row| row.as_ref().map_or(true, |row| selection.admits(&row.record))),
        );
        chains.default_tokens = options.input_len.get() as u64;
        if let Some(most) = options.requests {
            chains.most_turns = most.get() as u64;
        }
        if let Some(most) = options.duration {
            chains.until = most.0.mul_f64(self.speed);
        }
        let mut is_empty = true;
        while let Some(chain) = chains.next_chain().with_context(|| name.clone())? {
            is_empty = false;
            if !send(self.job(&chain)) {
                break;
            }
            for turn in chain {
                self.original.add(&options.presentation.token_source.filter(turn.record));
            }
        }
        self.notes = chains.notes.in_words();
        let only = Some(selection.describe())
            .filter(|words| !words.is_empty())
            .map(|words| format!(", with {words}"));
        ensure!(
            !is_empty,
            "{name} holds no request that can be replayed{}",
            only.unwrap_or_default()
        );
        Ok(())
    }

    fn job(&self, chain: &Chain) -> Job {
        let follow_up = |turn: &RecordedTurn| FollowUp {
            job: self.without_prompt(turn),
            pause: turn.pause.map(|pause| pause.div_f64(self.speed)),
            prompt: turn.prompt.clone(),
            // Counting a prompt would hold up the thread that sends.
            writer: Writer { seed: self.writer.seed, level: self.writer.level, tokenizer: None },
        };
        let mut job = self.without_prompt(&chain[0]);
        let prompt = self.writer.write(chain[0].prompt.iter().copied());
        job.facts.prompt_tokens = self.writer.count(&prompt);
        Job { prompt, then: chain[1..].iter().rev().map(follow_up).collect(), ..job }
    }

    fn without_prompt(&self, turn: &RecordedTurn) -> Job {
        let record = &turn.record;
        Job {
            facts: Facts {
                due: Some(turn.start.div_f64(self.speed)),
                prompt_tokens: None,
                limit: self.options.output_len.map_or_else(|| turn.limit(), u32::from),
                labels: record.labels.clone(),
                gives_up_after: turn.gives_up_after(),
            },
            model: record.model.clone(),
            stream: record.stream,
            sequences: turn.sequences(),
            session: record.session.as_deref().map(|session| self.writer.session(session)),
            ..Job::default()
        }
    }
}
