//! Runs one level of load, on three threads: one prepares jobs, one sends, and one adds up.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::runtime::LocalRuntime;

use super::collector::{self, Message};
use super::job::Job;
use super::replay::Replay;
use super::results::Results;
use super::sender::{Numbering, Sender, Sending};
use super::verdict::{Judge, Verdict};
use super::workload::Workload;
use super::{Options, schedule};
use crate::server::Signals;
use crate::tokenizer::Tokenizer;
use crate::tools::traffic::Writer;
use base::caution;

const SEARCH_LEVEL: Duration = Duration::from_secs(30);
/// Bytes of prompts that are ready before the clock starts, and the most jobs that ever are.
const PREPARED_BYTES: usize = 32 << 20;
const PREPARED_JOBS: usize = 16_384;
/// Recorded prompts can be a hundred times longer than made-up ones.
const PREPARED_REPLAYED_JOBS: usize = 512;

pub struct Level<'a> {
    pub sending: Sending,
    pub results: Results,
    pub planned: Option<u64>,
    pub replay: Option<Replay<'a>>,
    pub verdict: Option<Verdict>,
    /// What cut the level or its log short. The rest still counts.
    pub fault: Option<anyhow::Error>,
}

pub struct Runner<'a> {
    options: &'a Options,
    workload: Workload<'a>,
    writer: Writer<'a>,
    sender: Sender<'a>,
    signals: Signals,
    messages: Receiver<Message>,
    /// Measured requests so far.
    sent: u64,
    runtime: LocalRuntime,
}

impl<'a> Runner<'a> {
    pub fn new(options: &'a Options, shared: Option<&'a Arc<Tokenizer>>) -> Result<Self> {
        let ((results, messages), tokenizer) = (mpsc::channel(), shared.map(Arc::as_ref));
        let workload = Workload::new(options, tokenizer)?;
        let runtime = proxy::runtime::threads::runtime()?;
        let sender = runtime.block_on(async { Sender::new(options, shared.cloned(), results) })?;
        let signals = runtime.block_on(async { Signals::for_stopping() })?;
        let seed = options
            .seed
            .unwrap_or_else(|| std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0));
        let writer = Writer { seed, level: 0, tokenizer };
        Ok(Self { options, workload, writer, sender, signals, messages, sent: 0, runtime })
    }

    /// Returns whether it was interrupted.
    pub fn warm_up(&mut self, load: f64) -> Result<bool> {
        let rate = if self.options.replay.is_some() { f64::INFINITY } else { load };
        let count = Some(self.options.warmup);
        let level = self.send(rate, Numbering::WarmUp, count, None, &mut std::io::sink())?;
        Ok(level.sending.was_interrupted)
    }

    pub fn run(&mut self, load: f64, log: &mut (dyn Write + Send)) -> Result<Level<'a>> {
        let options = self.options;
        self.writer.level += 1;
        let replay = options.replay.as_ref().map(|_| Replay::new(options, self.writer, load));
        let in_search =
            (options.find_capacity && options.requests.is_none()).then_some(SEARCH_LEVEL);
        let asked = options.requests.map(usize::from);
        let count = match options.duration.map(|duration| duration.0).or(in_search) {
            _ if replay.is_some() => asked,
            Some(_) if load.is_infinite() => asked,
            Some(duration) => Some(
                ((load * duration.as_secs_f64()).ceil() as usize).min(asked.unwrap_or(usize::MAX)),
            ),
            None => Some(self.workload.requests()),
        };
        let level = self.send(load, Numbering::From(self.sent), count, replay, log)?;
        let rows = self.workload.rows() as u64;
        if (self.sent..self.sent + level.sending.sent).contains(&rows) && rows > 0 {
            caution!(
                "warning: the dataset's {rows} prompts were sent more than once, and a prefix cache shortens the TTFT of repeats"
            );
        }
        self.sent += level.sending.sent;
        Ok(level)
    }

    fn send(
        &mut self,
        load: f64,
        numbering: Numbering,
        count: Option<usize>,
        mut replay: Option<Replay<'a>>,
        log: &mut (dyn Write + Send),
    ) -> Result<Level<'a>> {
        let Self { options, ref workload, writer, .. } = *self;
        let planned = count.map(|count| count as u64);
        let progress = progress_bar(planned)?;
        let mut results = Results::new(options);
        let has_enough = AtomicBool::new(false);
        let mut judge =
            options.presentation.targets().map(|targets| Judge::new(targets, options.goal));
        let ahead = if replay.is_some() { PREPARED_REPLAYED_JOBS } else { PREPARED_JOBS };
        let ((queue, jobs), (ready, prepared)) =
            (tokio::sync::mpsc::channel(ahead), tokio::sync::oneshot::channel::<()>());

        let is_over = Arc::new(AtomicBool::new(false));
        let prepare = || {
            // The clock starts when `ready` is dropped.
            let queue = queue;
            let mut ready = Some(ready);
            let mut bytes = 0;
            let mut send = |job: Job| {
                bytes += job.prompt.len();
                ready.take_if(|_| bytes > PREPARED_BYTES || queue.capacity() == 0);
                queue.blocking_send(job).is_ok()
            };
            if let Some((replay, path)) = replay.as_mut().zip(options.replay.as_ref()) {
                // Input that nobody waits for any more is no fault.
                return replay
                    .read(path, &is_over, send)
                    .or_else(|fault| if is_over.load(Relaxed) { Ok(()) } else { Err(fault) });
            }
            let first = numbering.first() as usize;
            let jobs =
                workload.jobs(first..first.saturating_add(count.unwrap_or(usize::MAX)), writer);
            _ = scheduled(jobs, options, load, count).all(&mut send);
            Ok(())
        };
        let messages = &mut self.messages;
        let add_up = || {
            let (messages, mut outcome): (&mut Receiver<Message>, _) = (messages, Ok(()));
            collector::collect(messages, |finished| {
                if let Some(judge) = &mut judge {
                    judge.add(
                        &finished.record,
                        finished.facts.due.unwrap_or_default().as_secs_f64(),
                    );
                    has_enough.store(
                        options.find_capacity && planned.is_some_and(|count| judge.is_lost(count)),
                        Relaxed,
                    );
                }
                outcome = std::mem::replace(&mut outcome, Ok(())).and(results.add(finished, log));
                progress.inc(1);
            });
            outcome
        };
        let (sending, outcomes) = std::thread::scope(|scope| {
            let threads = [scope.spawn(prepare), scope.spawn(add_up)];
            let run = self.sender.run(&mut self.signals, prepared, jobs, numbering, &has_enough);
            let sending = self.runtime.block_on(run);
            is_over.store(sending.was_interrupted || has_enough.load(Relaxed), Relaxed);
            (sending, threads.map(|thread| thread.join().map_err(|_| anyhow!("a thread failed"))?))
        });
        progress.finish_and_clear();
        let verdict = judge.map(|judge| judge.verdict());
        match outcomes.into_iter().find_map(Result::err) {
            Some(fault) if sending.sent == 0 => Err(fault),
            fault => Ok(Level { sending, results, planned, replay, verdict, fault }),
        }
    }
}

fn scheduled(
    jobs: impl Iterator<Item = Job>,
    options: &Options,
    rate: f64,
    count: Option<usize>,
) -> impl Iterator<Item = Job> {
    let burstiness = options.burstiness;
    let seed = options.seed.unwrap_or(0);
    let exact = count.filter(|_| options.has_levels() || options.duration.is_some());
    let stretch = exact.map_or(1.0, |count| schedule::stretch(rate, burstiness, seed, count));
    jobs.zip(schedule::arrivals(rate, burstiness, seed)).map(move |(mut job, due)| {
        job.facts.due = rate.is_finite().then(|| Duration::from_secs_f64(due * stretch));
        job
    })
}

/// It hides itself where standard error is no terminal.
fn progress_bar(planned: Option<u64>) -> Result<ProgressBar> {
    let look = if planned.is_some() {
        "{wide_bar} {pos}/{len} requests, {elapsed}"
    } else {
        "{pos} requests, {elapsed}"
    };
    Ok(ProgressBar::new(planned.unwrap_or(0)).with_style(ProgressStyle::with_template(look)?))
}
