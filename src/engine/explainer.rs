//! Takes the events of all requests, and gives a statement for each some time after its end.
//!
//! The events pass twice. The sorter sees them first. The engines see them once it is known whose they are.

use std::collections::VecDeque;

use slab::Slab;

use super::account::Account;
use super::accountant::{Engine, Requests, Setting};
use super::events::{BYTES_PER_TOKEN, Chunk, Event, Fate, Followed, Ticket};
use super::rounds::TOGETHER_MS;
use super::sorter::{MOST_POOLS, Merger, Sorter};
use super::statement::Statement;
use crate::record::{EngineCosts, Unexplained};

const MOST_ENGINES: usize = 64;
/// An engine counts as at work for so long after its last chunk.
const AT_WORK_MS: f64 = 10_000.0;
/// After so long without a chunk it is forgotten, with its costs.
const FORGOTTEN_MS: f64 = 3_600_000.0;

/// A queued event. The queues hold seconds of all traffic, so an event's large parts are stored on its request.
#[derive(Clone, Copy)]
enum Mark {
    Asked,
    Opened,
    Chunk(Chunk),
    Unfollowed,
    Ended,
}

pub struct Explainer<Tag> {
    requests: Requests<Tag>,
    /// In no order. Then in the order of their times, between the sorter and the engines.
    told: Vec<(f64, Ticket, Mark)>,
    sorted: VecDeque<(f64, Ticket, Mark)>,
    being_sorted: Vec<Ticket>,
    ended: Vec<Ticket>,
    sorter: Sorter,
    engines: Slab<Engine<Tag>>,
    now: f64,
}

impl<Tag> Default for Explainer<Tag> {
    fn default() -> Self {
        Self {
            requests: Slab::new(),
            told: Vec::new(),
            sorted: VecDeque::new(),
            being_sorted: Vec::new(),
            ended: Vec::new(),
            sorter: Sorter::default(),
            engines: Slab::new(),
            now: 0.0,
        }
    }
}

impl<Tag: Clone + PartialEq> Explainer<Tag> {
    /// `tag` is how the statements of others will name it.
    pub fn open(&mut self, tag: Tag) -> Ticket {
        self.requests.insert(Box::new(Followed::new(tag)))
    }

    /// A request's events come in their order, and `Ended` is the last. A worker's name applies at once.
    #[inline]
    pub fn tell(&mut self, ticket: Ticket, at: f64, event: Event) {
        let mark = match event {
            Event::Asked(asked) => {
                let request = &mut self.requests[ticket];
                (request.model, request.prompt, request.streams) =
                    (asked.model, asked.prompt, asked.streams);
                Mark::Asked
            }
            Event::Worker(name) => return self.requests[ticket].worker = Some(name),
            Event::Opened => Mark::Opened,
            Event::Chunk(chunk) => Mark::Chunk(chunk),
            Event::Unfollowed => Mark::Unfollowed,
            Event::Ended(ended) => {
                self.requests[ticket].end_ahead = Some(ended);
                Mark::Ended
            }
        };
        if let (Some((since, last, Mark::Chunk(earlier))), Mark::Chunk(chunk)) =
            (self.told.last_mut(), mark)
            && *last == ticket
            && at - *since < TOGETHER_MS
        {
            earlier.tokens = earlier.tokens.saturating_add(chunk.tokens);
            return;
        }
        // One that comes too late must not turn time back.
        self.told.push((at.max(self.now), ticket, mark));
    }

    pub fn account(&self, ticket: Ticket, tag: &Tag) -> Option<&Account<Tag>> {
        Some(&self.requests.get(ticket).filter(|it| it.tag == *tag)?.account)
    }

    /// Each engine's name and costs, if those are known.
    pub fn costs(&self) -> impl Iterator<Item = (&str, EngineCosts)> {
        self.engines.iter().filter_map(|(_, engine)| Some((&*engine.name, self.costs_of(engine)?)))
    }

    fn costs_of(&self, engine: &Engine<Tag>) -> Option<EngineCosts> {
        let is_sorted = self.sorter.is_sorted(engine.pool) && !engine.is_retired;
        engine
            .costs
            .published(engine.steps_per_round(self.sorter.is_one(engine.pool)))
            .filter(|_| is_sorted)
    }

    /// All events up to `now` have been told. If `is_final`, no request that has ended waits for more.
    /// `rest` is called every few microseconds, so that the caller can let go of its core.
    pub fn advance(&mut self, now: f64, is_final: bool, rest: fn()) -> Vec<Statement<Tag>> {
        let mut handled = 0u32;
        let mut count_one = || {
            handled += 1;
            if handled.is_multiple_of(32) {
                rest();
            }
        };
        let mut told = std::mem::take(&mut self.told);
        told.sort_by(|a, b| a.0.total_cmp(&b.0));
        let due = told.partition_point(|(at, ..)| *at <= now);
        for (at, ticket, mark) in told.drain(..due) {
            count_one();
            self.show_sorter(at, ticket, mark);
        }
        told.shrink_to(4 * due);
        self.told = told;
        self.now = if is_final { self.now } else { now };
        for ticket in std::mem::take(&mut self.being_sorted) {
            count_one();
            let Some(request) = self.requests.get(ticket).filter(|it| it.place.is_being_sorted())
            else {
                continue;
            };
            if is_final || request.place.is_overdue(now) {
                self.sort(ticket, true);
            } else {
                self.being_sorted.push(ticket);
            }
        }
        self.review(now);
        while let Some((at, ticket, mark)) = self.sorted.pop_front_if(|(_, ticket, mark)| {
            let request = &self.requests[*ticket];
            !matches!(mark, Mark::Chunk(_))
                || request.sorted_into.is_some()
                || !request.place.is_being_sorted()
        }) {
            count_one();
            self.show_engines(at, ticket, mark);
        }
        let now = self.sorted.front().map_or(now, |(at, ..)| *at);
        for setting in self.settings(now, is_final) {
            rest();
            self.engines[setting.id].advance(setting, &mut self.requests);
        }
        let done: Vec<_> =
            self.ended.extract_if(.., |ticket| self.requests[*ticket].listings == 0).collect();
        done.into_iter().map(|ticket| self.close(ticket)).collect()
    }

    fn show_sorter(&mut self, at: f64, ticket: Ticket, mark: Mark) {
        let request = &mut self.requests[ticket];
        match mark {
            Mark::Asked | Mark::Opened => {}
            Mark::Chunk(_) => {
                let was_being_sorted = request.place.is_being_sorted();
                match self.sorter.chunk(&mut request.place, at) {
                    true if was_being_sorted => self.sort(ticket, false),
                    true => self.being_sorted.push(ticket),
                    false => {}
                }
            }
            Mark::Unfollowed | Mark::Ended => {
                if request.place.is_being_sorted() {
                    self.sort(ticket, true);
                }
                self.sorter.leave(&mut self.requests[ticket].place);
            }
        }
        self.sorted.push_back((at, ticket, mark));
    }

    fn sort(&mut self, ticket: Ticket, must: bool) {
        let request = &mut self.requests[ticket];
        let since = request.place.decoded().first().copied().unwrap_or(self.now);
        let Some(pool) = self.sorter.pool_of(&request.model, &request.worker) else {
            return self.sorter.leave(&mut request.place);
        };
        let is_sorted = self.sorter.sort(&mut request.place, pool, must);
        let Some(group) = request.place.group.filter(|_| is_sorted) else { return };
        let own = || {
            self.engines
                .iter()
                .filter(|(_, engine)| engine.pool == pool && !engine.is_retired)
                .map(|(id, _)| id)
        };
        let is_free =
            |id: &usize| {
                !self.sorter.groups.iter().any(|(_, it)| {
                    it.engine == Some(*id) && (it.streams > 0 || it.last_chunk > since)
                })
            };
        let engine = match self.sorter.is_one(pool) {
            true => own().next(),
            // The ranks of a pool are alike, so an idle one's costs are the best guess for any.
            false => self.sorter.groups[group].engine.or_else(|| own().find(is_free)),
        };
        let engine = engine.or_else(|| self.add_engine(pool, since));
        if !self.sorter.is_one(pool) {
            self.sorter.groups[group].engine = engine;
        }
        self.requests[ticket].sorted_into = engine.or(self.requests[ticket].sorted_into);
    }

    fn add_engine(&mut self, pool_id: usize, now: f64) -> Option<usize> {
        (self.engines.len() < MOST_ENGINES).then_some(())?;
        let pool = &self.sorter.pools[pool_id];
        let named = |number: usize| match &pool.worker {
            Some(worker) if number == 1 => format!("{}#{worker}", pool.models[0]),
            Some(worker) => format!("{}#{worker}#{number}", pool.models[0]),
            None => format!("{}#{number}", pool.models[0]),
        };
        let name =
            (1..).map(named).find(|name| self.engines.iter().all(|(_, it)| it.name != *name))?;
        let mut engine = Engine::new(name, pool_id, now);
        for (ticket, request) in &mut self.requests {
            let is_waiting =
                request.asked.is_some() && request.first_chunk.is_none() && request.ended.is_none();
            if is_waiting && pool.models.contains(&request.model) {
                engine.list(ticket, request);
            }
        }
        Some(self.engines.insert(engine))
    }

    /// Joins what has turned out to be one engine, and forgets what is long idle.
    fn review(&mut self, now: f64) {
        for (_, engine) in self.engines.iter().filter(|(_, it)| it.is_streaming()) {
            self.sorter.pools[engine.pool].has_large_chunks = engine.tokens_per_chunk > 1.7;
        }
        match self.sorter.review(now) {
            Some(Merger::Pools([kept, merged])) => {
                self.engines
                    .iter_mut()
                    .filter(|(_, it)| it.pool == merged)
                    .for_each(|(_, it)| it.pool = kept);
            }
            Some(Merger::Groups([kept, merged])) => {
                let members =
                    self.requests.iter_mut().filter(|(_, it)| it.place.group == Some(merged));
                members.for_each(|(_, it)| self.sorter.transfer(&mut it.place, kept));
                let engines =
                    [self.sorter.groups[kept].engine, self.sorter.groups.remove(merged).engine];
                if let [Some(a), Some(b)] = engines
                    && a != b
                {
                    self.retire(a.max(b), a.min(b));
                }
            }
            None => {}
        }
        let in_use =
            || self.engines.iter().filter(|(_, it)| !it.is_retired && self.sorter.is_one(it.pool));
        let twins = in_use().find_map(|(kept, a)| {
            Some([in_use().find(|(id, b)| *id > kept && a.pool == b.pool)?.0, kept])
        });
        if let Some([retired, kept]) = twins {
            self.retire(retired, kept);
        }
        let is_crowded =
            self.engines.len() >= MOST_ENGINES || self.sorter.pools.len() >= MOST_POOLS;
        let idle_since = now - if is_crowded { AT_WORK_MS } else { FORGOTTEN_MS };
        let requests = &self.requests;
        let groups = &self.sorter.groups;
        self.engines.retain(|id, engine| {
            let is_named = || {
                requests.iter().any(|(_, it)| it.sorted_into == Some(id) || it.engine == Some(id))
            };
            (engine.last_chunk > idle_since && !engine.is_retired)
                || !engine.is_empty()
                || is_named()
                || groups.iter().any(|(_, it)| it.engine == Some(id))
        });
        let is_unused = |id: &usize| {
            self.engines.iter().all(|(_, it)| it.pool != *id)
                && groups.iter().all(|(_, it)| it.pool != *id)
        };
        for pool in self.sorter.pools.iter().map(|(id, _)| id).filter(is_unused).collect::<Vec<_>>()
        {
            self.sorter.forget(pool);
        }
    }

    /// An engine has turned out to be part of another.
    fn retire(&mut self, retired: usize, kept: usize) {
        self.engines[retired].is_retired = true;
        let of_groups = self.sorter.groups.iter_mut().map(|(_, it)| &mut it.engine);
        let named = of_groups.chain(self.requests.iter_mut().map(|(_, it)| &mut it.sorted_into));
        named.filter(|engine| **engine == Some(retired)).for_each(|engine| *engine = Some(kept));
    }

    fn show_engines(&mut self, at: f64, ticket: Ticket, mark: Mark) {
        let request = &mut self.requests[ticket];
        let streaming_on =
            request.engine.filter(|_| request.streams && request.last_chunk.is_some());
        match mark {
            Mark::Asked => {
                request.asked = Some(at);
                for (_, engine) in &mut self.engines {
                    if !engine.is_retired
                        && self.sorter.pools[engine.pool].models.contains(&request.model)
                    {
                        engine.list(ticket, request);
                    }
                }
            }
            Mark::Opened => request.opened = Some(at),
            Mark::Chunk(chunk) => {
                let Some(id) = request.sorted_into.filter(|_| request.streams) else {
                    // There is no room for its engine.
                    request.streams = false;
                    return;
                };
                if streaming_on != Some(id) {
                    if let Some(earlier) = streaming_on {
                        self.engines[earlier].dismiss(request, None);
                    }
                    request.engine = Some(id);
                    self.engines[id].adopt(ticket, request);
                }
                self.engines[id].chunk(request, at, chunk);
            }
            Mark::Unfollowed => {
                if let Some(id) = streaming_on {
                    self.engines[id].dismiss(request, None);
                }
                request.streams = false;
            }
            Mark::Ended => {
                let Some(ended) = request.end_ahead.take() else { return };
                if let Some(engine) = streaming_on.map(|id| &mut self.engines[id]) {
                    engine.dismiss(request, (ended.fate == Fate::Cut).then_some(at));
                    engine.learn_counts(request, &ended);
                }
                request.ended = Some((at, *ended));
                self.ended.push(ticket);
            }
        }
    }

    fn settings(&self, now: f64, is_final: bool) -> Vec<Setting> {
        let models = |engine: &Engine<Tag>| &self.sorter.pools[engine.pool].models;
        let setting = |(id, engine): (usize, &Engine<Tag>)| {
            // Of several idle engines, the one that worked last stands for all.
            let is_rival = |(other_id, other): (usize, &Engine<Tag>)| {
                let is_at_work = other.is_streaming()
                    || now - other.last_chunk < AT_WORK_MS
                    || other.last_chunk > engine.last_chunk;
                other_id != id
                    && !other.is_retired
                    && is_at_work
                    && models(other).contains(&models(engine)[0])
            };
            Setting {
                is_only: !engine.is_retired && !self.engines.iter().any(is_rival),
                is_sorted: self.sorter.is_sorted(engine.pool),
                takes_turns: self.sorter.is_one(engine.pool),
                id,
                now,
                is_final,
            }
        };
        self.engines.iter().map(setting).collect()
    }

    fn close(&mut self, ticket: Ticket) -> Statement<Tag> {
        let request = *self.requests.remove(ticket);
        let engine = request.engine.and_then(|id| self.engines.get(id));
        let serving = self
            .engines
            .iter()
            .filter(|(_, it)| self.sorter.pools[it.pool].models.contains(&request.model));
        let is_unsorted =
            request.account.unsorted_ms * 4.0 > request.ended_at() - request.asked_at();
        let unexplained = match engine {
            _ if is_unsorted => Some(Unexplained::OutOfStep),
            Some(_) => None,
            None if request.fate() == Some(Fate::Refused) || request.asked.is_none() => None,
            None if serving.count() > 1 => Some(Unexplained::WhichEngine),
            None => Some(Unexplained::NoSteps),
        };
        let engine = engine.filter(|_| unexplained.is_none());
        Statement {
            engine: engine.map(|engine| engine.name.clone()),
            costs: engine.and_then(|engine| self.costs_of(engine)),
            round_ms: engine.map_or(0.0, |engine| engine.round_ms),
            tokens_per_chunk: engine.map_or(1.0, |engine| engine.tokens_per_chunk),
            bytes_per_token: engine.map_or(BYTES_PER_TOKEN, |engine| engine.costs.bytes_per_token),
            unexplained,
            request,
        }
    }
}
