//! The table of requests, and what each event does to it. It is told the time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;

use super::event::{End, Event, Key, Progress};
use super::hang::SignsOfLife;
use super::request::{Explaining, OpenRequest, Request};
use super::sink::Sink;
use crate::base::clock::Stamp;
use crate::config::Config;
use crate::engine::{self, Explainer, Finding, Stalled};
use crate::record::Outcome;

/// Arrivals are explained in the order of their stamps, once every thread has had this long to send its own.
const LAG: Duration = Duration::from_millis(40);
/// Requests that are over, and may yet be named as culprits.
const MOST_RETIRED: usize = 1024;
const RETIREMENT: Duration = Duration::from_secs(30);
const MOST_LINKS: usize = 16;

/// What tells this process's records and ids from those of others.
#[derive(Default)]
pub struct Identity {
    pub instance: Option<String>,
    pub run: u32,
}

impl Identity {
    fn id_for(&self, key: Key) -> String {
        format!("tc-{:08x}-{key}", self.run)
    }
}

pub struct Pipeline<S: Sink> {
    pub sink: S,
    pub config: Arc<Config>,
    /// Requests whose explanation failed.
    pub unexplained: u64,
    identity: Identity,
    requests: FxHashMap<Key, Box<Request<S::Notes>>>,
    retired: VecDeque<(Stamp, Key)>,
    signs_of_life: SignsOfLife,
    explainer: Explainer,
    unsorted: Vec<(Key, engine::Event)>,
    now: Stamp,
    wall_zero: SystemTime,
}

impl<S: Sink> Pipeline<S> {
    pub fn new(config: Arc<Config>, identity: Identity, sink: S) -> Self {
        Self {
            sink,
            config,
            identity,
            unexplained: 0,
            requests: FxHashMap::default(),
            retired: VecDeque::new(),
            signs_of_life: SignsOfLife::default(),
            explainer: Explainer::default(),
            unsorted: Vec::new(),
            now: Stamp::default(),
            wall_zero: SystemTime::UNIX_EPOCH,
        }
    }

    pub fn set_time(&mut self, now: Stamp, wall: SystemTime) {
        (self.now, self.wall_zero) = (now, wall - now.since(Stamp::default()));
        self.sink.advance(now, &self.config);
    }

    /// The events of one request must come in their order.
    pub fn handle(&mut self, event: Event) {
        let Event::Request(key, progress) = event else { return self.sink.traffic(event) };
        if let Progress::Opened(opening) = progress {
            let request = Request::new(key, *opening, self.config.explain.enabled);
            self.requests.insert(key, Box::new(request));
            return;
        }
        let Some(request) = self.requests.get_mut(&key) else { return };
        let is_followed = request.explaining == Explaining::Follows;
        let mut explain = |event| self.unsorted.push((key, event));
        match progress {
            Progress::Opened(_) => {}
            Progress::Chunk(arrival, samples) => {
                self.sink.samples(request, &samples, 1);
                request.first_chunk.get_or_insert(arrival.latest);
                // Chunks that came together are one sign of life.
                if request.last_chunk.replace(arrival.latest) != Some(arrival.latest) && is_followed
                {
                    explain(engine::Event::Chunk(arrival));
                }
            }
            Progress::Asked(at, asked) => {
                request.description = asked.0;
                let description = &request.description;
                let streams = is_followed
                    && description.stream
                    && description.dialect.operation.streams_tokens();
                if request.explaining != Explaining::Skipped {
                    let bytes = description.request_bytes.try_into().unwrap_or(u32::MAX);
                    explain(engine::Event::Asked { at, bytes, streams });
                }
            }
            Progress::Named(id) => _ = request.id.get_or_insert(id),
            Progress::IsStream(true) => request.description.stream = true,
            Progress::IsStream(false) | Progress::Unobservable => {
                match progress {
                    Progress::Unobservable => request.is_observable = false,
                    _ => request.description.stream = false,
                }
                if is_followed {
                    request.explaining = Explaining::AwaitsEnd;
                    explain(engine::Event::LostSight { at: self.now });
                }
            }
            Progress::Ended(end) => {
                let End { at, outcome, .. } = *end;
                self.signs_of_life.note_end(request, &end);
                request.end = Some(*end);
                if request.explaining != Explaining::Skipped {
                    let at = at.max(request.last_chunk.unwrap_or_default());
                    explain(engine::Event::Ended { at, is_cut: outcome != Outcome::Ok });
                }
            }
            Progress::Measured(measurement) => {
                for samples in measurement.last_samples().filter(|samples| !samples.is_empty()) {
                    self.sink.samples(request, samples, 0);
                }
                let Some(end) = request.end else { return };
                request.id.get_or_insert_with(|| self.identity.id_for(key));
                let (figures, instance) =
                    (measurement.into_figures(), self.identity.instance.as_deref());
                let measured =
                    request.measured(figures, end, instance, self.wall_zero, &self.config);
                self.sink.measured(request, &measured);
                request.measured = Some(Box::new(measured));
                self.complete_if_ready(key);
            }
            Progress::Vanished => {
                explain(engine::Event::Ended { at: self.now, is_cut: false });
                self.requests.remove(&key);
            }
        }
    }

    /// Explains what has arrived by now. If `is_final`, requests that have ended wait for nothing more.
    pub fn explain(&mut self, is_final: bool) {
        let until = if is_final { self.now + Duration::from_secs(1) } else { self.now - LAG };
        self.unsorted.sort_by_key(|(_, event)| event.at());
        let due = self.unsorted.partition_point(|(_, event)| event.at() <= until);
        for (key, event) in self.unsorted.drain(..due) {
            self.explainer.handle(key, event);
        }
        self.unsorted.shrink_to(2 * due);
        for (key, finding) in self.explainer.advance(until).collect::<Vec<_>>() {
            match (finding, self.requests.get_mut(&key)) {
                (Finding::Done, Some(request)) => {
                    request.explaining = Explaining::Done;
                    self.complete_if_ready(key);
                }
                (Finding::Scheduled(at), Some(request)) => request.account.scheduled = Some(at),
                (Finding::Stalled(gap), Some(_)) => self.charge(key, gap),
                (_, None) => {}
            }
        }
        // A retired request holds on to its labels.
        let kept_for = RETIREMENT.min(self.config.labels.expire_after.0);
        while let Some(&(since, key)) = self.retired.front()
            && (self.retired.len() > MOST_RETIRED || self.now.since(since) > kept_for)
        {
            self.retired.pop_front();
            self.requests.remove(&key);
        }
    }

    /// After a panic in `explain`. The requests so far go unexplained, and keep their records.
    pub fn abandon_explanations(&mut self) {
        (self.explainer, self.unsorted) = Default::default();
        let is_waiting = |request: &Request<_>| {
            matches!(request.explaining, Explaining::Follows | Explaining::AwaitsEnd)
        };
        let mut keys = Vec::new();
        for request in self.requests.values_mut().filter(|request| is_waiting(request)) {
            request.explaining = Explaining::Skipped;
            keys.push(request.key);
        }
        self.unexplained += keys.len() as u64;
        keys.into_iter().for_each(|key| self.complete_if_ready(key));
    }

    fn charge(&mut self, victim: Key, gap: Stalled) {
        let time = gap.to.since(gap.from);
        let culprit = gap.by.and_then(|key| self.requests.get_mut(&key)).map(|culprit| {
            culprit.account.stalled_others += time;
            self.sink.stalled_others(culprit, time);
            let id = culprit.id.get_or_insert_with(|| self.identity.id_for(culprit.key));
            (id.clone(), culprit.trace_link())
        });
        let Some(victim) = self.requests.get_mut(&victim) else { return };
        let (id, link) = culprit.unzip();
        victim.account.add(gap, || id);
        let has_room = victim.culprits.len() < MOST_LINKS;
        victim.culprits.extend(link.filter(|link| has_room && !victim.culprits.contains(link)));
        self.sink.stalled(victim, gap.cause, time);
    }

    fn complete_if_ready(&mut self, key: Key) {
        let Some(request) = self.requests.get_mut(&key) else { return };
        let is_explained = matches!(request.explaining, Explaining::Done | Explaining::Skipped);
        let Some(mut completed) = request.measured.take_if(|_| is_explained) else { return };
        match request.explaining {
            Explaining::Done => request.account.write_into(&mut completed.record),
            _ => completed.record.ttft_parts = request.account.parts(&completed.record),
        }
        completed.culprits = std::mem::take(&mut request.culprits);
        self.retired.push_back((self.now, key));
        self.sink.completed(request, *completed);
    }

    fn each_open(&self) -> impl Iterator<Item = &Request<S::Notes>> {
        self.requests.values().map(Box::as_ref).filter(|request| request.end.is_none())
    }

    pub fn open_requests(&self) -> Vec<OpenRequest> {
        let view = |request: &Request<_>| {
            // Not kept, since the server may still give it an id.
            let id = request.id.clone().unwrap_or_else(|| self.identity.id_for(request.key));
            request.as_open(id, &self.config.stall, self.now)
        };
        self.each_open().map(view).collect()
    }

    /// How many streams are open, if the engine has hung. Otherwise zero.
    pub fn hung_streams(&self) -> usize {
        let streams: Vec<_> =
            self.each_open().filter(|request| request.description.stream).collect();
        if self.signs_of_life.show_a_hang(&streams, &self.config.stall, self.now) {
            streams.len()
        } else {
            0
        }
    }
}
