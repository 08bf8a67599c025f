//! Runs a pipeline: it has the threads, the clock and the tokenizers, and contains panics.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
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
/// A freeze that is this long is no longer taken for the engine's silence.
const LONG_FREEZE: Duration = Duration::from_secs(1);

type Settings = Box<dyn Fn() -> Arc<Config> + Send + Sync>;

pub struct Driver<S: Sink> {
    pub intake: Arc<Intake>,
    pub tokenizers: Option<TokenizerQueues>,
    /// One for each forwarding thread, and a last one for measurements that have been counted.
    feeds: Box<[Arc<Feed>]>,
    settings: Settings,
    running: Mutex<Running<S>>,
    /// Asks the explaining thread for a job. It has room for one request.
    explain: SyncSender<Ask>,
}

enum Ask {
    Tick,
    /// Nothing more will come. The sender is told once that is explained.
    Last(mpsc::Sender<()>),
}

struct Running<S: Sink> {
    pipeline: Pipeline<S>,
    counting: FxHashMap<Key, Counting>,
    spare: Vec<Event>,
    last_look: Stamp,
}

impl<S: Sink<Notes: Send> + Send + 'static> Driver<S> {
    /// Its threads end when it is dropped. `settings` gives those in force.
    pub fn start(
        pipeline: Pipeline<S>,
        threads: usize,
        tokenizers: Option<TokenizerQueues>,
        settings: impl Fn() -> Arc<Config> + Send + Sync + 'static,
    ) -> io::Result<Arc<Self>> {
        let intake = Arc::default();
        let (explain, asked) = mpsc::sync_channel(1);
        let driver = Arc::new(Self {
            feeds: (0..=threads).map(|_| Feed::new(&intake)).collect(),
            running: Mutex::new(Running {
                pipeline,
                counting: FxHashMap::default(),
                spare: Vec::new(),
                last_look: Stamp::now(),
            }),
            settings: Box::new(settings),
            intake,
            tokenizers,
            explain,
        });
        let weak = Arc::downgrade(&driver);
        std::thread::Builder::new().name("pipeline".into()).spawn(move || Self::run(&weak))?;
        let weak = Arc::downgrade(&driver);
        std::thread::Builder::new()
            .name("explainer".into())
            .spawn(move || Self::explain(&weak, asked))?;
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
                driver.look(|_| ());
                _ = driver.explain.try_send(Ask::Tick);
                memory::tidy_thread();
            }
        }
    }

    fn explain(driver: &Weak<Self>, asked: Receiver<Ask>) {
        for ask in asked {
            let Some(driver) = driver.upgrade() else { return };
            // As the last look left it, since a look of its own might come just after a freeze.
            let pipeline = || lock(&driver.running);
            let explained = catch_unwind(AssertUnwindSafe(|| {
                let job = pipeline().pipeline.explaining_job(matches!(ask, Ask::Last(_)));
                let results = job.run(breathe);
                pipeline().pipeline.take_explanations(results, breathe);
            }));
            if explained.is_err() {
                driver.abandon_explanations();
            }
            if let Ask::Last(done) = ask {
                _ = done.send(());
            }
            memory::tidy_thread();
        }
    }

    fn abandon_explanations(&self) {
        _ = catch_unwind(AssertUnwindSafe(|| self.look(Pipeline::abandon_explanations)));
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
        if now.since(std::mem::replace(&mut running.last_look, now)) > LONG_FREEZE {
            running.pipeline.note_own_freeze();
        }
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

    /// Returns once every request that has ended is with the sink. Those that are not explained within
    /// `patience` go without a ledger.
    pub fn flush(&self, patience: Duration) {
        if let Some(tokenizers) = &self.tokenizers {
            self.look(|_| ());
            tokenizers.flush();
        }
        self.look(|_| ());
        let (done, explained) = mpsc::channel();
        let explain = self.explain.clone();
        // The channel is full while a job is overdue, so even asking may have to wait.
        let asking =
            std::thread::Builder::new().spawn(move || explain.send(Ask::Last(done)).is_ok());
        if asking.is_err() || explained.recv_timeout(patience).is_err() {
            self.abandon_explanations();
        }
    }
}
