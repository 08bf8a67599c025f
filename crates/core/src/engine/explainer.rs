//! Takes the events of all requests, and gives a statement for each some time after its end.
//!
//! The events pass twice. The sorter sees them first. The accountants see them once it is known whose they are.

use std::collections::{BTreeMap, VecDeque};

use super::account::Account;
use super::accountant::Accountant;
use super::events::{BYTES_PER_TOKEN, Chunk, Event, Fate, Followed, Requests, Ticket};
use super::knowledge::Knowledge;
use super::sorter::Sorter;
use super::statement::Statement;
use super::steps::Load;
use super::streams::load_of;
use super::surroundings::Surroundings;
use super::tuning::*;
use record::{EngineCosts, Unexplained};

/// Prompts are read in order, so an engine is told only of so many of those that wait.
const MOST_UNPLACED: usize = 64;

/// A queued event. The queues hold seconds of all traffic, so an event's large parts are stored on its request.
#[derive(Clone, Copy)]
enum Mark {
    Asked,
    OutputOpened,
    Chunk(Chunk),
    Unfollowed,
    Ended,
}

/// An event's time, its request's ticket, and the event. A narrow ticket keeps this to 24 bytes.
type Queued = (f64, u32, Mark);

/// What is published about an engine.
#[derive(Clone)]
pub struct EngineState {
    pub name: String,
    pub costs: EngineCosts,
    pub saturation: f64,
}

#[derive(Default)]
pub struct Explainer<Tag> {
    requests: Requests<Tag>,
    serials: u64,
    /// In no order. Then in the order of their times, between the sorter and the accountants.
    told: Vec<Queued>,
    sorted: VecDeque<Queued>,
    being_sorted: Vec<Ticket>,
    /// In the order of their arrival, and of their ends.
    unplaced: Vec<Ticket>,
    ended: Vec<Ticket>,
    sorter: Sorter,
    /// By the sorter's ids.
    engines: BTreeMap<usize, Accountant<Tag>>,
    /// What a new engine starts with.
    known: Knowledge,
    now: f64,
    next_census: f64,
    /// How many streams ran that we could not read, from each instant on.
    unread_streams: VecDeque<(f64, u32)>,
    unread_until: Option<f64>,
}

impl<Tag: Clone + Default + PartialEq> Explainer<Tag> {
    /// For a second pass over the same traffic, which then has no cold start.
    pub fn with_hindsight(self) -> Self {
        let busiest = self.engines.into_values().max_by_key(|engine| engine.streams.steps.rounds);
        let mut known = busiest.map(|engine| engine.known).unwrap_or_default();
        known.curves.rewind();
        Self { known, ..Self::default() }
    }

    /// `tag` is how the statements of others will name it.
    pub fn open(&mut self, tag: Tag) -> Ticket {
        self.serials += 1;
        self.requests.insert(Box::new(Followed {
            tag,
            serial: self.serials,
            ..Followed::default()
        }))
    }

    /// A request's events come in their order, and `Ended` is the last. A worker's name applies at once.
    #[inline]
    pub fn tell(&mut self, ticket: Ticket, at: f64, event: Event) {
        // One that comes too late must not turn time back.
        let (request, at) = (&mut self.requests[ticket], at.max(self.now));
        let mark = match event {
            Event::Asked(asked) => {
                request.asked = *asked;
                Mark::Asked
            }
            Event::Worker(name) => return request.worker = Some(name),
            Event::OutputOpened => Mark::OutputOpened,
            Event::Chunk(chunk) => {
                if let Some((since, last, Mark::Chunk(earlier))) = self.told.last_mut()
                    && *last as Ticket == ticket
                    && at - *since < TOGETHER_MS
                {
                    return earlier.tokens = earlier.tokens.saturating_add(chunk.tokens);
                }
                request.latest_told = at;
                Mark::Chunk(chunk)
            }
            Event::Unfollowed => Mark::Unfollowed,
            Event::Ended(ended) => {
                request.ending = Some(ended);
                Mark::Ended
            }
        };
        self.told.push((at, ticket as u32, mark));
    }

    /// At this instant so many streams run that have no ticket, and such a request may have arrived up to `until`.
    pub fn tell_unread(&mut self, at: f64, running: u32, until: Option<f64>) {
        if self.unread_streams.back().map_or(0, |(_, earlier)| *earlier) != running {
            self.unread_streams.push_back((at, running));
        }
        self.unread_until = until;
    }

    pub fn account(&self, ticket: Ticket, tag: &Tag) -> Option<&Account<Tag>> {
        Some(&self.requests.get(ticket).filter(|it| it.tag == *tag)?.account)
    }

    /// Those whose costs are known.
    pub fn engines(&self) -> Vec<EngineState> {
        let state = |engine: &Accountant<Tag>| {
            let (costs, saturation) = engine.costs(false).zip(engine.saturation(self.now))?;
            self.is_sorted(engine.streams.engine).then(|| EngineState {
                name: engine.name.clone(),
                costs,
                saturation,
            })
        };
        self.engines.values().filter_map(state).collect()
    }

    fn is_sorted(&self, engine: usize) -> bool {
        let is_split =
            self.engines.get(&engine).is_some_and(|it| it.streams.split_until >= self.now);
        !self.sorter.engines[engine].disorder.holds() && !is_split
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
            self.show_sorter(at, ticket as Ticket, mark);
        }
        told.shrink_to(4 * due);
        (self.told, self.now) = (told, if is_final { self.now } else { now });
        for ticket in std::mem::take(&mut self.being_sorted) {
            count_one();
            match self.requests.get(ticket).map(|it| &it.place).filter(|it| it.is_being_sorted()) {
                Some(place) if is_final || place.is_overdue(now) => self.sort(ticket, true),
                Some(_) => self.being_sorted.push(ticket),
                None => {}
            }
        }
        while let Some((at, ticket, mark)) = self.sorted.pop_front_if(|(at, ticket, mark)| {
            !matches!(mark, Mark::Chunk(_)) || !self.requests[*ticket as Ticket].place.holds_up(*at)
        }) {
            count_one();
            self.show_accountant(at, ticket as Ticket, mark);
        }
        self.book(self.sorted.front().map_or(now, |(at, ..)| *at), now, is_final, rest);
        let ended = std::mem::take(&mut self.ended);
        let done: Vec<_>;
        (done, self.ended) = ended.into_iter().partition(|ticket| self.is_settled(*ticket));
        let statements = done.into_iter().map(|ticket| self.close(ticket)).collect();
        self.unplaced
            .retain(|ticket| self.requests.get(*ticket).is_some_and(|it| it.is_unplaced()));
        self.forget(now);
        statements
    }

    fn show_sorter(&mut self, at: f64, ticket: Ticket, mark: Mark) {
        let place = &mut self.requests[ticket].place;
        let was_being_sorted = place.is_being_sorted();
        match mark {
            Mark::Chunk(chunk) if self.sorter.chunk(place, at, chunk.tokens) => {
                let must = place.is_overdue(at);
                self.being_sorted.extend((!was_being_sorted).then_some(ticket));
                self.sort(ticket, must);
            }
            Mark::Unfollowed | Mark::Ended => {
                if was_being_sorted {
                    self.sort(ticket, true);
                }
                self.sorter.leave(&mut self.requests[ticket].place);
            }
            _ => {}
        }
        self.sorted.push_back((at, ticket as u32, mark));
    }

    fn sort(&mut self, ticket: Ticket, must: bool) {
        let Followed { place, asked, worker, .. } = &mut *self.requests[ticket];
        self.sorter.sort(place, &asked.model, worker, must);
    }

    fn show_accountant(&mut self, at: f64, ticket: Ticket, mark: Mark) {
        if let Some(id) =
            self.requests[ticket].place.engine.filter(|id| !self.engines.contains_key(id))
        {
            self.add_engine(id, at);
        }
        if at >= self.next_census {
            self.count_requests(at);
        }
        let request = &mut self.requests[ticket];
        let sorted_into = request.place.engine.filter(|_| request.asked.streams);
        let is_streaming = request.first_chunk.is_some() && request.asked.streams;
        match mark {
            Mark::Asked => {
                request.asked_at = Some(at);
                return self.unplaced.push(ticket);
            }
            Mark::OutputOpened => return request.opened_at = Some(at),
            Mark::Ended => {
                request.ended_at = Some(at);
                self.ended.push(ticket);
            }
            Mark::Chunk(_) | Mark::Unfollowed => {}
        }
        let leaves = match mark {
            Mark::Chunk(_) => is_streaming && sorted_into != request.engine,
            Mark::Unfollowed => is_streaming,
            _ => request.first_chunk.is_some() || request.prefilled_at.is_some(),
        };
        if let Some(engine) =
            request.engine.filter(|_| leaves).and_then(|id| self.engines.get_mut(&id))
        {
            engine.leave(ticket, request, at);
            request.moved_at = request.last_chunk;
        }
        match (mark, sorted_into.and_then(|id| self.engines.get_mut(&id))) {
            (Mark::Chunk(chunk), Some(engine)) => {
                engine.streams.chunk(ticket, request, at, chunk, &engine.known.limits)
            }
            // Either its chunks are no longer followed, or there is no room for its engine.
            (Mark::Chunk(_) | Mark::Unfollowed, _) => request.asked.streams = false,
            _ => {}
        }
    }

    fn add_engine(&mut self, id: usize, now: f64) {
        let rhythm = &self.sorter.engines[id];
        let named = |number: usize| match &rhythm.worker {
            Some(worker) if number == 1 => format!("{}#{worker}", rhythm.models[0]),
            Some(worker) => format!("{}#{worker}#{number}", rhythm.models[0]),
            None => format!("{}#{number}", rhythm.models[0]),
        };
        let name = (1..).map(named).find(|name| self.engines.values().all(|it| it.name != *name));
        let since = self.unplaced.first().map_or(now, |first| self.requests[*first].waits_since());
        self.engines
            .insert(id, Accountant::new(id, name.unwrap_or_default(), self.known.clone(), since));
    }

    /// The engines that a request for this model may be on. Of several idle ones, the last to work stands for all.
    fn serving(&self, model: &str, now: f64) -> Vec<usize> {
        let all = || {
            self.sorter
                .engines
                .iter()
                .filter(|(id, it)| it.serves(model) && self.engines.contains_key(id))
        };
        let latest = all().map(|(_, it)| it.last_chunk).fold(f64::MIN, f64::max);
        all()
            .filter(|(_, it)| it.is_at_work(now) || it.last_chunk == latest)
            .map(|(id, _)| id)
            .collect()
    }

    /// Calls `visit` with each request that is on no engine yet, and with the engines that it may be on.
    fn each_unplaced(&self, now: f64, mut visit: impl FnMut(Ticket, &Followed<Tag>, &[usize])) {
        let mut serving = BTreeMap::new();
        for ticket in self.unplaced.iter().filter(|ticket| self.requests[**ticket].is_unplaced()) {
            let request = &self.requests[*ticket];
            let model = &*request.asked.model;
            visit(
                *ticket,
                request,
                serving.entry(model).or_insert_with(|| self.serving(model, now)),
            );
        }
    }

    /// Tells each engine its load: contexts grow, streams fall silent, and requests run that stream nothing.
    fn count_requests(&mut self, now: f64) {
        self.next_census = now + CENSUS_MS;
        let mut loads = BTreeMap::<usize, Load>::new();
        for (_, request) in self.requests.iter_mut().filter(|(_, it)| it.ended_at.is_none()) {
            let Some(engine) = request.engine.and_then(|id| self.engines.get(&id)) else {
                continue;
            };
            request.is_flowing &= engine.streams.steps.rounds - request.last_round < MISSED_ROUNDS;
            if request.is_flowing || !request.asked.streams || request.first_chunk.is_none() {
                loads.entry(engine.streams.engine).or_default().add(load_of(request), 1.0);
            }
        }
        let (mut has_queue, mut in_line) = (Vec::new(), Vec::new());
        self.each_unplaced(now, |ticket, request, engines| {
            for id in engines.iter().filter(|_| request.ended_at.is_none()) {
                // One that streams nothing is taken to run, unless a stream that came before it still waits.
                let is_in_line = has_queue.contains(id);
                if request.asked.streams
                    && !is_in_line
                    && engines.len() == 1
                    && !self.engines[id].streams.has_passed(request, &self.engines[id].known)
                {
                    has_queue.push(*id);
                }
                let waits = request.asked.streams || is_in_line;
                let load =
                    if waits { Load { waiting: 1.0, ..Load::default() } } else { load_of(request) };
                loads.entry(*id).or_default().add(load, 1.0 / engines.len() as f64);
                in_line.extend((is_in_line && !request.asked.streams).then_some(ticket));
            }
        });
        in_line.into_iter().for_each(|ticket| self.requests[ticket].first_in_line_at = now);
        let unread = self.unread_streams.iter().rev().find(|(from, _)| *from <= now);
        let unread = unread.map_or(0.0, |(_, count)| f64::from(*count) / loads.len().max(1) as f64);
        for (id, engine) in &mut self.engines {
            engine.streams.steps.count_load_until(now);
            engine.streams.steps.load =
                loads.remove(id).map_or_else(Load::default, |load| load.with_more(unread));
        }
    }

    /// The accountants know all up to the instant `known_until`.
    fn book(&mut self, known_until: f64, now: f64, is_final: bool, rest: fn()) {
        let ends = || self.ended.iter().filter_map(|ticket| self.requests[*ticket].ended_at);
        let latest_end =
            |age: f64| ends().filter(|end| is_final || now - end >= age).fold(f64::MIN, f64::max);
        // Once one record is overdue, those that nearly are go with it.
        let is_overdue = latest_end(LONGEST_WAIT_MS) > f64::MIN;
        let overdue_until = if is_overdue { latest_end(0.75 * LONGEST_WAIT_MS) } else { f64::MIN };
        let wanted_until = latest_end(0.0);
        let mut unplaced: BTreeMap<_, _> =
            self.engines.keys().map(|id| (*id, Vec::new())).collect();
        self.each_unplaced(known_until, |ticket, _, engines| {
            // A model that no stream has named yet may be an adapter on any engine.
            for (_, list) in
                unplaced.iter_mut().filter(|(id, _)| engines.is_empty() || engines.contains(id))
            {
                list.extend((list.len() < MOST_UNPLACED).then_some((ticket, engines.len() == 1)));
            }
        });
        for (id, unplaced) in unplaced {
            rest();
            let is_sorted = self.is_sorted(id);
            let around = Surroundings {
                now: known_until,
                wanted_until,
                overdue_until,
                unplaced,
                is_sorted,
                unread_until: self.unread_until,
            };
            if let Some(engine) = self.engines.get_mut(&id) {
                engine.advance(&around, &mut self.requests);
            }
        }
    }

    fn is_settled(&self, ticket: Ticket) -> bool {
        let request = &self.requests[ticket];
        let is_booked = |engine: &Accountant<Tag>| {
            Some(engine.books.timeline.booked_until()) >= request.ended_at
        };
        request.unsettled == 0 && (!request.is_unplaced() || self.engines.values().all(is_booked))
    }

    fn forget(&mut self, now: f64) {
        let counted = self.sorted.front().map_or(now, |(at, ..)| *at);
        let outdated = self.unread_streams.partition_point(|(from, _)| *from <= counted);
        self.unread_streams.drain(..outdated.saturating_sub(1));
        let oldest = self.requests.iter().filter_map(|(_, it)| it.asked_at).fold(now, f64::min);
        self.engines.values_mut().for_each(|engine| engine.forget_before(oldest));
        let is_unused = |id: &usize| {
            self.requests
                .iter()
                .all(|(_, it)| it.engine != Some(*id) && it.place.engine != Some(*id))
        };
        if let Some(id) = self.sorter.expendable(now).filter(is_unused) {
            self.sorter.engines.remove(id);
            self.engines.remove(&id);
        }
    }

    fn close(&mut self, ticket: Ticket) -> Statement<Tag> {
        let mut request = *self.requests.remove(ticket);
        let (from, to) = (request.waits_since(), request.ended_at.unwrap_or(0.0));
        let serving =
            if request.is_unplaced() { self.serving(&request.asked.model, to) } else { Vec::new() };
        if let ([id], true) = (&serving[..], request.asked.streams)
            && let Some(engine) = self.engines.get_mut(id)
        {
            engine.settle_abandoned(&mut request, to);
        }
        let saw_steps = request.first_chunk.is_some() || request.account.ledger.total() > 0.0;
        let unexplained = match request.engine {
            _ if request.account.unsorted_ms * 4.0 > to - from => Some(Unexplained::OutOfStep),
            Some(_) if request.keeps_its_own_pace() => Some(Unexplained::WhichEngine),
            Some(_) if saw_steps => None,
            None if request.fate() == Some(Fate::Refused) || request.asked_at.is_none() => None,
            None if serving.len() > 1 => Some(Unexplained::WhichEngine),
            _ => Some(Unexplained::NoSteps),
        };
        let id = request.engine.filter(|_| unexplained.is_none());
        let is_sorted = id.is_some_and(|id| self.engines.contains_key(&id) && self.is_sorted(id));
        let mut engine = id.and_then(|id| self.engines.get_mut(&id));
        let costs = engine.as_mut().filter(|_| is_sorted).and_then(|it| it.costs_for_record(to));
        let engine = engine.as_deref();
        Statement {
            engine: engine.map(|engine| engine.name.clone()),
            saturation: engine.filter(|_| is_sorted).and_then(|engine| engine.saturation(to)),
            round_ms: engine.map_or(0.0, |engine| engine.books.round_ms),
            step_ms: engine.map_or(0.0, |engine| engine.books.step_ms),
            tokens_per_chunk: engine.map_or(1.0, |engine| engine.streams.steps.tokens_per_chunk()),
            bytes_per_token: engine
                .map_or(BYTES_PER_TOKEN, |engine| engine.known.bytes_per_token()),
            costs,
            unexplained,
            request,
        }
    }
}
