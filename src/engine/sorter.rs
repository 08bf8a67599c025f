//! Tells engines apart. The streams of one engine get their chunks together, so they are sorted into groups by that.
//!
//! A group is an engine, unless several groups of a model keep losing the same time. Those are one engine that
//! sends its streams' chunks in turns. Groups of two models that do so are adapters of one model.

use std::collections::BTreeMap;

use slab::Slab;

use super::group::{Group, KEPT_CHUNKS};
use super::rounds::TOGETHER_MS;

/// A stream is compared with the groups when it has so many chunks, unless the answer is already clear. One that has
/// streamed for so long is sorted in any case.
const TRIES: [usize; 2] = [12, 30];
const LONGEST_SORTING_MS: f64 = 2000.0;
/// The logarithm of odds that leave no doubt.
const SURE: f64 = 7.0;
/// A stream that has missed so many more of its group's rounds than is usual is sorted again.
const MOST_MISSED: f64 = 8.0;
const MOST_GROUPS: usize = 64;
/// Only so many of the nearest groups are compared with a stream in full.
const CANDIDATES: usize = 3;
pub const MOST_POOLS: usize = 32;
/// Two groups that lose so many rounds, and stay level meanwhile, have lost them together.
const SHARED_LOSS: f64 = 3.0;

/// The engines that serve the same models, and that no reply tells apart.
#[derive(Default)]
pub struct Pool {
    pub models: Vec<Box<str>>,
    pub worker: Option<Box<str>>,
    /// Near one if new streams keep fitting no group.
    disorder: f64,
    /// All its groups are one engine.
    is_one: bool,
    pub has_large_chunks: bool,
}

/// Where a stream stands with the sorter.
#[derive(Default)]
pub struct Place {
    pub group: Option<usize>,
    stream: u64,
    /// Its chunks so far, while it is being sorted.
    chunks: Vec<f64>,
    last: f64,
    /// Its group's count of rounds at its last chunk, and how many of those it has missed of late.
    round: f64,
    missed: f64,
}

impl Place {
    pub fn is_being_sorted(&self) -> bool {
        !self.chunks.is_empty()
    }

    pub fn is_overdue(&self, now: f64) -> bool {
        self.chunks.len() >= KEPT_CHUNKS
            || self.chunks.first().is_some_and(|first| now - first > LONGEST_SORTING_MS)
    }

    /// A first token may come of a step of its own.
    pub fn decoded(&self) -> &[f64] {
        &self.chunks[usize::from(self.chunks.len() > 1)..]
    }
}

/// What has turned out to be one, by the id that is kept and the id that goes.
pub enum Merger {
    Groups([usize; 2]),
    Pools([usize; 2]),
}

#[derive(Default)]
pub struct Sorter {
    pub pools: Slab<Pool>,
    pub groups: Slab<Group>,
    serials: u64,
    next_merging: f64,
    /// For each pair of groups: how far one was ahead, and what each had lost, when they were last compared afresh.
    pairs: BTreeMap<[u64; 2], [f64; 3]>,
    /// For each pair of pools, and each pool with itself: positive if their groups lose the same time.
    votes: BTreeMap<[usize; 2], i32>,
}

impl Sorter {
    /// Returns whether it is time to try sorting the stream.
    #[inline]
    pub fn chunk(&mut self, place: &mut Place, at: f64) -> bool {
        let previous = std::mem::replace(&mut place.last, at);
        if let Some(group) = place.group.and_then(|group| self.groups.get_mut(group)) {
            group.chunk(place.stream, at, previous);
            let rounds = group.rounds - std::mem::replace(&mut place.round, group.rounds);
            place.missed = (place.missed + rounds - 1.1).max(0.0);
            if place.missed < MOST_MISSED {
                return false;
            }
            group.leave(place.stream, false);
            place.group = None;
        }
        if at - previous < TOGETHER_MS && place.is_being_sorted() {
            return false;
        }
        place.chunks.push(at);
        place.chunks.len() == 1 || TRIES.contains(&place.chunks.len())
    }

    pub fn leave(&mut self, place: &mut Place) {
        if let Some(group) = place.group.take().and_then(|group| self.groups.get_mut(group)) {
            group.leave(place.stream, true);
        }
        place.chunks = Vec::new();
    }

    pub fn pool_of(&mut self, model: &str, worker: &Option<Box<str>>) -> Option<usize> {
        let serves =
            |pool: &Pool| pool.worker == *worker && pool.models.iter().any(|it| **it == *model);
        let known = self.pools.iter().find(|(_, pool)| serves(pool)).map(|(id, _)| id);
        let new = || Pool { models: vec![model.into()], worker: worker.clone(), ..Pool::default() };
        known.or_else(|| (self.pools.len() < MOST_POOLS).then(|| self.pools.insert(new())))
    }

    /// Puts a stream into the group that it fits best, or else into a new one. Unless it `must`, it is left as it is
    /// while that is in doubt. Returns whether it is no longer being sorted.
    pub fn sort(&mut self, place: &mut Place, pool: usize, must: bool) -> bool {
        let own = || self.groups.iter().filter(|(_, group)| group.pool == pool);
        let running = own().filter(|(_, group)| group.streams > 0).count();
        let candidates = nearest(own(), place.decoded())
            .filter_map(|(id, group)| Some((group.odds(place.decoded(), place.last + 1.0)?, id)));
        let (mut best, mut second, mut likeliest) = (f64::MIN, f64::MIN, None);
        for (odds, id) in candidates.take(CANDIDATES) {
            second = second.max(odds.min(best));
            if odds > best {
                (best, likeliest) = (odds, Some(id));
            }
            // A farther group seldom settles what the nearer ones leave in doubt, and each is costly to weigh.
            let is_clear = (best > SURE && best - second > SURE) || best < -4.0 * SURE;
            if !(must || is_clear) {
                return false;
            }
        }
        // Most servers have one engine, so a new one needs more evidence than a known one.
        let known = likeliest.filter(|_| best > -SURE);
        let disorder = &mut self.pools[pool].disorder;
        *disorder += 0.15 * (f64::from(u8::from(best < SURE / 2.0 && running >= 2)) - *disorder);
        self.serials += 1;
        let new = || {
            (self.groups.len() < MOST_GROUPS)
                .then(|| self.groups.insert(Group::new(pool, self.serials)))
        };
        (place.group, place.stream) = (known.or_else(new), self.serials);
        if let Some(group) = place.group.map(|id| &mut self.groups[id]) {
            group.join(place.stream, place.decoded());
            (place.round, place.missed) = (group.rounds, 0.0);
        }
        place.chunks = Vec::new();
        true
    }

    /// Moves a stream to the group that its own has turned out to be part of.
    pub fn transfer(&mut self, place: &mut Place, group: usize) {
        self.leave(place);
        self.groups[group].join(place.stream, &[]);
        (place.group, place.round) = (Some(group), self.groups[group].rounds);
    }

    /// Two groups of a pool whose chunks have come together for a while.
    fn twins(&self, now: f64) -> Option<[usize; 2]> {
        let running = || self.groups.iter().filter(|(_, group)| group.streams > 0);
        running().find_map(|(merged, newer)| {
            let chunks = newer.typical_chunks();
            let older =
                running().filter(|(_, it)| it.pool == newer.pool && it.serial < newer.serial);
            let (kept, group) = nearest(older, &chunks).next()?;
            (group.odds(&chunks, now)? > 2.0 * SURE).then_some([kept, merged])
        })
    }

    /// Drops the groups that have ended, and compares the others.
    pub fn review(&mut self, now: f64) -> Option<Merger> {
        self.groups.retain(|_, group| {
            group.streams > 0 || now - group.last_chunk < 1.5 * LONGEST_SORTING_MS
        });
        if now >= self.next_merging {
            if let Some(twins) = self.twins(now) {
                return Some(Merger::Groups(twins));
            }
            self.next_merging = now + 50.0 * self.groups.len().pow(2).clamp(8, 200) as f64;
        }
        let running: Vec<_> =
            self.groups.iter().map(|(_, group)| group).filter(|it| it.streams > 0).collect();
        let earlier = std::mem::take(&mut self.pairs);
        for (position, a) in running.iter().enumerate() {
            for b in &running[..position] {
                let pair = [a.serial, b.serial];
                let state = [a.rounds - b.rounds, a.lost, b.lost];
                let [lead, lost_a, lost_b] = earlier.get(&pair).copied().unwrap_or(state);
                let vote = match (state[0] - lead).abs() > 2.0 {
                    true => -2,
                    false => i32::from((a.lost - lost_a).min(b.lost - lost_b) >= SHARED_LOSS),
                };
                self.pairs.insert(pair, if vote == 0 { [lead, lost_a, lost_b] } else { state });
                let votes = self.votes.entry([a.pool.min(b.pool), a.pool.max(b.pool)]).or_default();
                *votes = (*votes + vote).clamp(-4, 12);
            }
        }
        for (id, pool) in &mut self.pools {
            // Engines seldom take turns with single tokens, so that needs more evidence.
            let needed = if pool.is_one {
                1
            } else if pool.has_large_chunks {
                2
            } else {
                10
            };
            let was_one =
                std::mem::replace(&mut pool.is_one, self.votes.get(&[id; 2]) >= Some(&needed));
            if was_one && !pool.is_one {
                self.groups
                    .iter_mut()
                    .filter(|(_, it)| it.pool == id)
                    .skip(1)
                    .for_each(|(_, it)| it.engine = None);
            }
        }
        let are_unnamed =
            |pair: &[usize; 2]| pair.iter().all(|pool| self.pools[*pool].worker.is_none());
        let kin = self
            .votes
            .iter()
            .find(|(pair, votes)| pair[0] != pair[1] && **votes >= 3 && are_unnamed(pair));
        let [kept, merged] = *kin?.0;
        self.groups
            .iter_mut()
            .filter(|(_, group)| group.pool == merged)
            .for_each(|(_, group)| group.pool = kept);
        let models = self.forget(merged).models;
        self.pools[kept].models.extend(models);
        self.pools[kept].models.truncate(1024);

        Some(Merger::Pools([kept, merged]))
    }

    pub fn forget(&mut self, pool: usize) -> Pool {
        self.votes.retain(|pair, _| !pair.contains(&pool));
        self.groups.retain(|_, group| group.pool != pool);
        self.pools.remove(pool)
    }

    fn votes_of(&self, pool: usize) -> i32 {
        self.votes.get(&[pool; 2]).copied().unwrap_or(0)
    }

    /// Whether all the pool's groups are one engine.
    pub fn is_one(&self, pool: usize) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.is_one)
    }

    /// Whether its engines are known well enough to name causes. Groups whose chunks hold several tokens may well
    /// be turns, so they have to show that they are not.
    pub fn is_sorted(&self, pool: usize) -> bool {
        let Some(Pool { has_large_chunks, disorder, is_one, .. }) = self.pools.get(pool) else {
            return false;
        };
        let running =
            self.groups.iter().filter(|(_, group)| group.pool == pool && group.streams > 0);
        let may_be_turns = *has_large_chunks && self.votes_of(pool) > -2 && running.count() > 1;
        *is_one || (*disorder < 0.5 && !may_be_turns)
    }
}

/// The groups in the order of their distance from these chunks.
fn nearest<'a>(
    groups: impl Iterator<Item = (usize, &'a Group)>,
    chunks: &[f64],
) -> impl Iterator<Item = (usize, &'a Group)> {
    let mut ranked: Vec<_> = groups.map(|it| (it.1.distance(chunks), it)).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    ranked.into_iter().map(|(_, group)| group)
}
