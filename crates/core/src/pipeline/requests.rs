//! The table of requests, and what each event does to it. It is told the time.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;

use super::event::{Chunks, Event, Key, Progress};
use super::explaining::Explaining;
use super::hang::{EngineSilence, SignsOfLife};
use super::inference::{Inference, Interim, Job, Results};
use super::name::UNKNOWN_MODEL;
use super::request::{InFlight, OpenRequest, OpenState, Request};
use super::sink::Sink;
use crate::engine::{self, EngineState};
use base::config::Config;
use base::time::Stamp;

/// Arrivals are explained in the order of their stamps, once every thread has had this long to send its own.
const LAG: Duration = Duration::from_millis(40);

/// What tells this process's records and ids from those of others.
#[derive(Default)]
pub struct Identity {
    pub instance: Option<String>,
    pub admin_port: Option<u16>,
    pub run: u32,
}

pub struct Pipeline<S: Sink> {
    pub sink: S,
    pub config: Arc<Config>,
    /// Requests whose explanation failed.
    pub unexplained: u64,
    identity: Identity,
    requests: FxHashMap<Key, Box<Request<S::Notes>>>,
    signs_of_life: SignsOfLife,
    explaining: Explaining,
    now: Stamp,
    wall_zero: SystemTime,
}

impl<S: Sink> Pipeline<S> {
    pub fn new(config: Arc<Config>, identity: Identity, sink: S) -> Self {
        Self {
            explaining: Explaining::new(&config),
            sink,
            config,
            identity,
            unexplained: 0,
            requests: FxHashMap::default(),
            signs_of_life: SignsOfLife::default(),
            now: Stamp::default(),
            wall_zero: SystemTime::UNIX_EPOCH,
        }
    }

    /// Whether explaining is so far behind that it is given up at the next `set_time`.
    pub fn is_overrun(&self) -> bool {
        self.explaining.inference.is_overrun()
    }

    pub fn set_time(&mut self, now: Stamp, wall: SystemTime) {
        (self.now, self.wall_zero) = (now, wall - now.since(Stamp::default()));
        self.sink.advance(now, &self.config);
        if self.is_overrun() {
            self.abandon_explanations();
        }
    }

    /// The whole process has not run for a while. What the engine sent meanwhile is still unread, so no
    /// silence up to now is known to be the engine's.
    pub fn note_own_freeze(&mut self) {
        self.signs_of_life.watched_since = self.now;
    }

    /// The events of one request must come in their order.
    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Request(key, progress) => self.advance_request(key, progress),
            Event::Unread(unread) => self.explaining.inference.tell_unread(unread),
            other => self.sink.traffic(other),
        }
    }

    fn advance_request(&mut self, key: Key, progress: Progress) {
        if let Progress::Started(opening) = progress {
            let mut request = Request::new(key, *opening, self.identity.run);
            if self.config.explain.enabled {
                request.case = self.explaining.open(&request.name);
            }
            self.requests.insert(key, Box::new(request));
            return;
        }
        let (Some(request), explaining) = (self.requests.get_mut(&key), &mut self.explaining)
        else {
            return;
        };
        // The explainer sorts by time, which must keep a request's events in their order.
        let mut in_order = |at: Stamp| {
            request.told_until = request.told_until.max(at);
            request.told_until
        };
        match progress {
            Progress::Started(_) => {}
            Progress::Chunks(Chunks { mut arrival, count, samples, size }) => {
                arrival.latest = in_order(arrival.latest);
                self.sink.samples(request, &samples, count.into());
                request.first_chunk.get_or_insert(arrival.latest);
                request.last_chunk = Some(arrival.latest);
                if let Some(size) = size {
                    explaining.chunk(&request.case, arrival, size);
                }
            }
            Progress::Asked(at, asked) => {
                let at = in_order(at);
                explaining.asked(
                    &mut request.case,
                    &request.name,
                    &request.origin,
                    &asked,
                    request.is_followed,
                    at,
                );
                request.description = asked.description;
            }
            Progress::Named(id) => _ = request.name.id.set(id),
            Progress::Worker(worker) => explaining.tell(
                &request.case,
                request.told_until,
                engine::Event::Worker(worker.into()),
            ),
            Progress::OutputOpened(at) => {
                explaining.tell(&request.case, in_order(at), engine::Event::OutputOpened)
            }
            Progress::IsStream(true) => request.description.stream = true,
            Progress::IsStream(false) => {
                request.description.stream = false;
                explaining.stop_following(&mut request.case, request.told_until);
            }
            Progress::Unfollowed => {
                request.is_followed = false;
                explaining.stop_following(&mut request.case, request.told_until);
            }
            Progress::Ended(end) => {
                explaining.ended(&request.case, Some(&end), in_order(end.at));
                self.signs_of_life.note_end(request, &end);
                request.end = Some(end);
            }
            Progress::Measured(measurement) => {
                for samples in measurement.last_samples().filter(|samples| !samples.is_empty()) {
                    self.sink.samples(request, samples, 0);
                }
                let Some(&end) = request.end.as_deref() else { return };
                let figures = measurement.into_figures();
                let measured =
                    request.measured(figures, end, &self.identity, self.wall_zero, &self.config);
                self.sink.measured(request, &measured);
                request.measured = Some(Box::new(measured));
                self.complete_if_ready(key);
            }
            Progress::Vanished => {
                if request.end.is_none() {
                    explaining.ended(&request.case, None, in_order(self.now));
                }
                // Its `Ended` has been told, so a request that takes the slot next cannot be confused with it.
                if let Some(slot) = request.case.slot {
                    explaining.inference.close(slot);
                }
                self.requests.remove(&key);
            }
        }
    }

    /// Explains what has arrived by now. If `is_final`, requests that have ended wait for nothing more.
    /// The driver takes these three steps apart, to run the job without the pipeline.
    pub fn explain(&mut self, is_final: bool) {
        let results = self.explaining_job(is_final).run(|| ());
        self.take_explanations(results, || ());
    }

    pub fn explaining_job(&mut self, is_final: bool) -> Job {
        let until = if is_final { self.now + Duration::from_secs(1) } else { self.now - LAG };
        self.explaining.inference.job(until.as_millis(), is_final)
    }

    pub fn take_explanations(&mut self, results: Results, rest: fn()) {
        for statement in self.explaining.inference.take(results) {
            rest();
            let key = statement.request.tag.link.key;
            let Some(request) = self.requests.get_mut(&key) else { continue };
            if let Some(slot) = request.case.slot.take() {
                self.explaining.inference.close(slot);
            }
            request.case.statement = Some(Box::new(statement));
            self.complete_if_ready(key);
        }
    }

    /// When explaining has failed or cannot keep up. The requests so far go unexplained, and keep their records.
    pub fn abandon_explanations(&mut self) {
        self.explaining.inference = Inference::default();
        let abandon =
            |(key, request): (&Key, &mut Box<Request<_>>)| request.case.slot.take().map(|_| *key);
        let mut keys: Vec<_> = self.requests.iter_mut().filter_map(abandon).collect();
        keys.sort_unstable();
        self.unexplained += keys.len() as u64;
        keys.into_iter().for_each(|key| self.complete_if_ready(key));
    }

    fn complete_if_ready(&mut self, key: Key) {
        let Entry::Occupied(mut entry) = self.requests.entry(key) else { return };
        let is_explained = entry.get().case.slot.is_none();
        if let Some(mut completed) = entry.get_mut().measured.take_if(|_| is_explained) {
            let mut request = entry.remove();
            self.explaining.write_into(&request.case, &mut completed, request.start);
            self.sink.completed(&mut request, *completed);
        }
    }

    /// The engines whose costs are known.
    pub fn engines(&self) -> Vec<EngineState> {
        self.explaining.inference.engines.clone()
    }

    /// The turns of conversations that were forgotten early, for lack of memory.
    pub fn forgotten_turns(&self) -> u64 {
        self.explaining.history.forgotten_turns
    }

    fn each_open(&self) -> impl Iterator<Item = &Request<S::Notes>> {
        self.requests.values().map(Box::as_ref).filter(|request| request.end.is_none())
    }

    /// Without their stalls and queue times, which `interim` adds.
    pub fn open_requests(&self) -> Vec<OpenRequest> {
        self.each_open().map(|request| request.as_open(self.state(request))).collect()
    }

    pub fn in_flight_by_model(&self) -> BTreeMap<String, InFlight> {
        let mut counts = BTreeMap::<&str, InFlight>::new();
        for request in self.each_open() {
            let model = request.description.model.as_deref().unwrap_or(UNKNOWN_MODEL);
            counts.entry(model).or_default().count(self.state(request));
        }
        counts.into_iter().map(|(model, counts)| (model.to_owned(), counts)).collect()
    }

    pub fn in_flight(&self) -> InFlight {
        let mut counts = InFlight::default();
        self.each_open().for_each(|request| counts.count(self.state(request)));
        counts
    }

    fn state(&self, request: &Request<S::Notes>) -> OpenState {
        request.state(&self.config.stall, self.signs_of_life.watched_since, self.now)
    }

    pub fn interim(&self) -> Interim {
        self.explaining.inference.interim()
    }

    /// `None` while no stream is open.
    pub fn engine_silence(&self) -> Option<EngineSilence> {
        let streams: Vec<_> =
            self.each_open().filter(|request| request.description.stream).collect();
        self.signs_of_life.silence(&streams, &self.config.stall, self.now)
    }
}
