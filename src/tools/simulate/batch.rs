//! Runs a scheduler in real time, and writes down what it did.

use std::collections::HashMap;
use std::io::{LineWriter, Write};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Map, Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::behaviour::Behaviour;
use crate::tools::output::Output;
use base::gauge::Gauge;
use base::lock;
use record::unix_millis;
use tokenclock_core::scheduler::{Block, Scheduler, Sequence, Step};

pub type Truth = Option<Arc<Mutex<LineWriter<Output>>>>;

/// A sequence that is handed to an engine.
pub struct Submission {
    /// Its name in the `--truth` file.
    pub id: Arc<str>,
    pub prompt_tokens: u64,
    pub blocks: Vec<Block>,
    pub tokens: u32,
    pub arrived: Instant,
    /// For each step that gives it tokens: when the step ends, and how many tokens it then has.
    pub made: mpsc::UnboundedSender<(Instant, u32)>,
}

pub struct Batch {
    pub behaviour: Arc<Behaviour>,
    pub random: StdRng,
    /// The sequences of the whole server.
    pub running: Arc<Gauge>,
    pub rank: usize,
    pub truth: Truth,
}

impl Batch {
    /// Ends once it is idle and can be sent no more.
    pub async fn run(mut self, mut arrivals: mpsc::UnboundedReceiver<Submission>) {
        let mut scheduler = Scheduler::new(self.behaviour.limits());
        let mut step = Step::default();
        let (mut submissions, mut taken) = (HashMap::<u64, Submission>::new(), 0);
        let (mut due, mut last_pause) = (Instant::now(), Instant::now());
        let settings = self.behaviour.batching.clone();
        loop {
            let mut first = None;
            if scheduler.load() == 0 {
                let Some(submission) = arrivals.recv().await else { return };
                (due, first) = (due.max(submission.arrived), Some(submission));
            }
            if settings.pause_every.is_some_and(|every| due >= last_pause + every.0) {
                last_pause = due + settings.pause.0;
                self.write(due, last_pause, json!({"pause": true}));
                due = last_pause;
                tokio::time::sleep_until(due).await;
            }
            for mut submission in
                first.into_iter().chain(std::iter::from_fn(|| arrivals.try_recv().ok()))
            {
                taken += 1;
                scheduler.add(Sequence::new(
                    taken,
                    submission.prompt_tokens,
                    submission.tokens,
                    std::mem::take(&mut submission.blocks),
                ));
                submissions.insert(taken, submission);
            }
            submissions.retain(|_, submission| !submission.made.is_closed());
            scheduler.retain(|number| submissions.contains_key(&number));
            if scheduler.load() == 0 {
                continue;
            }
            let speculate = settings.speculate;
            scheduler.step(&mut step, || {
                if speculate > 0 { self.random.random_range(1..=speculate + 1) } else { 1 }
            });
            // The schedule is absolute, so a late timer does not add up.
            let from = due;
            due += self.behaviour.time_of(&step, self.running.get(), &mut self.random);
            tokio::time::sleep_until(due).await;
            for (number, made) in &step.output {
                if let Some(submission) = submissions.get(number) {
                    _ = submission.made.send((due, *made));
                }
            }
            if self.truth.is_some() {
                self.write(from, due, describe(&step, &submissions));
            }
        }
    }

    fn write(&self, from: Instant, to: Instant, mut line: Value) {
        let Some(truth) = &self.truth else { return };
        let (now, wall) = (Instant::now(), SystemTime::now());
        for (key, at) in [("from_ms", from), ("to_ms", to)] {
            line[key] = json!(unix_millis(wall + (at - now) - (now - at)));
        }
        line["engine"] = self.rank.into();
        if let Err(error) = writeln!(lock(truth), "{line}") {
            proxy::runtime::diagnostics::warn_rarely("cannot write the truth", &error);
        }
    }
}

fn describe(step: &Step, submissions: &HashMap<u64, Submission>) -> Value {
    let id = |number: &u64| submissions.get(number).map(|submission| submission.id.to_string());
    let prefill: Map<_, _> = step
        .prefill
        .iter()
        .filter_map(|piece| Some((id(&piece.number)?, json!(piece.tokens))))
        .collect();
    let preempted: Vec<_> = step.preempted.iter().filter_map(id).collect();
    json!({"decoding": step.decoding, "context": step.context, "prefill": prefill, "preempted": preempted})
}
