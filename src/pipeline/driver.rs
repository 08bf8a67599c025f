//! Runs a pipeline: it has the thread, the clock and the tokenizers, and contains panics.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::event::{Event, Key, Progress};
use super::feed::{Feed, Intake};
use super::requests::Pipeline;
use super::sink::Sink;
use crate::base::clock::Stamp;
use crate::base::memory;
use crate::base::threads::{breathe, lock};
use crate::config::Config;
use crate::tokenizer::{Counting, TokenizerQueues};

const TICK: Duration = Duration::from_millis(80);
/// A tick that is later than this shows a freeze of the whole process.
const LATEST_TICK: Duration = Duration::from_millis(120);

type Settings = Box<dyn Fn() -> Arc<Config> + Send + Sync>;

pub struct Driver<S: Sink> {
    pub intake: Arc<Intake>,
    pub tokenizers: Option<TokenizerQueues>,
    /// One for each forwarding thread, and a last one for measurements that have been counted.
    feeds: Box<[Arc<Feed>]>,
    settings: Settings,
    running: Mutex<Running<S>>,
}

struct Running<S: Sink> {
    pipeline: Pipeline<S>,
    counting: FxHashMap<Key, Counting>,
    spare: Vec<Event>,
}

impl<S: Sink<Notes: Send> + Send + 'static> Driver<S> {
    /// Its thread ends when it is dropped. `settings` gives those in force.
    pub fn start(
        pipeline: Pipeline<S>,
        threads: usize,
        tokenizers: Option<TokenizerQueues>,
        settings: impl Fn() -> Arc<Config> + Send + Sync + 'static,
    ) -> io::Result<Arc<Self>> {
        let intake = Arc::default();
        let driver = Arc::new(Self {
            feeds: (0..=threads).map(|_| Feed::new(&intake)).collect(),
            running: Mutex::new(Running {
                pipeline,
                counting: FxHashMap::default(),
                spare: Vec::new(),
            }),
            settings: Box::new(settings),
            intake,
            tokenizers,
        });
        let weak = Arc::downgrade(&driver);
        std::thread::Builder::new().name("pipeline".into()).spawn(move || Self::run(&weak))?;
        Ok(driver)
    }

    fn run(driver: &Weak<Self>) {
        let mut has_skipped = false;
        loop {
            let asleep = Stamp::now();
            std::thread::sleep(TICK);
            let Some(driver) = driver.upgrade() else { return };
            // After a freeze, the forwarding threads have yet to read what came meanwhile.
            has_skipped = !has_skipped && Stamp::now().since(asleep) > LATEST_TICK;
            if !has_skipped {
                driver.look(|pipeline| explain(pipeline, false));
                memory::tidy_thread();
            }
        }
    }

    pub fn feed(&self, thread: usize) -> Arc<Feed> {
        Arc::clone(&self.feeds[thread])
    }

    /// Lends the pipeline, once it has every event so far. Be quick, since it stands still meanwhile.
    pub fn look<T>(&self, look: impl FnOnce(&mut Pipeline<S>) -> T) -> T {
        let running = &mut *lock(&self.running);
        let now = Stamp::now();
        running.pipeline.config = (self.settings)();
        running.pipeline.set_time(now, now.wall_time());
        for feed in &self.feeds {
            let mut events = feed.take(std::mem::take(&mut running.spare));
            let count = events.len();
            for (number, event) in events.drain(..).enumerate() {
                if catch_unwind(AssertUnwindSafe(|| self.handle(running, event))).is_err() {
                    self.intake.dropped_events.fetch_add(1, Relaxed);
                }
                if number % 64 == 63 {
                    breathe();
                }
            }
            events.shrink_to(4 * count.max(256));
            running.spare = events;
        }
        look(&mut running.pipeline)
    }

    fn handle(&self, running: &mut Running<S>, mut event: Event) {
        if let (Some(tokenizers), Event::Request(key, progress)) = (&self.tokenizers, &mut event) {
            let key = *key;
            match progress {
                Progress::Asked(_, asked) => {
                    let counting =
                        tokenizers.begin(asked.description.model.as_deref(), asked.prompt.take());
                    running.counting.extend(counting.map(|counting| (key, counting)));
                }
                Progress::Measured(_) | Progress::Vanished => {
                    if let Some(counting) = running.counting.remove(&key)
                        && let Event::Request(_, Progress::Measured(measurement)) = event
                    {
                        let back = self.feed(self.feeds.len() - 1);
                        return tokenizers.finish(counting, *measurement, move |counted| {
                            back.send(key, Progress::Measured(Box::new(counted)));
                        });
                    }
                }
                _ => {}
            }
        }
        running.pipeline.handle(event);
    }

    /// Returns once every request that has ended is with the sink.
    pub fn flush(&self) {
        if let Some(tokenizers) = &self.tokenizers {
            self.look(|_| ());
            tokenizers.flush();
        }
        self.look(|pipeline| explain(pipeline, true));
    }
}

fn explain<S: Sink>(pipeline: &mut Pipeline<S>, is_final: bool) {
    if catch_unwind(AssertUnwindSafe(|| pipeline.explain(is_final, breathe))).is_err() {
        _ = catch_unwind(AssertUnwindSafe(|| pipeline.abandon_explanations()));
    }
}
