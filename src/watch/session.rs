//! Plays captured packets through the watcher, and steps the pipeline between them as their stamps say.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::obstacle::obstacle;
use crate::driver::TICK;
use crate::sinks::live::{NOTABLE_SILENCE, silence_in_words};
use crate::source::Watching;
use crate::telemetry::Telemetry;
use base::time::{Moment, Stamp};
use capture::{Captured, FileSummary, InOrder, MemoryShares, Ports, Watcher};
use proxy::runtime::diagnostics::warn_rarely;
use record::Unmeasured;
use tokenclock_core::observe::Settings;

/// The pipeline is stepped after so many packets even if no time has passed, so that its feed cannot fill.
const MOST_PACKETS_PER_STEP: u32 = 10_000;
/// After this long with nothing to measure, the operator is told why.
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);
/// Reading a file waits this long for an OTLP receiver. After that, what does not fit its queue is dropped and counted.
const OTLP_PATIENCE: Duration = Duration::from_secs(10);

pub struct Session {
    /// A file can wait for the log, a tokenizer or OTLP, where live traffic would go on without them.
    pub waits_for_sinks: bool,
    waits_for_otlp: bool,
    in_order: InOrder,
    watcher: Watcher,
    telemetry: Arc<Telemetry>,
    watching: Arc<Watching>,
    /// As of the latest step.
    moment: Moment,
    packets_since_step: u32,
    until: Stamp,
    began: Instant,
    is_stopped: Arc<AtomicBool>,
}

impl Session {
    pub fn new(
        ports: Ports,
        settings: Arc<Settings>,
        telemetry: &Arc<Telemetry>,
        watching: Arc<Watching>,
        moment: Moment,
        is_stopped: &Arc<AtomicBool>,
    ) -> Self {
        Self {
            waits_for_sinks: false,
            waits_for_otlp: true,
            in_order: InOrder::new(MemoryShares::of(&settings.limits).sorting),
            watcher: Watcher::new(ports, settings, telemetry.driver.feed(0)),
            telemetry: Arc::clone(telemetry),
            watching,
            moment,
            packets_since_step: 0,
            until: moment.now,
            began: Instant::now(),
            is_stopped: Arc::clone(is_stopped),
        }
    }

    pub fn now(&self) -> Stamp {
        self.moment.now
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped.load(Relaxed)
    }

    pub fn has_had_packets(&self) -> bool {
        self.watcher.seen().segments_to_server + self.watcher.seen().segments_from_server > 0
    }

    pub fn set_wall_clock(&mut self, moment: Moment) {
        self.moment = moment.moved_to(self.moment.now);
    }

    pub fn abandon_explanations(&self) {
        self.telemetry.driver.abandon_explanations();
    }

    pub fn add(&mut self, batch: Vec<Captured>) {
        self.in_order.add(batch);
    }

    /// No more packets will come from before this instant.
    pub fn run_until(&mut self, until: Stamp) {
        while let Some(item) = self.in_order.next(until) {
            self.step_if_due(item.at());
            let clock = if let Captured::ClockSet(moment) = item { Some(moment) } else { None };
            if let Captured::Dropped(_, packets) = item {
                self.watching.dropped_packets.fetch_add(packets, Relaxed);
                let detail = &"give watch more CPU, or raise limits.memory";
                warn_rarely("the kernel dropped packets, so some requests go unmeasured", detail);
            }
            self.watcher.take(item);
            self.packets_since_step += 1;
            if let Some(moment) = clock {
                // The requests that this has ended are dated by the clock as it stood.
                self.step(moment.now);
                self.moment = moment;
            }
        }
        self.until = self.until.max(until);
        self.step_if_due(until);
        if self.began.elapsed() > EXPLAIN_AFTER {
            self.tell_obstacle(None);
        }
    }

    fn step_if_due(&mut self, now: Stamp) {
        if now.since(self.moment.now) >= TICK || self.packets_since_step >= MOST_PACKETS_PER_STEP {
            self.step(now);
        }
    }

    fn step(&mut self, now: Stamp) {
        (self.moment, self.packets_since_step) =
            (self.moment.moved_to(now.max(self.moment.now)), 0);
        self.watcher.advance(self.moment.now);
        self.telemetry.driver.step(self.moment);
        if self.waits_for_sinks {
            self.wait_for_sinks();
        }
    }

    fn wait_for_sinks(&mut self) {
        let (driver, since) = (&self.telemetry.driver, Instant::now());
        driver.tokenizers.iter().for_each(|tokenizers| tokenizers.flush());
        while !self.is_stopped()
            && driver.look(|it| {
                it.sink.is_log_behind() || self.waits_for_otlp && it.sink.is_otlp_behind()
            })
        {
            std::thread::sleep(Duration::from_millis(5));
            self.waits_for_otlp &= since.elapsed() < OTLP_PATIENCE;
        }
    }

    fn tell_obstacle(&self, file: Option<&FileSummary>) -> Option<String> {
        let generations = self.telemetry.driver.intake.started.load(Relaxed);
        let found = obstacle(self.watcher.seen(), generations, &self.watching, file);
        let earlier = std::mem::replace(&mut *base::lock(&self.watching.obstacle), found.clone());
        if let Some(text) = found.as_ref().filter(|_| found != earlier) {
            tracing::warn!("{text}");
        }
        found
    }

    /// Records the requests that are still open, and prints the summary. `file` is there if it was read to its end.
    pub fn finish(mut self, name: &str, file: Option<FileSummary>) -> Result<()> {
        self.step(self.until);
        let silence =
            self.telemetry.engine_silence().filter(|it| it.is_hang || it.length >= NOTABLE_SILENCE);
        self.watcher.forget_all(Unmeasured::MissedEnd, self.moment.now);
        self.telemetry.flush();
        let seen = self.watcher.seen();
        let dropped = self.watching.dropped_packets.load(Relaxed);
        let notes = [
            self.tell_obstacle(file.as_ref()),
            silence.map(|it| format!("When the capture ended: {}", silence_in_words(it))),
            (dropped > 0).then(|| {
                format!("The kernel dropped {dropped} packets, so some requests went unmeasured.")
            }),
            file.filter(|it| it.is_cut_short)
                .map(|_| "The capture ends in the middle of a packet.".into()),
        ];
        let summary = self
            .telemetry
            .driver
            .look(|it| it.sink.summary.take())
            .context("the summary was lost")?;
        proxy::runtime::diagnostics::flush();
        let title = format!("{} in {name}", self.watching.ports);
        summary.print(
            &title,
            notes.into_iter().flatten(),
            &seen.unrecorded,
            self.watching.config.request_log.as_deref(),
        )
    }
}
