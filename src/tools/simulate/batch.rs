//! Runs the scheduler in real time, and writes down what it did.

use std::collections::HashMap;
use std::io::{LineWriter, Write};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::scheduler::{Batching, Job, Scheduler, Work};
use crate::record::unix_millis;
use crate::tools::output::{Kind, Output};

/// A sequence that is handed to the engine.
pub struct Sequence {
    /// How the truth names it.
    pub id: String,
    pub prompt_tokens: u64,
    pub tokens: u32,
    /// How many have been made.
    pub made: watch::Sender<u32>,
}

pub struct Batch {
    settings: Batching,
    scheduler: Scheduler,
    sequences: HashMap<u64, Sequence>,
    taken: u64,
    truth: Option<LineWriter<Output>>,
}

impl Batch {
    pub fn new(settings: &Batching) -> Result<Self> {
        let output = |path| Output::new(path, Kind::SimulatorTruth, []);
        let truth = settings.truth.as_deref().map(output).transpose()?.map(LineWriter::new);
        Ok(Self {
            settings: settings.clone(),
            scheduler: Scheduler::new(settings),
            sequences: HashMap::new(),
            taken: 0,
            truth,
        })
    }

    /// `bare_step` gives the time of a step that decodes so many sequences.
    pub async fn run(
        mut self,
        mut sequences: mpsc::UnboundedReceiver<Sequence>,
        mut bare_step: impl FnMut(usize) -> Duration,
    ) {
        let mut due = Instant::now();
        let mut last_pause = due;
        loop {
            if self.scheduler.is_idle() {
                let Some(sequence) = sequences.recv().await else { return };
                self.take(sequence);
                due = Instant::now();
            }
            if self.settings.pause_every.is_some_and(|every| due >= last_pause + every.0) {
                last_pause = due + self.settings.pause.0;
                self.write(due, last_pause, json!({"pause": true}));
                due = last_pause;
                tokio::time::sleep_until(due).await;
            }
            while let Ok(sequence) = sequences.try_recv() {
                self.take(sequence);
            }
            self.sequences.retain(|_, sequence| !sequence.made.is_closed());
            self.scheduler.retain(|number| self.sequences.contains_key(&number));
            let (work, from) = (self.scheduler.step(), due);
            // The schedule is absolute, so a late timer does not add up.
            due += self.scheduler.time_of(&work, bare_step(work.decoding));
            tokio::time::sleep_until(due).await;
            self.finish(&work, from, due);
        }
    }

    fn take(&mut self, sequence: Sequence) {
        self.taken += 1;
        self.scheduler.add(Job::new(self.taken, sequence.prompt_tokens, sequence.tokens));
        self.sequences.insert(self.taken, sequence);
    }

    fn finish(&mut self, work: &Work, from: Instant, to: Instant) {
        for (number, position) in &work.tokens {
            self.sequences.get(number).inspect(|sequence| _ = sequence.made.send(position + 1));
        }
        if self.truth.is_some() {
            let id = |number: &u64| self.sequences.get(number).map(|sequence| sequence.id.clone());
            let prefill: Map<_, _> = work
                .prefill
                .iter()
                .filter_map(|(number, tokens)| Some((id(number)?, json!(tokens))))
                .collect();
            let preempted: Vec<_> = work.preempted.iter().filter_map(id).collect();
            self.write(
                from,
                to,
                json!({"decoding": work.decoding, "prefill": prefill, "preempted": preempted}),
            );
        }
    }

    fn write(&mut self, from: Instant, to: Instant, mut line: Value) {
        let Some(truth) = &mut self.truth else { return };
        let (now, wall) = (Instant::now(), SystemTime::now());
        for (key, at) in [("from_ms", from), ("to_ms", to)] {
            line[key] = json!(unix_millis(wall + (at - now) - (now - at)));
        }
        if let Err(error) = writeln!(truth, "{line}") {
            crate::base::diagnostics::warn_rarely("cannot write the truth", &error);
        }
    }
}
