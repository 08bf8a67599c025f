//! Finds the turns that went to another replica than the turn before them. No one sidecar can see that.

use std::collections::HashMap;

use crate::tools::traffic::hash;
use record::{EngineCosts, Miss, Record, to_the_microsecond, unix_millis};
use tokenclock_core::engine::cache::LEAST_MISS_TOKENS;

/// About 40 MB. Moves among later turns are not found.
const MOST_TURNS: usize = 1 << 20;

struct SeenTurn {
    session: u64,
    instance: u64,
    start: f64,
    end: f64,
    prompt_tokens: u64,
}

impl SeenTurn {
    fn of(record: &Record) -> Option<Self> {
        Some(Self {
            session: hash((record.session.as_ref()?, &record.model)),
            instance: hash(record.instance.as_ref()?),
            start: unix_millis(record.start.0),
            end: unix_millis(record.ended()),
            prompt_tokens: record.cache.as_ref().and(record.prompt_tokens())?,
        })
    }
}

#[derive(Default)]
pub struct Turns(Vec<SeenTurn>);

/// By session and start: the prompt of the turn before, and the pause since it.
pub struct Moves(HashMap<(u64, u64), (u64, f64)>);

impl Turns {
    pub fn note(&mut self, record: &Record) {
        self.0.extend(SeenTurn::of(record).filter(|_| self.0.len() < MOST_TURNS));
    }

    pub fn moves(mut self) -> Moves {
        self.0.sort_by(|a, b| a.session.cmp(&b.session).then(a.start.total_cmp(&b.start)));
        let moved = |pair: &[SeenTurn]| {
            let [earlier, turn] = pair else { return None };
            // A turn that overlaps the last, or is shorter, may be a subagent's or a compaction.
            let follows = turn.session == earlier.session
                && turn.start >= earlier.end
                && turn.prompt_tokens >= earlier.prompt_tokens;
            (follows && turn.instance != earlier.instance).then(|| {
                (
                    (turn.session, turn.start.to_bits()),
                    (earlier.prompt_tokens, turn.start - earlier.end),
                )
            })
        };
        Moves(self.0.windows(2).filter_map(moved).collect())
    }
}

impl Moves {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn apply(&self, record: &mut Record) {
        let Some(turn) = SeenTurn::of(record) else { return };
        let cached = record.cached_tokens();
        let costs = record.engine_costs.as_ref().map(EngineCosts::model);
        let found = self.0.get(&(turn.session, turn.start.to_bits()));
        let Some((&(reusable, idle_ms), cache)) = found.zip(record.cache.as_mut()) else { return };
        // What its own replica explains is not the move's doing.
        let explained = u64::from(cache.missed_tokens());
        if reusable.saturating_sub(cached + explained) > LEAST_MISS_TOKENS.max(explained)
            && !matches!(cache.miss, Some(Miss::PrefixChanged | Miss::Rewritten))
        {
            let cost =
                |from: u64| costs.as_ref()?.prompt_ms(turn.prompt_tokens as f64, from as f64, 0.0);
            cache.lost_ms = cost(cached)
                .zip(cost(reusable))
                .map(|(miss, hit)| to_the_microsecond((miss - hit).max(0.0)));
            cache.reusable_tokens = reusable.try_into().ok();
            (cache.miss, cache.idle_ms) =
                (Some(Miss::OtherEngine), Some(to_the_microsecond(idle_ms)));
        }
    }
}
