//! Tells engines apart. The streams of one engine get their chunks at the ends of its steps, so a new stream belongs
//! to the engine whose chunks come together with its own. The model's name does not decide: adapters share an engine,
//! and data-parallel ranks share a name.

use std::collections::VecDeque;

use slab::Slab;

use super::fit::RecentMajority;
use super::tuning::*;

const MOST_ENGINES: usize = 64;
const MOST_MODELS: usize = 1024;
/// Enough to cover a stream's sorting.
const KEPT_BURSTS: usize = 8 * MOST_SORTING_CHUNKS;

/// Chunks that arrived together, as those of one step do.
#[derive(Clone, Copy)]
struct Burst {
    first: f64,
    last: f64,
    /// The engine had no known stream from here until the next burst, so a chunk in between says nothing against it.
    ends_run: bool,
}

/// When one engine's streams got their chunks.
#[derive(Default)]
pub struct Rhythm {
    /// The names that its requests use. The first, which names the engine, is that of its first stream.
    pub models: Vec<Box<str>>,
    pub worker: Option<Box<str>>,
    pub streams: u32,
    pub last_chunk: f64,
    bursts: VecDeque<Burst>,
    /// When the latest rounds began. In a round, each stream gets one chunk.
    rounds: VecDeque<f64>,
    round: u64,
    joined: u64,
    /// Raised when this engine turns out to be a duplicate of another, which makes its streams be sorted again.
    resorts: u32,
    /// Whether the new streams of its model keep fitting no engine, as behind a gateway that buffers.
    pub disorder: RecentMajority,
}

impl Rhythm {
    pub fn serves(&self, model: &str) -> bool {
        self.models.iter().any(|it| **it == *model)
    }

    pub fn is_at_work(&self, now: f64) -> bool {
        self.streams > 0 || now - self.last_chunk < AT_WORK_MS
    }

    #[inline]
    fn note(&mut self, at: f64) {
        let is_latest = self.bursts.back().is_none_or(|burst| burst.first <= at);
        let after = match is_latest {
            true => self.bursts.len(),
            false => self.bursts.partition_point(|burst| burst.first <= at),
        };
        match after.checked_sub(1).map(|before| &mut self.bursts[before]) {
            Some(Burst { last, .. }) if at - *last < TOGETHER_MS => *last = last.max(at),
            _ => {
                self.bursts.insert(after, Burst { first: at, last: at, ends_run: false });
                self.bursts.drain(..self.bursts.len().saturating_sub(KEPT_BURSTS));
            }
        }
        self.last_chunk = self.last_chunk.max(at);
    }

    /// How badly a stream's `chunks` fit this engine: their mean distance from its nearest burst, where 0 is on a burst and
    /// 1 is halfway between two. Also returns how many of the chunks came while the engine ran.
    fn misfit(&self, chunks: &[f64], pace: f64) -> (f64, usize) {
        let near = TOGETHER_MS.min(TOGETHER_SHARE * pace);
        let distance = |at: &f64| {
            let after = self.bursts.partition_point(|burst| burst.first <= at + near);
            let Burst { last: before, ends_run, .. } = *self.bursts.get(after.checked_sub(1)?)?;
            if ends_run && at - before >= near {
                return None;
            }
            let next = self.bursts.get(after).map_or(f64::MAX, |burst| burst.first);
            let distance = ((at - before).min(next - at) - near).max(0.0);
            Some((2.0 * distance / ((next - before).min(pace) - near).max(1e-3)).min(1.0))
        };
        let (sum, count) =
            chunks.iter().filter_map(distance).fold((0.0, 0), |(sum, n), it| (sum + it, n + 1));
        (if count == 0 { 1.0 } else { sum / count as f64 }, count)
    }

    /// Whether it made several rounds for each of the chunks. On a fast engine with many bursts, any chunk is near one.
    fn outpaces(&self, chunks: &[f64]) -> bool {
        let begun = |at: &f64| self.rounds.partition_point(|began| began <= at);
        let rounds = chunks.windows(2).map(|gap| (begun(&gap[1]) - begun(&gap[0])) as f64);
        super::fit::median(rounds).is_some_and(|rounds| rounds >= 2.0)
    }

    /// Whether it has made several rounds since a stream's latest chunk.
    fn has_gone_on_since(&self, chunk: f64) -> bool {
        self.rounds.iter().nth_back(MISSED_ROUNDS as usize).is_some_and(|began| *began > chunk)
    }

    /// Whether one of its rounds began in each gap between the chunks. A gap can have none, since the rounds shift when
    /// the stream that marked them leaves. If the longest gap has several, the stream stalled alone, on another engine.
    fn keeps_level_with(&self, chunks: &[f64]) -> bool {
        let begun = |at: f64| self.rounds.partition_point(|began| *began <= at + TOGETHER_MS);
        let counts = || chunks.windows(2).map(|gap| begun(gap[1]) - begun(gap[0]));
        let longest = chunks.windows(2).max_by(|a, b| (a[1] - a[0]).total_cmp(&(b[1] - b[0])));
        self.streams > 0
            && longest.is_none_or(|gap| begun(gap[1]) - begun(gap[0]) <= 1)
            && counts().filter(|it| *it > 1).count() <= 1
            && 4 * counts().filter(|it| *it == 0).count() <= chunks.len()
    }
}

/// Which engine a stream has been assigned to, or what has been seen of it until then.
#[derive(Default)]
pub struct Membership {
    pub engine: Option<usize>,
    /// While it is being sorted: its chunks so far, and the tokens in all but the first.
    chunks: Vec<f64>,
    tokens: u32,
    last: f64,
    last_tokens: u16,
    /// Its latest chunks that all had one number of tokens, above one. Speculative decoding is never so regular.
    like_chunks: usize,
    /// While it is one of its engine's streams: the engine's `round` and `resorts` at its last chunk.
    member: Option<(u64, u32)>,
    rounds_behind: f64,
}

impl Membership {
    pub fn is_being_sorted(&self) -> bool {
        !self.chunks.is_empty()
    }

    /// Whether its chunk of this instant has to wait, since the stream has yet to be assigned to an engine.
    pub fn holds_up(&self, chunk: f64) -> bool {
        self.chunks.first().is_some_and(|first| chunk >= *first)
    }

    pub fn is_overdue(&self, now: f64) -> bool {
        self.chunks.len() >= MOST_SORTING_CHUNKS
            || self.chunks.first().is_some_and(|first| now - first > LONGEST_SORTING_MS)
    }
}

#[derive(Default)]
pub struct Sorter {
    pub engines: Slab<Rhythm>,
}

impl Sorter {
    /// Returns whether it is time to try sorting the stream.
    #[inline]
    pub fn chunk(&mut self, place: &mut Membership, at: f64, tokens: u16) -> bool {
        let previous = std::mem::replace(&mut place.last, at);
        // With a stream interval, a stream's last chunk is short and comes out of turn.
        let last_tokens = std::mem::replace(&mut place.last_tokens, tokens);
        let is_in_turn = tokens >= last_tokens;
        place.like_chunks = if tokens == last_tokens && tokens > 1 {
            place.like_chunks + 1
        } else if is_in_turn {
            0
        } else {
            place.like_chunks
        };
        if let Some((engine, (round, resorts))) = place.engine.zip(place.member) {
            let engine = &mut self.engines[engine];
            if is_in_turn
                && at - previous >= TOGETHER_MS
                && engine.rounds.back().is_none_or(|it| previous >= *it)
            {
                engine.rounds.push_back(at);
                engine.rounds.drain(..engine.rounds.len().saturating_sub(KEPT_BURSTS));
                engine.round += 1;
            }
            // A stream may miss one round in ten without falling behind, since some tokens have no text.
            place.rounds_behind =
                (place.rounds_behind + (engine.round - round) as f64 - 1.1).max(0.0);
            if place.rounds_behind < STRAY_ROUNDS && resorts == engine.resorts {
                place.member = Some((engine.round, resorts));
                engine.note(at);
                return false;
            }
            self.leave(place);
        }
        place.tokens += if place.is_being_sorted() { tokens.into() } else { 0 };
        if at - previous < TOGETHER_MS && place.is_being_sorted() {
            return false;
        }
        place.chunks.push(at);
        place.chunks.len() <= 2
            || [SORTING_CHUNKS, MOST_SORTING_CHUNKS].contains(&place.chunks.len())
    }

    pub fn leave(&mut self, place: &mut Membership) {
        if let Some((engine, _)) = place.engine.zip(place.member.take()) {
            let engine = &mut self.engines[engine];
            engine.streams -= 1;
            if let Some(last) = engine.bursts.back_mut() {
                last.ends_run = engine.streams == 0;
            }
        }
    }

    /// Puts the stream on an engine. Unless it `must`, it is left as it is while there is any doubt.
    pub fn sort(
        &mut self,
        place: &mut Membership,
        model: &str,
        worker: &Option<Box<str>>,
        must: bool,
    ) {
        let running = self.engines.iter().filter(|(_, it)| it.streams > 0 && it.serves(model));
        let is_crowded = running.count() >= 2;
        let (known, fits) = match self.choose(place, model, worker, must) {
            Choice::Wait => return,
            Choice::InStepWith(engine) => (Some(engine), true),
            Choice::Alone(idle) => (idle, false),
        };
        let new = || Rhythm { worker: worker.clone(), ..Rhythm::default() };
        let has_room = self.engines.len() < MOST_ENGINES;
        let chosen = known.or_else(|| has_room.then(|| self.engines.insert(new())));
        let chunks = std::mem::take(&mut place.chunks);
        (place.engine, place.tokens, place.rounds_behind) = (chosen, 0, 0.0);
        let Some(engine) = chosen.map(|id| &mut self.engines[id]) else { return };
        if !engine.serves(model) && engine.models.len() < MOST_MODELS {
            engine.models.push(model.into());
        }
        (engine.streams, engine.joined) = (engine.streams + 1, engine.joined + 1);
        chunks.into_iter().for_each(|at| engine.note(at));
        place.member = Some((engine.round, engine.resorts));
        let mut same_model: Vec<_> =
            self.engines.iter_mut().filter(|(_, it)| it.serves(model)).collect();
        let mut disorder = same_model.first().map(|(_, it)| it.disorder).unwrap_or_default();
        disorder.note(is_crowded && !fits);
        same_model.iter_mut().for_each(|(_, it)| it.disorder = disorder);
    }

    fn choose(
        &mut self,
        place: &Membership,
        model: &str,
        worker: &Option<Box<str>>,
        must: bool,
    ) -> Choice {
        // A first token may come of a step of its own.
        let chunks = &place.chunks[usize::from(place.chunks.len() > 1)..];
        let tokens = f64::from(place.tokens) / chunks.len() as f64;
        let pace = super::fit::median(place.chunks.windows(2).map(|gap| gap[1] - gap[0]));
        let has_evidence = place.chunks.len() >= SORTING_CHUNKS;
        let mut engines: Vec<_> =
            self.engines.iter().filter(|(_, it)| it.worker == *worker).collect();
        engines.sort_by_key(|(id, it)| (Some(*id) != place.engine, u64::MAX - it.joined));
        // A new stream can stand still for seconds with the rest of its engine, as in a long prefill, while others run.
        let goes_on = |it: &Rhythm| it.has_gone_on_since(place.last);
        if engines.iter().any(|(_, it)| it.streams > 0 && it.serves(model) && !goes_on(it)) {
            engines.retain(|(_, it)| !goes_on(it));
        }
        let own = || engines.iter().filter(|(_, it)| it.serves(model));
        if engines.iter().all(|(_, it)| it.streams == 0 && it.last_chunk < place.chunks[0]) {
            return Choice::Alone(own().next().map(|(id, _)| *id));
        }
        // A stream that is sent only every so many steps meets the others too seldom to be compared with them.
        let is_regular =
            place.like_chunks > 0 && place.like_chunks + 2 >= chunks.len().min(SORTING_CHUNKS);
        let has_interval = tokens >= SURELY_INTERVAL || is_regular && (must || has_evidence);
        if let Some((id, _)) = own().next().filter(|_| has_interval) {
            return Choice::InStepWith(*id);
        }
        if !must && !has_evidence {
            return Choice::Wait;
        }
        let compare = |(id, it): &(usize, &Rhythm)| {
            let (misfit, count) = it.misfit(chunks, pace.unwrap_or(f64::MAX));
            let is_slower_model = !it.serves(model) && it.outpaces(chunks);
            (*id, if is_slower_model { 1.0 } else { misfit }, 2 * count >= chunks.len())
        };
        let compared: Vec<_> = engines.iter().map(compare).collect();
        let is_own = |id: usize| self.engines[id].serves(model);
        let mut fitting: Vec<_> = compared
            .iter()
            .filter(|(id, misfit, _)| *misfit < if is_own(*id) { POSSIBLE_FIT } else { SURE_FIT })
            .collect();
        // Among those that surely fit, the order is kept: its own engine, and then the busiest.
        fitting.sort_by(|a, b| {
            a.2.cmp(&b.2).reverse().then(a.1.max(SURE_FIT).total_cmp(&b.1.max(SURE_FIT)))
        });
        let is_idle = |(id, _, overlaps): &&(usize, f64, bool)| {
            let engine = &self.engines[*id];
            is_own(*id)
                && !overlaps
                && engine.streams == 0
                && (has_evidence || engine.is_at_work(place.last))
        };
        let is_level =
            |(_, it): &&(usize, &Rhythm)| tokens >= MAY_BE_INTERVAL && it.keeps_level_with(chunks);
        // With a short stream interval, streams of one engine can keep to different steps. A stall that they share
        // shows that they are one.
        let may_take_turns =
            tokens >= MAY_BE_INTERVAL && own().filter(|(_, it)| it.streams > 0).count() > 1;
        let has_stalled = chunks.windows(2).any(|gap| Some((gap[1] - gap[0]) / 2.0) > pace);
        if let [&(id, _), ref duplicates @ ..] = own()
            .filter(|it| may_take_turns && has_stalled && must && is_level(it))
            .collect::<Vec<_>>()[..]
        {
            let duplicates: Vec<_> = duplicates.iter().map(|(duplicate, _)| *duplicate).collect();
            duplicates.into_iter().for_each(|duplicate| self.engines[duplicate].resorts += 1);
            return Choice::InStepWith(id);
        }
        match fitting[..] {
            [&(id, misfit, true)] if misfit < SURE_FIT && is_own(id) && !may_take_turns => {
                Choice::InStepWith(id)
            }
            _ if !must => Choice::Wait,
            [&(id, ..), &(duplicate, misfit, true), ..] if misfit < SURE_FIT && has_evidence => {
                // Two engines that fit one stream for so long are probably one.
                self.engines[duplicate].resorts += 1;
                Choice::InStepWith(id)
            }
            [&(id, ..), ..] => Choice::InStepWith(id),
            [] => match (own().find(is_level), compared.iter().find(is_idle)) {
                (Some((id, _)), _) => Choice::InStepWith(*id),
                (None, Some((idle, ..))) => Choice::Alone(Some(*idle)),
                // A few chunks do not show a new engine.
                (None, None) => {
                    Choice::Alone(own().next().filter(|_| !has_evidence).map(|(id, _)| *id))
                }
            },
        }
    }

    /// The idle engine that may be forgotten to make room, if room is short.
    pub fn expendable(&self, now: f64) -> Option<usize> {
        let idle = self.engines.iter().filter(|(_, it)| !it.is_at_work(now));
        let (id, oldest) = idle.min_by(|a, b| a.1.last_chunk.total_cmp(&b.1.last_chunk))?;
        (self.engines.len() == MOST_ENGINES || now - oldest.last_chunk > 3_600_000.0).then_some(id)
    }
}

enum Choice {
    Wait,
    InStepWith(usize),
    /// On an engine that was idle, or else on a new one.
    Alone(Option<usize>),
}
