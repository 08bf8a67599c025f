//! Runs a pipeline: it has the threads, the clock and the tokenizers, and contains panics.
//!
//! Behind the proxy it goes by the system's clock. A capture lags behind that clock, or was recorded long ago, so `watch`
//! tells it the time instead.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::tokenizer::{Counting, TokenizerQueues};
use base::config::Config;
use base::lock;
use base::time::{Moment, Stamp};
use proxy::runtime::clock;
use proxy::runtime::diagnostics::warn_rarely;
use proxy::runtime::memory;
use proxy::runtime::threads::breathe;
use tokenclock_core::pipeline::{Event, Feed, Intake, Key, Pipeline, Progress, Sink};

pub const TICK: Duration = Duration::from_millis(80);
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
    told_time: Option<Moment>,
}

#[derive(Clone, Copy)]
pub enum Clock {
    System,
    /// It stands at this moment until `Driver::step` moves it.
    Told(Moment),
}

impl<S: Sink<Notes: Send> + Send + 'static> Driver<S> {
    /// Its threads end when it is dropped. `settings` gives those in force.
    pub fn start(
        pipeline: Pipeline<S>,
        threads: usize,
        time: Clock,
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
                last_look: clock::now(),
                told_time: if let Clock::Told(moment) = time { Some(moment) } else { None },
            }),
            settings: Box::new(settings),
            intake,
            tokenizers,
            explain,
        });
        if let Clock::System = time {
            let weak = Arc::downgrade(&driver);
            std::thread::Builder::new().name("pipeline".into()).spawn(move || Self::run(&weak))?;
        }
        let weak = Arc::downgrade(&driver);
        std::thread::Builder::new()
            .name("explainer".into())
            .spawn(move || Self::explain(&weak, asked))?;
        Ok(driver)
    }

    fn run(driver: &Weak<Self>) {
        let mut has_skipped = false;
        loop {
            let asleep = clock::now();
            std::thread::sleep(TICK);
            let Some(driver) = driver.upgrade() else { return };
            // After a freeze, the forwarding threads have yet to read what came meanwhile.
            has_skipped = !has_skipped && clock::now().since(asleep) > LATEST_TICK;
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
            driver.explain_so_far(matches!(ask, Ask::Last(_)), breathe);
            if let Ask::Last(done) = ask {
                _ = done.send(());
            }
            memory::tidy_thread();
        }
    }

    fn explain_so_far(&self, is_final: bool, rest: fn()) {
        // This does not call `look`: just after a freeze, that would move the time past events that are still unread.
        let running = || lock(&self.running);
        let explained = catch_unwind(AssertUnwindSafe(|| {
            let job = running().pipeline.explaining_job(is_final);
            let results = job.run(rest);
            running().pipeline.take_explanations(results, rest);
        }));
        if explained.is_err() {
            self.abandon_explanations();
        }
    }

    /// For a clock that is told: every event up to this moment is in the feeds. Returns once they are explained.
    pub fn step(&self, moment: Moment) {
        lock(&self.running).told_time = Some(moment);
        self.look(|_| ());
        self.explain_so_far(false, || ());
    }

    pub fn moment(&self) -> Moment {
        lock(&self.running).told_time.unwrap_or_else(clock::moment)
    }

    pub fn abandon_explanations(&self) {
        _ = catch_unwind(AssertUnwindSafe(|| self.look(Pipeline::abandon_explanations)));
    }

    pub fn feed(&self, thread: usize) -> Arc<Feed> {
        Arc::clone(&self.feeds[thread])
    }

    /// Lends the pipeline, once it has every event so far. Be quick, since it stands still meanwhile.
    pub fn look<T>(&self, look: impl FnOnce(&mut Pipeline<S>) -> T) -> T {
        let running = &mut *lock(&self.running);
        let (Moment { now, wall }, is_live) =
            (running.told_time.unwrap_or_else(clock::moment), running.told_time.is_none());
        running.pipeline.config = (self.settings)();
        if running.pipeline.is_overrun() {
            warn_rarely("requests go unexplained", &"working out their causes cannot keep up");
        }
        running.pipeline.set_time(now, wall);
        if now.since(std::mem::replace(&mut running.last_look, now)) > LONG_FREEZE && is_live {
            running.pipeline.note_own_freeze();
        }
        for feed in &self.feeds {
            let mut events = feed.take(std::mem::take(&mut running.spare));
            let count = events.len();
            for (number, event) in events.drain(..).enumerate() {
                if catch_unwind(AssertUnwindSafe(|| self.handle(running, event))).is_err() {
                    self.intake.dropped_events.fetch_add(1, Relaxed);
                }
                if number % 64 == 63 && is_live {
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

#[cfg(test)]
mod tests {
    use tokenclock_core::meter::{Ending, Sample};
    use tokenclock_core::observe::{Observer, Settings};
    use tokenclock_core::pipeline::{Completed, Identity, Request};

    use super::*;

    /// Panics on the first request, and counts the others.
    struct Brittle(u32);

    impl Sink for Brittle {
        type Notes = ();

        fn samples(&mut self, _: &mut Request<()>, _: &[Sample], _: u64) {}

        fn completed(&mut self, _: &mut Request<()>, _: Completed) {
            self.0 += 1;
            assert!(self.0 > 1, "this panic is meant");
        }
    }

    fn open_request(driver: &Driver<Brittle>) -> Observer {
        let settings =
            Settings::new(&(driver.settings)(), &base::budget::Budget::new(1 << 20)).unwrap();
        let (head, ()) = http::Request::post("/v1/completions").body(()).unwrap().into_parts();
        Observer::new(&Arc::new(settings), &driver.feed(0), &head, clock::now().into())
    }

    #[test]
    fn a_panic_in_the_pipeline_is_counted_and_costs_one_event() {
        let mut config = Config::default();
        config.explain.enabled = false;
        let config = Arc::new(config);
        let pipeline = Pipeline::new(Arc::clone(&config), Identity::default(), Brittle(0));
        let driver =
            Driver::start(pipeline, 1, Clock::System, None, move || Arc::clone(&config)).unwrap();
        (0..3).for_each(|_| open_request(&driver).end(Ending::ClientLeft, clock::now()));
        assert_eq!(driver.look(|pipeline| pipeline.sink.0), 3);
        assert_eq!(driver.intake.dropped_events.load(Relaxed), 1);
    }

    #[test]
    fn a_job_that_never_ends_holds_up_neither_a_scrape_nor_the_exit() {
        let pipeline = Pipeline::new(Arc::default(), Identity::default(), Brittle(1));
        let interim = pipeline.interim();
        let _job = interim.lock();
        let driver = Driver::start(pipeline, 1, Clock::System, None, Arc::default).unwrap();
        let _open = open_request(&driver);
        driver.flush(Duration::from_millis(200));
        let seen = driver.look(|it| (it.open_requests().len(), it.engines().len(), it.unexplained));
        assert_eq!(seen, (1, 0, 1));
    }
}
